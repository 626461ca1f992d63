"""Repeats the body of a Loop or a Scan."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder, OpenLoop
from graphkiln.frontends.onnx.branches import either, settled
from graphkiln.frontends.onnx.call import OnnxNode, Value
from graphkiln.frontends.onnx.carrying import Carrying, ChangedRankError, States, mentions
from graphkiln.frontends.onnx.lists import AnySequence, ItemType, Ragged, Rows, TensorList, chained, joined
from graphkiln.frontends.ops.arrays import full_like, narrow
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.undecided import UndecidedError

IMPORTS = 4  # About how often a loop's body is imported, at most.
_MAX_PEELED = 8  # Iterations that may change a rank.
_MAX_RESERVED = 1 << 20  # Elements that are set aside for the rows of a loop that may well stop early.
_FIRST_CHUNK, _MAX_CHUNKS = 64, 56  # Each chunk has twice as many iterations as the last.


class Step(NamedTuple):
    """What one iteration gives."""

    again: Tensor | None  # A bool, unless only the count ends the loop.
    results: Sequence[Value]  # The states, and then the rows.


class Outcome(NamedTuple):
    states: Sequence[Value]
    rows: Sequence[AnySequence]  # For each of the body's other results, a sequence with that of each iteration.


def condition_of(call: OnnxNode, test: Tensor) -> Dim:
    """1 or 0."""
    return dims.minimum(call.builder.measure(test), 1) if (known := call.known.truth(test)) is None else known


@dataclass(frozen=True)
class Iteration:
    """A loop that carries states, and collects the other results of its body."""

    call: OnnxNode
    body: Callable[[Tensor, Sequence[Value]], Step]  # It takes the iteration's number and the states.
    initial: Sequence[Value]
    steady: bool = False  # The states should keep their shapes, so lengths that may be equal are checked in the run.
    first: int = 0  # The number of the first iteration.
    reserves: bool = False  # The limit is low enough to set memory aside for that many rows.

    def run(self, limit: Dim, starts: Dim = 1) -> Outcome:
        """At most `limit` iterations, and none unless `starts` is 1."""
        ways: list[Carrying | None] = [None] * len(self.initial)
        with suppress(ChangedRankError):
            while True:
                try:
                    with self.call.builder.attempt():
                        return self._loop(limit, starts, ways)
                except _UnsettledError as unsettled:
                    ways = unsettled.ways
                except UndecidedError:
                    if (needed := self._ways_without_asking(limit, starts, ways)) == ways:
                        raise
                    ways = needed
                except _NoRoomError:
                    return self._in_chunks(limit, starts)
        return self._peeled(limit, starts)

    def _ways_without_asking(self, limit: Dim, starts: Dim, ways: list[Carrying | None]) -> list[Carrying | None]:
        """A question about the first iteration's lengths is moot if it turns out that the loop changes them."""
        builder = self.call.builder
        builder.may_ask = False
        try:
            with suppress(GraphkilnError, ChangedRankError, _NoRoomError), builder.attempt():
                self._loop(limit, starts, ways)
                raise _UnsettledError(ways)  # So that the attempt leaves nothing behind.
        except _UnsettledError as unsettled:
            return unsettled.ways
        finally:
            builder.may_ask = True
        return ways

    def _step(self, number: Tensor, states: Sequence[Value]) -> tuple[Tensor | None, list[Value], list[Tensor]]:
        again, results = self.body(number, states)
        if len(results) < len(states):
            raise GraphkilnError(f"its graph gives {len(results)} values for the {len(states)} that it carries")
        values = [settled(self.call.builder, value, like) for value, like in zip_longest(results, states)]
        return again, values[: len(states)], tensors_of(values[len(states) :])

    def _loop(self, limit: Dim, starts: Dim, ways: list[Carrying | None]) -> Outcome:
        builder = self.call.builder
        with builder.open_loop(limit * starts) as loop:
            states = States(loop, self.call.known, self.initial, ways)
            number = loop.counter + self.first if self.first else loop.counter
            again, following, rows = self._step(number, states.present)
            if (needed := states.ways_for(following, self.steady)) != ways:
                raise _UnsettledError(needed)
            states.update(following)
            flag = None
            if again is not None and self.call.known.truth(again) != 1:
                flag = loop.carry(builder.constant(1))
                loop.update(flag, again.astype(INT64))
            reserves = self.reserves or flag is None or all(_few(builder, limit, row) for row in rows)
            if not reserves and not loop.resizes:
                raise _NoRoomError
            collectors = [_collect(loop, row, reserves, may_stop=flag is not None) for row in rows]
            loop.close(flag)
            return Outcome(states.finals(), [collected() for collected in collectors])

    def _in_chunks(self, limit: Dim, starts: Dim) -> Outcome:
        """The rows need memory as they come. An outer loop provides it, so that the inner one stays in native code."""
        builder = self.call.builder

        def chunk(_: Tensor, values: Sequence[Value]) -> Step:
            (done,) = tensors_of(values[:1])

            def body(number: Tensor, states: Sequence[Value]) -> Step:
                again, results = self.body(done + number + self.first, states[2:])
                return Step(again, [again, done + number + 1, *results])

            inner = Iteration(self.call, body, [builder.constant(True), *values], self.steady, reserves=True)
            states, rows = inner.run(builder.measure(ops.minimum(done + _FIRST_CHUNK, limit - done)))
            again, so_far = tensors_of(states[:2])
            return Step(again & (so_far < limit), [*states[1:], *(joined(each, 0, new_axis=True) for each in rows)])

        outer = Iteration(self.call, chunk, [builder.constant(0), *self.initial], self.steady, reserves=True)
        states, chunks = outer.run(_MAX_CHUNKS, starts * dims.minimum(limit, 1))
        return Outcome(states[1:], [Rows(joined(each, 0, new_axis=False)) for each in chunks])

    def _peeled(self, limit: Dim, starts: Dim) -> Outcome:
        """The first iteration comes before the loop, which starts from the ranks that it gives."""
        if self.first == _MAX_PEELED:
            raise GraphkilnError(f"a carried value still changes its rank or its type after {_MAX_PEELED} iterations")
        builder, runs = self.call.builder, dims.minimum(limit, 1) * starts
        call = replace(self.call, known=self.call.known.copy())
        with builder.within(builder.branch if runs == 1 else (*builder.branch, runs)):
            again, states, rows = self._step(builder.constant(self.first), self.initial)
            firsts = [TensorList((row,)) for row in rows]
            outcome = Outcome(states, firsts)
            if (goes_on := 1 if again is None else condition_of(call, again)) != 0 and not dims.at_most(limit, 1):
                rest = replace(self, call=call, initial=states, first=self.first + 1)
                finals, later = rest.run(dims.maximum(limit - 1, 0), goes_on)
                outcome = Outcome(finals, [chained(builder, *pair) for pair in zip(firsts, later, strict=True)])
        if runs == 1:
            return outcome
        finals = [either(builder, 1 - runs, *pair) for pair in zip(self.initial, outcome.states, strict=True)]
        collected = (either(builder, 1 - runs, TensorList(()), sequence) for sequence in outcome.rows)
        return Outcome(finals, [sequence for sequence in collected if isinstance(sequence, AnySequence)])


