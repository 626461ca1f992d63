// What is remembered of a stream: the newest frame, each value's history, gaps, and the first NaN.

export const HISTORY_LENGTH = 120;

const RECENT = 9; // The runs whose median is ranked.

export const statsOf = (node) => node.stats ?? node.leaf_stats;

export const hasNan = (node) => statsOf(node)?.n_nan > 0;

export const hasInf = (node) => statsOf(node)?.n_inf > 0;

export class Runs {
  frame = null;
  dropped = 0;
  /** `{name, seq, kind}` from the latest run with a NaN, or else an infinity. It outlives that run, or would only flicker. */
  firstNan = null;
  #history = new Map();
  #seq = -1;

  add(frame) {
    this.dropped += frame.seq - this.#seq - 1;
    this.#seq = frame.seq;
    this.frame = frame;
    const computed = frame.nodes.filter((node) => node.stats);
    const [nan, inf] = [computed.find(hasNan), computed.find(hasInf)];
    if (nan) this.firstNan = { name: nan.name, seq: frame.seq, kind: "NaN" };
    else if (inf && this.firstNan?.kind !== "NaN") this.firstNan = { name: inf.name, seq: frame.seq, kind: "infinity" };
    for (const node of frame.nodes) if (node.stats) this.#remember(node);
  }

  /** A copy that later frames do not change. */
  snapshot() {
    const copy = Object.assign(new Runs(), this);
    copy.#history = new Map([...this.#history].map(([name, samples]) => [name, [...samples]]));
    return copy;
  }

  /** The median of a node's recent figures, which holds still enough to be ranked and clicked. */
  typical(node, metric) {
    const figures = this.history(node.name).slice(-RECENT).map(metric.of);
    return figures.filter((figure) => figure != null).sort((a, b) => a - b)[(figures.length - 1) >> 1];
  }

  history(name) {
    return this.#history.get(name) ?? [];
  }

  #remember({ name, ms, stats }) {
    const samples = this.history(name);
    if (samples.push({ ms, stats: { rms: stats.rms, n_nan: stats.n_nan } }) > HISTORY_LENGTH) samples.shift();
    this.#history.set(name, samples);
  }
}
