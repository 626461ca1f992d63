"""Ties outputs to inputs. A state that is only appended to becomes a buffer with spare room, which is never copied.

A run writes only past the length that is in use, and the runner moves that length afterwards. So a run that fails
leaves the state as it was.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.compiler.stateful.nodes import length_input, length_value, narrowed, unwrapped, with_length
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape, Symbol, Variable
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import Op
from graphkiln.ir.signature import SharedLengthError, TensorSpec, axes_apart
from graphkiln.ir.wiring import FINAL, SEEN, Tie

_STARTED = "use_cache_branch"  # What a merged decoder calls the flag that its past is not empty.


class _Append(NamedTuple):
    grown: Node  # The past with what is new.
    axis: int
    new: Node


def tie(graph: Graph, pairs: Mapping[str, str], in_place: bool, most: Mapping[str, int] | None = None) -> Graph:
    """`most` has, for some inputs, how many of their last positions are read."""
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    flag = inputs.get(_STARTED)
    started = flag if flag and flag.dtype == BOOL and flag.size == 1 else None
    own = {*pairs, *graph.wiring.own_inputs} - {SEEN, FINAL}
    given = {v for name, node in inputs.items() if name not in own for dim in node.shape for v in dims.variables(dim)}
    _require_own_lengths(graph, pairs, given)
    for name, output in pairs.items():
        present = graph.outputs[output]
        sticky = present.op is Op.EITHER and any(side.size == 0 for side in present.args)
        plain = Tie(name, output, _initial_shape(graph, inputs[name], present, given), sticky)
        alone = in_place and list(pairs.values()).count(output) == 1
        if alone and (append := _append_behind(graph, inputs[name], present, started, given)):
            graph = _grow_in_place(graph, replace(plain, most=(most or {}).get(name, -1)), append)
        else:
            graph = _with(graph, plain)
    if not graph.outputs.keys() - pairs.values():
        raise GraphkilnError("state: every output is tied to an input, so a run would return nothing")
    return replace(graph, wiring=replace(graph.wiring, started=_STARTED)) if started and pairs else graph


def _require_own_lengths(graph: Graph, pairs: Mapping[str, str], given: set[Variable]) -> None:
    """An axis along which a state grows cannot share its length with the caller's inputs."""

    def grows(spec: TensorSpec, axis: int) -> bool:
        own = spec.shape[axis]
        following = graph.outputs[pairs[spec.name]].shape[axis] if spec.name in pairs else own
        return dims.as_atom(own) in given and following == 2 * own

    growing = [[grows(spec, axis) for axis in range(len(spec.shape))] for spec in graph.input_specs]
    if apart := axes_apart(graph.input_specs, growing):
        error = SharedLengthError("state: an axis that grows has the same length as an axis of another input")
        error.apart = apart
        raise error


def _with(graph: Graph, added: Tie) -> Graph:
    return replace(graph, wiring=replace(graph.wiring, ties=(*graph.wiring.ties, added)))


def _initial_shape(graph: Graph, past: Node, present: Node, given: set[Variable]) -> Shape:
    """An axis that grows starts empty. Any other that the caller's inputs do not name, such as a batch, is inferred."""

    def known(dim: Dim) -> bool:
        return given.issuperset(dims.variables(dim))

    def initial(own: Dim, following: Dim) -> Dim:
        if known(own):
            return own
        if typical(following) != typical(own) and not set(dims.variables(own)).isdisjoint(dims.variables(following)):
            return 0
        same = (guard for guard in graph.guards if guard.relation in ("==", "->") and own in (guard.left, guard.right))
        others = (dim for guard in same for dim in (guard.left, guard.right))
        batches = (dim for node in graph.inputs for dim in node.shape[:1] if isinstance(dim, dims.Poly))
        return next(filter(known, (following, *others, *batches)), 1)

    return tuple(map(initial, past.shape, present.shape))


