"""The stand-in for an array that a traced function is called with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from graphkiln.frontends.numpy.functions import FUNCTIONS, REDUCTIONS
from graphkiln.frontends.numpy.ufuncs import UFUNCS
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import INT64, DType
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.sizes import Sizes

_METHODS = (
    "all", "any", "argmax", "argmin", "astype", "clip", "copy", "cumsum", "dot", "max", "mean", "min", "prod", "ravel",
    "squeeze", "std", "sum", "swapaxes", "var",
)  # fmt: skip


class _Memory:
    """Stands for the memory that an array and its views would share, to notice a read that a write has outdated."""

    def __init__(self, writable: bool) -> None:
        self.writable, self.version = writable, 0


class Tracer(NDArrayOperatorsMixin):
    def __init__(self, tensor: Tensor, memory: _Memory, scalar: bool | None = None) -> None:
        """By default, a result with no axes stands for one of NumPy's immutable scalars."""
        self._scalar = not tensor.shape if scalar is None else scalar
        self._tensor, self._memory, self._version = tensor, memory, memory.version

    @classmethod
    def argument(cls, tensor: Tensor, scalar: bool) -> Tracer:
        return cls(tensor, _Memory(writable=False), scalar)

    @property
    def tensor(self) -> Tensor:
        if self._version != self._memory.version:
            raise GraphkilnError("this array shares memory with one that was changed in place; write `a = a + b`")
        return self._tensor

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return Sizes({}).shape(self._tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return np.copy(np.ravel(self))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _METHODS:
            return lambda *args, **kwargs: self.__array_function__(getattr(np, name), (), (self, *args), kwargs)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise GraphkilnError(f"ndarray.{name} is not supported")
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Tracer:
        part = self.tensor[_unwrap(key)]
        scalar = not part.shape and not any(item is ... for item in (key if isinstance(key, tuple) else [key]))
        return Tracer(part, _Memory(writable=True) if scalar else self._memory, scalar)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise GraphkilnError("assignment to a part of an array is not supported; use np.where or np.concatenate")

    def _needs_value(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise GraphkilnError(
            "this needs an array's value, which is not known while tracing; for a branch, use np.where"
        )

    __bool__ = __int__ = __float__ = __index__ = __round__ = __array__ = _needs_value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if method == "reduce" and ufunc in REDUCTIONS and out is None:
            return REDUCTIONS[ufunc](*inputs, **{"axis": 0, **options})
        if method != "__call__" or ufunc not in UFUNCS or options:
            name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
            raise GraphkilnError(f"np.{name}{''.join(f' with {key}=' for key in options)} is not supported")
        if out and isinstance(out[0], Tracer) and out[0]._scalar:  # `s += x` makes a new value.
            out = None
        values = [x if isinstance(x, Tracer) or type(x) in (int, float) else np.asarray(x) for x in inputs]
        loop = ufunc.resolve_dtypes((*(getattr(value, "dtype", type(value)) for value in values), None))
        if loop[-1].kind == "b" and loop[0].kind in "iu" and loop[0] != "uint64" and int in map(type, values):
            loop = (INT64, INT64, loop[-1])  # `uint8_array < 256` is allowed.
        builder = self._tensor._builder
        args = [
            value.tensor.astype(dtype) if isinstance(value, Tracer) else builder.constant(value, dtype)
            for value, dtype in zip(values, loop, strict=False)
        ]
        result = UFUNCS[ufunc](*args).astype(loop[-1])
        return Tracer(result, _Memory(writable=True)) if out is None else _overwrite(out[0], result)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise GraphkilnError(f"np.{function.__name__} is not supported")
        try:
            result = FUNCTIONS[function](*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()})
        except (ValueError, OverflowError) as error:
            raise GraphkilnError(f"np.{function.__name__}: {error}") from None
        except TypeError as error:
            detail = str(error).partition("() ")[2] or error
            raise GraphkilnError(f"np.{function.__name__} is not supported with these arguments: {detail}") from None
        if not isinstance(result, Tensor):
            return result
        if function is np.astype and not kwargs.get("copy", True) and result is self._tensor:
            return self
        memory = self._memory if function in _VIEWS else _Memory(writable=True)
        return Tracer(result, memory, scalar=False if function in _ARRAY_MAKERS and not self._scalar else None)


_VIEWS = {
    np.reshape,
    np.ravel,
    np.squeeze,
    np.expand_dims,
    np.transpose,
    np.swapaxes,
    np.moveaxis,
    np.flip,
    np.broadcast_to,
}

_ARRAY_MAKERS = {*_VIEWS, np.zeros_like, np.ones_like, np.copy, np.astype, np.where}  # Even with no axes.


def _overwrite(target: Any, value: Tensor) -> Tracer:
    """`target += x` and `out=target`."""
    if not isinstance(target, Tracer) or not target._memory.writable:
        raise GraphkilnError(
            "only an array that was computed from the arguments can be written; write `a = a + b` for `a += b`"
        )
    if not np.can_cast(value.dtype, target.dtype, "same_kind"):
        raise GraphkilnError(f"cannot write a {value.dtype} result to a {target.dtype} array")
    value = value.astype(target.dtype).broadcast_to(target.shape)
    target._memory.version += 1
    target._tensor, target._version = value, target._memory.version
    return target


def _unwrap(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value.tensor if isinstance(value, Tracer) else value
