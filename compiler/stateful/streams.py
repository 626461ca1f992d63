"""The two kinds of streaming: a model that takes its input in chunks, and one that gives its output in pieces."""

from collections.abc import Mapping
from dataclasses import replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.passes.attention import find_attention
from graphkiln.compiler.passes.convs import fold_explicit_padding
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.rewrite import Rules, rewrite, rewrite_knowing, zero
from graphkiln.compiler.passes.rounding import work_of
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.stateful.cuts import Window
from graphkiln.compiler.stateful.nodes import length_input, length_value, with_length
from graphkiln.compiler.stateful.probes import Probes
from graphkiln.compiler.stateful.recurrences import add_loop, add_scan
from graphkiln.compiler.stateful.streamer import Stream, Streamer
from graphkiln.compiler.stateful.binding import bind_state
from graphkiln.compiler.stateful.timeline import CannotStreamError, Ready, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import UINT8
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import ANCHORS, Op
from graphkiln.ir.wiring import LENGTH, PACE, SEEN, SIZE, Streamed, Wiring

_LEAST_SHARE = 0.1  # Of a model's products, that pieces must put off to be worth the name.

_rules = Rules()
_rules.on(Op.CONV)(fold_explicit_padding)


def _prepared(graph: Graph, symbol: Symbol) -> Graph:
    probes = Probes(graph, Timeline(symbol))
    graph = rewrite_knowing(graph, lambda _, original: probes.fixed(original))
    return rewrite(find_attention(merge_duplicates(simplify(graph))), _rules)


def _advance(streamer: Streamer, node: Node) -> None:
    """Sees the nodes in order."""
    needed = streamer.note(node)
    if node.op is Op.LOOP and node in streamer.timed and not streamer.graph.loops[node] and not streamer.sources(node):
        add_loop(streamer, node)
    elif needed and node not in streamer.streams and not streamer.graph.loops[node] and node.op is not Op.LOOP:
        runs_on = node.op is Op.SCAN and node.attrs["axis"] in streamer.time.axes(node)
        (add_scan if runs_on else Streamer.add)(streamer, node)


def _result(streamer: Streamer, node: Node) -> tuple[Node, int]:
    """What a run returns of a value, and its delay."""
    if node not in streamer.timed:
        return streamer.whole(node), 0
    if len(streamer.time.axes(node)) > 1 or node in streamer.cuts.folds:
        raise CannotStreamError(node, "an output needs one time axis, and nothing else in it")
    ready = streamer.time.earliest(streamer.ready(node, axis := streamer.sole_axis(node)))
    fresh = streamer.window(node, axis, streamer.window_of(ready, node.shape[axis]))
    return fresh, streamer.time.delay(ready, node.shape[axis])


def _finished(streamer: Streamer, base: Graph, streamed: list[Streamed]) -> Graph:
    """`base` has the new inputs, and the outputs as they were."""
    results = {name: _result(streamer, node) for name, node in base.outputs.items()}
    streamer.tied[SEEN] = make(Op.BROADCAST, zero(UINT8), shape=(streamer.seen + streamer.chunk, 0))
    outputs = {name: node for name, (node, _) in results.items()}
    outputs |= {f"{name}.next": node for name, node in streamer.tied.items()}
    wiring = Wiring(streamed=tuple(streamed), delay=max(delay for _, delay in results.values()))
    found = {name: streamer.streams[x].fresh if x in streamer.streams else x for name, x in base.names.items()}
    graph = replace(base, inputs=(*base.inputs, *streamer.inputs), outputs=outputs, wiring=wiring)
    kept = set(graph.nodes)
    graph = replace(graph, names={name: node for name, node in found.items() if node in kept})
    return bind_state(graph, {name: f"{name}.next" for name in streamer.tied}, streamer.most)


def stream_inputs(graph: Graph, axes: Mapping[str, int], caches: bool) -> Graph:
    """With `caches`, attention's keys and values grow in place."""
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    symbol = _time_symbol("input", {name: inputs[name].shape[axis] for name, axis in axes.items()})
    streamer = Streamer(graph := _prepared(graph, symbol), symbol, caches)
    time, now = streamer.time, streamer.seen + streamer.chunk
    for name, node in inputs.items():
        if time.axes(node) != ([axes[name]] if name in axes else []):
            raise GraphkilnError(
                f"stream: input {name!r} has the length {symbol} too, so it needs one axis in `stream`"
            )
        if name in axes:
            shape = with_length(node.shape, axes[name], streamer.chunk)
            inputs[name] = fresh = make(Op.INPUT, name=name, dtype=node.dtype, shape=shape)
            window = Window(streamer.seen, streamer.chunk)
            streamer.streams[node] = Stream(axes[name], Ready(dims.of(symbol)), window, fresh)
    for node in graph.nodes:
        _advance(streamer, node)
    for node in (node for node in (*graph.lengths.values(), *graph.updates.values()) if node in streamer.timed):
        raise CannotStreamError(node, "a length or a state is computed from the whole signal")

    def at_the_end(guard: Guard) -> Guard:
        if not (time.varies(guard.left) or time.varies(guard.right)):
            return guard
        ends = (time.put(guard.left, now), guard.relation, time.put(guard.right, now))
        return Guard(*ends, guard.origin).under([streamer.final])

    base = replace(graph, inputs=tuple(inputs.values()), assumed=tuple(map(at_the_end, graph.guards)))
    return _finished(streamer, base, [Streamed(name, axis) for name, axis in axes.items()])