def _append_behind(
    graph: Graph, past: Node, present: Node, started: Node | None, given: set[Variable]
) -> _Append | None:
    if present.op is Op.EITHER and started and _follows(graph, present.attrs["condition"], started):
        present = present.args[0]  # The other side runs only while the past is empty, and so appends too.
    match grown := unwrapped(present):
        case Node(Op.CONCAT, (earlier, new), {"axis": axis}) if unwrapped(earlier) is past:
            pass
        case Node(Op.SCATTER, (Node(Op.WHERE, (_, padded, _)), new, *_), {"axis": 0}) if _pads(padded, past):
            axis = 2  # As in GroupQueryAttention, where each row of the batch has a length of its own.
        case _:
            return None
    length = dims.as_atom(past.shape[axis])
    fits = isinstance(length, Symbol) and length not in given and given.issuperset(dims.variables(new.shape[axis]))
    return _Append(grown, axis, new) if fits and not graph.loops[grown] else None


def _follows(graph: Graph, condition: Dim, flag: Node) -> bool:
    """Whether a condition is that a flag is true."""
    sources = [graph.lengths.get(v.name) for v in dims.variables(condition)]
    behind = post_order(filter(None, sources), lambda node: node.args)
    plain = all(node is flag or node.op in (Op.CAST, Op.RESHAPE) for node in behind)
    return len(sources) == 1 and flag in behind and plain and typical(condition, 1) == 1


def _pads(node: Node, past: Node) -> bool:
    while node.op is Op.SLICE and not any(node.attrs["starts"]):
        (node,) = node.args
    return node.op is Op.CONCAT and node.args[0] is past and node.attrs["axis"] == 2


def _grow_in_place(graph: Graph, plain: Tie, append: _Append) -> Graph:
    past, axis = next(node for node in graph.inputs if node.attrs["name"] == plain.input), append.axis
    used, number = past.shape[axis], len(graph.wiring.ties)
    shape = with_length(past.shape, axis, dims.symbol(f"{used}_capacity{number}"))
    buffer = make(Op.INPUT, name=plain.input, dtype=past.dtype, shape=shape, in_place=True)
    length = length_input(f"graphkiln.length{number}", used)
    added: list[Node] = []

    def rule(node: Node, original: Node) -> Node | None:
        if original is past:
            return narrowed(buffer, axis, 0, used)
        if original is not append.grown:
            return None
        new, (_, fresh, *places) = Maker(node), node.args
        if node.op is Op.CONCAT:
            places = [new(Op.ADD, make(Op.IOTA, size=fresh.shape[axis]), length_value(used))]
        grown = narrowed(
            make(Op.SCATTER, buffer, fresh, *places, axis=node.attrs["axis"], origin=node.origin),
            axis,
            0,
            node.shape[axis],
        )
        added.append(fresh if node.op is Op.CONCAT else narrowed(grown, axis, used, node.shape[axis] - used))
        return grown

    graph = rewrite_knowing(graph, rule)
    outputs = {**graph.outputs, plain.output: _first_side_replaced(graph.outputs[plain.output], added[0])}
    inputs = (*(buffer if node is past else node for node in graph.inputs), length)
    grows = replace(plain, axis=axis, length=length.attrs["name"], room=append.new.shape[axis])
    return _with(replace(graph, inputs=inputs, outputs=outputs), grows)


def _first_side_replaced(node: Node, side: Node) -> Node:
    return make(Op.EITHER, side, node.args[1], **node.attrs, origin=node.origin) if node.op is Op.EITHER else side


def scatter_in_place(graph: Graph) -> Graph:
    """For the graph's own states that only their update reads, such as a PyTorch buffer under `index_copy_`."""
    found = {
        state: replace(state, attrs={**state.attrs, "in_place": True})
        for state, update in graph.updates.items()
        if update.op is Op.SCATTER
        and graph.users[state] == [update]
        and state not in (*graph.results, *update.args[1:])
    }
    graph = rewrite_knowing(graph, lambda _, original: found.get(original))
    return replace(graph, updates={found.get(state, state): update for state, update in graph.updates.items()})
