// The review page of one recording. The server owns the state: each decision's response replaces it.

import { fetchJson } from "./api.js";
import { renderFindings, renderMarks } from "./cards.js";
import { getElement, mountTemplate, setText, showToast, sleep } from "./dom.js";
import { FrameCanvas, createCandidateShape, createPolypShape } from "./frame-canvas.js";
import { Gallery } from "./gallery.js";
import { Player } from "./player.js";
import { Recording } from "./recording.js";
import { registerShortcuts } from "./shortcuts.js";
import { formatPosition, renderHeader, renderWarnings } from "./status.js";
import { Timeline } from "./timeline.js";

const POLL_INTERVAL_MS = 1500; // detects other tabs' decisions, and reruns
const URL_DEBOUNCE_MS = 200; // browsers rate-limit history.replaceState

export async function showReviewPage(id, frame, signal) {
  mountTemplate("review-page");
  getElement("report").href = `/report/${id}`;
  const page = new ReviewPage(id, frame, signal);
  registerShortcuts(page, signal);
  while (!signal.aborted) {
    if (!document.hidden || !page.recording) await page.refreshState();
    await sleep(POLL_INTERVAL_MS);
  }
}

class ReviewPage {
  recording = null;
  selected = null;
  mode = null;
  isGalleryVisible = false;
  showsCandidates = false;
  hidesOutlines = false;
  requestQueue = Promise.resolve(); // serialises the requests that update the state
  #pendingVerdictKeys = new Set();
  #urlTimer;

