"""Reaches the calls that NumPy does not hand to us, such as `np.zeros(n)`, `TABLE[ids]` and `len(x)`.

A copy of the function runs, whose globals, closure and parameters give stand-ins. Nothing is patched, so other threads
see no change. A name has a stand-in only if the code does no more than call it, so that `act is relu` still holds.
"""

from __future__ import annotations

import builtins
import dis
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from graphkiln.frontends.numpy.creation import MAKERS
from graphkiln.frontends.numpy.functions import FUNCTIONS
from graphkiln.frontends.numpy.joining import Joiner
from graphkiln.frontends.numpy.traced import Traced, call, traced_in
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.ir.dtypes import KINDS

Path = tuple[str, ...]  # A variable, and the attributes that are read from it in turn.

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_NULL_FOLLOWS = sys.version_info >= (3, 13)  # Where the bytecode puts the mark of a call, beside the callee.


@dataclass
class _Uses:
    """What a function, with those defined in it, does with its globals, its closure and its own locals."""

    called: set[Path] = field(default_factory=set)
    indexed: set[Path] = field(default_factory=set)
    taken: set[Path] = field(default_factory=set)  # For anything but a call.
    tests_identity: bool = False

    def extends(self, path: Path) -> bool:
        return any(other[: len(path)] == path != other for other in self.called | self.taken)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, CodeType) else ()


@lru_cache(maxsize=256)
def _uses(code: CodeType) -> _Uses:
    uses = _Uses()
    for each in codes_in(code):
        _note_uses(uses, each, with_locals=each is code)
    if "__class__" in code.co_freevars:  # `super()` finds `self` without loading it.
        uses.taken.add(code.co_varnames[:1])
    if {"locals", "vars"} & set(code.co_names):
        uses.taken.update((name,) for name in code.co_varnames)
    return uses


def _note_uses(uses: _Uses, code: CodeType, with_locals: bool) -> None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    subscripts = {_start(s) for s in steps if s.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or s.argrepr == "[]"}
    for first, step in enumerate(steps):
        uses.tests_identity |= step.opname == "IS_OP" and steps[first - 1].opname != "LOAD_CONST"
        if not (step.opname.endswith(("LOAD_GLOBAL", "DEREF")) or (with_locals and "_FAST" in step.opname)):
            continue
        # From Python 3.13, one step may name two locals. Its position is that of the first.
        *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        uses.taken.update((other,) for other in others)
        uses.indexed.update((other,) for other in others if _start(step) in subscripts)
        if "LOAD_" not in step.opname:
            uses.taken.add((name,))
            continue
        end = first + 1
        while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        path = (name, *(each.argval for each in steps[first + 1 : end]))
        marked = any(each.opname == "LOAD_METHOD" or "NULL" in each.argrepr for each in steps[first:end])
        called = marked or steps[end if _NULL_FOLLOWS else first - 1].opname == "PUSH_NULL"
        (uses.called if called else uses.taken).add(path)
        uses.indexed.update([path] if _start(step) in subscripts or (others and subscripts) else [])


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def with_standins(function: Callable[..., Any], package: str | None = None) -> Callable[..., Any]:
    """The functions that it calls get them too, unless they are of an installed library other than `package`."""
    if isinstance(function, MethodType):
        return MethodType(with_standins(function.__func__, package), function.__self__)
    if type(function) is partial:
        return partial(with_standins(function.func, package), *function.args, **function.keywords)
    if isinstance(method := getattr(type(function), "__call__", None), FunctionType):  # noqa: B004
        return MethodType(with_standins(method, package), function)
    if not isinstance(function, FunctionType):
        return function
    own, code = function.__globals__.get("__name__", "").partition(".")[0], function.__code__
    if is_of_a_library(function, package or own) or any(
        {"globals", "eval", "exec"} & set(each.co_names) for each in codes_in(code)
    ):
        return function
    return partial(_run_copy, function, package or own)


