// HTTP requests to the review server.

import { getElement } from "./dom.js";

/** Return the response, or throw an error whose message can be displayed. */
export async function sendRequest(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    getElement("offline").hidden = false;
    throw new Error("polypsight is not answering.");
  }
  getElement("offline").hidden = true;
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** Return the parsed JSON body, or null for 204 (no change). */
export async function fetchJson(url, options) {
  const response = await sendRequest(url, options);
  return response.status === 204 ? null : response.json();
}

/** Parse frame packets: two big-endian uint32 lengths, a JSON header, and an optional JPEG. */
export async function fetchPackets(url) {
  const bytes = await (await sendRequest(url)).arrayBuffer();
  const view = new DataView(bytes);
  const packets = [];
  for (let offset = 0; offset < bytes.byteLength; ) {
    const jpegStart = offset + 8 + view.getUint32(offset);
    const end = jpegStart + view.getUint32(offset + 4);
    const header = JSON.parse(new TextDecoder().decode(bytes.slice(offset + 8, jpegStart)));
    const jpeg = end > jpegStart ? new Blob([bytes.slice(jpegStart, end)], { type: "image/jpeg" }) : null;
    packets.push({ ...header, jpeg });
    offset = end;
  }
  return packets;
}

export const decodeBitmap = async (packet) => (packet.jpeg ? createImageBitmap(packet.jpeg) : null);
