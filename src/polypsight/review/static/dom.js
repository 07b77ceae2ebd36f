// DOM and formatting helpers. Strings only become text nodes, so names and notes cannot inject markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export function mountTemplate(templateId) {
  getElement("page").className = "";
  getElement("page").replaceChildren(getElement(templateId).content.cloneNode(true));
}

/** Set the text of `node`, and hide it if `text` is empty. */
export function setText(node, text) {
  if (node.textContent !== (text || "")) node.textContent = text || "";
  node.hidden = !text;
}

let toastTimer;
export function showToast(text, isError = false) {
  setText(getElement("toast"), text);
  getElement("toast").className = isError ? "error" : "";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setText(getElement("toast")), isError ? 7000 : 2500);
}

/** Reconcile the children of `parent` with `items`, reusing the nodes of items whose JSON is unchanged. */
export function renderList(parent, items, createNode) {
  const previousNodes = new Map([...parent.children].map((node) => [node.itemJson, node]));
  const nodes = items.map((item) => {
    const itemJson = JSON.stringify(item);
    return previousNodes.get(itemJson) ?? Object.assign(createNode(item), { itemJson });
  });
  const currentNodes = new Set(nodes);
  for (const node of [...parent.children]) if (!currentNodes.has(node)) node.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
  return nodes;
}

/** Create a lazy image that becomes invisible, but keeps its layout box, if `url` fails to load. */
export function createImage(url) {
  const onerror = ({ target }) => (target.style.visibility = "hidden");
  return createElement("img", { loading: "lazy", alt: "", src: url, onerror });
}

const colourCache = new Map();
/** Return the value of the CSS custom property `--name`. */
export function getColour(name) {
  if (!colourCache.has(name)) {
    colourCache.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`));
  }
  return colourCache.get(name);
}

/** Clear `canvas`, size it for the device pixel ratio, and return a context in CSS pixels. */
export function resetCanvas(canvas) {
  const { clientWidth, clientHeight } = canvas;
  const [width, height] = [clientWidth, clientHeight].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, clientWidth, clientHeight);
  return context;
}

export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

/** Format `seconds` as m:ss or h:mm:ss, truncated to `decimals` digits. */
export function formatTime(seconds, decimals = 0) {
  const [integer, fraction] = (Math.floor(seconds * 10 ** decimals + 1e-6) / 10 ** decimals)
    .toFixed(decimals)
    .split(".");
  const padNumber = (value) => String(Math.floor(value)).padStart(2, "0");
  const minutes = Math.floor(integer / 60);
  const prefix = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${padNumber(minutes % 60)}`;
  return `${prefix}:${padNumber(integer % 60)}${fraction ? `.${fraction}` : ""}`;
}
