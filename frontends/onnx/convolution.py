"""Converters for ONNX's convolutions, and the padding rules that they share with its pools."""

from collections.abc import Sequence

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import choice, expect_entries
from graphkiln.frontends.ops.convolution import per_axis, steps
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim


def channels_first(x: Tensor) -> Tensor:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def channels_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.ndim), 1)


def strides_and_dilations(call: OnnxNode) -> list[tuple[int, ...]]:
    return [steps(name, call.attr(name, 1), call[0].ndim - 2) for name in ("strides", "dilations")]


def window_padding(call: OnnxNode, taps: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """Before and after each spatial axis, from `pads` or `auto_pad`."""
    if not _auto_pad(call).startswith("SAME"):
        return _given_pads(call)
    axes = zip(call[0].shape[2:], taps, *strides_and_dilations(call), strict=True)
    totals = ((dims.ceil_div(n, stride) - 1) * stride + (k - 1) * dilation + 1 - n for n, k, stride, dilation in axes)
    return [_halves(call, dims.maximum(total, 0)) for total in totals]


def _auto_pad(call: OnnxNode) -> str:
    return choice(call, "auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")


def _given_pads(call: OnnxNode) -> list[tuple[Dim, Dim]]:
    rank = call[0].ndim - 2
    pads = call.attr("pads", [0] * 2 * rank)
    expect_entries("pads", pads, 2 * rank)
    return [(0, 0)] * rank if _auto_pad(call) == "VALID" else list(zip(pads[:rank], pads[rank:], strict=True))


def _halves(call: OnnxNode, total: Dim) -> tuple[Dim, Dim]:
    less, more = total // 2, total - total // 2
    return (less, more) if _auto_pad(call) == "SAME_UPPER" else (more, less)


def convolve(call: OnnxNode, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """With the node's attributes. `x` has the shape of its first input."""
    (stride, dilation), padding = strides_and_dilations(call), window_padding(call, w.shape[2:])
    return ops.conv(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=call.attr("group", 1))


def _conv_transpose(call: OnnxNode) -> Tensor:
    x, w, rank = call[0], call[1], call[0].ndim - 2
    (strides, dilations), padding = strides_and_dilations(call), _given_pads(call)
    extra: Sequence[int] = per_axis("output_padding", call.attr("output_padding", 0), rank)
    wanted = call.attr("output_shape", [])[-rank:]
    if wanted or _auto_pad(call).startswith("SAME"):
        for a, (length, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
            whole = (length - 1) * strides[a] + (taps - 1) * dilations[a] + 1 + extra[a]
            total = whole - (wanted[a] if wanted else length * strides[a])
            before = _halves(call, dims.maximum(total, 0))[0]  # What is missing is added at the end.
            padding[a] = before, total - before
    options = {"stride": strides, "dilation": dilations, "groups": call.attr("group", 1)}
    return ops.conv_transpose(x, w, call.optional(2), padding=padding, output_padding=extra, **options)


CONVERTERS: dict[str, Converter] = {
    "Conv": lambda call: convolve(call, call[0], call[1], call.optional(2)),
    "ConvTranspose": _conv_transpose,
}
