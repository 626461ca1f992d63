"""The three forms of an ONNX sequence. Each is made of ordinary tensors, so the graph has no type for sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.ops.arrays import along
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import INT64, DType


class ItemType(NamedTuple):
    """What all the items of a sequence have in common."""

    dtype: DType
    shape: tuple[Dim | None, ...]  # None where they may differ.


@dataclass(frozen=True, eq=False)
class TensorList:
    """A sequence whose length is known at import."""

    tensors: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Rows:
    """A sequence of tensors of one shape, whose number may be known only in the run."""

    stacked: Tensor

    def joined(self, axis: int, new_axis: bool) -> Tensor:
        count, *shape = self.stacked.shape
        axis = resolve_axis(axis, len(shape) + new_axis)
        moved = self.stacked.transpose(*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
        return moved if new_axis else moved.reshape(*shape[:axis], count * shape[axis], *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Ragged:
    """Any sequence of tensors of one rank."""

    flat: Tensor  # The items' elements, one item after another.
    lengths: Tensor  # [items, rank]
    shape: tuple[Dim | None, ...]  # The lengths that all the items are known to have.

    @staticmethod
    def of(builder: Builder, sequence: AnySequence, item: ItemType) -> Ragged:
        if isinstance(sequence, Ragged):
            return replace(sequence, shape=item.shape)
        if isinstance(sequence, Rows):
            count, *shape = sequence.stacked.shape
            lengths = _table_row(builder, shape).broadcast_to((count, len(shape)))
            return Ragged(_flattened(sequence.stacked), lengths, item.shape)
        if not sequence.tensors:
            nothing = builder.literal(0, item.dtype).broadcast_to([0])
            return Ragged(nothing, builder.constant(0).broadcast_to((0, len(item.shape))), item.shape)
        lengths = ops.concat([_table_row(builder, x.shape) for x in sequence.tensors])
        return Ragged(ops.concat(list(map(_flattened, sequence.tensors))), lengths, item.shape)

    @staticmethod
    def split(x: Tensor, axis: int, extents: Tensor) -> Ragged:
        """The parts of `x` that have these lengths along an axis."""
        builder, (outer, total, inner) = x.builder, _around(x.shape, axis)
        wrong = (extents < 0).any() | (extents.sum() != total)
        builder.assume(builder.measure(wrong), "==", 0, "parts that add up to its input")
        shape, rows = x.shape, x.reshape(outer * total, inner)
        if outer != 1:
            rows = ops.scatter(rows, rows, _flattened(_rows_of_items(extents, outer, total)))
        lengths = ops.where(builder.arange(len(shape)) == axis, extents[:, None], _table_row(builder, shape))
        return Ragged(_flattened(rows), lengths, (*shape[:axis], None, *shape[axis + 1 :]))

    def item(self, position: Tensor) -> Tensor:
        builder, own, sizes = self.flat.builder, ops.take(self.lengths, position), self.lengths.prod(1)
        shape = [builder.measure(own[axis]) if length is None else length for axis, length in enumerate(self.shape)]
        if None not in self.shape:
            return ops.take(self.flat.reshape(self.lengths.shape[0], *shape), position)
        start = ops.take(sizes.cumsum(0) - sizes, position)
        return ops.take(self.flat, builder.arange(dims.product(shape)) + start).reshape(shape)

    def part(self, start: Dim, stop: Dim) -> Ragged:
        """The items in a range."""
        first, last = self._elements_before(start), self._elements_before(stop)
        return Ragged(self.flat[first:last], self.lengths[start:stop], self.shape)

    def _elements_before(self, position: Dim) -> Dim:
        if position in (0, self.lengths.shape[0]):
            return 0 if position == 0 else self.flat.shape[0]
        return self.flat.builder.measure(self.lengths[:position].prod(1).sum())

    def joined(self, axis: int, new_axis: bool, like: Shape | None = None) -> Tensor:
        """The items must agree along the other axes, and with `like` if that is given."""
        builder, count = self.flat.builder, self.lengths.shape[0]
        axis = resolve_axis(axis, len(self.shape) + new_axis)
        free = None if new_axis or self.shape[axis] is not None else axis
        shape: list[Dim] = []
        for each, length in enumerate(self.shape):
            column = self.lengths[:, each]
            if each == free:
                length = builder.measure(column.sum())
            elif length is None:
                wanted = builder.literal(like[each], INT64) if like else ops.maximum(column.max(), 0)
                differ = builder.measure((column != wanted).any())
                builder.assume(differ, "==", 0, f"items of one length along axis {each}")
                length = like[each] if like else builder.measure(column[:1].sum())
            shape.append(length)
        if free is None:
            return Rows(self.flat.reshape(count, *shape)).joined(axis, new_axis)
        outer, total, inner = _around(tuple(shape), axis)
        if outer == 1:
            return self.flat.reshape(shape)
        rows = self.flat.reshape(outer * total, inner)
        return ops.take(rows, _rows_of_items(self.lengths[:, axis], outer, total)).reshape(shape)


AnySequence: TypeAlias = TensorList | Rows | Ragged


def length_of(sequence: AnySequence) -> Dim:
    if isinstance(sequence, TensorList):
        return len(sequence.tensors)
    return (sequence.stacked if isinstance(sequence, Rows) else sequence.lengths).shape[0]


def item_type(*sequences: AnySequence) -> ItemType | None:
    """None if the items differ in dtype or in rank, or if there is none to tell."""
    types: list[ItemType] = []
    for sequence in sequences:
        if isinstance(sequence, TensorList):
            types += [ItemType(x.dtype, x.shape) for x in sequence.tensors]
        elif isinstance(sequence, Rows):
            types.append(ItemType(sequence.stacked.dtype, sequence.stacked.shape[1:]))
        else:
            types.append(ItemType(sequence.flat.dtype, sequence.shape))
    if len({(each.dtype, len(each.shape)) for each in types}) != 1:
        return None
    return ItemType(types[0].dtype, _shared(*(each.shape for each in types)))


def chained(builder: Builder, *sequences: AnySequence) -> Ragged:
    """The items of all, in order."""
    if (item := item_type(*sequences)) is None:
        raise GraphkilnError(
            "a sequence needs items of one rank and type if only a run can tell its length or a position"
        )
    parts = [Ragged.of(builder, sequence, item) for sequence in sequences]
    return Ragged(ops.concat([part.flat for part in parts]), ops.concat([part.lengths for part in parts]), item.shape)


def joined(sequence: AnySequence, axis: int, new_axis: bool) -> Tensor:
    if isinstance(sequence, TensorList):
        return ops.concat([along(x, axis, None) if new_axis else x for x in sequence.tensors], axis)
    return sequence.joined(axis, new_axis)


def _shared(*shapes: Sequence[Dim | None]) -> tuple[Dim | None, ...]:
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes, strict=True))


def _flattened(x: Tensor) -> Tensor:
    return x.reshape(dims.product(x.shape))


def _table_row(builder: Builder, shape: Sequence[Dim]) -> Tensor:
    lengths = [builder.literal(length, INT64).reshape(1, 1) for length in shape]
    return ops.concat(lengths, 1) if lengths else builder.constant(0).broadcast_to((1, 0))


def _around(shape: Shape, axis: int) -> Shape:
    return dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])


def _rows_of_items(extents: Tensor, outer: Dim, total: Dim) -> Tensor:
    """For each row of the joined items, as [outer, total]: its number when the items lie one after another."""
    builder, starts = extents.builder, extents.cumsum(0) - extents
    marks = ops.scatter(builder.constant(0).broadcast_to([total + 1]), 1, starts, combine="add")
    item = marks[:total].cumsum(0) - 1
    start, extent = ops.take(starts, item), ops.take(extents, item)
    return start * outer + builder.arange(outer)[:, None] * extent + (builder.arange(total) - start)
