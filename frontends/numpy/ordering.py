"""Sorting, searching and counting."""

import math
from itertools import compress
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from graphkiln.frontends import ops
from graphkiln.frontends.numpy.creation import full
from graphkiln.frontends.numpy.lengths import dim_of
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.numpy.rules import (
    array,
    inexact,
    listed,
    promoted,
    require_equal,
    require_none,
    rule,
    rules,
    sample,
    tensor,
)
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.searching import searchsorted
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT64, INT64, compute_type, kind

_LONGEST_FLAGS = 1 << 20

# For each side, whether an entry of a sorted table comes before a value. NaN is the greatest value.
_PRECEDES = {
    "left": lambda entry, x: (entry < x) | (ops.isnan(x) & ~ops.isnan(entry)),
    "right": lambda entry, x: (entry <= x) | ops.isnan(x),
}


def _sorting(function: Any) -> Any:
    """Every `kind` gets the stable order."""

    def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
        found: Tensor = function(tensor(a).reshape(-1), 0) if axis is None else function(tensor(a), axis)
        return found

    return sort


def _partitioning(function: Any) -> Any:
    """About several elements, it sorts."""

    def partition(a: Any, kth: Any, axis: int | None = -1, kind: Any = None) -> Any:
        x, axis = (tensor(a).reshape(-1), 0) if axis is None else (tensor(a), normalize_axis_index(axis, a.ndim))
        size, places = x.shape[axis], list(map(dim_of, listed(kth)))
        for place in places:
            recorder().require(
                dims.maximum(place + 1, -place) * dims.minimum(size, 1), "<=", size, "kth is out of bounds"
            )
        if len(places) != 1 or (recorder().is_known(size) and not array(x).shape[axis]):
            return function(x, axis)
        order = arrays.partition(x, places[0] % size, axis)
        return arrays.take_along(x, order, axis) if function is arrays.sort else order

    return partition


@rule(np.lexsort)
def _lexsort(keys: Any, axis: int = -1) -> Tensor:
    first, *rest = map(tensor, keys)
    order = arrays.argsort(first, axis)
    for key in rest:
        for own, joint in zip(key.shape, first.shape, strict=True):
            recorder().require(own, "==", joint, "all keys must have one shape")
        order = arrays.take_along(order, arrays.argsort(arrays.take_along(key, order, axis), axis), axis)
    return order


