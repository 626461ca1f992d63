"""Converters for the ONNX ops whose result has a length that follows from values."""

import math

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import of_rank
from graphkiln.frontends.ops.arrays import argsort, groups, nonzero
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, kind
from graphkiln.ir.ops import Op


def _range(call: OnnxNode) -> Tensor:
    start, limit, delta = (call[position].reshape(()) for position in range(3))
    match [_number(call, x) for x in call.operands]:
        case _, _, 0:
            raise GraphkilnError("the step cannot be 0")
        case int() | Poly() as first, int() | Poly() as end, int(step):
            count = dims.ceil_div(end - first, step) if step > 0 else dims.ceil_div(first - end, -step)
        case int() | float() as first, int() | float() as end, int() | float() as step:
            count = math.ceil((end - first) / step)
        case _, _, 1 if start.dtype == INT64 and (span := call.known.formula(limit - start)) is not None:
            count = span
        case _, _, step:
            count = call.known.length(_steps_between(start, limit, None if step == 1 else delta))
    return call.builder.arange(dims.maximum(count, 0)).astype(start.dtype) * delta + start


def _number(call: OnnxNode, x: Tensor) -> Dim | float | None:
    """The value, if it is known, as a Dim if it is whole. Exporters cast lengths to floats to make ranges of floats."""
    if x.node.op is Op.CAST and kind(x.dtype) == "f" and kind(x.node.args[0].dtype) == "i":
        x = Tensor(call.builder, x.node.args[0])
    number = None if (value := call.known.of(x)) is None else value.item()
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _steps_between(start: Tensor, limit: Tensor, delta: Tensor | None) -> Tensor:
    """With no `delta`, steps of 1. A step of 0 gives -1, which is no length and so fails the run."""
    if kind(start.dtype) in "iu":
        span = limit.astype(INT64) - start.astype(INT64)
        count = span if delta is None else -(-span // delta.astype(INT64))
    else:
        count = ops.ceil(limit - start if delta is None else (limit - start).astype(FLOAT64) / delta.astype(FLOAT64))
    count = ops.maximum(count.astype(INT64), 0)
    return count if delta is None else ops.where(delta == 0, -1, count)


def _true_positions(call: OnnxNode, x: Tensor) -> Tensor:
    """[rank, count]"""
    mask = x.astype(BOOL)
    if (known := call.known.of(mask)) is not None:
        return call.builder.constant(np.argwhere(known).T, INT64)
    return ops.concat([row[None] for row in nonzero(mask)])[: mask.ndim]


def _axis_or_flat(call: OnnxNode) -> tuple[Tensor, int]:
    x, axis = call[0], call.attr("axis", None)
    return (x.reshape(dims.product(x.shape)), 0) if axis is None else (x, resolve_axis(axis, x.ndim))


def _compress(call: OnnxNode) -> Tensor:
    x, axis = _axis_or_flat(call)
    return ops.take(x, _true_positions(call, of_rank(call, 1, 1))[0], axis=axis)


def _unique(call: OnnxNode) -> list[Tensor]:
    x, axis = _axis_or_flat(call)
    others = [each for each in range(x.ndim) if each != axis]
    columns = x.transpose(*others, axis).reshape(dims.product(x.shape[each] for each in others), x.shape[axis])
    firsts, members, counts = groups(columns, _lexical_order(columns))
    if not call.attr("sorted", 1):
        order = argsort(firsts)
        firsts, members, counts = ops.take(firsts, order), ops.take(argsort(order), members), ops.take(counts, order)
    return [ops.take(x, firsts, axis=axis), firsts, members, counts]


def _lexical_order(columns: Tensor) -> Tensor:
    """Stable sorts by each row in turn, from the last."""
    if (rows := columns.shape[0]) == 1:
        return argsort(columns[0])

    def refine(count: Tensor, orders: list[Tensor]) -> list[Tensor]:
        return [ops.take(orders[0], argsort(ops.take(columns, -1 - count, orders[0])))]

    return columns.builder.loop(rows, [columns.builder.arange(columns.shape[1])], refine)[0]


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonZero": lambda call: _true_positions(call, call[0]),
    "Range": _range,
    "Unique": _unique,
}
