"""Builds the graph that computes, in each run, the positions of every value that have newly become complete.

Each value's progress is a formula of how much signal has come. So the state is one count, and the last few positions of
those values that a reader looks back at. Nothing outside a signal is ever computed, and so its edges need no care.

A value of data with one time axis is a *stream*, and each of its positions is computed once. Any other is computed over
whichever window a reader asks for: a mask, a table of angles, or attention's scores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.stateful.nodes import narrowed, with_dims, with_length
from graphkiln.compiler.stateful.positions import Positions, ReceptiveField
from graphkiln.compiler.stateful.slice_rules import SliceRules, Window
from graphkiln.compiler.stateful.stream_state import StreamState
from graphkiln.compiler.stateful.timeline import ENDLESS, CannotStreamError, Ready
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import Op

_NEEDS_IT_ALL = {
    Op.REDUCE: "it reduces over time",
    Op.MATMUL: "it sums over time",
    Op.SLICE: "it picks a fixed part of the signal, such as its end",
    Op.GATHER: "it picks a fixed part of the signal, such as its end",
    Op.FINAL: "it is what a loop ends with, after the whole signal",
}


@dataclass(frozen=True)
class Stream:
    axis: int
    ready: Ready
    window: Window  # The positions that this run computes,
    fresh: Node  # and the value at those.


class Streamer:
    """`total` is the signal's length, if that is known from the start. `given` has the values that then are too."""

    def __init__(
        self,
        graph: Graph,
        positions: Positions,
        total: Dim | None = None,
        given: Callable[[Node], Node | None] = lambda _: None,
    ) -> None:
        self.graph, self.positions, self.time, self.given = graph, positions, positions.time, given
        self.state = StreamState(self.time.symbol)
        self.now = self.state.seen + self.state.chunk
        self.total = self.now + (1 - self.state.final) * ENDLESS if total is None else total
        self.rules = SliceRules(positions, self.total, ends_unseen=total is None)
        self.streams: dict[Node, Stream] = {}
        self.timed: set[Node] = set()  # All that depends on the signal or on its length.
        self._of_streams: set[Node] = set()
        self._made: dict[tuple[object, ...], Node] = {}
        self._readies: dict[tuple[Node, int], Ready] = {}
        self._in_attention = False
        self._fields_settle = 0  # From this length on, no receptive field's start depends on the length.

    def note(self, node: Node) -> bool:
        """Sees a node after its operands, and says whether it has to be a stream."""
        if any(map(self.time.varies, node.symbolic)) or not self.timed.isdisjoint(node.args):
            self.timed.add(node)
        runs_on = node.op is Op.SCAN and node.attrs["axis"] in self.time.axes(node)
        of_streams = node in self.positions.data or runs_on or not self._of_streams.isdisjoint(node.args)
        if node in self.timed and of_streams:
            self._of_streams.add(node)
        return node in self._of_streams and len(self.time.axes(node)) < 2 and not self.given(node)

    def add(self, node: Node) -> None:
        """Makes a stream of a node that needs no state of its own."""
        axis = self.sole_axis(node)
        ready = self._ready_by_operands(node, axis)
        window = self.window_of(ready, self.rules.length(node, axis))
        self._in_attention = node.op is Op.ATTENTION
        self.streams[node] = Stream(axis, ready, window, self._computed(node, axis, window))

    def sole_axis(self, node: Node) -> int:
        if not self.time.axes(node):
            raise CannotStreamError(node, _NEEDS_IT_ALL.get(node.op, "it is one value for the whole signal"))
        return self.time.axes(node)[0]

    def window_of(self, ready: Ready, length: Dim) -> Window:
        """A common factor is kept outside, so that a value and its reshapes visibly have the same window."""
        unit = math.gcd(dims.content(ready.steady), dims.content(length)) or 1
        ready, length = Ready(ready.steady // unit, ready.warm), length // unit
        start, stop = self.time.complete(ready, self.state.seen), self.time.complete(ready, self.now)
        if ready != Ready(length):
            stop += self.state.final * (self.time.at(length, self.now) - stop)
        return Window(start * unit, dims.maximum(stop - start, 0) * unit)

    # Progress

    def ready(self, node: Node, axis: int) -> Ready:
        if node in self.streams:
            return self.streams[node].ready
        if self.given(node) or not self.time.varies(node.shape[axis]):
            return Ready(node.shape[axis])
        if (node, axis) not in self._readies:
            try:
                self._readies[node, axis] = self._ready_by_operands(node, axis)
            except CannotStreamError:
                # The length may cancel out of a value of positions, or matter only near the end.
                settled = None if node in self._of_streams else self.positions.settled(node, axis, node.shape[axis])
                if settled is None:
                    raise
                self._readies[node, axis] = settled
        return self._readies[node, axis]

    def _ready_by_operands(self, node: Node, axis: int) -> Ready:
        """No more is ever ready than a whole run would give."""
        rule = self.rules.of(node, axis)
        length = self.rules.length(node, axis)
        if not self.time.decides(length):
            raise CannotStreamError(node, f"its length, {length}, depends on more than the signal's")
        sliced = {(f.operand, f.axis) for each in self.time.axes(node) for f in self.rules.of(node, each).fields}
        warm = 0
        for number, arg in enumerate(node.args):
            if any((number, own) not in sliced for own in self.time.axes(arg)):
                raise CannotStreamError(node, _NEEDS_IT_ALL.get(node.op, "it reads all positions at once"))
            if arg in self.timed and not self.time.axes(arg) and self.rules.ends_unseen:
                behind = post_order([arg], lambda each: self.timed.intersection(each.args))
                warm = max([warm, *(self.time.settles(dim) for each in behind for dim in self._varying(each))])
        if warm >= ENDLESS:
            raise CannotStreamError(node, "its values depend on the length of the whole signal")
        limits = [self._ready_by(field, node.args[field.operand], length) for field in rule.fields if field.waits]
        return self.time.earliest(*reversed(limits), Ready(length, warm), *rule.limits)

    def _varying(self, node: Node) -> list[dims.Poly]:
        return [dim for dim in node.symbolic if self.time.varies(dim)]

    def _ready_by(self, field: ReceptiveField, operand: Node, length: Dim) -> Ready:
        """How many of a reader's `length` positions find all that they read of one operand."""
        time, ready = self.time, self.ready(operand, field.axis)
        low_settles = time.settles(field.low or 0)
        self._fields_settle = max(self._fields_settle, low_settles)
        warm = max(ready.warm, low_settles, time.settles(field.high))
        steady = field.covered(ready.steady, time.at(field.high, ENDLESS)) if field.step else 0
        if time.limit(operand.shape[field.axis]) is None:
            return Ready(steady, max(warm, time.reaches(ready.steady, field.first + 1) if field.first >= 0 else 0))
        # The operand is over at some point, and from then on holds nothing up.
        end = operand.shape[field.axis]
        over = max(time.settles(end), time.reaches(ready.steady, end))
        if time.limit(length) is None or not field.step or field.first >= 0 or not time.varies(end):
            return Ready(length, max(warm, over))
        return Ready(dims.maximum(steady, dims.is_at_least(time.length, over) * time.at(length, ENDLESS)), warm)

    # Values

    def window(self, node: Node, axis: int, window: Window) -> Node:
        key = (node, axis, window)
        if key not in self._made:
            if node in self.streams:
                self._made[key] = self._recalled(node, window)
            elif self.given(node) or not self.time.varies(node.shape[axis]):
                self._made[key] = narrowed(self.whole(node), axis, *window)
            else:
                self._made[key] = self._computed(node, axis, window)
        return self._made[key]

    def whole(self, node: Node) -> Node:
        """An operand that is not sliced. If it has a time axis, that is sliced later."""
        if given := self.given(node):
            return given
        if node not in self.timed or self.time.axes(node):
            return node
        if any(map(self.time.axes, node.args)):
            raise CannotStreamError(node, _NEEDS_IT_ALL.get(node.op, "it is one value for the whole signal"))
        if (node,) not in self._made:
            attrs = with_dims(node, lambda dim: self.time.at(dim, self.total))
            self._made[node,] = Maker(node)(node.op, *map(self.whole, node.args), **attrs)
        return self._made[node,]

    def _computed(self, node: Node, axis: int, window: Window) -> Node:
        rule, args, starts = self.rules.of(node, axis), list(node.args), []
        for field in rule.fields:
            read = self._read_by(field, args[field.operand], window)
            args[field.operand] = self.window(args[field.operand], field.axis, read)
            starts.append(read.start)
        for number in set(range(len(args))) - {field.operand for field in rule.fields}:
            args[number] = self.whole(args[number])
        return rule.build(args, starts, window)

    def _read_by(self, field: ReceptiveField, operand: Node, window: Window) -> Window:
        """The positions of an operand that a window of its reader needs."""
        start: Dim = 0
        if field.low is not None:
            start = (window.start * field.step + self.time.at(field.low, self.total)) // field.per
        stop = ((window.start + window.size - 1) * field.step + self.time.at(field.high, self.total)) // field.per + 1
        any_wanted = dims.minimum(window.size, 1)
        if not field.clipped:
            size = stop - start
            return Window(start, size if dims.at_most(0, size) else dims.maximum(size * any_wanted, 0))
        start, stop = dims.maximum(start, 0), dims.maximum(stop, field.first + 1)
        length = operand.shape[field.axis]
        if operand in self._of_streams and not self.given(operand):
            known = self.window_of(self.ready(operand, field.axis), length)
            return Window(start, dims.maximum(dims.minimum(stop, known.start + known.size) - start, 0))
        size = dims.maximum(dims.minimum(stop, self.time.at(length, self.total)) - start, 0)
        # A value of positions may not exist beyond the signal so far, as when it comes from a table.
        return Window(start, size * any_wanted if self.time.varies(length) and not self.given(operand) else size)

    def _recalled(self, node: Node, window: Window) -> Node:
        """A window of a stream, which may start before this run's positions."""
        stream = self.streams[node]
        if window == stream.window:
            return stream.fresh
        if node in self.rules.merges:
            raise CannotStreamError(node, "it has to wait, in an axis in which time is merged with another")
        kept = self._lookback(stream, window.start)
        if (node, kept) not in self._made:
            self._made[node, kept] = self._with_history(stream, kept) if kept is None or kept > 0 else stream.fresh
        joined = self._made[node, kept]
        earlier = joined.shape[stream.axis] - stream.fresh.shape[stream.axis]
        return narrowed(joined, stream.axis, window.start - stream.window.start + earlier, window.size)

    def _lookback(self, stream: Stream, start: Dim) -> int | None:
        """The most positions by which `start` may lie before a run's own. With None, there is no bound."""
        (seen,) = dims.variables(self.state.seen)
        of_the_end = set(dims.variables(self.total)) - {seen}
        in_mid_stream: dict[dims.Variable, Dim] = dict.fromkeys(of_the_end, 0 if self.rules.ends_unseen else ENDLESS)
        behind = dims.substitute(stream.window.start - start, in_mid_stream | {seen: self.time.length})
        kept = self.time.greatest(behind)
        if kept is None or of_the_end.isdisjoint(dims.variables(start)):
            return kept
        # A signal that ends before the fields have settled may be read anywhere.
        return max(kept, dims.fixed(self.time.complete(stream.ready, self._fields_settle)))

    def _with_history(self, stream: Stream, kept: int | None) -> Node:
        """Attention's keys and values are a cache that grows in place, since most of them stay from run to run."""
        fresh, axis, state = stream.fresh, stream.axis, self.state
        grows = kept is None or self._in_attention
        length = state.growing_length() if grows or kept is None else kept
        history = state.new(fresh.dtype, with_length(fresh.shape, axis, length))
        joined = Maker(fresh)(Op.CONCAT, history, fresh, axis=axis)
        state.updates[history] = joined if grows else narrowed(joined, axis, fresh.shape[axis], length)
        if kept is not None:
            state.read_back[history] = kept
        return joined
