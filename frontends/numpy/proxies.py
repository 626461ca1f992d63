"""Reaches what NumPy does not hand to us, such as `np.zeros(n)`, `len(x)`, `TABLE[ids]` and `W.T * 2`.

A copy of the function runs, whose globals, closure and parameters give proxies. Nothing is patched, so other threads
see no change. Whatever the function gets for real is reported to the guards, which then check its arrays.
"""

from __future__ import annotations

import builtins
import inspect
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from graphkiln.frontends.numpy.bytecode import Path, Uses, is_of_a_library, package_of, uses_of
from graphkiln.frontends.numpy.creation import MAKERS
from graphkiln.frontends.numpy.functions import FUNCTIONS
from graphkiln.frontends.numpy.guards import Guards, can_change, is_native
from graphkiln.frontends.numpy.joining import Joiner
from graphkiln.frontends.numpy.memory import Memory, Strides
from graphkiln.frontends.numpy.recorder import Recorder
from graphkiln.frontends.numpy.traced import Traced, call, traced_in
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.ir.dtypes import KINDS


class Proxies:
    """An array that can change becomes an input of the graph. A container or an object that holds one is copied."""

    def __init__(self, recorder: Recorder, guards: Guards, package: str) -> None:
        self._recorder, self._guards, self._package = recorder, guards, package
        self._made: dict[int, Any] = {}  # By the id of the real object. It is None while a copy is being made.
        self._copies: list[tuple[object, object, dict[Any, Any]]] = []  # The original, the copy, and its first parts.

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The functions that it calls get proxies too, unless they are of an installed library."""
        if type(function) is partial and _can_copy(_unbound(function.func)[0], self._package):
            return partial(self.function(function.func), *function.args, **function.keywords)
        inner, bound = _unbound(function)
        if not _can_copy(inner, self._package):
            return self._data(function)  # type: ignore[no-any-return]
        return partial(self._run_copy, inner, *bound)

    def unfaithful(self) -> list[object]:
        """The objects whose copy may have behaved differently: it was changed, or the code also met the original."""
        return [
            original
            for original, copy, parts in self._copies
            if self._guards.is_exposed(original) or not _same_parts(_parts(copy) or {}, parts)
        ]

    def _run_copy(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        code, proxy = function.__code__, partial(self._proxy, uses_of(function.__code__))
        positional, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        keywords = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]

        def cell_for(name: str, cell: CellType) -> CellType:
            try:
                real = cell.cell_contents
            except ValueError:
                return cell
            if name in uses_of(code).assigned:  # The assignment has to reach the real cell.
                self._guards.expose(real)
                return cell
            found = proxy((name,), real)
            return cell if found is real else CellType(found)

        def argument(name: str, value: Any) -> Any:
            return proxy((name,), value)

        def by_name(values: dict[str, Any]) -> dict[str, Any]:
            return {name: argument(name, x) if name in keywords else self._data(x) for name, x in values.items()}

        self._guards.expose(*self._guards.imported_by(function))
        names = _Globals(function.__globals__, proxy)
        cells = tuple(map(cell_for, code.co_freevars, function.__closure__ or ()))
        defaults = tuple(map(argument, positional[::-1], defaults[::-1]))[::-1]
        copy = FunctionType(code, names, function.__name__, defaults, cells)
        copy.__kwdefaults__, copy.__qualname__ = by_name(function.__kwdefaults__ or {}), function.__qualname__
        try:
            return copy(*map(argument, positional, args), *map(self._data, args[len(positional) :]), **by_name(kwargs))
        finally:
            names.flush()

    def _proxy(self, uses: Uses, path: Path, value: Any) -> Any:
        """A function has a proxy only if the code does no more than call it, so that `act is relu` still holds."""
        if isinstance(value, Traced):
            return self._data(value)
        if isinstance(value, np.ndarray):
            value = self._data(value)
            indexed = path in uses.indexed or any((*path, method) in uses.called for method in ("dot", "take"))
            return Tracer.of(value, local=False) if indexed and not uses.tests_identity and _is_plain(value) else value
        if (value is np.r_ or value is np.c_) and path in uses.indexed and not uses.tests_identity:
            return Joiner(value)
        if path in uses.taken or (path in uses.called and uses.extends(path)):
            return self._data(value)
        if uses.extends(path):
            return _Attributes(lambda name: self._proxy(uses, (*path, name), self._attribute(value, name)))
        return self._callee(value) if path in uses.called else value

    def _attribute(self, owner: object, name: str) -> Any:
        """A property, or a method of a dict, reads its object where no proxy reaches."""
        found = inspect.getattr_static(owner, name, None)
        plain = found is not None and (isinstance(found, FunctionType) or not hasattr(type(found), "__get__"))
        hooked = isinstance(type(owner).__getattribute__, FunctionType)
        return getattr(owner if plain and not hooked else self._data(owner), name)

    def _callee(self, function: Any) -> Any:
        if function is len:
            return lambda x: x.shape[0] if isinstance(x, Tracer) and x.shape else len(x)
        if function is np.random.default_rng:
            return self._default_rng
        if isinstance(function, type) and issubclass(function, np.number | np.bool):
            return lambda *args: call(np.array, *args, function)[()] if traced_in(args) else function(*args)
        with suppress(TypeError):  # It may not be hashable.
            if function in MAKERS:
                return partial(call, function)
            if function in FUNCTIONS:  # NumPy looks for tracers in only some of the arguments.
                return lambda *a, **kw: (partial(call, function) if traced_in((a, kw)) else function)(*a, **kw)
        return self.function(function)

    def _default_rng(self, seed: Any = None) -> np.random.Generator:
        self._guards.draws_entropy |= seed is None
        return np.random.default_rng(seed)

    def _data(self, value: Any) -> Any:
        """What the code gets of a value with which it may do anything."""
        guards = self._guards
        if guards.knows(value) and not guards.is_exposed(value) and id(value) not in self._made:
            self._made[id(value)] = None
            self._made[id(value)] = self._input(value) if _is_plain(value) else self._copy(value)
        if self._made.get(id(value)) is None:
            guards.expose(value)
            return value
        return self._made[id(value)]

    def _input(self, array: Any) -> Tracer | None:
        if not can_change(array):
            return None
        tensor = self._recorder.outside_array(array, pin=partial(self._guards.expose, array))
        return Tracer(Memory(tensor, local=False), Strides.of(array))

    def _copy(self, value: Any) -> Any:
        parts = _parts(value)
        if parts is None or not self._guards.leads_to_array(value):
            return None
        self._guards.expose(type(value), *parts)
        parts = {key: self._data(part) if self._guards.knows(part) else part for key, part in parts.items()}
        copy: Any
        if isinstance(value, tuple):
            copy = tuple.__new__(type(value), parts.values())
        elif type(value) in (list, dict):
            copy = list(parts.values()) if type(value) is list else dict(parts)
        else:
            copy = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
            vars(copy).update(parts)
        self._copies.append((value, copy, parts))
        return copy


def _is_plain(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.dtype.name in KINDS and value.dtype.isnative


def _unbound(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """The Python function behind a method, a callable object or a jitted function, and the `self` that it takes."""
    bound: tuple[Any, ...] = ()
    if isinstance(function, MethodType):
        function, bound = function.__func__, (function.__self__,)
    elif isinstance(inspect.getattr_static(type(function), "__call__", None), FunctionType):
        function, bound = type(function).__call__, (function,)
    if isinstance(function, FunctionType) and function.__globals__.get("__name__") == "graphkiln.jitting":
        function = vars(function).get("__wrapped__", function)
    return function, bound


def _can_copy(function: Any, package: str) -> bool:
    """A function that was defined in a copy has its proxies already."""
    if not isinstance(function, FunctionType) or isinstance(function.__globals__, _Globals):
        return False
    return not is_of_a_library(function, package)


def package_behind(function: Any) -> str:
    """The package of the function that is jitted, which counts as the user's even if it is installed."""
    inner = _unbound(function.func if type(function) is partial else function)[0]
    return package_of(inner) if isinstance(inner, FunctionType) else ""


