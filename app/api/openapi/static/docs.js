// Shows the OpenAPI document: a card for each route, with its types and a form that calls it.

import { byId, el } from "./dom.js";
import { bodyFields, field, follow, FORM, typeOf, useDocument } from "./fields.js";
import { authorization, send } from "./send.js";

const TONES = { get: "busy", post: "good", put: "warn", patch: "warn", delete: "bad" };

function choice(label, name, options) {
  const select = el("select", { name }, ...options.map((option) => el("option", {}, option)));
  return [el("label", {}, el("small", {}, label), select), select];
}

function requestForm(method, path, operation, output) {
  const form = el("form", { class: "side" }, operation.description && el("p", {}, operation.description));
  const content = operation.requestBody?.content;
  const body = el("div", { class: "fields" });
  const [typeLabel, type] = choice("Send", "content-type", Object.keys(content ?? {}));
  const gives = Object.keys(follow(operation.responses["200"]).content ?? {});
  const [acceptLabel, accept] = choice("Accept", "accept", gives);
  const parameters = (operation.parameters ?? []).map((each) =>
    field(each.name, { description: each.description, ...each.schema }, each.in, each.required));
  type.onchange = () => {
    // A model's query only repeats the names that a form or a JSON body already has.
    const repeats = operation.tags.includes("models") && [FORM, "application/json"].includes(type.value);
    body.replaceChildren(...[...(content ? bodyFields(type.value, content) : []), ...(repeats ? [] : parameters)].filter(Boolean));
  };
  type.onchange();
  form.append(...[content && typeLabel, body, gives.length > 1 && acceptLabel].filter(Boolean));
  form.append(el("button", { class: "primary" }, "Send"));
  form.onsubmit = (event) => {
    event.preventDefault();
    send({ method, path, type: type.value, accept: accept.value, inputs: body.querySelectorAll("[data-place]") }, output);
  };
  return form;
}

function replyTypes(operation) {
  const reply = follow(operation.responses["200"]);
  const types = Object.entries(reply.content ?? {}).flatMap(([type, each]) =>
    [el("small", {}, type), el("pre", {}, typeOf(each.schema))]);
  return [el("h2", {}, reply.description), ...types];
}

function card(method, path, operation) {
  const summary = el("summary", {}, el("span", { class: `pill ${TONES[method] ?? ""}` }, method.toUpperCase()),
    el("code", {}, path), el("span", { class: "muted" }, operation.summary), operation.security && el("small", {}, "needs a key"));
  const details = el("details", { class: "card" }, summary);
  details.addEventListener("toggle", () => {
    const output = el("output", {});
    const reply = el("div", { class: "side" }, output, ...replyTypes(operation));
    details.append(el("div", { class: "sides" }, requestForm(method, path, operation, output), reply));
  }, { once: true });
  return details;
}

function filter() {
  const wanted = byId("filter").value.toLowerCase();
  for (const each of document.querySelectorAll("details")) each.hidden = !each.firstChild.textContent.toLowerCase().includes(wanted);
}

async function show() {
  let api;
  try {
    const response = await fetch("openapi.json", { headers: authorization() });
    api = useDocument(await response.json());
    if (!response.ok) throw new Error(api.message);
  } catch (error) {
    byId("problem").textContent = `Cannot read openapi.json: ${error.message}`;
    return;
  }
  const groups = new Map([["models", []]]);
  for (const [path, item] of Object.entries(api.paths)) {
    // TorchServe predicts on any method, and one is enough to show.
    const methods = item.patch && item.post ? ["post"] : Object.keys(item);
    for (const method of methods) {
      const tag = item[method].tags[0];
      groups.set(tag, [...(groups.get(tag) ?? []), card(method, path, item[method])]);
    }
  }
  if (groups.get("models").length === 1) groups.get("models")[0].open = true;
  byId("problem").textContent = "";
  byId("version").textContent = api.info.version;
  byId("routes").replaceChildren(...[...groups].map(([tag, cards]) => el("section", {}, el("h2", {}, tag), ...cards)));
  filter();
}

byId("filter").oninput = filter;
byId("key").onchange = show; // A key may let its holder see the models.
show();
