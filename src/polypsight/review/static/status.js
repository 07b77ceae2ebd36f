// Status text of the review page: the header, the warning banner and the playback position.

import { formatCount, formatPercent, formatTime, getElement, setText } from "./dom.js";

const joinNonEmpty = (parts, separator = " · ") => parts.filter(Boolean).join(separator);

export function renderHeader(recording) {
  const { name, model, usable, frames, findings, last } = recording.state;
  const length = recording.hasTimestamps
    ? formatTime(recording.durationMs / 1000)
    : formatCount(frames, recording.isStills ? "still" : "frame");
  const usableText = usable && `${formatPercent(usable / frames)} usable`;
  const reviewedCount = findings.filter((finding) => finding.status !== "unreviewed").length;
  getElement("name").textContent = name;
  getElement("metadata").textContent = joinNonEmpty([frames && length, usableText, `model ${model}`]);
  getElement("progress").textContent = findings.length ? `${reviewedCount} of ${findings.length} reviewed` : "";
  getElement("undo").disabled = !last;
}

export function renderWarnings({ recording, hidesOutlines }) {
  const { status, cause, unmatched, frames } = recording.state;
  const warnings = [
    status === "partial" && frames && `These results are partial: ${cause}. What is not covered may hold polyps.`,
    status === "partial" && !frames && `No results: ${cause}.`,
    unmatched.length && `${formatCount(unmatched.length, "earlier decision")} no longer matching: see below the findings.`,
    hidesOutlines && "Outlines are hidden. Press O to show them.",
  ];
  setText(getElement("warning"), joinNonEmpty(warnings, " "));
}

export function formatPosition(recording, frame) {
  const time = recording.hasTimestamps && formatTime(recording.timestampsMs[frame] / 1000, 2);
  const parts = recording.isStills
    ? [recording.formatRange(frame), `${frame + 1} of ${recording.frameCount}`]
    : [time, `frame ${frame}`];
  return joinNonEmpty([...parts, recording.isPolypFree(frame) && "polyp-free"]);
}
