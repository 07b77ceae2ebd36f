// Keyboard shortcuts of the review page. Buttons trigger them through `data-key`; the help dialog lists them.

import { formatDecision } from "./cards.js";
import { createElement, getElement, showToast } from "./dom.js";
import { createBoxMode, createMergeMode, createPolypFreeMode, openNoteDialog } from "./modes.js";

const SPEEDS = [1, 2, 4, 0.25, 0.5];

const requireSelection = (handler) => (page) =>
  page.selected ? handler(page, page.selected) : showToast("Select a finding first.");
const requireVideo = (handler) => (page) => page.recording.isStills || handler(page);
const createVerdictHandler = (status) => requireSelection((page, finding) => page.submitVerdict(finding, status));

function stepFrame(page, direction, isOneSecond) {
  const { player, recording } = page;
  const target = recording.findFrameAt(recording.timestampsMs[player.frame] + 1000 * direction);
  page.seekFrame(isOneSecond && target !== player.frame ? target : player.frame + direction);
}

function markMissedPolyp(page) {
  const { player, frameCanvas } = page;
  player.pause();
  if (!frameCanvas.bitmap || frameCanvas.result.frame !== player.frame || page.isGalleryVisible) {
    return showToast("There is no image here to mark.", true);
  }
  page.setMode(createBoxMode(page));
}

function markPolypFree(page) {
  const { recording } = page;
  const { frame } = page.player;
  if (!page.frameCanvas.bitmap || page.isGalleryVisible) return showToast("There is no image here to review.", true);
  if (!recording.isStills) return page.setMode(createPolypFreeMode(page));
  if (recording.isPolypFree(frame)) return;
  const hasPolyp =
    recording.getFindingsAt(frame).some((finding) => finding.status !== "rejected") ||
    recording.getMissedPolypsAt(frame).length > 0;
  if (hasPolyp) return showToast("Reject this image's findings first.", true);
  page.submitDecision({ action: "polyp_free", frame, last_frame: frame });
}

let undoQueue = Promise.resolve();

/** Serialise undo requests, because concurrent ones would target the same decision. */
function enqueueUndo(page) {
  undoQueue = undoQueue.then(() => undoLastDecision(page));
}

async function undoLastDecision(page) {
  await page.requestQueue;
  const { last } = page.recording.state;
  if (!last) return showToast("There is nothing to undo.");
  if (await page.submitDecision({ action: "undo", id: last.id })) {
    showToast(`Undone: ${formatDecision(last).toLowerCase()}, ${page.recording.formatRange(last.first, last.last)}`);
    const finding = page.recording.state.findings.find(({ spans }) => spans[0][0] === last.first);
    if (finding && !["missed", "polyp_free"].includes(last.action)) page.selectFinding(finding);
  }
}

function addNote(page, { key, label }) {
  page.player.pause();
  openNoteDialog(`Note on #${label}`, (text) => page.submitDecision({ action: "note", finding: key, text }));
}

function cycleSpeed({ player }) {
  player.speed = SPEEDS[(SPEEDS.indexOf(player.speed) + 1) % SPEEDS.length];
  getElement("speed").textContent = `${player.speed}×`;
}

function openHelpDialog() {
  const nodes = Object.values(SHORTCUTS).flatMap(({ help }) =>
    help ? [createElement("dt", {}, help[0]), createElement("dd", {}, help[1])] : [],
  );
  getElement("keys").replaceChildren(...nodes);
  getElement("help").showModal();
}

// Auto-repeat is ignored unless `repeat` is set, so that holding A cannot accept every finding.
const SHORTCUTS = {
  " ": {
    help: ["Space", "Play or pause"],
    handler: requireVideo(({ player }) => (player.isPlaying ? player.pause() : player.play())),
  },
  ArrowLeft: {
    help: ["← →", "One frame; with Shift, one second"],
    repeat: true,
    handler: (page, event) => stepFrame(page, -1, event.shiftKey),
  },
  ArrowRight: { repeat: true, handler: (page, event) => stepFrame(page, 1, event.shiftKey) },
  ArrowUp: { help: ["↑ ↓", "Previous or next finding"], repeat: true, handler: (page) => page.selectAdjacentFinding(-1) },
  ArrowDown: { repeat: true, handler: (page) => page.selectAdjacentFinding(1) },
  Home: { help: ["Home End", "First or last frame"], handler: (page) => page.seekFrame(0) },
  End: { handler: (page) => page.seekFrame(Infinity) },
  p: {
    help: ["P", "Play the finding from start to end"],
    handler: requireVideo(requireSelection(({ player }, { spans }) => player.play(spans[0][0], spans.at(-1)[1]))),
  },
  x: { help: ["X", "Change the speed"], handler: cycleSpeed },
  a: { help: ["A", "Accept, and go to the next unreviewed finding"], handler: createVerdictHandler("accepted") },
  r: { help: ["R", "Reject, and go to the next unreviewed finding"], handler: createVerdictHandler("rejected") },
  u: { help: ["U", "Set back to unreviewed"], handler: createVerdictHandler("unreviewed") },
  m: { help: ["M", "Merge with another finding"], handler: requireSelection((page) => page.setMode(createMergeMode(page))) },
  s: {
    help: ["S", "Split: a second finding starts at this frame"],
    handler: requireSelection((page, { key }) =>
      page.submitDecision({ action: "split", finding: key, frame: page.player.frame }),
    ),
  },
  n: { help: ["N", "Add a note"], handler: requireSelection(addNote) },
  b: { help: ["B", "Box a missed polyp"], handler: markMissedPolyp },
  f: { help: ["F", "Declare a stretch or a still polyp-free"], handler: markPolypFree },
  z: { help: ["Z", "Undo the last decision"], handler: enqueueUndo },
  h: { help: ["H", "Show or hide held-back candidates"], handler: (page) => page.toggleOption("showsCandidates") },
  o: { help: ["O", "Hide or show all outlines"], handler: (page) => page.toggleOption("hidesOutlines") },
  g: { help: ["G", "Back to the gallery of stills"], handler: (page) => page.setGalleryVisible(!page.isGalleryVisible) },
  Escape: { handler: (page) => (page.mode ? page.setMode(null) : page.setGalleryVisible(true)) },
  "?": { handler: openHelpDialog },
};

/** Dispatch key presses and `data-key` clicks to `page` until `signal` aborts. */
export function registerShortcuts(page, signal) {
  const dispatchKey = (key, event) => {
    if (!page.recording) return false;
    if (page.mode?.handleKey(key, event)) return true;
    const shortcut = SHORTCUTS[key];
    if (shortcut && (shortcut.repeat || !event.repeat)) shortcut.handler(page, event);
    return key in SHORTCUTS;
  };
  const handleKeyDown = (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const isBrowserShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
    const activatesControl = [" ", "Enter"].includes(key) && event.target.closest?.("button, a");
    if (isBrowserShortcut || activatesControl || document.querySelector("dialog[open]")) return;
    if (dispatchKey(key, event)) event.preventDefault();
  };
  const handleClick = (event) => {
    const key = event.target.closest("[data-key]")?.dataset.key;
    if (key) dispatchKey(key, event);
    else if (event.target === getElement("help")) getElement("help").close();
  };
  addEventListener("keydown", handleKeyDown, { signal });
  addEventListener("click", handleClick, { signal });
}
