"""Reads from a function's bytecode what it does with each name, without running it."""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType

Path = tuple[str, ...]  # A variable, and the attributes that are read from it in turn.

LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_NULL_FOLLOWS = sys.version_info >= (3, 13)  # Where the bytecode puts the mark of a call, beside the callee.
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"
_VARIABLE_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"
_STORES = "STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"
_APPENDS = "append", "appendleft", "extend", "add"


@dataclass
class Uses:
    """What a function, with those defined in it, does with its globals, its closure and its own locals."""

    called: set[Path] = field(default_factory=set)
    indexed: set[Path] = field(default_factory=set)
    taken: set[Path] = field(default_factory=set)  # For anything but a call.
    variables: set[str] = field(default_factory=set)  # The globals and cells that it loads.
    attributes: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # Those of both that it does more than assign or append to.
    assigned: set[str] = field(default_factory=set)  # The cells that it assigns.
    imports: set[str] = field(default_factory=set)  # A relative name starts with its dots.
    tests_identity: bool = False

    def extends(self, path: Path) -> bool:
        return any(other[: len(path)] == path != other for other in self.called | self.taken)


@lru_cache(maxsize=1024)
def uses_of(code: CodeType) -> Uses:
    uses = Uses()
    for each in _codes_in(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        _note_names(uses, steps)
        _note_paths(uses, steps, with_locals=each is code)
    if "__class__" in code.co_freevars:  # `super()` finds `self` without loading it.
        uses.taken.add(code.co_varnames[:1])
    if {"locals", "vars"} & set(code.co_names):
        uses.taken.update((name,) for name in code.co_varnames)
    return uses


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", "")).partition(".")[0]


def is_of_a_library(function: FunctionType, package: str) -> bool:
    """Whether it belongs to an installed package other than `package`."""
    own = package_of(function)
    return own in ("graphkiln", "numpy") or (own != package and function.__code__.co_filename.startswith(LIBRARIES))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _note_names(uses: Uses, steps: list[dis.Instruction]) -> None:
    """A load that starts where a store does is part of an assignment's target, as in `self.calls += 1`."""
    targets = {_start(step) for step in steps if step.opname in _STORES} - {None}
    for place, step in enumerate(steps):
        if step.opname in (*_ATTRIBUTE_LOADS, *_VARIABLE_LOADS):
            (uses.attributes if step.opname in _ATTRIBUTE_LOADS else uses.variables).add(step.argval)
            appends = steps[place + 1].opname in _ATTRIBUTE_LOADS and steps[place + 1].argval in _APPENDS
            if not appends and _start(step) not in targets:
                uses.read.add(step.argval)
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF"):
            uses.assigned.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            uses.imports.add("." * steps[place - 2].argval + step.argval)
        elif step.opname == "MATCH_CLASS":  # A class pattern reads attributes that no instruction names.
            uses.variables.add("getattr")
        elif step.opname == "IS_OP" and steps[place - 1].opname != "LOAD_CONST":
            uses.tests_identity = True


def _note_paths(uses: Uses, steps: list[dis.Instruction], with_locals: bool) -> None:
    subscripts = {_start(s) for s in steps if s.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or s.argrepr == "[]"}
    for first, step in enumerate(steps):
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
        if _start(step) in subscripts or (others and subscripts):
            uses.indexed.add(path)


def _start(step: dis.Instruction) -> object:
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
