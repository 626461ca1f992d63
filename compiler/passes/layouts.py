"""Keeps tensors channels-last from one conv to the next.

Front ends wrap each conv in two transpositions. This pass carries the one after a conv down through whatever follows,
by computing that in the conv's own order, until it meets the one before the next conv and the two cancel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import POINTWISE, Op

Parts = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class _Storage:
    """How a value is stored. Each of its own axes is one or more axes of `stored`, outermost first."""

    stored: Node
    parts: Parts

    @property
    def order(self) -> list[int]:
        return [axis for part in self.parts for axis in part]

    def lengths(self, axis: int) -> Shape:
        return tuple(self.stored.shape[part] for part in self.parts[axis])

    def arrange(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Puts in stored order what is given in the value's own."""
        return tuple(value for _, value in sorted(zip(self.order, values, strict=True), key=lambda pair: pair[0]))

    def split_alike(self, shape: Shape) -> Shape | None:
        """A shape that meets this value, with its axes split as this value's are."""
        split: list[Dim] = []
        for axis, length in enumerate((*[1] * (len(self.parts) - len(shape)), *shape)):
            own = self.lengths(axis)
            if len(own) > 1 and length not in (1, dims.product(own)):
                return None
            split += [length] * len(own) if len(own) == 1 or length == 1 else own
        return tuple(split)


def choose_layouts(graph: Graph) -> Graph:
    if not any(node.op is Op.CONV for node in graph.nodes):
        return graph
    layouts: dict[Node, _Storage] = {}

    def rule(node: Node) -> Node | None:
        if (found := _Sinking(node, layouts).result()) is None:
            return None
        new = Maker(node)
        view = new.reshape(new.permute(found.stored, *found.order), *node.shape)
        layouts[view] = found
        return view

    return rewrite(graph, rule)


def _as_it_is(node: Node) -> _Storage:
    return _Storage(node, tuple((axis,) for axis in range(len(node.shape))))


