"""Chooses how each state gets its next value: in a buffer of its own, or by writing into the one that it has.

Either way, a run that fails commits nothing. An append writes only past the length that is in use. A scatter has a
*journal*, a copy of what it is about to overwrite, which the runtime puts back.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.stateful.nodes import length_value, narrowed, unwrapped, with_length
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import JOURNAL, State


class _InPlace(NamedTuple):
    """The nodes that write into a state's own buffer. The first is its update."""

    writes: list[Node]
    axis: int = -1  # Along which they append, if they do,
    room: Dim = 0  # and how much at most.


def plan_state(graph: Graph) -> tuple[Graph, list[State]]:
    """In the new graph, each write in place is a scatter into a state that is marked `in_place`."""
    if any(state.shape and "value" in state.attrs and not graph.overwrites(state) for state in graph.updates):
        graph = merge_duplicates(simplify(graph))  # An exporter may have put copies around a scatter.
    elif any(map(graph.overwrites, graph.updates)):
        graph = merge_duplicates(graph)  # Scatters at the same indices then share a journal of those.
    in_place = written_in_place(graph)
    buffers = {state: _buffer(state, how.axis, number) for number, (state, how) in enumerate(in_place.items())}
    owners = {write: state for state, how in in_place.items() for write in how.writes}
    scatters: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        state = owners.get(original, original)
        if state not in in_place:
            return None
        value = buffers[state]
        if original is not state:
            value = scatters[original] = _write(value, node, state)
        axis = in_place[state].axis
        return value if axis < 0 else narrowed(value, axis, 0, node.shape[axis])

    rewritten = rewrite_knowing(graph, rule) if in_place else graph
    following = dict(zip(graph.updates, rewritten.updates.values(), strict=True))
    journals: dict[Node, str] = {}
    updates: dict[Node, Node] = {}
    planned: list[State] = []
    order = {node: place for place, node in enumerate(graph.nodes)}
    for state in sorted(graph.states, key=lambda state: order[graph.updates.get(state, state)]):
        attrs, update = state.attrs, following.get(state, state)
        initial = attrs.get("initial", state.shape)
        plan = State(attrs["name"], state.dtype, state.shape, initial, update.shape, bound="initial" in attrs)
        plan = replace(plan, table=attrs.get("table", ""), keep=attrs.get("keep", -1))
        plan = replace(plan, placed_by=attrs.get("placed_by", ()), count=attrs.get("size", 0))
        if how := in_place.get(state):
            updates[buffers[state]] = scatter = scatters[how.writes[0]]
            plan = replace(plan, axis=how.axis, room=how.room)
            if how.writes[0].op is Op.SCATTER:
                plan = replace(plan, journal=_journal(scatter, journals), journal_axis=scatter.attrs["axis"])
        elif update.op is Op.EITHER and unwrapped(update.args[0]) is state:
            updates[state] = _without_first_side(update)
            plan = replace(plan, replaced=1 - update.attrs["condition"])
        elif update is not state and update.size != 0:
            updates[state] = update
        planned.append(plan)
    # Outputs are computed in their order, so each journal is whole before anything is overwritten.
    outputs = {name: node for node, name in journals.items()} | dict(rewritten.outputs)
    return replace(rewritten, outputs=outputs, updates=updates), planned


def written_in_place(graph: Graph) -> dict[Node, _InPlace]:
    """A journal comes first in a run, so whatever a length is computed from has none, and is copied."""
    early = set(post_order(graph.lengths.values(), lambda node: node.args)) if graph.updates else set()
    found: dict[Node, _InPlace] = {}
    for state, update in graph.updates.items():
        if update.op is Op.SCATTER and update not in early:
            if graph.overwrites(state):
                found[state] = _InPlace([update])
            elif _fills_attention_cache(graph, state, update):
                found[state] = _InPlace([update], 2, update.args[1].shape[2])
        elif update.op is Op.CONCAT and update.args[:-1] == (state,) and update.size != 0:
            found[state] = _appends(graph, state, update)
    return {state: how for state, how in found.items() if _sized_by_leaves(graph, how.room)}


def _appends(graph: Graph, state: Node, update: Node) -> _InPlace:
    """If a branch decides what is added, it may append the same itself, to read the whole."""
    added, axis = update.args[1], update.attrs["axis"]
    if added.op is not Op.EITHER:
        return _InPlace([update], axis, added.shape[axis])
    side = added.args[0]
    readers = graph.users[side] if added.attrs["condition"] in graph.conditions.get(side, ()) else ()
    joins = (node for node in readers if node.op is Op.CONCAT and node.attrs["axis"] == axis)
    alike = [node for node in joins if (unwrapped(node.args[0]), *node.args[1:]) == (state, side)]
    return _InPlace([update, *alike], axis, dims.maximum(*(each.shape[axis] for each in added.args)))


def _fills_attention_cache(graph: Graph, state: Node, update: Node) -> bool:
    """GroupQueryAttention pads its past, and writes each row of the batch at a length of its own."""
    behind = post_order(update.args[:1], lambda node: node.args if node.origin == update.origin else ())
    private = state in behind and all(user in behind for user in graph.users[state])
    return graph.source_ops.get(update.origin) == "GroupQueryAttention" and private


def _sized_by_leaves(graph: Graph, dim: Dim) -> bool:
    """Room is made before a run starts."""
    return not any(v.name in graph.computed_symbols for v in dims.variables(dim))


def _buffer(state: Node, axis: int, number: int) -> Node:
    """One that grows has spare room."""
    shape = state.shape if axis < 0 else with_length(state.shape, axis, dims.symbol(f"graphkiln_capacity{number}"))
    return replace(state, attrs={**state.attrs, "in_place": True}, shape=shape)


def _write(buffer: Node, node: Node, state: Node) -> Node:
    new, (_, added, *places) = Maker(node), node.args
    if node.op is Op.CONCAT:
        axis = node.attrs["axis"]
        places = [new(Op.ADD, make(Op.IOTA, size=added.shape[axis]), length_value(state.shape[axis]))]
    return make(Op.SCATTER, buffer, added, *places, **node.attrs, origin=node.origin)


def _journal(scatter: Node, names: dict[Node, str]) -> tuple[str, ...]:
    """The names of outputs with the scatter's indices, and last with the values that it overwrites."""
    buffer, _, *indices = scatter.args
    saved = Maker(scatter)(Op.GATHER, buffer, *indices, axis=scatter.attrs["axis"])
    return tuple(names.setdefault(node, f"{JOURNAL}{len(names)}") for node in (*indices, saved))


def _without_first_side(either: Node) -> Node:
    """The state stays where it is in that branch, so nothing needs to be copied."""
    new = Maker(either)
    nothing = new(Op.CONSTANT, value=np.zeros((0,) * len(either.shape), either.dtype))
    return new(Op.EITHER, new(Op.WHEN, nothing, **either.attrs), either.args[1], **either.attrs)
