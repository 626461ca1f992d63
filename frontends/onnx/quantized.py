"""Converters for the ops of quantized models. Integer products are exact, in int32."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.convolution import convolve
from graphkiln.frontends.onnx.options import choice, dtype_attr, supporting
from graphkiln.frontends.ops.arrays import along, narrow
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.slicing import resolve_axis, with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT32, UINT8, DType, compute_type, kind
from graphkiln.ir.ops import Op
from graphkiln.ir.quantized import FORMATS

_Quantized: TypeAlias = tuple[Tensor, Tensor, Tensor | None]  # Codes, their scale and their zero point.
_SPAN = 255  # The greatest difference between two bytes.
_WHOLE_FLOATS = 2**24  # float32 holds every integer up to this.


def _centred(x: Tensor, zero: Tensor | None, dtype: DType = INT32) -> Tensor:
    return x.astype(dtype) if zero is None else x.astype(dtype) - zero.astype(dtype)


def _rounded(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The cast saturates."""
    whole = ops.rint(x.astype(compute_type(x.dtype)))
    return (whole if zero is None else whole + like(whole, zero)).astype(dtype)


def _on_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, or a vector with one for each position of an axis, so that it broadcasts to `x`."""
    if dims.product(parameter.shape) == 1:
        return parameter.reshape(())
    if parameter.ndim > 1:
        return parameter
    axis = resolve_axis(axis, x.ndim)
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _input_on_axis(call: OnnxNode, position: int, x: Tensor, axis: int) -> Tensor | None:
    return None if call.optional(position) is None else _on_axis(call[position], x, axis)


def _with_scales(call: OnnxNode, function: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
    """Applies a function of values, scales and zero points, which are for the tensor, for an axis or for blocks."""
    x, axis, size = call[0], call.attr("axis", 1), call.attr("block_size", 0)
    if not size or dims.product(call[1].shape) == 1:
        return function(x, _on_axis(call[1], x, axis), _input_on_axis(call, 2, x, axis))
    length = x.shape[axis := resolve_axis(axis, x.ndim)]
    count = dims.ceil_div(length, size)
    padded = ops.pad(x, [(0, count * size - length), *[0] * (x.ndim - axis - 1)])

    def for_blocks(parameter: Tensor) -> Tensor:
        return along(parameter.reshape(with_axis(x.shape, axis, count)), axis + 1, None)

    zero = None if call.optional(2) is None else for_blocks(call[2])
    blocks = function(padded.reshape(with_axis(x.shape, axis, count, size)), for_blocks(call[1]), zero)
    return narrow(blocks.reshape(padded.shape), axis, 0, length)


def _quantize_linear(call: OnnxNode) -> Tensor:
    dtype = dtype_attr(call, "output_dtype", UINT8 if call.optional(2) is None else call[2].dtype)
    precision = dtype_attr(call, "precision", call[1].dtype if kind(call[1].dtype) in "fs" else FLOAT32)
    return _with_scales(
        call, lambda x, scale, zero: _rounded(x.astype(precision) / scale.astype(precision), zero, dtype)
    )


def _dequantize_linear(call: OnnxNode) -> Tensor:
    dtype = dtype_attr(call, "output_dtype", call[1].dtype)
    y = _with_scales(call, lambda x, scale, zero: _centred(x, zero, FLOAT32) * scale.astype(FLOAT32))
    return y.astype(dtype)


def _dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes that span the values and 0, their scale, and their zero point."""
    low, high = ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)
    scale = ops.where(low == high, 1, (high - low) / _SPAN)
    zero = _rounded(-low / scale, None, UINT8)
    return _rounded(x / scale, zero, UINT8), scale, zero


