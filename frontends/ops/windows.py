"""Padding, and what is computed over sliding windows: pools and the short-time Fourier transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.arrays import narrow
from graphkiln.frontends.ops.basic import concat, like, maximum, minimum, rounds_once, take
from graphkiln.frontends.ops.convolution import Padding, PerAxis, pad_pairs, steps, window_count
from graphkiln.frontends.ops.fourier import roots_of_unity
from graphkiln.frontends.slicing import with_axis
from graphkiln.frontends.tensor import Operand, Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.dtypes import extremes, kind
from graphkiln.ir.ops import Op

_MANY_TAPS = 16
_PASS_COST = 4  # Of storing a pool's result for another to read, in taps.


def _wrapped(at: Tensor, period: Dim) -> Tensor:
    return at - at // period * period


def clamped(at: Tensor, length: Dim) -> Tensor:
    return minimum(maximum(at, 0), length - 1)


def reflected(at: Tensor, length: Dim) -> Tensor:
    """About the first and the last element."""
    return abs(_wrapped(at + (length - 1), dims.maximum(2 * length - 2, 1)) - (length - 1))


def mirrored(at: Tensor, length: Dim) -> Tensor:
    """About the two ends, so that the first and the last element repeat."""
    turn = _wrapped(at, 2 * length)
    return minimum(turn, -turn + (2 * length - 1))


# Where each mode reads a position that may lie outside a length.
_SOURCES: dict[str, Callable[[Tensor, Dim], Tensor]] = {"edge": clamped, "reflect": reflected, "wrap": _wrapped}


def pad(x: Tensor, padding: Sequence[Dim | tuple[Dim, Dim]], *, mode: str = "constant", value: Operand = 0) -> Tensor:
    """`padding` has a number or a pair (before, after) for each of the last axes. A negative amount crops."""
    if mode not in ("constant", *_SOURCES):
        raise GraphkilnError(f"cannot pad in mode {mode!r:.40}; use one of constant, {', '.join(_SOURCES)}")
    if not isinstance(padding, Sequence) or len(padding) > x.ndim:
        raise GraphkilnError(f"padding must be a list with at most an entry for each axis of {x}, not {padding!r:.60}")
    for axis, (before, after) in enumerate(pad_pairs(padding, len(padding)), x.ndim - len(padding)):
        length, added = x.shape[axis] + before + after, (dims.maximum(before, 0), dims.maximum(after, 0))
        if mode == "constant":
            fill = like(x, value).reshape(())
            head, tail = ([fill.broadcast_to(with_axis(x.shape, axis, n))] if n != 0 else [] for n in added)
            x = narrow(concat([*head, x, *tail], axis), axis, added[0] - before, length)
        else:
            x = narrow(x, axis, added[0] - before, length - sum(added, 0))
            if added != (0, 0):
                x = take(x, _SOURCES[mode](x.builder.arange(length) - added[0], x.shape[axis]), axis=axis)
    return x


def _windows(x: Tensor, axis: int, count: Dim, taps: Dim, stride: int, dilation: int = 1) -> Tensor:
    shape = with_axis(x.shape, axis, count, taps)
    return x.builder.make(Op.WINDOWS, x, axis=axis, stride=stride, dilation=dilation, shape=shape)


def unfold(x: Tensor, axis: int, count: Dim, taps: Dim, stride: int = 1) -> Tensor:
    """`axis` counts the windows, and their taps are a new last axis."""
    windows = _windows(x, axis, count, taps, stride)
    return windows.transpose(*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1)


@dataclass(frozen=True)
class Pooling:
    """The windows over the spatial axes of a tensor."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Sequence[tuple[Dim, Dim]]
    ceil_mode: bool  # A last window may hang over the end of the padding, if it starts before that padding.
    lenient: bool = False  # So may the only one, by less than a stride, as in onnxruntime.

    @staticmethod
    def over(
        x: Tensor, size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
    ) -> Pooling:
        rank = x.ndim - 2
        if rank < 1:
            raise GraphkilnError(f"a pool needs [batch, channels, *lengths], not {x}")
        taps, dilations = steps("the window's size", size, rank), steps("dilation", dilation, rank)
        strides = taps if stride is None else steps("stride", stride, rank)
        return Pooling(taps, strides, dilations, pad_pairs(padding, rank), ceil_mode)

    @property
    def tap_axes(self) -> range:
        return range(3, 2 + 2 * len(self.taps), 2)

    def windows(self, x: Tensor, fill: Operand) -> Tensor:
        """[batch, channels, count, taps, count, taps, ...], without any last taps that are never inside the input."""
        shapes, padding = [], []
        for a, (length, (before, after)) in enumerate(zip(x.shape[2:], self.pads, strict=True)):
            taps: Dim = self.taps[a]
            if self.taps[a] > _MANY_TAPS:
                taps = dims.minimum(taps, dims.maximum(dims.ceil_div(before + length, self.dilations[a]), 1))
            shapes.append((self._count(a, length), taps))
            after += self._overhang(a, length) - (self.taps[a] - taps) * self.dilations[a]
            padding.append((before, dims.maximum(after, 0) if taps != self.taps[a] else after))
        x = pad(x, padding, value=fill)
        for a, shape in enumerate(shapes):
            x = _windows(x, 2 + 2 * a, *shape, self.strides[a], self.dilations[a])
        return x

    def max(self, x: Tensor) -> Tensor:
        for pool in self._passes():
            x = pool.windows(x, extremes(x.dtype)[0]).max(self.tap_axes)
        return x

    def sum(self, x: Tensor) -> Tensor:
        for pool in self._passes():
            x = pool.windows(x, 0).sum(self.tap_axes)
        return x

    def _passes(self) -> list[Pooling]:
        """Large windows that overlap are folded along one axis at a time, the last while the tensor is smallest."""
        axes = range(len(self.taps))
        if math.prod(self.taps) <= sum((self.taps[a] + _PASS_COST) * math.prod(self.strides[a + 1 :]) for a in axes):
            return [self]

        def only(a: int, values: Sequence[Any], otherwise: Any = 1) -> tuple[Any, ...]:
            return tuple(values[a] if each == a else otherwise for each in axes)

        def along(a: int) -> Pooling:
            taps, strides, dilations = only(a, self.taps), only(a, self.strides), only(a, self.dilations)
            return replace(self, taps=taps, strides=strides, dilations=dilations, pads=only(a, self.pads, (0, 0)))

        return [along(a) for a in axes]

    def mean(self, x: Tensor, count_include_pad: bool) -> Tensor:
        divisor = like(x, 1)
        for a, (length, (before, after)) in enumerate(zip(x.shape[2:], self.pads, strict=True)):
            low, high = (0, before + length + after) if count_include_pad else (before, before + length)
            if (low, high) == (0, before + length + after + self._overhang(a, length)):
                divisor = divisor * self.taps[a]
                continue
            starts = x.builder.arange(self._count(a, length)) * self.strides[a]
            at = starts[:, None] + x.builder.arange(self.taps[a]) * self.dilations[a]
            counted = ((at >= low) & (at < high)).astype(x.dtype).sum(1)
            divisor = divisor * counted.reshape(*counted.shape, *[1] * (x.ndim - 3 - a))
        return self.sum(x) / divisor

    def _overhang(self, a: int, length: Dim) -> Dim:
        if self.ceil_mode:
            return self.strides[a] - 1
        lacking = (self.taps[a] - 1) * self.dilations[a] + 1 - sum(self.pads[a], length)
        return dims.minimum(dims.maximum(lacking, 0), self.strides[a] - 1) if self.lenient else 0

    def _count(self, a: int, length: Dim) -> Dim:
        (before, after), stride = self.pads[a], self.strides[a]
        padded = before + length + after + self._overhang(a, length)
        count = window_count(padded, self.taps[a], stride, self.dilations[a])
        return dims.minimum(count, dims.ceil_div(before + length, stride)) if self.ceil_mode else count


