"""Converters for the ATen ops that sort, rank or count values."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.arrays import from_start
from graphkiln.frontends.ops.basic import positions
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter, Number, table, with_an_axis
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT64


def _flat(x: Tensor) -> Tensor:
    return x.reshape(dims.product(x.shape))


def _sort(call: AtenNode, x: Tensor, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    order = arrays.argsort(with_an_axis(x), axis, descending)
    return arrays.take_along(with_an_axis(x), order, axis), order


def _kth_value(call: AtenNode, x: Tensor, k: Dim, axis: int) -> list[Tensor]:
    place = arrays.argsort(with_an_axis(x), axis, ranks=(k - 1, 1))
    return [arrays.take_along(with_an_axis(x), place, axis), place]


def _median(skip_nan: bool) -> Converter:
    def along(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The lower of two middle values, or else the first NaN."""
        if skip_nan:
            rank = ops.maximum((x == x).astype(INT64).sum(axis, keepdims=True) - 1, 0) // 2
            place = arrays.take_along(arrays.argsort(x, axis), rank, axis)
        else:
            length = x.shape[axis]
            first_nan = ops.where(x != x, positions(x, axis), length).min(axis, keepdims=True)
            middle = arrays.argsort(x, axis, ranks=((length - 1) // 2, 1))
            place = ops.where(first_nan < length, first_nan, middle)
        return arrays.take_along(x, place, axis), place

    return lambda call, x, axis=None: along(_flat(x), 0)[0] if axis is None else along(with_an_axis(x), axis)


def _tally(call: AtenNode, bins: Tensor, count: Dim, weights: Number = 1) -> Tensor:
    return ops.scatter(call.operand(0).broadcast_to([count]), call.operand(weights), bins, combine="add")


def _distinct(x: Tensor, order: Tensor) -> list[Tensor]:
    firsts, members, counts = arrays.groups(x, order, equal_nan=False)
    return [ops.take(x, firsts), members, counts]


def _unique_consecutive(call: AtenNode, x: Tensor, inverse: bool, counts: bool, axis: int | None) -> list[Tensor]:
    if axis is not None and x.ndim > 1:
        raise GraphkilnError("it takes a dim only for a vector")
    flat = _flat(x)
    return _distinct(flat, call.builder.arange(flat.shape[0]))


def _bincount(call: AtenNode, x: Tensor, weights: Tensor | None, least: Dim) -> Tensor:
    count = call.builder.measure(ops.pad(x.astype(INT64) + 1, [(1, 0)]).max())
    return _tally(call, from_start(x), dims.maximum(count, least), 1 if weights is None else weights)


def _histogram(call: AtenNode, x: Tensor, count: int, low: Number, high: Number) -> Tensor:
    """Equal limits stand for those of the data. The values outside them go to a spare bin."""
    x, low, high = _flat(call.operand(x)), call.operand(low), call.operand(high)
    low, high = ops.where(low == high, x.min(), low), ops.where(low == high, x.max(), high)
    low, high = ops.where(low == high, low - 1, low), ops.where(low == high, high + 1, high)
    bins = ops.minimum(((x - low) * count / (high - low)).astype(INT64), count - 1)
    return _tally(call, ops.where((x >= low) & (x <= high), bins, count), count + 1)[:count]


CONVERTERS = table(
    {
        "sort": _sort,
        "sort.stable": lambda call, x, stable, axis, descending: _sort(call, x, axis, descending),
        "topk": lambda call, x, k, axis, largest, in_order: arrays.top_k(with_an_axis(x), k, axis, largest),
        "kthvalue": _kth_value,
        "median median.dim": _median(skip_nan=False),
        "nanmedian nanmedian.dim": _median(skip_nan=True),
        "_unique _unique2": lambda call, x, *options: _distinct(_flat(x), arrays.argsort(_flat(x))),
        "unique_consecutive": _unique_consecutive,
        "bincount": _bincount,
        "histc": _histogram,
    }
)
