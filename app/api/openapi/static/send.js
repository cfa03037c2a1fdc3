// Sends the request that a form describes, and shows the reply as it arrives.

import { byId, el } from "./dom.js";

const MAX_SHOWN_CHARS = 200_000;
const running = new WeakMap(); // For each output, the controller of the request that it shows.

export function authorization() {
  const key = byId("key").value.trim();
  return key ? { authorization: `Bearer ${key}` } : {};
}

function requestFor({ method, path, type, accept, inputs }) {
  const headers = { ...authorization(), ...(accept && { accept }) };
  const query = new URLSearchParams();
  let body;
  for (const input of inputs) {
    for (const value of input.files ?? (input.value ? [input.value] : [])) {
      const { place } = input.dataset;
      if (place === "path") path = path.replace(`{${input.name}}`, encodeURIComponent(value));
      else if (place === "query") query.append(input.name, value);
      else if (place === "header") headers[input.name] = value;
      else if (place === "form") (body ??= new FormData()).append(input.name, value);
      else body = value;
    }
  }
  if (body && !(body instanceof FormData) && !type.includes("*")) headers["content-type"] = type;
  return [`.${path}${query.size ? `?${query}` : ""}`, { method: method.toUpperCase(), headers, body }];
}

async function showText(response, output) {
  const shown = output.appendChild(el("pre", {}));
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece; reader && !(piece = await reader.read()).done; ) {
    shown.append(piece.value);
    if (shown.textContent.length > MAX_SHOWN_CHARS) {
      shown.append("\n… (the rest is not shown)");
      return reader.cancel();
    }
  }
  // Large integers would not survive being parsed.
  if (response.headers.get("content-type") === "application/json" && !/\d{16}/.test(shown.textContent.replace(/\.\d+/g, ""))) {
    try {
      shown.textContent = JSON.stringify(JSON.parse(shown.textContent), null, 2);
    } catch {} // A TorchServe handler may send NaN, and then the text stays as it came.
  }
}

async function showFile(response, type, output) {
  // An SVG could hold a script, so it is only ever offered as bytes to save.
  const isPicture = /^image\/(png|jpeg|gif|webp)/.test(type);
  const blob = new Blob([await response.blob()], { type: isPicture ? type : "application/octet-stream" });
  const url = URL.createObjectURL(blob);
  if (isPicture) output.append(el("img", { src: url, alt: "The reply" }));
  output.append(el("a", { href: url, download: "reply" }, `Save ${blob.size.toLocaleString("en")} bytes`));
}

export async function send(request, output) {
  running.get(output)?.abort();
  const controller = new AbortController();
  running.set(output, controller);
  for (const link of output.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  const stop = el("button", { type: "button" }, "Stop");
  stop.onclick = () => controller.abort();
  output.replaceChildren(stop);
  try {
    const started = performance.now();
    const [url, options] = requestFor(request);
    const response = await fetch(url, { ...options, signal: controller.signal });
    const type = response.headers.get("content-type") ?? "";
    const status = el("span", { class: `pill ${response.ok ? "good" : "bad"}` }, response.status);
    output.prepend(el("p", {}, status, " ", el("small", {}, `${Math.round(performance.now() - started)} ms  ${type}`)));
    await (/^$|^text\/|json/.test(type) ? showText(response, output) : showFile(response, type, output));
  } catch (error) {
    if (!controller.signal.aborted) output.append(el("p", { class: "problem" }, `The request broke off: ${error.message}`));
  }
  stop.remove();
}
