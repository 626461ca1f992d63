"""Applies the options `state` and `stream` to a graph."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.compiler.stateful.binding import bind_state, remember_feeds
from graphkiln.compiler.stateful.pairs import find_pairs
from graphkiln.compiler.stateful.streams import stream_inputs, stream_outputs
from graphkiln.ir.graph import Graph
from graphkiln.ir.plan import RANDOM_STATE
from graphkiln.ir.plan.options import Options, Part
from graphkiln.ir.signature import suggest


def apply_options(graph: Graph, options: Options, part: Part = Part.WHOLE) -> Graph:
    """A model that streams its outputs is the whole graph, and a head and a tail that take its place in `iterate`."""
    pairs = find_pairs(graph, options.state) if options.state else {}
    if options.state and not pairs and all(state.attrs["name"] == RANDOM_STATE for state in graph.updates):
        inputs, outputs = [spec.name for spec in graph.input_specs], list(graph.outputs)
        raise GraphkilnError(
            f"state='auto' finds no pair among the inputs {inputs!s:.300} and the outputs {outputs!s:.300};"
            " pass state={input: output}"
        )
    if options.stream:
        axes, of_inputs = _axes(graph, dict(options.stream))
        if of_inputs:
            graph = stream_inputs(graph, axes)
        elif options.state:
            raise GraphkilnError("a model that streams its outputs cannot also take `state`")
        elif part is not Part.WHOLE:
            head, tail = stream_outputs(graph, axes)
            return head if part is Part.HEAD else tail
    if pairs:
        graph = bind_state(merge_duplicates(simplify(graph)), pairs)
    return remember_feeds(graph) if graph.streaming.inputs else graph


def _axes(graph: Graph, asked: dict[str, int]) -> tuple[dict[str, int], bool]:
    """Counted from the start, and whether they are those of inputs."""
    inputs = {node.attrs["name"]: node for node in graph.inputs}
    ports = {**graph.outputs, **inputs}
    for name, axis in asked.items():
        if name not in ports:
            raise GraphkilnError(f"stream: the model has no input or output named {name!r}{suggest(name, ports)}")
        if not -len(ports[name].shape) <= axis < len(ports[name].shape):
            raise GraphkilnError(f"stream: {name!r} has {len(ports[name].shape)} axes, and so no axis {axis}")
    if len(kinds := {name in inputs for name in asked}) > 1:
        raise GraphkilnError(f"stream: name either inputs or outputs, not both, as {list(asked)} does")
    return {name: axis % len(ports[name].shape) for name, axis in asked.items()}, kinds.pop()
