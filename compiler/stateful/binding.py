"""State binding: an input becomes a state, and an output becomes that state's value in the next run."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing, stretched
from graphkiln.compiler.stateful.nodes import narrowed, unwrapped
from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim, Poly, Variable
from graphkiln.ir.dims.sizes import Sizes, typical
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import Op
from graphkiln.ir.signature import SharedLengthError, unshared_axes
from graphkiln.ir.streaming import FINAL, LAST

CACHE_FLAG = "use_cache_branch"  # What a merged decoder calls the input that says that its past is not empty.


def bind_state(graph: Graph, pairs: Mapping[str, str], keep: Mapping[str, int] | None = None) -> Graph:
    """`pairs` maps inputs to outputs. `keep` has, for some of the inputs, how many last positions are ever read."""
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    outputs = {name: node for name, node in graph.outputs.items() if name not in pairs.values()}
    if not outputs:
        raise GraphkilnError("state: every output is bound to an input, so a run would return nothing")
    updates = {inputs[name]: graph.outputs[output] for name, output in pairs.items()}
    flag = inputs.get(CACHE_FLAG)
    if flag and flag not in updates and flag.dtype == BOOL and flag.size == 1:
        updates = {past: _merged_update(graph, flag, past, present) for past, present in updates.items()}
        updates[flag] = stretched(make(Op.CONSTANT, value=np.array(True)), flag)

    first = _FirstShapes(graph, updates)
    first.require_own_lengths()
    states: dict[Node, Node] = {}
    for past in updates:
        name = past.attrs["name"]
        hint: dict[str, Any] = {"keep": keep[name]} if keep and name in keep else {}
        states[past] = make(Op.STATE, name=name, dtype=past.dtype, shape=past.shape, initial=first.of(past), **hint)
    graph = replace(graph, inputs=first.fed, outputs=outputs, updates={**graph.updates, **updates})
    return rewrite_knowing(graph, lambda _, original: states.get(original))


def remember_feeds(graph: Graph) -> Graph:
    """Keeps a stream's last inputs, emptied along time, as state. They are what its flush is fed."""
    time_axes = {each.name: each.axis for each in graph.streaming.inputs}
    updates = dict(graph.updates)
    for number, node in enumerate(graph.inputs):
        name, rank = node.attrs["name"], len(node.shape)
        if name != FINAL:
            shape = tuple(dims.symbol(f"graphkiln_last{number}_{axis}") for axis in range(rank))
            state = make(Op.STATE, name=LAST + name, dtype=node.dtype, shape=shape, initial=(0,) * rank)
            updates[state] = narrowed(node, time_axes[name], 0, 0) if name in time_axes else node
    return replace(graph, updates=updates)


def _merged_update(graph: Graph, flag: Node, past: Node, present: Node) -> Node:
    """A merged decoder has a branch for a past that is not empty, and another for its first run."""
    if present.op is not Op.EITHER or not _follows(graph, present.attrs["condition"], flag):
        return present
    new, (cached, first) = Maker(present), present.args
    if cached.size == 0:  # A placeholder for what never changes, such as the keys of cross-attention.
        return new(Op.EITHER, new(Op.WHEN, past, **present.attrs), first, **present.attrs)
    match unwrapped(cached):
        case Node(Op.CONCAT, (earlier, added), {"axis": axis}) if unwrapped(earlier) is past:
            return new(Op.CONCAT, past, new(Op.EITHER, added, first, **present.attrs), axis=axis)
    return present


def _follows(graph: Graph, condition: Dim, flag: Node) -> bool:
    """Whether a condition is that a flag is true."""
    sources = [graph.lengths.get(v.name) for v in dims.variables(condition)]
    behind = post_order(filter(None, sources), lambda node: node.args)
    plain = all(node is flag or node.op in (Op.CAST, Op.RESHAPE) for node in behind)
    return len(sources) == 1 and flag in behind and plain and typical(condition, 1) == 1


