// Where a model's requests really go, how each version does, and how a shadow's answers compare.

import { byId, counted, duration, el, figure, update } from "./dom.js";
import { anchorOf } from "./views.js";

const row = (tag, ...cells) => el("tr", {}, ...cells.map((cell) => el(tag, {}, cell)));
const latency = (ms) => (ms ? `${figure(ms.mean)} ms` : "–");

/** `split` is the document of GET /traffic. */
export function showTraffic(split, now) {
  byId("traffic-card").hidden = !split;
  byId("comparison-card").hidden = !split?.comparison;
  if (!split) return;
  const ago = (time) => `${duration(now - Date.parse(time) / 1000)} ago`;
  const weights = new Map(Object.entries(split.weights));
  const whole = [...weights.values()].reduce((sum, weight) => sum + weight, 0);
  const versions = Object.entries(split.versions);
  const cells = ([version, { role, share, reason, requests, errors, error_rate, latency_ms }]) => row("td",
    el("a", { href: anchorOf({ name: split.name, version }) }, version),
    role === "shadow" ? "Shadow" : el("span", { class: reason ? "problem" : "" }, el("meter", { max: 100, value: share }), `${figure(share)}%`),
    requests.toLocaleString("en"),
    el("span", { class: errors ? "problem" : "" }, errors ? `${errors.toLocaleString("en")} (${figure(100 * error_rate)}%)` : "0"),
    latency(latency_ms));
  const unmet = ([version, { role, reason }]) => role === "shadow" ? `${version} gets no copies: ${reason}.`
    : `${version} is set to ${figure((100 * (weights.get(version) ?? 0)) / whole)}%, and gets none: ${reason}.`;
  const problems = [
    ...versions.filter(([, { reason }]) => reason).map(unmet),
    ...(split.rolled_back ?? []).map(({ version, time, reason }) => `${version} was rolled back ${ago(time)}: ${reason}.`),
    ...(split.warnings ?? []),
  ];
  const limit = split.max_error_rate != null &&
    `A version is rolled back if over ${figure(100 * split.max_error_rate)}% of at least ${counted(split.min_requests, "request")} fail.`;
  byId("traffic-since").textContent = split.since ? `Counted from ${ago(split.since)}` : "";
  update(byId("traffic"),
    el("table", {}, el("thead", {}, row("th", "Version", "Share", "Requests", "Errors", "Latency")), el("tbody", {}, ...versions.map(cells))),
    ...problems.map((text) => el("p", { class: "reason problem" }, text)),
    ...(limit ? [el("p", { class: "reason" }, limit)] : []));
  if (split.comparison) showComparison(split.shadow, split.comparison);
}

function showComparison(shadow, { same, different, not_compared, latency_ms, largest }) {
  const left = Object.entries(not_compared).map(([why, count]) => `${count.toLocaleString("en")} ${why.replaceAll("_", " ")}`);
  const fact = (name, value, tone = "") => el("div", {}, el("dt", {}, name), el("dd", { class: tone }, value));
  byId("comparison-title").textContent = `Answers of the shadow, ${shadow}`;
  update(byId("comparison"),
    el("dl", { class: "facts" },
      fact("Same", same.toLocaleString("en")),
      fact("Different", different.toLocaleString("en"), different ? "problem" : ""),
      fact("Live latency", latency(latency_ms.live)),
      fact("Shadow latency", latency(latency_ms.shadow))),
    el("small", {}, left.length > 0 && `Not compared: ${left.join(", ")}.`),
    el("ol", { "aria-label": "Largest differences" },
      ...largest.map(({ summary, request_id }) => el("li", { title: `Request ${request_id}` }, summary))));
}