def max_pool(
    x: Tensor,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`x` is [batch, channels, *lengths]. By default the stride is the size."""
    return Pooling.over(x, size, stride, padding, dilation, ceil_mode).max(x)


@rounds_once
def avg_pool(
    x: Tensor,
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """What hangs over the padding in `ceil_mode` is never counted."""
    return Pooling.over(x, size, stride, padding, dilation, ceil_mode).mean(x, count_include_pad)


@rounds_once
def stft(x: Tensor, size: Dim, hop: Dim, window: Operand | None = None, *, onesided: bool = True) -> Tensor:
    """From [..., samples] to [..., frames, bins, 2], the real and imaginary parts. It does not pad."""
    hop, size = hop if isinstance(hop, Poly) else steps("the hop", hop, 1)[0], as_dim(size)
    if x.ndim < 1 or kind(x.dtype) != "f" or dims.at_most(size, 0):
        raise GraphkilnError(f"an STFT needs a signal of floats and a positive size, not {x} and {size}")
    count, bins = dims.maximum((x.shape[-1] - size) // hop + 1, 0), size // 2 + 1 if onesided else size
    basis = roots_of_unity(x, size, bins, size).reshape(size, 2 * bins)
    basis = basis if window is None else basis * like(x, window).reshape(size, 1)
    if isinstance(hop, int):
        frames = _windows(x, x.ndim - 1, count, size, hop)
    else:
        x.builder.assume(1, "<=", hop, "a positive step between its frames, not {1}")
        frames = take(x, x.builder.arange(count)[:, None] * hop + x.builder.arange(size), axis=-1)
    return (frames @ basis).reshape(*x.shape[:-1], count, bins, 2)
