"""`gk.jit`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.compiling import compile
from graphkiln.frontends.numpy.outside import Surroundings
from graphkiln.frontends.numpy.recorder import ACTIVE
from graphkiln.frontends.numpy.standins import with_standins
from graphkiln.frontends.numpy.trace import TracedFunction, is_array, trace
from graphkiln.model import Model

P = ParamSpec("P")
R = TypeVar("R")

_RECENT = 1024  # How many exact signatures a function remembers. One that it forgot is matched by its conditions again.
_EXACT = {int, bool, str, type(None)}  # Equal values of one of these types are alike in every way.


class _Variant(NamedTuple):
    trace: TracedFunction
    model: Model
    inputs: list[str]
    surroundings: Surroundings


@overload
def jit(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def jit(
    *, device: str = ..., threads: int | None = ..., precision: str | None = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    device: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
) -> Any:
    """Compiles a function of NumPy arrays.

    It is traced once for each combination of the arrays' dtypes, their shapes past the leading axis, and the other
    arguments' values; and again for a new leading length only if the code depends on its value. Arrays that it reads
    from outside are constants, copied at that time. A changed attribute, global or closure variable means a new trace.
    """
    if function is None:
        return functools.partial(jit, device=device, threads=threads, precision=precision)
    variants: dict[Hashable, list[_Variant]] = {}
    recent: dict[Hashable, _Variant] = {}

    @needs_memory("compile the function")
    def variant_for(key: Hashable, arrays: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        alike = variants.setdefault((key, *((array.ndim, array.shape[1:]) for array in arrays)), [])
        for variant in alike:
            if variant.trace.fits(arrays) and variant.surroundings.unchanged():
                return variant
        surroundings, traced = Surroundings(function, (args, kwargs)), trace(function, args, kwargs)
        surroundings.forget_changed()
        model = compile(traced.graph, device, threads, precision=precision)
        alike.append(variant := _Variant(traced, model, [spec.name for spec in model.inputs], surroundings))
        del alike[:-_RECENT]
        return variant

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get():  # Part of a larger function that is being traced.
            return with_standins(function)(*args, **kwargs)
        arrays: list[Any] = []
        key = _signature(args, arrays), _signature(kwargs, arrays) if kwargs else None
        exact = key, *[(array.shape, array.flags.c_contiguous) for array in arrays]
        if (variant := recent.get(exact)) is None or not variant.surroundings.unchanged():
            if len(recent) >= _RECENT:
                recent.clear()
            variant = recent[exact] = variant_for(key, arrays, args, kwargs)
        return variant.trace.result_from(variant.model.run(dict(zip(variant.inputs, arrays, strict=True))))

    return call


def _signature(value: Any, arrays: list[Any]) -> tuple[Any, ...]:
    """What a trace depends on, apart from shapes. The arrays are collected on the way, in the order of the inputs."""
    if type(value) is np.ndarray:
        arrays.append(value)
        return (value.dtype,)
    if type(value) in _EXACT:
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *[_signature(item, arrays) for item in value]
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return type(value), factory, *[(key, _signature(item, arrays)) for key, item in value.items()]
    if isinstance(value, slice):  # Not hashable before Python 3.12.
        return slice, repr(value)
    if type(value) is float:  # 0.0 equals -0.0, and NaN equals nothing.
        return float, value.hex()
    if is_array(value):
        arrays.append(value)
        return value.dtype, type(value)
    try:
        hash(value)
    except TypeError:
        raise GraphkilnError(f"an argument of type {type(value).__name__} must be an array, or hashable") from None
    # Equal values can trace differently, if one has a field of 2 and the other of 2.0.
    return type(value), repr(value), value
