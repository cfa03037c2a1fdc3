// A small chart of the last minute, with its current value. A pointer, a finger or the arrow keys read an earlier one.

import { el, figure, svg, update } from "./dom.js";
import { WINDOW_S } from "./history.js";

export class Chart {
  #data = { points: [], recent: {} };
  #pointedAge = null;

  /** `field` names the value in each point; `second` may add a dotted line, as {field, label}. */
  constructor(root, { title, unit, field, second }) {
    Object.assign(this, { root, title, unit, field, second });
    const point = (event) => {
      const box = root.querySelector("svg").getBoundingClientRect();
      this.#pointAt((WINDOW_S * (box.right - event.clientX)) / box.width);
    };
    root.tabIndex = 0;
    root.addEventListener("pointermove", point);
    root.addEventListener("pointerdown", point);
    // A finger leaves as it lifts, which is before its owner can read the value.
    root.addEventListener("pointerleave", (event) => event.pointerType === "touch" || this.#pointAt(null));
    root.addEventListener("blur", () => this.#pointAt(null));
    root.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: 1, ArrowRight: -1, Escape: -WINDOW_S }[event.key];
      if (step) this.#pointAt(Math.min((this.#pointedAge ?? 0) + step, WINDOW_S));
    });
  }

  /** `top` fixes the scale, for a value with a known limit. */
  show(history, now, top) {
    this.#data = { points: history.points(now), recent: history.recent(now), top };
    this.#draw();
  }

  #pointAt(age) {
    this.#pointedAge = age > 0 ? age : null;
    this.#draw();
  }

  #draw() {
    const { points, recent } = this.#data;
    const age = this.#pointedAge;
    const pointed = age && (points.find((point) => Math.abs(point.age - age) <= 0.75) ?? { age });
    const shown = pointed ?? recent;
    const values = points.flatMap((point) => [point[this.field] ?? 0, point[this.second?.field] ?? 0]);
    const top = this.#data.top ?? roundUp(Math.max(...values, 1));
    const aside = this.second && shown[this.second.field] != null &&
      `${this.second.label} ${figure(shown[this.second.field])} ${this.second.unit}`;
    update(
      this.root,
      el("h2", {}, this.title),
      el("p", { class: "reading", "aria-live": pointed ? "polite" : "off" },
        el("span", { class: "value" }, figure(shown[this.field])),
        el("small", {}, this.unit),
        el("small", { class: "aside" }, aside)),
      el("p", { class: "scale" }, figure(top)),
      this.#plot(points, top, pointed),
      el("p", { class: "scale" },
        el("span", {}, `${WINDOW_S} s ago`),
        el("span", {}, pointed?.age ? `${Math.round(pointed.age)} s ago` : "now")),
    );
  }

  #plot(points, top, pointed) {
    const x = (point) => (100 - (100 * point.age) / WINDOW_S).toFixed(2);
    const at = (point, field) => `${x(point)},${(100 - 100 * Math.min(point[field] / top, 1)).toFixed(2)}`;
    const trace = (run, field) => `M${run.map((point) => at(point, field)).join("L")}`;
    const runs = unbrokenRuns(points, this.field);
    const marked = [...runs.filter((run) => run.length === 1).flat(), pointed ?? points.at(-1)];
    const paths = {
      grid: ["M0,0H100M0,50H100M0,100H100"],
      area: runs.map((run) => `${trace(run, this.field)}V100H${x(run[0])}Z`),
      second: this.second ? runs.map((run) => trace(run, this.second.field)) : [],
      line: runs.map((run) => trace(run, this.field)),
      dots: marked.filter((point) => point?.[this.field] != null).map((point) => `M${at(point, this.field)}h0`),
    };
    const label = `${this.title} over the last ${WINDOW_S} seconds`;
    return svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      ...Object.entries(paths).map(([name, parts]) => svg("path", { class: name, d: parts.join("") })));
  }
}

/** A second with no requests has no latency or batch size, and breaks the line. */
function unbrokenRuns(points, field) {
  const runs = [[]];
  for (const point of points) {
    if (point[field] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}
