"""Converters for ATen's reductions and scans."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays, elementary
from graphkiln.frontends.ops.basic import positions
from graphkiln.frontends.ops.norms import over, variance_and_mean, vector_norm
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter, table, with_an_axis
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.ops import Op

_Axes: TypeAlias = Sequence[int] | int | None


def _all_if_empty(axes: _Axes) -> _Axes:
    return None if axes == [] else axes


def _summand(call: AtenNode, x: Tensor) -> Tensor:
    """A `dtype` argument casts first. Bools must not wrap, as bytes would."""
    return call.cast(x).astype(INT64) if call.dtype == BOOL else call.operand(call.cast(x))


def _fold(function: Callable[[Tensor, _Axes], Tensor]) -> Converter:
    return lambda call, x, axes=None: function(with_an_axis(_summand(call, x)), _all_if_empty(axes))


def _logical(function: Callable[[Tensor, _Axes], Tensor]) -> Converter:
    """Here an empty list of axes reduces none."""
    return lambda call, x, axes=None: function(with_an_axis(x), axes)


def _scan(combine: Op) -> Converter:
    return lambda call, x, axis: arrays.cumulative(with_an_axis(_summand(call, x)), combine, axis)


def _running_extreme(combine: Op) -> Converter:
    def convert(call: AtenNode, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Of equal values, and of NaNs, the last counts."""
        x = with_an_axis(call.operand(x))
        best = arrays.cumulative(x, combine, axis)
        return best, arrays.cumulative(ops.where((x == best) | ops.isnan(x), positions(x, axis), 0), Op.MAX, axis)

    return convert


def _position(find: Callable[[Tensor, int], Tensor]) -> Converter:
    return lambda call, x, axis: find(x.reshape(-1), 0) if axis is None else find(with_an_axis(x), axis)


def _extreme(value: Callable[[Tensor, int], Tensor], find: Callable[[Tensor, int], Tensor]) -> Converter:
    return lambda call, x, axis: (value(with_an_axis(x), axis), find(with_an_axis(x), axis))


def _variance_and_mean(call: AtenNode, x: Tensor, axes: _Axes, correction: float | None) -> tuple[Tensor, Tensor]:
    return variance_and_mean(
        with_an_axis(call.operand(x)), _all_if_empty(axes), 1 if correction is None else correction
    )


def _vector_norm(call: AtenNode, x: Tensor, order: float, axes: _Axes) -> Tensor:
    return vector_norm(with_an_axis(call.operand(x)), order, over(_all_if_empty(axes)))


def _cdist(call: AtenNode, a: Tensor, b: Tensor, order: float, mode: int | None = None) -> Tensor:
    return vector_norm(call.operand(a)[..., None, :] - call.operand(b)[..., None, :, :], order, over(-1))


def _pdist(call: AtenNode, x: Tensor, order: float) -> Tensor:
    """The distances above the diagonal, row by row. All the others go to a spare slot."""
    (count,), rows, columns = call.shape, call.builder.arange(x.shape[0])[:, None], call.builder.arange(x.shape[0])
    slots = ops.where(rows < columns, rows * x.shape[0] - rows * (rows + 1) // 2 + columns - rows - 1, count)
    return ops.scatter(call.operand(0).broadcast_to([count + 1]), _cdist(call, x, x, order), slots)[:count]


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Converter:
    return lambda call, x, axis, widen: function(with_an_axis(call.operand(x)), axis)


CONVERTERS = table(
    {
        "sum sum.dim_IntList": _fold(Tensor.sum),
        "prod prod.dim_int": _fold(Tensor.prod),
        "mean mean.dim": _fold(Tensor.mean),
        "max amax": _fold(Tensor.max),
        "min amin": _fold(Tensor.min),
        "logsumexp": _fold(elementary.logsumexp),
        "any any.dim any.dims": _logical(Tensor.any),
        "all all.dim all.dims": _logical(Tensor.all),
        "cumsum": _scan(Op.ADD),
        "cumprod": _scan(Op.MUL),
        "cummax": _running_extreme(Op.MAX),
        "cummin": _running_extreme(Op.MIN),
        "argmax": _position(ops.argmax),
        "argmin": _position(ops.argmin),
        "max.dim": _extreme(Tensor.max, ops.argmax),
        "min.dim": _extreme(Tensor.min, ops.argmin),
        "var.correction": lambda *args: _variance_and_mean(*args)[0],
        "var_mean.correction": _variance_and_mean,
        "linalg_vector_norm": _vector_norm,
        "_cdist_forward": _cdist,
        "_pdist_forward": _pdist,
        "_softmax": _softmax(ops.softmax),
        "_log_softmax": _softmax(ops.log_softmax),
    }
)
