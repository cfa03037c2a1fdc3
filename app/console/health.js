// How well a model is. Ready workers are not enough: it must also answer, and without errors.

import { counted, duration } from "./dom.js";

export const STATUS = {
  READY: ["Ready", "good"],
  LOADING: ["Loading", "warn"],
  DRAINING: ["Draining", "warn"],
  FAILED: ["Failed", "bad"],
  IDLE: ["No workers", ""],
  SLEEPING: ["Sleeping", ""],
  STOPPED: ["Stopped", ""],
  UNKNOWN: ["Unknown", ""],
};

const WARN_AT_PERCENT = 5;
const SILENT_S = 3; // A worker may always take this long.
const TIMES_USUAL = 3;
const MARK_S = 3600; // For what happened once.
const REFUSALS = 3; // Fewer in a row are more likely a client's mistake.

/** A word or two, their tone, and perhaps a sentence. `recent` is the last few seconds, and `split` the model's, if any. */
export function healthOf(model, recent, split, crashes, now) {
  const status = STATUS[model.status] ?? [model.status, ""];
  if (model.status === "UNKNOWN") return status;
  const unready = model.unready_s >= SILENT_S && [`${status[0]} for ${duration(model.unready_s)}`, status[1]];
  if (model.status === "FAILED") return unready || status;
  const rollback = split?.rolled_back?.find(({ version }) => version === model.version);
  if (rollback) return ["Rolled back", "warn", `${rollback.reason}.`];
  const marks = [silence(model), streak(model, recent, now), rollout(model, split), errors(model, recent), unready, crash(model, crashes, now)]
    .filter(Boolean);
  return marks.find(([, tone]) => tone === "bad") ?? marks[0] ?? status;
}

function silence({ workers, queue, totals, response_timeout }) {
  const serving = workers.filter((worker) => worker.state !== "LOADING");
  const silent = serving.map((worker) => worker.silent_s).filter((seconds) => seconds >= SILENT_S);
  if (!silent.length) return null;
  const timed = totals.latency_counts.reduce((sum, count) => sum + count, 0);
  const usualS = timed ? (totals.latency_s - totals.queue_s) / timed : 0;
  const seconds = Math.min(...silent);
  const isOverdue = seconds >= Math.min(TIMES_USUAL * usualS, response_timeout / 2);
  const replaced = `A worker is replaced after the timeout, ${duration(response_timeout)}.`;
  if (silent.length < serving.length) {
    return isOverdue && [`${silent.length} of ${serving.length} workers silent for ${duration(seconds)}`, "warn", replaced];
  }
  const word = `No answer for ${duration(seconds)}${queue.depth ? `, ${queue.depth} waiting` : ""}`;
  const why = `Every worker has had a request for ${duration(seconds)} or more, and has not answered. ${replaced}`;
  return (isOverdue || queue.depth > 0) && [word, isOverdue && queue.depth ? "bad" : "warn", why];
}

function streak({ streak }, { errorPercent }, now) {
  // Among many requests, a few in a row mean no more than their share does.
  if (!streak || (errorPercent ?? 100) < 100) return null;
  const [since, last] = [duration(now - streak.since), duration(now - streak.last)];
  const all = `Its last ${counted(streak.requests, "request")}`;
  if ((!streak.errors || streak.requests === 1) && now - streak.last > MARK_S) return null;
  if (!streak.errors) return streak.requests >= REFUSALS && [`Refusing for ${since}`, "warn", `${all} were refused or left, the latest ${last} ago.`];
  if (streak.requests === 1) return [`Failed ${last} ago`, "warn", "Its last request failed, and none has come since."];
  return [`Failing for ${since}`, "bad", `${all} failed, the latest ${last} ago.`];
}

function errors({ streak }, { errorPercent, serverErrorPercent }) {
  if (!(errorPercent >= WARN_AT_PERCENT) || (errorPercent === 100 && streak?.errors)) return null;
  return [`${Math.round(errorPercent)}% errors`, serverErrorPercent >= 50 ? "bad" : "warn"];
}

function crash({ name, version }, crashes, now) {
  const found = crashes.find((each) => each.model === name && each.version === version && now - each.time < MARK_S);
  return found && [`${found.kind === "freeze" ? "Froze" : "Crashed"} the server ${duration(now - found.time)} ago`, "warn"];
}

function rollout({ version }, split) {
  const { role, reason, error_rate } = new Map(Object.entries(split?.versions ?? {})).get(version) ?? {};
  if (reason) return ["Gets no traffic", "warn", `It is in the split, but ${reason}.`];
  if (role !== "shadow") return null;
  const { same, different } = split.comparison;
  if (100 * error_rate >= WARN_AT_PERCENT) return [`${Math.round(100 * error_rate)}% of copies failed`, error_rate >= 0.5 ? "bad" : "warn"];
  return different > 0 && [`${different.toLocaleString("en")} of ${counted(same + different, "answer")} differ`, "warn"];
}
