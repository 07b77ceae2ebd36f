// Plays frames at their timestamps. A late frame delays playback and is never dropped.

import { decodeBitmap, fetchPackets } from "./api.js";
import { clamp, sleep } from "./dom.js";

const MAX_CACHED_FRAMES = 240;
const BATCH_SIZE = 5;
const PREFETCH_FRAMES = 15;
const MAX_FRAME_INTERVAL_MS = 2000; // shortens gaps in the recording

/** A FIFO cache of frame packets. At most one request is pending, so a seek never waits in a queue. */
class FrameCache {
  #packets = new Map();
  #pendingRequest = null;

  /** `onProgress(fraction)` is called while the server decodes sequentially to a requested frame. */
  constructor(url, frameCount, onProgress) {
    Object.assign(this, { url, frameCount, onProgress });
  }

  /** Return the packet of `frame`, or null once `isCurrent()` is false. */
  async getPacket(frame, isCurrent, isSteppingBack) {
    while (isCurrent() && !this.#packets.has(frame)) {
      // Video decodes forwards only, so a backward step also fetches the preceding frames.
      let start = isSteppingBack ? Math.max(0, frame - BATCH_SIZE) : frame;
      while (this.#packets.has(start)) start++;
      const progress = await (this.#pendingRequest ?? this.#loadFrames(start, frame - start + 1, 1));
      if (progress !== undefined && isCurrent()) this.onProgress(progress);
    }
    return isCurrent() ? this.#packets.get(frame) : null;
  }

  /** If no request is pending, load a batch from the first uncached one of `count` frames from `start`. */
  prefetchFrames(start, step, count) {
    const end = Math.min(this.frameCount, start + step * count);
    while (start < end && this.#packets.has(start)) start += step;
    if (start < end && !this.#pendingRequest) this.#loadFrames(start, Math.min(BATCH_SIZE, count), step).catch(() => {});
  }

  #loadFrames(start, count, step) {
    const query = new URLSearchParams({ start, count, step });
    this.#pendingRequest = fetchPackets(`${this.url}/frames?${query}`)
      .then((packets) => {
        for (const packet of packets) if (packet.result) this.#packets.set(packet.result.frame, packet);
        while (this.#packets.size > MAX_CACHED_FRAMES) this.#packets.delete(this.#packets.keys().next().value);
        return packets[0].reading;
      })
      .finally(() => (this.#pendingRequest = null));
    return this.#pendingRequest;
  }
}

export class Player {
  frame = 0; // displayed, or being loaded
  speed = 1;
  isPlaying = false;
  #operationId = 0;

  /** `listener` has `onFrame(packet, bitmap)`, `onNotice(text)` and `onPositionChange()`. */
  constructor(url, timestampsMs, listener) {
    Object.assign(this, { timestampsMs, listener, lastFrame: timestampsMs.length - 1 });
    this.cache = new FrameCache(url, timestampsMs.length, (fraction) =>
      listener.onNotice(`Reading up to this frame… ${Math.floor(100 * fraction)}%`),
    );
  }

  /** Pause on `frame`, then prefetch the optional `prefetchFrame`. */
  async seekFrame(frame, prefetchFrame) {
    if (this.lastFrame < 0) return;
    const isCurrent = this.#startOperation(false);
    frame = clamp(frame, 0, this.lastFrame);
    const isSteppingBack = frame === this.frame - 1;
    this.frame = frame;
    this.listener.onPositionChange();
    const loaded = await this.#loadFrame(frame, isCurrent, isSteppingBack);
    if (!loaded) return;
    this.listener.onFrame(...loaded);
    if (prefetchFrame !== undefined) this.cache.prefetchFrames(prefetchFrame, 1, 1);
  }

  async play(startFrame = this.frame < this.lastFrame ? this.frame : 0, endFrame = this.lastFrame) {
    if (this.lastFrame < 0) return;
    const isCurrent = this.#startOperation(true);
    let [nextFrame, deadlineMs] = [startFrame, 0];
    for (;;) {
      const loaded = await this.#loadFrame(nextFrame, isCurrent);
      if (!loaded) return;
      const step = Math.max(1, this.speed);
      this.cache.prefetchFrames(nextFrame + step, step, PREFETCH_FRAMES);
      deadlineMs = Math.max(deadlineMs, performance.now() - 40);
      await sleep(deadlineMs - performance.now());
      if (!isCurrent()) return;
      this.frame = nextFrame;
      this.isPlaying = nextFrame < endFrame;
      this.listener.onFrame(...loaded);
      this.listener.onPositionChange();
      if (!this.isPlaying) return;
      nextFrame = Math.min(nextFrame + step, endFrame);
      const intervalMs = this.timestampsMs[nextFrame] - this.timestampsMs[this.frame];
      deadlineMs += Math.min(intervalMs / this.speed, MAX_FRAME_INTERVAL_MS);
    }
  }

  pause() {
    if (this.isPlaying) this.seekFrame(this.frame);
  }

  close() {
    this.#startOperation(false);
  }

  /** Cancel the previous seek or playback. The returned predicate is true until the next cancellation. */
  #startOperation(isPlaying) {
    const operationId = ++this.#operationId;
    this.isPlaying = isPlaying;
    return () => operationId === this.#operationId;
  }

  async #loadFrame(frame, isCurrent, isSteppingBack = false) {
    try {
      const packet = await this.cache.getPacket(frame, isCurrent, isSteppingBack);
      const bitmap = packet && (await decodeBitmap(packet));
      return isCurrent() ? [packet, bitmap] : null;
    } catch (error) {
      if (!isCurrent()) return null;
      this.isPlaying = false;
      this.listener.onNotice(error.message);
      this.listener.onPositionChange();
      return null;
    }
  }
}
