"""Formulas of a signal's length, judged by their values.

Such a formula is a slope and a periodic part, but for its first values. Few facts about it can be proved, so it is
evaluated at all short lengths and at two runs of very long ones.
"""

import functools
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim, Symbol
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Node

ENDLESS = 1 << 36  # A signal's length until it ends.
_RUN = 1 << 13  # Lengths in each run of the sample. No period may be longer.
_FUNCTIONS: dict[str, Any] = {
    "//": np.floor_divide,
    "%": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


class CannotStreamError(GraphkilnError):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"node {node.label!r} cannot stream: {reason}")


@dataclass(frozen=True)
class Ready:
    """How many positions are complete: none until the signal has `warm`, and then a formula of its length."""

    steady: Dim
    warm: int = 0


class Timeline:
    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol
        self._lengths = (np.arange(_RUN) + np.array([[0], [ENDLESS // 2], [ENDLESS]])).ravel()
        self._sampled: dict[Dim, Array] = {}

    def varies(self, dim: Dim) -> bool:
        return self.symbol in dims.variables(dim)

    def axes(self, node: Node) -> list[int]:
        return [axis for axis, dim in enumerate(node.shape) if self.varies(dim)]

    def put(self, dim: Dim, length: Dim) -> Dim:
        return dims.substitute(dim, {self.symbol: length})

    def sizes(self, length: int) -> Sizes:
        """Any other symbol is 1."""
        return Sizes(defaultdict(lambda: 1, {self.symbol.name: length}))

    def sampled(self, dim: Dim) -> Array:
        def value(atom: dims.Atom) -> Any:
            if isinstance(atom, Call):
                return functools.reduce(_FUNCTIONS[atom.function], map(self.sampled, atom.args))
            return self._lengths if atom is self.symbol else 1

        if dim not in self._sampled:
            terms = dim.terms if isinstance(dim, dims.Poly) else (((), dim),)
            products = (functools.reduce(np.multiply, map(value, atoms), c) for atoms, c in terms)
            with np.errstate(all="ignore"):
                self._sampled[dim] = functools.reduce(np.add, products, 0 * self._lengths)
        return self._sampled[dim]

    def limit(self, dim: Dim) -> int | None:
        """The one value that it has for all long signals."""
        far = self.sampled(dim)[_RUN:]
        return int(far[0]) if far.min() == far.max() and set(dims.variables(dim)) <= {self.symbol} else None

    def greatest(self, dim: Dim, *more: int) -> int | None:
        """Unless it grows without bound. `more` are further lengths to try."""
        near, far, farther = self.sampled(dim).reshape(3, _RUN).max(1).tolist()
        return None if farther > far else max(near, far, *(self.sizes(length)(dim) for length in more))

    def rate(self, dim: Dim) -> Fraction:
        return Fraction(self.sizes(ENDLESS)(dim), ENDLESS).limit_denominator(_RUN)

    def first(self, dim: Dim, least: int) -> int:
        """The shortest signal for which a rising formula reaches a value."""
        return bisect_left(range(ENDLESS), least, key=lambda length: self.sizes(length)(dim))

    def earliest(self, *limits: Ready) -> Ready:
        """What is complete by all of them."""
        warm = max(1, *(limit.warm for limit in limits))  # Even padding waits: the first run starts at nothing.
        warm = max(warm, *(self.first(x.steady, 0) for x in limits if self.sizes(warm)(x.steady) < 0), 0)
        kept: list[Dim] = []
        later = self._lengths >= warm
        for dim in dict.fromkeys(limit.steady for limit in limits):
            own = self.sampled(dim)[later]
            if not any((self.sampled(other)[later] <= own).all() for other in kept):
                kept = [*(other for other in kept if (self.sampled(other)[later] < own).any()), dim]
        return Ready(steady := dims.minimum(*kept), 0 if self._is_idle(steady, warm) else warm)

    def _is_idle(self, steady: Dim, warm: int) -> bool:
        return warm <= _RUN and not self.sampled(steady)[:warm].any()

    def complete(self, ready: Ready, length: Dim) -> Dim:
        """The positions that are ready when the signal has a length."""
        warmed = dims.minimum(dims.maximum(length - ready.warm + 1, 0), 1) if ready.warm else 1
        return warmed * self.put(ready.steady, length)

    def delay(self, ready: Ready, length: Dim) -> int:
        """How much more signal it takes, at most, until a value has as many positions as a whole run would give."""

        def suffices(delay: int) -> bool:
            shortfall = length - self.complete(ready, dims.of(self.symbol) + delay)
            return bool((self.sampled(shortfall)[1:] <= 0).all())

        return bisect_left(range(1 << 30), True, key=suffices)
