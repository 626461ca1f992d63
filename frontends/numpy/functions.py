"""NumPy's functions, over tensors. Each takes the arguments of its namesake that we support, under the same names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from graphkiln.frontends import ops
from graphkiln.frontends.numpy.ufuncs import UFUNCS
from graphkiln.frontends.ops.basic import builder_of
from graphkiln.frontends.tensor import Axes, Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT64, Array, DType, compute_type, extremes, kind
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.sizes import Sizes


def _stand_in(a: Tensor) -> Array:
    """An array of the same type that takes no memory, on which NumPy can work out a shape or a dtype."""
    return np.broadcast_to(np.zeros((), a.dtype), Sizes({}).shape(a.shape))


def _summed(a: Tensor, dtype: DTypeLike | None) -> Tensor:
    return a.astype(np.zeros(0, a.dtype).sum(dtype=dtype).dtype)


def _averaged(a: Tensor, dtype: DTypeLike | None) -> Tensor:
    return a.astype(dtype or (a.dtype if kind(a.dtype) in "fs" else FLOAT64))


def _not_empty(a: Tensor, axis: Axes) -> Tensor:
    if any(a.shape[each] == 0 for each in a._axes(axis)):
        raise GraphkilnError("an empty axis has no minimum or maximum")
    return a


def _var(
    a: Tensor, axis: Axes = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    a = _averaged(a, dtype)
    wide = a.astype(compute_type(a.dtype))
    centred = wide - wide.mean(axis, keepdims=True)
    count = Sizes({})(dims.product(a.shape[each] for each in a._axes(axis)))
    return ((centred * centred).sum(axis, keepdims) / max(count - ddof, 0)).astype(a.dtype)


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def rule(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        if axis is None:
            return rule(a.reshape(-1), 0).reshape([1] * a.ndim * keepdims)
        return find(_not_empty(a, axis), axis, keepdims)

    return rule


def _cumsum(a: Tensor, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    return _summed(a.reshape(-1) if axis is None else a, dtype).cumsum(axis or 0)


def _reshaping(function: Callable[..., Array]) -> Callable[..., Tensor]:
    """For a function that only changes the shape."""

    def rule(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if any(isinstance(value, str) and value != "C" for value in (*args, *kwargs.values())):
            raise GraphkilnError("only C order is supported")
        return a.reshape(function(_stand_in(a), *args, **kwargs).shape)

    return rule


def _moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    numbered = np.broadcast_to(0, range(a.ndim))  # Each axis is as long as its own number.
    return a.transpose(np.moveaxis(numbered, source, destination).shape)


def _flip(m: Tensor, axis: Axes = None) -> Tensor:
    return m[tuple(slice(None, None, -1 if each in m._axes(axis) else 1) for each in range(m.ndim))]


def _promoted(values: Sequence[Any]) -> list[Any]:
    arrays = [value if isinstance(value, Tensor | int | float) else np.asarray(value) for value in values]
    dtype: DType = np.result_type(*(getattr(value, "dtype", value) for value in arrays))
    return [value.astype(dtype) if isinstance(value, Tensor) else np.asarray(value).astype(dtype) for value in arrays]


def _where(condition: Any, x: Any, y: Any) -> Tensor:
    truth = condition.astype(bool) if isinstance(condition, Tensor) else np.asarray(condition, bool)
    return ops.where(truth, *_promoted([x, y]))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    limits = [(ops.maximum, a_min), (ops.maximum, min), (ops.minimum, a_max), (ops.minimum, max)]
    limits = [(limit, bound) for limit, bound in limits if bound is not None]
    if isinstance(a, Tensor) and kind(a.dtype) in "iu":  # NumPy ignores a bound that the type cannot reach.
        low, high = extremes(a.dtype)
        limits = [(f, b) for f, b in limits if type(b) is not int or (b >= low if f is ops.maximum else b <= high)]
    a, *bounds = _promoted([a, *(bound for _, bound in limits)])
    for (limit, _), bound in zip(limits, bounds, strict=True):
        a = limit(a, bound)
    return a


def _dot(a: Any, b: Any) -> Any:
    a, b = _promoted([a, b])
    if b.ndim > 2:
        raise GraphkilnError("dot of more than two axes is not supported; use matmul")
    return UFUNCS[np.matmul if a.ndim and b.ndim else np.multiply](*(builder_of([a, b])._lift([a, b])))


def _stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    expand = _reshaping(np.expand_dims)
    return ops.concat(
        [expand(a, axis) if isinstance(a, Tensor) else np.expand_dims(a, axis) for a in _promoted(arrays)], axis
    )


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: lambda a, axis=None, dtype=None, *, keepdims=False: _summed(a, dtype).sum(axis, keepdims),
    np.prod: lambda a, axis=None, dtype=None, *, keepdims=False: _summed(a, dtype).prod(axis, keepdims),
    np.mean: lambda a, axis=None, dtype=None, *, keepdims=False: _averaged(a, dtype).mean(axis, keepdims),
    **dict.fromkeys((np.min, np.amin), lambda a, axis=None, *, keepdims=False: _not_empty(a, axis).min(axis, keepdims)),
    **dict.fromkeys((np.max, np.amax), lambda a, axis=None, *, keepdims=False: _not_empty(a, axis).max(axis, keepdims)),
    np.any: lambda a, axis=None, *, keepdims=False: a.any(axis, keepdims),
    np.all: lambda a, axis=None, *, keepdims=False: a.all(axis, keepdims),
    np.var: _var,
    np.std: lambda *args, **kwargs: ops.sqrt(_var(*args, **kwargs)),
    np.argmin: _position(ops.argmin),
    np.argmax: _position(ops.argmax),
    np.cumsum: _cumsum,
    np.where: _where,
    np.clip: _clip,
    np.dot: _dot,
    np.concatenate: lambda arrays, axis=0: ops.concat(_promoted(arrays), axis),
    np.stack: _stack,
    **{function: _reshaping(function) for function in (np.reshape, np.squeeze, np.expand_dims)},
    np.ravel: lambda a: a.reshape(-1),
    np.transpose: lambda a, axes=None: a.transpose(() if axes is None else axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.moveaxis: _moveaxis,
    np.flip: _flip,
    np.broadcast_to: lambda array, shape: array.broadcast_to(np.broadcast_shapes(shape)),
    np.astype: lambda x, dtype, *, copy=True: x.astype(dtype),
    np.copy: lambda a: a,
    np.zeros_like: lambda a, dtype=None: a._builder.constant(0, dtype or a.dtype).broadcast_to(a.shape),
    np.ones_like: lambda a, dtype=None: a._builder.constant(1, dtype or a.dtype).broadcast_to(a.shape),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
}

# The function that each ufunc's `reduce` amounts to.
REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
