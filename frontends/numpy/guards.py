"""The guards of a trace: checks that what the function reads from outside is still as it was.

They cover all that its code can reach by name, which may be more than it reads. The elements of an array need a guard
only if it is *exposed*, which means that the function got the real array and not a proxy.
"""

import gc
import io
import logging
import operator
import os
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from importlib.util import resolve_name
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from graphkiln.base.digest import digest_array, digest_bytes
from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.numpy.bytecode import LIBRARIES, is_of_a_library, package_of, uses_of
from graphkiln.frontends.numpy.traced import Traced
from graphkiln.frontends.numpy.tracer import Tracer

_SCALARS = bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None)
_CONTAINERS = list, dict, set, deque
_NAMESPACES = type, ModuleType, FunctionType, SimpleNamespace, threading.local
_SINKS = io.IOBase, logging.Logger
_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__"}
_ANY_GLOBAL = {"globals", "eval", "exec"}
# Code that uses one of these names may read an attribute without naming it, or notice that one is missing.
_ANY_ATTRIBUTE = {
    "getattr", "hasattr", "attrgetter", "methodcaller", "vars", "dir", "__dict__", "__getattribute__", "AttributeError",
    "asdict", "astuple",
}  # fmt: skip


class Guards:
    def __init__(self, roots: Iterable[object] = (), package: str = "") -> None:
        """The functions of `package` count as the user's, even if it is installed."""
        self.tests_identity = False  # Whether the code could tell a proxy from the real thing by `is` or `id`.
        self.tests_type = False  # Or by `type`.
        self.exposes_arrays = False
        self.draws_entropy = False  # Whether the trace made a generator of random numbers without a seed.
        self.names: set[str] = set()  # Of all the attributes, globals and cells that the code loads.
        self._package = package
        self._attributes: set[str] = set()
        self._read: set[str] = set()
        self._objects: dict[int, Any] = {}
        self._children: dict[int, list[Any]] = defaultdict(list)
        self._constructed: set[type] = set()  # The classes that the code may call.
        self._exposed: set[int] = set()
        self._values: dict[tuple[int, Hashable], tuple[Callable[[], object], object]] = {}
        self._generators: list[tuple[Callable[[], object], str]] = []
        self._pending: list[Any] = []
        self._left_behind: list[object] = []  # The arrays under an earlier trace's tracers. No proxy reaches them.
        for root in roots:
            self._reach(None, root)
        while self._pending:  # New code names new attributes, which lead to more code.
            while self._pending:
                self._visit(self._pending.pop())
            for owner in list(self._objects.values()):
                self._visit_attributes(owner)
        self.expose(*self._left_behind)
        if "random" in self.names:
            self._visit(np.random.get_bit_generator())  # type: ignore[attr-defined]
        if "getenv" in self.names:
            self._watch(os.environ, "items", lambda: tuple(os.environ.items()))

    def hold(self) -> bool:
        for read, before in self._values.values():
            now = read()
            if now is not before and not _alike(now, before):
                return False
        return True

    def knows(self, value: object) -> bool:
        return id(value) in self._objects

    def is_exposed(self, value: object) -> bool:
        return id(value) in self._exposed

    def keeps_arrays(self) -> bool:
        return any(issubclass(type(value), np.ndarray) for value in self._objects.values())

    def leads_to_array(self, value: object) -> bool:
        return any(issubclass(type(found), np.ndarray) for found in self._reached_from([value]))

    def imported_by(self, function: FunctionType) -> list[ModuleType]:
        modules = (child for child in self._children[id(function)] if isinstance(child, ModuleType))
        return list(modules) if uses_of(function.__code__).imports else []

    def expose(self, *values: object) -> None:
        """Guards the elements of every array that can be reached from `values`."""
        for value in list(self._reached_from(values)):
            self._exposed.add(id(value))
            if issubclass(type(value), np.ndarray) and can_change(value):
                self._watch(value, "elements", partial(_elements, value))
                self.exposes_arrays = True

    def expose_all(self) -> None:
        self.expose(*self._objects.values())

    def refuse_draws(self) -> None:
        """Is called after the trace, whose random numbers would be constants."""
        if self.draws_entropy or any(repr(read()) != before for read, before in self._generators):
            raise GraphkilnError(
                "the function draws random numbers, which would be the same in every call; draw them outside it, and"
                " pass them as an argument"
            )

    def _reached_from(self, values: Iterable[object]) -> Iterator[Any]:
        """The known objects that are not exposed yet. The way may lead through a container that the trace has made."""
        pending, seen = list(values), set[int]()
        while pending:
            value = pending.pop()
            if id(value) in seen or self.is_exposed(value):
                continue
            seen.add(id(value))
            if self.knows(value):
                yield value
                pending += self._children[id(value)]
            elif type(value) in (tuple, list, dict, MethodType, partial):
                pending += gc.get_referents(value)

    def _reach(self, owner: object, value: Any) -> None:
        if isinstance(value, Tracer):
            value = value.real_array
            self._left_behind.append(value)
        if isinstance(value, _SCALARS) and not hasattr(value, "__dict__") and not isinstance(value, np.void):
            return
        if isinstance(value, (*_SINKS, Traced)) or value is _MISSING or _is_ours(value):
            return
        if isinstance(value, type) and value is not type(owner) and not isinstance(owner, type):
            self._constructed.update(value.__mro__)
        self._children[id(owner)].append(value)
        if not self.knows(value):
            self._objects[id(value)] = value
            self._pending.append(value)

    def _watch(self, owner: object, key: Hashable, read: Callable[[], object]) -> object:
        if (id(owner), key) not in self._values:
            self._values[id(owner), key] = read, read()
        return self._values[id(owner), key][1]

    def _follow(self, owner: object, key: Hashable, read: Callable[[], object], is_read: bool = True) -> None:
        """A count or a list that the code only adds to cannot affect its result."""
        if (id(owner), key) not in self._values and (is_read or not _is_passive(read())):
            self._reach(owner, self._watch(owner, key, read))

    def _visit(self, value: Any) -> None:
        if not is_native(type(value)):
            self._follow(value, "class", partial(type, value))
        match value:
            case FunctionType():
                self._visit_function(value)
            case type():
                for base in value.__bases__:
                    self._reach(value, base)
            case np.ndarray():
                self._watch(value, "layout", partial(_layout, value))
                if value.dtype.hasobject:
                    self._follow(value, "items", lambda: tuple(value.flat))
            case tuple() | frozenset():
                for item in value:
                    self._reach(value, item)
            case dict():
                self._follow(value, "items", lambda: (*value, *value.values()))
            case list() | set() | deque():
                self._follow(value, "items", partial(tuple, value))
            case weakref.ref():
                self._follow(value, "target", value)
            case ContextVar():
                self._follow(value, "value", partial(value.get, _MISSING))
            case random.Random() | np.random.RandomState() | np.random.Generator() | np.random.BitGenerator():
                self._generators.append((partial(_random_state, value), repr(_random_state(value))))
            case operator.attrgetter() | operator.methodcaller():
                self.names.add("getattr")
            case Iterator() if is_native(type(value)) and ("next" in self.names or not self.names & _ANY_ATTRIBUTE):
                raise GraphkilnError(f"the function reads a {type(value).__name__}, which each call would move on")
            case _ if not isinstance(value, _NAMESPACES):
                self._visit_opaque(value)

    def _visit_opaque(self, value: Any) -> None:
        """Native objects, such as a partial or a bytearray, may hold other objects or memory."""
        if is_native(type(value)):
            for part in gc.get_referents(value):
                self._reach(value, part)
        if hasattr(type(value), "__array__"):
            try:
                self._watch(value, "elements", lambda: _elements(np.asarray(value)))
            except (TypeError, RuntimeError) as error:
                raise GraphkilnError(f"cannot check a {type(value).__name__} for changes: {error}") from None
        with suppress(TypeError, ValueError):
            self._watch(value, "elements", lambda: digest_bytes(memoryview(value).tobytes()))

    def _visit_function(self, function: FunctionType) -> None:
        if package_of(function) in ("graphkiln", "numpy"):
            return
        uses, names = uses_of(function.__code__), function.__globals__
        self._attributes |= uses.attributes
        self._read |= uses.read
        if not is_of_a_library(function, self._package):  # A notebook's autoreload replaces it.
            self._watch(function, "code", partial(getattr, function, "__code__"))
        self._follow(function, "defaults", partial(getattr, function, "__defaults__"))
        self._reach(function, function.__kwdefaults__)
        free = function.__code__.co_freevars
        for name, cell in zip(free, function.__closure__ or (), strict=True):
            if name in uses.variables:
                self._follow(function, (name,), partial(_contents, cell), name in uses.read)
        if package_of(function) in sys.stdlib_module_names and is_of_a_library(function, self._package):
            return
        self.names |= uses.variables | uses.attributes
        if not function.__name__.startswith("__") or function.__name__ == "__call__":  # A dataclass's `__eq__` does.
            self.tests_identity |= uses.tests_identity or bool({"id", "type"} & uses.variables)
            self.tests_type |= "type" in uses.variables
        of_library = is_of_a_library(function, self._package)
        if not of_library and _ANY_GLOBAL & uses.variables - names.keys():
            raise GraphkilnError(f"{function.__qualname__} calls globals, eval or exec, so its reads cannot be checked")
        # A later global may hide a builtin.
        for name in names.keys() & uses.variables if of_library else uses.variables - set(free):
            if not of_library or _is_beside(names[name], function):
                self._follow(function, (name,), partial(names.get, name, _MISSING), name in uses.read)
        for name in () if of_library else uses.imports:
            with suppress(ImportError):
                module = resolve_name(name, names.get("__package__"))
                for each in module, module.partition(".")[0]:
                    self._follow(function, ("import", each), partial(sys.modules.get, each))

    def _visit_attributes(self, owner: Any) -> None:
        """Also guards that an attribute of the class stays unhidden by one of the object's own."""
        has_dict = bool(type(owner).__dictoffset__) or isinstance(owner, _NAMESPACES)
        own = owner.__dict__ if has_dict else {}
        any_attribute = bool(self.names & _ANY_ATTRIBUTE) and not _is_installed(owner)
        any_attribute |= _is_of_numpy(owner)
        if any_attribute and has_dict and not isinstance(owner, FunctionType):
            self._watch(owner, "names", partial(tuple, own))
        inherited = _class_attributes(owner if isinstance(owner, type) else type(owner))
        for name in [*own, *inherited]:
            if not name.startswith("__"):
                wanted = any_attribute or name in self._attributes
            elif isinstance(owner, type):  # Python calls special methods without their being named.
                method = isinstance(own.get(name), FunctionType | staticmethod)
                wanted = method and (name not in _CONSTRUCTORS or owner in self._constructed)
            else:
                wanted = name == "__wrapped__"
            is_read = any_attribute or name in self._read
            if wanted and isinstance(inherited.get(name), MemberDescriptorType):  # It is a slot.
                self._follow(owner, name, partial(getattr, owner, name, _MISSING), is_read)
            elif wanted and has_dict:
                self._follow(owner, name, partial(_own_attribute, owner, name), is_read)


