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
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import FLOAT32, INT64, UINT8, Array
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import Op
from graphkiln.ir.quantized import ACTIVATION_BLOCK, FORMATS, GGUF_FORMATS

_PACKED_FORMATS = [f"gguf:{name}" for name, form in GGUF_FORMATS.items() if form.fields]
_INT8_LEVEL = 4  # Of MatMulNBits: the activations may be rounded to int8.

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
    values = ops.dequantize(call[0], choice(call, "format", _PACKED_FORMATS).removeprefix("gguf:"))
    return values.reshape(call.attr("shape")).astype(dtype_attr(call, "output_dtype", FLOAT32))


def _bits_and_block(call: OnnxNode, block_size: int) -> tuple[int, int]:
    if (bits := call.attr("bits", 4)) not in (2, 4, 8) or block_size < 8:
        raise GraphkilnError(f"codes must have 2, 4 or 8 bits and blocks 8 codes or more, not {bits} and {block_size}")
    return bits, block_size


@supporting("K", "N", "accuracy_level", "bits", "block_size", inputs=6, without=[4], weight_prepacked=0)
def _matmul_n_bits(call: OnnxNode) -> Tensor:
    """`accuracy_level` is the least precision that will do. Below that of int8, this works in float32."""
    depth, columns, (bits, size) = call.attr("K"), call.attr("N"), _bits_and_block(call, call.attr("block_size"))
    x, blocks, zero = call[0].astype(FLOAT32), dims.ceil_div(depth, size), call.optional(3)
    rows = call[1].reshape(columns, blocks, size * bits // 8)
    scale = call[2].astype(FLOAT32).reshape(columns, blocks, 1)
    if zero is not None and zero.dtype == UINT8:
        zero = unpacked(zero.reshape(columns, dims.ceil_div(blocks * bits, 8)), bits)[:, :blocks]
    zero = None if zero is None else zero.reshape(columns, blocks, 1)
    if form := format_on_integers(call, bits, size, 1, 2, 3):
        call.builder.assume(x.shape[-1], "==", depth, "rows of {1} values, as its weights have, not of {0}")
        weights = ops.dequantize(as_blocks(form, rows, scale, zero, depth), form).transpose()
        x = extended(x, x.ndim - 1, weights.shape[0])
    else:
        weights = _decoded(unpacked(rows, bits), scale, like(rows, 2 ** (bits - 1)) if zero is None else zero)
        weights = weights.transpose(1, 2, 0).reshape(blocks * size, columns)[:depth]
    return like(call[0], plus(x @ weights, call.optional(5)))


def format_on_integers(call: OnnxNode, bits: int, size: Dim, codes: int, scales: int, zeros: int) -> str | None:
    """The block format of the weights at these positions, if the node lets its activations be rounded to int8."""
    form = f"n{bits}" if call.optional(zeros) is None else f"n{bits}_z"
    constant = all(x is None or x.node.op is Op.CONSTANT for x in map(call.optional, (codes, scales, zeros)))
    allowed = call.attr("accuracy_level", 0) == _INT8_LEVEL
    return form if allowed and form in FORMATS and size % ACTIVATION_BLOCK == 0 and constant else None


def _decoded(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    if zero.dtype == UINT8:
        return dequantize(codes, scale, zero)
    return (dequantize(codes, 1, None) - zero.astype(FLOAT32)) * scale


def as_blocks(name: str, rows: Tensor, scale: Tensor, zero: Tensor | None, depth: int) -> Tensor:
    """Constants, as the rows of a block format. A longer block is several, which repeat its scale."""
    form, builder = FORMATS[name], rows.builder
    factors = [scale] if zero is None else [scale, scale * zero.astype(FLOAT32)]
    codes, *values = (each.reshape(-1, *each.shape[-2:]) for each in map(_value, (rows, *factors)))
    codes = codes.reshape(*codes.shape[:2], -1, form.values * form.bits // 8)
    heads = (np.broadcast_to(value.view(UINT8)[:, :, None], (*codes.shape[:3], value.itemsize)) for value in values)
    blocks = np.concatenate([*heads, codes], -1).reshape(len(codes), -1)
    return builder.constant(blocks[:, : -(-depth // form.values) * form.nbytes])


def _value(x: Tensor) -> Array:
    """Of a tensor that follows from constants."""
    values: dict[Node, Array] = {}
    for node in post_order([x.node], lambda node: node.args):
        values[node] = evaluate(node, [values[arg] for arg in node.args], Sizes({}))
    return np.ascontiguousarray(values[x.node])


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