def _time_symbol(kind: str, lengths: Mapping[str, Dim]) -> Symbol:
    for name, length in lengths.items():
        if isinstance(length, int):
            raise GraphkilnError(f"stream: that axis of {kind} {name!r} is fixed at {length}; export it as dynamic")
    symbols = {v for length in lengths.values() for v in dims.variables(length) if isinstance(v, Symbol)}
    if len(symbols) > 1 or (kind == "input" and set(map(dims.as_atom, lengths.values())) != symbols):
        raise GraphkilnError(f"stream: the axes must have one length between them, not {dict(lengths)}")
    return symbols.pop()


def stream_outputs(graph: Graph, axes: Mapping[str, int], caches: bool) -> tuple[Graph, Graph]:
    """The part that needs the whole input, and the rest, as a stream that takes the first part's outputs.

    Those include each length that the rest needs, by its own name, and the signal's as `PACE`.
    """
    symbol = _time_symbol("output", {name: graph.outputs[name].shape[axis] for name, axis in axes.items()})
    graph, total = _prepared(graph, symbol), dims.symbol(f"{symbol}_total")
    whole, refusals = _needed_whole(graph, symbol, caches)
    handed: dict[Node, Node] = {}

    def source(node: Node) -> Node | None:
        if node in whole and node not in handed:
            shape = tuple(dims.substitute(dim, {symbol: total}) for dim in node.shape)
            handed[node] = make(Op.INPUT, name=f"graphkiln.value{len(handed)}", dtype=node.dtype, shape=shape)
        return handed.get(node)

    streamer = Streamer(graph, symbol, caches, total, source)
    for node in graph.nodes:
        _advance(streamer, node)
    products = {node: typical(work_of(node)) for node in graph.nodes if node.op in ANCHORS and streamer.time.axes(node)}
    if refusals and sum(products[node] for node in products.keys() - whole) <= _LEAST_SHARE * sum(products.values()):
        raise refusals[-1]

    pace = length_input(PACE, streamer.chunk)
    roots = [*(_result(streamer, node)[0] for node in graph.outputs.values()), *streamer.tied.values()]
    nodes = set(post_order(roots, lambda node: node.args))
    used = {old: node for old, node in handed.items() if node in nodes}
    own = {v for node in (pace, *streamer.inputs) for v in dims.variables(node.shape[0])} | _cache_lengths(streamer)
    symbols = sorted({v for node in nodes for dim in node.symbolic for v in dims.variables(dim)} - own, key=str)
    lengths = [length_input(f"{LENGTH}{each}", dims.of(each)) for each in symbols]
    rest = Graph(graph.name, (pace, *used.values(), *lengths), graph.outputs, {}, graph.names, (), graph.source_ops)
    outputs = {node.attrs["name"]: old for old, node in used.items()} | {PACE: length_value(dims.of(symbol))}
    for node in lengths:
        outputs[node.attrs["name"]] = length_value(dims.of(symbol) if node.shape[0] == total else node.shape[0])
    sizes = {f"{SIZE}{name}": length_value(graph.outputs[name].shape[axis]) for name, axis in axes.items()}
    first = replace(graph, outputs=outputs | sizes, assumed=graph.guards)
    return first, _finished(streamer, rest, [Streamed(PACE, 0)])


def _cache_lengths(streamer: Streamer) -> set[dims.Variable]:
    prefix = f"{streamer.time.symbol}_kept"
    return {
        v for node in streamer.inputs for dim in node.shape for v in dims.variables(dim) if v.name.startswith(prefix)
    }


def _needed_whole(graph: Graph, symbol: Symbol, caches: bool) -> tuple[set[Node], list[CannotStreamError]]:
    """The values of data that cannot stream, those that have no time, and all that these are computed from."""
    whole: set[Node] = set(post_order((*graph.lengths.values(), *graph.updates.values()), lambda node: node.args))
    refusals: list[CannotStreamError] = []
    total = dims.symbol(f"{symbol}_total")

    def stand_in(node: Node) -> Node | None:
        if node not in whole:
            return None
        shape = tuple(dims.substitute(dim, {symbol: total}) for dim in node.shape)
        return make(Op.INPUT, name="whole", dtype=node.dtype, shape=shape)

    streamer = Streamer(graph, symbol, caches, total, stand_in)
    for node in graph.nodes:
        whole |= {node} if node.op in (Op.INPUT, Op.STATE) or (node.op is Op.FINAL and node.args[0] in whole) else set()
        try:
            _advance(streamer, node)
        except CannotStreamError as refusal:
            whole.add(node)
            refusals.append(refusal)
        if node not in streamer.timed and streamer.probes.is_data(node) and not graph.loops[node]:
            whole.add(node)
    behind = post_order(whole, lambda node: node.args)
    return {
        node for node in behind if streamer.probes.is_data(node) or (node in whole and node in streamer.timed)
    }, refusals
