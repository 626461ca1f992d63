"""Traces a Python function into a Graph."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.frontends.builder import Builder
from graphkiln.frontends.numpy.tracer import Tracer
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.graph import Graph

_PLAIN = (type(None), bool, int, float, str, bytes)


@dataclass(frozen=True)
class Output:
    """Marks where a graph's output goes in the function's result."""

    name: str


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise GraphkilnError(f"a {type(value).__name__} has rules of its own, which are not traced; pass a plain array")
    return isinstance(value, np.ndarray | np.generic)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuilds nested tuples, lists and dicts around new leaves."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return function(tree)


def trace(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Graph, Any]:
    """The graph, whose inputs are the arrays among the arguments, and the result with an `Output` for each array."""
    builder = Builder(getattr(function, "__name__", "function"))
    outputs: dict[str, Tensor] = {}

    def to_input(value: Any) -> Any:
        if not is_array(value):
            return value
        return Tracer.argument(
            builder.input(f"arg{len(builder._inputs)}", value.dtype, value.shape), scalar=isinstance(value, np.generic)
        )

    def to_output(value: Any) -> Any:
        if not isinstance(value, Tracer) and not is_array(value):
            if not isinstance(value, _PLAIN):  # It may hold traced arrays.
                raise GraphkilnError(f"a {type(value).__name__} cannot be returned; use a tuple, a list or a dict")
            return value
        name = f"out{len(outputs)}"
        outputs[name] = value.tensor if isinstance(value, Tracer) else builder.constant(value)
        return Output(name)

    args, kwargs = map_leaves(to_input, (args, dict(kwargs)))
    try:
        result = map_leaves(to_output, function(*args, **kwargs))
    except GraphkilnError as error:
        raise GraphkilnError(f"{next(_user_lines(error), builder._name)}: {error}") from None
    return builder.build(outputs), result


def _user_lines(error: Exception) -> Iterator[str]:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("graphkiln", "numpy"):
            yield f"{frame.f_code.co_filename}:{line}"