class _Sinking:
    """Computes one node in the order in which its operands are stored, if that can be done."""

    def __init__(self, node: Node, layouts: dict[Node, _Storage]) -> None:
        self.node, self.attrs, self.layouts, self.new = node, node.attrs, layouts, Maker(node)

    def result(self) -> _Storage | None:
        node = self.node
        if node.op is Op.CONV:
            return _as_it_is(node)
        if node.op in POINTWISE or node.op is Op.CONCAT:
            return self._combine()
        x = self.layouts.get(node.args[0]) if node.args else None
        if node.op is Op.PERMUTE:
            to_channels_first = self.attrs["axes"] == (0, len(node.shape) - 1, *range(1, len(node.shape) - 1))
            x = x or (_as_it_is(node.args[0]) if to_channels_first else None)
            return x and _Storage(x.stored, tuple(x.parts[axis] for axis in self.attrs["axes"]))
        sinks: dict[Op, Callable[[_Storage], _Storage | None]] = {
            Op.RESHAPE: self._reshape,
            Op.BROADCAST: self._broadcast,
            Op.SLICE: self._slice,
            Op.REDUCE: self._reduce,
            **dict.fromkeys((Op.SCAN, Op.WINDOWS, Op.GATHER), self._along_one_axis),
        }
        return sinks[node.op](x) if x and node.op in sinks else None

    def _again(self, x: _Storage, *args: Node, **attrs: Any) -> _Storage:
        return _Storage(self.new(self.node.op, *args, **{**self.attrs, **attrs}), x.parts)

    def _combine(self) -> _Storage | None:
        """The order is that of an operand that is long wherever the result is. The others are read across it."""
        node, long = self.node, [length != 1 for length in self.node.shape]
        x = next((self.layouts[a] for a in node.args if a in self.layouts and [n != 1 for n in a.shape] == long), None)
        if x is None or (node.op is Op.CONCAT and len(x.parts[self.attrs["axis"]]) > 1):
            return None
        operands = []
        for arg in node.args:
            if (split := x.split_alike(arg.shape)) is None:
                return None
            stored_order = x.arrange(range(len(split)))
            operands.append(self.new.permute(self.new.reshape(arg, *split), *stored_order) if arg.shape else arg)
        return self._again(x, *operands, **({"axis": x.parts[self.attrs["axis"]][0]} if node.op is Op.CONCAT else {}))

    def _broadcast(self, x: _Storage) -> _Storage | None:
        split = x.split_alike(self.node.shape) if len(self.node.shape) == len(x.parts) else None
        return None if split is None else self._again(x, x.stored, shape=x.arrange(split))

    def _reduce(self, x: _Storage) -> _Storage:
        return self._again(x, x.stored, axes=tuple(sorted(p for axis in self.attrs["axes"] for p in x.parts[axis])))

    def _slice(self, x: _Storage) -> _Storage | None:
        cuts: list[tuple[Dim, int, Dim]] = []
        x = self._with_channels_joined(x)
        for axis, cut in enumerate(zip(self.attrs["starts"], self.attrs["steps"], self.node.shape, strict=True)):
            own = x.lengths(axis)
            if len(own) > 1 and cut != (0, 1, dims.product(own)):
                return None
            cuts += [cut] if len(own) == 1 else [(0, 1, length) for length in own]
        starts, steps, shape = (x.arrange([cut[field] for cut in cuts]) for field in range(3))
        return self._again(x, x.stored, starts=starts, steps=steps, shape=shape)

    def _with_channels_joined(self, x: _Storage) -> _Storage:
        """After a channel shuffle, the last stored axes are the parts of one axis in another order. They become one."""
        last = len(x.stored.shape) - 1
        channels = next(part for part in x.parts if last in part)
        first = last + 1 - len(channels)
        if first == last or min(channels) != first:
            return x
        shuffled = self.new.permute(x.stored, *range(first), *channels)
        stored = self.new.reshape(shuffled, *shuffled.shape[:first], dims.product(shuffled.shape[first:]))
        return _Storage(stored, tuple((first,) if part == channels else part for part in x.parts))

    def _along_one_axis(self, x: _Storage) -> _Storage | None:
        node, own = self.node, self.attrs["axis"]
        if len(x.parts[own]) > 1 or len(node.args) > 2 or len(node.shape) < len(x.parts):
            return None
        (axis,), added = x.parts[own], len(node.shape) - len(x.parts)
        shape = (*x.stored.shape[:axis], *node.shape[own : own + 1 + added], *x.stored.shape[axis + 1 :])
        attrs = {"axis": axis, "shape": shape} if "shape" in self.attrs else {"axis": axis}
        result = self._again(x, x.stored, *node.args[1:], **attrs)
        parts = [tuple(part + added if part > axis else part for part in each) for each in x.parts]
        parts[own : own + 1] = [(axis + new,) for new in range(1 + added)]
        return _Storage(result.stored, tuple(parts))

    def _reshape(self, x: _Storage) -> _Storage | None:
        """Splits stored axes until each lies within one new axis, and joins those that are then neighbours in both."""
        pending = [(axis, x.stored.shape[axis]) for axis in reversed(x.order) if x.stored.shape[axis] != 1]
        pieces: list[tuple[int, int, Dim]] = []  # The stored axis and the new axis that each lies in, and its length.
        for new, wanted in enumerate(self.node.shape):
            if wanted == 1:
                pieces.append((-1, new, 1))
            while wanted != 1:
                if not pending or 0 in (wanted, pending[-1][1]):
                    return None
                axis, length = pending.pop()
                if wanted // length * length != wanted:
                    if length // wanted * wanted != length:
                        return None
                    pending.append((axis, length // wanted))
                    length = wanted
                pieces.append((axis, new, length))
                wanted //= length
        if pending or not pieces:
            return None
        stored = sorted(range(len(pieces)), key=lambda piece: pieces[piece][0])
        axis_of = {stored[0]: 0}
        for a, b in pairwise(stored):
            joined = b == a + 1 and pieces[a][1] == pieces[b][1]
            axis_of[b] = axis_of[a] if joined else axis_of[a] + 1
        shape: list[Dim] = [1] * (axis_of[stored[-1]] + 1)
        parts: list[dict[int, None]] = [{} for _ in self.node.shape]
        for piece, (_, new, length) in enumerate(pieces):
            shape[axis_of[piece]] *= length
            parts[new][axis_of[piece]] = None
        return _Storage(self.new.reshape(x.stored, *shape), tuple(map(tuple, parts)))