class _FirstShapes:
    """The shapes of the zeros that states start as, over the lengths of the inputs that the caller still feeds.

    An axis that grows starts empty. One that is stretched starts at its later length, or at 1 if data decides that.
    """

    def __init__(self, graph: Graph, updates: Mapping[Node, Node]) -> None:
        self._graph = graph
        self._following = {past: _changing_side(past, update).shape for past, update in updates.items()}
        self.fed = tuple(node for node in graph.inputs if node not in updates)
        self._given = {v for node in self.fed for dim in node.shape for v in dims.variables(dim)}

    def require_own_lengths(self) -> None:
        """Axes with one name must change alike from run to run, or else the name was only a hint."""
        changes = [
            list(map(self._change, node.shape, self._following.get(node, node.shape))) for node in self._graph.inputs
        ]
        if unshared := unshared_axes(self._graph.input_specs, changes):
            name = unshared[0][0]
            raise SharedLengthError(f"state: {name!r} shares a length with an input that changes otherwise", unshared)

    def of(self, past: Node) -> tuple[Dim, ...]:
        return tuple(self._length(past, axis) for axis in range(len(past.shape)))

    def _change(self, own: Dim, following: Dim) -> Hashable:
        """What a run makes of a length. Where only data could tell, the name is trusted."""
        decided = self._known(following) or _grows(own, following) or self._stretched(own, following)
        return following if decided else own

    def _length(self, past: Node, axis: int) -> Dim:
        own, following = past.shape[axis], self._following[past][axis]
        equalities = [(g.left, g.right) for g in self._graph.guards if g.relation == "=="]
        equal = [side for sides in equalities if own in sides for side in sides]
        for length in (own, *equal):
            if self._known(length):
                return length
        if _grows(own, following):
            return 0
        later = dims.substitute(following, dict.fromkeys(dims.variables(own), 1))
        if self._known(later) and following != own:
            return later
        if self._stretched(own, following):
            return 1
        lengths = {dim for node in self._graph.nodes for dim in node.shape}
        partners = [arg for dim in lengths for arg in _broadcast_with(own, dim)]
        partners += [g.right for g in self._graph.guards if g.relation == "->" and g.left == own]
        joined = any(node.op is Op.CONCAT and _joins(node, own) for node in self._graph.nodes)
        if joined and not partners and not equal:
            raise GraphkilnError(
                f"state: nothing in the model says how long axis {axis} of {past.attrs['name']!r} is at first;"
                " export it with a fixed length there, or feed that input yourself"
            )
        batches = [dim for node in self.fed for dim in node.shape[:1] if isinstance(dim, Poly)]
        return next(filter(self._known, partners + batches), 1)

    def _known(self, dim: Dim) -> bool:
        return self._given.issuperset(dims.variables(dim))

    def _stretched(self, own: Dim, following: Dim) -> bool:
        expanded = any((g.left, g.relation, g.right) == (own, "->", following) for g in self._graph.guards)
        return expanded or bool(_broadcast_with(own, following))


def _changing_side(past: Node, update: Node) -> Node:
    """An update that one branch leaves as it is has the shape that the other gives it."""
    return update.args[1] if update.op is Op.EITHER and unwrapped(update.args[0]) is past else update


def _broadcast_with(own: Dim, dim: Dim) -> list[Dim]:
    """The other lengths, if `dim` is a broadcast of `own` with some."""
    atom = dims.as_atom(dim)
    if isinstance(atom, Call) and atom.function == "broadcast" and own in atom.args:
        return [arg for arg in atom.args if arg != own]
    return []


def _joins(concat: Node, own: Dim) -> bool:
    return any(part.shape[concat.attrs["axis"]] == own for part in concat.args)


def _grows(own: Dim, following: Dim) -> bool:
    """Whether a run adds to a length, or trims it. A formula that only spells the same length otherwise does not."""
    variables: set[Variable] = set(dims.variables(following))
    if variables.isdisjoint(dims.variables(own)) or _broadcast_with(own, following):
        return False
    added = following - own
    if added != 0 and set(dims.variables(added)).isdisjoint(dims.variables(own)):
        return True
    names = sorted(v.name for v in variables.union(dims.variables(own)))
    samples = [Sizes({name: first + step * n for n, name in enumerate(names)}) for first, step in ((1, 2), (997, -7))]
    return any(sizes(following) != sizes(own) for sizes in samples)
