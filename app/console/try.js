// The form that sends one request to the selected model.

import { askForKeys, KeyRefused, predict } from "./api.js";
import { byId, el, figure } from "./dom.js";
import { anchorOf } from "./views.js";

const MAX_SHOWN_CHARS = 100_000;
const MAX_REPLY_BYTES = 64 * 2 ** 20;
const PLACEHOLDERS = { text: "Sent as text/plain", json: '{"inputs": [1, 2, 3]}' };
// Not SVG, which can hold a script.
const PICTURE = /^image\/(png|jpeg|gif|webp|avif|bmp)\b/;

const form = byId("try");
const fields = form.elements;
let model = null;
let running = null;
let blobUrl = "";

export function aimAt(selected) {
  if (model && anchorOf(model) !== anchorOf(selected)) {
    running?.abort();
    clear();
  }
  model = selected;
}

async function send() {
  clear();
  running = new AbortController();
  fields.send.disabled = true;
  fields.stop.hidden = false;
  let refusal = null;
  try {
    const [body, type] = requestBody();
    const started = performance.now();
    const response = await predict(model, body, type, running.signal);
    showStatus(response);
    await showBody(response);
    showStatus(response, performance.now() - started);
  } catch (error) {
    if (error instanceof KeyRefused) refusal = error.message || "Predictions need the inference key.";
    else if (error.name !== "AbortError") byId("try-problem").textContent = error.message;
  } finally {
    running.abort();
    fields.send.disabled = false;
    fields.stop.hidden = true;
  }
  if (refusal && (await askForKeys("inference", refusal))) await send();
}

function requestBody() {
  const text = fields.text.value;
  if (fields.kind.value === "text") return [text, "text/plain; charset=utf-8"];
  if (fields.kind.value === "json") {
    JSON.parse(text); // Only to check it: the text goes as typed, large integers intact.
    return [text, "application/json"];
  }
  const [file] = fields.file.files;
  if (!file) throw new Error("Choose a file first.");
  return [file, file.type || "application/octet-stream"];
}

function showStatus(response, totalMs) {
  const timings = [...(response.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const parts = [...timings.map(([, name, ms]) => [name, Number(ms)]), ["total", totalMs]];
  byId("reply").hidden = false;
  byId("reply-status").replaceChildren(
    el("span", { class: `pill ${response.ok ? "good" : "bad"}` }, `${response.status} ${response.statusText}`),
    ...parts.filter(([, ms]) => ms != null).map(([name, ms]) => el("small", {}, `${name} ${figure(ms)} ms`)),
  );
}

/** Text appears as it streams. A picture is shown, and anything else is offered as a file. */
async function showBody(response) {
  const pre = el("pre", {});
  const decoder = new TextDecoder();
  const chunks = [];
  let text = "";
  let size = 0;
  for await (const chunk of chunksOf(response)) {
    if ((size += chunk.length) > MAX_REPLY_BYTES) throw new Error(`The reply is over ${MAX_REPLY_BYTES / 2 ** 20} MiB.`);
    chunks.push(chunk);
    if (text.length > MAX_SHOWN_CHARS) continue;
    text += decoder.decode(chunk, { stream: true });
    pre.textContent = text.slice(0, MAX_SHOWN_CHARS);
    if (!pre.isConnected) byId("reply-body").replaceChildren(pre);
  }
  const type = response.headers.get("Content-Type")?.match(PICTURE)?.[0];
  const binary = /[\0\uFFFD]/.test(text);
  if (!type && !binary && text.length <= MAX_SHOWN_CHARS) return;
  blobUrl = URL.createObjectURL(new Blob(chunks, { type: type ?? "application/octet-stream" }));
  const link = el("a", { href: blobUrl, download: "reply" }, `Save all ${size.toLocaleString("en")} bytes`);
  const preview = type ? el("img", { src: blobUrl, alt: "The reply" }) : !binary && pre;
  byId("reply-body").replaceChildren(el("div", {}, preview, link));
}

async function* chunksOf(response) {
  const reader = response.body?.getReader();
  for (let next; reader && !(next = await reader.read()).done; ) yield next.value;
}

function clear() {
  URL.revokeObjectURL(blobUrl);
  byId("try-problem").textContent = "";
  byId("reply-body").replaceChildren();
  byId("reply").hidden = true;
}

function showInput() {
  const kind = fields.kind.value;
  fields.text.hidden = kind === "file";
  fields.file.hidden = kind !== "file";
  fields.text.placeholder = PLACEHOLDERS[kind] ?? "";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) fields.send.click();
});
form.addEventListener("change", showInput);
fields.stop.addEventListener("click", () => running.abort());
showInput();
