// The side panel: a card for each finding, and the reviewer's marks.

import { createElement, createImage, formatCount, formatPercent, renderList } from "./dom.js";
import { STATUS_SYMBOLS } from "./frame-canvas.js";

const PAGE_SIZE = 60; // cards; an untracked video can have tens of thousands
const ACTION_LABELS = { a: "Accept", r: "Reject", m: "Merge", s: "Split", n: "Note" };

export function createStatusLabel(status, text = status[0].toUpperCase() + status.slice(1)) {
  return createElement("span", { className: `status ${status}` }, `${STATUS_SYMBOLS[status]} ${text}`);
}

const createParagraph = (text, className = "muted") => text && createElement("p", { className }, text);

/** Create a finding's card. A live finding has no `status`, `notes` or `shortcuts`. */
export function createCard(item) {
  const { label, status, rangeText, spanCount, confidence, type, similarLabels, notes = [], imageUrl, shortcuts } = item;
  const buttons = [...(shortcuts ?? "")].map((key) => {
    const button = createElement("button", {}, ACTION_LABELS[key], createElement("kbd", {}, key.toUpperCase()));
    button.dataset.key = key;
    return button;
  });
  return createElement(
    "article",
    { className: `card ${status ?? ""}` },
    createImage(imageUrl),
    createElement(
      "div",
      {},
      createElement("h3", {}, `#${label}`, status && createStatusLabel(status)),
      createParagraph(rangeText + (spanCount > 1 ? `, seen ${formatCount(spanCount, "time")}` : ""), "location"),
      createParagraph(`Confidence ${formatPercent(confidence)}`),
      createParagraph(type && `Type estimate: ${type}`),
      createParagraph(similarLabels && `May be the same as ${similarLabels}`),
    ),
    notes.map((note) => createParagraph(note, "note wide")),
    shortcuts && createElement("div", { className: "actions wide" }, buttons),
  );
}

/** Render the page of cards that contains `selected`. A click calls `onSelect(findingKey)`. */
export function renderFindings(parent, recording, selected, onSelect) {
  const { findings } = recording.state;
  const start = PAGE_SIZE * Math.floor(Math.max(0, findings.indexOf(selected)) / PAGE_SIZE);
  const items = findings.slice(start, start + PAGE_SIZE).map((finding) => ({
    ...finding,
    parts: null,
    rangeText: recording.formatRange(finding.spans[0][0], finding.spans.at(-1)[1]),
    spanCount: recording.isStills ? 1 : finding.spans.length,
    similarLabels: finding.alike.map((key) => `#${recording.findingsByKey.get(key).label}`).join(", "),
    imageUrl: recording.getImageUrl({ frame: finding.best[0], slot: finding.best[1] }),
    shortcuts: recording.isStills ? "armn" : "armsn",
    imageVersion: recording.imageVersion,
  }));
  const laterCount = findings.length - start - PAGE_SIZE;
  if (start) items.unshift({ pagerText: `${start} earlier`, key: findings[start - 1].key });
  if (laterCount > 0) items.push({ pagerText: `${laterCount} later`, key: findings[start + PAGE_SIZE].key });
  if (!items.length) {
    items.push({ placeholder: recording.frameCount ? "The model showed no polyp here." : "Nothing was analysed." });
  }
  const nodes = renderList(parent, items, (item) => {
    if (item.placeholder) return createParagraph(item.placeholder, "empty");
    const node = item.pagerText ? createElement("button", { className: "more" }, item.pagerText) : createCard(item);
    node.onclick = (event) => event.target.closest("[data-key]") || onSelect(item.key);
    return node;
  });
  nodes.forEach((node, index) => node.classList.toggle("selected", !!selected && items[index].key === selected.key));
}

export function formatDecision({ action, status }) {
  const verdicts = { accepted: "Accepted", rejected: "Rejected", unreviewed: "Set to unreviewed" };
  const actions = { note: "Note", merge: "Merge", split: "Split", missed: "Missed polyp", polyp_free: "Polyp-free" };
  return verdicts[status] ?? actions[action];
}

/** Render missed polyps, polyp-free ranges, and decisions that no longer match the results. */
export function renderMarks(parent, recording, onSeek, onRemove) {
  const { marks, unmatched } = recording.state;
  const buildSection = (title, decisions, hint) =>
    decisions.length ? [{ title, hint }, ...decisions.map((decision) => ({ ...decision, isUnmatched: !!hint }))] : [];
  const items = [
    ...buildSection("Missed polyps", recording.missedPolyps),
    ...buildSection("Declared polyp-free", marks.filter((mark) => mark.action === "polyp_free")),
    ...buildSection("No longer matching", unmatched, "The results changed after these decisions, so they are not applied."),
  ];
  renderList(parent, items, (item) => {
    if (item.title) return createElement("div", {}, createElement("h2", {}, item.title), createParagraph(item.hint, "empty"));
    const rangeText = recording.formatRange(item.first, item.last);
    const note = createParagraph(item.text, "note");
    const removeButton = createElement("button", {}, "Remove");
    const onclick = (event) => (event.target === removeButton ? onRemove(item.id) : onSeek(item.first));
    if (item.action === "missed" && !item.isUnmatched) {
      const heading = createElement("h3", {}, createStatusLabel("missed"));
      const body = createElement("div", {}, heading, createParagraph(rangeText, "location"), note, removeButton);
      const image = createImage(recording.getImageUrl({ frame: item.first, mark: item.id }));
      return createElement("article", { className: "card missed", onclick }, image, body);
    }
    const body = createElement("div", {}, item.isUnmatched ? `${formatDecision(item)}, ${rangeText}` : rangeText, note);
    const className = `mark ${item.isUnmatched ? "unmatched" : "polyp-free"}`;
    return createElement("div", { className, onclick }, body, removeButton);
  });
}
