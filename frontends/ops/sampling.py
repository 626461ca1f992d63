"""Reads images between their pixels, at positions that are data."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.basic import floor, like, maximum, minimum, positions, rint, rounds_once, take, where
from graphkiln.frontends.ops.convolution import channels_first
from graphkiln.frontends.ops.resampling import Sampler
from graphkiln.frontends.ops.windows import clamped, mirrored, reflected
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT64, compute_type, kind

Border: TypeAlias = Callable[[Tensor, Dim], Tensor] | None  # Where a position outside reads. With None, it is 0.
_FAR = 2.0**40  # Outside any image, and still safe to add to as an integer.


def weighted_pixels(
    x: Tensor, leading: Sequence[Tensor], places: Sequence[Tensor], mode: str, border: Border
) -> list[Tensor]:
    """The terms that add up to `x[*leading, *places]`, where `leading` are integers and `places` need not be.

    Any further axes of `x` come last. With its channels there, each corner is one run of memory.
    """
    lengths, terms = x.shape[len(leading) :], []
    widened = (..., *[None] * (len(lengths) - len(places)))
    for corner in itertools.product(*(_taps(at, mode) for at in places)):
        wanted = [at for at, _ in corner]
        read = list(map(border or clamped, wanted, lengths))
        term = take(x, *leading, *read)
        if mode != "nearest":
            term *= functools.reduce(operator.mul, (weight for _, weight in corner))[widened]
        inside = functools.reduce(operator.and_, map(operator.eq, wanted, read))
        terms.append(term if border else where(inside[widened], term, like(x, 0)))
    return terms


def interpolate(x: Tensor, leading: Sequence[Tensor], places: Sequence[Tensor], mode: str, border: Border) -> Tensor:
    return functools.reduce(operator.add, weighted_pixels(x, leading, places, mode, border))


def _taps(at: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    at = minimum(maximum(at, -_FAR), _FAR)
    if mode == "nearest":
        return [(rint(at).astype(INT64), like(at, 1))]
    return Sampler(mode, "floor").taps(floor(at).astype(INT64), at - floor(at))


@rounds_once
def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """`grid` is [batch, *lengths, axes]: places from -1 to 1, the last axis of `x` first."""
    if x.ndim < 3 or (grid.ndim, grid.shape[-1]) != (x.ndim, x.ndim - 2):
        raise GraphkilnError(f"{grid} is no grid of places in {x}")
    if mode != "nearest" and kind(x.dtype) != "f":
        raise GraphkilnError(f"{mode} interpolation needs floats, not {x.dtype}; cast first")
    grid = grid.astype(compute_type(grid.dtype)) if mode == "nearest" else like(x, grid)
    shifted = grid.reshape(x.shape[0], *grid.shape[1:]) + 1
    places = [
        shifted[..., -1 - a] * 0.5 * (n - 1) if align_corners else (shifted[..., -1 - a] * n - 1) * 0.5
        for a, n in enumerate(x.shape[2:])
    ]
    border = {"zeros": None, "border": clamped, "reflection": reflected if align_corners else mirrored}[padding]
    y = interpolate(x.transpose(0, *range(2, x.ndim), 1), [positions(places[0], 0)], places, mode, border)
    return channels_first(y)
