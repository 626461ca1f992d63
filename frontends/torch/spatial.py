"""Converters for the ATen ops that convolve, pool and resample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.resampling import Sampler, Stretch
from graphkiln.frontends.ops.sampling import grid_sample
from graphkiln.frontends.ops.windows import Pooling
from graphkiln.frontends.slicing import with_axis
from graphkiln.frontends.tensor import Operand, Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter, table
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT64, extremes, kind

_Sizes = Sequence[int]


def _each(values: _Sizes, rank: int) -> list[int]:
    """One value serves every axis."""
    return list(values) * (rank if len(values) == 1 else 1)


def _convolution(
    call: AtenNode,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    transposed: bool,
    extra: _Sizes,
    groups: int,
) -> Tensor:
    stride, padding, dilation, extra = (_each(values, x.ndim - 2) for values in (stride, padding, dilation, extra))
    if not transposed:
        return ops.conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return ops.conv_transpose(
        x, weight, bias, stride=stride, padding=padding, output_padding=extra, dilation=dilation, groups=groups
    )


def _pool(x: Tensor, rank: int, size: _Sizes, stride: _Sizes, *rest: _Sizes, ceil: bool) -> tuple[Tensor, Pooling]:
    """The batch axis is optional."""
    x = x if x.ndim == rank + 2 else x[None]
    size, stride, padding, dilation = (_each(values, rank) for values in (size, stride or size, *rest))
    return x, Pooling.over(x, size, stride, padding, dilation, ceil)


def _tap_axes(rank: int) -> range:
    return range(1 - 2 * rank, 0, 2)


def _peaks(x: Tensor, rank: int, windows: Callable[[Tensor, Operand], Tensor]) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and where in its plane that first occurs. `windows` also takes what to pad with."""
    values, taps, area = windows(x, extremes(x.dtype)[0]), _tap_axes(rank), dims.product(x.shape[-rank:])
    places = windows(x.builder.arange(area).reshape(*[1] * (x.ndim - rank), *x.shape[-rank:]), area)
    best = values.max(taps, keepdims=True)
    return values.max(taps), ops.where((values == best) | ops.isnan(values), places, area).min(taps)


def _max_pool(rank: int) -> Converter:
    def convert(
        call: AtenNode, x: Tensor, size: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes, ceil: bool
    ) -> tuple[Tensor, Tensor]:
        x, pool = _pool(x, rank, size, stride, padding, dilation, ceil=ceil)
        return _peaks(x, rank, pool.windows)

    return convert


def _average_pool(rank: int) -> Converter:
    def convert(
        call: AtenNode,
        x: Tensor,
        size: _Sizes,
        stride: _Sizes,
        padding: _Sizes,
        ceil: bool,
        pads: bool,
        count: int | None,
    ) -> Tensor:
        x, pool = _pool(call.operand(x), rank, size, stride, padding, [1], ceil=ceil)
        return pool.mean(x, pads) if count is None else pool.sum(x) / count

    return convert


