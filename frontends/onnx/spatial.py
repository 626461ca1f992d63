"""Converters for the ONNX ops that pad, pool, normalise and resample images and signals."""

from collections.abc import Sequence

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Call, Converter
from graphkiln.frontends.onnx.convolution import window_padding
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.ops.resampling import Sampler, Stretch
from graphkiln.frontends.ops.windows import Pool
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import compute_type
from graphkiln.ir.errors import GraphkilnError

_ROI_UNIT = 1 << 24  # A region's ends are counted in these parts of an axis.


def _axes(x: Tensor, given: Sequence[int]) -> list[int]:
    axes = [resolve_axis(axis, x.ndim) for axis in given or range(x.ndim)]
    if len(set(axes)) < len(axes):
        raise GraphkilnError(f"the axes {given} repeat")
    return axes


def _expect_entries(name: str, values: Sequence[object], count: int) -> None:
    if len(values) != count:
        raise GraphkilnError(f"{name} needs {count} entries, not {len(values)}")


def _pad(call: Call) -> Tensor:
    x, given = call[0], call.items(1, "pads")
    axes = _axes(x, call.ints(3, default=()))
    _expect_entries("pads", given, 2 * len(axes))
    pairs = {a: _amounts(call, x.shape[a], *given[n :: len(axes)]) for n, a in enumerate(axes)}
    value = call.attr("value", 0) if call.optional(2) is None else call[2]
    return ops.pad(x, [pairs.get(a, 0) for a in range(x.ndim)], mode=call.attr("mode", "constant"), value=value)


def _amounts(call: Call, length: Dim, before: Dim | Tensor, after: Dim | Tensor) -> tuple[Dim, Dim]:
    """One from data may be negative, so what is measured is the length that it leaves."""
    added = call.known.length(before + after + length) - length
    if not isinstance(after, Tensor):
        return added - after, after
    if isinstance(before, Tensor):
        before = call.known.length(ops.maximum(before + length, 0)) - length
    return before, added - before


def _pool(call: Call) -> Pool:
    _expect_entries("kernel_shape", taps := call.attr("kernel_shape"), call[0].ndim - 2)
    ceil_mode = bool(call.attr("ceil_mode", 0))
    return Pool.over(
        call[0], taps, call.attr("strides", 1), window_padding(call, taps), call.attr("dilations", 1), ceil_mode
    )


def _max_pool(call: Call) -> list[Tensor]:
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


def _average_pool(call: Call) -> Tensor:
    x = call[0].astype(compute_type(call[0].dtype))
    return like(call[0], _pool(call).mean(x, bool(call.attr("count_include_pad", 0))))


def _lp_pool(call: Call) -> Tensor:
    x, p = call[0].astype(compute_type(call[0].dtype)), call.attr("p", 2)
    if p < 1:
        raise GraphkilnError(f"p must be positive, not {p}")
    return like(call[0], _pool(call).sum(abs(x) ** p) ** (1 / p))


def _batch_norm(call: Call) -> Tensor:
    if call.attr("training_mode", 0) or any(call.proto.output[1:]):
        raise GraphkilnError("training mode is not supported; export the model in evaluation mode")
    if not call.attr("spatial", 1):
        raise GraphkilnError("statistics for each position (spatial=0) are not supported")
    x = call[0][:, None] if call[0].ndim == 1 else call[0]
    return ops.batch_norm(x, call[3], call[4], call[1], call[2], call.attr("epsilon", 1e-5)).reshape(call[0].shape)


def _instance_norm(call: Call) -> Tensor:
    return ops.group_norm(call[0], call[0].shape[1], call[1], call[2], call.attr("epsilon", 1e-5))


def _group_norm(call: Call) -> Tensor:
    x, groups, scale, bias = call[0], call.attr("num_groups"), call[1], call[2]
    if call.opset < 21 and groups > 0:  # The parameters were for each group.
        owners = call.builder.arange(x.shape[1]) // (x.shape[1] // groups)
        scale, bias = (ops.take(each.reshape(groups), owners) for each in (scale, bias))
    return ops.group_norm(x, groups, scale, bias, call.attr("epsilon", 1e-5))


def _upsample(call: Call) -> Tensor:
    """Also Resize before opset 11."""
    x, scales = call[0], call.attr("scales", None) or call.value(1).tolist()
    _expect_entries("scales", scales, x.ndim)
    for axis, scale in enumerate(scales):
        stretch = Stretch.by(x, axis, scale)
        sampler = Sampler(call.attr("mode", "nearest"), "ceil" if scale < 1 else "floor")
        x = sampler.stretch(x, axis, stretch, "asymmetric")
    return x


