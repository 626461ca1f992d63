"""A model's rotary position embedding: how fast each pair of a head turns, and how a longer context stretches that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.ir.dtypes import Array


class LongRope(NamedTuple):
    """A sequence of more than `switch` tokens has these divisors, at all of its positions."""

    switch: int
    divisors: tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    size: int  # How many of a head's first values turn.
    base: float
    stretch: float = 1  # Positions are divided by it.
    ramp: tuple[float, float] | None = None  # YaRN stretches no pair before this span, and fully those after it.
    gain: float = 1  # Of the values that turn.
    divisors: tuple[float, ...] = (1,)  # Each pair is slowed by its own.
    long: LongRope | None = None

    def __post_init__(self) -> None:
        if self.size % 2 or not self.size:
            raise GraphkilnError(f"RoPE cannot turn {self.size} values in pairs")

    def tables(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [rows, size]. The angles of the first half are negated, which signs the sines."""
        rates = batch.builder.constant(self._rates(self.divisors))
        if self.long:
            rates = ops.where(batch.is_long(self.long.switch)[:, None], self._rates(self.long.divisors), rates)
        angles = batch.positions.astype("float32")[:, None] * rates
        cos, sin = ops.cos(angles), ops.sin(angles)
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)

    def in_halves(self, heads: int, head_size: int) -> Array:
        """An order of a projection's rows that moves interleaved pairs to the two halves of what turns."""
        head = np.r_[0 : self.size : 2, 1 : self.size : 2, self.size : head_size]
        return np.add.outer(np.arange(heads) * head_size, head).ravel()

    def _rates(self, divisors: tuple[float, ...]) -> Array:
        pairs = np.arange(self.size // 2)
        stretched = np.interp(pairs, self.ramp, (0, 1)) if self.ramp else 1
        with np.errstate(all="ignore"):
            # These are rounded where transformers rounds them, since a late position magnifies a rate's last bit.
            exponents = (pairs / len(pairs)).astype(np.float32)
            plain = 1 / np.power(self.base, exponents, dtype=np.float64).astype(np.float32)
            rates = plain / np.array(divisors, np.float64) * (1 - stretched + stretched / self.stretch)
            signed = np.concatenate([-rates, rates], dtype=np.float32)
        if not np.isfinite(signed).all():
            raise GraphkilnError(f"RoPE's base, {self.base}, and its factors give a rate that is not finite")
        return signed


def yarn_ramp(rope: Rope, trained: int, fast: float, slow: float, truncate: bool) -> tuple[float, float]:
    """From the pair that turns `fast` times over the `trained` context, to the one that turns `slow` times."""
    if rope.base <= 1:
        raise GraphkilnError(f"YaRN needs a RoPE base above 1, not {rope.base}")

    def pair_that_turns(times: float) -> float:
        return rope.size / 2 * (math.log(trained / (2 * math.pi), rope.base) - math.log(times, rope.base))

    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return first, max(min(last, rope.size - 1), first + 0.001)


def yarn_gain(stretch: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(stretch, 1))
