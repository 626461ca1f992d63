"""What a traced function reads besides its arguments: attributes, globals and closures. A change means a new trace.

They are found by name in the code that the function can reach, which may find more than it read, but runs none of it.
"""

import dis
import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from graphkiln.frontends.numpy.standins import codes_in, is_of_a_library

_MAX_ITEMS = 256  # A longer list or dict is watched as a whole, and not item by item.
_SCALARS = bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None)
_MISSING = object()

_Read = Callable[[], object]


class Surroundings:
    def __init__(self, function: Callable[..., Any], arguments: object) -> None:
        self._reads: dict[tuple[int, Hashable], tuple[_Read, object]] = {}
        self._objects: dict[int, Any] = {}
        self._names: dict[str, set[str]] = {"LOAD": set(), "STORE": set()}  # Of attributes.
        self._package = getattr(function, "__module__", None) or ""
        self._visit(function)
        for argument in _leaves(arguments):
            self._visit(argument)
        known = -1
        while known < (known := len(self._objects) + len(self._names["LOAD"])):
            for owner in list(self._objects.values()):
                self._visit_attributes(owner)
        # What the code assigns to is its own, such as a count of calls.
        self._watched = [read for (_, name), read in self._reads.items() if name not in self._names["STORE"]]

    def forget_changed(self) -> None:
        """After the trace. What that changed is the function's own too, such as a list that it appends to."""
        self._watched = [
            (read, before) for read, before in self._watched if (now := read()) is before or _alike(now, before)
        ]

    def unchanged(self) -> bool:
        for read, before in self._watched:  # noqa: SIM110 (this is on the path of every call)
            if (now := read()) is not before and not _alike(now, before):
                return False
        return True

    def _watch(self, owner: object, name: Hashable, read: _Read) -> None:
        if (key := (id(owner), name)) not in self._reads:
            self._reads[key] = read, (value := read())
            self._visit(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, (*_SCALARS, np.ndarray)) or value is _MISSING or id(value) in self._objects:
            return
        self._objects[id(value)] = value
        match value:
            case FunctionType():
                self._visit_function(value)
            case MethodType() | staticmethod() | classmethod():
                self._visit((value.__func__, getattr(value, "__self__", None)))
            case property():
                self._visit(value.fget)
            case partial():
                self._visit((value.func, value.args, value.keywords))
            case tuple():
                for item in value[:_MAX_ITEMS]:
                    self._visit(item)
            case list() | dict() if len(value) <= _MAX_ITEMS:
                self._watch(value, len, partial(len, value))
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    self._watch(value, (key,), partial(_item, value, key))

    def _visit_function(self, function: FunctionType) -> None:
        self._visit(getattr(function, "__wrapped__", None))
        if is_of_a_library(function, self._package.partition(".")[0]):
            return
        used = _names_in(function.__code__)
        for action in self._names:
            self._names[action] |= used[f"{action}_ATTR"]
        for name in used["LOAD_GLOBAL"] - used["STORE_GLOBAL"]:
            if name in function.__globals__:
                self._watch(function.__globals__, (name,), partial(function.__globals__.get, name, _MISSING))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name not in used["STORE_DEREF"]:
                self._watch(cell, (), partial(_contents, cell))
        self._visit((function.__defaults__, function.__kwdefaults__))

    def _visit_attributes(self, owner: Any) -> None:
        if isinstance(owner, FunctionType | MethodType) or type(owner) in (tuple, list, dict):
            return
        if isinstance(owner, ModuleType) and is_of_a_library(owner, self._package.partition(".")[0]):
            return
        for name in (*self._names["LOAD"], "__call__"):
            if (found := inspect.getattr_static(owner, name, _MISSING)) is _MISSING:
                continue
            if hasattr(type(found), "__get__") and not isinstance(found, MemberDescriptorType):  # A method, say.
                self._visit(found)
                for base in type(owner).__mro__:  # `super()` may reach those.
                    self._visit(vars(base).get(name))
            else:
                self._watch(owner, name, partial(getattr, owner, name, _MISSING))


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> dict[str, set[str]]:
    kinds = "LOAD_ATTR", "STORE_ATTR", "LOAD_GLOBAL", "STORE_GLOBAL", "STORE_DEREF"
    steps = [step for each in codes_in(code) for step in dis.get_instructions(each)]
    same = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SUPER_ATTR": "LOAD_ATTR"}
    found = {kind: {step.argval for step in steps if same.get(step.opname, step.opname) == kind} for kind in kinds}
    if "getattr" in found["LOAD_GLOBAL"]:
        found["LOAD_ATTR"] |= {s.argval for s in steps if s.opname == "LOAD_CONST" and isinstance(s.argval, str)}
    return found


def _leaves(arguments: Any) -> Iterator[object]:
    """The containers of a call are made anew each time, and its signature has their scalars."""
    if isinstance(arguments, tuple | list | dict):
        for item in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _leaves(item)
    else:
        yield arguments


def _item(container: Any, key: Any) -> object:
    return container[key] if key in (container if isinstance(container, dict) else range(len(container))) else _MISSING


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _alike(a: object, b: object) -> bool:
    """0.0 equals -0.0 and 2 equals 2.0, but they trace differently."""
    if isinstance(a, tuple) and isinstance(b, tuple) and type(a) is type(b):
        return len(a) == len(b) and all(x is y or _alike(x, y) for x, y in zip(a, b, strict=True))
    return isinstance(a, _SCALARS) and type(a) is type(b) and repr(a) == repr(b)
