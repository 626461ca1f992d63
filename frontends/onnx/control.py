"""Converters for If, Loop and Scan."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from onnx import GraphProto

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.branches import alike, each_side, either
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Value
from graphkiln.frontends.onnx.iteration import IMPORTS, Iteration, Step, condition_of, tensors_of
from graphkiln.frontends.onnx.lists import joined
from graphkiln.frontends.onnx.loops import convert_loop
from graphkiln.frontends.ops.arrays import flip, move_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL

# The ops that cost little, and cannot fail on any values.
_HARMLESS = {"Abs", "Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Relu", "Sigmoid", "Sub", "Tanh", "Where"}
_HARMLESS |= {"And", "Cast", "Constant", "Equal", "Greater", "GreaterOrEqual", "Identity", "Less", "Not", "Or"}


def _if(call: OnnxNode) -> Sequence[Value]:
    """Only the branch that is taken runs, unless both are harmless and a loop would have to stop to choose."""
    builder, test = call.builder, call[0].astype(BOOL).reshape(())
    graphs: dict[Dim, GraphProto] = {1: call.attr("then_branch"), 0: call.attr("else_branch")}

    def branch(taken: Dim) -> list[Value]:
        return call.subgraph(graphs[taken], [], 1)

    harmless = all(node.op_type in _HARMLESS for graph in graphs.values() for node in graph.node)
    if harmless and builder.varies(test) and call.known.truth(test) is None:
        with suppress(GraphkilnError), builder.attempt():
            return [_select(test, *pair) for pair in zip(branch(1), branch(0), strict=True)]
    if isinstance(chosen := condition_of(call, test), int):
        return branch(chosen)
    if chosen in call.answers:
        return branch(call.answers[chosen] == 1)
    if len(sides := each_side(builder, chosen, branch)) == 1:
        return branch(*sides)
    pairs = list(zip(sides[1], sides[0], strict=True))
    if not all(alike(*pair) for pair in pairs):
        decided = call.decide(test if call.known.truth(test) is None else chosen)
        if decided is not None:
            return branch(decided)
        return [either(builder, 1 - chosen, b, a) for a, b in pairs]  # PyTorch's `squeeze` takes the first, as a rule.
    return [either(builder, chosen, *pair) for pair in pairs]


def _select(test: Tensor, a: Value, b: Value) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
        raise GraphkilnError("only tensors of one shape can be selected from")
    return ops.where(test, a, b)


def _scan(call: OnnxNode) -> Sequence[Value]:
    if call.opset > 8:
        return _scan_one(call, call.operands, call.attr("scan_input_directions", ()))
    if call.optional(0) is not None:
        raise GraphkilnError("sequence_lens is not supported; convert the model to opset 9 or later")
    batched = tensors_of(call.inputs[1:])

    def row(number: Tensor, _states: Sequence[Value]) -> Step:
        return Step(None, _scan_one(call, [ops.take(x, number) for x in batched], call.attr("directions", ())))

    return [joined(rows, 0, new_axis=True) for rows in Iteration(call, row, []).run(batched[0].shape[0]).rows]


def _scan_one(call: OnnxNode, operands: list[Tensor], backwards: Sequence[int]) -> Sequence[Value]:
    if not 0 < (scanned := call.attr("num_scan_inputs")) <= len(operands):
        raise GraphkilnError(f"it cannot scan {scanned} of its {len(operands)} inputs")
    states, sequences = operands[:-scanned], []
    for x, axis, backward in _with_options(operands[-scanned:], call.attr("scan_input_axes", ()), backwards):
        sequences.append(move_axis(flip(x, axis) if backward else x, axis, 0))
        steps = sequences[0].shape[0], sequences[-1].shape[0]
        call.builder.assume(steps[0], "==", steps[1], "scanned inputs of one length, not {0} and {1}")

    def body(number: Tensor, values: Sequence[Value]) -> Step:
        inputs = [*values, *(ops.take(x, number) for x in sequences)]
        return Step(None, call.subgraph(call.attr("body"), inputs, IMPORTS))

    finals, rows = Iteration(call, body, states, steady=True).run(sequences[0].shape[0])
    options = call.attr("scan_output_axes", ()), call.attr("scan_output_directions", ())
    stacks = _with_options([joined(each, 0, new_axis=True) for each in rows], *options)
    return [*finals, *(move_axis(flip(x, 0) if back else x, 0, axis) for x, axis, back in stacks)]


def _with_options(
    tensors: list[Tensor], axes: Sequence[int], backwards: Sequence[int]
) -> Iterator[tuple[Tensor, int, int]]:
    return zip(tensors, axes or [0] * len(tensors), backwards or [0] * len(tensors), strict=True)


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": convert_loop, "Scan": _scan}
