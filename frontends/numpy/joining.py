"""The functions that join, repeat, shift and pad arrays, or take their differences."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.numpy.creation import count_to
from graphkiln.frontends.numpy.lengths import dim_of, length
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.numpy.rules import array, dims_of, inexact, is_weak, listed, promoted, rule, rules, tensor
from graphkiln.frontends.numpy.traced import call, traced_in
from graphkiln.frontends.numpy.views import along
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.windows import mirrored
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL, INT64


@rule(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    parts = [array(part) for part in arrays]
    if dtype is not None:
        parts = [part.astype(dtype, casting=casting) for part in parts]
    return ops.concat([part.reshape(-1) if axis is None else part for part in promoted(*parts)], axis or 0)


@rule(np.stack)
def _stack(arrays: Any, axis: int = 0, **options: Any) -> Tensor:
    return _concatenate([np.expand_dims(array(part), axis) for part in arrays], axis, **options)


def _stacking(widen: Callable[[Any], Any], axis: int) -> Callable[..., Tensor]:
    def stack(tup: Any, **options: Any) -> Tensor:
        parts = [widen(array(part)) for part in tup]
        return _concatenate(parts, min(axis, parts[0].ndim - 1), **options)

    return stack


def _as_column(a: Any) -> Any:
    return np.atleast_2d(a).T if a.ndim < 2 else a


class Joiner:
    """The proxy of `np.r_` or `np.c_`, which hand NumPy's own code their operands."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not traced_in(items) or any(isinstance(item, str) for item in items):
            return self._real[key]
        parts = map(array, promoted(*(self._range(item) if type(item) is slice else item for item in items)))
        widen, axis = (np.atleast_1d, 0) if self._real is np.r_ else (_as_column, -1)
        return np.concatenate(list(map(widen, parts)), axis)

    @staticmethod
    def _range(item: slice) -> Any:
        start = 0 if item.start is None else item.start
        return np.r_[item] if isinstance(item.step, complex) else call(np.arange, start, item.stop, item.step)


@rule(np.block)
def _block(arrays: Any) -> Any:
    def depth(tree: Any) -> int:
        return 1 + depth(tree[0]) if isinstance(tree, list) else 0

    def rank(tree: Any) -> int:
        return max(map(rank, tree)) if isinstance(tree, list) else int(array(tree).ndim)

    def joined(tree: Any, levels: int) -> Any:
        if isinstance(tree, list) != bool(levels):
            raise MismatchError("the lists of np.block must all have one depth")
        if levels:
            return _concatenate([joined(item, levels - 1) for item in tree], -levels)
        return tensor(tree)[(None,) * (ndim - rank(tree))]

    ndim = max(rank(arrays), depth(arrays))
    return joined(arrays, depth(arrays))


