// The selected model's failures, and the crashes and restarts of the server.

import { byId, counted, duration, el, place, update } from "./dom.js";
import { anchorOf } from "./views.js";

const ENDS = { stop: "a normal stop", crash: "a crash", freeze: "a freeze" };

const rows = new Map(); // Of each list. A row that is open stays, even if newer ones push it out.

export function showFailures(model, { tracebacks, started_at }, now) {
  const { failures = [], earlier_failures: earlier = [], more_failures: more, counted_from, totals } = model;
  const refused = totals.errors + totals.rejected;
  const [reset, resetAt] = earlier[0]?.time < started_at ? ["the restart", started_at] : ["it was last registered", counted_from];
  const none = refused ? `No worker has failed, but ${counted(refused, "request")} failed, left or were refused.`
    : earlier.length ? `Nothing has failed since ${reset}.` : "Nothing has failed.";
  const list = `${anchorOf(model)} ${tracebacks}`;
  const recent = rowsFor("recent", list, failures, now, earlier, counted_from);
  place(byId("failures"), recent.length || !model.failures ? recent : [el("p", { class: "empty" }, none)]);
  place(byId("earlier"), rowsFor("earlier", list, earlier, now, failures));
  byId("earlier-title").hidden = !earlier.length;
  byId("earlier-title").textContent = `Before ${reset}, ${duration(now - resetAt)} ago. These are not in the counts above.`;
  byId("more-failures").hidden = !more;
  update(byId("more-failures"), el("code", {}, "relight failures"), new Text(` lists ${more} more.`));
  byId("unlock").hidden = tracebacks || !(failures.length + earlier.length);
}

export function showServer({ started_at, last_end, crashes, tracebacks }, now) {
  const up = duration(now - started_at);
  byId("uptime").textContent =
    last_end ? `The server restarted ${up} ago, after ${ENDS[last_end]}, and counts from there.` : `The server started ${up} ago.`;
  byId("crashes").hidden = !crashes.length;
  place(byId("crash-list"), rowsFor("crashes", tracebacks, crashes, now));
  byId("unlock-crashes").hidden = tracebacks;
  const [latest] = crashes;
  if (!latest) return;
  const what = `The server ${latest.kind === "freeze" ? "froze" : "crashed"} ${duration(now - latest.time)} ago`;
  const link = el("a", { href: anchorOf({ name: latest.model, version: latest.version }) }, `${latest.model}/${latest.version}`);
  const where = latest.model ? [new Text(", while running "), link] : [];
  update(byId("crash-title"), new Text(what), ...where, new Text(", and was started again."));
}

/** `about` says whose failures these are, and how much is shown of them. Those `elsewhere` are in another list now. */
function rowsFor(list, about, failures, now, elsewhere = [], countedFrom = 0) {
  const before = rows.get(list)?.about === about ? rows.get(list).byId : new Map();
  const shown = new Map(failures.map((failure) => [failure.id, before.get(failure.id) ?? el("details", {}, el("summary", {}), el("div", {}))]));
  for (const [id, row] of before) if (row.open && !shown.has(id) && !elsewhere.some((each) => each.id === id)) shown.set(id, row);
  for (const failure of failures) {
    const row = shown.get(failure.id);
    update(row.firstChild,
      el("span", { class: "pill bad" }, failure.kind),
      el("span", { class: "cause" }, el("b", {}, failure.type), list === "crashes" ? failure.model : failure.message),
      el("small", { class: "count" }, failure.count > 1 && `seen ${counted(failure.count, "time")}`,
        failure.first_time < countedFrom && ", some before the counts began"),
      el("time", { title: dateOf(failure.time) }, `${duration(now - failure.time)} ago`));
    // What somebody is reading or copying does not change with each repeat.
    if (!row.open || !row.querySelector(".replay")) update(row.lastChild, ...detailsOf(failure));
  }
  rows.set(list, { about, byId: shown });
  return [...shown.values()];
}

const dateOf = (seconds) => new Date(1000 * seconds).toLocaleString();

function detailsOf(failure) {
  const { id, kind, summary, traceback, request_id, role, first_time, replay, not_kept } = failure;
  // Only an exception's traceback repeats what the summary says.
  const complete = ["load", "handler"].includes(kind) && traceback.includes("Traceback (most recent call last)");
  const facts = [`Failure ${id}`, `first at ${dateOf(first_time)}`, request_id && `request ${request_id}`, role === "shadow" && "a shadow's copy"];
  return [
    el("small", {}, facts.filter(Boolean).join(", ")),
    el("pre", { class: traceback && "traceback", tabindex: 0 }, (complete ? traceback : `${summary}\n\n${traceback}`).trim()),
    ...(replay ? [el("small", {}, "Run it again with"), el("pre", { class: "replay command" }, replay)] : []),
    ...(not_kept && !replay ? [el("small", { class: "replay" }, `${not_kept}.`)] : []),
  ];
}
