"""What depends on positions alone, such as a mask or the indices of a pad, is found out by computing it.

That works whichever ops an exporter has spelled it with.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.stateful.timeline import CannotStreamError, Timeline
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import Op

_POSITIONS, _KEYS = 256, 1024  # In a probe. A wider window of attention is taken for an endless one.
_PHASES = 8  # Neighbouring lengths that are tried.
_MASKED = -9999  # What is added to a score at or below this leaves it no weight.


class Band(NamedTuple):
    """Position `j` reads from `(j * step + low) // per` to `(j * step + high) // per`. Early ones may read `first`."""

    step: int
    per: int
    low: int | None  # None is from the start.
    high: int
    first: int = -1


class Probes:
    def __init__(self, graph: Graph, time: Timeline) -> None:
        self.time = time
        self._of_data: set[Node] = set()
        for node in graph.nodes:
            if node.op in (Op.INPUT, Op.STATE, Op.CARRIED, Op.WHEN) or not self._of_data.isdisjoint(node.args):
                self._of_data.add(node)
        self._values: dict[tuple[Node, int], Array] = {}

    def is_data(self, node: Node) -> bool:
        return node in self._of_data

    def value(self, root: Node, length: int) -> Array:
        """A product of data counts as zeros, which leaves of attention's scores what masks them."""
        sizes = self.time.sizes(length)

        def opaque(node: Node) -> bool:
            return self.is_data(node) and node.op in (Op.MATMUL, Op.INPUT, Op.STATE, Op.FINAL, Op.EITHER)

        values: dict[Node, Array] = {}
        for node in post_order([root], lambda n: () if (n, length) in self._values or opaque(n) else n.args):
            if opaque(node):  # A mask that is an input may let anything through.
                values[node] = np.broadcast_to(np.array(node.op is Op.INPUT, node.dtype), sizes.shape(node.shape))
            elif (node, length) in self._values:
                values[node] = self._values[node, length]
            else:
                values[node] = evaluate(node, [values[arg] for arg in node.args], sizes)
                if not self.is_data(node):
                    self._values[node, length] = values[node]
        return values[root]

    def _lengths(self, dim: Dim, positions: int) -> tuple[list[int], int]:
        """Some at which `dim` has about that many positions and each remainder, and one that is far longer."""
        gap, start = math.ceil(1 / (self.time.rate(dim) or 1)), min(self.time.first(dim, positions), 1 << 20)
        return [start + gap * phase for phase in range(_PHASES)], 2 * (start + gap * _PHASES) + 1

    def fixed(self, node: Node) -> Node | None:
        """As a rule: the one number that a pick or a running sum of positions is, however long the signal.

        transformers, for one, looks for where its positions start again, to mask sequences that are packed together.
        """
        (x,) = node.args if node.op in (Op.SLICE, Op.SCAN) else (None,)
        if x is None or self.is_data(node) or len(self.time.axes(x)) != 1 or (node.op is Op.SLICE and node.size != 1):
            return None
        if any(len(self.time.axes(each)) > 1 for each in _behind(x)):
            return None
        lengths, _ = self._lengths(x.shape[self.time.axes(x)[0]], _POSITIONS)
        found = np.unique(np.concatenate([self.value(node, n).ravel() for n in (*lengths, lengths[0] << 10)]))
        return (
            Maker(node)(Op.BROADCAST, Maker(node).constant(found[0], node.dtype), shape=node.shape)
            if len(found) == 1
            else None
        )

    def unsettled(self, node: Node, axis: int) -> int:
        """How many of a value's last positions may still change as the signal goes on."""
        if not any(each.op is Op.CONCAT or (each.op is Op.DIM and each.symbolic) for each in _behind(node)):
            return 0
        lengths, longer = self._lengths(node.shape[axis], _POSITIONS)
        most, endless = 0, self.value(node, longer)
        for short in (self.value(node, length) for length in lengths):
            start = endless[tuple(map(slice, short.shape))]
            changed = np.ravel(_along((short != start) & ((short == short) | (start == start)), axis).any(1))
            most = max(most, len(changed) - int(changed.argmax())) if changed.any() else most
        if most > _POSITIONS // 4:
            raise CannotStreamError(node, "its values depend on the length of the whole signal")
        return most

    def gathered(self, gather: Node, index: Node, length: Dim) -> Band:
        """Which positions of an axis of that `length` an index picks."""
        if self.is_data(index) or len(axes := self.time.axes(index)) != 1:
            raise CannotStreamError(gather, "which positions it reads depends on data")
        count = index.shape[axes[0]]
        step, per = (self.time.rate(length) / (self.time.rate(count) or Fraction(1))).as_integer_ratio()
        extra = self.time.sampled(count * step - length * per)
        lengths, longer = self._lengths(length, _POSITIONS + 4 * int(abs(extra[-1])) // per)
        endless = _along(self.value(index, longer), axes[0])
        low = 0
        for each in lengths:
            picked, size = _along(self.value(index, each), axes[0]), self.time.sizes(each)(length)
            inside = endless[: len(picked)] < size
            if not step or picked.min() < 0 or (picked != endless[: len(picked)])[inside].any():
                raise CannotStreamError(gather, "which positions it reads depends on the length of the whole signal")
            low = min(low, int((picked.min(1) * per - np.arange(len(picked)) * step).min()))
        ahead = (last := endless[: len(picked)].max(1)) * per - np.arange(len(picked)) * step
        high = int(ahead[len(ahead) // 2 :].max())
        spread = int(np.ptp(extra[-len(extra) // 3 :]))  # A pad that fills up a frame is longer at other lengths.
        if (first := int(last[ahead > high].max(initial=-1))) >= size:
            raise CannotStreamError(gather, "its first positions read the end of the signal")
        return Band(step, per, low - 2 * spread, high, first)

    def attended(self, attention: Node) -> Band:
        """Which keys a query may see."""
        (scores, _, *limits), reaches = attention.args, []
        if self.time.rate(scores.shape[-1]) != self.time.rate(scores.shape[-2]):
            raise CannotStreamError(attention, "its queries and its keys come at different rates")
        for length in (self._lengths(scores.shape[-1], keys)[0][0] for keys in (_KEYS * 3 // 4, _KEYS)):
            seen: Any = self.value(scores, length) > _MASKED
            for limit in (limit for limit in limits if not self.is_data(limit)):
                seen = seen & (np.arange(seen.shape[-1]) < self.value(limit, length)[..., None])
            queries, keys = np.nonzero(seen.reshape(-1, *seen.shape[-2:]).any(0))
            reaches.append((int((keys - queries).min(initial=0)), int((keys - queries).max(initial=0))))
        (low, high), (lower, higher) = reaches
        if higher > high:
            raise CannotStreamError(attention, "a query may attend to any later position; it takes a causal mask")
        return Band(1, 1, None if lower < low else low, high)


def _behind(node: Node) -> list[Node]:
    return post_order([node], lambda each: each.args)


def _along(array: Array, axis: int) -> Array:
    """With a row for each position."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
