"""Converters for the ops that turn floats into codes, and codes into floats."""

from collections.abc import Callable

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.narrow_types import ElementType
from graphkiln.frontends.onnx.options import dtype_attr, supporting
from graphkiln.frontends.ops.arrays import along, narrow
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.slicing import resolve_axis, with_axis
from graphkiln.frontends.tensor import Operand, Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import FLOAT32, UINT8, kind
from graphkiln.ir.ops import Op


def quantize(x: Tensor, scale: Operand, zero: Tensor) -> Tensor:
    x = x.astype(FLOAT32)
    return x.builder.make(Op.QUANTIZE, x, like(x, scale), zero)


def dequantize(codes: Tensor, scale: Operand, zero: Tensor | None) -> Tensor:
    """To float32."""
    factor = like(codes.builder.constant(0, FLOAT32), scale)
    return codes.builder.make(Op.DEQUANTIZE_LINEAR, codes, factor, like(codes, 0) if zero is None else zero)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes that span the values and 0, their scale, and their zero point."""
    low, high = ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)
    scale = ops.where(low == high, 1, (high - low) / 255)
    zero = quantize(-low, scale, x.builder.constant(0, UINT8))
    return quantize(x, scale, zero), scale, zero


def on_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, or a vector with one for each position of an axis, so that it broadcasts to `x`."""
    if dims.product(parameter.shape) == 1:
        return parameter.reshape(())
    if parameter.ndim > 1:
        return parameter
    axis = resolve_axis(axis, x.ndim)
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def extended(x: Tensor, axis: int, length: Dim) -> Tensor:
    """With zeros at the end of an axis. They are a constant if they can be, so that a padded weight is one too."""
    if length == x.shape[axis]:
        return x
    shape = with_axis(x.shape, axis, length - x.shape[axis])
    if all(isinstance(n, int) for n in shape):
        return ops.concat([x, x.builder.constant(np.zeros(Sizes({}).shape(shape), x.dtype))], axis)
    return ops.concat([x, like(x, 0).broadcast_to(shape)], axis)


def in_blocks(
    function: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, scale: Tensor, zero: Tensor, axis: int, size: int
) -> Tensor:
    """Applies a function of values, scales and zero points, of which each `size` positions of an axis share one."""
    axis = resolve_axis(axis, x.ndim)
    length = x.shape[axis]
    count = dims.ceil_div(length, size)
    padded = extended(x, axis, count * size)

    def for_blocks(parameter: Tensor) -> Tensor:
        if dims.product(parameter.shape) == 1:
            return parameter.reshape(())
        return along(parameter.reshape(with_axis(x.shape, axis, count)), axis + 1, None)

    blocks = function(padded.reshape(with_axis(x.shape, axis, count, size)), for_blocks(scale), for_blocks(zero))
    return narrow(blocks.reshape(padded.shape), axis, 0, length)


def _with_scales(call: OnnxNode, function: Callable[[Tensor, Tensor, Tensor], Tensor], zero: Tensor) -> Tensor:
    """The scales and the zero points are for the tensor, for an axis or for blocks."""
    x, scale, axis, size = call[0], call[1], call.attr("axis", 1), call.attr("block_size", 0)
    if size and dims.product(scale.shape) != 1:
        return in_blocks(function, x, scale, zero, axis, size)
    return function(x, on_axis(scale, x, axis), on_axis(zero, x, axis))


def _quantize_linear(call: OnnxNode) -> Tensor:
    code, zero = call.attr("output_dtype", 0), call.optional(2)
    element = ElementType.named(code) if code else ElementType(UINT8) if zero is None else ElementType.of(zero)
    precision = dtype_attr(call, "precision", call[1].dtype if kind(call[1].dtype) in "fs" else FLOAT32)

    def convert(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        if precision == FLOAT32:
            return quantize(x, scale, zero)
        return quantize(x.astype(precision) / scale.astype(precision), 1, zero)

    zero = call.builder.constant(0, element.dtype) if zero is None else zero.astype(element.dtype)
    return element.saturate(_with_scales(call, convert, zero))


def _dequantize_linear(call: OnnxNode) -> Tensor:
    zero = like(call[0], 0) if call.optional(2) is None else call[2]
    return _with_scales(call, dequantize, zero).astype(dtype_attr(call, "output_dtype", call[1].dtype))


CONVERTERS: dict[str, Converter] = {
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": lambda call: dynamic_quantize(call[0]),
    "QuantizeLinear": _quantize_linear,
    "com.microsoft.DequantizeLinear": supporting("axis", inputs=3)(_dequantize_linear),
    "com.microsoft.QuantizeLinear": supporting("axis", inputs=3)(_quantize_linear),
}
