"""Resizing, one axis at a time. Positions are fractions of integers, so that rounding never decides a tie."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import TypeAlias

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.arrays import repeat
from graphkiln.frontends.ops.basic import floor, like, maximum, minimum, rint, take, where
from graphkiln.frontends.ops.convolution import per_axis
from graphkiln.frontends.ops.windows import clamped
from graphkiln.frontends.tensor import Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, DType, compute_type, extremes, kind

Positions: TypeAlias = tuple[Tensor, Dim]  # Numerators, and their denominator.
_SIMPLE = 4096  # The greatest denominator of a fraction that a rounded scale is taken to mean.
_COLOURS = 4
_FINE = 2**32  # The denominator of any other scale that comes from data.


@dataclass(frozen=True)
class Stretch:
    """An axis goes from length `old` to `new`, at a scale of `up / down`. That may differ a little from their ratio."""

    old: Dim
    new: Dim
    up: Dim
    down: Dim

    def seems_to_shrink(self, x: Tensor) -> bool:
        """An image of any size that is fitted to a fixed one is mostly larger."""
        is_image = x.ndim == 4 and dims.at_most(x.shape[1], _COLOURS)
        fitted = isinstance(self.old, Poly) and isinstance(self.new, int) and self.new > _COLOURS
        return dims.at_most(self.up + 1, self.down) or (is_image and fitted)

    @staticmethod
    def to(old: Dim, new: Dim) -> Stretch:
        factor = dims.FUNCTIONS["//"](new, old)
        whole = isinstance(factor, int) and factor > 0 and old * factor == new
        return Stretch(old, new, factor, 1) if whole else Stretch(old, new, new, old)

    @staticmethod
    def by(x: Tensor, axis: int, scale: float | Tensor) -> Stretch:
        """The new length is the floor of a float32 product, as in onnxruntime. A simple scale makes that a formula."""
        if isinstance(scale, Tensor):
            return Stretch._measured(x.shape[axis], scale.astype(FLOAT32).reshape(()))
        if not isinstance(scale, Real) or not 2**-24 <= scale <= 2**24:
            raise GraphkilnError(f"a scale must be a positive number between 2**-24 and 2**24, not {scale!r:.40}")
        old, single = x.shape[axis], np.float32(scale)
        exact = Fraction(float(single))
        simple = exact.limit_denominator(_SIMPLE)
        meant = simple if np.float32(simple) == single else exact
        up, down = meant.as_integer_ratio()
        reaches_whole_products = exact >= meant * (1 - Fraction(1, 2**25))
        if down == 1 or (up <= 16 and reaches_whole_products):
            return Stretch(old, old * up // down, up, down)
        if isinstance(old, int):
            return Stretch(old, math.floor(np.float32(old) * single), up, down)
        return Stretch(old, x.builder.measure(x.builder.literal(old, FLOAT32) * single), up, down)

    @staticmethod
    def _measured(old: Dim, scale: Tensor) -> Stretch:
        """Looks at run time for the simple fraction that a scale stands for. One out of range fails the run."""
        builder, exact = scale.builder, scale.astype(FLOAT64)
        tried = (builder.arange(_SIMPLE) + 1).astype(FLOAT64)
        down = where(like(scale, rint(tried * exact) / tried) == scale, tried, _FINE).min()
        new = where((scale >= 2**-24) & (scale <= 2**24), scale * old, -1)
        return Stretch(old, *map(builder.measure, (new, rint(down * exact), down)))


def _half_pixel(at: Tensor, s: Stretch) -> Positions:
    return (at * 2 + 1) * s.down - s.up, 2 * s.up


# Where in the input each position of the result lies. The names are ONNX's.
_COORDINATES: dict[str, Callable[[Tensor, Stretch], Positions]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, s: ((at * 2 + (1 - s.new)) * s.down + (s.old - 1) * s.up, 2 * s.up),
    "pytorch_half_pixel": lambda at, s: (_half_pixel(at, s)[0] * dims.minimum(s.new - 1, 1), 2 * s.up),
    "tf_half_pixel_for_nn": lambda at, s: ((at * 2 + 1) * s.down, 2 * s.up),
    "align_corners": lambda at, s: (at * (s.old - 1), dims.maximum(s.new - 1, 1)),
    "asymmetric": lambda at, s: (at * s.down, s.up),
}
_ROUNDINGS: dict[str, Callable[[Tensor, Dim], Tensor]] = {
    "floor": lambda top, bottom: top // bottom,
    "ceil": lambda top, bottom: (top + (bottom - 1)) // bottom,
    "round_prefer_floor": lambda top, bottom: (top * 2 + (bottom - 1)) // (2 * bottom),
    "round_prefer_ceil": lambda top, bottom: (top * 2 + bottom) // (2 * bottom),
}
# At a whole scale, these take each element that many times.
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


@dataclass(frozen=True)
class Sampler:
    """How to read between the elements of an axis. Past either end it reads the end."""

    mode: str
    rounding: str
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False  # Taps past an end get no weight.
    antialias: bool = False  # The filter widens as the axis shrinks.

    def __post_init__(self) -> None:
        _expect_one_of("mode", self.mode, ("nearest", "linear", "cubic"))
        _expect_one_of("rounding", self.rounding, _ROUNDINGS)

    def stretch_all(self, x: Tensor, stretches: Mapping[int, Stretch], coordinates: str) -> Tensor:
        """The axes that only a run can tell to stay as they are, and the last axis, which takes gathers, go while the
        tensor is smallest."""
        shrinks = self.antialias or any(s.seems_to_shrink(x) for s in stretches.values())
        order = sorted(stretches, key=lambda axis: (axis >= 2, -axis), reverse=shrinks)
        if kind(x.dtype) in "iu":  # Each axis is rounded and clipped, so the order shows. This is Pillow's.
            order = sorted(stretches, reverse=True)
        for axis in stretches if self.mode == "nearest" else order:
            x = self.stretch(x, axis, stretches[axis], coordinates)
        return x

    def stretch(self, x: Tensor, axis: int, stretch: Stretch, coordinates: str) -> Tensor:
        _expect_one_of("coordinates", coordinates, _COORDINATES)
        if stretch.up == stretch.down and stretch.old == stretch.new:
            return x
        repeats = self.mode == "nearest" and (coordinates, self.rounding) in _REPEATING
        if repeats and (stretch.down, stretch.new) == (1, stretch.old * stretch.up):
            return repeat(x, stretch.up, axis)
        return self.sample(x, axis, stretch, *_COORDINATES[coordinates](x.builder.arange(stretch.new), stretch))

    def sample(self, x: Tensor, axis: int, stretch: Stretch, top: Tensor, bottom: Dim) -> Tensor:
        """The values at the positions `top / bottom`. Integers are rounded to the nearest, as Pillow does."""
        length, trailing = x.shape[axis], [1] * (x.ndim - axis - 1)
        if self.mode == "nearest":
            return take(x, clamped(_ROUNDINGS[self.rounding](top, bottom), length), axis=axis)
        if kind(x.dtype) not in "fs":
            return saturated(floor(self.sample(as_floats(x), axis, stretch, top, bottom) + 0.5), x.dtype)
        wide, left = x.astype(compute_type(x.dtype)), top // bottom
        past = like(wide, top - left * bottom) / bottom

        def term(at: Tensor, weight: Tensor) -> Tensor:
            weight = weight.reshape(*weight.shape, *trailing)
            product = take(wide, clamped(at, length), axis=axis) * weight
            return where(weight == 0, 0, product) if has_spare_taps else product

        # A widened filter has taps to spare, and so has a batch axis whose scale is 1. A NaN must not pass those.
        widened = self.antialias and not dims.at_most(stretch.down, stretch.up)
        has_spare_taps = widened or (axis < 2 and isinstance(bottom, Poly))
        if widened and axis == x.ndim - 1 > 0:  # Along the last axis, each of the many taps would be a gather.
            turned = (*range(axis - 1), axis, axis - 1)
            return self.sample(x.transpose(*turned), axis - 1, stretch, top, bottom).transpose(*turned)
        if widened:
            return like(x, term(*self._widened(left, past, stretch)).sum(axis + 1))
        places, weights = zip(*self.taps(left, past), strict=True)
        if self.exclude_outside:
            inside = [where(at == clamped(at, length), w, 0) for at, w in zip(places, weights, strict=True)]
            total = functools.reduce(operator.add, inside)
            weights = tuple(weight / total for weight in inside)
        return like(x, functools.reduce(operator.add, map(term, places, weights)))

    def taps(self, left: Tensor, past: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The places and weights that make up the value at `left + past`."""
        taps = range(1 - self._radius, 1 + self._radius)
        return [(left + tap, self._weight(abs(past - tap), tap in (0, 1))) for tap in taps]

    def _widened(self, left: Tensor, past: Tensor, s: Stretch) -> tuple[Tensor, Tensor]:
        """`taps` for a filter that is widened by the scale, along a new last axis."""
        wider = dims.maximum(s.down, s.up)
        radius = dims.ceil_div(self._radius * wider, s.up)
        taps = left.builder.arange(2 * radius) + (1 - radius)
        places, distance = left[:, None] + taps, abs(past[:, None] - like(past, taps)) * (like(past, s.up) / wider)
        weights = where(distance < 1, self._weight(distance, True), self._weight(distance, False))
        counted = distance < self._radius
        weights = where(counted & (places == clamped(places, s.old)) if self.exclude_outside else counted, weights, 0)
        return places, weights / weights.sum(-1, keepdims=True)

    @property
    def _radius(self) -> int:
        return 1 if self.mode == "linear" else 2

    def _weight(self, distance: Tensor, adjacent: bool) -> Tensor:
        """The hat function, or Keys' cubic."""
        d, a = distance, self.cubic_coefficient
        if self.mode == "linear":
            return 1 - d
        return (d - 1) * (d * d * (a + 2) - d - 1) if adjacent else (d - 1) * (d - 2) * (d - 2) * a