@rule(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    arr, axis = (np.ravel(array(arr)), 0) if axis is None else (array(arr), axis)
    if not is_weak(obj):
        raise TypeError("it takes only one position, as an int")
    size, added = arr.shape[axis], tensor(values, arr.dtype)
    for left, right in ((-size, obj), (obj, size)):
        recorder().require(dim_of(left), "<=", dim_of(right), "the position is out of bounds")
    added = np.moveaxis(array(added[(None,) * (arr.ndim - added.ndim)]), 0, axis)
    shape = [added.shape[axis] if each == axis % arr.ndim else n for each, n in enumerate(arr.shape)]
    middle = tensor(added).broadcast_to(dims_of(shape))
    return _concatenate([along(arr, axis, slice(obj)), middle, along(arr, axis, slice(obj, None))], axis)


@rule(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x, axis = (tensor(a).reshape(-1), 0) if axis is None else (tensor(a), axis)
    if is_weak(repeats):
        return arrays.repeat(x, dims_of(repeats)[0], axis)
    if (counts := array(repeats).real_array) is not None:
        if counts.size == 1:
            return _repeat(a, counts.item(), axis) if x.ndim == array(a).ndim else _repeat(x, counts.item())
        return ops.take(x, np.repeat(np.arange(recorder().pin(x.shape[axis])), counts), axis=axis)
    each = tensor(array(repeats).astype(INT64, casting="safe")).broadcast_to([x.shape[axis]])
    total = recorder().measure(ops.where((each < 0).any(), -1, each.sum()))
    picks = np.searchsorted(array(each.cumsum(0)), count_to(length(total)), "right")
    return ops.take(x, tensor(picks), axis=axis)


@rule(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = tensor(a)
    if axis is None:
        return _roll(x.reshape(-1), sum(listed(shift)), 0).reshape(x.shape)
    shifts, axes = listed(shift), normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    for amount, each in zip(shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts), strict=False):
        if is_weak(amount) or not isinstance(amount, np.ndarray | np.generic) or array(amount).recorder is None:
            x = arrays.roll(x, dim_of(amount), each)
        else:
            size = length(x.shape[each])
            x = ops.take(x, tensor((count_to(size) - amount.astype(INT64)) % size), axis=each)
    return x


def _pairs(value: Any, rank: int) -> list[list[Any]]:
    """A (before, after) for each axis, by broadcasting."""
    rows = listed(value)
    rows = [listed(row) for row in rows] if isinstance(rows[0], tuple | list) or np.ndim(array(rows[0])) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise MismatchError(f"np.pad needs a number, a pair, or a pair for each of {rank} axes")
    return [[row[0], row[-1]] for row in rows] * (rank if len(rows) == 1 else 1)


@rule(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    x = tensor(array)
    if mode not in ("constant", "empty", "edge", "reflect", "symmetric", "wrap"):
        raise GraphkilnError(f"np.pad is not supported in the mode {mode!r}")
    for axis, (widths, fills) in enumerate(
        zip(_pairs(pad_width, x.ndim), _pairs(constant_values, x.ndim), strict=True)
    ):
        (before, after), rest = dims_of(widths), [0] * (x.ndim - axis - 1)
        if mode in ("constant", "empty"):
            for padding, fill in zip(((before, 0), (0, after)), fills, strict=True):
                x = ops.pad(x, [padding, *rest], value=tensor(fill).astype(x.dtype))
        elif (before, after) != (0, 0):
            recorder().require(x.shape[axis], "!=", 0, f"cannot extend an empty axis in the mode {mode!r}")
            if mode == "symmetric":
                at = recorder().arange(before + x.shape[axis] + after) - before
                x = ops.take(x, mirrored(at, x.shape[axis]), axis=axis)
            else:
                x = ops.pad(x, [(before, after), *rest], mode=mode)
    return x


def _triangle(upper: bool) -> Callable[..., Tensor]:
    def triangle(m: Any, k: Any = 0) -> Tensor:
        x = tensor(m)
        return arrays.triangle(x.broadcast_to(x.shape * 2) if x.ndim == 1 else x, tensor(k, INT64), upper=upper)

    return triangle


@rule(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if (v := array(v)).ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise MismatchError("np.diag needs a vector or a matrix")
    row, at = _pad(v, [(max(k, 0), max(-k, 0))]), count_to(v.size + abs(k))
    return ops.where(tensor(at - at[:, None] == k), row, tensor(0, v.dtype))


@rule(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a, axis = array(a), normalize_axis_index(axis, array(a).ndim)
    if n < 0:
        raise MismatchError("the order of np.diff cannot be negative")
    if n and (prepend is not None or append is not None):
        edge = dims_of([1 if each == axis else size for each, size in enumerate(a.shape)])
        parts = [tensor(part) for part in (prepend, a, append) if part is not None]
        a = array(_concatenate([part if part.ndim else part.broadcast_to(edge) for part in parts], axis))
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@rule(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = inexact(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if any(array(spacing).ndim for spacing in spacings):
        raise TypeError("it takes only even spacings")
    slopes = []
    for each, spacing in zip(axes, spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes), strict=True):
        recorder().require(2, "<=", dim_of(f.shape[each]), "a gradient needs two elements or more")
        first, last = (_diff(along(f, each, part), 1, each) / spacing for part in (slice(2), slice(-2, None)))
        inner = (along(f, each, slice(2, None)) - along(f, each, slice(-2))) / (2.0 * spacing)
        slopes.append(_concatenate([first, inner, last], each).astype(f.dtype).reshape(f.tensor.shape))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


rules(
    {
        np.hstack: _stacking(np.atleast_1d, 1),
        np.vstack: _stacking(np.atleast_2d, 0),
        np.dstack: _stacking(np.atleast_3d, 2),
        np.column_stack: _stacking(_as_column, 1),
        np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
        np.tile: lambda A, reps: arrays.tile(tensor(A), dims_of(reps)),
        np.tril: _triangle(upper=False),
        np.triu: _triangle(upper=True),
        np.diagflat: lambda v, k=0: _diag(np.ravel(array(v)), k),
        np.ediff1d: lambda ary: _diff(np.ravel(ary)),
    }
)
