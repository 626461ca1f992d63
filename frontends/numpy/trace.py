"""Traces a Python function into a Graph."""

import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.numpy.calls import dispatch
from graphkiln.frontends.numpy.guards import Guards, can_change
from graphkiln.frontends.numpy.lengths import Float, Number
from graphkiln.frontends.numpy.memory import Memory, Strides
from graphkiln.frontends.numpy.proxies import Proxies, package_behind
from graphkiln.frontends.numpy.recorder import (
    ACTIVE,
    MismatchError,
    Recorder,
    UnknownValueError,
    is_met,
    is_users,
    leading_lengths,
)
from graphkiln.frontends.numpy.tape import Tape
from graphkiln.frontends.numpy.traced import Traced, leaves, map_leaves
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph

_PLAIN = (type(None), bool, int, float, str, bytes)
_REAL_ARRAY = (
    "NumPy's own code was handed a traced array, and needs its value. That happens in a function that is not "
    "supported, and when it is assigned to, or indexes, an array that the trace did not make; use np.take to index, "
    "and np.zeros_like(x, shape=...) for an array to write"
)


@dataclass(frozen=True)
class Output:
    """Marks where a graph's output goes in the function's result."""

    name: str
    is_number: bool  # A Python int or float.

    def pick(self, outputs: Mapping[str, Array]) -> Any:
        array = outputs[self.name]
        return array if array.ndim else array.item() if self.is_number else array[()]


@dataclass(frozen=True)
class TracedFunction:
    graph: Graph  # Its inputs are the arrays among the arguments, and then those of the tape.
    result: Any  # With an `Output` for each traced value.
    conditions: tuple[Guard, ...]
    layouts: list[Strides] | None  # Of the arrays, if they matter.
    tape: Tape
    guards: Guards

    def fits(self, arrays: Sequence[Any]) -> bool:
        """For arrays that differ from those of the trace in their leading lengths at most."""
        sizes = Sizes(leading_lengths(arrays))
        return all(is_met(c, sizes) for c in self.conditions) and self.layouts in (None, list(map(Strides.of, arrays)))

    def feeds(self, arrays: Sequence[Any], floats: Sequence[float] = ()) -> dict[str, Any] | None:
        """Returns None if these floats would take another path."""
        feeds = self.tape.replay(floats)
        if feeds is not None:
            for node, array in zip(self.graph.inputs, arrays, strict=False):
                feeds[node.attrs["name"]] = array
        return feeds

    def result_from(self, outputs: Mapping[str, Array]) -> Any:
        if type(self.result) is Output:
            return self.result.pick(outputs)
        return map_leaves(lambda leaf: leaf.pick(outputs) if type(leaf) is Output else leaf, self.result)


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise GraphkilnError(f"a {type(value).__name__} has rules of its own, which are not traced; pass a plain array")
    return isinstance(value, np.ndarray | np.generic)


def trace(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TracedFunction:
    """Code that cannot work with proxies, as C code may not, is run again with fewer of them."""
    others = [leaf for leaf in leaves((args, kwargs)) if not is_array(leaf)]
    guards = Guards([function, *others], package_behind(function))
    if guards.tests_identity:
        guards.expose_all()
    attempt = partial(record, function, args, kwargs, guards)
    try:
        traced = attempt(floats=not guards.tests_type)
    except Exception as error:
        guards.expose_all()
        traced = _first_success([attempt, partial(attempt, plain=True)], error)
    guards.refuse_draws()
    return traced


def _first_success(attempts: list[Callable[[], TracedFunction]], error: Exception) -> TracedFunction:
    for attempt in attempts:
        with suppress(Exception):
            return attempt()
    raise error


def record(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    guards: Guards | None = None,
    *,
    floats: bool = False,
    plain: bool = False,
) -> TracedFunction:
    """With `floats`, float arguments are run-time values. With `plain`, the array arguments have the only proxies."""
    guards, given = guards or Guards(), list[Any]()
    map_leaves(given.append, (args, dict(kwargs)))
    arrays, tape = [x for x in given if is_array(x)], Tape([x for x in given if type(x) is float])
    name, slots = getattr(function, "__name__", "function"), itertools.count()
    recorder = Recorder(name, leading_lengths(arrays), tape, dispatch, fixed=plain)
    recorder.is_volatile = lambda array: guards.exposes_arrays and can_change(array)
    proxies = Proxies(recorder, guards, package_behind(function))
    outputs: dict[str, Tensor] = {}

    def to_input(value: Any) -> Any:
        if type(value) is float:
            slot = next(slots)
            return Float(recorder, slot) if floats else tape.pin(slot)
        if not is_array(value):
            return value
        memory = Memory(recorder.argument(value), local=False)
        return Tracer(memory, Strides.of(value), scalar=isinstance(value, np.generic))

    def to_output(value: Any) -> Any:
        if not isinstance(value, Traced) and not is_array(value):
            if not isinstance(value, _PLAIN):  # It may hold traced arrays.
                raise GraphkilnError(f"a {type(value).__name__} cannot be returned; use a tuple, a list or a dict")
            return value
        name = f"out{len(outputs)}"
        outputs[name] = value.tensor if isinstance(value, Traced) else recorder.array(np.asarray(value))
        return Output(name, isinstance(value, Number))

    traced_args, traced_kwargs = map_leaves(to_input, (args, dict(kwargs)))
    token = ACTIVE.set(recorder)
    try:
        result = map_leaves(
            to_output, (function if plain else proxies.function(function))(*traced_args, **traced_kwargs)
        )
    except GraphkilnError as error:
        raise _located(error, recorder, name) from None
    except ValueError as error:  # NumPy puts this in place of ours, when one element is assigned.
        if isinstance(error.__cause__, UnknownValueError):
            raise _located(GraphkilnError(_REAL_ARRAY).with_traceback(error.__traceback__), recorder, name) from None
        raise
    finally:
        ACTIVE.reset(token)
    if unfaithful := proxies.unfaithful():
        guards.expose(*unfaithful)
        return record(function, args, kwargs, guards, floats=floats)
    outputs = outputs or {"nothing": recorder.constant(0)}  # A graph needs an output.
    layouts = list(map(Strides.of, arrays)) if recorder.relies_on_layout else None
    return TracedFunction(recorder.finish(outputs), result, tuple(recorder.conditions), layouts, tape, guards)


def _located(error: GraphkilnError, recorder: Recorder, name: str) -> GraphkilnError:
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_users(frame)]
    place, problem = lines[-1] if lines else name, recorder.with_values(str(error))
    if isinstance(error, UnknownValueError) and any(frame.f_code.co_name == "__array__" for frame, _ in frames):
        modules = ((frame.f_globals.get("__name__", ""), frame.f_code) for frame, _ in frames)
        inside = [code.co_qualname.partition(".")[0] for module, code in modules if module.startswith("numpy.")]
        problem = f"NumPy's {inside[0]} is not supported on a traced array" if inside else _REAL_ARRAY
    message = f"{place}: {problem}"
    return MismatchError(message) if isinstance(error, MismatchError) else GraphkilnError(message)
