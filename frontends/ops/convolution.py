"""Convolutions as models write them, with channels first. The IR's `conv` has them last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.basic import concat, like, rounds_once
from graphkiln.frontends.tensor import Operand, Tensor, as_dim
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.ops import Op

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[Dim | tuple[Dim, Dim]]
_MAX_PHASES = 1 << 16


def per_axis(name: str, value: object, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank:
        raise GraphkilnError(f"{name} needs one entry for each of {rank} spatial axes, not {value!r:.60}")
    return values


def steps(name: str, value: object, rank: int) -> tuple[int, ...]:
    values = tuple(map(as_dim, per_axis(name, value, rank)))
    positive = [n for n in values if isinstance(n, int) and n > 0]
    if len(positive) < rank:
        raise GraphkilnError(f"{name} must be fixed and positive, not {value!r:.60}")
    return tuple(positive)


def pad_pairs(padding: Padding, rank: int) -> list[tuple[Dim, Dim]]:
    """What comes before and after each spatial axis."""
    entries = per_axis("padding", padding, rank)
    if any(isinstance(entry, Sequence) and len(entry) != 2 for entry in entries):
        raise GraphkilnError(f"padding takes a number or a pair (before, after) for each axis, not {padding!r:.60}")
    pairs = (entry if isinstance(entry, Sequence) else (entry, entry) for entry in entries)
    return [(as_dim(before), as_dim(after)) for before, after in pairs]


def window_count(length: Dim, taps: Dim, stride: int, dilation: int) -> Dim:
    """How many windows fit in a length that includes its padding. A run in which that is negative is refused."""
    return (length - (taps - 1) * dilation - 1) // stride + 1


@rounds_once
def conv(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`x` is [batch, channels, *lengths], and `weight` is [filters, channels / groups, *taps]. It pads with zeros."""
    w, (groups,) = like(x, weight), steps("groups", groups, 1)
    taps, rank = _taps(x, w, groups), x.ndim - 2
    strides, dilations = steps("stride", stride, rank), steps("dilation", dilation, rank)
    pads = pad_pairs(padding, rank)
    lengths = [window_count(x.shape[2 + a] + sum(pads[a], 0), taps[a], strides[a], dilations[a]) for a in range(rank)]
    y = _convolve(x, w.transpose(*range(2, x.ndim), 1, 0), lengths, strides, dilations, [p for p, _ in pads], groups)
    return channels_first(y if bias is None else y + like(x, bias).reshape(w.shape[0]))


