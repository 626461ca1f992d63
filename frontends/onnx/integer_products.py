"""Converters for the matmuls and convs of 8-bit codes. Their sums are exact, in int32.

They are written as ONNX defines them, on codes less their zero points. The compiler then multiplies the bytes.
"""

from dataclasses import dataclass

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.onnx.attention import attend_projected
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.convolution import convolve
from graphkiln.frontends.onnx.options import of_rank, supporting
from graphkiln.frontends.onnx.quantize import dequantize, dynamic_quantize, on_axis, quantize
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, UINT8


@dataclass(frozen=True)
class Quantized:
    codes: Tensor
    scale: Tensor
    zero: Tensor | None


def _centred(codes: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """`zero` is one value, or one for each position of `axis`."""
    if codes.dtype not in (INT8, UINT8):
        raise GraphkilnError(f"it multiplies 8-bit integers, not {codes}")
    return dequantize(codes, 1, None if zero is None else on_axis(zero, codes, axis)).astype(INT32)


def _matmul_integer(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def scaled_product(a: Quantized, b: Quantized, bias: Tensor | None = None) -> Tensor:
    """In float32. The bias is added to the integer sums."""
    sums = plus(_matmul_integer(a.codes, a.zero, b.codes, b.zero), bias).astype(FLOAT32)
    return sums * (like(sums, on_axis(a.scale, a.codes, -2)) * like(sums, on_axis(b.scale, b.codes, -1)))


def plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + like(y, bias)


def _operand(call: OnnxNode, codes: int, scale: int, zero: int) -> Quantized:
    return Quantized(call[codes], call[scale], call.optional(zero))


def requantized(call: OnnxNode, y: Tensor, scale: int) -> Tensor:
    """By the scale at this position among the inputs, and the zero point after it."""
    zero = like(call[0], 0) if call.optional(scale + 1) is None else call[scale + 1].reshape(())
    return quantize(y, call[scale].reshape(()), zero)


def _qlinear_matmul(call: OnnxNode) -> Tensor:
    return requantized(call, scaled_product(_operand(call, 0, 1, 2), _operand(call, 3, 4, 5)), 6)


def _conv_integer(call: OnnxNode, w: int, w_zero: int, bias: Tensor | None = None) -> Tensor:
    """The other arguments are positions of inputs. Padding stands for the zero point, so it comes after centring."""
    x = _centred(call[0], None if call.optional(2) is None else call[2].reshape(()), 0)
    return convolve(call, x, _centred(call[w], call.optional(w_zero), 0), bias)


def qlinear_conv(call: OnnxNode) -> Tensor:
    sums = _conv_integer(call, 3, 5, call.optional(8)).astype(FLOAT32)
    return requantized(call, sums * (like(sums, call[1].reshape(())) * like(sums, on_axis(call[4], sums, 1))), 6)


# onnxruntime's own ops


@supporting(inputs=5)
def _dynamic_quantize_matmul(call: OnnxNode) -> Tensor:
    return plus(scaled_product(Quantized(*dynamic_quantize(call[0])), _operand(call, 1, 2, 3)), call.optional(4))


@supporting(inputs=7)
def _matmul_integer_to_float(call: OnnxNode) -> Tensor:
    return like(call[2], plus(scaled_product(_operand(call, 0, 2, 4), _operand(call, 1, 3, 5)), call.optional(6)))


@supporting("alpha", "transA", "transB", inputs=9)
def _qgemm(call: OnnxNode) -> Tensor:
    def matrix(position: int, flag: str) -> Tensor:
        return of_rank(call, position, 2).transpose() if call.attr(flag, 0) else of_rank(call, position, 2)

    a = Quantized(matrix(0, "transA"), call[1] * call.attr("alpha", 1.0), call[2])
    y = scaled_product(a, Quantized(matrix(3, "transB"), call[4], call[5]), call.optional(6))
    return y if call.optional(7) is None else requantized(call, y, 7)


@supporting(
    *("mask_filter_value", "num_heads", "scale", "unidirectional"),
    inputs=9,
    outputs=2,
    do_rotary=0,
    past_present_share_buffer=0,
)
def _qattention(call: OnnxNode) -> list[Tensor]:
    of_rank(call, 0, 3), of_rank(call, 1, 2)
    projected = like(call[2], plus(scaled_product(_operand(call, 0, 3, 6), _operand(call, 1, 4, 7)), call[2]))
    return attend_projected(call, projected, call.optional(5), call.optional(8), None)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": lambda call: _conv_integer(call, 1, 3),
    "MatMulInteger": lambda call: _matmul_integer(call[0], call.optional(2), call[1], call.optional(3)),
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.QAttention": _qattention,
    "com.microsoft.QGemm": _qgemm,
}
