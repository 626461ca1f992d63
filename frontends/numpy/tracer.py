"""The proxy of an array in a traced function."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.numpy.lengths import length
from graphkiln.frontends.numpy.memory import Memory, Strides, View, constant
from graphkiln.frontends.numpy.recorder import Recorder, UnknownValueError, recorder
from graphkiln.frontends.numpy.traced import Traced, call, on_value
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import Array, DType

# Those that take the arguments of the function with their name.
_METHODS = {
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "cumprod", "cumsum",
    "diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "put", "ravel", "repeat", "round", "searchsorted",
    "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
}  # fmt: skip


class Tracer(Traced, NDArrayOperatorsMixin):
    """A chain of views on a memory. While that memory holds a real array, the tracer may have its own view of it."""

    __slots__ = "_read", "_real", "layout", "memory", "scalar", "views"

    def __init__(self, memory: Memory, layout: Strides = Strides.CONTIGUOUS, *, scalar: bool = False) -> None:
        """`scalar` makes it one of NumPy's immutable scalars."""
        self.memory, self.layout, self.scalar = memory, layout, scalar
        self.views: tuple[View, ...] = ()
        self._real = memory.content if isinstance(memory.content, np.ndarray) else None
        self._read: tuple[Tensor, Tensor] | None = None  # The memory's value at the last read, and the result.

    @staticmethod
    def of(array: Array, *, local: bool = True) -> Tracer:
        return Tracer(Memory(array, local=local), Strides.of(array))

    def viewed(self, view: View, layout: Strides, real: Callable[[Any], Any] | None = None) -> Tracer:
        """`real` takes the same view of a real array."""
        part = Tracer(Memory(self.tensor) if self.scalar else self.memory, layout)
        part.views = (*self.views, view)
        part._real = real(self.real_array) if real and self.real_array is not None else None
        if part._real is None:
            part._remember(view.read(self.tensor))  # Now, so that an error comes from this line.
        else:
            part.layout = Strides.of(part._real)
        return part

    def write(self, value: Tensor) -> None:
        if self.scalar:
            raise GraphkilnError("a NumPy scalar cannot be written")
        self.memory.write(self.views, value.astype(self.dtype).broadcast_to(self.tensor.shape))

    @property
    def real_array(self) -> Array | None:
        return self._real if isinstance(self.memory.content, np.ndarray) else None

    @property
    def tensor(self) -> Tensor:
        if (real := self.real_array) is not None:
            return constant(real)
        if self._read and self._read[0] is self.memory.content:
            tensor = self._read[1]
        else:
            tensor = self.memory.read()
            for view in self.views:
                tensor = view.read(tensor)
        owner = tensor.builder
        assert isinstance(owner, Recorder)
        return self._remember(tensor.reshape([owner.resolve(dim) for dim in tensor.shape]))

    def _remember(self, tensor: Tensor) -> Tensor:
        if isinstance(self.memory.content, Tensor):
            self._read = self.memory.content, tensor
        return tensor

    @property
    def recorder(self) -> Recorder | None:
        if self.real_array is not None:
            return None
        content = self.memory.content
        return content.builder if isinstance(content, Tensor) else recorder()  # type: ignore[return-value]

    def value(self) -> Any:
        if (owner := self.recorder) is None:
            return self.real_array
        array = owner.evaluate(self.tensor)
        return array[()] if self.scalar else array

    # What follows is the interface of np.ndarray.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.dtype.type if self.scalar else np.ndarray

    @property
    def dtype(self) -> DType:
        content = self.memory.content
        return (self.memory.read() if content is None else content).dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        if self._real is not None:
            return self._real.shape
        return tuple(length(dim, self.recorder) for dim in self.tensor.shape)

    @shape.setter
    def shape(self, _shape: Any) -> None:
        raise GraphkilnError("a traced array's shape cannot be assigned; use reshape")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T, mT = property(np.transpose), property(np.matrix_transpose)
    real, imag = property(np.real), property(np.imag)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: Any = "C") -> Any:
        return self if self.scalar else np.copy(self, order)

    def flatten(self, order: Any = "C") -> Any:
        return np.copy(np.ravel(self, order))

    def astype(self, dtype: Any, order: Any = "K", casting: Any = "unsafe", *, copy: bool = True) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise GraphkilnError(f"cannot cast {self.dtype} to {np.dtype(dtype)} under the rule {casting!r}")
        converted = call(np.array, self, dtype, copy=copy or None, order=order)
        return converted[()] if self.scalar else converted

    def clip(self, *bounds: Any, **options: Any) -> Any:
        return call(np.ndarray.clip, self, *bounds, **options)

    def conjugate(self) -> Any:
        return self

    conj = conjugate

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self[...] = np.partition(self, kth, operator.index(axis))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(call, getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        try:
            found = getattr(self.value(), name)
        except UnknownValueError:
            raise GraphkilnError(f"ndarray.{name} is not supported on a traced array") from None
        return partial(call, getattr(np.ndarray, name), self) if callable(found) and not self.scalar else found

    def __repr__(self) -> str:
        if (owner := self.recorder) is None:
            return repr(self.real_array)
        return owner.with_values(f"<traced {self.dtype} array of shape {self.tensor.shape}>")

    def __format__(self, spec: str) -> str:
        try:
            return format(self.value(), spec)
        except UnknownValueError:
            if spec:
                raise
            return repr(self)

    def __str__(self) -> str:
        return format(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        call(operator.setitem, self, key, value)

    def __pow__(self, exponent: Any) -> Any:
        return np.square(self) if type(exponent) is int and exponent == 2 else np.power(self, exponent)  # For bools.

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, _memo: Any) -> Any:
        return self.copy("K")

    __contains__, __hash__ = map(on_value, (operator.contains, hash))
