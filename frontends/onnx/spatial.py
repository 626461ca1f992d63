"""Converters for the ONNX ops that pad, pool, normalise and refold images and signals."""

import math
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.convolution import strides_and_dilations, window_padding
from graphkiln.frontends.onnx.options import choice, distinct_axes, expect_entries, of_rank
from graphkiln.frontends.ops.arrays import from_start, full_like
from graphkiln.frontends.ops.basic import like, positions
from graphkiln.frontends.ops.convolution import steps, window_count
from graphkiln.frontends.ops.norms import over, variance_and_mean, vector_norm
from graphkiln.frontends.ops.windows import Pooling
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import compute_type


def _pad(call: OnnxNode) -> Tensor:
    x, given = call[0], call.items(1, "pads")
    axes = distinct_axes(x, call.ints(3, default=()))
    expect_entries("pads", given, 2 * len(axes))
    pairs = {a: _amounts(call, x.shape[a], *given[n :: len(axes)]) for n, a in enumerate(axes)}
    value = call.attr("value", 0) if call.optional(2) is None else call[2]
    return ops.pad(x, [pairs.get(a, 0) for a in range(x.ndim)], mode=call.attr("mode", "constant"), value=value)


def _amounts(call: OnnxNode, length: Dim, before: Dim | Tensor, after: Dim | Tensor) -> tuple[Dim, Dim]:
    """One from data may be negative, so what is measured is the length that it leaves."""
    added = call.known.length(before + after + length) - length
    if not isinstance(after, Tensor):
        return added - after, after
    if isinstance(before, Tensor):
        before = call.known.length(ops.maximum(before + length, 0)) - length
    return before, added - before


def _pool(call: OnnxNode) -> Pooling:
    taps = call.attr("kernel_shape")
    expect_entries("kernel_shape", taps, call[0].ndim - 2)
    ceil_mode = bool(call.attr("ceil_mode", 0))
    options = call.attr("strides", 1), window_padding(call, taps), call.attr("dilations", 1)
    return replace(Pooling.over(call[0], taps, *options, ceil_mode), lenient=True)


def _max_pool(call: OnnxNode) -> list[Tensor]:
    x, pool = call[0], _pool(call)
    y, size = pool.max(x), dims.product(x.shape)
    if len(call.proto.output) == 1:
        return [y]
    values, flat = pool.windows(x, 0), call.builder.arange(size)
    best = y.reshape([1 if axis in pool.tap_axes else dim for axis, dim in enumerate(values.shape)])
    places = ops.where((values == best) | ops.isnan(values), pool.windows(flat.reshape(x.shape), size), size)
    first = places.min(pool.tap_axes)
    if not call.attr("storage_order", 0):
        return [y, first]
    by_columns = flat.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    return [y, ops.take(by_columns.reshape(size), first)]


def _average_pool(call: OnnxNode) -> Tensor:
    x = call[0].astype(compute_type(call[0].dtype))
    return like(call[0], _pool(call).mean(x, bool(call.attr("count_include_pad", 0))))


def _positive(call: OnnxNode, name: str, *default: int) -> int:
    if (value := int(call.attr(name, *default))) < 1:
        raise GraphkilnError(f"{name} must be positive, not {value}")
    return value


def _lp_pool(call: OnnxNode) -> Tensor:
    x, p = call[0].astype(compute_type(call[0].dtype)), _positive(call, "p", 2)
    return like(call[0], vector_norm(x, p, lambda powers, _: _pool(call).sum(powers)))


def _global_lp_pool(call: OnnxNode) -> Tensor:
    x, p = call[0].astype(compute_type(call[0].dtype)), _positive(call, "p", 2)
    return like(call[0], vector_norm(x, p, over(range(2, x.ndim), keepdims=True)))


def _max_unpool(call: OnnxNode) -> Tensor:
    x, size = call[0], dims.product(call[0].shape)
    taps = call.attr("kernel_shape")
    expect_entries("kernel_shape", taps, x.ndim - 2)
    axes = zip(x.shape[2:], taps, strides_and_dilations(call)[0], window_padding(call, taps), strict=True)
    shape = call.dims(2, default=[*x.shape[:2], *((n - 1) * stride + k - sum(pads, 0) for n, k, stride, pads in axes)])
    blank = full_like(x, 0, [dims.product(shape)])
    return ops.scatter(blank, x.reshape(size), from_start(call[1].reshape(size))).reshape(shape)


