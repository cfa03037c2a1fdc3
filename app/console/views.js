// The parts of the page that show the server's state.

import { byId, duration, el, figure, update } from "./dom.js";

const STATUS = {
  READY: ["Ready", "good"],
  LOADING: ["Loading", "warn"],
  DRAINING: ["Draining", "warn"],
  FAILED: ["Failed", "bad"],
  IDLE: ["No workers", ""],
  STOPPED: ["Stopped", ""],
};

export const anchorOf = (model) => `#${encodeURIComponent(model.name)}/${encodeURIComponent(model.version)}`;

let scrolledTo = "";

export function showModels(models, selected, rateOf) {
  const item = (model) => {
    const [word, tone] = STATUS[model.status];
    const rate = rateOf(model);
    return el("li", {},
      el("a", { href: anchorOf(model), "aria-current": model === selected, title: model.name },
        el("span", { class: `state ${tone}`, role: "img", "aria-label": word }),
        el("b", {}, model.name),
        el("small", { class: "version" }, model.version),
        el("small", { class: "rate" }, model.status !== "READY" ? word : rate ? `${figure(rate)} req/s` : "")));
  };
  update(byId("models"), ...models.map(item));
  if (scrolledTo === anchorOf(selected)) return;
  scrolledTo = anchorOf(selected);
  byId("models").querySelector("[aria-current=true]").scrollIntoView({ block: "nearest", inline: "nearest" });
}

export function showSummary(model, hasOtherVersions) {
  const [word, tone] = STATUS[model.status];
  const facts = {
    Requests: model.totals.requests.toLocaleString("en"),
    Restarts: model.restarts,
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
      hasOtherVersions && model.default && el("span", { class: "pill" }, "Default")),
    el("dl", {}, ...Object.entries(facts).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)))),
  );
}

export function showWorkers({ status, workers, queue, failures }, now) {
  Object.assign(byId("queue"), { max: queue.limit, value: queue.depth });
  byId("queue-text").textContent = `${queue.depth} of ${queue.limit}`;
  if (!workers.length) {
    const cause = status === "FAILED" && failures?.[0] && el("span", { class: "problem" }, failures[0].summary);
    return update(byId("workers"), el("p", { class: "empty" }, "No worker is running.", cause));
  }
  const row = (tag, cells) => el("tr", {}, ...cells.map((cell) => el(tag, {}, cell)));
  const cells = (worker) => {
    const [word, tone] = worker.busy && worker.state === "READY" ? ["Busy", "busy"] : STATUS[worker.state];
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

let failureRows = new Map();

export function showFailures({ failures }, now, detailed) {
  if (!failures) return byId("failures").replaceChildren();
  byId("unlock").hidden = detailed || !failures.length;
  // A row is built once and kept, so that one which is open stays open as newer failures arrive.
  failureRows = new Map(failures.map((failure) => {
    const key = JSON.stringify(failure);
    const row = failureRows.get(key) ?? failureRow(failure);
    row.querySelector("time").textContent = `${duration(now - failure.time)} ago`;
    return [key, row];
  }));
  const list = byId("failures");
  const rows = failures.length ? [...failureRows.values()] : [el("p", { class: "empty" }, "Nothing has failed.")];
  for (const old of [...list.children]) if (!rows.includes(old)) old.remove();
  rows.forEach((row, index) => list.children[index] === row || list.insertBefore(row, list.children[index] ?? null));
}

function failureRow(failure) {
  const moment = new Date(1000 * failure.time);
  return el("details", {},
    el("summary", {},
      el("span", { class: "pill bad" }, failure.kind),
      el("span", { class: "cause" }, el("b", {}, failure.type), failure.message),
      el("time", { datetime: moment.toISOString(), title: moment.toLocaleString() })),
    el("div", {}, el("pre", { class: failure.traceback && "traceback" }, fullText(failure))));
}

function fullText({ kind, summary, traceback }) {
  // Only an exception's traceback repeats what the summary says.
  const complete = ["load", "handler"].includes(kind) && traceback.includes("Traceback (most recent call last)");
  return (complete ? traceback : `${summary}\n\n${traceback}`).trim();
}

export function showStartupErrors(errors) {
  const banner = ([name, cause]) => el("p", { class: "banner" }, el("b", {}, name), ` could not be opened: ${cause}`);
  update(byId("startup-errors"), ...Object.entries(errors).map(banner));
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
  document.body.classList.toggle("offline", tone === "bad");
}