def _integer_product(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """In float32, which is faster, if no partial sum can be too large for that to be exact."""
    if any(x.dtype.itemsize != 1 or kind(x.dtype) not in "iu" for x in (a, b)):
        raise GraphkilnError(f"it multiplies 8-bit integers, not {a} and {b}")
    dtype = FLOAT32 if dims.at_most(_SPAN * _column_weight(b, b_zero), _WHOLE_FLOATS) else INT32
    a_zero = None if a_zero is None else _on_axis(a_zero, a, -2)
    return (_centred(a, a_zero, dtype) @ _centred(b, b_zero, dtype)).astype(INT32)


def _column_weight(b: Tensor, zero: Tensor | None) -> Dim:
    """A bound on the sum of the magnitudes in a column of `b - zero`."""
    nodes, depth = [x._node for x in (b, zero) if x is not None], max(b.ndim - 2, 0)
    if any(node.op is not Op.CONSTANT for node in nodes):
        return _SPAN * b.shape[depth]
    values, *zeros = (node.attrs["value"].astype(np.int16) for node in nodes)
    return int(abs(values - sum(zeros)).sum(depth).max(initial=0))


def _scaled_product(a: _Quantized, b: _Quantized) -> tuple[Tensor, Tensor]:
    """The integer sums as float32, and their scale."""
    sums = _integer_product(a[0], a[2], b[0], b[2]).astype(FLOAT32)
    return sums, like(sums, _on_axis(a[1], a[0], -2)) * like(sums, _on_axis(b[1], b[0], -1))


def _requantized(call: OnnxNode, sums: Tensor, scale: Tensor) -> Tensor:
    factor = scale / like(scale, call[6].reshape(()))
    return _rounded(sums * factor, call[7].reshape(()), call[7].dtype)


def _qlinear_matmul(call: OnnxNode) -> Tensor:
    return _requantized(call, *_scaled_product((call[0], call[1], call[2]), (call[3], call[4], call[5])))


def _integer_conv(call: OnnxNode, x_zero: int, w: int, w_zero: int, bias: Tensor | None = None) -> Tensor:
    """The other arguments are positions of inputs. Padding stands for the zero point, so it comes after centring."""
    x = _centred(call[0], None if call.optional(x_zero) is None else call[x_zero].reshape(()))
    return convolve(call, x, _centred(call[w], _input_on_axis(call, w_zero, call[w], 0)), bias)


def _qlinear_conv(call: OnnxNode) -> Tensor:
    sums = _integer_conv(call, 2, 3, 5, call.optional(8)).astype(FLOAT32)
    return _requantized(call, sums, call[1].reshape(()) * _on_axis(call[4], sums, 1))


def _dequantize_packed(call: OnnxNode) -> Tensor:
    formats = [f"gguf:{name}" for name, form in FORMATS.items() if form.fields]
    values = ops.dequantize(call[0], choice(call, "format", formats).removeprefix("gguf:"))
    return values.reshape(call.attr("shape")).astype(dtype_attr(call, "output_dtype", FLOAT32))


# onnxruntime's own ops


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + like(y, bias)


@supporting(inputs=5)
def _dynamic_quantize_matmul(call: OnnxNode) -> Tensor:
    sums, scale = _scaled_product(_dynamic_quantize(call[0]), (call[1], call[2], call.optional(3)))
    return _plus(sums * scale, call.optional(4))


@supporting(inputs=7)
def _matmul_integer_to_float(call: OnnxNode) -> Tensor:
    sums, scale = _scaled_product((call[0], call[2], call.optional(4)), (call[1], call[3], call.optional(5)))
    return like(call[2], _plus(sums * scale, call.optional(6)))


def _unpacked(rows: Tensor, bits: int) -> Tensor:
    """The codes in rows of bytes, the lowest bits first. No step grows its operands, so constants fold."""
    codes = ops.concat([(rows[..., None] >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return codes.reshape(rows.shape[0], rows.shape[1] * (8 // bits))


@supporting("K", "N", "accuracy_level", "bits", "block_size", inputs=6, without=[4], weight_prepacked=0)
def _matmul_n_bits(call: OnnxNode) -> Tensor:
    """`accuracy_level` is the least precision that will do, and this works in float32."""
    depth, columns, bits, size = call.attr("K"), call.attr("N"), call.attr("bits", 4), call.attr("block_size")
    if bits not in (2, 4, 8) or size < 8:
        raise GraphkilnError(f"codes must have 2, 4 or 8 bits and blocks 8 codes or more, not {bits} and {size}")
    blocks, zero = dims.ceil_div(depth, size), call.optional(3)
    codes = _unpacked(call[1].reshape(columns, blocks * size * bits // 8), bits).reshape(columns, blocks, size)
    if zero is not None and zero.dtype == UINT8:
        zero = _unpacked(zero.reshape(columns, dims.ceil_div(blocks * bits, 8)), bits)[:, :blocks]
    zero = call.builder.constant(2 ** (bits - 1)) if zero is None else zero.reshape(columns, blocks, 1)
    weights = _centred(codes, zero, FLOAT32) * call[2].astype(FLOAT32).reshape(columns, blocks, 1)
    y = call[0].astype(FLOAT32) @ weights.reshape(columns, blocks * size)[:, :depth].transpose()
    return like(call[0], _plus(y, call.optional(5)))


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": lambda call: _integer_conv(call, 2, 1, 3),
    "DequantizeLinear": _dequantize_linear,
    "DequantizePacked": _dequantize_packed,
    "DynamicQuantizeLinear": lambda call: _dynamic_quantize(call[0]),
    "MatMulInteger": lambda call: _integer_product(call[0], call.optional(2), call[1], call.optional(3)),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize_linear,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}
