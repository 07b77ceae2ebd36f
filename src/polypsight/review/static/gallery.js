// A paginated grid of stills.

import { createStatusLabel } from "./cards.js";
import { createElement, createImage, formatCount, renderList } from "./dom.js";

const PAGE_SIZE = 120;

export class Gallery {
  #startFrame = 0;

  constructor(node, onOpen) {
    Object.assign(this, { node, onOpen });
  }

  /** Render the page that contains `frame`; by default, the current page. */
  renderPage(recording, frame = this.#startFrame) {
    const { frameCount, imageVersion } = recording;
    const start = (this.#startFrame = PAGE_SIZE * Math.floor(frame / PAGE_SIZE));
    const end = Math.min(frameCount, start + PAGE_SIZE);
    const items = [];
    if (start) items.push({ pagerText: `${start} earlier`, frame: start - 1 });
    for (let index = start; index < end; index++) {
      items.push({ frame: index, caption: getCaption(recording, index), imageVersion });
    }
    if (end < frameCount) items.push({ pagerText: `${frameCount - end} later`, frame: end });
    renderList(this.node, items, (item) =>
      item.pagerText ? this.#createPagerButton(recording, item) : this.#createTile(recording, item),
    );
  }

  #createPagerButton(recording, { pagerText, frame }) {
    const onclick = () => {
      this.renderPage(recording, frame);
      this.node.scrollTop = 0;
    };
    return createElement("button", { className: "more", onclick }, pagerText);
  }

  #createTile(recording, { frame, caption: [kind, text] }) {
    const isPlainText = kind === "muted" || kind === "warn";
    return createElement(
      "button",
      { className: "tile", onclick: () => this.onOpen(frame) },
      createImage(recording.getImageUrl({ frame })),
      createElement("div", {}, recording.formatRange(frame)),
      createElement("div", { className: isPlainText ? kind : "" }, isPlainText ? text : createStatusLabel(kind, text)),
    );
  }
}

/** Return `[kind, text]`, where `kind` is a review status or a CSS class. */
function getCaption(recording, frame) {
  const findings = recording.getFindingsAt(frame);
  const countStatus = (status) => findings.filter((finding) => finding.status === status).length;
  const missedCount = recording.getMissedPolypsAt(frame).length;
  if (countStatus("unreviewed")) return ["unreviewed", `${countStatus("unreviewed")} to review`];
  if (countStatus("accepted")) return ["accepted", `${countStatus("accepted")} accepted`];
  if (missedCount) return ["missed", formatCount(missedCount, "missed polyp")];
  if (recording.isPolypFree(frame)) return ["muted", "Declared polyp-free"];
  if (findings.length) return ["rejected", `${findings.length} rejected`];
  const defect = recording.getFlagsAt(frame).find((flag) => flag !== "held");
  return defect ? ["warn", `Unusable: ${defect.replace("_", " ")}`] : ["muted", "No finding"];
}
