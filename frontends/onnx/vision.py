"""Converters for the ONNX ops of warping and object detection."""

import functools
import math
import operator

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.convolution import strides_and_dilations, window_padding
from graphkiln.frontends.onnx.options import choice, of_rank
from graphkiln.frontends.ops.arrays import along, from_start, full_like, nonzero, top_k
from graphkiln.frontends.ops.basic import like, positions
from graphkiln.frontends.ops.convolution import steps, window_count
from graphkiln.frontends.ops.sampling import grid_sample, interpolate, weighted_pixels
from graphkiln.frontends.ops.windows import clamped
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT32, INT64, compute_type

_KEPT, _GONE = 2**31 - 2, 2**31 - 1


def _grid_sample(call: OnnxNode) -> Tensor:
    mode = choice(call, "mode", ("nearest", "linear", "cubic", "bilinear", "bicubic"), "linear").removeprefix("bi")
    padding = choice(call, "padding_mode", ("zeros", "border", "reflection"), "zeros")
    return grid_sample(call[0], call[1], mode, padding, bool(call.attr("align_corners", 0)))


def _deform_conv(call: OnnxNode) -> Tensor:
    """Samples what each tap reads, and multiplies that by the weights."""
    x, w = call[0].astype(compute_type(call[0].dtype)), of_rank(call, 1, call[0].ndim)
    (batch, channels, *lengths), (filters, depth, *taps), rank = x.shape, w.shape, x.ndim - 2
    (strides, dilations), pads = strides_and_dilations(call), window_padding(call, taps)
    groups, shifts = steps("groups", [call.attr("group", 1), call.attr("offset_group", 1)], 2)
    counts = [window_count(lengths[a] + sum(pads[a], 0), taps[a], strides[a], dilations[a]) for a in range(rank)]
    shape = (batch, shifts, 1, *taps, *counts)  # The 1 is for the channels that share their offsets.
    offsets = like(x, call[2]).reshape(batch, shifts, 1, *taps, rank, *counts)

    def place(a: int) -> Tensor:
        offset = along(offsets, 3 + rank, a)
        whole = positions(offset, 3 + a) * dilations[a] + positions(offset, a - rank) * strides[a] - pads[a][0]
        return like(x, whole) + offset

    split = x.reshape(batch, shifts, channels // shifts, *lengths)
    leading = [positions(split, axis)[(..., *[None] * rank)] for axis in range(3)]
    read = interpolate(split, leading, list(map(place, range(rank))), "linear", None)
    read = read if call.optional(4) is None else read * like(x, call[4]).reshape(shape)
    size = depth * dims.product(taps)
    y = like(x, w).reshape(groups, filters // groups, size) @ read.reshape(batch, groups, size, dims.product(counts))
    y = y if call.optional(3) is None else y + like(x, call[3]).reshape(groups, filters // groups, 1)
    return like(call[0], y.reshape(batch, filters, *counts))


def _roi_align(call: OnnxNode) -> Tensor:
    """Works on [regions, rows, samples of each, columns, samples of each, channels]."""
    x, regions = of_rank(call, 0, 4).astype(compute_type(call[0].dtype)), of_rank(call, 1, 2).shape[0]
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    centred = (
        choice(call, "coordinate_transformation_mode", ("half_pixel", "output_half_pixel"), default) == "half_pixel"
    )
    shift = 0.5 if centred else 0.0
    corners = like(x, call[1]).reshape(regions, 1, 1, 1, 1, 4) * call.attr("spatial_scale", 1.0) - shift

    def samples(axis: int, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Along one axis: their places, how many a bin has, which are among those, and which are on the image."""
        start, bins, length = corners[..., 3 - axis], call.attr(name, 1), x.shape[axis]
        extent = corners[..., 5 - axis] - start
        size = (extent if centred else ops.maximum(extent, 1)) / bins
        most: Dim = call.attr("sampling_ratio", 0)
        count = full_like(size, most) if most else ops.relu(ops.ceil(size))
        most = most or call.known.length(ops.maximum(count.astype(INT64).max(), 1))
        trailing = [1] * (6 - 2 * axis)
        cell, sample = (
            like(x, call.builder.arange(n)).reshape(n, *extra, *trailing) for n, extra in ((bins, [1]), (most, []))
        )
        at = start + cell * size + (sample + 0.5) * size / ops.maximum(count, 1)
        return clamped(at, length), count, sample < count, (at >= -1) & (at <= length)

    places, counts, taken, inside = zip(samples(2, "output_height"), samples(3, "output_width"), strict=True)
    images = from_start(call[2]).reshape(regions, 1, 1, 1, 1)
    terms = weighted_pixels(x.transpose(0, 2, 3, 1), [images], places, "linear", clamped)
    on_image, counted, count = (
        x[..., None] for x in (inside[0] & inside[1], taken[0] & taken[1], counts[0] * counts[1])
    )
    averages = choice(call, "mode", ("avg", "max"), "avg") == "avg"
    values = ops.where(on_image, functools.reduce(operator.add if averages else ops.maximum, terms), 0)
    values = ops.where(counted, values, 0 if averages else -math.inf)
    y = values.sum((2, 4), keepdims=True) / count if averages else values.max((2, 4), keepdims=True)
    return like(call[0], ops.where(count > 0, y, 0)[:, :, 0, :, 0].transpose(0, 3, 1, 2))


def _non_max_suppression(call: OnnxNode) -> Tensor:
    """Each step of one loop keeps the best box that is left, for all images and classes at once, until none is."""
    scores, builder = of_rank(call, 1, 3), call.builder
    limit, overlap, least = (
        None if x is None or 0 in x.shape else x.reshape(()) for x in map(call.optional, (2, 3, 4))
    )
    count: Dim = scores.shape[2]
    if least is not None:
        count = call.known.length(ops.relu((scores > least).astype(INT64).sum(2).max()))
        scores = ops.where(scores > least, scores, -math.inf)
    scores, order = top_k(scores, count)
    boxes = call[0].reshape(scores.shape[0], call[1].shape[2], 4)
    boxes = ops.take(boxes, positions(order, 0), order)
    ends = [_ends(boxes[..., axis], boxes[..., axis + 2], call.attr("center_point_box", 0)) for axis in (0, 1)]
    area = (ends[0][1] - ends[0][0]) * (ends[1][1] - ends[1][0])
    at, last = positions(scores, 2).astype(INT32), count - 1

    def keep_best(_: Tensor, values: list[Tensor]) -> list[Tensor]:
        """A box's state is its position while it is left, and then that it is kept or gone."""
        state = values[0]
        first = state.min(2, keepdims=True)
        best = positions(first, 0), positions(first, 1), ops.minimum(first, last)
        spans = (
            ops.minimum(high, ops.take(high, *best)) - ops.maximum(low, ops.take(low, *best)) for low, high in ends
        )
        shared = ops.relu(next(spans)) * ops.relu(next(spans))
        suppressed = shared / (area + ops.take(area, *best) - shared) > (0 if overlap is None else overlap)
        state = ops.where(state > at, state, ops.where(at == first, _KEPT, ops.where(suppressed, _GONE, at)))
        return [state, (first.min() < _KEPT).astype(INT64)]

    start = at.broadcast_to(scores.shape) if least is None else ops.where(scores > least, at, _GONE)
    rounds = 0 if limit is None else call.known.length(ops.minimum(ops.relu(limit), count))
    image, label, place = nonzero(builder.loop(rounds, [start, builder.constant(1)], keep_best, flag=1)[0] == _KEPT)
    return ops.concat([x[:, None] for x in (image, label, ops.take(order, image, label, place))], 1)


def _ends(first: Tensor, second: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    """Of boxes along one axis, from two corners or from a centre and a size."""
    if centred:
        return first - second * 0.5, first + second * 0.5
    return ops.minimum(first, second), ops.maximum(first, second)


CONVERTERS: dict[str, Converter] = {
    "DeformConv": _deform_conv,
    "GridSample": _grid_sample,
    "NonMaxSuppression": _non_max_suppression,
    "RoiAlign": _roi_align,
}
