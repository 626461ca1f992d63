"""A model's rotary position embedding: how fast each pair of a head turns, and how a longer context stretches that."""

import math
from dataclasses import dataclass

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.gguf.keys import Keys
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import Array


@dataclass(frozen=True)
class Rope:
    size: int  # How many of a head's first values turn.
    base: float
    stretch: float = 1  # Positions are divided by it.
    ramp: tuple[float, float] | None = None  # YaRN stretches no pair before this span, and fully those after it.
    gain: float = 1  # Of the values that turn. YaRN has one of its own besides.

    def tables(self, positions: Tensor, divisors: Array | float) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [rows, size]. The angles of the first half are negated, which signs the sines."""
        pairs = np.arange(self.size // 2)
        stretched = np.interp(pairs, self.ramp, (0, 1)) if self.ramp else 1
        rates = self.base ** (-pairs / len(pairs)) / divisors * (1 - stretched + stretched / self.stretch)
        angles = positions.astype("float32")[:, None] * np.concatenate([-rates, rates], dtype=np.float32)
        cos, sin = ops.cos(angles), ops.sin(angles)
        gain = self.gain * (_yarn_gain(self.stretch) if self.ramp else 1)
        return (cos, sin) if gain == 1 else (cos * gain, sin * gain)

    def in_halves(self, heads: int, head_size: int) -> Array:
        """An order of a projection's rows that moves interleaved pairs to the two halves of what turns."""
        head = np.r_[0 : self.size : 2, 1 : self.size : 2, self.size : head_size]
        return np.add.outer(np.arange(heads) * head_size, head).ravel()


def read_rope(keys: Keys, head_size: int) -> Rope:
    """`rope.dimension_sections` shares the pairs among an image's axes. Text has the same position on all three."""
    size, base = keys.size("rope.dimension_count", head_size), keys.real("rope.freq_base", 10_000)
    if size % 2 or size > head_size:
        raise GraphkilnError(f"RoPE cannot turn {size} values in pairs, in a head of {head_size}")
    keys.require("rope.scaling.type", "this RoPE scaling", "linear", "none", "yarn")
    kind, gain = keys.get("rope.scaling.type"), keys.real("rope.scaling.attn_factor", 1)
    if kind == "none":
        return Rope(size, base, gain=gain)
    stretch = keys.amount("rope.scaling.factor") or keys.amount("rope.scale_linear") or 1
    return Rope(size, base, stretch, _read_ramp(keys, size, base, stretch) if kind == "yarn" else None, gain)


def _read_ramp(keys: Keys, size: int, base: float, stretch: float) -> tuple[float, float]:
    if base <= 1:
        raise GraphkilnError(f"YaRN needs a RoPE base above 1, not {base}")
    keys.require("rope.scaling.yarn_ext_factor", "this variant of YaRN", 1)
    keys.require("rope.scaling.yarn_log_multiplier", "this variant of YaRN", 0)
    # One key holds either a gain that replaces YaRN's or one that multiplies it, and a file does not say which.
    keys.require("rope.scaling.yarn_attn_factor", "this variant of YaRN", float(np.float32(_yarn_gain(stretch))))
    trained = keys.count("rope.scaling.original_context_length") or keys.size("context_length")

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(trained / (2 * math.pi * times), base)

    first = pair_that_turns(keys.real("rope.scaling.yarn_beta_fast", 32))
    last = pair_that_turns(keys.real("rope.scaling.yarn_beta_slow", 1))
    if keys.get("rope.scaling.yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return first, max(min(last, size - 1), first + 0.001)


def _yarn_gain(stretch: float) -> float:
    return 1 + 0.1 * math.log(max(stretch, 1))