def _resize(call: Call) -> Tensor:
    if call.opset < 11:
        return _upsample(call)
    x, axes, mode = call[0], _axes(call[0], call.attr("axes", ())), call.attr("mode", "nearest")
    if call.attr("antialias", 0) and mode != "nearest":
        raise GraphkilnError("antialias is not supported")
    cubic = call.attr("cubic_coeff_a", -0.75), mode == "cubic" and bool(call.attr("exclude_outside", 0))
    sampler = Sampler(mode, call.attr("nearest_mode", "round_prefer_floor"), *cubic)
    stretches = dict(zip(axes, _stretches(call, axes), strict=True))
    if (coordinates := call.attr("coordinate_transformation_mode", "half_pixel")) == "tf_crop_and_resize":
        return _crop_and_resize(call, sampler, stretches)
    for axis, stretch in stretches.items():
        x = sampler.stretch(x, axis, stretch, coordinates)
    return x


def _stretches(call: Call, axes: list[int]) -> list[Stretch]:
    x, (has_scales, has_sizes) = call[0], (call.optional(i) is not None and call[i].shape != (0,) for i in (2, 3))
    if has_scales == has_sizes:
        raise GraphkilnError("it takes either scales or sizes")
    if has_scales:
        _expect_entries("scales", scales := call.value(2).tolist(), len(axes))
        return [Stretch.by(x, axis, scale) for axis, scale in zip(axes, scales, strict=True)]
    _expect_entries("sizes", sizes := call.dims(3), len(axes))
    olds = [x.shape[axis] for axis in axes]
    if (policy := call.attr("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return list(map(Stretch.to, olds, sizes))
    if (choose := {"not_larger": dims.minimum, "not_smaller": dims.maximum}.get(policy)) is None:
        raise GraphkilnError(f"keep_aspect_ratio_policy {policy!r:.40} is unknown")
    down = dims.product(olds)
    up = choose(*(size * dims.product(olds[:a] + olds[a + 1 :]) for a, size in enumerate(sizes)))
    return [Stretch(old, (2 * old * up + down) // (2 * down), up, down) for old in olds]


def _crop_and_resize(call: Call, sampler: Sampler, stretches: dict[int, Stretch]) -> Tensor:
    x, roi = call[0], [round(end * _ROI_UNIT) for end in call.value(1).tolist()]
    _expect_entries("roi", roi, 2 * len(stretches))
    outside = call.builder.constant(False)
    for (axis, s), start, end in zip(stretches.items(), roi, roi[len(stretches) :], strict=False):
        if (start, end, s.new) != (0, _ROI_UNIT, s.old):
            gaps = dims.maximum(s.new - 1, 1)
            halves = call.builder.arange(s.new) * 2 + (gaps + 1 - s.new)  # A single sample is taken at the middle.
            top, bottom = (halves * (end - start) + 2 * gaps * start) * (s.old - 1), 2 * gaps * _ROI_UNIT
            x = sampler.sample(x, axis, top, bottom)
            outside |= ((top < 0) | (top > bottom * (s.old - 1))).reshape(s.new, *[1] * (x.ndim - axis - 1))
    return ops.where(outside, call.attr("extrapolation_value", 0), x)


def _depth_to_space(call: Call) -> Tensor:
    x, (batch, channels, height, width), n = call[0], call[0].shape, _block_size(call)
    if (mode := call.attr("mode", "DCR")) not in ("DCR", "CRD"):
        raise GraphkilnError(f"mode {mode!r:.40} is unknown")
    depth = channels // (n * n)
    split, order = ((n, n, depth), (3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, n, n), (1, 4, 2, 5, 3))
    return x.reshape(batch, *split, height, width).transpose(0, *order).reshape(batch, depth, height * n, width * n)


def _space_to_depth(call: Call) -> Tensor:
    x, (batch, channels, height, width), n = call[0], call[0].shape, _block_size(call)
    if (mode := call.attr("mode", "DCR")) not in ("DCR", "CRD"):
        raise GraphkilnError(f"mode {mode!r:.40} is unknown")
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    blocks = blocks.transpose(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4)
    return blocks.reshape(batch, channels * n * n, height // n, width // n)


def _block_size(call: Call) -> int:
    if (size := int(call.attr("blocksize"))) < 1:
        raise GraphkilnError(f"blocksize must be positive, not {size}")
    return size


def _stft(call: Call) -> Tensor:
    x, (hop,), window, onesided = call[0], call.ints(1), call.optional(2), bool(call.attr("onesided", 1))
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim != 3 or x.shape[2] not in (1, 2) or (x.shape[2] == 2 and onesided):
        raise GraphkilnError(f"the signal must be [batch, samples, 1], or [batch, samples, 2] if two-sided, not {x}")
    size: Dim = (x.shape[1] if window is None else window.shape[0]) if call.optional(3) is None else call.dims(3)[0]
    y = ops.stft(x[..., 0], size, hop, window, onesided=onesided)
    if x.shape[2] == 1:
        return y
    imaginary = ops.stft(x[..., 1], size, hop, window, onesided=False)
    return y + ops.concat([-imaginary[..., 1:], imaginary[..., :1]], -1)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "DepthToSpace": _depth_to_space,
    "GlobalAveragePool": lambda call: call[0].mean(range(2, call[0].ndim), keepdims=True),
    "GlobalMaxPool": lambda call: call[0].max(range(2, call[0].ndim), keepdims=True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "STFT": _stft,
    "Upsample": _upsample,
}
