"""`gk.jit`."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from graphkiln.base.digest import digest, digest_array
from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.compiling import compile
from graphkiln.frontends.numpy.guards import Guards
from graphkiln.frontends.numpy.proxies import Proxies, package_behind
from graphkiln.frontends.numpy.recorder import ACTIVE
from graphkiln.frontends.numpy.trace import TracedFunction, is_array, trace
from graphkiln.ir.text.printer import to_text
from graphkiln.model import Model

P = ParamSpec("P")
R = TypeVar("R")

_RECENT = 1024  # How many signatures a function remembers, and how many traces of each.
_STALE = 8  # How many traces whose guards fail it keeps for a signature, in case a value changes back.
_EXACT = {int, bool, str, type(None)}  # Equal values of one of these types are alike in every way.


class _Variant(NamedTuple):
    trace: TracedFunction
    model: Model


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
    arguments' values; and again for a new leading length or float only if the code depends on its value. What it reads
    from outside is read as it is at each call. Only a read-only array is a constant, which is packed ahead.
    """
    if function is None:
        return functools.partial(jit, device=device, threads=threads, precision=precision)
    variants: dict[Hashable, list[_Variant]] = {}
    recent: dict[Hashable, _Variant] = {}

    newest: list[Guards] = []
    models = weakref.WeakValueDictionary[str, Model]()  # By their graph, which a new trace often shares.

    @needs_memory("compile the function")
    def new_variant(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        if newest and not newest[0].hold():  # Then the traces for other shapes may be stale too.
            recent.clear()
            for alike in list(variants.values()):
                _drop_stale(alike)
        traced = trace(function, args, kwargs)
        newest[:] = [traced.guards]
        key = digest(to_text(traced.graph, digest_array))
        model = models[key] = models.get(key) or compile(traced.graph, device, threads, precision=precision)
        return _Variant(traced, model)

    @functools.wraps(function, updated=())  # A copy of an object's attributes would keep its old weights alive.
    def call(*args: Any, **kwargs: Any) -> Any:
        if recorder := ACTIVE.get():  # It is part of a larger function that is being traced.
            return Proxies(recorder, Guards(), package_behind(function)).function(function)(*args, **kwargs)
        arrays: list[Any] = []
        floats: list[float] = []
        key = _signature(args, arrays, floats), _signature(kwargs, arrays, floats) if kwargs else None
        exact = key, *[(array.shape, array.flags.c_contiguous) for array in arrays]
        variant = recent.get(exact)
        feeds = variant.trace.feeds(arrays, floats) if variant and variant.trace.guards.hold() else None
        if variant is None or feeds is None:
            if len(variants) > _RECENT:
                variants.pop(next(iter(variants)), None)
            alike = variants.setdefault((key, *((array.ndim, array.shape[1:]) for array in arrays)), [])
            variant, feeds = _serving(alike, arrays, floats, lambda: new_variant(args, kwargs))
            if len(recent) >= _RECENT:
                recent.clear()
            recent[exact] = variant
        return variant.trace.result_from(variant.model.run(feeds))

    return call


def _serving(
    variants: list[_Variant], arrays: list[Any], floats: list[float], make: Callable[[], _Variant]
) -> tuple[_Variant, dict[str, Any]]:
    """Finds a variant for a call, or adds one, and returns it with its feeds."""
    for variant in variants[::-1]:
        if variant.trace.fits(arrays) and variant.trace.guards.hold():
            feeds = variant.trace.feeds(arrays, floats)
            if feeds is not None:
                return variant, feeds
    variant = make()
    _drop_stale(variants)
    variants.append(variant)
    feeds = variant.trace.feeds(arrays, floats)
    assert feeds is not None
    return variant, feeds


def _drop_stale(variants: list[_Variant]) -> None:
    current: list[_Variant] = []
    stale: list[_Variant] = []
    for old in variants[-_RECENT:]:
        if old.trace.guards.hold():
            current.append(old)
        elif not old.trace.guards.keeps_arrays():  # Or it would keep alive those that the user has replaced.
            stale.append(old)
    variants[:] = *stale[-_STALE:], *current


def _signature(value: Any, arrays: list[Any], floats: list[float]) -> tuple[Any, ...]:
    """What a trace depends on, apart from shapes. The arrays and the floats are collected on the way, in order."""
    if type(value) is np.ndarray:
        arrays.append(value)
        return (value.dtype,)
    if type(value) in _EXACT:
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *[_signature(item, arrays, floats) for item in value]
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return type(value), factory, *[(key, _signature(item, arrays, floats)) for key, item in value.items()]
    if isinstance(value, slice):  # Not hashable before Python 3.12.
        return slice, repr(value)
    if type(value) is float:
        floats.append(value)
        return (float,)
    if is_array(value):
        arrays.append(value)
        return value.dtype, type(value)
    try:
        hash(value)
    except TypeError:
        raise GraphkilnError(f"an argument of type {type(value).__name__} must be an array, or hashable") from None
    # Equal values can trace differently, if one has a field of 2 and the other of 2.0.
    return type(value), repr(value), value
