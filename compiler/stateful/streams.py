"""The two kinds of streaming: a model that takes its input in chunks, and one that gives its output in pieces."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rounding import work_of
from graphkiln.compiler.stateful.nodes import length_input, length_value, with_length
from graphkiln.compiler.stateful.positions import Positions
from graphkiln.compiler.stateful.preparing import prepared
from graphkiln.compiler.stateful.recurrences import add_loop, add_scan
from graphkiln.compiler.stateful.slice_rules import Window
from graphkiln.compiler.stateful.streamer import Stream, Streamer
from graphkiln.compiler.stateful.timeline import CannotStreamError, IrregularLengthError, Ready, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import ANCHORS, Op
from graphkiln.ir.streaming import LENGTH, PACE, SIZE, TimeAxis

_LEAST_SHARE = 0.1  # Of a model's products, that pieces must put off to be worth the name.


@contextmanager
def _refusing(node: Node) -> Iterator[None]:
    try:
        yield
    except IrregularLengthError as error:
        raise CannotStreamError(node, str(error)) from None


def _advance(streamer: Streamer, node: Node) -> None:
    """Sees the nodes in order."""
    is_stream = streamer.note(node)
    if streamer.graph.loops[node] or node in streamer.streams:
        return
    with _refusing(node):
        if node.op is Op.LOOP:
            if node in streamer.timed and not streamer.given(node):
                add_loop(streamer, node)
        elif is_stream and node.op is Op.SCAN and node.attrs["axis"] in streamer.time.axes(node):
            add_scan(streamer, node)
        elif is_stream:
            streamer.add(node)


def _results(streamer: Streamer, asked: Mapping[str, int]) -> tuple[dict[str, Node], list[TimeAxis], int]:
    """What a run returns of each output, the time axis of those that have one, and the greatest delay."""
    results, timed, delay = {}, [], 0
    for name, node in streamer.graph.outputs.items():
        axes = streamer.time.axes(node)
        if node not in streamer.timed or not (axes or streamer.rules.ends_unseen):
            results[name] = streamer.whole(node)
            continue
        if (len(axes) > 1 and not streamer.given(node)) or node in streamer.rules.merges:
            raise CannotStreamError(node, "an output needs one time axis, and nothing else in it")
        axis = asked.get(name, streamer.sole_axis(node))
        with _refusing(node):
            ready = streamer.time.earliest(streamer.ready(node, axis))
            results[name] = streamer.window(node, axis, streamer.window_of(ready, node.shape[axis]))
            delay = max(delay, streamer.time.delay(ready, node.shape[axis]))
        timed.append(TimeAxis(name, axis))
    return results, timed, delay


def _finished(streamer: Streamer, graph: Graph, inputs: list[TimeAxis], outputs: list[TimeAxis], delay: int) -> Graph:
    """Gives the source model's names to the values of a run, and binds the state."""
    kept = set(post_order((*graph.inputs, *graph.results, *streamer.state.updates.values()), lambda node: node.args))
    found = {name: streamer.streams[x].fresh if x in streamer.streams else x for name, x in graph.names.items()}
    names = {name: node for name, node in found.items() if node in kept}
    return streamer.state.bind(replace(graph, names=names), inputs, outputs, delay)


def stream_inputs(graph: Graph, axes: Mapping[str, int]) -> Graph:
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    time = Timeline(_time_symbol("input", {name: inputs[name].shape[axis] for name, axis in axes.items()}))
    graph, longest = prepared(graph, time)
    streamer = Streamer(graph, Positions(graph, time))
    state = streamer.state
    for name, node in inputs.items():
        if time.axes(node) != ([axes[name]] if name in axes else []):
            raise GraphkilnError(
                f"stream: input {name!r} has the length {time.symbol} too, so it needs one axis in `stream`"
            )
        if name in axes:
            shape = with_length(node.shape, axes[name], state.chunk)
            inputs[name] = make(Op.INPUT, name=name, dtype=node.dtype, shape=shape)
            streamer.streams[node] = Stream(
                axes[name], Ready(time.length), Window(state.seen, state.chunk), inputs[name]
            )
    for node in graph.nodes:
        _advance(streamer, node)
    for node in (*graph.lengths.values(), *graph.updates.values()):
        if node in streamer.timed:
            raise CannotStreamError(node, "a length or a state is computed from the whole signal")

    def so_far(guard: Guard) -> Guard:
        return replace(guard, left=time.at(guard.left, streamer.now), right=time.at(guard.right, streamer.now))

    at_the_end = (guard if so_far(guard) == guard else so_far(guard).under([state.final]) for guard in graph.guards)
    results, timed, delay = _results(streamer, {})
    updates = {own: _once_a_signal(own, update, state.final) for own, update in graph.updates.items()}
    guards = (*map(so_far, longest), *at_the_end)
    graph = replace(graph, inputs=tuple(inputs.values()), outputs=results, updates=updates, assumed=guards)
    graph = _finished(streamer, graph, [TimeAxis(name, axis) for name, axis in axes.items()], timed, delay)
    for node in graph.nodes:
        if any(map(time.varies, node.symbolic)):
            raise CannotStreamError(node, "what it reads depends on the length of the whole signal")
    return graph