def _parts(value: Any) -> dict[Any, Any] | None:
    """The items or attributes of an object that a shallow copy can stand for, or else None."""
    cls = type(value)
    if cls is dict:
        return dict(value)
    if cls is list or (isinstance(value, tuple) and (cls is tuple or hasattr(cls, "_fields"))):
        return dict(enumerate(value))
    plain = not any(is_native(base) or {"__slots__", "__del__"} & vars(base).keys() for base in cls.__mro__[:-1])
    return dict(vars(value)) if cls is SimpleNamespace or (plain and cls is not object) else None


def _same_parts(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


class _Attributes:
    """The proxy of a module, or of any object of which only attributes are read."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)


class _Globals(dict[str, Any]):
    """Python reads globals through `__getitem__`, but stores them, and reads `__name__` and such, directly."""

    def __init__(self, real: dict[str, Any], proxy: Callable[[Path, Any], Any]) -> None:
        super().__init__({name: value for name, value in list(real.items()) if name.startswith("__")})
        self._real, self._proxy, self._copied = real, proxy, set(self)

    def __getitem__(self, name: str) -> Any:
        self.flush()
        return self._proxy((name,), self._real[name] if name in self._real else vars(builtins)[name])

    def flush(self) -> None:
        for name in self.keys() - self._copied:
            self._real[name] = self.pop(name)
