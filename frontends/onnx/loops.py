"""The converter for Loop."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from onnx import GraphProto, NodeProto

from graphkiln.frontends import ops
from graphkiln.frontends.builder import UnsteadyLoopError
from graphkiln.frontends.onnx.call import OnnxNode, Rows, TensorList, Value
from graphkiln.frontends.onnx.functions import reads_of
from graphkiln.frontends.onnx.iteration import Iteration, condition_of, tensors_of
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, INT64

_ENDLESS = 1 << 62  # Iterations.


def convert_loop(call: OnnxNode) -> Sequence[Value]:
    """What is only appended to is collected as rows, so that the loop's own shapes stay the same."""
    graph, states, draws = call.attr("body"), call.inputs[2:], call.builder.draws
    wanted = any(call.proto.output[len(states) :])
    if appends := {n: node for n in range(len(states)) if (node := _append_to(graph, n))}:
        others = [state for n, state in enumerate(states) if n not in appends]
        with suppress(UnsteadyLoopError):
            results = list(_repeat(call, _with_rows(graph, appends), others, rows=True, unroll=False))
            collected = dict(zip(appends, tensors_of(results[-len(appends) :]), strict=True))
            for n, rows in collected.items():
                results.insert(n, _appended(states[n], rows, appends[n]))
            return results[: -len(appends)]
    call.builder.draws = draws
    try:
        return _repeat(call, graph, states, wanted, unroll=True)
    except UnsteadyLoopError:
        if (limit := call.optional(0)) is not None:
            call.decide(limit)  # If it is one of the model's inputs, that is compiled for each of its values.
        raise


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


def _appended(start: Value, rows: Tensor, node: NodeProto) -> Value:
    if isinstance(start, Tensor):
        axis = next(attribute.i for attribute in node.attribute if attribute.name == "axis")
        return ops.concat([start, Rows(rows).joined(axis, new_axis=False)], axis)
    if not isinstance(start, TensorList) or any(x.shape != rows.shape[1:] for x in start.tensors):
        raise UnsteadyLoopError("the items of a sequence differ in shape")
    return Rows(ops.concat([*(x[None] for x in start.tensors), rows]))


def _repeat(call: OnnxNode, graph: GraphProto, states: list[Value], rows: bool, unroll: bool) -> Sequence[Value]:
    """`rows` says whether the body's other results are needed, and `unroll` whether shapes may change."""
    builder, limit, test, true = call.builder, call.optional(0), call.optional(1), call.builder.constant(True)
    limit = builder.constant(_ENDLESS) if limit is None else ops.maximum(limit.reshape(()), 0)
    starts = true if test is None else test.reshape(()).astype(BOOL)

    def body(number: Tensor, values: Sequence[Value], copies: int) -> tuple[Tensor, list[Value]]:
        again, *results = call.subgraph(graph, [number, true, *values], copies)
        return true if test is None else tensors_of([again])[0].reshape(()).astype(BOOL), results

    def to_the_end(number: Tensor, values: Sequence[Value], copies: int) -> list[Value]:
        again, results = body(number, values, copies)
        if call.known.truth(again) != 1:
            raise _MayStopEarlyError
        return results

    def while_true(number: Tensor, values: Sequence[Value], copies: int) -> list[Value]:
        again, results = body(number, values[2:], copies)
        return [(again & (number + 1 < limit)).astype(INT64), number + 1, *results]

    def goes_on(done: int, values: Sequence[Value]) -> Dim:
        ended = dims.at_most(call.known.length(limit), done)
        return 0 if ended else condition_of(call, tensors_of(values)[0] != 0)

    draws = builder.draws
    if nested := builder.varies(starts) or builder.varies(limit):  # No length can say whether it starts at all.
        count: Dim = _ENDLESS
    else:
        count = call.known.length(limit) * condition_of(call, starts)
        with suppress(_MayStopEarlyError):
            return (Iteration.run if unroll else Iteration.native)(Iteration(call, to_the_end, states), count)
    builder.draws, zero = draws, builder.constant(0)
    stopping = Iteration(call, while_true, [zero, zero, *states])
    try:
        _, done, *finals = stopping.native(count, flag=0)
    except UnsteadyLoopError:
        if builder.counters or not unroll:
            raise
        builder.draws = draws
        return stopping.unrolled_while(dims.minimum(count, 1), goes_on, call.known.length(limit))[2:]
    if nested:
        done, *finals = (
            ops.where(starts & (limit > 0), a, b)
            for a, b in zip([done, *finals], [zero, *tensors_of(states)], strict=True)
        )
    if not rows:
        return finals
    builder.draws = draws  # The rows need room, so the loop runs again, now that its length is known.
    return Iteration(call, lambda *args: body(*args)[1], states).native(builder.measure(done))


class _MayStopEarlyError(Exception):
    """The body of a Loop computes its condition."""