def as_floats(x: Tensor) -> Tensor:
    """Integers that are to be interpolated, in a type that holds them and their fractions."""
    if kind(x.dtype) == "b" or x.dtype.itemsize > 4:
        raise GraphkilnError(f"interpolation needs floats, or integers of up to 32 bits, not {x.dtype}; cast first")
    return x.astype(FLOAT32 if x.dtype.itemsize == 1 else FLOAT64)


def saturated(x: Tensor, dtype: DType) -> Tensor:
    low, high = extremes(dtype)
    return minimum(maximum(x, low), high).astype(dtype)


def _expect_one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise GraphkilnError(f"cannot resize with the {name} {value!r:.40}; use one of {', '.join(choices)}")


def resize(
    x: Tensor,
    size: Dim | Sequence[Dim] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_ceil",
) -> Tensor:
    """`x` is [batch, channels, *lengths]. The options have the names and meanings of ONNX's."""
    if (size is None) == (scale is None) or x.ndim < 3:
        raise GraphkilnError("resize takes [batch, channels, *lengths], and either a size or a scale")
    targets = enumerate(per_axis("the size or scale", scale if size is None else size, x.ndim - 2), 2)
    stretches = {a: Stretch.by(x, a, to) if size is None else Stretch.to(x.shape[a], as_dim(to)) for a, to in targets}
    return Sampler(mode, rounding).stretch_all(x, stretches, coordinates)