def _adaptive_windows(x: Tensor, counts: Sequence[Dim], repeat_last: bool) -> Tensor:
    """Each of the last axes becomes two: windows, and taps. A short window ends in zeros, or repeats its last tap."""
    for axis, count in reversed(list(enumerate(counts, x.ndim - len(counts)))):
        if (length := x.shape[axis]) % count == 0:
            x = x.reshape(with_axis(x.shape, axis, count, length // count))
            continue
        start, stop = _adaptive_bounds(x.builder.arange(count)[:, None], length, count)
        at = start + x.builder.arange(dims.ceil_div(length, count) + 1)
        x = ops.take(x, ops.minimum(at, stop - 1), axis=axis)
        x = x if repeat_last else ops.where((at < stop).reshape(*at.shape, *[1] * (x.ndim - axis - 2)), x, 0)
    return x


def _adaptive_bounds(window: Tensor, length: Dim, count: Dim) -> tuple[Tensor, Tensor]:
    return window * length // count, ((window + 1) * length + (count - 1)) // count


def _adaptive_average_pool(call: AtenNode, x: Tensor, counts: Sequence[Dim]) -> Tensor:
    area = call.builder.constant(1)
    for length, count in zip(x.shape[-len(counts) :], counts, strict=True):
        start, stop = _adaptive_bounds(call.builder.arange(count), length, count)
        area = area[..., None] * (stop - start)
    return _adaptive_windows(call.operand(x), counts, False).sum(_tap_axes(len(counts))) / call.operand(area)


def _adaptive_max_pool(call: AtenNode, x: Tensor, counts: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    return _peaks(x, len(counts), lambda each, fill: _adaptive_windows(each, counts, True))


def _stretches(call: AtenNode, x: Tensor, scales: Sequence[Any]) -> list[Stretch]:
    """The `vec` overloads take a list of scales, and the others one for each axis."""
    given = scales[0] if isinstance(scales[0], list) else [*scales, None, None]
    return [
        Stretch(old, new, *Fraction(scale).limit_denominator(1 << 20).as_integer_ratio())
        if scale
        else Stretch.to(old, new)
        for old, new, scale in zip(x.shape[2:], call.shape[2:], given, strict=False)
    ]


def _nearest(shift: float) -> Converter:
    def convert(call: AtenNode, x: Tensor, size: object, *scales: float | None) -> Tensor:
        """PyTorch finds positions in float32, and that decides the ties."""
        for axis, stretch in enumerate(_stretches(call, x, scales), 2):
            if stretch.down == 1 and isinstance(stretch.up, int):
                x = arrays.repeat(x, stretch.up, axis)
                continue
            if not shift and x.ndim > 3:
                _refuse_ignored_scale(call, stretch)
            step = call.builder.literal(stretch.down, FLOAT32) / stretch.up
            at = ((call.builder.arange(stretch.new).astype(FLOAT32) + shift) * step).astype(INT64)
            x = ops.take(x, ops.minimum(at, stretch.old - 1), axis=axis)
        return x

    return convert


def _refuse_ignored_scale(call: AtenNode, s: Stretch) -> None:
    """If a fractional scale leaves an axis as long, or just doubles it, only some of PyTorch's kernels follow it."""
    if isinstance(s.up, int) and isinstance(s.down, int) and s.up // s.down in (1, 2) and s.up % s.down:
        excess = s.new - s.up // s.down * s.old + dims.maximum(2 - s.old, 0)  # With one element, all kernels agree.
        need = "a size: PyTorch's result for this scale_factor and length depends on its choice of kernel"
        call.builder.assume(excess, "!=", 0, need)


def _copy_if_as_long(s: Stretch) -> Stretch:
    """A scale a little over 1 leaves a short axis as long as it was. PyTorch then ignores the scale."""
    if not (isinstance(s.up, int) and isinstance(s.down, int) and s.down < s.up < 2 * s.down):
        return s
    return replace(s, up=s.down + (s.up - s.down) * dims.is_at_least(s.new, s.old + 1))


def _interpolate(mode: str, antialias: bool = False) -> Converter:
    """The antialiased filters are Pillow's."""
    sampler = Sampler(mode, "floor", -0.5, True, True) if antialias else Sampler(mode, "floor")

    def convert(call: AtenNode, x: Tensor, size: object, corners: bool, *scales: float | None) -> Tensor:
        if antialias and corners:
            raise GraphkilnError("antialias is not supported together with align_corners")
        x = call.operand(x)
        stretches = list(enumerate(_stretches(call, x, scales), 2))
        if kind(x.dtype) in "iu":  # They are rounded after each axis, and PyTorch begins with the last.
            stretches.reverse()
        for axis, stretch in stretches:
            stretch = _copy_if_as_long(stretch) if mode == "linear" or antialias else stretch
            x = sampler.stretch(x, axis, stretch, "align_corners" if corners else "half_pixel")
        return x

    return convert


def _grid_sample(call: AtenNode, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(call.operand(x), call.operand(grid), modes[mode], paddings[padding], corners)


def _overloads(*names: str) -> str:
    return " ".join(f"{name} {name}.vec" for name in names)


CONVERTERS = table(
    {
        "convolution": _convolution,
        **{f"max_pool{rank}d_with_indices": _max_pool(rank) for rank in (2, 3)},
        **{f"avg_pool{rank}d": _average_pool(rank) for rank in (2, 3)},
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": _adaptive_average_pool,
        "adaptive_max_pool2d adaptive_max_pool3d": _adaptive_max_pool,
        "grid_sampler_2d grid_sampler_3d": _grid_sample,
        _overloads(*(f"upsample_nearest{rank}d" for rank in (1, 2, 3))): _nearest(0),
        _overloads(*(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3))): _nearest(0.5),
        _overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"): _interpolate("linear"),
        _overloads("upsample_bicubic2d"): _interpolate("cubic"),
        _overloads("_upsample_bilinear2d_aa"): _interpolate("linear", antialias=True),
        _overloads("_upsample_bicubic2d_aa"): _interpolate("cubic", antialias=True),
    }
)
