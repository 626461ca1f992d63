"""Checks that a graph is well formed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Graph, Node, carried_lengths, loop_number, make
from graphkiln.ir.ops import Op
from graphkiln.ir.spans import Span, longest_of
from graphkiln.ir.text.syntax import format_type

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
        may_grow = "initial" in state.attrs and (state.dtype, len(state.shape)) == (value.dtype, len(value.shape))
        if _type(state) != _type(value) and not may_grow:
            raise GraphkilnError(f"state {state.attrs['name']!r} is {_type(state)}, but its update is {_type(value)}")

    for state in graph.states:
        if state.attrs.get("in_place") and not graph.overwrites(state):
            raise GraphkilnError(
                f"state {state.attrs['name']!r} changes in place, so its update must be a scatter into it, "
                "with no `combine` if it is float16 or bfloat16, and nothing else may read it"
            )
    _verify_pools(graph)
    _verify_loops(graph)
    _verify_symbols(graph)
    if inside := [node for node in graph.results if node in graph.conditions]:
        raise GraphkilnError(f"node {inside[0].label!r} is part of a branch, so it cannot be a result or a length")
    for node in graph.nodes:
        if math.prod(dim for dim in node.shape if isinstance(dim, int) and dim) * node.dtype.itemsize > _MAX_BYTES:
            raise GraphkilnError(f"node {node.label!r} is a {_type(node)}, which no machine can address")


def _verify_pools(graph: Graph) -> None:
    """The runtime trusts all that `ir/spans.py` says of them."""
    states = {state.attrs["name"]: state for state in graph.states}
    lists = {node.attrs["name"] for node in graph.inputs if node.dtype == INT64 and len(node.shape) < 2}
    pools: dict[str, list[Node]] = {name: [] for name, state in states.items() if "placed_by" in state.attrs}
    for state in graph.states:
        if "table" in state.attrs:
            pools.setdefault(state.attrs["table"], []).append(state)

    def is_table(state: Node | None) -> bool:
        if state is None or "value" not in state.attrs or not state.attrs.get("placed_by"):
            return False
        return (state.dtype, state.shape[1:]) == (INT64, (len(Span._fields),)) and lists >= {*state.attrs["placed_by"]}

    def is_pool(state: Node) -> bool:
        return len(state.shape) > 1 and all(isinstance(dim, int) for dim in (state.shape[0], *state.shape[2:]))

    def is_longest(state: Node | None) -> bool:
        return state is None or (state.shape[1:] == (0,) and isinstance(state.attrs.get("initial", [None])[0], int))

    for name, own in pools.items():
        if not (
            is_table(states.get(name)) and own and all(map(is_pool, own)) and is_longest(states.get(longest_of(name)))
        ):
            raise GraphkilnError(f"state {name!r:.60} is not a table of spans, with its inputs and its pools")


def _verify_symbols(graph: Graph) -> None:
    def symbols_of(leaves: Iterable[Node]) -> set[str]:
        atoms = (dims.as_atom(dim) for node in leaves for dim in node.shape)
        return {atom.name for atom in atoms if isinstance(atom, Symbol)}

    bound = symbols_of(graph.inputs)
    defines: dict[Node, list[str]] = defaultdict(list)

    def expect_bound(label: str, used: Iterable[Dim]) -> None:
        for symbol in (symbol for dim in used for symbol in dims.variables(dim) if symbol.name not in bound):
            why = "before it is computed" if symbol.name in graph.computed_symbols else "which is no axis of any input"
            raise GraphkilnError(f"node {label!r} uses the length {symbol}, {why}")

    for state in graph.states:
        expect_bound(state.label, state.attrs.get("initial", ()))
    bound |= symbols_of(graph.states)
    for name, node in graph.lengths.items():
        if name in bound or (node.dtype, node.shape) != (INT64, ()):
            raise GraphkilnError(f"the length {name} must be one int64, and must not be an axis of an input")
        defines[node].append(name)
    taken = bound | graph.lengths.keys()
    for loop in (node for node in graph.nodes if node.op is Op.LOOP):
        for name in map(str, (*loop.attrs.get("lengths", ()), *loop.attrs.get("finals", ()))):
            if name in taken:
                raise GraphkilnError(f"the length {name} is given twice")
            taken.add(name)
        bound.update(map(str, loop.attrs.get("lengths", ())))  # Whatever uses one is part of the loop.
    for node in graph.nodes:
        if node.op is Op.LOOP:
            expect_bound(node.label, [node.attrs["size"]])
            bound.update(map(str, node.attrs.get("finals", ())))
        expect_bound(node.label, node.symbolic)
        bound.update(defines.get(node, ()))
    for guard in graph.guards:
        expect_bound(guard.origin, (guard.left, guard.right))


def _verify_loops(graph: Graph) -> None:
    closing = [node for node in graph.nodes if node.op is Op.LOOP]
    carried = [node for node in graph.nodes if node.op is Op.CARRIED]
    closed = Counter(arg for node in closing for arg in node.args[::2] if loop_number(arg) == loop_number(node))
    distinct = len({(loop_number(node), node.attrs["slot"]) for node in carried}) == len(carried)
    once = len(set(map(loop_number, closing))) == len(closing) and sum(len(n.args) for n in closing) == 2 * len(carried)
    if closed != Counter(carried) or not distinct or not once:
        raise GraphkilnError("each loop needs a number of its own, and must list each of its carried values once")
    inside = [node for node in (*graph.outputs.values(), *graph.updates.values()) if graph.loops[node]]
    if inside := inside or [node for node in graph.results if node.op is Op.LOOP]:
        raise GraphkilnError(f"node {inside[0].label!r} is part of a loop, so it cannot be a result")
    for node in graph.nodes:
        if node.op is Op.FINAL and (node.args[0].op is not Op.LOOP or node.args[1] not in node.args[0].args[::2]):
            raise GraphkilnError(f"node {node.label!r} needs a loop, and a value that the loop carries")
        if node.op is Op.LOOP and any(user.op is not Op.FINAL for user in graph.users[node]):
            raise GraphkilnError(f"only `final` can read loop {node.label!r}")
        if node.op is Op.LOOP and max(graph.loops[node], default=-1) > loop_number(node):
            raise GraphkilnError(f"loop {node.label!r} needs a greater number than the loops around it")
    for node in closing:
        _verify_carried_lengths(graph, node)


def _verify_carried_lengths(graph: Graph, loop: Node) -> None:
    finals = dict(zip(loop.attrs.get("lengths", ()), loop.attrs.get("finals", ()), strict=True))
    if sorted(length.symbol for length in carried_lengths(loop)) != sorted(map(str, finals)):
        raise GraphkilnError(f"in loop {loop.label!r}, the axes that share a carried length must start and go on alike")
    carried = loop.args[::2]
    before = graph.nesting.of_dims([loop.attrs["size"]]).union(*(graph.loops[node.args[0]] for node in carried))
    if loop_number(loop) in before:
        raise GraphkilnError(f"the size and the initial values of loop {loop.label!r} cannot depend on its body")
    for node in carried:
        if any(a != b and a not in finals for a, b in zip(node.shape, node.args[0].shape, strict=True)):
            raise GraphkilnError(f"node {node.label!r} changes a length that its loop does not carry")
    for node in graph.users[loop]:
        if node.shape != tuple(finals.get(length, length) for length in node.args[1].shape):
            raise GraphkilnError(f"node {node.label!r} must have the final lengths of its loop")


def _type(node: Node) -> str:
    return format_type(node.dtype, node.shape)
