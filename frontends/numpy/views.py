"""The functions that give views. All are made of indexing, `transpose` and `reshape`, unless they are read-only."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.numpy.lengths import dim_of, length
from graphkiln.frontends.numpy.memory import Strides, View
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.numpy.rules import array, dims_of, is_weak, listed, require_equal, rule, rules, tensor
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.ops import arrays
from graphkiln.frontends.ops.windows import unfold
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims


def along(a: Any, axis: int, part: Any) -> Any:
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), part)]


@rule(np.transpose, view=True)
def transpose(a: Any, axes: Any = None) -> Any:
    a = array(a)
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise MismatchError(f"the axes {order} do not match an array of rank {a.ndim}")
    if order == tuple(range(a.ndim)):
        return a
    view = View(lambda x: x.transpose(order), lambda _, part: part.transpose(np.argsort(order).tolist()))
    return a.viewed(view, Strides.ANY, lambda real: real.transpose(order))


@rule(np.reshape, view=True)
def reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: bool | None = None) -> Any:
    a, shape = array(a), listed(newshape if shape is None else shape)
    if order == "F":
        return reshape(a.T, shape[::-1], copy=copy).T
    if order != "C":
        raise GraphkilnError("only C order and Fortran order are supported")
    a = a.copy() if copy else a
    real = a.real_array if recorder().is_known(*map(dim_of, shape)) else None
    target: Any = _inferred(a, shape if real is None else list(map(int, shape)))
    view = View(lambda x: x.reshape(target), lambda whole, part: part.reshape(whole.shape))
    if real is not None:
        shared = np.may_share_memory(real, real.reshape(target))
        return (
            a.viewed(view, a.layout, lambda real: real.reshape(target)) if shared else Tracer.of(real.reshape(target))
        )
    if [dim for dim in target if dim != 1] == [dim for dim in map(dim_of, a.shape) if dim != 1]:
        return a.viewed(view, a.layout)
    if a.layout is Strides.CONTIGUOUS:
        a.memory.reshaped = True
        return a.viewed(view, a.layout)
    return Tracer(a.memory.perhaps_shared(view.read(a.tensor)), a.layout)


def _inferred(a: Any, shape: list[Any]) -> list[dims.Dim]:
    target = list(map(dim_of, shape))
    complaint = f"np.reshape: cannot reshape an array of shape {tuple(map(dim_of, a.shape))} into {tuple(target)}"
    match [axis for axis, dim in enumerate(target) if isinstance(dim, int) and dim < 0]:
        case [axis]:
            rest = dims.product(target[:axis] + target[axis + 1 :])
            recorder().require(rest, "!=", 0, complaint)
            target[axis] = dim_of(a.size) // rest
        case [_, *_]:
            raise MismatchError(complaint)
    recorder().require(dim_of(a.size), "==", dims.product(target), complaint)
    return target


@rule(np.ravel, view=True)
def _ravel(a: Any, order: str = "C") -> Any:
    """It copies what is strided, where `reshape` need not."""
    if (flat := reshape(a, -1, order)).layout is Strides.CONTIGUOUS:
        flat.memory.reshaped = True
        return flat
    return flat.copy() if flat.real_array is not None else Tracer(flat.memory.perhaps_shared(flat.tensor))


@rule(np.squeeze, view=True)
def _squeeze(a: Any, axis: Any = None) -> Any:
    shape = array(a).shape
    gone = [each for each, n in enumerate(shape) if n == 1] if axis is None else normalize_axis_tuple(axis, len(shape))
    for each in gone:
        require_equal(shape[each], 1, "cannot squeeze out an axis whose length is not 1")
    return array(a)[(*(0 if each in gone else slice(None) for each in range(len(shape))), ...)] if shape else a


@rule(np.expand_dims, view=True)
def _expand_dims(a: Any, axis: Any) -> Any:
    rank = array(a).ndim + len(listed(axis))
    added = normalize_axis_tuple(axis, rank)
    return array(a)[(*(None if each in added else slice(None) for each in range(rank)), ...)]


def _permuting(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy finds the order itself, on an array whose axes are each as long as their own number."""
    return lambda a, *args, **kw: transpose(a, function(np.broadcast_to(0, range(a.ndim)), *args, **kw).shape)


@rule(np.flip, view=True)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@rule(np.rot90, view=True)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = np.swapaxes(_flip(m, second), first, second)
    return m