  constructor(id, startFrame, signal) {
    Object.assign(this, { id, startFrame, signal, url: `/api/recordings/${id}` });
    this.frameCanvas = new FrameCanvas(getElement("stage"), getElement("notice"), (result) => this.#getShapes(result), signal);
    this.timeline = new Timeline(getElement("track"), (frame) => this.seekFrame(frame), signal);
    this.gallery = new Gallery(getElement("gallery"), (frame) => this.seekFrame(frame));
    for (const type of ["pointerdown", "pointermove", "pointerup"]) {
      this.frameCanvas.canvas.addEventListener(type, (event) => this.mode?.handlePointer?.(event));
    }
    signal.addEventListener("abort", () => this.player?.close());
  }

  refreshState() {
    return this.#enqueueRequest(async () => {
      try {
        const state = await fetchJson(`${this.url}?known=${this.recording?.state.version}`);
        if (state) await this.#applyState(state);
        if (!this.signal.aborted) renderWarnings(this);
      } catch (error) {
        if (!this.signal.aborted) setText(getElement("warning"), getElement("offline").hidden && error.message);
      }
    });
  }

  /** Post `decision`, and resolve to whether the server saved it. */
  submitDecision(decision) {
    const body = JSON.stringify({ ...decision, results: this.recording.state.results });
    getElement("saved").textContent = "Saving…";
    return this.#enqueueRequest(async () => {
      let isSaved = true;
      try {
        const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, keepalive: true };
        await this.#applyState(await fetchJson(`${this.url}/decisions`, options));
      } catch (error) {
        isSaved = false;
        showToast(error.message, true);
        this.refreshState();
      }
      if (this.signal.aborted) return false;
      getElement("saved").textContent = isSaved ? "Saved" : "Not saved";
      getElement("saved").className = isSaved ? "muted" : "warn";
      return isSaved;
    });
  }

  /** Selects the next finding before the response arrives, so that a fast second verdict cannot overwrite this one. */
  async submitVerdict({ key }, status) {
    const request = this.submitDecision({ action: "verdict", finding: key, status });
    if (status === "unreviewed") return;
    this.#pendingVerdictKeys.add(key);
    const next = this.#findNextUnreviewed();
    if (next) this.selectFinding(next);
    const isSaved = await request;
    this.#pendingVerdictKeys.delete(key);
    if (isSaved && !next) showToast("Every finding is reviewed.");
  }

  seekFrame(frame) {
    this.setGalleryVisible(false);
    this.player.seekFrame(frame);
  }

  selectFinding(finding) {
    this.selected = finding;
    this.setGalleryVisible(false);
    this.player.seekFrame(finding.best[0], this.#findNextUnreviewed()?.best[0]);
    this.#renderSelection();
  }

  selectAdjacentFinding(direction) {
    const { findings } = this.recording.state;
    const { frame } = this.player;
    const findByFrame = () =>
      direction > 0 ? findings.find(({ best }) => best[0] >= frame) : findings.findLast(({ best }) => best[0] <= frame);
    const next = this.selected ? findings[findings.indexOf(this.selected) + direction] : findByFrame();
    if (next ?? this.selected) this.selectFinding(next ?? this.selected);
  }

  setMode(mode) {
    this.mode = mode;
    setText(getElement("prompt"), mode?.prompt);
    this.frameCanvas.canvas.classList.toggle("drawing", !!mode?.handlePointer);
    this.frameCanvas.drawFrame();
  }

  setGalleryVisible(isVisible) {
    this.isGalleryVisible = isVisible && this.recording.isStills && this.recording.frameCount > 1;
    getElement("gallery").hidden = !this.isGalleryVisible;
    getElement("viewport").hidden = getElement("transport").hidden = this.isGalleryVisible;
    if (!this.isGalleryVisible) return;
    this.selected = null;
    this.setMode(null);
    this.#renderSelection();
    this.gallery.renderPage(this.recording, this.player.frame);
    history.replaceState(null, "", `#${this.id}`);
  }

  toggleOption(name) {
    this[name] = !this[name];
    getElement("candidates").ariaPressed = this.showsCandidates;
    renderWarnings(this);
    this.frameCanvas.drawFrame();
  }

  #enqueueRequest(task) {
    return (this.requestQueue = this.requestQueue.then(task));
  }

  #findNextUnreviewed() {
    const { findings } = this.recording.state;
    const index = findings.indexOf(this.selected);
    const needsVerdict = (finding) =>
      finding.status === "unreviewed" && finding !== this.selected && !this.#pendingVerdictKeys.has(finding.key);
    return findings.slice(index + 1).find(needsVerdict) ?? findings.find(needsVerdict);
  }

  async #applyState(state) {
    const previous = this.recording?.state;
    const hasNewResults = previous?.results !== state.results || previous.problem !== state.problem;
    const timeline = hasNewResults && (await fetchJson(`${this.url}/timeline`));
    if (this.signal.aborted) return;
    if (hasNewResults) this.recording = new Recording(this.url, timeline, state);
    else this.recording.setState(state);
    if (this.selected) {
      // A merge or split changes the key, so fall back to the finding that contains the same best detection.
      const { key, best, parts } = this.selected;
      const replacements = parts.map(([track]) => this.recording.getFindingForPolyp(...best, Math.max(track, 0)));
      this.selected = this.recording.findingsByKey.get(key) ?? replacements.find(Boolean) ?? null;
    }
    if (hasNewResults) this.#resetPlayer(!previous);
    else this.#syncSelection();
    this.#renderPage();
  }

  #resetPlayer(isFirstLoad) {
    const { recording, player: previousPlayer } = this;
    previousPlayer?.close();
    this.player = new Player(this.url, recording.timestampsMs, {
      onFrame: (packet, bitmap) => this.frameCanvas.showFrame(packet, bitmap),
      onNotice: (text) => this.frameCanvas.showFrame({ problem: text }, null),
      onPositionChange: () => {
        this.#syncSelection();
        this.#renderPosition();
      },
    });
    this.player.speed = previousPlayer?.speed ?? 1;
    getElement("page").classList.toggle("stills", recording.isStills);
    getElement("page").classList.toggle("blank", !recording.frameCount);
    getElement("to-gallery").hidden = !recording.isStills || recording.frameCount < 2;
    const frame = isFirstLoad ? this.startFrame : previousPlayer.frame;
    const firstFinding = this.#findNextUnreviewed() ?? recording.state.findings[0];
    if (frame >= 0) this.player.seekFrame(frame);
    else if (recording.isStills && recording.frameCount > 1) this.setGalleryVisible(true);
    else if (firstFinding) this.selectFinding(firstFinding);
    else this.player.seekFrame(0);
  }

  #getShapes({ frame, polyps, candidates }) {
    const { recording, mode } = this;
    const candidateShapes = this.showsCandidates ? candidates.map(createCandidateShape) : [];
    const polypShapes = polyps.map((polyp, index) => {
      const finding = recording.getFindingForPolyp(frame, index, polyp.track);
      return { ...createPolypShape(polyp, finding?.label, finding?.status), isBold: finding === this.selected };
    });
    const missedShapes = recording.getMissedPolypsAt(frame).map(({ box }) => ({ box, kind: "missed", label: "+ missed" }));
    const shapes = this.hidesOutlines ? [] : [...candidateShapes, ...polypShapes, ...missedShapes];
    return mode?.getShape ? [...shapes, mode.getShape()] : shapes;
  }

  #renderPage() {
    const { recording } = this;
    const removeMark = (id) => this.submitDecision({ action: "undo", id });
    renderHeader(recording);
    renderMarks(getElement("marks"), recording, (frame) => this.seekFrame(frame), removeMark);
    if (this.isGalleryVisible) this.gallery.renderPage(recording);
    this.#renderSelection(false);
    this.#renderPosition();
  }

  #renderSelection(shouldScroll = true) {
    renderFindings(getElement("cards"), this.recording, this.selected, (key) => {
      const finding = this.recording.findingsByKey.get(key);
      if (this.mode?.handleCardClick) this.mode.handleCardClick(finding);
      else this.selectFinding(finding);
    });
    if (shouldScroll) getElement("cards").querySelector(".selected")?.scrollIntoView({ block: "nearest" });
    this.timeline.showRecording(this.recording, this.selected);
    this.frameCanvas.drawFrame();
  }

  /** Shortcuts apply to the selected finding, so it must be one in the current frame. */
  #syncSelection() {
    const visibleFindings = this.recording.getFindingsAt(this.player.frame);
    if (this.isGalleryVisible || visibleFindings.includes(this.selected)) return;
    const next = visibleFindings[0] ?? (this.recording.isStills ? null : this.selected);
    if (next === this.selected) return;
    this.selected = next;
    this.#renderSelection();
  }

  #renderPosition() {
    const { recording } = this;
    const { frame, isPlaying } = this.player;
    if (!recording.frameCount) return;
    const text = formatPosition(recording, frame);
    getElement("position").textContent = text;
    setText(getElement("play"), isPlaying ? "Pause" : "Play");
    this.timeline.movePlayhead(frame, text);
    if (this.mode?.handlePointer && this.mode.frame !== frame) this.setMode(null);
    // Store the frame in the URL, so that a reload restores it.
    clearTimeout(this.#urlTimer);
    this.#urlTimer = setTimeout(() => {
      if (!this.signal.aborted && !this.isGalleryVisible) history.replaceState(null, "", `#${this.id}/${frame}`);
    }, URL_DEBOUNCE_MS);
  }
}
