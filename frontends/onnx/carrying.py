"""Finds how a loop must carry each of its states.

The search starts from the hope that nothing changes, and gives up only what an import of the body disproves: first that
a state is constant, then that a sequence keeps its length, and that an axis keeps its length or shares it with another.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.frontends.builder import OpenLoop
from graphkiln.frontends.known_values import KnownValues
from graphkiln.frontends.onnx.branches import alike, parts_of, with_parts
from graphkiln.frontends.onnx.call import Value
from graphkiln.frontends.onnx.lists import AnySequence, ItemType, Ragged, item_type
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dtypes import kind
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import Op

_NEUTRAL = {Op.ADD: 0, Op.MUL: 1}


class ChangedRankError(Exception):
    """An iteration gives a state another rank or type, or fills an optional."""


@dataclass(frozen=True)
class Carrying:
    """How one state is carried. A constant has none."""

    item: ItemType | None  # Of a sequence that is carried as a `Ragged`.
    # For each of its tensors, and each axis: None if the length stays, or else a number that equal lengths share.
    axes: tuple[tuple[int | None, ...], ...]


class States:
    """The states in one import of a loop's body."""

    def __init__(self, loop: OpenLoop, known: KnownValues, initial: Sequence[Value], ways: Sequence[Carrying | None]):
        self._loop, self._builder, self._known = loop, loop.builder, known
        self._initial, self._ways = initial, ways
        self._outer_symbols = set(self._builder.computed)
        self._lengths: dict[int, Dim] = {}
        self.present = [self._carry(value, way) if way else value for value, way in zip(initial, ways, strict=True)]

    def _carry(self, initial: Value, way: Carrying) -> Value:
        start = self._in_form(initial, way.item)
        parts = []
        for part, groups in zip(parts_of(start), way.axes, strict=True):
            shape = (n if group is None else self._length(group) for n, group in zip(part.shape, groups, strict=True))
            parts.append(self._loop.carry(part, tuple(shape)))
        return with_parts(start, parts)

    def _length(self, group: int) -> Dim:
        if group not in self._lengths:
            self._lengths[group] = self._loop.new_length()
        return self._lengths[group]

    def _in_form(self, value: Value, item: ItemType | None) -> Value:
        return Ragged.of(self._builder, value, item) if item and isinstance(value, AnySequence) else value

    def ways_for(self, following: Sequence[Value], steady: bool) -> list[Carrying | None]:
        """What these successors call for. If the states are `steady`, lengths that may be equal are taken to be."""
        groups: dict[Hashable, int] = {}

        def group(old: int | None, start: Dim, then: Dim) -> int | None:
            same = Guard(self._builder.simplified(start), "==", self._builder.simplified(then))
            if old is None and (same.proved or (steady and not same.refuted)):
                return None
            return groups.setdefault((old, start, then), len(groups))

        ways: list[Carrying | None] = []
        for initial, way, now, then in zip(self._initial, self._ways, self.present, following, strict=True):
            if way is None and self._same(now, then):
                ways.append(None)
                continue
            item = self._item_type(now, then, way)
            starts, ends = (parts_of(self._in_form(value, item)) for value in (initial, then))
            kept = way and (way.item is None) == (item is None)
            olds = way.axes if way and kept else [(None,) * x.ndim for x in starts]
            axes = (tuple(map(group, old, a.shape, b.shape)) for old, a, b in zip(olds, starts, ends, strict=True))
            ways.append(Carrying(item, tuple(axes)))
        return ways

    def _item_type(self, now: Value, then: Value, way: Carrying | None) -> ItemType | None:
        if alike(now, then):
            return way.item if way else None
        if not (isinstance(now, AnySequence) and isinstance(then, AnySequence) and (item := item_type(now, then))):
            raise ChangedRankError
        inner = self._builder.computed - self._outer_symbols
        return ItemType(item.dtype, tuple(None if n is None or mentions(n, inner) else n for n in item.shape))

    def _same(self, a: Value, b: Value) -> bool:
        return alike(a, b) and all(map(self._same_tensor, parts_of(a), parts_of(b)))

    def _same_tensor(self, a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:
            return False
        if self._source(a.node) is self._source(b.node):
            return True
        x, y = (self._known.of(each) if kind(each.dtype) in "biu" else None for each in (a, b))
        return x is not None and y is not None and np.array_equal(x, y)

    def _source(self, node: Node) -> Node:
        """The first node with the same elements. Paddle writes an assignment as `squeeze(unsqueeze(x) + 0)`."""
        while node.args and node.args[0].size == node.size and node.args[0].dtype == node.dtype:
            if node.op in _NEUTRAL:
                other = self._known.of(Tensor(self._builder, node.args[1]))
                if other is None or (other != _NEUTRAL[node.op]).any():
                    break
            elif node.op not in (Op.RESHAPE, Op.WHEN, Op.CAST):
                break
            node = node.args[0]
        return node

    def update(self, following: Sequence[Value]) -> None:
        """With successors that call for the ways that it has."""
        for way, now, then in zip(self._ways, self.present, following, strict=True):
            if way:
                for old, new, groups in zip(
                    parts_of(now), parts_of(self._in_form(then, way.item)), way.axes, strict=True
                ):
                    shape = [
                        a if group is None else b for a, b, group in zip(old.shape, new.shape, groups, strict=True)
                    ]
                    for a, b in zip(new.shape, shape, strict=True):
                        self._builder.assume(a, "==", b, "its states to keep their lengths, but {1} becomes {0}")
                    if new.shape != tuple(shape):
                        new = self._builder.make_as_is(Op.RESHAPE, new, shape=tuple(shape))
                    self._loop.update(old, new)

    def finals(self) -> list[Value]:
        return [
            with_parts(now, list(map(self._loop.final, parts_of(now)))) if way else now
            for way, now in zip(self._ways, self.present, strict=True)
        ]


def mentions(length: Dim, symbols: Collection[str]) -> bool:
    return any(variable.name in symbols for variable in dims.variables(length))