def is_of_a_library(found: FunctionType | ModuleType, package: str) -> bool:
    """An installed one, other than `package`."""
    names = found.__globals__ if isinstance(found, FunctionType) else vars(found)
    file = found.__code__.co_filename if isinstance(found, FunctionType) else names.get("__file__") or "<frozen"
    own = names.get("__name__", "").partition(".")[0]
    return own in ("graphkiln", "numpy") or (own != package and file.startswith(_LIBRARIES))


def _run_copy(function: FunctionType, package: str, /, *args: Any, **kwargs: Any) -> Any:
    code, standin = function.__code__, partial(_standin, _uses(function.__code__), package)

    def cell_for(name: str, cell: CellType) -> CellType:
        with suppress(ValueError):  # It may be empty.
            if (found := standin((name,), cell.cell_contents)) is not cell.cell_contents:
                return CellType(found)
        return cell

    def argument(name: str, value: Any) -> Any:
        return value if isinstance(value, Traced) else standin((name,), value)

    def by_name(values: dict[str, Any]) -> dict[str, Any]:
        return {name: argument(name, value) if name in keywords else value for name, value in values.items()}

    positional, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    keywords = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    names = _Globals(function.__globals__, standin)
    cells = tuple(map(cell_for, code.co_freevars, function.__closure__ or ()))
    defaults = tuple(map(argument, positional[::-1], defaults[::-1]))[::-1]
    copy = FunctionType(code, names, function.__name__, defaults, cells)
    copy.__kwdefaults__, copy.__qualname__ = by_name(function.__kwdefaults__ or {}), function.__qualname__
    try:
        return copy(*map(argument, positional, args), *args[len(positional) :], **by_name(kwargs))
    finally:
        names.flush()


def _standin(uses: _Uses, package: str, path: Path, value: Any) -> Any:
    if type(value) is np.ndarray:
        needed = path in uses.indexed or any((*path, method) in uses.called for method in ("dot", "take"))
        return (
            Tracer.of(value, local=False) if needed and not uses.tests_identity and value.dtype.name in KINDS else value
        )
    if (value is np.r_ or value is np.c_) and path in uses.indexed and not uses.tests_identity:
        return Joiner(value)
    if path in uses.taken:
        return value
    if uses.extends(path):
        read = lambda name: _standin(uses, package, (*path, name), getattr(value, name))  # noqa: E731
        return value if path in uses.called else _Attributes(read)
    return _callee(value, package) if path in uses.called else value


def _callee(function: Any, package: str) -> Any:
    if function is len:
        return lambda x: x.shape[0] if isinstance(x, Tracer) and x.shape else len(x)
    if isinstance(function, type) and issubclass(function, np.number | np.bool):
        return lambda *args: call(np.array, *args, function)[()] if traced_in(args) else function(*args)
    with suppress(TypeError):  # It may not be hashable.
        if function in MAKERS:
            return partial(call, function)
        if function in FUNCTIONS:  # NumPy looks for tracers in only some of the arguments.
            return lambda *args, **kw: (partial(call, function) if traced_in((args, kw)) else function)(*args, **kw)
    return with_standins(function, package)


class _Attributes:
    """Stands in for a module, or any object of which only attributes are read."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)


class _Globals(dict[str, Any]):
    """Python reads globals through `__getitem__`, but stores them, and reads `__name__` and such, directly."""

    def __init__(self, real: dict[str, Any], standin: Callable[[Path, Any], Any]) -> None:
        super().__init__({name: value for name, value in list(real.items()) if name.startswith("__")})
        self._real, self._standin, self._copied = real, standin, set(self)

    def __getitem__(self, name: str) -> Any:
        self.flush()
        return self._standin((name,), self._real[name] if name in self._real else vars(builtins)[name])

    def flush(self) -> None:
        for name in self.keys() - self._copied:
            self._real[name] = self.pop(name)
