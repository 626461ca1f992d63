"""Gives a mask and its tokens the same lengths, where a file has named those differently or not at all.

Any of them might be 1 and be broadcast against the others, so no position could be followed from one to another.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from graphkiln.compiler.stateful.nodes import with_dims
from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim, Poly, Variable, subformulas
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op


def stretch_inputs(graph: Graph, scores: Iterable[Node]) -> Graph:
    """Broadcasts the inputs first, along the axes that meet in these scores. The graph takes the same calls."""
    joint = _joint_lengths(graph, scores)
    if not joint:
        return graph

    def stretched(dim: Dim) -> Dim:
        return dims.substitute(dim, joint) if isinstance(dim, Poly) else dim

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op is Op.INPUT:
            new[node] = make(Op.BROADCAST, node, shape=tuple(map(stretched, node.shape)), origin=node.attrs["name"])
        elif node.op is Op.STATE:
            new[node] = node
        else:
            attrs = with_dims(node, stretched)
            new[node] = make(node.op, *(new[arg] for arg in node.args), origin=node.origin, **attrs)
    guards = (replace(guard, left=stretched(guard.left), right=stretched(guard.right)) for guard in graph.guards)
    return replace(
        graph,
        outputs={name: new[node] for name, node in graph.outputs.items()},
        updates={state: new[node] for state, node in graph.updates.items()},
        names={name: new[node] for name, node in graph.names.items() if node in new},
        assumed=tuple(guard for guard in guards if not guard.proved),
        lengths={name: new[node] for name, node in graph.lengths.items()},
    )


def _joint_lengths(graph: Graph, scores: Iterable[Node]) -> Mapping[Variable, Dim]:
    """For each length of an input that is broadcast against others, the length of the result."""
    stored = {dim for state in graph.states for dim in (*state.shape, *graph.updates.get(state, state).shape)}
    fixed = {symbol for dim in stored for symbol in dims.variables(dim)}
    free = {dims.of(symbol) for x in graph.inputs for dim in x.shape for symbol in set(dims.variables(dim)) - fixed}
    joint: dict[Variable, Dim] = {}
    for dim in (part for node in scores for length in node.shape for part in subformulas(length)):
        for call in dims.atoms(dim):
            if isinstance(call, Call) and call.function == "broadcast" and free.issuperset(call.args):
                length = dims.broadcast(*(dims.substitute(arg, joint) for arg in call.args))
                joint |= dict.fromkeys(dims.variables(length), length)
    return joint
