// Polls the server and keeps the page in step with it.

import { askForKeys, fetchState, hasManagementKey, KeyRefused } from "./api.js";
import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { History } from "./history.js";
import { aimAt } from "./try.js";
import * as views from "./views.js";

const POLL_MS = 1000;

const throughput = new Chart(byId("throughput"), { title: "Throughput", unit: "req/s", field: "rate" });
const latency = new Chart(byId("latency"), {
  title: "Latency",
  unit: "ms mean",
  field: "meanMs",
  second: { field: "p95Ms", label: "p95 ≈" },
});
const batchSize = new Chart(byId("batch-size"), { title: "Batch size", unit: "mean", field: "batchSize" });

let state = null;
let histories = new Map();
let timer = 0;
let latestPoll = 0;
let keysAreNew = false;

async function poll() {
  clearTimeout(timer);
  const mine = ++latestPoll;
  const result = await fetchState(selected()).catch((error) => error);
  if (mine !== latestPoll) return;
  if (result instanceof KeyRefused) return lock(result.message); // Asking again would not help.
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (result instanceof Error) return views.showConnection("Reconnecting", "bad");
  views.showConnection(result.draining ? "Shutting down" : "Live", result.draining ? "warn" : "good");
  remember(result);
  render();
  if (keysAreNew && hasManagementKey() && !state.tracebacks) changeKeys("That is not the management key.");
  keysAreNew = false;
}

function lock(reason) {
  state = null;
  views.showConnection("Locked", "warn");
  views.showStartupErrors({});
  views.showNotice("This server needs a key", "Choose Keys, at the top of the page, to give one.");
  changeKeys(reason);
}

function remember(fresh) {
  state = fresh;
  histories = new Map(state.models.map((model) => {
    const history = histories.get(views.anchorOf(model)) ?? new History();
    history.add(state.time, model.totals);
    return [views.anchorOf(model), history];
  }));
}

function selected() {
  return state?.models.find((model) => views.anchorOf(model) === location.hash) ?? state?.models[0];
}

function render() {
  if (!state) return;
  const { models } = state;
  byId("server-version").textContent = state.version;
  views.showStartupErrors(state.startup_errors);
  if (!models.length) return views.showNotice("No models yet", "A model appears here as soon as it is registered.");
  views.showNotice();

  const model = selected();
  // Pin the choice, so that a newly registered model does not take its place.
  if (!location.hash) history.replaceState(null, "", views.anchorOf(model));
  const historyOf = (model) => histories.get(views.anchorOf(model));
  views.showModels(models, model, (model) => historyOf(model).recent().rate);
  views.showSummary(model, models.some((other) => other !== model && other.name === model.name));
  views.showWorkers(model, state.time);
  views.showFailures(model, state.time, state.tracebacks);
  throughput.show(historyOf(model));
  latency.show(historyOf(model));
  batchSize.show(historyOf(model), model.batch_size);
  aimAt(model);
  if (!model.failures) poll(); // It has only just been selected.
}

async function changeKeys(reason) {
  if (!(await askForKeys("management", reason))) return;
  keysAreNew = true;
  poll();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

byId("open-keys").addEventListener("click", () => changeKeys());
byId("unlock").addEventListener("click", () => changeKeys());
byId("theme").addEventListener("click", switchTheme);
document.addEventListener("visibilitychange", () => document.hidden || poll());
addEventListener("hashchange", render);
poll();