def can_change(array: Any) -> bool:
    """Whether it, or any memory that it views, can be written. A file can, even if it is mapped for reading."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not (array is None or isinstance(array, bytes))


def is_native(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def _is_ours(value: object) -> bool:
    """Whether it is a module or a class that holds nothing of the user's."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("graphkiln", "numpy", "builtins")
    if not isinstance(value, type):
        return False
    return is_native(value) or value.__module__.partition(".")[0] in ("graphkiln", "numpy")


def _is_of_numpy(value: object) -> bool:
    """NumPy's own code is not followed, so nothing says which attributes of a polynomial or a masked array it reads."""
    return not is_native(type(value)) and type(value).__module__.partition(".")[0] == "numpy"


def _is_passive(value: object) -> bool:
    """Whether to add to it runs none of the user's code."""
    return isinstance(value, _SCALARS + _CONTAINERS) and is_native(type(value))


def _is_beside(value: object, function: FunctionType) -> bool:
    """Whether it is the data or the code of a library function's own module. To go further adds thousands of guards."""
    if callable(value):
        return getattr(value, "__module__", None) == function.__module__
    return not isinstance(value, ModuleType | Iterator)


def _is_installed(owner: object) -> bool:
    return isinstance(owner, ModuleType) and (vars(owner).get("__file__") or "<frozen").startswith(LIBRARIES)


def _class_attributes(cls: type) -> dict[str, Any]:
    return {name: value for base in reversed(cls.__mro__) if not is_native(base) for name, value in vars(base).items()}


def _own_attribute(owner: object, name: str) -> object:
    return owner.__dict__.get(name, _MISSING)


def _random_state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return getattr(generator, "bit_generator", generator).__getstate__()


def _layout(array: Any) -> object:
    return array.shape, array.strides, array.dtype, can_change(array)


def _elements(array: Any) -> object:
    return repr(array.tolist()) if array.dtype.hasobject else (array.shape, digest_array(np.asarray(array)))


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _alike(a: object, b: object) -> bool:
    """0.0 equals -0.0 and 2 equals 2.0, but they trace differently."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_alike, a, b)))
    return isinstance(a, _SCALARS) and (a == b if isinstance(a, int | str | np.dtype) else repr(a) == repr(b))
