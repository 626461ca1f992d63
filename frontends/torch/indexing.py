"""Converters for the ATen ops whose indices, or whose lengths, are data."""

from collections.abc import Sequence
from functools import partial
from typing import TypeGuard

from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.arrays import from_start
from graphkiln.frontends.ops.searching import bisect
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Number, table, with_an_axis
from graphkiln.frontends.torch.scalars import require
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, INT64, UINT8
from graphkiln.ir.ops import Op, identity

_COMBINERS = {"sum": Op.ADD, "add": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "multiply": Op.MUL}
_COMBINERS |= {"amax": Op.MAX, "amin": Op.MIN}


def _is_mask(index: Tensor | None) -> TypeGuard[Tensor]:
    return index is not None and index.dtype in (BOOL, UINT8)


def _positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A mask stands for an index on each of its axes."""
    positions: list[Tensor | None] = []
    for index in indices:
        positions += arrays.nonzero(index) if _is_mask(index) else [index]
    return positions


def _index_put(call: AtenNode, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    *skipped, mask = indices
    if _is_mask(mask) and not values.ndim and all(index is None for index in skipped):
        chosen = mask.astype(BOOL).reshape(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
        return ops.where(chosen, call.cast(call.operand(x) + call.operand(values) if accumulate else values), x)
    places = _positions(indices)
    values = values.reshape(values.shape[max(values.ndim - arrays.pick(x, places).ndim, 0) :])
    return arrays.put(x, places, call.cast(values), arrays.combiner(x, Op.ADD).value if accumulate else None)


def _scatter(
    call: AtenNode, x: Tensor, axis: int, index: Tensor, source: Number, reduce: str = "", include_self: bool = True
) -> Tensor:
    if 0 in index.shape:
        return x
    x, index, updates = with_an_axis(x), from_start(with_an_axis(index)), call.cast(source)
    for each in range(updates.ndim):
        updates = arrays.narrow(updates, each, 0, index.shape[each])
    if not reduce:
        return arrays.put_along(x, index, updates, axis)
    if not include_self:
        x = arrays.put_along(x, index, identity(_COMBINERS[reduce], x.dtype), axis)
    combined = arrays.put_along(x, index, updates, axis, arrays.combiner(x, _COMBINERS[reduce]).value)
    if reduce != "mean":
        return combined
    counts = arrays.put_along(call.operand(int(include_self)).broadcast_to(x.shape), index, 1, axis, "add")
    total, counts = call.operand(combined), ops.maximum(counts, 1)
    return total / counts if total.dtype.kind == "f" else total // counts


def _masked_scatter(call: AtenNode, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Where the mask is false, it reads a spare element before the source."""
    chosen = mask.broadcast_to(call.shape).reshape(dims.product(call.shape))
    pool = ops.pad(source.reshape(dims.product(source.shape)), [(1, 0)])
    return ops.where(mask, ops.take(pool, chosen.astype(INT64).cumsum(0)).reshape(call.shape), x)


def _masked_select(call: AtenNode, x: Tensor, mask: Tensor) -> Tensor:
    both = with_an_axis(ops.where(mask, x, x))
    return ops.take(both, *arrays.nonzero(mask.broadcast_to(both.shape)))


def _runs(starts: Tensor, size: Dim) -> Tensor:
    """For each of `size` positions, which of the runs that begin at `starts` it is in."""
    marks = ops.scatter(starts.builder.constant(0).broadcast_to([size + 1]), 1, from_start(starts), combine="add")
    return marks[:size].cumsum(0) - 1


def _repeat_interleave(call: AtenNode, counts: Tensor, size: Dim | None) -> Tensor:
    counts = counts.astype(INT64)
    require((counts >= 0).all() & (True if size is None else counts.sum() == size))
    return _runs(counts.cumsum(0) - counts, call.builder.measure(counts.sum()) if size is None else size)


def _search(call: AtenNode, x: Number, edges: Tensor, right: bool) -> Tensor:
    """As in PyTorch, a comparison with a NaN on either side sends the search to the right, so its path matters."""
    edges, x = (call.cast(each, call.common_type()) for each in (edges, x))
    return bisect(edges, x, lambda edge, value: ~(edge > value if right else edge >= value))


def _search_sorted(
    call: AtenNode, edges: Tensor, x: Number, int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    edges = edges if sorter is None else arrays.take_along(edges, from_start(sorter), -1)
    return _search(call, x, edges, right or side == "right")


def _embedding_bag(
    call: AtenNode,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_gradients: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    include_last_offset: bool,
    padding: int,
) -> list[Tensor]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum. Padding goes to a spare bag."""
    (count, width), combine = call.shape, Op.MAX if mode == 2 else Op.ADD
    bags = ops.where(indices == padding, count, _runs(offsets, indices.shape[0]))
    rows = call.operand(ops.take(weight, from_start(indices)))
    rows = rows if factors is None else rows * call.operand(factors)[:, None]
    empty = call.operand(identity(combine, rows.dtype)).broadcast_to([count + 1, width])
    totals = ops.scatter(empty, rows, bags, combine=combine.value)[:count]
    sizes = ops.scatter(call.operand(0).broadcast_to([count + 1]), 1, bags, combine="add")[:count, None]
    return [ops.where(sizes == 0, 0, totals / sizes if mode == 1 else totals)]


CONVERTERS = table(
    {
        "embedding": lambda call, weight, index, *_: ops.take(weight, from_start(index)),
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
        "index_select": lambda call, x, axis, index: ops.take(with_an_axis(x), from_start(index), axis=axis),
        "gather": lambda call, x, axis, index, sparse: (
            call.full(0)
            if 0 in index.shape
            else arrays.take_along(with_an_axis(x), from_start(with_an_axis(index)), axis)
        ),
        "take": lambda call, x, index: ops.take(x.reshape(dims.product(x.shape)), index),
        "bucketize.Tensor bucketize.Scalar": lambda call, x, edges, int32, right: _search(call, x, edges, right),
        "searchsorted.Tensor searchsorted.Scalar": _search_sorted,
        "index.Tensor": lambda call, x, indices: arrays.pick(x, _positions(indices)),
        "index_put": _index_put,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two": _scatter,
        "scatter_add": partial(_scatter, reduce="sum"),
        "masked_scatter": _masked_scatter,
        "masked_select": _masked_select,
        "nonzero": lambda call, x: ops.concat([row[:, None] for row in arrays.nonzero(x)], 1)[:, : x.ndim],
        "repeat_interleave.Tensor": _repeat_interleave,
        "_local_scalar_dense": lambda call, x: x.reshape(()),
    }
)
