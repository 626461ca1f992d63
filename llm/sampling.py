"""Picks the next token from logits."""

import math
import sys

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not isinstance(temperature, int | float | np.number) or not 0 <= temperature <= sys.float_info.max:
            raise GraphkilnError(f"temperature must be a number from 0 up, not {temperature!r:.60}")
        if not isinstance(top_p, int | float | np.number) or not 0 < top_p <= 1:
            raise GraphkilnError(f"top_p must be above 0 and at most 1, not {top_p!r:.60}")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise GraphkilnError(f"a seed must be a whole number from 0 up, not {seed!r:.60}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._rng = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise GraphkilnError(f"the model's logits hold {logits[best]}; `graphkiln check` finds where that starts")
        if self._rng is None:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        tokens = self._nucleus(weights) if self._top_p < 1 else np.arange(len(weights))
        totals = weights[tokens].cumsum()
        return int(tokens[totals.searchsorted(self._rng.random() * totals[-1], "right")])

    def _nucleus(self, weights: Array) -> Array:
        """The fewest tokens that hold `top_p` of the weight. Those too light to be among them are not sorted."""
        total = weights.sum()
        (heavy,) = np.nonzero(weights >= (1 - self._top_p) * total / len(weights))
        order: Array = heavy[np.argsort(-weights[heavy], kind="stable")]
        return order[: weights[order].cumsum().searchsorted(self._top_p * total) + 1]