def _at_least(*paddings: tuple[Any, ...]) -> Callable[..., Any]:
    """`paddings` has the index for an array of each rank that is too low."""

    def padded(*arys: Any) -> Any:
        found = tuple(a[paddings[a.ndim]] if a.ndim < len(paddings) else a for a in map(array, arys))
        return found[0] if len(found) == 1 else found

    return padded


@rule(np.array_split, view=True)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ary = array(ary)
    if is_weak(indices_or_sections) or not np.ndim(array(indices_or_sections)):
        if (count := int(indices_or_sections)) <= 0:
            raise MismatchError("the number of sections must be positive")
        each, extra = divmod(ary.shape[axis], count)
        cuts = [part * each + length(dims.minimum(part, dim_of(extra))) for part in range(1, count)]
    else:
        cuts = list(indices_or_sections)
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@rule(np.split, view=True)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if np.ndim(array(indices_or_sections)) or (count := int(indices_or_sections)) <= 0:
        return _array_split(ary, indices_or_sections, axis)
    require_equal(ary.shape[axis] % count, 0, "np.split: the split does not result in an equal division")
    each = dim_of(ary.shape[axis] // count)
    return [_narrow(ary, normalize_axis_index(axis, ary.ndim), part * each, each) for part in range(count)]


def _narrow(a: Any, axis: int, start: dims.Dim, size: dims.Dim) -> Any:
    """A slice whose length is this very formula, so that equal parts are seen to be equal."""
    part = slice(start, start + size)
    view = View(lambda x: arrays.narrow(x, axis, start, size), lambda x, new: arrays.put_slice(x, axis, part, new))
    layout = a.layout if axis == 0 else min(a.layout, Strides.ORDERED)
    return a.viewed(view, layout, lambda real: along(real, axis, part))


# Read-only views


def _read_only(a: Any, read: Callable[[Tensor], Tensor], layout: Strides = Strides.ANY) -> Any:
    return array(a).viewed(View(read, None), layout)


@rule(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    target = dims_of(shape)
    return _read_only(array, lambda x: x.broadcast_to(target))


@rule(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    joint = math.prod((tensor(a, np.int8) for a in args[1:]), start=tensor(args[0], np.int8))
    shape = tuple(length(dim) for dim in joint.shape)
    given = [array(a) for a in args]
    return tuple(
        a if list(map(dim_of, a.shape)) == list(map(dim_of, shape)) else _broadcast_to(a, shape) for a in given
    )


@rule(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    (first, second), shift = normalize_axis_tuple((axis1, axis2), a.ndim), operator.index(offset)
    return _read_only(a, lambda x: arrays.diagonal(x, first, second, shift))


@rule(sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    windows = list(zip(axes, dims_of(window_shape), strict=True))

    def read(t: Tensor) -> Tensor:
        for each, taps in windows:
            recorder().require(taps, "<=", t.shape[each], "a window cannot be larger than the array")
            t = unfold(t, each, t.shape[each] - taps + 1, taps)
        return t

    return _read_only(x, read)


_ALL = slice(None)
rules(
    {
        np.swapaxes: _permuting(np.swapaxes),
        np.rollaxis: _permuting(np.rollaxis),
        np.moveaxis: _permuting(np.moveaxis),
        np.matrix_transpose: _permuting(np.matrix_transpose),
        np.linalg.matrix_transpose: _permuting(np.matrix_transpose),
        np.flipud: lambda m: m[::-1],
        np.fliplr: lambda m: m[:, ::-1],
        np.atleast_1d: _at_least((None,)),
        np.atleast_2d: _at_least((None, None), (None,)),
        np.atleast_3d: _at_least((None, None, None), (None, _ALL, None), (..., None)),
        np.hsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1)),
        np.vsplit: lambda ary, indices_or_sections: _split(ary[:, :], indices_or_sections),
        np.dsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2),
        getattr(np, "unstack", None): lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
    },
    view=True,
)
rules(
    {
        np.linalg.diagonal: lambda x, *, offset=0: _diagonal(x, offset, -2, -1),
        np.shape: lambda a: array(a).shape,
        np.ndim: lambda a: array(a).ndim,
        np.size: lambda a, axis=None: array(a).size if axis is None else array(a).shape[axis],
    }
)
