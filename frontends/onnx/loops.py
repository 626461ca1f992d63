"""The converter for Loop."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, NodeProto

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.branches import settled
from graphkiln.frontends.onnx.call import OnnxNode, Value
from graphkiln.frontends.onnx.functions import reads_of
from graphkiln.frontends.onnx.iteration import IMPORTS, Iteration, Outcome, Step, condition_of, tensors_of
from graphkiln.frontends.onnx.lists import AnySequence, Ragged, chained, joined, length_of
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL

_ENDLESS = 1 << 62  # Iterations.


def convert_loop(call: OnnxNode) -> Sequence[Value]:
    """What is only appended to is collected as rows, so that it is never copied and the body's shapes may stay."""
    graph, states = call.attr("body"), call.inputs[2:]
    appends = {n: node for n in range(len(states)) if (node := _append_to(graph, n))}
    others = [state for n, state in enumerate(states) if n not in appends]
    outcome = _repeat(call, _with_rows(graph, appends), others)
    finals, scans = list(outcome.states), len(outcome.rows) - len(appends)
    for (n, node), rows in zip(appends.items(), outcome.rows[scans:], strict=True):
        finals.insert(n, _appended(call, states[n], rows, node))
    return [*finals, *(joined(rows, 0, new_axis=True) for rows in outcome.rows[:scans])]


def _append_to(body: GraphProto, state: int) -> NodeProto | None:
    """The node that adds to the end of a state, if nothing else reads either the old value or the new."""
    if state + 2 >= len(body.input) or state + 1 >= len(body.output):
        return None
    old, new = body.input[state + 2].name, body.output[state + 1].name
    read = [*(name for node in body.node for name in reads_of(node)), *(output.name for output in body.output)]
    found = (n for n in body.node if n.op_type in ("Concat", "SequenceInsert") and len(n.input) == 2)
    node = next((n for n in found if (n.input[0], *n.output) == (old, new)), None)
    return node if read.count(old) == read.count(new) == 1 else None


def _with_rows(body: GraphProto, appends: Mapping[int, NodeProto]) -> GraphProto:
    (changed := GraphProto()).CopyFrom(body)
    for state in reversed(list(appends)):
        del changed.input[state + 2], changed.output[state + 1]
    for node in appends.values():
        changed.output.add(name=node.input[1])
    return changed


def _appended(call: OnnxNode, start: Value, rows: AnySequence, node: NodeProto) -> Value:
    if isinstance(start, AnySequence):
        return rows if length_of(start) == 0 else chained(call.builder, start, rows)
    (start,) = tensors_of([start])
    axis = next(attribute.i for attribute in node.attribute if attribute.name == "axis")
    added = rows.joined(axis, False, like=start.shape) if isinstance(rows, Ragged) else joined(rows, axis, False)
    return ops.concat([start, added], axis)


def _repeat(call: OnnxNode, graph: GraphProto, states: list[Value]) -> Outcome:
    builder, limit, test, true = call.builder, call.optional(0), call.optional(1), call.builder.constant(True)

    def body(number: Tensor, values: Sequence[Value]) -> Step:
        again, *results = call.subgraph(graph, [number, true, *values], IMPORTS)
        return Step(None if test is None else _as_test(settled(builder, again)), results)

    most = _ENDLESS if limit is None else call.known.length(ops.maximum(limit.reshape(()), 0))
    return Iteration(call, body, states).run(most, 1 if test is None else condition_of(call, _as_test(test)))


def _as_test(value: Value) -> Tensor:
    return tensors_of([value])[0].reshape(()).astype(BOOL)
