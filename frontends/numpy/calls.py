"""Decides what becomes of a call with traced arguments: a rule's nodes, or NumPy's own result."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.numpy.functions import FUNCTIONS
from graphkiln.frontends.numpy.memory import Memory, Strides
from graphkiln.frontends.numpy.recorder import ACTIVE, MismatchError, UnknownValueError
from graphkiln.frontends.numpy.rules import VIEWS, require_equal, tensor, writable, write_out
from graphkiln.frontends.numpy.traced import call_on_values, leaves, map_leaves, owner_of, traced_in
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import KINDS


def dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner = owner_of((args, kwargs))
    if function not in FUNCTIONS:
        try:
            return _on_values(function, args, kwargs)
        except UnknownValueError:
            raise GraphkilnError(f"{name_of(function)} is not supported") from None
    if owner is None and not (function in VIEWS and traced_in((args, kwargs)) and ACTIVE.get()):
        return _on_values(function, args, kwargs)
    token = ACTIVE.set(ACTIVE.get() or owner)  # The function may have started a thread.
    try:
        return _by_rule(function, args, kwargs)
    except GraphkilnError:
        raise
    except (ValueError, IndexError, OverflowError) as error:
        raise MismatchError(f"{name_of(function)}: {error}") from None
    except TypeError as error:
        detail = str(error).partition("() ")[2] or error
        raise GraphkilnError(f"{name_of(function)} is not supported with these arguments: {detail}") from None
    finally:
        ACTIVE.reset(token)


def name_of(function: Any) -> str:
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(ufunc)}.{function.__name__}"
    if isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is not function:
        return f"the ufunc {function.__name__}"  # Of another library, such as SciPy.
    module = getattr(function, "__module__", None) or "numpy"
    return "indexing" if module == "_operator" else f"{module.replace('numpy', 'np', 1)}.{function.__name__}"


@cache
def _parameters(function: Any) -> list[str]:
    """Those that may be given by position. The rule of a ufunc sees to its own."""
    try:
        given = () if isinstance(function, np.ufunc) else inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each.name for each in given if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _by_rule(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = [x for x in leaves((args, kwargs)) if isinstance(x, np.ndarray) and x.ndim > 1]
    ordered = all(x.layout if isinstance(x, Tracer) else Strides.of(x) for x in operands)

    def wrapped(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = Strides.CONTIGUOUS if ordered or value.ndim < 2 else Strides.ANY
        return Tracer(Memory(value), layout, scalar=not value.shape)

    if len(args) > 1 and "out" in (names := _parameters(function))[: len(args)]:
        place = names.index("out")
        args, kwargs = args[:place], dict(zip(names[place : len(args)], args[place:], strict=True), **kwargs)
    out = None if isinstance(function, np.ufunc) else kwargs.pop("out", None)
    result = map_leaves(wrapped, FUNCTIONS[function](*args, **kwargs))
    if out is None:
        return result
    out = writable(out[0] if isinstance(out, tuple) else out)
    for pair in ((out.ndim, result.ndim), *zip(out.shape, result.shape, strict=False)):
        require_equal(*pair, f"the `out` of {name_of(function)} has the wrong shape")
    return write_out(out, tensor(result), "unsafe")


def _on_values(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NumPy computes what does not depend on the arguments. The results are tracers, so that they can be written."""
    given: list[Any] = [x for x in leaves((args, kwargs)) if isinstance(x, np.ndarray)]

    def wrapped(result: Any) -> Any:
        if type(result) is not np.ndarray or result.dtype.name not in KINDS or not ACTIVE.get():
            return result
        for each in given:
            if (real := each.real_array if isinstance(each, Tracer) else each) is result:
                return each
            if real is not None and np.may_share_memory(real, result):
                shared = isinstance(each, Tracer)
                return Tracer(each.memory.perhaps_shared(result), Strides.of(result)) if shared else result
        return Tracer.of(result)

    return map_leaves(wrapped, call_on_values(function, args, kwargs))
