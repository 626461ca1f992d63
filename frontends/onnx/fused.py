"""Converters for the convs, products and group norms that onnxruntime's optimisers have fused."""

from collections.abc import Callable
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx import spatial
from graphkiln.frontends.onnx.activations import ACTIVATIONS, FUSED_ACTIVATIONS
from graphkiln.frontends.onnx.call import Converter, OnnxNode, only_tensor
from graphkiln.frontends.onnx.convolution import channels_first, channels_last, convolve
from graphkiln.frontends.onnx.math import gemm
from graphkiln.frontends.onnx.microsoft import total_of
from graphkiln.frontends.onnx.options import choice, expect_entries, of_rank, supporting
from graphkiln.frontends.ops.basic import like, silu
from graphkiln.frontends.tensor import Tensor

_WINDOWS = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
_FUSED_CONV = (*_WINDOWS, "group", "activation", "activation_params")
_ACTIVATIONS = ACTIVATIONS | FUSED_ACTIVATIONS


def _conv(call: OnnxNode) -> Tensor:
    """The fourth input is a residual, which is added before the activation."""
    y = total_of(convolve(call, call[0], call[1], call.optional(2)), call.optional(3))
    if call.attr("activation", ""):
        activation = _ACTIVATIONS[choice(call, "activation", _ACTIVATIONS)]
        values = call.attr("activation_params", []) if activation.defaults else []
        expect_entries("activation_params", values, len(activation.defaults))
        y = activation.function(y, *values)
    return like(call[0], y)


def _nhwc_conv(weights: Callable[[Tensor], Tensor]) -> Converter:
    """`weights` gives them the layout that `Conv` has."""

    def convert(call: OnnxNode) -> Tensor:
        residual = None if call.optional(3) is None else channels_first(call[3])
        inputs = [channels_first(call[0]), weights(call[1]), call.optional(2), residual]
        return channels_last(_conv(replace(call, inputs=[*inputs])))

    return convert


@supporting(*_WINDOWS, "ceil_mode", inputs=1)
def _nhwc_max_pool(call: OnnxNode) -> Tensor:
    pooled = spatial.CONVERTERS["MaxPool"](replace(call, inputs=[channels_first(call[0])]))
    return channels_last(only_tensor(pooled))


@supporting(
    *("alpha", "beta", "transA", "transB"),
    *("activation", "activation_alpha", "activation_beta", "activation_gamma"),
    inputs=3,
)
def _fused_gemm(call: OnnxNode) -> Tensor:
    activation = _ACTIVATIONS[choice(call, "activation", _ACTIVATIONS)]
    return activation.given(lambda name, default: call.attr(f"activation_{name}", default))(gemm(call))


@supporting(inputs=3)
def _gemm_fast_gelu(call: OnnxNode) -> Tensor:
    return like(call[0], ops.gelu(total_of(call[0] @ call[1], call.optional(2)), approximate=True))


def _group_norm(call: OnnxNode) -> list[Tensor]:
    """With a skip, the sum that is normalised is an output too. A skip of rank 2 has one value for each channel."""
    x, skip, is_last = of_rank(call, 0, 4), call.optional(3), call.attr("channels_last", 1)
    if (activation := call.attr("activation")) not in (0, 1):
        raise GraphkilnError(f"activation must be 0 for none or 1 for SiLU, not {activation!r:.40}")
    if skip is not None and not is_last:
        raise GraphkilnError("a skip needs channels_last=1")
    total = total_of(x, skip[:, None, None] if skip is not None and skip.ndim == 2 else skip, call.optional(4))
    planes = channels_first(total) if is_last else total
    y = ops.group_norm(planes, call.attr("groups"), call[1], call[2], call.attr("epsilon", 1e-5))
    y = silu(y) if activation else y
    return [like(x, channels_last(y) if is_last else y), like(x, total)]


@supporting(inputs=2)
def _bias_split_gelu(call: OnnxNode) -> Tensor:
    x = total_of(of_rank(call, 0, 3), call[1])
    halves = x.reshape(*x.shape[:2], 2, x.shape[2] // 2)
    return like(call[0], halves[:, :, 0] * ops.gelu(halves[:, :, 1]))


_GROUP_NORM = ("activation", "channels_last", "epsilon", "groups")
_OPS: dict[str, Converter] = {
    "BiasAdd": supporting(inputs=3)(lambda call: like(call[0], total_of(call[0], call[1], call[2]))),
    "BiasSplitGelu": _bias_split_gelu,
    "FusedConv": supporting(*_FUSED_CONV, inputs=4)(_conv),
    "FusedGemm": _fused_gemm,
    "GemmFastGelu": _gemm_fast_gelu,
    "GroupNorm": supporting(*_GROUP_NORM, inputs=3)(_group_norm),
    "NhwcConv": supporting(*_WINDOWS, "group", inputs=3)(_nhwc_conv(channels_first)),
    "NhwcFusedConv": supporting(*_FUSED_CONV, inputs=4)(_nhwc_conv(lambda w: w)),
    "NhwcMaxPool": _nhwc_max_pool,
    "SkipGroupNorm": supporting(*_GROUP_NORM, inputs=5, outputs=2)(_group_norm),
}
CONVERTERS = {f"com.microsoft.{name}": convert for name, convert in _OPS.items()}
