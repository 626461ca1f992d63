"""Converters for onnxruntime's ops on codes. Each is a float op, between dequantizing and quantizing."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from graphkiln.frontends import ops
from graphkiln.frontends.onnx import activations, convolution, math, microsoft, spatial
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Value, only_tensor
from graphkiln.frontends.onnx.convolution import channels_first, channels_last
from graphkiln.frontends.onnx.integer_products import qlinear_conv, requantized
from graphkiln.frontends.onnx.options import expect_entries, supporting
from graphkiln.frontends.onnx.quantize import dequantize, on_axis, quantize
from graphkiln.frontends.tensor import Tensor

_WINDOWS = ("auto_pad", "channels_last", "kernel_shape", "pads", "strides")


def _floats(call: OnnxNode, codes: int, scale: int | None = None, zero: int | None = None) -> Tensor:
    """The arguments are positions of inputs. By default the scale and the zero point come right after the codes."""
    point = call.optional(zero or codes + 2)
    return dequantize(call[codes], call[scale or codes + 1].reshape(()), None if point is None else point.reshape(()))


def _unary(convert: Converter) -> Callable[[OnnxNode], Tensor]:
    return lambda call: requantized(call, only_tensor(convert(replace(call, inputs=[_floats(call, 0)]))), 3)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return supporting(inputs=8)(lambda call: requantized(call, function(_floats(call, 0), _floats(call, 3)), 6))


def _in_either_layout(convert: Callable[[OnnxNode], Tensor]) -> Converter:
    def converter(call: OnnxNode) -> Tensor:
        if not call.attr("channels_last", 0):
            return convert(call)
        return channels_last(convert(replace(call, inputs=[channels_first(call[0]), *call.inputs[1:]])))

    return converter


def _softmax(call: OnnxNode) -> Tensor:
    return _unary(math.CONVERTERS["Softmax"])(replace(call, opset=call.attr("opset")))


def _reduce_mean(call: OnnxNode) -> Tensor:
    return call[0].mean(call.attr("axes"), bool(call.attr("keepdims")))


@supporting(inputs=9)
def _where(call: OnnxNode) -> Tensor:
    return quantize(ops.where(call[0], _floats(call, 1), _floats(call, 4)), call[7].reshape(()), call[8].reshape(()))


def _concat(call: OnnxNode) -> Tensor:
    starts = range(2, max(len(call.inputs), 3), 3)
    expect_entries("the list of inputs", call.inputs, 2 + 3 * len(starts))
    joined = ops.concat([_floats(call, start) for start in starts], call.attr("axis"))
    return quantize(joined, call[0].reshape(()), call[1].reshape(()))


def _conv_transpose(call: OnnxNode) -> Tensor:
    w = dequantize(call[3], on_axis(call[4], call[3], 1), on_axis(call[5], call[3], 1))
    bias = None if call.optional(8) is None else dequantize(call[8], call[1].reshape(()) * call[4], None)
    y = convolution.CONVERTERS["ConvTranspose"](replace(call, inputs=[_floats(call, 0), w, bias]))
    return requantized(call, only_tensor(y), 6)


@supporting("epsilon", inputs=18, outputs=2)
def _embed_norm(call: OnnxNode) -> Value | Sequence[Value]:
    tables = [None if call.optional(n) is None else _floats(call, n, n + 6, n + 11) for n in range(2, 7)]
    return microsoft.embed_norm(replace(call, inputs=[call[0], call.optional(1), *tables, call.optional(7)]))


_OPS: dict[str, Converter] = {
    "QEmbedLayerNormalization": _embed_norm,
    "QLinearAdd": _binary(operator.add),
    "QLinearAveragePool": supporting(*_WINDOWS, "ceil_mode", "count_include_pad", inputs=5, dilations=([1], [1, 1]))(
        _in_either_layout(_unary(spatial.CONVERTERS["AveragePool"]))
    ),
    "QLinearConcat": _concat,
    "QLinearConv": supporting(*_WINDOWS, "dilations", "group", inputs=9)(_in_either_layout(qlinear_conv)),
    "QLinearConvTranspose": supporting(*_WINDOWS, "dilations", "group", "output_padding", "output_shape", inputs=9)(
        _in_either_layout(_conv_transpose)
    ),
    "QLinearGlobalAveragePool": supporting("channels_last", inputs=5)(
        _in_either_layout(_unary(spatial.CONVERTERS["GlobalAveragePool"]))
    ),
    "QLinearLeakyRelu": supporting("alpha", inputs=5)(_unary(activations.CONVERTERS["LeakyRelu"])),
    "QLinearMul": _binary(operator.mul),
    "QLinearReduceMean": supporting("axes", "keepdims", inputs=5)(_unary(_reduce_mean)),
    "QLinearSigmoid": supporting(inputs=5)(_unary(activations.CONVERTERS["Sigmoid"])),
    "QLinearSoftmax": supporting("axis", "opset", inputs=5)(_softmax),
    "QLinearWhere": _where,
}
CONVERTERS = {f"com.microsoft.{name}": convert for name, convert in _OPS.items()}
