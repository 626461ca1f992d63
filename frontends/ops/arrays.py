"""Ways to rearrange, index and order a tensor that NumPy, PyTorch and ONNX share."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.basic import concat, isnan, like, maximum, positions, scatter, take, where
from graphkiln.frontends.slicing import resolve_axis, resolve_slice, with_axis
from graphkiln.frontends.tensor import Axes, Operand, Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, INT32, INT64, UINT8, compute_type
from graphkiln.ir.ops import Op


def full_like(x: Tensor, value: Operand, shape: Sequence[Dim] | None = None) -> Tensor:
    return like(x, value).broadcast_to(x.shape if shape is None else shape)


def along(x: Tensor, axis: int, part: slice | Dim | None) -> Tensor:
    """`x[:, ..., part]`, with `part` at `axis`."""
    return x[(*[slice(None)] * resolve_axis(axis, x.ndim + 1 if part is None else x.ndim), part)]


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(resolve_axis(target, x.ndim), order.pop(resolve_axis(source, x.ndim)))
    return x.transpose(order)


def narrow(x: Tensor, axis: int, start: Dim, length: Dim) -> Tensor:
    """A slice that is not clamped: the run is refused if it does not fit."""
    axis = resolve_axis(axis, x.ndim)
    if (start, length) == (0, x.shape[axis]):
        return x
    starts, shape = with_axis((0,) * x.ndim, axis, start), with_axis(x.shape, axis, length)
    return x.builder.make(Op.SLICE, x, starts=starts, steps=(1,) * x.ndim, shape=shape)


def split(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    return [narrow(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    axes = x.axes(axis)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def roll(x: Tensor, shift: Dim, axis: int) -> Tensor:
    length = x.shape[resolve_axis(axis, x.ndim)]
    moved = dims.FUNCTIONS["%"](shift, length)
    return concat([narrow(x, axis, length - moved, moved), narrow(x, axis, 0, length - moved)], axis)


def tile(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """Each of the last axes, whole, that many times. With more counts than axes, it gains leading ones."""
    x = x.reshape(*[1] * (len(counts) - x.ndim), *x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _copies(x, count, axis, after=False)
    return x


def repeat(x: Tensor, count: Dim, axis: int) -> Tensor:
    """Each element of the axis, `count` times."""
    return _copies(x, count, resolve_axis(axis, x.ndim), after=True)


def _copies(x: Tensor, count: Dim, axis: int, after: bool) -> Tensor:
    if count == 1:
        return x
    new_axis = axis + 1 if after else axis
    spread = along(x, new_axis, None)
    copies = spread.broadcast_to(with_axis(spread.shape, new_axis, count))
    return copies.reshape(with_axis(x.shape, axis, x.shape[axis] * count))


def triangle(x: Tensor, diagonal: Operand = 0, *, upper: bool) -> Tensor:
    """Zeroes the rest of each matrix in the last two axes."""
    offsets = positions(x, -1) - positions(x, -2)
    return where(offsets >= diagonal if upper else offsets <= diagonal, x, like(x, 0))


def diagonal(x: Tensor, first: int, second: int, offset: int = 0) -> Tensor:
    """The two axes go, and the diagonal becomes the last."""
    first, second = resolve_axis(first, x.ndim), resolve_axis(second, x.ndim)
    x = x.transpose(*(axis for axis in range(x.ndim) if axis not in (first, second)), first, second)
    row, column = max(-offset, 0), max(offset, 0)
    steps = x.builder.arange(dims.maximum(dims.minimum(x.shape[-2] - row, x.shape[-1] - column), 0))
    return take(x, steps + row, steps + column, axis=-2)


def combiner(x: Tensor, combine: Op) -> Op:
    """What combines elements of `x`. For bools, a sum is their greatest and a product their least."""
    return {Op.ADD: Op.MAX, Op.MUL: Op.MIN}.get(combine, combine) if x.dtype == BOOL else combine


def cumulative(x: Tensor, combine: Op, axis: int) -> Tensor:
    return x.builder.compute(Op.SCAN, x, combine=combine, axis=resolve_axis(axis, x.ndim))


# Indices that are data


def from_start(index: Tensor) -> Tensor:
    """An index that fails the run if it is negative, instead of counting from the end."""
    return index.astype(INT64).astype("uint64")


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Each element of `index` picks along `axis`, at its own position in the other axes."""
    return take(x, *_element_indices(x, index, axis))


def put_along(x: Tensor, index: Tensor, updates: Operand, axis: int, combine: str | None = None) -> Tensor:
    return scatter(x, updates, *_element_indices(x, index, axis), combine=combine)


def _element_indices(x: Tensor, index: Tensor, axis: int) -> list[Tensor]:
    if index.ndim != x.ndim:
        raise GraphkilnError(f"the indices {index} must have the rank of {x}")
    return [index if each == resolve_axis(axis, x.ndim) else positions(index, each) for each in range(x.ndim)]


