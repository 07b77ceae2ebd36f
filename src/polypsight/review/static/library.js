// The list of recordings, and drag-and-drop uploads.

import { fetchJson, sendRequest } from "./api.js";
import { createElement, formatCount, formatPercent, getElement, mountTemplate, renderList, showToast, sleep } from "./dom.js";

const KIND_LABELS = { video: "Video", stills: "Stills", image: "Image", sequence: "Sequence", live: "Live" };
const JOB_STATE_LABELS = { copying: "Copying", waiting: "Waiting", running: "Analysing", done: "Done" };
const POLL_INTERVAL_MS = 300;
const IDLE_EXTRA_INTERVALS = 6; // added between polls while no job or upload is active
const activeUploads = new Set();
let uploadQueue = Promise.resolve();

export async function showLibraryPage(signal) {
  mountTemplate("library-page");
  getElement("choose").onclick = () => getElement("file").click();
  getElement("file").onchange = ({ target }) => {
    enqueueUploads([...target.files]);
    target.value = "";
  };
  while (!signal.aborted) {
    const listing = await fetchJson("/api/recordings").catch(() => null);
    if (signal.aborted) return;
    if (listing) renderListing(listing);
    const isBusy =
      listing?.jobs.some((job) => ["waiting", "running"].includes(job.state)) ||
      listing?.recordings.some((row) => row.counting);
    await sleep(POLL_INTERVAL_MS);
    for (let count = 0; count < IDLE_EXTRA_INTERVALS && !isBusy && !activeUploads.size; count++) {
      await sleep(POLL_INTERVAL_MS);
    }
  }
}

function renderListing({ recordings, jobs, live }) {
  const unreviewedCount = recordings.filter((row) => row.unreviewed).length;
  getElement("totals").textContent = recordings.length
    ? `${formatCount(recordings.length, "recording")}, ${unreviewedCount || "none"} with findings to review`
    : "There are no results in this directory yet.";
  getElement("to-live").hidden = !live;
  getElement("recordings").hidden = !recordings.length;
  renderList(getElement("rows"), recordings, createRecordingRow);
  // Progress is updated in place, so that a button is not replaced during a click.
  const allJobs = [...jobs, ...activeUploads];
  const rows = renderList(getElement("jobs"), allJobs.map(({ done, total, ...rest }) => rest), createJobRow);
  allJobs.forEach(({ done, total }, index) => {
    const progressBar = rows[index].querySelector("progress");
    if (progressBar && total) progressBar.value = done / total;
  });
}

function createRecordingRow(row) {
  const createCell = (className, ...content) => createElement("td", { className }, content);
  const findingCount = row.unreviewed + row.accepted + row.rejected;
  return createElement(
    "tr",
    { onclick: () => (location.hash = row.id) },
    createCell(
      "",
      createElement("a", { href: `#${row.id}` }, row.name),
      createElement("div", { className: "muted" }, [KIND_LABELS[row.kind], row.folder].filter(Boolean).join(" · ")),
    ),
    row.status === "complete"
      ? createCell("", "Complete")
      : createCell("warn", row.error ?? `${row.frames ? "Partial" : "No results"}: ${row.cause}`),
    // These cells are empty, not zero, if no frame was analysed.
    createCell("number", row.frames && row.frames.toLocaleString("en")),
    createCell("number", row.frames && formatPercent(row.usable / row.frames)),
    createCell("number", findingCount >= 0 && String(findingCount)),
    createCell("", row.counting ? "Counting…" : findingCount >= 0 && createReviewStatus(row, findingCount)),
  );
}

function createReviewStatus({ unreviewed, accepted, rejected, missed, unmatched }, findingCount) {
  const [status, text] = !findingCount
    ? ["rejected", "No findings"]
    : unreviewed
      ? ["unreviewed", `○ ${unreviewed} to review`]
      : ["accepted", "✓ Reviewed"];
  const details = Object.entries({ accepted, rejected, missed, "no longer matching": unmatched })
    .filter(([, count]) => count)
    .map(([name, count]) => `${count} ${name}`);
  return createElement(
    "div",
    {},
    createElement("span", { className: `status ${status}` }, text),
    createElement("div", { className: "muted" }, details.join(", ")),
  );
}

function createJobRow({ id, name, state, problem: error, recording }) {
  const isFinished = state === "done" || state === "failed";
  const deleteJob = () => sendRequest(`/api/jobs/${id}`, { method: "DELETE" }).catch(() => {});
  return createElement(
    "div",
    { className: `job ${state}` },
    createElement("strong", {}, name),
    createElement("span", { className: error ? "warn" : "muted" }, error ?? JOB_STATE_LABELS[state]),
    !isFinished && createElement("progress"),
    recording && createElement("a", { className: "button primary", href: `#${recording}` }, "Review"),
    state !== "copying" && createElement("button", { onclick: deleteJob }, isFinished ? "Dismiss" : "Stop"),
  );
}

export function registerDropHandlers() {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragstart", (event) => event.preventDefault()); // the page's images must not be uploaded
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    getElement("drop-overlay").hidden = false;
  });
  addEventListener("dragleave", (event) => (getElement("drop-overlay").hidden ||= !event.relatedTarget));
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    getElement("drop-overlay").hidden = true;
    if (location.hash === "#live") return showToast("Leave the live picture to analyse a file.", true);
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const files = items.filter((item) => !item.webkitGetAsEntry()?.isDirectory);
    if (files.length < items.length) showToast("For a directory, run polypsight predict on it.", true);
    enqueueUploads(files.map((item) => item.getAsFile()));
    if (files.length) location.hash = "";
  });
  addEventListener("beforeunload", (event) => activeUploads.size && event.preventDefault());
}

function enqueueUploads(files) {
  for (const file of files) {
    const job = { id: Math.random(), name: file.name, state: "copying", done: 0, total: file.size };
    activeUploads.add(job);
    uploadQueue = uploadQueue.then(() => uploadFile(file, job)).finally(() => activeUploads.delete(job));
  }
}

/** Uses XMLHttpRequest, because fetch does not report upload progress. */
function uploadFile(file, job) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("POST", `/api/jobs?${new URLSearchParams({ name: file.name })}`);
    request.upload.onprogress = (event) => (job.done = event.loaded);
    request.onloadend = () => {
      if (request.status !== 204) showToast(request.responseText || `${file.name}: could not be copied`, true);
      resolve();
    };
    request.send(file);
  });
}