@rounds_once
def conv_transpose(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is [channels, filters / groups, *taps]. `padding` is cut from the result, and `output_padding` added.

    Each position of the result meets only some of the taps, by its phase: its remainder by the stride. So the phases
    are ordinary convs of `x`, side by side in the channels, and nothing is multiplied by an inserted zero.
    """
    w, (groups,) = like(x, weight), steps("groups", groups, 1)
    taps, rank = _taps(x, w, groups), x.ndim - 2
    strides, dilations = steps("stride", stride, rank), steps("dilation", dilation, rank)
    pads = pad_pairs(padding, rank)
    if math.prod(strides) > _MAX_PHASES:
        raise GraphkilnError(
            f"the strides of a transposed convolution may multiply to {_MAX_PHASES}, not {list(strides)}"
        )
    extra, filters = list(map(as_dim, per_axis("output_padding", output_padding, rank))), w.shape[1]
    lengths = [
        (x.shape[2 + a] - 1) * strides[a] + (taps[a] - 1) * dilations[a] + 1 + extra[a] - sum(pads[a], 0)
        for a in range(rank)
    ]
    skipped = [pads[a][0] // strides[a] for a in range(rank)]
    starts = [pads[a][0] % strides[a] for a in range(rank)]
    frames = [dims.ceil_div(starts[a] + lengths[a], strides[a]) for a in range(rank)]
    shifts = None if bias is None else like(x, bias).reshape(groups, 1, filters)

    def phases(runs: Sequence[_Phases]) -> Tensor:
        """[batch, *frames, groups, *phases, filters]"""
        counts = [run.count for run in runs]
        width = groups * math.prod(counts) * filters
        if all(run.taps for run in runs):
            before = [(run.taps - 1) * run.dilation + run.lag - skip for run, skip in zip(runs, skipped, strict=True)]
            gaps = [run.dilation for run in runs]
            y = _convolve(x, _phase_weights(w, runs, groups), frames, [1] * rank, gaps, before, groups)
        else:
            y = x.builder.constant(0, x.dtype).broadcast_to([x.shape[0], *frames, width])
        y = y if shifts is None else y + concat([shifts] * math.prod(counts), 1).reshape(width)
        return y.reshape(x.shape[0], *frames, groups, *counts, filters)

    def joined(chosen: list[_Phases]) -> Tensor:
        a = len(chosen)
        if a == rank:
            return phases(chosen)
        return concat([joined([*chosen, run]) for run in _phase_runs(taps[a], strides[a], dilations[a])], rank + 2 + a)

    interleaved = (axis for a in range(rank) for axis in (1 + a, rank + 2 + a))
    y = joined([]).transpose(0, *interleaved, rank + 1, -1)
    y = y.reshape(x.shape[0], *(n * s for n, s in zip(frames, strides, strict=True)), groups * filters)
    shape = (x.shape[0], *lengths, groups * filters)
    return channels_first(x.builder.make(Op.SLICE, y, starts=(0, *starts, 0), steps=(1,) * x.ndim, shape=shape))


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same input positions, each through taps of its own."""

    members: tuple[range, ...]  # Each phase's taps.
    lag: int  # The first of them reads this many positions before the frame.
    dilation: int  # Each further one reads this many more.

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def taps(self) -> int:
        return len(self.members[0])


def _phase_runs(taps: int, stride: int, dilation: int) -> list[_Phases]:
    common = math.gcd(stride, dilation)
    period = stride // common
    members = dict.fromkeys(range(stride), range(0))
    members |= {tap * dilation % stride: range(tap, taps, period) for tap in range(min(period, taps))}
    runs = itertools.groupby(members.values(), lambda own: (len(own), own.start * dilation // stride))
    return [_Phases(tuple(run), lag, dilation // common) for (_, lag), run in runs]


def _phase_weights(w: Tensor, runs: Sequence[_Phases], groups: int) -> Tensor:
    """[*taps, channels / groups, groups * phases * filters], with the taps in the order in which they read."""
    rank, (channels, filters, *_) = len(runs), w.shape
    for a, run in enumerate(runs):
        parts = [w[(*[slice(None)] * (2 + 2 * a), None, slice(own.start, None, own.step))] for own in run.members]
        w = concat(parts, 2 + 2 * a)[(*[slice(None)] * (3 + 2 * a), slice(None, None, -1))]
    w = w.reshape(groups, channels // groups, *w.shape[1:])
    w = w.transpose(*range(4, 3 + 2 * rank, 2), 1, 0, *range(3, 3 + 2 * rank, 2), 2)
    return w.reshape(*w.shape[: rank + 1], groups * math.prod(run.count for run in runs) * filters)


def _taps(x: Tensor, w: Tensor, groups: int) -> tuple[int, ...]:
    if x.ndim < 3 or w.ndim != x.ndim:
        raise GraphkilnError(f"a convolution needs an input and weights of one rank, 3 or more, not {x} and {w}")
    if w.shape[0] % groups != 0:
        raise GraphkilnError(f"cannot split the weights {w} in {groups!r:.40} groups")
    return steps("the number of taps", w.shape[2:], x.ndim - 2)


def _convolve(
    x: Tensor,
    w: Tensor,
    lengths: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[Dim],
    groups: int,
) -> Tensor:
    """Takes channels first, and gives them last."""
    windows = {"strides": tuple(strides), "dilations": tuple(dilations), "pads": tuple(pads), "groups": groups}
    shape = (x.shape[0], *lengths, w.shape[-1])
    return x.builder.make(Op.CONV, x.transpose(0, *range(2, x.ndim), 1), w, **windows, shape=shape)


def channels_first(y: Tensor) -> Tensor:
    return y.transpose(0, -1, *range(1, y.ndim - 1))
