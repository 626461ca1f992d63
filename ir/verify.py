"""Checks that a graph is well formed."""

import math
from collections import Counter

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op
from graphkiln.ir.syntax import format_type

_MAX_BYTES = 1 << 62  # Offsets are 64-bit.


def verify(graph: Graph) -> None:
    """Everything: the interface, and that each node has the type that its op gives it."""
    verify_interface(graph)
    for node in graph.nodes:
        expected = make(node.op, *node.args, **node.attrs)
        if _type(expected) != _type(node):
            raise GraphkilnError(f"node {node.label!r} claims to be {_type(node)}, but is {_type(expected)}")


def verify_interface(graph: Graph) -> None:
    """What `make` cannot see from one node: names, state, and where symbols get their values."""
    if not graph.outputs:
        raise GraphkilnError(f"graph {graph.name!r} has no outputs")
    leaves = [node for node in graph.nodes if node.op in (Op.INPUT, Op.STATE)]
    for name, count in Counter(node.attrs["name"] for node in leaves).items():
        if count > 1:
            raise GraphkilnError(f"{count} inputs or states are named {name!r}; give each its own name")
    if set(graph.inputs) != {node for node in leaves if node.op is Op.INPUT}:
        raise GraphkilnError(f"graph {graph.name!r} does not list exactly the inputs that it reads")
    for state, value in graph.updates.items():
        if state.op is not Op.STATE:
            raise GraphkilnError(f"only state can be updated, not {state.label!r}")
        if _type(state) != _type(value):
            raise GraphkilnError(f"state {state.attrs['name']!r} is {_type(state)}, but its update is {_type(value)}")

    bound = {dims.as_atom(dim) for node in graph.inputs for dim in node.shape}
    used: list[tuple[str, Dim]] = [(node.label, dim) for node in graph.nodes for dim in node.symbolic]
    used += [(guard.origin, dim) for guard in graph.guards for dim in (guard.left, guard.right)]
    for label, dim in used:
        for symbol in dims.variables(dim):
            if symbol not in bound:
                raise GraphkilnError(f"node {label!r} uses the length {symbol}, which is no axis of any input")
    for node in graph.nodes:
        if math.prod(dim for dim in node.shape if isinstance(dim, int) and dim) * node.dtype.itemsize > _MAX_BYTES:
            raise GraphkilnError(f"node {node.label!r} is a {_type(node)}, which no machine can address")


def _type(node: Node) -> str:
    return format_type(node.dtype, node.shape)
