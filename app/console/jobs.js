// The selected model's jobs. Their counts come with the state, and the list needs the management key.

import { fetchJobs } from "./api.js";
import { byId, duration, el, update } from "./dom.js";

const ROWS = 10;
const TONES = { queued: "", running: "busy", succeeded: "good", failed: "bad", cancelled: "warn" };

let listed = { name: "", jobs: [] };
let isAsking = false;

export async function showJobs({ name, jobs: counts }, now, detailed) {
  const statuses = Object.keys(TONES).filter((status) => counts[status]);
  const mayList = detailed && statuses.length > 0;
  byId("job-counts").textContent = statuses.map((status) => `${counts[status].toLocaleString("en")} ${status}`).join(", ");
  byId("unlock-jobs").hidden = detailed || !statuses.length;
  if (!mayList || listed.name !== name) listed = { name, jobs: [] };
  const none = statuses.length ? "Listing them needs the management key." : "None. A prediction with Prefer: respond-async is a job.";
  if (!mayList) return update(byId("jobs"), el("p", { class: "empty" }, none));
  draw(now);
  if (isAsking) return;
  isAsking = true;
  const jobs = await fetchJobs(name, ROWS).catch(() => null);
  isAsking = false;
  if (!jobs || listed.name !== name || !byId("unlock-jobs").hidden) return;
  listed.jobs = jobs;
  draw(now);
}

function draw(now) {
  const row = (tag, cells) => el("tr", {}, ...cells.map((cell) => el(tag, {}, cell)));
  const seconds = (time) => (time ? Date.parse(time) / 1000 : now);
  const cells = (job) => [
    el("code", { title: job.id }, job.id.slice(0, 8)),
    el("span", { class: `state ${TONES[job.status]}` }, job.status),
    job.version ?? "–",
    `${duration(now - seconds(job.created_at))} ago`,
    job.started_at ? duration(seconds(job.finished_at) - seconds(job.started_at)) : "–",
  ];
  const waits = new Set(listed.jobs.map((job) => job.waiting_because).filter(Boolean));
  const errors = listed.jobs.filter((job) => job.error).map((job) => `${job.id.slice(0, 8)}: ${job.error.message}`);
  update(
    byId("jobs"),
    el("table", {},
      el("thead", {}, row("th", ["Job", "Status", "Version", "Submitted", "Ran for"])),
      el("tbody", {}, ...listed.jobs.map((job) => row("td", cells(job))))),
    ...[...waits, ...errors].map((reason) => el("p", { class: "reason" }, reason)),
  );
}
