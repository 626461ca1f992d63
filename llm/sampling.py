"""Picks the next token from logits."""

import math
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array

_PENALIZED = 64  # How many of the latest tokens count as repeated, as in llama.cpp.
_LARGEST = float(np.finfo(np.float32).max)


class Sampler:
    """Applies the penalties, the bias, `top_k`, the temperature, `top_p` and `min_p`, in that order."""

    def __init__(
        self,
        temperature: float,
        top_p: float,
        seed: int | None,
        top_k: int = 0,
        min_p: float = 0,
        repeat_penalty: float = 1,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature <= sys.float_info.max:
            raise GraphkilnError(f"temperature must be a number from 0 up, not {temperature!r:.60}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise GraphkilnError(f"top_p must be above 0 and at most 1, not {top_p!r:.60}")
        if not _is_number(min_p) or not 0 <= min_p <= 1:
            raise GraphkilnError(f"min_p must be a number from 0 to 1, not {min_p!r:.60}")
        if not _is_number(repeat_penalty) or not 0 < repeat_penalty <= sys.float_info.max:
            raise GraphkilnError(f"repeat_penalty must be a number above 0, not {repeat_penalty!r:.60}")
        for name, penalty in {"frequency_penalty": frequency_penalty, "presence_penalty": presence_penalty}.items():
            if not _is_number(penalty) or not -2 <= penalty <= 2:
                raise GraphkilnError(f"{name} must be a number from -2 to 2, not {penalty!r:.60}")
        bias = {} if logit_bias is None else logit_bias
        if not isinstance(bias, Mapping) or not all(_is_number(b) and -100 <= b <= 100 for b in bias.values()):
            raise GraphkilnError(f"logit_bias must be a dict from token ids to -100 to 100, not {bias!r:.60}")
        self._frequency, self._presence = float(frequency_penalty), float(presence_penalty)
        self._biased, self._bias = list(bias), np.array(list(bias.values()), np.float32)
        self._temperature, self._top_p, self._top_k = float(temperature), float(top_p), check_count("top_k", top_k)
        self._min_p, self._penalty = float(min_p), float(repeat_penalty)
        seed = None if seed is None else check_count("a seed", seed)
        self._seed = np.random.SeedSequence(seed) if temperature else None
        self._draws: Array = np.empty(0)
        self.turn = 0  # Which of the seed's random numbers is next. Setting it back repeats a draw.

    @property
    def greedy(self) -> bool:
        return self._seed is None

    def __call__(
        self, logits: Array, history: Sequence[int] = (), generated: Sequence[int] = (), allowed: Array | None = None
    ) -> int:
        """`history` is the sequence so far, and ends with `generated`. `allowed` has the ids to choose from."""
        check_logits(logits)
        if self._penalty != 1:
            logits = self._penalized(logits, list(history[-_PENALIZED:]))
        if generated and (self._frequency or self._presence):
            tokens, counts = np.unique(generated, return_counts=True)
            logits = logits.copy()
            logits[tokens] -= counts * self._frequency + self._presence
        if self._biased:
            logits = logits.copy()
            logits[self._biased] += self._bias
        if allowed is None:
            return self._pick(logits)
        return int(allowed[self._pick(np.maximum(logits[allowed], -_LARGEST))])

    def _pick(self, logits: Array) -> int:
        best = int(logits.argmax())
        if self.greedy:
            return best
        if 0 < self._top_k < len(logits):
            tokens = likeliest(logits, self._top_k)
            return int(tokens[self._choose(logits[tokens].astype(np.float64) - logits[best])])
        return self._choose(logits.astype(np.float64) - logits[best])

    def _penalized(self, logits: Array, repeated: list[int]) -> Array:
        logits, old = logits.copy(), logits[repeated].astype(np.float64)
        with np.errstate(over="ignore"):
            logits[repeated] = np.where(old > 0, old / self._penalty, old * self._penalty).clip(-_LARGEST, _LARGEST)
        return logits

    def _choose(self, gaps: Array) -> int:
        """`gaps` are logits, less the greatest."""
        with np.errstate(over="ignore"):
            weights = np.exp(gaps / self._temperature)
        tokens = self._nucleus(weights) if self._top_p < 1 else np.arange(len(weights))
        if self._min_p:
            tokens = tokens[gaps[tokens] >= gaps[tokens].max() + math.log(self._min_p)]
        totals = weights[tokens].cumsum()
        return int(tokens[totals.searchsorted(self._draw() * totals[-1], "right")])

    def _nucleus(self, weights: Array) -> Array:
        """The fewest tokens that hold `top_p` of the weight. Those too light to be among them are not sorted."""
        total = weights.sum()
        (heavy,) = np.nonzero(weights >= (1 - self._top_p) * total / len(weights))
        order: Array = heavy[np.argsort(-weights[heavy], kind="stable")]
        return order[: weights[order].cumsum().searchsorted(self._top_p * total) + 1]

    def _draw(self) -> float:
        if self.turn >= len(self._draws):
            self._draws = np.random.default_rng(self._seed).random(2 * self.turn + 64)
        self.turn += 1
        return float(self._draws[self.turn - 1])


def likeliest(logits: Array, count: int) -> Array:
    """The ids with the `count` greatest logits, from the greatest down. Of equals, the lowest id is first."""
    place = -min(max(count, 1), len(logits))
    (tokens,) = np.nonzero(logits >= np.partition(logits, place)[place])
    order: Array = tokens[np.argsort(-logits[tokens], kind="stable")]
    return order[:count]


def log_probabilities(logits: Array, tokens: list[int]) -> list[float]:
    peak = logits.max()
    total = np.exp(logits - peak).sum(dtype=np.float64)
    return [float(logit) - float(peak) - math.log(total) for logit in logits[tokens]]


def check_logits(logits: Array) -> None:
    if not math.isfinite(peak := logits.max()):
        raise GraphkilnError(
            f"the model's logits hold {peak}; `graphkiln check` finds where that starts, and if that is a cache of"
            " float16, kv='float32' has more range"
        )


def check_count(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise GraphkilnError(f"{name} must be a whole number from 0 up, not {value!r:.60}")
    return int(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)
