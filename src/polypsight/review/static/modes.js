// Input modes, for decisions that take several steps.
// A mode has a `prompt` and `handleKey(key, event)`, which returns true if it consumed the key.
// It may also have `handleCardClick(finding)`, `handlePointer(event)` and `getShape()`.

import { clamp, getElement, showToast } from "./dom.js";

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Open the note dialog. Unless `onSave(text)` gives a truthy value, the text is restored for a retry. */
export function openNoteDialog(title, onSave) {
  const [dialog, textArea] = [getElement("note"), getElement("note-text")];
  const closeDialog = () => {
    textArea.blur(); // otherwise an immediate key press would go to the hidden field
    dialog.close();
    textArea.value = "";
  };
  const saveNote = async () => {
    const text = textArea.value;
    closeDialog();
    if (!(await onSave(text))) textArea.value ||= text;
  };
  getElement("note-title").textContent = title;
  getElement("note-save").onclick = saveNote;
  dialog.oncancel = getElement("note-cancel").onclick = closeDialog;
  textArea.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    saveNote();
  };
  dialog.showModal();
}

/** The mode that picks a finding to merge with the selected one. */
export function createMergeMode(page) {
  const first = page.selected;
  const mergeFinding = (other) => {
    if (other.key === first.key) return showToast("Choose another finding.", true);
    page.setMode(null);
    page.submitDecision({ action: "merge", finding: first.key, other: other.key });
  };
  return {
    prompt: `Merge #${first.label} with which? Click its card, or use ↑ ↓ and Enter. Esc cancels.`,
    handleCardClick: mergeFinding,
    handleKey(key) {
      if (key !== "Enter" && key !== "m") return false;
      mergeFinding(page.selected);
      return true;
    },
  };
}

/** The mode that picks the other end of a polyp-free range. */
export function createPolypFreeMode(page) {
  const frame = page.player.frame;
  return {
    prompt: `Polyp-free from ${page.recording.formatRange(frame)}. Go to the other end and press F. Esc cancels.`,
    handleKey(key) {
      if (key !== "Enter" && key !== "f") return false;
      page.setMode(null);
      page.submitDecision({ action: "polyp_free", frame, last_frame: page.player.frame });
      return true;
    },
  };
}

/** The mode that draws a missed polyp's box on the current frame. */
export function createBoxMode(page) {
  const { frameCanvas } = page;
  const { frame, view } = frameCanvas.result;
  const [left, top, viewWidth, viewHeight] = view.box;
  const [right, bottom] = [left + viewWidth, top + viewHeight];
  const size = Math.ceil(Math.min(viewWidth, viewHeight) / 5);
  const step = Math.ceil(size / 10);
  let box = [left + ((viewWidth - size) >> 1), top + ((viewHeight - size) >> 1), size, size];
  let dragStart = null;
  let text = "";
  const saveBox = () => {
    page.setMode(null);
    page.submitDecision({ action: "missed", frame, box, text });
  };
  return {
    prompt: "Drag a box round the polyp, or use the arrows (Shift sizes) and Enter. N first adds a note.",
    frame,
    getShape: () => ({ box, kind: "missed", isBold: true }),
    handleKey(key, event) {
      if (key === "Enter") saveBox();
      if (key === "n") openNoteDialog("Note on the missed polyp", (note) => (text = note));
      if (!ARROW_DIRECTIONS[key]) return key === "Enter" || key === "n";
      const [dx, dy] = ARROW_DIRECTIONS[key].map((direction) => direction * step);
      const [x, y, width, height] = box;
      box = event.shiftKey
        ? [x, y, clamp(width + dx, step, right - x), clamp(height + dy, step, bottom - y)]
        : [clamp(x + dx, left, right - width), clamp(y + dy, top, bottom - height), width, height];
      frameCanvas.drawFrame();
      return true;
    },
    handlePointer(event) {
      const [x, y] = frameCanvas.toFramePoint(event);
      if (event.type === "pointerdown") {
        frameCanvas.canvas.setPointerCapture(event.pointerId);
        dragStart = [x, y];
      }
      if (!dragStart) return;
      const [startX, startY] = dragStart;
      const draggedBox = [Math.min(x, startX), Math.min(y, startY), Math.abs(x - startX), Math.abs(y - startY)];
      const isValid = Math.min(draggedBox[2], draggedBox[3]) > 2;
      if (isValid) box = draggedBox;
      frameCanvas.drawFrame();
      if (event.type !== "pointerup") return;
      dragStart = null;
      if (isValid) saveBox();
    },
  };
}
