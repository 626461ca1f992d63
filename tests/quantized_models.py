"""Small models, quantized by onnxruntime's own tools, and what tests ask of them."""

import logging

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime import quantization

from graphkiln.compiler.fusion.fuse import fuse
from graphkiln.compiler.pipeline import graph_passes
from graphkiln.ir.verify import verify
from tests.support import onnx_model, random


def optimized(graph):
    for graph_pass in graph_passes():
        verify(graph := graph_pass(graph))
    return graph


def groups_of(graph):
    return fuse(optimized(graph)).groups


def weight_bytes(model):
    return sum(array.nbytes for array in model.session.executable.code.data.values())


class Net:
    """Collects nodes. An array among a node's inputs becomes an initializer."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def __call__(self, op, *inputs, **attrs):
        names = [x if isinstance(x, str) else f"c{len(self.nodes)}_{n}" for n, x in enumerate(inputs)]
        self.constants |= {name: x for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        self.nodes.append(helper.make_node(op, names, [name := f"v{len(self.nodes)}"], f"n{len(self.nodes)}", **attrs))
        return name

    def weight(self, *shape, depth):
        return random(*shape, seed=len(self.nodes)) * np.float32(depth**-0.5)

    def conv(self, x, channels, filters, taps, group=1, **attrs):
        w = self.weight(filters, channels // group, taps, taps, depth=channels // group * taps**2)
        return self("Conv", x, w, self.weight(filters, depth=9), group=group, pads=[taps // 2] * 4, **attrs)

    def dense(self, x, depth, width):
        return self("Add", self("MatMul", x, self.weight(depth, width, depth=depth)), self.weight(width, depth=9))

    def model(self, shape, result, opset=21):
        model = onnx_model(self.nodes, {"x": ("float32", shape)}, [result], self.constants, opset)
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return onnx.shape_inference.infer_shapes(model)


def classifier():
    """A stem, a max pool, an inverted residual, a strided residual, and a dense head: seven convs in all."""
    net = Net()
    x = net("MaxPool", net("Relu", net.conv("x", 3, 16, 3)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net("Clip", net.conv(x, 16, 48, 1), np.float32(0), np.float32(6))
    x = net("Add", net.conv(net("Relu", net.conv(y, 48, 48, 3, group=48)), 48, 16, 1), x)
    y = net.conv(net("Relu", net.conv(x, 16, 20, 3, group=2)), 20, 24, 3, strides=[2, 2])
    x = net("Relu", net("Add", y, net.conv(x, 16, 24, 3, strides=[2, 2])))
    x = net("Flatten", net("GlobalAveragePool", x))
    y = net("Gemm", x, net.weight(10, 24, depth=24), net.weight(10, depth=9), transB=1)
    return net.model(["batch", 3, 16, 16], y), random(2, 3, 16, 16)


def segmenter():
    """A transposed conv, a resize, a concat, a gate, and an average pool."""
    net = Net()
    x = net("LeakyRelu", net.conv("x", 4, 8, 3, strides=[2, 2]), alpha=0.1)
    up = net(
        "ConvTranspose", x, net.weight(8, 6, 3, 3, depth=18), net.weight(6, depth=9), strides=[2, 2], pads=[1, 1, 0, 0]
    )
    x = net("Concat", up, net("Resize", x, "", np.float32([1, 1, 2, 2])), axis=1)
    x = net("AveragePool", net("Mul", x, net("Sigmoid", x)), kernel_shape=[2, 2])
    return net.model(["batch", 4, 12, 12], net.conv(x, 14, 5, 1)), random(2, 4, 12, 12)


def transformer():
    net = Net()

    def norm(x):
        return net("LayerNormalization", x, net.weight(64, depth=99) + 1, net.weight(64, depth=99))

    def heads(x, *order):
        return net("Transpose", net("Reshape", net.dense(x, 64, 64), np.array([0, 0, 4, 16])), perm=order)

    x = norm("x")
    scores = net("Div", net("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1)), np.float32(4))
    y = net("Transpose", net("MatMul", net("Softmax", scores), heads(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
    x = norm(net("Add", net.dense(net("Reshape", y, np.array([0, 0, 64])), 64, 64), x))
    y = net("Add", net.dense(net("Gelu", net.dense(x, 64, 128)), 128, 64), x)
    return net.model(["batch", "time", 64], y), random(2, 9, 64)


def recurrent():
    net = Net()
    weights = net.weight(2, 64, 24, depth=24), net.weight(2, 64, 16, depth=16), net.weight(2, 128, depth=9)
    y = net("LSTM", "x", *weights, hidden_size=16, direction="bidirectional")
    return net.model(["time", 1, 24], net.dense(y, 16, 8)), random(6, 1, 24)


def quantized(make, folder, form, activations="QUInt8", weights="QInt8", **options):
    """`form` is "QDQ", "QOperator" or "dynamic". Also gives an input, and the float model's result for it."""
    (model, x), path = make(), folder / "quantized.onnx"
    expected, options["weight_type"] = by_onnxruntime(model, x), quantization.QuantType[weights]
    onnx.save(model, folder / "float.onnx")

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    logging.disable(logging.WARNING)  # It advises on other formats.
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(folder / "float.onnx", path, **options)
        else:
            options |= {"quant_format": quantization.QuantFormat[form]}
            options |= {"activation_type": quantization.QuantType[activations]}
            quantization.quantize_static(folder / "float.onnx", path, Reader(), **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(path), x, expected


def by_onnxruntime(model, x):
    """As the file has it. Its AVX2 kernels for uint8 by int8 saturate, unless the weights have 7 bits."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]
