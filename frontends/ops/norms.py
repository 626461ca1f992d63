"""Vector norms and variance, and the normalisations that divide by them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from graphkiln.frontends.ops.basic import like, maximum, rounds_once, sqrt
from graphkiln.frontends.tensor import Axes, Operand, Tensor
from graphkiln.ir import dims
from graphkiln.ir.ops import Op

# Combines the elements that make up each vector. Those may be whole axes, a pool's windows, or what a mask selects.
Fold: TypeAlias = Callable[[Tensor, Op], Tensor]


def over(axis: Axes, keepdims: bool = False) -> Fold:
    return lambda x, combine: x.reduce(combine, axis, keepdims)


def vector_norm(x: Tensor, order: float, fold: Fold) -> Tensor:
    """An order of 0 counts the elements that are not 0."""
    if math.isinf(order):
        return fold(abs(x), Op.MAX if order > 0 else Op.MIN)
    if order == 0:
        return fold((x != 0).astype(x.dtype), Op.ADD)
    if order == 1:
        return fold(abs(x), Op.ADD)
    if order == 2:
        return sqrt(fold(x * x, Op.ADD))
    return fold(abs(x) ** order, Op.ADD) ** (1 / order)


def variance(centred: Tensor, freedom: Tensor, fold: Fold) -> Tensor:
    """Of values less their mean. `freedom` is their count less any correction, and counts as 0 if it is negative."""
    total = fold(centred * centred, Op.ADD)
    return total / maximum(like(total, freedom), 0)


def variance_and_mean(x: Tensor, axis: Axes, correction: float = 0) -> tuple[Tensor, Tensor]:
    """Both keep the axes. It takes two passes, because the mean of the squares less the squared mean would cancel."""
    mean, count = x.mean(axis, keepdims=True), dims.product(x.shape[each] for each in x.axes(axis))
    return variance(x - mean, like(x, count) - correction, over(axis, keepdims=True)), mean


def inverse_rms(x: Tensor, axis: Axes, eps: float) -> Tensor:
    """It keeps the axes. Of values less their mean, this is the inverse of their standard deviation."""
    return 1 / sqrt((x * x).mean(axis, keepdims=True) + eps)


def layer_statistics(x: Tensor, axis: Axes, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse of the standard deviation, which a layer norm gives beside its result."""
    mean = x.mean(axis, keepdims=True)
    return mean, inverse_rms(x - mean, axis, eps)


@rounds_once
def rms_norm(x: Tensor, scale: Operand | None = None, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
    y = x * inverse_rms(x, axis, eps)
    return y if scale is None else y * like(y, scale)


@rounds_once
def layer_norm(
    x: Tensor, scale: Operand | None = None, bias: Operand | None = None, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    y = rms_norm(x - x.mean(axis, keepdims=True), scale, axis, eps)
    return y if bias is None else y + like(y, bias)
