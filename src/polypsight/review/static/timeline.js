// The seek bar, with lanes for findings, unconfirmed candidates and unusable frames.

import { clamp, formatTime, getColour, resetCanvas } from "./dom.js";

// [top, height] in CSS pixels; must match `.lanes` in style.css.
const LANES = { findings: [2, 26], candidates: [32, 14], unusable: [50, 14] };
const TICK_INTERVALS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600]; // seconds
const FULL_HEIGHT_FLAGS = ["unreadable", "dropped", "not_endoscopy", "damaged"];

export class Timeline {
  #recording = null;
  #selected = null;

  constructor(node, onSeek, signal) {
    this.node = node;
    [this.canvas, this.playhead] = node.children;
    const seekToPointer = (event) => this.#recording && onSeek(this.#getFrameAt(event.clientX));
    node.onpointerdown = (event) => {
      node.setPointerCapture(event.pointerId);
      seekToPointer(event);
    };
    node.onpointermove = (event) => {
      if (node.hasPointerCapture(event.pointerId)) seekToPointer(event);
      else if (this.#recording) node.title = this.#formatTooltip(this.#getFrameAt(event.clientX));
    };
    const observer = new ResizeObserver(() => this.#recording && this.#drawLanes());
    observer.observe(node);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  showRecording(recording, selected) {
    this.#recording = recording.frameCount ? recording : null;
    this.#selected = selected;
    if (this.#recording) this.#drawLanes();
  }

  movePlayhead(frame, positionText) {
    if (!this.#recording) return;
    this.playhead.style.left = `${100 * this.#getTimeFraction(frame)}%`;
    Object.assign(this.node, { ariaValueNow: frame, ariaValueText: positionText });
  }

  #getTimeFraction(frame) {
    const { timestampsMs, durationMs } = this.#recording;
    return (timestampsMs[frame] ?? durationMs) / durationMs;
  }

  #getFrameAt(clientX) {
    const { left, width } = this.node.getBoundingClientRect();
    return this.#recording.findFrameAt(clamp((clientX - left) / width, 0, 1) * this.#recording.durationMs);
  }

  #formatTooltip(frame) {
    const recording = this.#recording;
    const flags = recording.getFlagsAt(frame).map((flag) => (flag === "held" ? "held-back candidate" : flag.replace("_", " ")));
    const findings = recording.getFindingsAt(frame).map(({ label, status }) => `#${label} ${status}`);
    const polypFree = recording.isPolypFree(frame) ? ["declared polyp-free"] : [];
    return [recording.formatRange(frame), ...findings, ...polypFree, ...flags].join(" · ");
  }

  #drawLanes() {
    const { state, timeline, frameCount, missedPolyps } = this.#recording;
    const context = resetCanvas(this.canvas);
    const width = this.canvas.clientWidth;
    this.node.ariaValueMax = frameCount - 1;
    // `minWidth` is small for flagged ranges, so that many short ones do not merge into one long bar.
    const drawBars = (ranges, [top, height], colourName, minWidth = 0) => {
      context.fillStyle = getColour(colourName);
      for (const [first, last] of ranges) {
        const left = this.#getTimeFraction(first) * width;
        const barWidth = Math.max(minWidth, this.#getTimeFraction(last + 1) * width - left);
        context.fillRect(Math.min(left, width - barWidth), top, barWidth, height);
      }
    };
    for (const lane of Object.values(LANES)) drawBars([[0, frameCount - 1]], lane, "raised");
    for (const [flag, ranges] of Object.entries(timeline.stretches)) {
      if (flag === "held") drawBars(ranges, [35, 8], "candidate-bar", 0.3);
      else drawBars(ranges, FULL_HEIGHT_FLAGS.includes(flag) ? LANES.unusable : [53, 8], "unusable", 0.1);
    }
    drawBars(state.free, [24, 4], "polyp-free", 2);
    // The status is encoded in the bar's height as well as its colour.
    const extents = { rejected: [12, 6], accepted: [5, 20], unreviewed: [8, 14] };
    for (const [status, extent] of Object.entries(extents)) {
      const ranges = state.findings.filter((finding) => finding.status === status).flatMap(({ spans }) => spans);
      drawBars(ranges, extent, status, 3);
    }
    drawBars(missedPolyps.map((mark) => [mark.first, mark.last]), LANES.findings, "missed", 3);
    drawBars(this.#selected?.spans ?? [], [0, 2], "text", 3);
    context.fillStyle = getColour("muted");
    for (const frame of timeline.procedures) context.fillRect(this.#getTimeFraction(frame) * width, 0, 1, 66);
    this.#drawTicks(context, width);
  }

  #drawTicks(context, width) {
    const recording = this.#recording;
    const seconds = recording.durationMs / 1000;
    const step = TICK_INTERVALS.find((interval) => (interval / seconds) * width > 70) ?? seconds / 6;
    context.font = '11px system-ui, "Liberation Sans", sans-serif';
    for (let time = 0; width && time / seconds < 1 - 40 / width; time += step) {
      const left = Math.round((time / seconds) * width);
      context.fillRect(left, 66, 1, 5);
      context.fillText(recording.hasTimestamps ? formatTime(time) : recording.findFrameAt(1000 * time), left + 4, 80);
    }
  }
}
