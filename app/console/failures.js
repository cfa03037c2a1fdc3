// The selected model's failures. The server keeps only the last few, so the page keeps what it has seen.

import { byId, duration, el, place } from "./dom.js";

const MAX_CLOSED_ROWS = 10;

let shownFor = "";
let newest = 0;
let groups = new Map(); // By cause, in the order in which they first came.

/** `anchor` names the model. */
export function showFailures({ failures = [], totals }, anchor, now, detailed) {
  if (shownFor !== `${anchor} ${detailed}`) [shownFor, newest, groups] = [`${anchor} ${detailed}`, 0, new Map()];
  for (const failure of failures.filter((each) => each.time > newest).reverse()) {
    const cause = JSON.stringify([failure.kind, failure.summary]);
    if (!groups.has(cause)) groups.set(cause, { row: failureRow(failure), count: 0 });
    const group = groups.get(cause);
    group.count += 1;
    group.time = newest = failure.time;
  }
  const closed = [...groups].filter(([, { row }]) => !row.open).sort(([, a], [, b]) => b.time - a.time);
  for (const [cause] of closed.slice(MAX_CLOSED_ROWS)) groups.delete(cause);
  for (const { row, count, time } of groups.values()) {
    row.querySelector(".count").textContent = count > 1 ? `seen ${count} times` : "";
    row.querySelector("time").textContent = `${duration(now - time)} ago`;
    row.querySelector("time").title = new Date(1000 * time).toLocaleString();
  }
  const rows = [...groups.values()].map(({ row }) => row).reverse();
  const refused = totals.errors + totals.rejected;
  const none = refused ? `No worker has failed, but ${refused.toLocaleString("en")} requests were refused or left.` : "Nothing has failed.";
  place(byId("failures"), rows.length ? rows : [el("p", { class: "empty" }, none)]);
  byId("unlock").hidden = detailed || !rows.length;
}

function failureRow(failure) {
  return el("details", {},
    el("summary", {},
      el("span", { class: "pill bad" }, failure.kind),
      el("span", { class: "cause" }, el("b", {}, failure.type), failure.message),
      el("small", { class: "count" }),
      el("time", {})),
    el("div", {}, el("pre", { class: failure.traceback && "traceback" }, fullText(failure))));
}

function fullText({ kind, summary, traceback }) {
  // Only an exception's traceback repeats what the summary says.
  const complete = ["load", "handler"].includes(kind) && traceback.includes("Traceback (most recent call last)");
  return (complete ? traceback : `${summary}\n\n${traceback}`).trim();
}
