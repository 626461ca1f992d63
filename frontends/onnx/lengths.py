"""Converters for the ONNX ops whose result has a length that follows from values."""

import math

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Call, Converter
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, kind
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.ops import Op


def _range(call: Call) -> Tensor:
    start, limit, delta = (call[position].reshape(()) for position in range(3))
    match [_number(call, x) for x in call.operands]:
        case _, _, 0:
            raise GraphkilnError("the step cannot be 0")
        case int() | Poly() as first, int() | Poly() as end, int(step):
            count = dims.ceil_div(end - first, step) if step > 0 else dims.ceil_div(first - end, -step)
        case int() | float() as first, int() | float() as end, int() | float() as step:
            count = math.ceil((end - first) / step)
        case _, _, step:
            count = call.known.length(_steps_between(start, limit, None if step == 1 else delta))
    return call.builder.arange(dims.maximum(count, 0)).astype(start.dtype) * delta + start


def _number(call: Call, x: Tensor) -> Dim | float | None:
    """The value, if it is known, as a Dim if it is whole. Exporters cast lengths to floats to make ranges of floats."""
    if x._node.op is Op.CAST and kind(x.dtype) == "f" and kind(x._node.args[0].dtype) == "i":
        x = Tensor(call.builder, x._node.args[0])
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


def _non_zero(call: Call) -> Tensor:
    mask, size = call[0].astype(BOOL), dims.product(call[0].shape)
    if (known := call.known.of(mask)) is not None:
        return call.builder.constant(np.argwhere(known).T, INT64)
    count, flat, zero = _count(call, mask), mask.reshape(size), call.builder.constant(0)
    slots = ops.where(flat, flat.astype(INT64).cumsum(0) - 1, count)  # The zeros all go to a spare slot.
    found = ops.scatter(zero.broadcast_to([count + 1]), call.builder.arange(size), slots)[None, :count]
    rows: list[Tensor] = []
    for length in mask.shape[:0:-1]:
        higher = found // length
        found, rows = higher, [found - higher * length, *rows]
    return ops.concat([found, *rows]) if mask.ndim else zero.broadcast_to([0, count])


def _count(call: Call, mask: Tensor) -> Dim:
    """A mask and its complement take one length between them."""
    if mask._node.op is Op.NOT:
        return dims.maximum(dims.product(mask.shape) - _count(call, Tensor(call.builder, mask._node.args[0])), 0)
    return call.builder._length(mask.astype(INT64).sum())


CONVERTERS: dict[str, Converter] = {"NonZero": _non_zero, "Range": _range}
