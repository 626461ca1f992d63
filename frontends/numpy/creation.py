"""The functions that make an array from a shape or from data. With no traced argument, NumPy itself makes it."""

from typing import Any

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.numpy.lengths import dim_of, length
from graphkiln.frontends.numpy.memory import Strides
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.numpy.rules import (
    array,
    dims_of,
    is_weak,
    new,
    result_type,
    rule,
    rules,
    sample,
    size_of,
    tensor,
)
from graphkiln.frontends.numpy.traced import Traced
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT64, INT64

# A traced function gets a tracer from these whatever their arguments, so that it can write traced values to it.
MAKERS = {
    np.array, np.asarray, np.copy, np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like,
    np.full_like, np.arange, np.linspace, np.eye, np.identity, np.tri,
}  # fmt: skip


def _layout(order: str | None, source: Any = None) -> Strides:
    kept = order in (None, "K", "A") and (source is None or source.layout)
    return Strides.CONTIGUOUS if order == "C" or kept else Strides.ANY


@rule(np.array)
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: Any = False, ndmin: int = 0
) -> Any:
    a = object if isinstance(object, Tracer) else array(tensor(object, dtype))
    if copy or a.scalar or (dtype is not None and dtype != a.dtype):
        a = new(tensor(a, dtype), _layout(order, a))
    elif order == "F" or (order == "C" and a.layout < Strides.CONTIGUOUS):
        a = Tracer(a.memory.perhaps_shared(a.tensor), _layout(order))
    elif order == "C":
        a.memory.reshaped = True  # It is the same array only because of its layout.
    return a[(None,) * (ndmin - a.ndim)] if ndmin > a.ndim else a


@rule(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


@rule(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    return new(tensor(fill_value, dtype).broadcast_to(dims_of(shape)), _layout(order))


@rule(np.full_like)
def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", subok: Any = True, shape: Any = None
) -> Any:
    a = array(a)
    filled = full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    filled.layout = _layout(order, a)
    return filled


def _filled(value: int) -> Any:
    return lambda shape, dtype=None, order="C": full(shape, value, np.dtype(dtype), order)


def _filled_like(value: int) -> Any:
    return lambda a, *args, **kwargs: _full_like(a, value, *args, **kwargs)


def count_to(size: Any) -> Any:
    return new(recorder().arange(size_of(size)))


@rule(np.arange)
def _arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop, step = (0 if stop is None else start), (start if stop is None else stop), 1 if step is None else step
    if not all(map(_is_whole, (start, stop, step))) or step == 0:  # A count of floats depends on how they round.
        values = (x.value() if isinstance(x, Traced) else x for x in (start, stop, step))
        return Tracer.of(np.arange(*values, dtype=dtype))
    span = stop - start  # As in NumPy, it wraps in the bounds' own type.
    span = (span if is_weak(span) else span.astype(INT64)) * (1 if step > 0 else -1)
    reach = dim_of(span) if is_weak(span) else size_of(np.maximum(span, 0))
    count = dims.maximum(dims.ceil_div(reach, dim_of(abs(step))), 0)
    return tensor(count_to(length(count)) * step + start, INT64 if dtype is None else dtype)


def _is_whole(x: Any) -> bool:
    """NumPy counts in floats if a uint64 is among the bounds."""
    return isinstance(x, int) if is_weak(x) else isinstance(x, np.integer | np.ndarray) and np.can_cast(x.dtype, INT64)


@rule(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    natural = np.linspace(sample(start), sample(stop), 2).dtype
    start, stop = (new(tensor(x, natural)) for x in (start, stop))
    (count,), span = dims_of(num), stop - start
    num = length(count)
    steps = count_to(num).reshape(num, *[1] * span.ndim)
    values = steps.astype(natural) * (span / length(dims.maximum(count - 1 if endpoint else count, 1))) + start
    values = np.where((steps == num - 1) & (steps > 0), stop, values) if endpoint else values
    return tensor(np.floor(values) if dtype is not None and np.dtype(dtype).kind in "iu" else values, dtype)


def _offsets(rows: Any, columns: Any) -> Any:
    return count_to(rows if columns is None else columns) - count_to(rows)[:, None]


@rule(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise MismatchError("the indexing of np.meshgrid must be 'xy' or 'ij'")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [
        array(x).reshape([array(x).size if each == axis else 1 for each in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grid.copy() if copy else grid for grid in (grids if sparse else np.broadcast_arrays(*grids)))


@rule(np.vander)
def _vander(x: Any, N: Any = None, increasing: bool = False) -> Tensor:
    x = new(tensor(x, result_type(x, np.int64(0))))
    powers = [tensor(np.ones_like(x))[:, None]]
    for _ in range((len(x) if N is None else N) - 1):
        powers.append(powers[-1] * x.tensor[:, None])
    return ops.concat(powers if increasing else powers[::-1], 1)[:, : None if N is None else int(N)]


rules(
    {
        np.ascontiguousarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1),
        np.copy: lambda a, order="K", subok=False: _array(a, order=order),
        np.asfortranarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1),
        np.astype: lambda x, dtype, *, copy=True: array(x).astype(dtype, copy=copy),
        np.zeros: _filled(0),
        np.empty: _filled(0),
        np.ones: _filled(1),
        np.zeros_like: _filled_like(0),
        np.empty_like: _filled_like(0),
        np.ones_like: _filled_like(1),
        np.eye: lambda N, M=None, k=0, dtype=FLOAT64: tensor(_offsets(N, M) == k, np.dtype(dtype)),
        np.identity: lambda n, dtype=None: tensor(_offsets(n, n) == 0, np.dtype(dtype)),
        np.tri: lambda N, M=None, k=0, dtype=FLOAT64: tensor(_offsets(N, M) <= k, np.dtype(dtype)),
    }
)