@rule(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    if side not in ("left", "right") or array(a).ndim != 1:
        raise MismatchError("np.searchsorted needs a vector, and a side of 'left' or 'right'")
    table, x = promoted(array(a) if sorter is None else array(a)[sorter], array(v))
    return searchsorted(table, x, _PRECEDES[side])


@rule(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    side, edges = "left" if right else "right", array(bins)
    falling = tensor(np.any(edges[:1] > edges[-1:]))
    found = _searchsorted(ops.where(falling, tensor(edges)[::-1], tensor(edges)), x, side)
    return ops.where(falling, dim_of(edges.size) - found, found)


@rule(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    x, xp, fp = (array(tensor(each, FLOAT64)) for each in (x, xp, fp))
    require_equal(xp.size, fp.size, "xp and fp must have one length")
    low = np.maximum(array(_searchsorted(xp, x, "right")) - 1, 0)
    high = np.minimum(low + 1, xp.size - 1)
    inner = np.where(x == xp[low], fp[low], (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low]) + fp[low])
    inner = np.where(x > xp[-1], fp[-1] if right is None else right, inner)
    return tensor(np.where(x < xp[0], fp[0] if left is None else left, inner))


@rule(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, table = promoted(array(element), np.ravel(array(test_elements)))
    builder = x.builder

    def search() -> list[Tensor]:
        ordered = arrays.sort(table)
        place = _searchsorted(ordered, builder.inside(x))
        return [(place < table.shape[0]) & (ops.take(ops.pad(ordered, [(0, 1)]), place) == x)]

    if kind(x.dtype) not in "iu" or x.dtype == "uint64" or dims.at_most(dims.product(x.shape), _LONGEST_FLAGS // 256):
        (found,) = search()
    else:  # Integers that lie close together get a flag each.
        low, high = table.astype(INT64).min(), table.astype(INT64).max()
        close = (low <= high) & ((high - low).astype("uint64") < _LONGEST_FLAGS)
        length = builder.measure(ops.where(close, high - low + 1, 0))

        def look_up() -> list[Tensor]:
            flags = ops.scatter(arrays.full_like(close, False, [length + 1]), True, table.astype(INT64) - low)
            return [ops.take(flags, ops.minimum((x.astype(INT64) - low).astype("uint64"), length))]

        (found,) = builder.either(dims.minimum(length, 1), look_up, search)
    return ~found if invert else found


@rule(np.unique)
def _unique(ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    flat = tensor(np.ravel(ar))
    if return_index or return_inverse:
        firsts, members, counts = arrays.groups(flat, arrays.argsort(flat))
        extras = firsts, members.reshape(ar.tensor.shape), counts
        results = [ops.take(flat, firsts), *compress(extras, (return_index, return_inverse, return_counts))]
    else:
        results = [*compress(arrays.distinct(flat), (True, return_counts))]
    return tuple(results) if len(results) > 1 else results[0]


@rule(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Tensor:
    x = array(x).astype(INT64, casting="safe")
    if x.ndim != 1:
        raise MismatchError("np.bincount needs a vector")
    if weights is not None:
        require_equal(x.size, array(weights).size, "the weights must be as long as the values")
    needed = np.maximum(np.max(x, initial=-1) + 1, minlength)
    size = np.where(np.any(x < 0), -1, needed)  # A negative one fails the run.
    empty = recorder().is_known(dim_of(x.size)) and x.size == 0  # NumPy then gives integers, whatever the weights.
    updates = tensor(1) if weights is None or empty else tensor(weights, FLOAT64)
    zeros = arrays.full_like(updates, 0, [recorder().measure(tensor(size))])
    return ops.scatter(zeros, updates, tensor(x), combine="add")


def _merged_last(a: Any, axis: Any) -> tuple[Any, list[Any]]:
    """With the axes merged into the last one, and the shape that `keepdims` gives."""
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept = [each for each in range(a.ndim) if each not in axes]
    merged = a.transpose([*kept, *axes]).reshape([*(a.shape[k] for k in kept), math.prod(a.shape[k] for k in axes)])
    return merged, [1 if each in axes else size for each, size in enumerate(a.shape)]


@rule(np.median)
def _median(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Tensor:
    x, shape = _merged_last(inexact(a), axis)
    count, wide = dim_of(x.shape[-1]), compute_type(x.dtype)
    if recorder().is_known(count) and x.shape[-1] == 0:
        return tensor(full(shape if keepdims else x.shape[:-1], np.nan, x.dtype))
    both = arrays.sort(tensor(x), ranks=((count - 1) // 2, 2 - count % 2))
    low, high = (array(both[..., place]).astype(wide) for place in (0, 1 - count % 2))
    middle = np.where(np.isnan(x).any(-1), np.nan, np.where(low == high, low, (low + high) / 2))
    return tensor(middle.reshape(shape) if keepdims else middle, x.dtype)


@rule(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    if method != "linear":
        raise TypeError("the method must be 'linear'")
    dtype = np.quantile(sample(array(a)), sample(q)).dtype
    x, shape = _merged_last(array(a), axis)
    q, last = array(q).astype(FLOAT64), x.shape[-1] - 1
    require_none(~((q >= 0) & (q <= 1)), "quantiles must be between 0 and 1")
    place = array(q * last)
    below = array(np.floor(place)).astype(INT64)
    first: dims.Dim = 0
    above, ranks = np.minimum(below + 1, last), None
    if not q.ndim and not recorder().varies(tensor(below)):  # Two ranks take no sort.
        first = recorder().measure(tensor(np.clip(below, 0, last)))
        ranks = first, dims.minimum(2, dim_of(x.shape[-1]) - first)
    ordered = array(arrays.sort(tensor(x), ranks=ranks)).astype(dtype if kind(dtype) == "f" else FLOAT64)
    ordered = np.moveaxis(ordered, -1, 0)
    low, high = (ordered[array(tensor(each) - first)] for each in (below, above))
    share = array(place - below).astype(ordered.dtype)[(..., *[None] * (ordered.ndim - 1))]
    value = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    value = np.where(np.isnan(x).any(-1), np.nan, value)
    return tensor(value.reshape([*q.shape, *shape]) if keepdims else value, dtype)


@rule(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, **options: Any) -> Tensor:
    dtype = np.percentile(sample(array(a)), sample(q)).dtype
    share = np.true_divide(q if isinstance(q, int | float) else array(q), 100)
    return _quantile(a, share, axis, **options).astype(dtype)


rules(
    {
        np.sort: _sorting(arrays.sort),
        np.argsort: _sorting(arrays.argsort),
        np.partition: _partitioning(arrays.sort),
        np.argpartition: _partitioning(arrays.argsort),
    }
)
