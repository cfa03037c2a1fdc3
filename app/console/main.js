// Polls the server and keeps the page in step with it.

import { fetchState } from "./api.js";
import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { showFailures, showServer } from "./failures.js";
import { healthOf } from "./health.js";
import { History, WINDOW_S, withCopies } from "./history.js";
import { showJobs } from "./jobs.js";
import { askForKeys, keyEvents, KeyRefused } from "./keys.js";
import { showTraffic } from "./traffic.js";
import { aimAt } from "./try.js";
import * as views from "./views.js";

const POLL_MS = 1000;
const STALE_AFTER_S = 3;

const throughput = new Chart(byId("throughput"), { title: "Throughput", unit: "answered/s", field: "rate" });
const errors = new Chart(byId("errors"), {
  title: "Errors",
  unit: "%",
  field: "errorPercent",
  second: { field: "serverErrorPercent", label: "5xx", unit: "%" },
});
const latency = new Chart(byId("latency"), {
  title: "Latency",
  unit: "ms mean",
  field: "meanMs",
  second: { field: "p95Ms", label: "p95 ≈", unit: "ms" },
});
const batchSize = new Chart(byId("batch-size"), { title: "Batch size", unit: "mean", field: "batchSize" });

let state = null;
let heardAt = 0;
let lastPollFailed = false;
let histories = new Map();
let timer = 0;
let latestPoll = 0;

async function poll() {
  clearTimeout(timer);
  const mine = ++latestPoll;
  const result = await fetchState(selected()).catch((error) => error);
  if (mine !== latestPoll) return;
  if (result instanceof KeyRefused) return lock(result); // Asking again would not help.
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if ((lastPollFailed = result instanceof Error)) return state ? render() : views.showConnection("Reconnecting", "bad");
  remember(result);
  render();
  if (selected() && !selected().failures) poll(); // It has only just been selected.
}

function lock({ role, reason }) {
  state = null;
  views.showConnection("Locked", "warn");
  views.showStartupErrors({});
  views.showStale(0);
  byId("crashes").hidden = true;
  views.showNotice(`This server needs the ${role} key`, "Choose Keys, at the top of the page, to give it.");
  askForKeys(role, reason);
}

function remember(fresh) {
  if (state?.started_at !== fresh.started_at) histories = new Map();
  [state, heardAt] = [fresh, Date.now()];
  state.models.sort(views.inOrder);
  for (const model of state.models) model.totals = withCopies(model.totals);
  histories = new Map(state.models.map((model) => {
    const history = histories.get(views.anchorOf(model)) ?? new History(state.latency_bounds);
    history.add(state.time, model.totals);
    return [views.anchorOf(model), history];
  }));
}

/** The model that the address names, and never another in its place. With no version, the default. */
function selected() {
  const named = (model) => location.hash.replace(/\/$/, "") === `#${encodeURIComponent(model.name)}`;
  const isIt = (model) => views.anchorOf(model) === location.hash || (model.default && (!location.hash || named(model)));
  return state?.models.find(isIt);
}

function render() {
  if (!state) return;
  const silentS = (Date.now() - heardAt) / 1000;
  const stale = lastPollFailed || silentS > STALE_AFTER_S;
  const now = state.time + (stale ? silentS : 0);
  views.showConnection(...(stale ? ["Reconnecting", "bad"] : state.draining ? ["Shutting down", "warn"] : ["Live", "good"]));
  views.showStale(stale ? Math.max(silentS, 1) : 0);
  if (stale) for (const model of state.models) model.status = "UNKNOWN";
  const { models } = state;
  byId("server-version").textContent = state.version;
  views.showStartupErrors(state.startup_errors, state.warnings);
  showServer(state, now);
  if (!models.length) return views.showNotice("No models yet", "A model appears here as soon as it is registered.");
  views.showNotice();

  const model = selected();
  // Pin the choice, so that a newly registered model, or a new default, does not take its place.
  if (model && location.hash !== views.anchorOf(model)) history.replaceState(null, "", views.anchorOf(model));
  const historyOf = (model) => histories.get(views.anchorOf(model));
  views.showMissing(model ? "" : location.hash.slice(1));
  const splitOf = (model) => state.traffic.find(({ name }) => name === model.name);
  for (const each of models) {
    each.recent = historyOf(each).recent(now);
    each.health = healthOf(each, each.recent, splitOf(each), state.crashes, now);
    each.isShadow = splitOf(each)?.shadow === each.version;
  }
  views.showModels(models, model);
  if (!model) return;
  const [past, versions] = [historyOf(model), models.filter((other) => other.name === model.name)];
  views.showSummary(model, versions.length > 1);
  showTraffic(splitOf(model), now);
  views.showWorkers(model, now);
  views.showStages(past.recent(now, WINDOW_S).stagesMs);
  showFailures(model, state, now);
  showJobs(model, now, state.tracebacks);
  throughput.show(past, now);
  errors.show(past, now, 100);
  latency.show(past, now);
  batchSize.show(past, now, model.batch_size);
  aimAt(model);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

for (const id of ["open-keys", "unlock", "unlock-crashes", "unlock-jobs"]) byId(id).addEventListener("click", () => askForKeys());
keyEvents.addEventListener("change", poll);
byId("theme").addEventListener("click", switchTheme);
document.addEventListener("visibilitychange", () => document.hidden || poll());
byId("search").addEventListener("input", () => {
  render();
  byId("models").scrollTop = 0;
});
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && byId("models").querySelector("a")?.click());
addEventListener("hashchange", () => {
  render();
  if (state) poll();
});
// A frozen server takes the connection and says nothing, so no poll would end to tell of it.
setInterval(() => !document.hidden && Date.now() - heardAt > 1000 * STALE_AFTER_S && render(), POLL_MS);
poll();