class _UnsettledError(Exception):
    """The body has to be imported again, with the states carried in these ways."""

    def __init__(self, ways: list[Carrying | None]) -> None:
        self.ways = ways


class _NoRoomError(Exception):
    """A loop could run in native code, but for its rows, of which only the run can tell the number."""


def _few(builder: Builder, limit: Dim, row: Tensor) -> bool:
    return not mentions(limit, builder.computed) and typical(limit * dims.product(row.shape)) <= _MAX_RESERVED


def _collect(loop: OpenLoop, row: Tensor, reserves: bool, may_stop: bool) -> Callable[[], AnySequence]:
    """Has a loop keep each iteration's row. The function gives them all, once the loop is closed."""
    builder = loop.builder
    shape = tuple(None if loop.number in builder.nesting.of_dims([length]) else length for length in row.shape)
    if None in shape:
        one = Ragged.of(builder, TensorList((row,)), ItemType(row.dtype, shape))
        flat, lengths = _grown(loop, one.flat), _grown(loop, one.lengths)
        return lambda: Ragged(loop.final(flat), loop.final(lengths), shape)
    if not reserves:
        grown = _grown(loop, row[None])
        return lambda: Rows(loop.final(grown))
    stack = loop.carry(full_like(row, 0, (loop.count, *row.shape)))
    loop.update(stack, ops.scatter(stack, row, loop.counter))
    if may_stop:
        return lambda: Rows(narrow(loop.final(stack), 0, 0, loop.iterations()))
    return lambda: Rows(loop.final(stack))


def _grown(loop: OpenLoop, added: Tensor) -> Tensor:
    """A carried value that starts empty, and to which each iteration appends."""
    so_far = loop.carry(full_like(added, 0, (0, *added.shape[1:])), (loop.new_length(), *added.shape[1:]))
    loop.update(so_far, ops.concat([so_far, added]))
    return so_far


def tensors_of(values: Sequence[Value]) -> list[Tensor]:
    if len(tensors := [value for value in values if isinstance(value, Tensor)]) < len(values):
        raise GraphkilnError("only tensors can be scanned or collected, not sequences or optionals")
    return tensors
