// The form that sends one request to the selected model.

import { askForKeys, KeyRefused, predict } from "./api.js";
import { byId, el, figure } from "./dom.js";
import { bodyFields, follow, FORM, useDocument } from "./fields.js";
import { clearBody, showBody } from "./reply.js";
import { anchorOf } from "./views.js";

const PLACEHOLDERS = { text: "Sent as text/plain", json: '{"inputs": [1, 2, 3]}' };

const form = byId("try");
const fields = form.elements;
let model = null;
let running = null;
let builtFor = "";
let properties = null; // Of the JSON object that the form stands for, unless it has files.

export function aimAt(selected) {
  if (model && anchorOf(model) !== anchorOf(selected)) {
    running?.abort();
    clear();
    form.reset();
    build({ takes: {} });
  }
  model = selected;
  if (model.schema) build(model.schema);
}

/** Offer what the model takes. What was typed stays until the schema changes. */
function build(schema) {
  if (builtFor === (builtFor = JSON.stringify(schema))) return;
  const { takes } = useDocument(schema);
  const json = takes["application/json"];
  const named = [takes[FORM], json].find((each) => follow(each?.schema).properties);
  properties = named && !takes[FORM] ? follow(named.schema).properties : null;
  byId("fields").replaceChildren(...(named ? bodyFields(FORM, { ...takes, [FORM]: named }) : []));
  // A model's fields belong to no form, since one of them may be called "text" or "send".
  for (const input of byId("fields").querySelectorAll("input")) input.setAttribute("form", "none");
  byId("form-tab").hidden = !named;
  if (json?.example !== undefined) fields.text.value ||= JSON.stringify(json.example, null, 2);
  if (named || json || fields.kind.value === "form") fields.kind.value = named ? "form" : json ? "json" : "text";
  showInput();
}

async function send() {
  clear();
  running = new AbortController();
  fields.send.disabled = true;
  fields.stop.hidden = false;
  const [asked, started] = [anchorOf(model), performance.now()];
  let refusal = null;
  let response = null;
  try {
    response = await predict(model, ...requestBody(), running.signal);
    showStatus(response, ["Receiving", "busy"]);
    await showBody(response, byId("reply-body"));
    showStatus(response, [`${response.status} ${response.statusText}`, response.ok ? "good" : "bad"], started);
  } catch (error) {
    if (error instanceof KeyRefused) refusal = error.message || "Predictions need the inference key.";
    else if (asked === anchorOf(model)) showBreak(error, response, started);
  } finally {
    running.abort();
    fields.send.disabled = false;
    fields.stop.hidden = true;
  }
  if (refusal && (await askForKeys("inference", refusal))) await send();
}

function showBreak(error, response, started) {
  const stopped = error.name === "AbortError";
  if (response || stopped) showStatus(response, stopped ? ["Stopped", "warn"] : ["Broke off", "bad"], started);
  // A browser's TypeError says no more than "network error".
  const lost = response ? "The reply broke off before its end. Recent failures may say why." : "The server did not answer.";
  if (!stopped) byId("try-problem").textContent = error instanceof TypeError ? lost : error.message;
}

function requestBody() {
  if (fields.kind.value === "form") {
    const body = new FormData();
    for (const input of byId("fields").querySelectorAll("input")) {
      for (const value of input.files ?? (input.value ? [input.value] : [])) body.append(input.name, value);
    }
    if (!properties) return [body, ""];
    const member = ([name, text]) => `${JSON.stringify(name)}: ${asJson(text, follow(properties[name]))}`;
    return [`{${[...body].map(member).join(", ")}}`, "application/json"];
  }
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

/** What is not JSON goes as a string, and the server says if that will not do. */
function asJson(text, schema) {
  const takesText = [schema, ...(schema.anyOf ?? [])].some((each) => follow(each).type === "string");
  try {
    if (typeof JSON.parse(text) === "object" || !takesText) return schema.type === "string" ? JSON.stringify(text) : text;
  } catch {}
  return JSON.stringify(text);
}

function showStatus(response, [word, tone], started) {
  const timings = [...(response?.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const parts = [...timings.map(([, name, ms]) => [name, Number(ms)]), ["total", started && performance.now() - started]];
  byId("reply").hidden = false;
  byId("reply-status").replaceChildren(
    el("span", { class: `pill ${tone}` }, word),
    ...parts.filter(([, ms]) => ms != null).map(([name, ms]) => el("small", {}, `${name} ${figure(ms)} ms`)),
  );
}

function clear() {
  clearBody(byId("reply-body"));
  byId("try-problem").textContent = "";
  byId("reply").hidden = true;
}

function showInput() {
  const kind = fields.kind.value;
  fields.text.hidden = !(kind in PLACEHOLDERS);
  byId("fields").hidden = kind !== "form";
  fields.file.hidden = kind !== "file";
  fields.text.placeholder = PLACEHOLDERS[kind] ?? "";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.type === "text")) fields.send.click();
});
form.addEventListener("change", showInput);
fields.stop.addEventListener("click", () => running.abort());
showInput();
