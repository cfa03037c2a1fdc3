// The server reports running totals. Rates and averages are the differences between them.

export const WINDOW_S = 60;
const RECENT_S = 5;

export class History {
  #samples = [];

  add(time, totals) {
    const last = this.#samples.at(-1);
    // A restarted server, or a model registered again, counts from zero.
    if (last && (totals.requests < last.requests || time < last.time)) this.#samples = [];
    // An extra poll, as after a key is given, would make a spike of very few requests.
    else if (last && time - last.time < 0.5) return;
    this.#samples = [...this.#samples.filter((sample) => sample.time >= time - WINDOW_S - 1), { time, ...totals }];
  }

  /** One point for each interval between two samples, oldest first. */
  points() {
    const now = this.#samples.at(-1)?.time;
    return this.#samples.slice(1).map((sample, index) => ({
      ...between(this.#samples[index], sample),
      age: Math.min(now - sample.time, WINDOW_S),
    }));
  }

  /** The last few seconds as one point, which is steadier to read. */
  recent() {
    const last = this.#samples.at(-1);
    const first = this.#samples.find((sample) => sample.time >= last.time - RECENT_S);
    return first === last ? {} : between(first, last);
  }
}

function between(before, after) {
  const gain = (name) => after[name] - before[name];
  const counts = after.latency_counts.map((count, index) => count - before.latency_counts[index]);
  const requests = gain("requests");
  return {
    rate: requests / gain("time"),
    meanMs: requests ? (1000 * gain("latency_s")) / requests : null,
    p95Ms: requests ? 1000 * quantile(0.95 * requests, after.latency_bounds, counts) : null,
    batchSize: gain("batches") ? gain("batched_requests") / gain("batches") : null,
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
