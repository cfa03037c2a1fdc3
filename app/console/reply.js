// Shows a reply: its status and times, then text as it streams, a picture, a recording, or a file to save.

import { counted, el, figure } from "./dom.js";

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

export class Reply {
  #status = el("p", { class: "status", role: "status" });
  #body = el("div", { class: "content" });
  #problem = el("p", { class: "problem" });
  #blobUrl = "";
  node = el("output", { class: "reply", "aria-live": "off", hidden: "" }, this.#status, this.#problem, this.#body);

  clear() {
    URL.revokeObjectURL(this.#blobUrl);
    for (const part of this.node.children) part.replaceChildren();
    this.node.hidden = true;
  }

  /** `coming` is the promise of a response. This resolves to the error that it was rejected with, if any. */
  async show(coming) {
    const started = performance.now();
    let response, refusal;
    this.#showStatus(null, "Waiting", "busy");
    try {
      response = await coming.catch((error) => (refusal = error).response ?? Promise.reject(error));
      this.#showStatus(response, "Receiving", "busy");
      await this.#showBody(response);
      this.#showStatus(response, `${response.status} ${response.statusText}`, response.ok ? "good" : "bad", started);
    } catch (error) {
      const stopped = error.name === "AbortError";
      this.#showStatus(response, stopped ? "Stopped" : response ? "Broke off" : "No answer", stopped ? "warn" : "bad", started);
      // A browser's TypeError says no more than "network error".
      const lost = response ? "The reply broke off before its end. The model's failures may say why." : "The server did not answer.";
      if (!stopped) this.#problem.textContent = error instanceof TypeError ? lost : error.message;
    }
    return refusal;
  }

  #showStatus(response, word, tone, started) {
    const header = (name) => response?.headers.get(name) ?? "";
    const timings = [...header("Server-Timing").matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => [name, Number(ms)]);
    if (started) timings.push(["total", performance.now() - started]);
    const notes = [...timings.map(([name, ms]) => `${name} ${figure(ms)} ms`), header("Content-Type").split(";")[0]];
    this.node.hidden = false;
    this.#status.replaceChildren(el("span", { class: `pill ${tone}` }, word), ...notes.map((note) => el("small", {}, note)));
  }

  /** If the reply breaks off this throws, and the text so far stays. */
  async #showBody(response) {
    const pre = el("pre", { tabindex: 0 });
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
      if (text && !pre.isConnected) this.#body.replaceChildren(pre);
    }
    if (!size) return;
    const start = String.fromCharCode(...new Uint8Array(await new Blob(chunks).slice(0, 16).arrayBuffer()));
    const isJson = /^application\/json\b(?!l)/.test(response.headers.get("Content-Type"));
    const isCut = text?.length > MAX_SHOWN_CHARS;
    if (text && isJson && !isCut) pre.textContent = indented(text);
    const [, type, extension] = FORMATS.find(([pattern]) => pattern.test(start)) ?? [, "", text === null ? "bin" : isJson ? "json" : "txt"];
    const url = (this.#blobUrl = URL.createObjectURL(new Blob(chunks, { type: type || "application/octet-stream" })));
    const preview = type.startsWith("image/") ? el("img", { src: url, alt: "The reply" })
      : type ? el("audio", { src: url, controls: "", "aria-label": "The reply" })
      : text && pre;
    const link = el("a", { href: url, download: `reply.${extension}` }, `Save all ${counted(size, "byte")}`);
    this.#body.replaceChildren(...[preview, isCut && el("small", {}, "Only the start is shown."), link].filter(Boolean));
  }
}

/** Only the spaces change, since parsing would round large integers. A list of numbers keeps to one line. */
function indented(json) {
  try {
    JSON.parse(json);
  } catch {
    return json;
  }
  let depth = 0;
  const newLine = (step) => `\n${"  ".repeat(Math.min((depth += step), 20))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\[[^[\]{}"]*\]|\{\s*\}|\s+|[[\]{},:]/g, (token) => {
    if (token.startsWith('"')) return token;
    if (token.length > 1 || /\s/.test(token)) return token.replace(/\s/g, "").replaceAll(",", ", ");
    return token === ":" ? ": " : token === "," ? `,${newLine(0)}` : "[{".includes(token) ? token + newLine(1) : newLine(-1) + token;
  });
}

function extend(text, decoder, chunk) {
  try {
    return chunk.includes(0) ? null : text + decoder.decode(chunk, { stream: true });
  } catch {
    return null;
  }
}
