"""Repeats the body of a Loop or a Scan: in native code if each iteration has the same shapes, or else unrolled."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import UnsteadyLoopError
from graphkiln.frontends.onnx.call import OnnxNode, Value
from graphkiln.frontends.ops.arrays import full_like
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.ops import Op

_PASSES = 4  # How often the body of a native loop may be imported.
_MAX_UNCOUNTED = 64  # Iterations that are unrolled of a loop whose count is known only in the run.


def condition_of(call: OnnxNode, test: Tensor) -> Dim:
    """1 or 0."""
    return dims.minimum(call.builder.measure(test), 1) if (known := call.known.truth(test)) is None else known


class Iteration:
    """A loop that carries states, and stacks the other results of its body as rows.

    The body takes the iteration's number, the states, and how many copies of it there will be.
    """

    def __init__(
        self, call: OnnxNode, body: Callable[[Tensor, Sequence[Value], int], list[Value]], initial: Sequence[Value]
    ):
        self.call, self.builder, self.body, self.initial = call, call.builder, body, initial

    def run(self, count: Dim) -> Sequence[Value]:
        """If it must be unrolled and the count follows from the inputs, the model is compiled for each count."""
        try:
            return self.native(count, strict=isinstance(count, int) and count > 0)
        except UnsteadyLoopError:
            if self.builder.counters and not isinstance(count, int):
                raise
        if (decided := self.call.decide(count)) is None:
            return self.unrolled_while(dims.minimum(count, 1), lambda number, _: dims.minimum(count // number, 1))
        return self._unrolled(decided) if decided else self.unrolled_while(0, lambda *_: 0)

    def _unrolled(self, count: int) -> Sequence[Value]:
        states, rows = list(self.initial), []
        for number in range(count):
            results = self.body(self.builder.constant(number), states, count)
            states = results[: len(states)]
            rows.append(tensors_of(results[len(states) :]))
        return [*states, *(ops.concat([row[None] for row in column]) for column in zip(*rows, strict=True))]

    def unrolled_while(
        self, starts: Dim, goes_on: Callable[[int, Sequence[Value]], Dim], most: Dim = _MAX_UNCOUNTED
    ) -> Sequence[Value]:
        """Each iteration is a branch within the last. `goes_on` gets the count so far, and the states."""
        builder, carried = self.builder, len(self.initial)
        copies = min(most, _MAX_UNCOUNTED) if isinstance(most, int) else _MAX_UNCOUNTED
        if starts == 0 and not any(self.call.proto.output[carried:]):
            return self.initial
        stages, conditions = [tensors_of(self.initial)], [starts]
        with ExitStack() as branches:
            while len(stages) == 1 or (len(stages) <= copies and conditions[-1] != 0):
                branches.enter_context(builder.within((*builder.branch, *_unless_sure(conditions[-1]))))
                results = tensors_of(self.body(builder.constant(len(stages) - 1), stages[-1][:carried], copies))
                rows = [row[None] for row in results[carried:]]
                stages[0] = (
                    stages[0] if len(stages) > 1 else [*stages[0], *(full_like(x, 0, (0, *x.shape[1:])) for x in rows)]
                )
                stages.append([*results[:carried], *map(ops.concat, zip(stages[-1][carried:], rows, strict=True))])
                conditions.append(goes_on(len(stages) - 1, results[:carried]))
            with builder.scope(f"{builder.origin}, a loop that changes shapes and so has {copies} iterations at most,"):
                builder.assume(conditions[-1], "==", 0)
        finals = stages.pop()
        for condition, earlier in zip(conditions[-2::-1], stages[::-1], strict=True):
            if any(a.ndim != b.ndim for a, b in zip(finals, earlier, strict=True)):
                raise GraphkilnError("an iteration changes a rank, and the number of iterations depends on data")
            pairs = zip(finals, earlier, strict=True)
            finals = [
                builder.make_as_is(Op.EITHER, a, b, condition=condition)
                if _unless_sure(condition)
                else a
                if condition
                else b
                for a, b in pairs
            ]
        return finals

    def native(self, count: Dim, flag: int | None = None, strict: bool = False) -> list[Tensor]:
        """With a `flag`, there are no rows. Unless `strict`, lengths that may well be equal are checked in the run."""
        initial = tensors_of(self.initial)
        rows = tensors_of(self.trial()[len(initial) :]) if flag is None else []

        def step(number: Tensor, values: list[Tensor]) -> list[Tensor]:
            results = tensors_of(self.body(number, values[: len(initial)], _PASSES))
            states = [_shaped_like(new, old, strict) for new, old in zip(results, initial, strict=False)]
            stacks = zip(values[len(initial) :], results[len(initial) :], strict=False)
            return [*states, *(ops.scatter(stack, row, number) for stack, row in stacks)]

        return self.builder.loop(count, [*initial, *(full_like(x, 0, (count, *x.shape)) for x in rows)], step, flag)

    def trial(self) -> list[Value]:
        """The results of one iteration, only to look at."""
        results: list[Value] = []
        draws = self.builder.draws

        def step(number: Tensor, states: list[Tensor]) -> list[Tensor]:
            results.extend(self.body(number, states, _PASSES))
            return states

        self.builder.loop(0, tensors_of(self.initial), step)
        self.builder.draws = draws
        return results


def tensors_of(values: Sequence[Value]) -> list[Tensor]:
    if len(tensors := [value for value in values if isinstance(value, Tensor)]) < len(values):
        raise UnsteadyLoopError("it carries a sequence or an optional")
    return tensors


def _shaped_like(new: Tensor, old: Tensor, strict: bool) -> Tensor:
    pairs = list(zip(new.shape, old.shape, strict=False))
    if new.ndim != old.ndim or any(a != b and (strict or Guard(a, "==", b).refuted) for a, b in pairs):
        raise UnsteadyLoopError(f"an iteration turns a {old} into a {new}")
    for a, b in pairs:
        new.builder.assume(a, "==", b)
    return new.reshape(old.shape)


def _unless_sure(condition: Dim) -> list[Dim]:
    return [] if isinstance(condition, int) else [condition]