def pick(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Advanced indexing, with None for an axis that is left whole. Indexed axes that are apart move to the front."""
    order, first, given = _indexed_together(x, indices)
    return take(x.transpose(order), *given, axis=first)


def put(x: Tensor, indices: Sequence[Tensor | None], updates: Operand, combine: str | None = None) -> Tensor:
    """`x`, with what `pick` would read replaced by `updates`, or combined with them."""
    order, first, given = _indexed_together(x, indices)
    changed = scatter(x.transpose(order), updates, *given, axis=first, combine=combine)
    return changed.transpose([order.index(axis) for axis in range(x.ndim)])


def _indexed_together(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], int, list[Tensor]]:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or len(indices) > x.ndim:
        raise GraphkilnError(f"{x} cannot take {len(indices)} indices")
    if max(given) - min(given) < len(given):
        return list(range(x.ndim)), min(given), list(given.values())
    return [*given, *(axis for axis in range(x.ndim) if axis not in given)], 0, list(given.values())


def put_slice(x: Tensor, axis: int, part: slice, updates: Operand) -> Tensor:
    """`x`, with what `along` would read replaced."""
    axis = resolve_axis(axis, x.ndim)
    length, step = x.shape[axis], 1 if part.step is None else part.step
    start, count = resolve_slice(length, part.start, part.stop, step)
    values = full_like(x, updates, with_axis(x.shape, axis, count))
    if step != 1:
        return scatter(x, values, x.builder.arange(count) * step + start, axis=axis)
    start = dims.minimum(start, length)
    parts = narrow(x, axis, 0, start), values, narrow(x, axis, start + count, length - start - count)
    return concat([each for each in parts if each is values or each.shape[axis] != 0], axis)


def nonzero(x: Tensor) -> list[Tensor]:
    """For each axis, the positions of the elements that are not 0. Their count is a length from data."""
    mask = x.astype(BOOL).reshape(x.shape or (1,))
    found = argsort(mask.reshape(dims.product(x.shape)), descending=True, ranks=(0, count_true(mask)))
    rows: list[Tensor] = []
    for length in mask.shape[:0:-1]:
        higher = found // length
        found, rows = higher, [found - higher * length, *rows]
    return [found, *rows]


def count_true(mask: Tensor) -> Dim:
    """A mask and its complement take one length between them."""
    if mask.node.op is Op.NOT:
        return dims.maximum(dims.product(mask.shape) - count_true(Tensor(mask.builder, mask.node.args[0])), 0)
    return mask.builder.measure(mask.astype(INT64).sum())


# Order


def argsort(x: Tensor, axis: int = -1, descending: bool = False, ranks: tuple[Dim, Dim] | None = None) -> Tensor:
    """Stable either way: equal values keep their order. NaN is the greatest value.

    `ranks` are the start and the length of the only part that is wanted, which takes no full sort.
    """
    attrs = ({"descending": True} if descending else {}) | ({"start": ranks[0], "size": ranks[1]} if ranks else {})
    return x.builder.make(Op.ARGSORT, x.astype(compute_type(x.dtype)), axis=resolve_axis(axis, x.ndim), **attrs)


def sort(x: Tensor, axis: int = -1, ranks: tuple[Dim, Dim] | None = None) -> Tensor:
    """The values in the order of `argsort`."""
    attrs = {"start": ranks[0], "size": ranks[1]} if ranks else {}
    keys = x.astype(UINT8 if x.dtype == BOOL else compute_type(x.dtype))
    return x.builder.make(Op.SORT, keys, axis=resolve_axis(axis, x.ndim), **attrs).astype(x.dtype)


def top_k(x: Tensor, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The values in order, and their positions."""
    order = argsort(x, axis, largest, ranks=(0, k))
    return take_along(x, order, axis), order


def partition(x: Tensor, rank: Dim, axis: int) -> Tensor:
    """The positions that put the element of this rank in its sorted place, after those that rank before it.

    On each side the elements keep their order.
    """
    pivot, at = argsort(x, axis, ranks=(rank, 1)), positions(x, axis)
    value = take_along(x, pivot, axis)
    early = at.astype(INT32) < pivot.astype(INT32)
    before = (x < value) | (early & (x == value)) | (isnan(value) & (early | ~isnan(x)))
    order = argsort(before, axis, descending=True)
    return where(at == rank, pivot, where((at < rank) | (order > pivot), order, _previous(order, axis)))


def _previous(x: Tensor, axis: int) -> Tensor:
    """For each element, the one before it. The first has itself."""
    return narrow(concat([along(x, axis, slice(1)), x], axis), axis, 0, x.shape[axis])


class Groups(NamedTuple):
    """Of equal items."""

    firsts: Tensor  # Where each group's first item is.
    members: Tensor  # The group of each item.
    sizes: Tensor  # How many items each group has.


def groups(x: Tensor, order: Tensor, equal_nan: bool = True) -> Groups:
    """The runs of equal items along the last axis, when they are taken in `order`."""
    at = positions(order, 0)
    this, previous = (take(x, take(order, maximum(at - back, 0)), axis=-1) for back in (0, 1))
    differs = (this != previous) & ~(isnan(this) & isnan(previous)) if equal_nan else this != previous
    opens = (at == 0) | (differs.any(0) if x.ndim > 1 else differs)
    starts, sizes = _runs(opens)
    return Groups(take(order, starts), scatter(at, opens.astype(INT64).cumsum(0) - 1, order), sizes)


def distinct(x: Tensor) -> tuple[Tensor, Tensor]:
    """A vector's different values in order, and how often each occurs. All NaNs count as one."""
    ordered = sort(x)
    previous = _previous(ordered, 0)
    starts, sizes = _runs((positions(x, 0) == 0) | ((ordered != previous) & ~isnan(previous)))
    return take(ordered, starts), sizes


def _runs(opens: Tensor) -> tuple[Tensor, Tensor]:
    """Where each starts, and its length."""
    (starts,) = nonzero(opens)
    ends = concat([starts, full_like(starts, opens.shape[0], [1])], 0)
    return starts, narrow(ends, 0, 1, starts.shape[0]) - starts
