"""Converters for the ops whose weights alone are quantized, in blocks, and packed into bytes."""

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.integer_products import plus
from graphkiln.frontends.onnx.narrow_types import ElementType, unpacked
from graphkiln.frontends.onnx.options import choice, dtype_attr, supporting
from graphkiln.frontends.onnx.quantize import dequantize, extended, in_blocks
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT64, UINT8
from graphkiln.ir.quantized import FORMATS

_GGUF_FORMATS = [f"gguf:{name}" for name, form in FORMATS.items() if form.fields]

# What the 16 codes of bitsandbytes stand for, by `quant_type`: FP4 and NF4.
_FP4 = (0, 0.0625 / 12, 8 / 12, 1, 4 / 12, 6 / 12, 2 / 12, 3 / 12)
_BNB4_VALUES = {
    0: (*_FP4, *(-value for value in _FP4)),
    1: (
        -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1,
    ),
}  # fmt: skip


def _dequantize_packed(call: OnnxNode) -> Tensor:
    values = ops.dequantize(call[0], choice(call, "format", _GGUF_FORMATS).removeprefix("gguf:"))
    return values.reshape(call.attr("shape")).astype(dtype_attr(call, "output_dtype", FLOAT32))


def _bits_and_block(call: OnnxNode, block_size: int) -> tuple[int, int]:
    if (bits := call.attr("bits", 4)) not in (2, 4, 8) or block_size < 8:
        raise GraphkilnError(f"codes must have 2, 4 or 8 bits and blocks 8 codes or more, not {bits} and {block_size}")
    return bits, block_size


@supporting("K", "N", "accuracy_level", "bits", "block_size", inputs=6, without=[4], weight_prepacked=0)
def _matmul_n_bits(call: OnnxNode) -> Tensor:
    depth, columns, (bits, size) = call.attr("K"), call.attr("N"), _bits_and_block(call, call.attr("block_size"))
    blocks, zero = dims.ceil_div(depth, size), call.optional(3)
    rows, scale = call[1].reshape(columns, blocks, size * bits // 8), call[2].reshape(columns, blocks, 1)
    if zero is not None and zero.dtype == UINT8:
        zero = unpacked(zero.reshape(columns, dims.ceil_div(blocks * bits, 8)), bits)[:, :blocks]
    zero = like(rows, 2 ** (bits - 1)) if zero is None else zero.reshape(columns, blocks, 1)
    codes = unpacked(rows, bits)
    if zero.dtype == UINT8:
        weights = dequantize(codes, scale, zero)
    else:
        weights = (dequantize(codes, 1, None) - zero.astype(FLOAT32)) * scale.astype(FLOAT32)
    y = call[0].astype(FLOAT32) @ weights.transpose(1, 2, 0).reshape(blocks * size, columns)[:depth]
    return like(call[0], plus(y, call.optional(5)))


@supporting("K", "N", "block_size", "quant_type", "training_mode", "transB", inputs=3)
def _matmul_bnb4(call: OnnxNode) -> Tensor:
    """The blocks run on from one row of [N, K] to the next. The first code of a byte is in its higher bits."""
    depth, columns, (_, size) = call.attr("K"), call.attr("N"), _bits_and_block(call, call.attr("block_size"))
    if (table := _BNB4_VALUES.get(call.attr("quant_type"))) is None:
        raise GraphkilnError(f"quant_type must be 0 for FP4 or 1 for NF4, not {call.attr('quant_type')}")
    # Where no block crosses a row, the bytes are transposed, so that loads are contiguous along the columns.
    rows = columns if depth % size == 0 else 1
    blocks = dims.ceil_div(depth * columns // rows, size)
    flat = call[1].reshape(dims.ceil_div(depth * columns, 2))
    pairs = extended(flat, 0, rows * blocks * size // 2).reshape(rows, blocks, size // 2, 1)
    codes = pairs.transpose(1, 2, 3, 0) >> np.array([[4], [0]], UINT8) & 15
    scale = call[2].astype(FLOAT32).reshape(rows, blocks, 1, 1).transpose(1, 2, 3, 0)
    weights = (ops.take(call.builder.constant(table, FLOAT32), codes.astype(INT64)) * scale).reshape(-1, rows)
    weights = weights if rows == columns > 1 else weights[: depth * columns].reshape(columns, depth).transpose()
    return like(call[0], call[0].astype(FLOAT32) @ (weights if call.attr("transB", 1) else weights.transpose()))


@supporting("bits", "block_size", "gather_axis", "quantize_axis", inputs=4)
def _gather_block_quantized(call: OnnxNode) -> Tensor:
    codes, scale, zero = call[0], call[2], call.optional(3)
    bits, size = _bits_and_block(call, call.attr("block_size", 128))
    if ElementType.of(codes) == ElementType(UINT8):  # The codes are packed along the last axis.
        codes = unpacked(codes, bits)
        zero = like(codes, 2 ** (bits - 1)) if zero is None else unpacked(zero, bits)[..., : scale.shape[-1]]
    axis = resolve_axis(call.attr("quantize_axis", 1), codes.ndim)
    table = in_blocks(dequantize, codes, scale, like(codes, 0) if zero is None else zero, axis, size)
    return like(scale, ops.take(table, call[1], axis=call.attr("gather_axis", 0)))


CONVERTERS: dict[str, Converter] = {
    "DequantizePacked": _dequantize_packed,
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
    "com.microsoft.MatMulBnb4": _matmul_bnb4,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}
