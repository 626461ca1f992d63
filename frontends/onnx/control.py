"""Converters for If, Loop and Scan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import UnsteadyLoopError
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Value
from graphkiln.frontends.ops.arrays import flip, full_like
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.ops import Op

_ENDLESS = 1 << 62  # Iterations.
_PASSES = 4  # How often the body of a native loop may be imported.


def _if(call: OnnxNode) -> list[Value]:
    """Only the branch that is taken runs, unless the choice differs between the iterations of a loop."""
    builder, test = call.builder, call[0].astype(BOOL).reshape(())

    def branch(taken: Dim) -> list[Value]:
        return call.subgraph(call.attr("then_branch" if taken else "else_branch"), [], 1)

    if builder._varies(test) and call.known.truth(test) is None:
        return [_select(test, *pair) for pair in zip(branch(1), branch(0), strict=True)]
    if isinstance(chosen := _condition(call, test), int):
        return branch(chosen)
    if chosen in call.answers:
        return branch(call.answers[chosen] == 1)
    sides = []
    for taken, holds in ((1, chosen), (0, 1 - chosen)):
        with builder._within((*builder._branch, holds)):
            sides.append(branch(taken))
    pairs = [(a, b) for a, b in zip(*sides, strict=True) if isinstance(a, Tensor) and isinstance(b, Tensor)]
    if len(pairs) == len(sides[0]) and all(a.ndim == b.ndim for a, b in pairs):
        return [builder._add(Op.EITHER, a, b, condition=chosen) for a, b in pairs]
    if (decided := call.decide(test if call.known.truth(test) is None else chosen)) is None:
        raise GraphkilnError("its branches give sequences or different ranks, and its condition depends on data")
    return branch(decided)


def _condition(call: OnnxNode, test: Tensor) -> Dim:
    """1 or 0."""
    return dims.minimum(call.builder._length(test), 1) if (known := call.known.truth(test)) is None else known


def _select(test: Tensor, a: Value, b: Value) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
        raise GraphkilnError("inside a loop, both branches must give tensors of the same shapes")
    return ops.where(test, a, b)


class _Iteration:
    """A loop that carries states, and stacks the other results of its body as rows.

    The body takes the iteration's number, the states, and how many copies of it there will be.
    """

    def __init__(
        self, call: OnnxNode, body: Callable[[Tensor, Sequence[Value], int], list[Value]], initial: Sequence[Value]
    ):
        self.builder, self.body, self.initial = call.builder, body, initial

    def run(self, count: Dim) -> Sequence[Value]:
        """In native code if every iteration has the same shapes, and otherwise unrolled."""
        try:
            return self.native(count, strict=isinstance(count, int) and count > 0)
        except UnsteadyLoopError:
            if not isinstance(count, int) or not count:
                raise
        states, rows = list(self.initial), []
        for number in range(count):
            results = self.body(self.builder.constant(number), states, count)
            states = results[: len(states)]
            rows.append(_tensors(results[len(states) :]))
        return [*states, *(ops.concat([row[None] for row in column]) for column in zip(*rows, strict=True))]

    def native(self, count: Dim, flag: int | None = None, strict: bool = False) -> list[Tensor]:
        """With a `flag`, there are no rows. Unless `strict`, lengths that may well be equal are checked in the run."""
        initial = _tensors(self.initial)
        rows = _tensors(self.trial()[len(initial) :]) if flag is None else []

        def step(number: Tensor, values: list[Tensor]) -> list[Tensor]:
            results = _tensors(self.body(number, values[: len(initial)], _PASSES))
            states = [_shaped_like(new, old, strict) for new, old in zip(results, initial, strict=False)]
            stacks = zip(values[len(initial) :], results[len(initial) :], strict=False)
            return [*states, *(ops.scatter(stack, row, number) for stack, row in stacks)]

        return self.builder._loop(count, [*initial, *(full_like(x, 0, (count, *x.shape)) for x in rows)], step, flag)

    def trial(self) -> list[Value]:
        """The results of one iteration, only to look at."""
        results: list[Value] = []
        draws = self.builder._draws

        def step(number: Tensor, states: list[Tensor]) -> list[Tensor]:
            results.extend(self.body(number, states, _PASSES))
            return states

        self.builder._loop(0, _tensors(self.initial), step)
        self.builder._draws = draws
        return results


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if len(tensors := [value for value in values if isinstance(value, Tensor)]) < len(values):
        raise UnsteadyLoopError("it carries a sequence or an optional")
    return tensors


def _shaped_like(new: Tensor, old: Tensor, strict: bool) -> Tensor:
    pairs = list(zip(new.shape, old.shape, strict=False))
    if new.ndim != old.ndim or any(a != b and (strict or Guard(a, "==", b).refuted) for a, b in pairs):
        raise UnsteadyLoopError(f"an iteration turns a {old} into a {new}")
    for a, b in pairs:
        new._builder._assume(a, "==", b)
    return new.reshape(old.shape)


def _loop(call: OnnxNode) -> Sequence[Value]:
    builder, graph, limit, test = call.builder, call.attr("body"), call.optional(0), call.optional(1)
    true, states = builder.constant(True), call.inputs[2:]
    limit = builder.constant(_ENDLESS) if limit is None else ops.maximum(limit.reshape(()), 0)
    starts = true if test is None else test.reshape(()).astype(BOOL)

    def body(number: Tensor, values: Sequence[Value], copies: int) -> tuple[Tensor, list[Value]]:
        again, *results = call.subgraph(graph, [number, true, *values], copies)
        return true if test is None else _tensors([again])[0].reshape(()).astype(BOOL), results

    def to_the_end(number: Tensor, values: Sequence[Value], copies: int) -> list[Value]:
        again, results = body(number, values, copies)
        if call.known.truth(again) != 1:
            raise _MayStopEarlyError
        return results

    def while_true(number: Tensor, values: Sequence[Value], copies: int) -> list[Value]:
        again, results = body(number, values[2:], copies)
        return [(again & (number + 1 < limit)).astype(INT64), number + 1, *results]

    draws = builder._draws
    if nested := builder._varies(starts) or builder._varies(limit):  # No length can say whether it starts at all.
        count: Dim = _ENDLESS
    else:
        count = call.known.length(limit) * _condition(call, starts)
        with suppress(_MayStopEarlyError):
            return _Iteration(call, to_the_end, states).run(count)
    builder._draws, zero = draws, builder.constant(0)
    _, done, *finals = _Iteration(call, while_true, [zero, zero, *states]).native(count, flag=0)
    if nested:
        done, *finals = (
            ops.where(starts & (limit > 0), a, b)
            for a, b in zip([done, *finals], [zero, *_tensors(states)], strict=True)
        )
    if not any(call.proto.output[len(states) :]):
        return finals
    builder._draws = draws  # The rows need room, so the loop runs again, now that its length is known.
    return _Iteration(call, lambda *args: body(*args)[1], states).native(builder._length(done))


class _MayStopEarlyError(Exception):
    """The body of a Loop computes its condition."""


def _scan(call: OnnxNode) -> Sequence[Value]:
    if call.opset > 8:
        return _scan_one(call, call.operands, call.attr("scan_input_directions", ()))
    if call.optional(0) is not None:
        raise GraphkilnError("sequence_lens is not supported; convert the model to opset 9 or later")
    batched = _tensors(call.inputs[1:])

    def row(number: Tensor, _states: Sequence[Value], _copies: int) -> list[Value]:
        return list(_scan_one(call, [ops.take(x, number) for x in batched], call.attr("directions", ())))

    return _Iteration(call, row, []).run(batched[0].shape[0])


def _scan_one(call: OnnxNode, operands: list[Tensor], backwards: Sequence[int]) -> Sequence[Value]:
    if not 0 < (scanned := call.attr("num_scan_inputs")) <= len(operands):
        raise GraphkilnError(f"it cannot scan {scanned} of its {len(operands)} inputs")
    states, sequences = operands[:-scanned], []
    for x, axis, backward in _with_options(operands[-scanned:], call.attr("scan_input_axes", ()), backwards):
        sequences.append(_move_axis(flip(x, axis) if backward else x, axis, 0))
        call.builder._assume(sequences[-1].shape[0], "==", sequences[0].shape[0])

    def body(number: Tensor, values: Sequence[Value], copies: int) -> list[Value]:
        return call.subgraph(call.attr("body"), [*values, *(ops.take(x, number) for x in sequences)], copies)

    results = _tensors(_Iteration(call, body, states).run(sequences[0].shape[0]))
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


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
