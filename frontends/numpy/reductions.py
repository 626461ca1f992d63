"""Folds and running folds, a ufunc's `at`, and the statistics that are made of them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from graphkiln.frontends import ops
from graphkiln.frontends.numpy.indexing import combine_at
from graphkiln.frontends.numpy.pointwise import loop_of
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.numpy.rules import (
    array,
    inexact,
    require_equal,
    require_none,
    result_type,
    rule,
    rules,
    tensor,
)
from graphkiln.frontends.numpy.views import along
from graphkiln.frontends.ops import arrays, elementary
from graphkiln.frontends.ops.basic import bitcast
from graphkiln.frontends.ops.norms import variance
from graphkiln.frontends.slicing import with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, compute_type, kind
from graphkiln.ir.ops import Op, identity

_FOLDS: dict[np.ufunc, Op] = {
    np.add: Op.ADD,
    np.multiply: Op.MUL,
    np.minimum: Op.MIN,
    np.maximum: Op.MAX,
    np.logical_and: Op.MIN,
    np.logical_or: Op.MAX,
}


def _combiner(ufunc: np.ufunc, x: Tensor) -> Op:
    return arrays.combiner(x, _FOLDS[ufunc])


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None or (not rank and axis in (0, -1)):
        return tuple(range(rank))
    return normalize_axis_tuple(axis, rank)


def _not_empty(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        recorder().require(x.shape[axis], "!=", 0, "an empty axis has no minimum or maximum")
    return x


def _fold(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    dtype = ufunc.reduce(np.ones(1, array(a).dtype), dtype=dtype).dtype
    x = tensor(a, dtype).astype(compute_type(dtype))
    axes, combine = _axes(axis, x.ndim), _combiner(ufunc, x)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise MismatchError(f"to use `where`, np.{ufunc.__name__} needs `initial`")
        _not_empty(x, axes)
    if where is not True:
        x = ops.where(tensor(where).broadcast_to(x.shape), x, tensor(identity(combine, x.dtype), x.dtype))
    result = x.reduce(combine, axes, keepdims)
    return (result if initial is None else x.builder.compute(combine, result, tensor(initial, x.dtype))).astype(dtype)


def _running(ufunc: np.ufunc, a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    x = tensor(a, ufunc.accumulate(np.ones(1, array(a).dtype), dtype=dtype).dtype)
    return arrays.cumulative(x.reshape(-1) if axis is None or not x.ndim else x, _combiner(ufunc, x), axis or 0)


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    value = tensor(b, loop_of(ufunc, (a, array(b)))[-1])
    if kind(value.dtype) in "fs" and kind(a.dtype) not in "fs":
        raise TypeError(f"each step would round a {value.dtype} to {a.dtype}")
    combine_at(a, indices, value, _combiner(ufunc, value).value)


def _from_axis_0(function: Callable[..., Any], ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda array, axis=0, *args, **kwargs: function(ufunc, array, axis, *args, **kwargs)


def _cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    if axis is None and x.ndim > 1:
        raise MismatchError("an array with several axes needs `axis`")
    totals = _running(ufunc, x, axis, dtype)
    first = arrays.full_like(totals, ufunc.identity, with_axis(totals.shape, (axis or 0) % totals.ndim, 1))
    return ops.concat([first, totals], axis or 0) if include_initial else totals


def _extreme(ufunc: np.ufunc) -> Callable[..., Tensor]:
    """For the folds that take no dtype."""
    return lambda a, axis=None, **options: _fold(ufunc, a, axis, **options)


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def position(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        x = tensor(a)
        if axis is None:
            return position(x.reshape(-1), 0).reshape([1] * x.ndim if keepdims else [])
        return find(_not_empty(x, _axes(axis, x.ndim)), axis, keepdims)

    return position


# Statistics


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(a.shape[each] for each in _axes(axis, a.ndim))
    return np.sum(array(tensor(where).broadcast_to(a.tensor.shape)), axis, keepdims=keepdims)


def _widened(a: Any, dtype: Any) -> tuple[Any, Any]:
    """The array in the dtype to sum in, and that of the result."""
    a = inexact(a) if dtype is None else array(a).astype(dtype)
    return array(tensor(a, compute_type(a.dtype))), a.dtype


@rule(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    a, dtype = _widened(a, dtype)
    total = inexact(_fold(np.add, a, axis, keepdims=keepdims, where=where))
    return tensor(total / array(tensor(_count(a, axis, keepdims, where), total.dtype)), dtype)


@rule(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Tensor:
    a, dtype = _widened(a, dtype)
    centred = a - (array(_mean(a, axis, keepdims=True, where=where)) if mean is None else mean)
    freedom = tensor(_count(a, axis, keepdims, where) - (ddof if correction is None else correction))

    def total(squares: Tensor, _: Op) -> Tensor:
        return _fold(np.add, squares, axis, keepdims=keepdims, where=where)

    return variance(tensor(centred), freedom, total).astype(dtype)


@rule(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = array(a)
    if weights is None:
        mean = _mean(a, axis, keepdims=keepdims)
        scale = tensor(_count(a, axis, keepdims, True), mean.dtype)
    else:
        weights = array(weights)
        if weights.ndim != a.ndim:
            if weights.ndim != 1 or not isinstance(axis, int):
                raise TypeError("the weights must have the array's shape, or be a vector for one axis")
            require_equal(weights.size, a.shape[axis], "the weights must be as long as the axis")
            weights = weights[(slice(None), *[None] * (a.ndim - 1 - normalize_axis_index(axis, a.ndim)))]
            weights = np.broadcast_to(weights, a.shape)
        else:
            for pair in zip(weights.shape, a.shape, strict=True):
                require_equal(*pair, "the weights must have the array's shape")
        dtype = result_type(inexact(a), weights)
        scale = _fold(np.add, weights, axis, dtype, keepdims=keepdims)
        require_none(scale == 0, "the weights sum to zero")
        mean = _fold(np.add, np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / scale
    return (mean, scale.broadcast_to(mean.shape)) if returned else mean


@rule(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [array(tensor(part, FLOAT64)) for part in (m, y) if part is not None]
    x = np.concatenate([np.atleast_2d(part) if rowvar or part.ndim < 2 else part.T for part in parts])
    centred = x - x.mean(1, keepdims=True)
    freedom = np.maximum(array(x.shape[1] - (int(not bias) if ddof is None else ddof)), 0)
    return np.squeeze(centred @ centred.T / freedom)


@rule(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    if not (covariance := _cov(x, y, rowvar)).ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviation[:, None] / deviation, -1, 1)


@rule(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = array(y)
    if x is not None:
        x, after = array(x), y.ndim - 1 - normalize_axis_index(axis, y.ndim)
        dx = np.diff(x)[(slice(None), *[None] * after)] if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2.0, axis)


# Without NaN


def _without_nan(function: Callable[..., Any], fill: float) -> Callable[..., Any]:
    def skipping(a: Any, *args: Any, **kwargs: Any) -> Any:
        return function(np.where(np.isnan(a), fill, a) if kind(a.dtype) in "fs" else a, *args, **kwargs)

    return skipping


def _over_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *args, where=True, **kwargs: function(a, *args, where=~np.isnan(a) & where, **kwargs)


def _in_order(bits: Tensor) -> Tensor:
    """From the bits of floats to integers in the same order, and back."""
    return ops.where(bits < 0, bits ^ identity(Op.MIN, bits.dtype), bits)


def _nan_extreme(function: Callable[..., Any], combine: Op) -> Callable[..., Any]:
    """It takes one pass, over integers: the least and the greatest of those are the bits of NaNs."""

    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if kind(a.dtype) not in "fs":
            return function(a, axis, keepdims=keepdims)
        x = tensor(a, compute_type(a.dtype))
        bits = _in_order(elementary.bits_of(x))
        keys = ops.where(ops.isnan(x), identity(combine, bits.dtype), bits)
        return bitcast(_in_order(tensor(function(array(keys), axis, keepdims=keepdims))), x.dtype).astype(a.dtype)

    return extreme


def _nan_position(function: Callable[..., Any], fill: float) -> Callable[..., Any]:
    def position(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        require_none(np.isnan(a).all(axis), "a slice holds only NaN")
        return _without_nan(function, fill)(a, axis, keepdims=keepdims)

    return position


def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
    numbers = ~np.isnan(a)
    result = _var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=numbers)
    return ops.where(tensor(_count(a, axis, keepdims, numbers) > ddof), result, np.nan)


def _logsumexp(array: Any, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return elementary.logsumexp(tensor(array, loop_of(np.logaddexp, [array] * 2, dtype)[-1]), axis, keepdims)


def _parity(count: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda array, axis=0, dtype=None, **kw: count(np.add, tensor(array, BOOL), axis, INT64, **kw) & 1 == 1


rules({ufunc.reduce: _from_axis_0(_fold, ufunc) for ufunc in _FOLDS})
rules({ufunc.accumulate: _from_axis_0(_running, ufunc) for ufunc in _FOLDS})
rules({ufunc.at: partial(_at, ufunc) for ufunc in (np.add, np.multiply, np.minimum, np.maximum)})
rules(
    {
        np.subtract.at: lambda a, indices, b: _at(np.add, a, indices, -array(tensor(b, result_type(a, array(b))))),
        np.logaddexp.reduce: _logsumexp,
        np.logical_xor.reduce: _parity(_fold),
        np.logical_xor.accumulate: _parity(_running),
        np.fmin.reduce: lambda array, axis=0, dtype=None, **options: np.nanmin(array, axis, **options),
        np.fmax.reduce: lambda array, axis=0, dtype=None, **options: np.nanmax(array, axis, **options),
        np.sum: partial(_fold, np.add),
        np.prod: partial(_fold, np.multiply),
        **dict.fromkeys((np.min, np.amin), _extreme(np.minimum)),
        **dict.fromkeys((np.max, np.amax), _extreme(np.maximum)),
        np.all: _extreme(np.logical_and),
        np.any: _extreme(np.logical_or),
        np.argmin: _position(ops.argmin),
        np.argmax: _position(ops.argmax),
        np.cumsum: partial(_running, np.add),
        np.cumprod: partial(_running, np.multiply),
        getattr(np, "cumulative_sum", None): partial(_cumulative, np.add),
        getattr(np, "cumulative_prod", None): partial(_cumulative, np.multiply),
        np.std: lambda *args, **kwargs: ops.sqrt(_var(*args, **kwargs)),
        np.ptp: lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
        np.count_nonzero: lambda a, axis=None, *, keepdims=False: _fold(
            np.add, tensor(a, BOOL), axis, keepdims=keepdims
        ),
        np.nansum: _without_nan(np.sum, 0),
        np.nanprod: _without_nan(np.prod, 1),
        np.nancumsum: _without_nan(np.cumsum, 0),
        np.nancumprod: _without_nan(np.cumprod, 1),
        np.nanmin: _nan_extreme(np.min, Op.MIN),
        np.nanmax: _nan_extreme(np.max, Op.MAX),
        np.nanargmin: _nan_position(np.argmin, np.inf),
        np.nanargmax: _nan_position(np.argmax, -np.inf),
        np.nanmean: _over_numbers(_mean),
        np.nanvar: _nanvar,
        np.nanstd: lambda *args, **kwargs: ops.sqrt(_nanvar(*args, **kwargs)),
    }
)
