// What is remembered of a stream: the newest frame, each value's history, gaps, and the first NaN.

export const HISTORY_LENGTH = 120;

export const hasNan = (node) => node.stats?.n_nan > 0;

export class Runs {
  frame = null;
  dropped = 0;
  /** `{name, seq}` from the latest run that had a NaN. It outlives that run, or a rare NaN would only flicker. */
  firstNan = null;
  #history = new Map();

  add(frame) {
    this.dropped += frame.seq - (this.frame?.seq ?? -1) - 1;
    this.frame = frame;
    const culprit = frame.nodes.find(hasNan);
    if (culprit) this.firstNan = { name: culprit.name, seq: frame.seq };
    for (const node of frame.nodes) if (node.stats) this.#remember(node);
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
