// Shows the OpenAPI document: a card for each route, with its types and a form that calls it.

import { byId, el, place, search } from "./dom.js";
import { RequestForm } from "./form.js";
import { askForKeys, call, keyEvents } from "./keys.js";
import { follow, typeOf, useDocument } from "./schema.js";

const TONES = { get: "busy", post: "good", put: "warn", patch: "warn", delete: "bad" };
const BEST_FIRST = ["management", "inference", "API"]; // Where either key will do, that of management is told more.

let cards = new Map(); // A card outlasts a new key, and so does what was typed into it.
const sections = new Map();

function sides(method, path, operation) {
  const roles = BEST_FIRST.filter((role) => operation["x-keys"]?.includes(role) ?? true);
  const form = new RequestForm(method.toUpperCase(), path, roles);
  const reply = follow(operation.responses["200"]);
  const gives = Object.keys(reply.content ?? {});
  const accept = gives.length > 1 ? [{ name: "Accept", in: "header", schema: { enum: gives } }] : [];
  form.offer(operation.requestBody?.content, [...(operation.parameters ?? []), ...accept]);
  const types = gives.flatMap((type) => [el("small", {}, type), el("pre", {}, typeOf(reply.content[type].schema))]);
  return el("div", { class: "sides" },
    el("div", { class: "side" }, operation.description && el("p", {}, operation.description), form.node),
    el("div", { class: "side" }, el("h2", {}, reply.description), ...types));
}

function card(method, path, operation) {
  const [role] = operation["x-keys"] ?? [];
  const summary = el("summary", {}, el("span", { class: `pill ${TONES[method] ?? ""}` }, method.toUpperCase()),
    el("code", {}, path), el("span", { class: "muted" }, operation.summary), role && el("small", {}, `needs the ${role} key`));
  const node = el("details", { class: "card" }, summary);
  node.addEventListener("toggle", () => node.append(sides(method, path, operation)), { once: true });
  return { node, tag: operation.tags[0], names: [path, path.split("/").at(-1), `${method} ${path} ${operation.summary}`] };
}

function showCards() {
  const wanted = byId("filter").value;
  const found = search([...cards.values()], wanted, ({ names }) => names);
  const tags = [...new Set([...(wanted.trim() ? [] : ["models"]), ...found.map(({ tag }) => tag)])];
  const shown = tags.filter((tag) => found.some((each) => each.tag === tag)).map((tag) => {
    if (!sections.has(tag)) sections.set(tag, el("section", {}, el("h2", {}, tag)));
    const section = sections.get(tag);
    place(section, [section.firstChild, ...found.filter((each) => each.tag === tag).map(({ node }) => node)]);
    return section;
  });
  place(byId("routes"), shown.length ? shown : [el("section", { class: "muted" }, "No route matches.")]);
}

/** `listener` is the server's other one. A loopback address is only right as it stands. */
function linkTo(link, page, listener) {
  if (listener.port) link.href = `${listener.scheme}://${listener.host || location.hostname}:${listener.port}/${page}`;
  else link.removeAttribute("href");
  link.lastChild.textContent = listener.port ? ` (port ${listener.port})` : " (on a Unix socket)";
}

async function showLinks({ inference, management }) {
  byId("elsewhere").hidden = !inference;
  if (inference) linkTo(byId("other-docs"), "docs", inference);
  // A proxy may have put both listeners under one address.
  if (management && !(await fetch("console", { method: "HEAD" })).ok) linkTo(byId("console"), "console", management);
}

async function read(roles) {
  const response = await call("/openapi.json", roles);
  const api = await response.json();
  if (!response.ok) throw new Error(api.message);
  return api;
}

async function show() {
  let api;
  try {
    api = await read(BEST_FIRST);
    if (api["x-models-need"]) api = await read(["inference"]); // A token has one role.
  } catch (error) {
    byId("problem").textContent = `Cannot read openapi.json: ${error.message}`;
    return;
  }
  useDocument(api);
  const isFirst = !cards.size;
  const hadModels = [...cards.values()].some(({ tag }) => tag === "models");
  cards = new Map(Object.entries(api.paths).flatMap(([path, item]) => {
    // TorchServe predicts on any method, and one is enough to show.
    const methods = item.patch && item.post ? ["post"] : Object.keys(item);
    return methods.map((method) => [`${method} ${path}`, cards.get(`${method} ${path}`) ?? card(method, path, item[method])]);
  }));
  const models = [...cards.values()].filter(({ tag }) => tag === "models");
  if (models.length === 1 && !hadModels) models[0].node.open = true;
  byId("problem").textContent = "";
  byId("version").textContent = api.info.version;
  byId("locked").hidden = !api["x-models-need"];
  byId("locked-role").textContent = api["x-models-need"] ?? "";
  byId("no-models").hidden = Boolean(models.length || api["x-models-need"] || !api.paths["/predictions/{model_name}"]);
  showCards();
  if (isFirst) await showLinks(api["x-other-listeners"]);
}

byId("filter").oninput = showCards;
byId("filter").onkeydown = (event) => {
  const first = event.key === "Enter" && byId("routes").querySelector("details");
  if (!first) return;
  event.preventDefault();
  first.open = true;
  first.firstChild.focus();
};
byId("open-keys").onclick = () => askForKeys();
byId("unlock").onclick = () => askForKeys(byId("locked-role").textContent);
keyEvents.addEventListener("change", show); // A key may let its holder see the models.
show();
