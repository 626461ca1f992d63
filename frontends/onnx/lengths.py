"""Converters for the ONNX ops whose result has a length that follows from values."""

import math

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Call, Converter
from graphkiln.frontends.ops.arrays import nonzero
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
    mask = call[0].astype(BOOL)
    if (known := call.known.of(mask)) is not None:
        return call.builder.constant(np.argwhere(known).T, INT64)
    return ops.concat([row[None] for row in nonzero(mask)])[: mask.ndim]


CONVERTERS: dict[str, Converter] = {"NonZero": _non_zero, "Range": _range}
