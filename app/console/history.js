// The server reports running totals. Rates and averages are the differences between them.

export const WINDOW_S = 60;
const RECENT_S = 5;
const MAX_INTERVAL_S = 3; // Nothing is known of a longer one: the tab was hidden, or the server silent.

/** A shadow's copies are its requests. */
export function withCopies({ copies, copy_latency_s, copy_latency_counts, ...totals }) {
  const sent = (from, to) => Object.entries(copies).reduce((sum, [status, n]) => sum + (status >= from && status < to ? n : 0), 0);
  const counts = totals.latency_counts.length ? totals.latency_counts : copy_latency_counts.map(() => 0);
  return {
    ...totals,
    requests: totals.requests + sent(0, 600),
    rejected: totals.rejected + sent(400, 500),
    errors: totals.errors + sent(500, 600),
    latency_s: totals.latency_s + copy_latency_s,
    latency_counts: counts.map((count, index) => count + (copy_latency_counts[index] ?? 0)),
  };
}

export class History {
  #samples = [];

  /** `bounds` are those of the latency's buckets. */
  constructor(bounds) {
    this.bounds = bounds;
  }

  add(time, totals) {
    const last = this.#samples.at(-1);
    // A model that is registered again counts from zero.
    if (last && (totals.requests < last.requests || time < last.time)) this.#samples = [];
    // An extra poll, as after a key is given, would make a spike of very few requests.
    else if (last && time - last.time < 0.5) return;
    this.#samples = [...this.#samples.filter((sample) => sample.time >= time - WINDOW_S - 1), { time, ...totals }];
  }

  /** One point for each interval between two samples, oldest first. */
  points(now) {
    const point = (sample, index) => {
      const before = this.#samples[index];
      const known = sample.time - before.time <= MAX_INTERVAL_S;
      return { ...(known && between(before, sample, this.bounds)), age: now - sample.time };
    };
    return this.#samples.slice(1).map(point).filter(({ age }) => age <= WINDOW_S);
  }

  /** The last few seconds as one point, which is steadier to read. */
  recent(now, seconds = RECENT_S) {
    const last = this.#samples.at(-1);
    const first = this.#samples.find((sample) => sample.time >= last.time - seconds);
    return first === last || now - last.time > MAX_INTERVAL_S ? {} : between(first, last, this.bounds);
  }
}

function between(before, after, bounds) {
  const gain = (name) => after[name] - before[name];
  const counts = after.latency_counts.map((count, index) => count - (before.latency_counts[index] ?? 0));
  const timed = counts.reduce((sum, count) => sum + count, 0);
  const [requests, batches, bad] = [gain("requests"), gain("batches"), gain("errors") + gain("rejected")];
  const stage = ([name, seconds]) => [name, (1000 * (seconds - (before.stages[name] ?? 0))) / batches];
  return {
    rate: (requests - bad) / gain("time"),
    errorPercent: requests ? (100 * bad) / requests : null,
    serverErrorPercent: requests ? (100 * gain("errors")) / requests : null,
    meanMs: timed ? (1000 * gain("latency_s")) / timed : null,
    p95Ms: timed ? 1000 * quantile(0.95 * timed, bounds, counts) : null,
    batchSize: batches ? gain("batched_requests") / batches : null,
    stagesMs: batches ? Object.entries(after.stages).map(stage) : [],
  };
}

/** Interpolates inside a bucket, as Prometheus's histogram_quantile does. */
function quantile(rank, bounds, counts) {
  for (const [index, upper] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (counts[index] >= rank) return lower + ((upper - lower) * rank) / counts[index];
    rank -= counts[index];
  }
  return bounds.at(-1);
}
