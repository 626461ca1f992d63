"""Converters for If, Loop and Scan."""

from collections.abc import Iterator, Sequence

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import UnsteadyLoopError
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Value
from graphkiln.frontends.onnx.iteration import Iteration, condition_of, tensors_of
from graphkiln.frontends.onnx.loops import convert_loop
from graphkiln.frontends.ops.arrays import flip
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.ops import Op
from graphkiln.ir.undecided import UndecidedError


def _if(call: OnnxNode) -> list[Value]:
    """Only the branch that is taken runs, unless the choice differs between the iterations of a loop."""
    builder, test = call.builder, call[0].astype(BOOL).reshape(())

    def branch(taken: Dim) -> list[Value]:
        return call.subgraph(call.attr("then_branch" if taken else "else_branch"), [], 1)

    if builder.varies(test) and call.known.truth(test) is None:
        return [_select(test, *pair) for pair in zip(branch(1), branch(0), strict=True)]
    if isinstance(chosen := condition_of(call, test), int):
        return branch(chosen)
    if chosen in call.answers:
        return branch(call.answers[chosen] == 1)
    sides, faults = [], {}
    for taken, holds in ((1, chosen), (0, 1 - chosen)):
        try:
            with builder.within((*builder.branch, holds)):
                sides.append(branch(taken))
        except (UndecidedError, UnsteadyLoopError):
            raise
        except GraphkilnError as error:
            faults[taken] = error
    for taken, fault in faults.items():  # It is an error only for a run that takes that branch.
        if not sides:
            raise fault
        with builder.scope(f"{builder.origin}, whose branch cannot run ({fault}),"):
            builder.assume(chosen, "!=", taken)
        return branch(1 - taken)
    pairs = [(a, b) for a, b in zip(*sides, strict=True) if isinstance(a, Tensor) and isinstance(b, Tensor)]
    if len(pairs) == len(sides[0]) and all(a.ndim == b.ndim for a, b in pairs):
        return [builder.make_as_is(Op.EITHER, a, b, condition=chosen) for a, b in pairs]
    if (decided := call.decide(test if call.known.truth(test) is None else chosen)) is None:
        raise GraphkilnError("its branches give sequences or different ranks, and its condition depends on data")
    return branch(decided)


def _select(test: Tensor, a: Value, b: Value) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
        raise GraphkilnError("inside a loop, both branches must give tensors of the same shapes")
    return ops.where(test, a, b)


def _scan(call: OnnxNode) -> Sequence[Value]:
    if call.opset > 8:
        return _scan_one(call, call.operands, call.attr("scan_input_directions", ()))
    if call.optional(0) is not None:
        raise GraphkilnError("sequence_lens is not supported; convert the model to opset 9 or later")
    batched = tensors_of(call.inputs[1:])

    def row(number: Tensor, _states: Sequence[Value], _copies: int) -> list[Value]:
        return list(_scan_one(call, [ops.take(x, number) for x in batched], call.attr("directions", ())))

    return Iteration(call, row, []).run(batched[0].shape[0])


def _scan_one(call: OnnxNode, operands: list[Tensor], backwards: Sequence[int]) -> Sequence[Value]:
    if not 0 < (scanned := call.attr("num_scan_inputs")) <= len(operands):
        raise GraphkilnError(f"it cannot scan {scanned} of its {len(operands)} inputs")
    states, sequences = operands[:-scanned], []
    for x, axis, backward in _with_options(operands[-scanned:], call.attr("scan_input_axes", ()), backwards):
        sequences.append(_move_axis(flip(x, axis) if backward else x, axis, 0))
        call.builder.assume(sequences[-1].shape[0], "==", sequences[0].shape[0])

    def body(number: Tensor, values: Sequence[Value], copies: int) -> list[Value]:
        return call.subgraph(call.attr("body"), [*values, *(ops.take(x, number) for x in sequences)], copies)

    results = tensors_of(Iteration(call, body, states).run(sequences[0].shape[0]))
    options = call.attr("scan_output_axes", ()), call.attr("scan_output_directions", ())
    stacks = _with_options(results[len(states) :], *options)
    return [*results[: len(states)], *(_move_axis(flip(x, 0) if back else x, 0, axis) for x, axis, back in stacks)]


def _with_options(
    tensors: list[Tensor], axes: Sequence[int], backwards: Sequence[int]
) -> Iterator[tuple[Tensor, int, int]]:
    return zip(tensors, axes or [0] * len(tensors), backwards or [0] * len(tensors), strict=True)


def _move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(resolve_axis(target, x.ndim), order.pop(resolve_axis(source, x.ndim)))
    return x.transpose(order)


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": convert_loop, "Scan": _scan}
