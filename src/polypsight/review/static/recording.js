// The client's copy of one recording's timeline and review state, with look-ups by frame.

import { formatTime } from "./dom.js";

const DEFAULT_FRAME_INTERVAL_MS = 100; // for a sequence whose frame rate is unknown

const containsFrame = (ranges, frame) => ranges.some(([first, last]) => first <= frame && frame <= last);

export class Recording {
  #segmentsByTrack = new Map();

  constructor(url, timeline, state) {
    Object.assign(this, { url, timeline });
    this.isStills = ["stills", "image"].includes(state.kind);
    this.hasTimestamps = Boolean(timeline.milliseconds);
    this.timestampsMs = timeline.milliseconds ?? timeline.names.map((_, index) => index * DEFAULT_FRAME_INTERVAL_MS);
    this.frameCount = this.timestampsMs.length;
    const lastMs = this.timestampsMs.at(-1) ?? 0;
    this.durationMs = lastMs + (lastMs / (this.frameCount - 1) || DEFAULT_FRAME_INTERVAL_MS);
    this.setState(state);
  }

  /** Changes when the server's images may have changed, so that `renderList` reloads them. */
  get imageVersion() {
    return [this.state.results, this.state.problem];
  }

  setState(state) {
    this.state = state;
    this.missedPolyps = state.marks.filter((mark) => mark.action === "missed");
    this.findingsByKey = new Map(state.findings.map((finding) => [finding.key, finding]));
    this.#segmentsByTrack.clear();
    for (const finding of state.findings) {
      for (const [track, first, last] of finding.parts) {
        const key = track > 0 ? track : `${track}@${first}`;
        if (!this.#segmentsByTrack.has(key)) this.#segmentsByTrack.set(key, []);
        this.#segmentsByTrack.get(key).push({ first, last, finding });
      }
    }
  }

  /** Return the finding of polyp `polypIndex` in `frame`. An untracked polyp has the id `-1 - polypIndex`. */
  getFindingForPolyp(frame, polypIndex, track) {
    const isInRange = ({ first, last }) => first <= frame && frame <= last;
    if (track) return this.#segmentsByTrack.get(track)?.find(isInRange)?.finding;
    const untrackedId = -1 - polypIndex;
    const findMergedFinding = () =>
      this.state.findings.find(({ parts }) =>
        parts.some(([id, first, last]) => id === untrackedId && isInRange({ first, last })),
      );
    return this.#segmentsByTrack.get(`${untrackedId}@${frame}`)?.[0].finding ?? findMergedFinding();
  }

  getFindingsAt(frame) {
    return this.state.findings.filter((finding) => containsFrame(finding.spans, frame));
  }

  getMissedPolypsAt(frame) {
    return this.missedPolyps.filter((mark) => mark.first === frame);
  }

  /** Return the keys of `timeline.stretches` that cover `frame`: "held", or a reason why it is unusable. */
  getFlagsAt(frame) {
    const { stretches } = this.timeline;
    return Object.keys(stretches).filter((flag) => containsFrame(stretches[flag], frame));
  }

  isPolypFree(frame) {
    return containsFrame(this.state.free, frame);
  }

  /** Binary search for the last frame that starts at or before `timeMs`. */
  findFrameAt(timeMs) {
    let [low, high] = [0, this.frameCount - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (this.timestampsMs[middle] <= timeMs) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  /** Format the frames `first` to `last` as times, file names or indices. */
  formatRange(first, last = first) {
    const formatFrame = (frame) => {
      if (frame >= this.frameCount || !(this.isStills || this.hasTimestamps)) return `frame ${frame}`;
      return this.isStills ? this.timeline.names[frame] : formatTime(this.timestampsMs[frame] / 1000, 1);
    };
    return first === last ? formatFrame(first) : `${formatFrame(first)} – ${formatFrame(last)}`;
  }

  getImageUrl(query) {
    return `${this.url}/picture?${new URLSearchParams(query)}`;
  }
}