def _once_a_signal(state: Node, update: Node, final: Dim) -> Node:
    """The model's own state, such as the count that seeds its noise, moves on as it would in one whole run."""
    if state.attrs.get("in_place"):
        raise CannotStreamError(update, "it writes a state in place, which would happen again with every chunk")
    new = Maker(update)
    return new(Op.WHERE, new.cast(length_value(final), BOOL), update, state)


def _time_symbol(kind: str, lengths: Mapping[str, Dim]) -> Symbol:
    for name, length in lengths.items():
        if isinstance(length, int):
            raise GraphkilnError(f"stream: that axis of {kind} {name!r} is fixed at {length}; export it as dynamic")
    symbols = {v for length in lengths.values() for v in dims.variables(length) if isinstance(v, Symbol)}
    if len(symbols) > 1 or (kind == "input" and set(map(dims.as_atom, lengths.values())) != symbols):
        raise GraphkilnError(f"stream: the axes must have one length between them, not {dict(lengths)}")
    return symbols.pop()


def stream_outputs(graph: Graph, axes: Mapping[str, int]) -> tuple[Graph, Graph]:
    """The part that needs the whole input, and the rest, as a stream that takes the first part's outputs.

    Those include each length that the rest needs, by its own name, and the signal's as `PACE`.
    """
    time = Timeline(_time_symbol("output", {name: graph.outputs[name].shape[axis] for name, axis in axes.items()}))
    graph, _ = prepared(graph, time)
    positions, total = Positions(graph, time), dims.symbol(f"{time.symbol}_total")
    whole = set(post_order((*graph.lengths.values(), *graph.updates.values()), lambda node: node.args))
    handed: dict[Node, Node] = {}

    def given(node: Node) -> Node | None:
        if node in whole and node not in handed:
            shape = tuple(time.at(dim, total) for dim in node.shape)
            handed[node] = make(Op.INPUT, name=f"graphkiln.value{len(handed)}", dtype=node.dtype, shape=shape)
        return handed[node] if node in whole else None

    refusals = _find_whole(Streamer(graph, positions, total, given), whole)
    streamer = Streamer(graph, positions, total, given)
    for node in graph.nodes:
        _advance(streamer, node)
    products = {node: typical(work_of(node)) for node in graph.nodes if node.op in ANCHORS and time.axes(node)}
    if refusals and sum(products[node] for node in products.keys() - whole) <= _LEAST_SHARE * sum(products.values()):
        raise refusals[-1]

    results, timed, delay = _results(streamer, axes)
    nodes = set(post_order((*results.values(), *streamer.state.updates.values()), lambda node: node.args))
    used = {old: node for old, node in handed.items() if node in nodes}
    symbols = {dims.of(v) for node in nodes for dim in node.symbolic for v in dims.variables(dim)}
    lengths = [length_input(f"{LENGTH}{each}", each) for each in sorted(symbols - streamer.state.symbols, key=str)]
    inputs = (length_input(PACE, streamer.state.chunk), *used.values(), *lengths)
    rest = Graph(graph.name, inputs, results, {}, graph.names, (), graph.source_ops)
    outputs = {node.attrs["name"]: old for old, node in used.items()} | {PACE: length_value(time.length)}
    for node in lengths:
        outputs[node.attrs["name"]] = length_value(time.length if node.shape[0] == total else node.shape[0])
    sizes = {f"{SIZE}{name}": length_value(graph.outputs[name].shape[axis]) for name, axis in axes.items()}
    first = replace(graph, outputs=outputs | sizes, assumed=graph.guards)
    return first, _finished(streamer, rest, [TimeAxis(PACE, 0)], timed, delay)


def _find_whole(trial: Streamer, whole: set[Node]) -> list[CannotStreamError]:
    """Adds to `whole` the values that cannot stream, the data that has no time, and the data behind these."""
    graph, data, refusals = trial.graph, trial.positions.data, []
    for node in graph.nodes:
        if node.op in (Op.INPUT, Op.STATE) or (node.op is Op.FINAL and node.args[0] in whole):
            whole.add(node)
        try:
            _advance(trial, node)
        except CannotStreamError as refusal:
            whole.add(node)
            refusals.append(refusal)
        if node not in trial.timed and node in data and not graph.loops[node]:
            whole.add(node)
    behind = post_order(whole, lambda node: node.args)
    whole &= trial.timed
    whole |= data.intersection(behind)
    return refusals
