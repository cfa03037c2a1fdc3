// Shows a reply's body: text as it streams, a picture, a recording, or a file to save.

import { el } from "./dom.js";

const MAX_SHOWN_CHARS = 100_000;
const MAX_REPLY_BYTES = 64 * 2 ** 20;
// Handlers seldom label their bytes, so these go by how a file begins. Not SVG, which can hold a script.
const FORMATS = [
  [/^\x89PNG/, "image/png", "png"],
  [/^\xff\xd8\xff/, "image/jpeg", "jpg"],
  [/^GIF8[79]a/, "image/gif", "gif"],
  [/^RIFF....WEBP/s, "image/webp", "webp"],
  [/^....ftypavif/s, "image/avif", "avif"],
  [/^BM....\0\0\0\0/s, "image/bmp", "bmp"],
  [/^RIFF....WAVE/s, "audio/wav", "wav"],
  [/^(ID3[\x02-\x04]|\xff[\xfb\xf3\xf2\xe3])/, "audio/mpeg", "mp3"],
  [/^OggS\0/, "audio/ogg", "ogg"],
  [/^fLaC[\0\x80]/, "audio/flac", "flac"],
  [/^....ftypM4A/s, "audio/mp4", "m4a"],
  [/^\x93NUMPY/, "", "npy"],
  [/^%PDF-/, "", "pdf"],
  [/^PK\x03\x04/, "", "zip"],
];

let blobUrl = "";

export function clearBody(parent) {
  URL.revokeObjectURL(blobUrl);
  parent.replaceChildren();
}

/** If the reply breaks off this throws, and the text so far stays. */
export async function showBody(response, parent) {
  const pre = el("pre", {});
  const decoder = new TextDecoder("utf-8", { fatal: true });
  const chunks = [];
  let text = ""; // It becomes null once the bytes prove not to be text.
  let size = 0;
  const reader = response.body?.getReader();
  for (let next; reader && !(next = await reader.read()).done; ) {
    if ((size += next.value.length) > MAX_REPLY_BYTES) throw new Error(`It is over ${MAX_REPLY_BYTES / 2 ** 20} MiB.`);
    chunks.push(next.value);
    if (text === null || text.length > MAX_SHOWN_CHARS) continue;
    text = extend(text, decoder, next.value);
    pre.textContent = text?.slice(0, MAX_SHOWN_CHARS) ?? "";
    if (text && !pre.isConnected) parent.replaceChildren(pre);
  }
  if (!size) return;
  const start = String.fromCharCode(...new Uint8Array(await new Blob(chunks).slice(0, 16).arrayBuffer()));
  const ofText = /json/.test(response.headers.get("Content-Type")) ? "json" : "txt";
  const [, type, extension] = FORMATS.find(([pattern]) => pattern.test(start)) ?? [, "", text === null ? "bin" : ofText];
  blobUrl = URL.createObjectURL(new Blob(chunks, { type: type || "application/octet-stream" }));
  const link = el("a", { href: blobUrl, download: `reply.${extension}` }, `Save all ${size.toLocaleString("en")} bytes`);
  const preview = type.startsWith("image/") ? el("img", { src: blobUrl, alt: "The reply" })
    : type ? el("audio", { src: blobUrl, controls: "", "aria-label": "The reply" })
    : text && pre;
  parent.replaceChildren(el("div", {}, preview, link));
}

function extend(text, decoder, chunk) {
  try {
    return chunk.includes(0) ? null : text + decoder.decode(chunk, { stream: true });
  } catch {
    return null;
  }
}