def _col2im(call: OnnxNode) -> Tensor:
    x, lengths, taps = of_rank(call, 0, 3), call.dims(1), call.dims(2)
    rank, pads = len(lengths), call.attr("pads", [0] * 2 * len(lengths))
    expect_entries("block_shape", taps, rank)
    expect_entries("pads", pads, 2 * rank)
    strides, dilations = (steps(name, call.attr(name, 1), rank) for name in ("strides", "dilations"))
    padded = [pads[a] + length + pads[rank + a] for a, length in enumerate(lengths)]
    counts = list(map(window_count, padded, taps, strides, dilations))
    blocks = x.reshape(x.shape[0], x.shape[1] // dims.product(taps), *taps, *counts)
    places = (positions(blocks, 2 + a) * dilations[a] + positions(blocks, a - rank) * strides[a] for a in range(rank))
    image = ops.scatter(full_like(x, 0, [*blocks.shape[:2], *padded]), blocks, *places, axis=2, combine="add")
    return ops.pad(image, [(-pads[a], -pads[rank + a]) for a in range(rank)])


def _batch_norm(call: OnnxNode) -> list[Tensor]:
    x, (scale, bias, *statistics), running = call[0], (call[position] for position in range(1, 5)), []
    if not (training := call.attr("training_mode", 0)) and any(call.proto.output[1:]):
        raise GraphkilnError("the statistics are outputs only with training_mode, which needs opset 14")
    if x.ndim == 1 or not call.attr("spatial", 1):  # Each position is a channel.
        x = x.reshape(x.shape[0], dims.product(x.shape[1:]))
    if training:
        wide, axes, kept = x.astype(compute_type(x.dtype)), [0, *range(2, x.ndim)], call.attr("momentum", 0.9)
        variance, mean = variance_and_mean(wide, axes)
        measured = [mean.reshape(x.shape[1]), variance.reshape(x.shape[1])]
        pairs = zip(statistics, measured, strict=True)
        statistics, running = measured, [like(old, like(new, old) * kept + new * (1 - kept)) for old, new in pairs]
    y = ops.batch_norm(x, statistics[0], statistics[1], scale, bias, call.attr("epsilon", 1e-5))
    return [y.reshape(call[0].shape), *running]


def _instance_norm(call: OnnxNode) -> Tensor:
    return ops.group_norm(call[0], call[0].shape[1], call[1], call[2], call.attr("epsilon", 1e-5))


def _group_norm(call: OnnxNode) -> Tensor:
    x, groups, scale, bias = call[0], call.attr("num_groups"), call[1], call[2]
    if call.opset < 21 and groups > 0:  # The parameters were for each group.
        owners = call.builder.arange(x.shape[1]) // (x.shape[1] // groups)
        scale, bias = (ops.take(each.reshape(groups), owners) for each in (scale, bias))
    return ops.group_norm(x, groups, scale, bias, call.attr("epsilon", 1e-5))


def _lrn(call: OnnxNode) -> Tensor:
    x, size = call[0].astype(compute_type(call[0].dtype)), call.attr("size")
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], dims.product(x.shape[2:]))
    pool = Pooling.over(squares, (size, 1), 1, [((size - 1) // 2, size // 2), 0], 1, ceil_mode=False)
    energy = pool.sum(squares).reshape(x.shape) * (call.attr("alpha", 1e-4) / size) + call.attr("bias", 1.0)
    return like(call[0], x / energy ** call.attr("beta", 0.75))


def _lp_normalization(call: OnnxNode) -> Tensor:
    """Scaled by the peak first, so that the powers neither overflow nor vanish."""
    x, axis, p = call[0].astype(compute_type(call[0].dtype)), call.attr("axis", -1), _positive(call, "p", 2)
    peak = abs(x).max(axis, keepdims=True)
    scaled = x / ops.where(peak < math.inf, peak, 1)
    return like(call[0], ops.where(peak == 0, 0, scaled / vector_norm(scaled, p, over(axis, keepdims=True))))


def _depth_to_space(call: OnnxNode) -> Tensor:
    x, (batch, channels, height, width), n = call[0], call[0].shape, _positive(call, "blocksize")
    mode = choice(call, "mode", ("DCR", "CRD"), "DCR")
    depth = channels // (n * n)
    split, order = ((n, n, depth), (3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, n, n), (1, 4, 2, 5, 3))
    return x.reshape(batch, *split, height, width).transpose(0, *order).reshape(batch, depth, height * n, width * n)


def _space_to_depth(call: OnnxNode) -> Tensor:
    x, (batch, channels, height, width), n = call[0], call[0].shape, _positive(call, "blocksize")
    mode = choice(call, "mode", ("DCR", "CRD"), "DCR")
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    blocks = blocks.transpose(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4)
    return blocks.reshape(batch, channels * n * n, height // n, width // n)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Col2Im": _col2im,
    "DepthToSpace": _depth_to_space,
    "GlobalAveragePool": lambda call: call[0].mean(range(2, call[0].ndim), keepdims=True),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda call: call[0].max(range(2, call[0].ndim), keepdims=True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LpNormalization": _lp_normalization,
    "LpPool": _lp_pool,
    "LRN": _lrn,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "Pad": _pad,
    "SpaceToDepth": _space_to_depth,
}
