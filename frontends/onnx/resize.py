"""Converters for ONNX's Resize and Upsample."""

from collections.abc import Callable
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import choice, distinct_axes, expect_entries
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.ops.resampling import Sampler, Stretch, as_floats, saturated
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT64, INT64, kind
from graphkiln.ir.infer import MAX_RANK
from graphkiln.ir.ops import Op

_ROI_UNIT = 1 << 24  # A region's ends are counted in these parts of an axis.
_NUDGE = 2**-12  # More than the rounding error, which would else truncate a whole number to the one below.


def _numbers(call: OnnxNode, x: Tensor) -> list[float | Tensor]:
    """A scalar for each element that comes from data. Exporters join those to the constant scales of other axes."""
    if (known := call.known.of(x)) is not None:
        return list(known.ravel().tolist())
    if x.ndim != 1 or not isinstance(count := x.shape[0], int) or count > 2 * MAX_RANK:
        raise GraphkilnError(f"scales and regions must be short vectors of a fixed length, not {x}")
    if x.node.op is Op.CONCAT:
        return [number for part in x.node.args for number in _numbers(call, Tensor(call.builder, part))]
    return [x[position] for position in range(count)]


def _upsample(call: OnnxNode) -> Tensor:
    """Also Resize before opset 11."""
    x, scales = call[0], call.attr("scales", None) or _numbers(call, call[1])
    expect_entries("scales", scales, x.ndim)
    for axis, scale in enumerate(scales):
        s, sampler = Stretch.by(x, axis, scale), Sampler(call.attr("mode", "nearest"), "floor")
        if sampler.mode != "nearest" or dims.at_most(s.down, s.up):
            x = sampler.stretch(x, axis, s, "asymmetric")
        else:  # Where the axis shrinks, positions are rounded up.
            shrinks = dims.minimum(dims.maximum(s.down - s.up, 0), 1)
            x = sampler.sample(x, axis, s, call.builder.arange(s.new) * s.down + (s.up - 1) * shrinks, s.up)
    return x


def _resize(call: OnnxNode) -> Tensor:
    if call.opset < 11:
        return _upsample(call)
    x, axes, mode = call[0], distinct_axes(call[0], call.attr("axes", ())), call.attr("mode", "nearest")
    antialias = bool(call.attr("antialias", 0))
    cubic = call.attr("cubic_coeff_a", -0.75), (mode == "cubic" or antialias) and bool(call.attr("exclude_outside", 0))
    sampler = Sampler(mode, call.attr("nearest_mode", "round_prefer_floor"), *cubic, antialias)
    stretches = dict(zip(axes, _stretches(call, axes), strict=True))
    if (coordinates := call.attr("coordinate_transformation_mode", "half_pixel")) == "tf_crop_and_resize":
        return _crop_and_resize(call, sampler, stretches)
    return sampler.stretch_all(x, stretches, coordinates)


def _stretches(call: OnnxNode, axes: list[int]) -> list[Stretch]:
    x, (has_scales, has_sizes) = call[0], (call.optional(i) is not None and call[i].shape != (0,) for i in (2, 3))
    if has_scales == has_sizes:
        raise GraphkilnError("it takes either scales or sizes")
    if has_scales:
        expect_entries("scales", scales := _numbers(call, call[2]), len(axes))
        return [Stretch.by(x, axis, scale) for axis, scale in zip(axes, scales, strict=True)]
    expect_entries("sizes", sizes := call.dims(3), len(axes))
    olds = [x.shape[axis] for axis in axes]
    policy = choice(call, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy == "stretch":
        return list(map(Stretch.to, olds, sizes))
    choose = dims.minimum if policy == "not_larger" else dims.maximum
    down = dims.product(olds)
    up = choose(*(size * dims.product(olds[:a] + olds[a + 1 :]) for a, size in enumerate(sizes)))
    return [Stretch(old, (2 * old * up + down) // (2 * down), up, down) for old in olds]


def _in_units(end: float | Tensor) -> int | Tensor:
    return (
        ops.rint(end.astype(FLOAT64) * _ROI_UNIT).astype(INT64) if isinstance(end, Tensor) else round(end * _ROI_UNIT)
    )


def _crop_and_resize(call: OnnxNode, sampler: Sampler, stretches: dict[int, Stretch]) -> Tensor:
    x, roi = call[0], list(map(_in_units, _numbers(call, call[1])))
    expect_entries("roi", roi, 2 * len(stretches))
    outside = call.builder.constant(False)
    for (axis, s), start, end in zip(stretches.items(), roi, roi[len(stretches) :], strict=False):
        if isinstance(end - start, Tensor) or (start, end, s.new) != (0, _ROI_UNIT, s.old):
            gaps = dims.maximum(s.new - 1, 1)
            halves = call.builder.arange(s.new) * 2 + (gaps + 1 - s.new)  # A single sample is taken at the middle.
            top, bottom = (halves * (end - start) + start * 2 * gaps) * (s.old - 1), 2 * gaps * _ROI_UNIT
            x = sampler.sample(x, axis, s, top, bottom)
            outside |= ((top < 0) | (top > bottom * (s.old - 1))).reshape(s.new, *[1] * (x.ndim - axis - 1))
    return ops.where(outside, call.attr("extrapolation_value", 0), x)


def _truncating(resize: Callable[[OnnxNode], Tensor]) -> Converter:
    """On integers, onnxruntime's linear mode drops the fraction, once all the axes are done."""

    def convert(call: OnnxNode) -> Tensor:
        if kind(call[0].dtype) not in "iu" or call.attr("mode", "") != "linear" or call.attr("antialias", 0):
            return resize(call)
        y = resize(replace(call, inputs=[as_floats(call[0]), *call.inputs[1:]]))
        return saturated(y + ops.where(y < 0, like(y, -_NUDGE), _NUDGE), call[0].dtype)

    return convert


CONVERTERS: dict[str, Converter] = {"Resize": _truncating(_resize), "Upsample": _truncating(_upsample)}
