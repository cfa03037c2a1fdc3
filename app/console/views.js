// The parts of the page that show the server's state.

import { byId, duration, el, figure, place, search, update } from "./dom.js";
import { STATUS } from "./health.js";

export const anchorOf = (model) => `#${encodeURIComponent(model.name)}/${encodeURIComponent(model.version)}`;

const natural = new Intl.Collator("en", { numeric: true }).compare;
export const inOrder = (a, b) => natural(a.name, b.name) || natural(a.version, b.version);

let scrolledTo = null;
let items = new Map();

/** Each model has its `health` and its `recent` figures. Those in trouble come first, so that a long list cannot hide them. */
export function showModels(models, selected) {
  const link = (model) => {
    const [word, tone] = model.health;
    const note = tone !== "good" ? word : model.recent.rate ? `${figure(model.recent.rate)} req/s` : "";
    return el("a", { href: anchorOf(model), "aria-current": model === selected, class: tone },
      el("span", { class: "state", role: "img", "aria-label": word }),
      el("b", {}, model.name),
      el("small", { class: "version" }, model.version, model.isShadow && " shadow"),
      el("small", { class: "rate" }, note));
  };
  const marked = ["bad", "warn"].flatMap((tone) => models.filter((model) => model.health[1] === tone));
  const wanted = byId("search").value.trim();
  // A model's name alone means its default version.
  const namesOf = (model) => [`${model.name}/${model.version}`, model.default ? model.name : `${model.name}/`];
  const found = wanted ? search(models, wanted, namesOf) : [...new Set([...marked, ...models])];
  items = new Map(found.map((model) => {
    const item = items.get(anchorOf(model)) ?? el("li", {});
    update(item, link(model));
    return [anchorOf(model), item];
  }));
  place(byId("models"), found.length ? [...items.values()] : [el("li", { class: "empty" }, "No model matches.")]);
  const attention = el("span", { class: `pill ${marked[0]?.health[1]}` }, `${marked.length} need${marked.length === 1 ? "s" : ""} attention`);
  update(byId("model-count"), new Text(wanted ? `${found.length} of ${models.length}` : models.length), ...(marked.length ? [attention] : []));
  if (scrolledTo === location.hash) return;
  if (!marked.length) byId("models").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  if (scrolledTo !== null) document.querySelector("main").scrollIntoView({ block: "start" });
  scrolledTo = location.hash;
}

export function showSummary(model, hasOtherVersions) {
  const [word, tone, why] = model.health;
  Object.assign(byId("why"), { hidden: !why, className: tone });
  update(byId("why"), new Text(why ?? ""));
  const facts = {
    Requests: model.totals.requests.toLocaleString("en"),
    Errors: (model.totals.errors + model.totals.rejected).toLocaleString("en"),
    Restarts: model.restarts,
    ...(model.memory_bytes && { Memory: `${figure(model.memory_bytes / 1e6)} MB` }),
    ...(model.idle_timeout && { "Sleeps after": duration(model.idle_timeout) }),
    ...(model.autoscale && { Workers: `${model.min_workers} to ${model.max_workers}` }),
    "Max batch": model.batch_size,
    "Max delay": `${figure(model.max_batch_delay_ms)} ms`,
    Timeout: `${figure(model.response_timeout)} s`,
  };
  update(
    byId("summary"),
    el("div", { class: "title" },
      el("h1", {}, model.name),
      el("span", { class: "version" }, model.version),
      el("span", { class: `pill ${tone}` }, word),
      hasOtherVersions && model.default && el("span", { class: "pill" }, "Default"),
      model.isShadow && el("span", { class: "pill" }, "Shadow")),
    el("dl", { class: "facts" }, ...Object.entries(facts).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)))),
  );
}

export function showWorkers({ status, workers, queue, failures, last_used }, now) {
  Object.assign(byId("queue"), { max: queue.limit, value: queue.depth });
  byId("queue-text").textContent = `${queue.depth} of ${queue.limit}`;
  if (status === "SLEEPING") {
    const used = last_used ? `It was last used ${duration(now - last_used)} ago.` : "It has not been used yet.";
    return update(byId("workers"), el("p", { class: "empty" }, `Asleep, until a request wakes it. ${used}`));
  }
  if (!workers.length) {
    const cause = status === "FAILED" && failures?.[0] && el("span", { class: "problem" }, failures[0].summary);
    return update(byId("workers"), el("p", { class: "empty" }, "No worker is running.", cause));
  }
  const row = (tag, cells) => el("tr", {}, ...cells.map((cell) => el(tag, {}, cell)));
  const cells = (worker) => {
    const known = status === "UNKNOWN" ? status : worker.state;
    const [word, tone] = worker.busy && known === "READY" ? [worker.silent_s >= 1 ? `Busy ${duration(worker.silent_s)}` : "Busy", "busy"] : STATUS[known];
    const state = el("span", { class: `state ${tone}` }, word);
    return [worker.id, state, worker.isolation, worker.device, worker.pid || "–", duration(now - worker.started_at)];
  };
  const reasons = new Set(workers.map((worker) => `In a ${worker.isolation} because ${worker.reason}.`));
  update(
    byId("workers"),
    el("table", {},
      el("thead", {}, row("th", ["Worker", "State", "Runs in", "Device", "Process", "Age"])),
      el("tbody", {}, ...workers.map((worker) => row("td", cells(worker))))),
    ...[...reasons].map((reason) => el("p", { class: "reason" }, reason)),
  );
}

export function showStages(stagesMs = []) {
  const whole = stagesMs.reduce((sum, [, ms]) => sum + ms, 0);
  const rows = stagesMs.map(([name, ms]) => el("li", {}, name, el("meter", { max: whole || 1, value: ms }), el("span", {}, `${figure(ms)} ms`)));
  update(byId("stages"), ...(rows.length ? rows : [el("li", { class: "empty" }, "No batch in the last minute.")]));
}

/** In place of a model's details, when the address names one that is not there. */
export function showMissing(label) {
  byId("details").hidden = Boolean(label);
  byId("missing").hidden = !label;
  update(byId("missing"), el("h1", {}, "Not registered"), el("p", {}, `The server has no model ${label}. Choose one from the list.`));
}

export function showStartupErrors(errors, warnings = []) {
  const banner = ([name, cause]) => el("p", { class: "banner" }, el("b", {}, name), ` could not be opened: ${cause}`);
  const warning = (text) => el("p", { class: "banner" }, text);
  update(byId("startup-errors"), ...Object.entries(errors).map(banner), ...warnings.map(warning));
}

/** Show a message in place of the models, or with no title, the models again. */
export function showNotice(title = "", text = "") {
  update(byId("notice"), el("h1", {}, title), el("p", {}, text));
  byId("notice").hidden = !title;
  byId("layout").hidden = Boolean(title);
}

export function showConnection(word, tone) {
  const node = byId("connection");
  node.className = `state ${tone}`;
  update(node, new Text(word));
}

/** With no `seconds`, the page is up to date. */
export function showStale(seconds) {
  byId("stale").hidden = !seconds;
  byId("stale").textContent = `The server has not answered for ${duration(seconds)}. What is shown is out of date.`;
  document.body.classList.toggle("offline", Boolean(seconds));
}
