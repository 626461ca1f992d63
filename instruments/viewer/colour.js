// The figures that a graph can be coloured by, and their logarithmic colour scale.

import { formatMs, formatNumber } from "./dom.js";
import { hasInf, hasNan } from "./runs.js";

export const METRICS = {
  rms: { name: "rms", of: (node) => node.stats?.rms, format: formatNumber, combine: Math.max },
  time: { name: "time", of: (node) => node.ms, format: formatMs, combine: (a, b) => a + b },
};

// It has no red or violet, which are kept for NaN and inf.
const STOPS = [
  [52, 78, 160],
  [44, 140, 190],
  [56, 190, 160],
  [160, 216, 90],
  [252, 222, 70],
];
const OUTLIERS = 0.03;

export const GRADIENT = `linear-gradient(to right, ${STOPS.map((stop) => `rgb(${stop})`)})`;

function blend(fraction) {
  const position = Math.min(Math.max(fraction, 0), 1) * (STOPS.length - 1);
  const i = Math.min(Math.floor(position), STOPS.length - 2);
  return `rgb(${STOPS[i].map((from, channel) => Math.round(from + (STOPS[i + 1][channel] - from) * (position - i)))})`;
}

export class Scale {
  /** The ends are whole decades, so that colours hold still between runs, and skip outliers such as a -1e38 mask. */
  constructor(metric, nodes) {
    const values = Float64Array.from(nodes.map(metric.of).filter((value) => value > 0)).sort();
    const skip = Math.floor(values.length * OUTLIERS);
    this.metric = metric;
    this.low = 10 ** Math.floor(Math.log10(values.at(skip) ?? 1));
    this.high = Math.max(10 ** Math.ceil(Math.log10(values.at(-1 - skip) ?? 1)), this.low * 10);
  }

  /** One figure for several nodes: their largest rms, or their total time. */
  figure(nodes) {
    const values = nodes.map(this.metric.of).filter((value) => value != null);
    return values.length ? values.reduce((a, b) => this.metric.combine(a, b)) : null;
  }

  colour(nodes) {
    if (nodes.some(hasNan)) return "var(--nan)";
    if (nodes.some(hasInf)) return "var(--inf)";
    const values = nodes.map(this.metric.of).filter((value) => value != null);
    if (!values.length) return "var(--line)";
    return blend(Math.log(Math.max(...values) / this.low) / Math.log(this.high / this.low));
  }
}
