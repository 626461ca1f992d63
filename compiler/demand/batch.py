"""The three forms of a padded batch, and the indices that a run computes to move a value between them.

| form | the batch and the positions have the lengths | |
|---|---|---|
| padded | B and S | as in the model |
| packed | 1 and T | the live positions of all sequences, end to end |
| ragged | B and L | each sequence's live positions at the start of its row; L is the most that one has |

The ragged form is attention's. It is no copy, but a window of L rows into the packed form for each sequence. The
sequences are rotated so that a longest one comes last, and so no window passes the end.
"""

import itertools

from graphkiln.compiler.demand.layouts import Layout, resized, resized_layout
from graphkiln.compiler.demand.picking import gathered, split, spread
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import zero
from graphkiln.compiler.stateful.nodes import length_value
from graphkiln.ir import dims
from graphkiln.ir.dims import Shape
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op


class PackedBatch:
    """`live` is a table of the positions to compute. `lengths` are the two that a run has to measure."""

    def __init__(self, graph: Graph, live: Node, new: Maker) -> None:
        self._new, self._live = new, live
        self.batch, self.length = batch, length = live.shape
        ones, none = new.cast(live, INT64), zero(INT64)
        self._counts = counts = new.reshape(new(Op.REDUCE, ones, combine=Op.ADD, axes=(1,)), batch)
        least = length_value(dims.minimum(batch * length, 1))  # A dead position needs some row to point at.
        total, longest = (new(Op.MAX, self._fold(counts, combine), least) for combine in (Op.ADD, Op.MAX))
        names = _unused_name(graph, "live_positions"), _unused_name(graph, "longest_sequence")
        self.lengths = dict(zip(names, (total, longest), strict=True))
        self.total, self.longest = map(dims.symbol, names)

        ends = new(Op.SCAN, counts, combine=Op.ADD, axis=0)
        last = self._fold(new(Op.WHERE, new(Op.EQ, counts, length_value(self.longest)), ends, none), Op.MAX)
        turn = new(Op.SUB, new(Op.WHERE, new(Op.LE, ends, last), length_value(self.total), none), last)
        # [B]: each sequence's first packed row.
        self._starts = new(Op.WHERE, new(Op.LT, none, counts), new(Op.ADD, new(Op.SUB, ends, counts), turn), none)
        ranks = new(Op.SUB, new(Op.SCAN, ones, combine=Op.ADD, axis=1), ones)
        # [B, S]: each position's packed row, or 0.
        self._slots = new(Op.MUL, new(Op.ADD, new.reshape(self._starts, batch, 1), ranks), ones)

        places = new(Op.MUL, new.reshape(new(Op.IOTA, size=batch * length), batch, length), ones)
        empty = new(Op.BROADCAST, none, shape=(self.total,))
        # [1, T]: each packed row's place in the padded batch, its sequence, and its position in that.
        places = new.reshape(new(Op.SCATTER, empty, places, self._slots, axis=0, combine=Op.MAX), 1, self.total)
        self._owners = new(Op.FLOOR_DIV, places, length_value(length))
        self._positions = new(Op.SUB, places, new(Op.MUL, self._owners, length_value(length)))

    def _fold(self, x: Node, combine: Op) -> Node:
        return self._new.reshape(self._new(Op.REDUCE, x, combine=combine, axes=(0,)))

    @property
    def packed_extents(self) -> Shape:
        return 1, self.total

    def pack(self, padded: Node, layout: Layout) -> Node:
        return gathered(padded, layout, (self._owners, self._positions))

    def unpack(self, packed: Node, shape: Shape, layout: Layout) -> Node:
        """With zeros at the dead positions. `shape` and `layout` are always those of the padded form."""
        new = Maker(packed)
        indices = new.constant([[0]], INT64), self._slots
        rows = gathered(packed, resized_layout(layout, self.packed_extents), indices)
        return new(Op.WHERE, spread(self._live, shape, layout), rows, zero(packed.dtype))

    def ragged_from_packed(self, packed: Node, shape: Shape, layout: Layout) -> Node:
        """A sequence's row goes on into the next sequences, which nothing may read."""
        new, (parts, axes) = Maker(packed), split(packed.shape, resized_layout(layout, self.packed_extents))
        axis, count = axes[1], dims.maximum(self.total - self.longest, 0) + 1
        windowed = (*parts[:axis], count, self.longest, *parts[axis + 1 :])
        windows = new(Op.WINDOWS, new.reshape(packed, *parts), axis=axis, stride=1, dilation=1, shape=windowed)
        rows = new(Op.GATHER, windows, self._starts, axis=axis)
        if 0 in axes:  # The sequences change places with the batch's axis of length 1.
            order, unit = list(range(len(windowed))), axes[0] if axes[0] < axis else axes[0] + 1
            order[axis], order[unit] = unit, axis
            rows = new.permute(rows, *order)
        return new.reshape(rows, *resized(shape, layout, (self.batch, self.longest)))

    def ragged_from_padded(self, padded: Node, layout: Layout) -> Node:
        """For a part of the scores, whose layout has the batch, the queries and the keys."""
        new, batch, longest = self._new, self.batch, self.longest
        rows = new(Op.ADD, new.reshape(self._starts, batch, 1), new(Op.IOTA, size=longest))
        positions = new(Op.GATHER, new.reshape(self._positions, self.total), rows, axis=0)
        shapes: list[Shape] = [(batch, 1, 1), (batch, longest, 1), (batch, 1, longest)]
        tables = zip((new(Op.IOTA, size=batch), positions, positions), shapes, strict=True)
        return gathered(padded, layout, [new.reshape(table, *shape) for table, shape in tables])

    def packed_from_ragged(self, ragged: Node, layout: Layout) -> Node:
        new = self._new
        starts = new(Op.GATHER, self._starts, self._owners, axis=0)
        ranks = new(Op.SUB, new(Op.IOTA, size=self.total), starts)
        return gathered(ragged, resized_layout(layout, (self.batch, self.longest)), (self._owners, ranks))

    def keys_seen(self, shape: Shape, layout: Layout) -> Node:
        """For each row of ragged scores, how many keys it sees. A dead query sees none."""
        new, counts = self._new, self._new.reshape(self._counts, self.batch, 1)
        if layout[1]:
            counts = new(Op.WHERE, new(Op.LT, new(Op.IOTA, size=self.longest), counts), counts, zero(INT64))
        table = spread(counts, shape, resized_layout(layout, (self.batch, self.longest)))
        return new(Op.BROADCAST, table, shape=shape)


def _unused_name(graph: Graph, stem: str) -> str:
    taken = {v.name for node in graph.nodes for dim in node.symbolic for v in dims.variables(dim)} | set(graph.lengths)
    return next(
        name for name in itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(2))) if name not in taken
    )
