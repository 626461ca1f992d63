"""`gk.jit`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, overload

from graphkiln.compiling import compile
from graphkiln.frontends.numpy.trace import Output, is_array, map_leaves, trace
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.ir.errors import GraphkilnError
from graphkiln.model import Model

P = ParamSpec("P")
R = TypeVar("R")


@overload
def jit(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def jit(*, device: str = ..., threads: int | None = ...) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(function: Callable[..., Any] | None = None, /, *, device: str = "cpu", threads: int | None = None) -> Any:
    """Compiles a function of NumPy arrays.

    It is traced once for each combination of the arrays' dtypes and shapes and the other arguments' values. Arrays that
    it reads from outside are constants, copied at that time.
    """
    if function is None:
        return functools.partial(jit, device=device, threads=threads)
    compiled: dict[Hashable, tuple[Model, Any]] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        key = _signature((args, kwargs), arrays)
        if any(isinstance(array, Tracer) for array in arrays):  # Part of a larger function that is being traced.
            return function(*args, **kwargs)
        if key not in compiled:
            graph, result = trace(function, args, kwargs)
            compiled[key] = compile(graph, device, threads), result
        model, result = compiled[key]
        outputs = model.run({spec.name: array for spec, array in zip(model.inputs, arrays, strict=True)})
        return map_leaves(lambda leaf: _scalar_if_0d(outputs[leaf.name]) if isinstance(leaf, Output) else leaf, result)

    return call


def _scalar_if_0d(array: Any) -> Any:
    return array if array.ndim else array[()]


def _signature(value: Any, arrays: list[Any]) -> Hashable:
    """What a trace depends on. The arrays are collected on the way, in the order of the graph's inputs."""
    if is_array(value) or isinstance(value, Tracer):
        arrays.append(value)
        return value.dtype, value.shape
    if isinstance(value, dict):
        return dict, *((key, _signature(item, arrays)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return type(value), *(_signature(item, arrays) for item in value)
    try:
        hash(value)
    except TypeError:
        raise GraphkilnError(f"an argument of type {type(value).__name__} must be an array, or hashable") from None
    # Equal values can trace differently: 2 and 2.0, or 0.0 and -0.0, also as fields. And NaN equals nothing.
    return repr(type(value)), repr(value), None if isinstance(value, float) else value
