// The live page. Each long poll returns the newest frame, so latency cannot accumulate.

import { decodeBitmap, fetchPackets, sendRequest } from "./api.js";
import { createCard } from "./cards.js";
import { formatCount, formatTime, getElement, mountTemplate, renderList, setText, showToast, sleep } from "./dom.js";
import { FrameCanvas, createPolypShape } from "./frame-canvas.js";

const WARNINGS = {
  waiting: "Waiting for the first frame…",
  signal_lost: "Signal lost: nothing is being analysed. Reconnecting.",
  signal_frozen: "Picture frozen: the source keeps sending the same picture.",
  ended: "The live run has ended. To check its findings, run polypsight review on its directory.",
};
const CARD_UPDATE_INTERVAL_MS = 1000; // throttles updates of existing cards
const RESPONSE_TIMEOUT_MS = 3000; // the server responds within one second even without a new frame
const CONFIRMATION_TIMEOUT_MS = 2500;
const ALERT_TONE_HZ = 880;
const WARNING_TONE_HZ = 330;

export async function showLivePage(signal) {
  mountTemplate("live-page");
  const getShapes = (result) => result.polyps.map((polyp) => ({ ...createPolypShape(polyp), isBold: true }));
  const frameCanvas = new FrameCanvas(getElement("stage"), getElement("notice"), getShapes, signal);
  const playTone = bindSoundButton(signal);
  bindCommandButton("procedure", "Start a new procedure? Later polyps will not join these findings.");
  bindCommandButton("stop", "Stop the live analysis?");
  const clearFrame = (warning) => {
    if (signal.aborted) return;
    frameCanvas.showFrame({}, null);
    setText(getElement("warning"), warning);
  };
  let [previous, nextCardUpdateMs] = [null, 0];
  while (!signal.aborted && previous?.signal !== "ended") {
    const watchdog = setTimeout(clearFrame, RESPONSE_TIMEOUT_MS, "No picture is coming from polypsight.");
    try {
      const [packet] = await fetchPackets(`/api/live/after/${previous?.serial ?? 0}`);
      const bitmap = await decodeBitmap(packet);
      if (signal.aborted) return;
      const { result, findings, procedure } = packet;
      frameCanvas.showFrame(packet, bitmap);
      setText(getElement("warning"), WARNINGS[packet.signal]);
      getElement("metadata").textContent = `Procedure ${procedure}${result ? ` · ${formatTime(result.time)}` : ""}`;
      if (previous && packet.alerts > previous.alerts) playTone(ALERT_TONE_HZ);
      if (previous && packet.signal !== previous.signal && WARNINGS[packet.signal]) playTone(WARNING_TONE_HZ);
      if (!result || findings.length !== previous?.findings.length || performance.now() > nextCardUpdateMs) {
        nextCardUpdateMs = performance.now() + CARD_UPDATE_INTERVAL_MS;
        renderCards(findings);
      }
      previous = packet;
    } catch (error) {
      clearFrame(error.message);
      await sleep(1000);
    } finally {
      clearTimeout(watchdog);
    }
  }
  if (!signal.aborted) getElement("procedure").disabled = getElement("stop").disabled = true;
}

function renderCards(findings) {
  getElement("progress").textContent = `${formatCount(findings.length, "finding")} so far`;
  const items = findings.toReversed().map(({ label, times, spans, best, confidence, type }) => ({
    label,
    confidence,
    type,
    rangeText: times.map((time) => formatTime(time)).join(" – "),
    spanCount: spans.length,
    imageUrl: `/api/live/picture/${label}?frame=${best[0]}`,
  }));
  renderList(getElement("cards"), items, createCard);
}

/** A second click confirms the command. `window.confirm` would block rendering. */
function bindCommandButton(command, question) {
  let promptedAtMs = -Infinity;
  getElement(command).onclick = () => {
    const isConfirmed = performance.now() - promptedAtMs < CONFIRMATION_TIMEOUT_MS;
    promptedAtMs = isConfirmed ? -Infinity : performance.now();
    if (!isConfirmed) return showToast(`${question} Click again to confirm.`);
    setText(getElement("toast"));
    sendRequest(`/api/live/${command}`, { method: "POST" }).catch((error) => showToast(error.message, true));
  };
}

/** Return `playTone(frequency)`, which is silent until sound is enabled: browsers require a user gesture. */
function bindSoundButton(signal) {
  let audioContext = null;
  const playTone = (frequency) => {
    if (!audioContext) return;
    const [oscillator, gainNode] = [new OscillatorNode(audioContext, { frequency }), new GainNode(audioContext)];
    const endTime = audioContext.currentTime + 0.25;
    gainNode.gain.setValueAtTime(0.25, audioContext.currentTime).exponentialRampToValueAtTime(0.001, endTime);
    oscillator.connect(gainNode).connect(audioContext.destination);
    oscillator.start();
    oscillator.stop(endTime);
  };
  getElement("sound").onclick = () => {
    audioContext?.close();
    audioContext = audioContext ? null : new AudioContext();
    getElement("sound").ariaPressed = Boolean(audioContext);
    playTone(ALERT_TONE_HZ);
  };
  signal.addEventListener("abort", () => audioContext?.close());
  return playTone;
}
