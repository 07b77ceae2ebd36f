// Draws a frame's image and its overlay shapes on one canvas.

import { formatPercent, getColour, resetCanvas, setText } from "./dom.js";

const NOTICES = {
  damaged: "Damaged frame: part of the picture is a guess",
  unreadable: "Unreadable frame: not analysed",
  dropped: "Dropped frame: not analysed",
  not_endoscopy: "Not endoscopy: the picture is hidden",
  blurred: "Blurred",
  dark: "Dark",
  glare: "Glare",
};
const CANDIDATE_REASONS = { low_score: "low score", unconfirmed: "seen too briefly" };
const DASH_PATTERNS = { rejected: [7, 6], candidate: [2, 5] };
export const STATUS_SYMBOLS = { unreviewed: "○", accepted: "✓", rejected: "✕", missed: "+" };

export class FrameCanvas {
  result = null;
  bitmap = null;

  /** `getShapes(result)` returns `{box, outline, kind, label, isBold}` objects, in frame pixels. */
  constructor(canvas, noticeNode, getShapes, signal) {
    Object.assign(this, { canvas, noticeNode, getShapes });
    const observer = new ResizeObserver(() => this.drawFrame());
    observer.observe(canvas);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  showFrame({ result = null, problem: message }, bitmap) {
    this.bitmap?.close();
    Object.assign(this, { result, bitmap });
    setText(this.noticeNode, message ?? NOTICES[result?.status] ?? NOTICES[result?.quality]);
    this.drawFrame();
    this.canvas.dataset.frame = result?.frame ?? "";
  }

  drawFrame() {
    const context = resetCanvas(this.canvas);
    if (!this.result?.view) return;
    const [viewX, viewY, width, height] = this.result.view.box;
    const { scale, left, top } = this.#computeLetterbox();
    const toCanvasPoint = (x, y) => [left + (x - viewX) * scale, top + (y - viewY) * scale];
    if (this.bitmap) context.drawImage(this.bitmap, left, top, width * scale, height * scale);
    for (const shape of this.getShapes(this.result)) drawShape(context, shape, toCanvasPoint);
  }

  /** Convert a pointer event's position to pixels of the uncropped frame. */
  toFramePoint({ clientX, clientY }) {
    const { scale, left, top } = this.#computeLetterbox();
    const [x, y] = this.result.view.box;
    const bounds = this.canvas.getBoundingClientRect();
    return [x + (clientX - bounds.left - left) / scale, y + (clientY - bounds.top - top) / scale].map(Math.round);
  }

  #computeLetterbox() {
    const [, , width, height] = this.result.view.box;
    const { clientWidth, clientHeight } = this.canvas;
    const scale = Math.min(clientWidth / width, clientHeight / height);
    return { scale, left: (clientWidth - width * scale) / 2, top: (clientHeight - height * scale) / 2 };
  }
}

export function createPolypShape(polyp, name = polyp.track, status = "unreviewed") {
  const symbol = status === "unreviewed" ? "" : `${STATUS_SYMBOLS[status]} `;
  return { ...polyp, kind: status, label: `${symbol}${name ? `#${name}  ` : ""}${formatPercent(polyp.score)}` };
}

export function createCandidateShape(candidate) {
  const { score, reason } = candidate;
  return { ...candidate, kind: "candidate", label: `${formatPercent(score)}, ${CANDIDATE_REASONS[reason] ?? reason}` };
}

function drawShape(context, { box, outline, kind, label, isBold }, toCanvasPoint) {
  const [x, y, width, height] = box;
  // Outline vertices are pixel centres; box corners are pixel edges.
  const coordinates = outline?.map((value) => value + 0.5) ?? [x, y, x + width, y, x + width, y + height, x, y + height];
  context.beginPath();
  for (let index = 0; index < coordinates.length; index += 2) {
    context.lineTo(...toCanvasPoint(coordinates[index], coordinates[index + 1]));
  }
  context.closePath();
  context.lineJoin = context.lineCap = "round";
  context.setLineDash(DASH_PATTERNS[kind] ?? []);
  const thickness = isBold ? 3 : 2;
  for (const [strokeStyle, lineWidth] of [[getColour("on-accent"), thickness + 2.5], [getColour(kind), thickness]]) {
    Object.assign(context, { strokeStyle, lineWidth });
    context.stroke();
  }
  if (!label) return;
  context.font = '600 13px system-ui, "Liberation Sans", sans-serif';
  const labelWidth = context.measureText(label).width + 12;
  const [centreX, boxTop] = toCanvasPoint(x + width / 2, y);
  const left = Math.max(0, Math.min(centreX - labelWidth / 2, context.canvas.clientWidth - labelWidth));
  const top = Math.max(0, boxTop - 27);
  context.beginPath();
  context.roundRect(left, top, labelWidth, 21, 4);
  context.fillStyle = getColour(kind);
  context.fill();
  context.fillStyle = getColour("on-accent");
  context.fillText(label, left + 6, top + 15);
}
