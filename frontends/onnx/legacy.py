"""Converters for ops that old files have and onnxruntime still runs: ONNX's experiments, and forerunners of its ops."""

from dataclasses import replace

from graphkiln.frontends import ops
from graphkiln.frontends.onnx import activations, indexing, lengths, math, movement, vision
from graphkiln.frontends.onnx.activations import ACTIVATIONS, FUSED_ACTIVATIONS
from graphkiln.frontends.onnx.call import Converter, OnnxNode, only_tensor
from graphkiln.frontends.onnx.options import choice, expect_entries, of_rank, supporting
from graphkiln.frontends.ops.arrays import narrow
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.tensor import Tensor

_STANDARD = {
    name: convert
    for family in (activations, indexing, lengths, math, movement, vision)
    for name, convert in family.CONVERTERS.items()
}


def _as_standard(op: str, opset: int) -> Converter:
    return lambda call: _STANDARD[op](replace(call, opset=opset))


@supporting("bias", "scale", inputs=1)
def _image_scaler(call: OnnxNode) -> Tensor:
    x = of_rank(call, 0, 4)
    return x * float(call.attr("scale", 1.0)) + like(x, call.attr("bias")).reshape(x.shape[1], 1, 1)


@supporting("border", "scale", inputs=1)
def _crop(call: OnnxNode) -> Tensor:
    """`scale` is the height and the width of the result."""
    x, border = of_rank(call, 0, 4), call.attr("border")
    expect_entries("border", border, 4)
    left, top, right, bottom = border
    size = call.attr("scale", [x.shape[2] - top - bottom, x.shape[3] - left - right])
    expect_entries("scale", size, 2)
    return narrow(narrow(x, 2, top, size[0]), 3, left, size[1])


@supporting(inputs=3)
def _range(call: OnnxNode) -> Tensor:
    step = like(call[0], 1) if call.optional(2) is None else call[2]
    scalars = [x.reshape(()) for x in (call[0], call[1], step)]
    return only_tensor(_as_standard("Range", 11)(replace(call, inputs=[*scalars])))


@supporting("metric", inputs=2)
def _distances(call: OnnxNode) -> Tensor:
    metric = choice(call, "metric", ("sqeuclidean", "euclidean"), "sqeuclidean")
    gaps = of_rank(call, 0, 2)[:, None] - of_rank(call, 1, 2)
    squares = (gaps * gaps).sum(-1)
    return ops.sqrt(squares) if metric == "euclidean" else squares


CONVERTERS: dict[str, Converter] = {
    "Affine": ACTIVATIONS["Affine"].convert,
    "Crop": _crop,
    "DynamicSlice": supporting(inputs=4)(_as_standard("Slice", 10)),
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": FUSED_ACTIVATIONS["ParametricSoftplus"].convert,
    "Scale": supporting("scale", inputs=1)(lambda call: call[0] * call.attr("scale", 1.0)),
    "ScaledTanh": ACTIVATIONS["ScaledTanh"].convert,
    "com.microsoft.CDist": _distances,
    "com.microsoft.ExpandDims": supporting(inputs=2)(_as_standard("Unsqueeze", 13)),
    "com.microsoft.GatherND": supporting(inputs=2)(_as_standard("GatherND", 11)),
    "com.microsoft.GridSample": supporting("align_corners", "mode", "padding_mode", inputs=2)(
        _as_standard("GridSample", 16)
    ),
    "com.microsoft.Range": _range,
    "com.microsoft.Trilu": supporting("upper", inputs=2)(_as_standard("Trilu", 14)),
}
