"""Writes a graph as `.gkir` text. docs/ir.md describes the format, and parser.py reads it."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op
from graphkiln.ir.text.syntax import format_shape, format_type

VERSION = 1
TYPE_ATTRS = ("dtype", "shape")  # These are read from a line's type, so they are not repeated.
_MAX_LISTED = 8


def to_text(graph: Graph, encode: Callable[[Array], str] | None = None) -> str:
    """`encode` writes the large constants. Only the default, which holds their bytes, can be read back."""
    return "".join(f"{line}\n" for line in _lines(graph, encode or _base64))


def node_ids(graph: Graph) -> dict[Node, str]:
    return {node: f"v{number}" for number, node in enumerate(graph.nodes)}


def _lines(graph: Graph, encode: Callable[[Array], str]) -> Iterator[str]:
    ids = node_ids(graph)
    names = defaultdict(list)
    for name, node in graph.names.items():
        names[node].append(name)

    yield f"gkir({VERSION}, {graph.name!r})"
    for node in graph.nodes:
        parts = [ids[arg] for arg in node.args]
        parts += [f"{key}={_attr(value, encode)}" for key, value in node.attrs.items() if key not in TYPE_ATTRS]
        parts += [f"{key}={value!r}" for key, value in (("origin", node.origin), ("names", names[node])) if value]
        yield f"{ids[node]}: {format_type(node.dtype, node.shape)} = {node.op.value}({', '.join(parts)})"
    for name, node in graph.lengths.items():
        yield f"length({name}, {ids[node]})"
    for guard in graph.assumed:
        need = f", {guard.need!r}" if guard.need else ""
        yield f"require({guard.left}, {guard.relation!r}, {guard.right}, {guard.origin!r}{need})"
    for state, value in graph.updates.items():
        yield f"update({ids[state]}, {ids[value]})"
    for name, node in graph.outputs.items():
        yield f"output({name!r}, {ids[node]})"
    yield "end()"


def _attr(value: Any, encode: Callable[[Array], str]) -> str:
    if isinstance(value, np.ndarray):
        return _listed(value) if value.size <= _MAX_LISTED else encode(value)
    if isinstance(value, tuple):
        return repr(list(value)) if any(isinstance(item, str) for item in value) else format_shape(value)
    return value.value if isinstance(value, Op) else repr(value)


def _listed(array: Array) -> str:
    items = array.ravel().tolist() if kind(array.dtype) != "s" else array.astype(float).ravel().tolist()
    return repr(items if array.ndim else items[0])


def _base64(array: Array) -> str:
    return repr(base64.b64encode(array.tobytes()).decode())
