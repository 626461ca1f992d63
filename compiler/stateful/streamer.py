"""Builds the graph that computes, in each run, the positions of every value that have newly become complete.

Each value's progress is a formula of how much signal has come. So the state is one count, and the last few positions of
those values that a reader looks back at. Nothing outside a signal is ever computed, and so its edges need no care.

A value of data with one time axis is a *stream*, and each of its positions is computed once. Any other is computed over
whichever window a reader asks for: a mask, a table of angles, or attention's scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.stateful.cuts import Cuts, Reach, Window
from graphkiln.compiler.stateful.nodes import length_input, narrowed, with_length
from graphkiln.compiler.stateful.probes import Probes
from graphkiln.compiler.stateful.timeline import ENDLESS, CannotStreamError, Ready, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape, Symbol
from graphkiln.ir.dtypes import INT64, DType
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op
from graphkiln.ir.wiring import FINAL, SEEN


@dataclass(frozen=True)
class Stream:
    axis: int
    ready: Ready
    window: Window  # Of this run,
    fresh: Node  # and the value there.


class Streamer:
    """`total` is the signal's length, if that is known from the start. `sources` gives the values that then are too."""

    def __init__(
        self,
        graph: Graph,
        symbol: Symbol,
        caches: bool,
        total: Dim | None = None,
        sources: Callable[[Node], Node | None] = lambda _: None,
    ) -> None:
        self.graph, self.time, self.caches, self.sources = graph, Timeline(symbol), caches, sources
        self.probes = Probes(graph, self.time)
        self.cuts = Cuts(self.time, self.probes)
        self.seen, self.chunk, self.final = (dims.symbol(f"{symbol}_{part}") for part in ("seen", "chunk", "final"))
        self.inputs = [length_input(SEEN, self.seen), make(Op.INPUT, name=FINAL, dtype=INT64, shape=(self.final,), default=())]
        self.total = self.seen + self.chunk + (1 - self.final) * ENDLESS if total is None else total
        self.streams: dict[Node, Stream] = {}
        self.timed: set[Node] = set()  # All that depends on the signal or on its length.
        self.tied: dict[str, Node] = {}  # The next value of each input that is state,
        self.most: dict[str, int] = {}  # and how far back each cache is read.
        self._of_streams: set[Node] = set()
        self._made: dict[tuple[object, ...], Node] = {}
        self._readies: dict[tuple[Node, int], Ready] = {}
        self._attending = False

    def note(self, node: Node) -> bool:
        """Sees a node after its operands, and says whether it has to be a stream."""
        if any(map(self.time.varies, node.symbolic)) or not self.timed.isdisjoint(node.args):
            self.timed.add(node)
        runs_on = node.op is Op.SCAN and node.attrs["axis"] in self.time.axes(node)
        if node in self.timed and (self.probes.is_data(node) or runs_on or not self._of_streams.isdisjoint(node.args)):
            self._of_streams.add(node)
        return node in self._of_streams and len(self.time.axes(node)) < 2 and not self.sources(node)

    def add(self, node: Node) -> None:
        """Makes a stream of a node that needs no state of its own."""
        axis = self.sole_axis(node)
        reaches = self.cuts.of(node, axis).reaches
        for number, arg in enumerate(node.args):
            if set(self.time.axes(arg)) - {reach.axis for reach in reaches if reach.operand == number}:
                raise CannotStreamError(node, _WHOLE.get(node.op, "it reads all positions at once"))
        window = self.window_of(ready := self._ready_by_operands(node, axis), self.cuts.length(node, axis))
        self._attending = node.op is Op.ATTENTION
        self.streams[node] = Stream(axis, ready, window, self._cut(node, axis, window))

    def sole_axis(self, node: Node) -> int:
        if not (axes := self.time.axes(node)):
            raise CannotStreamError(node, _WHOLE.get(node.op, "it is one value for the whole signal"))
        return axes[0]

    def window_of(self, ready: Ready, length: Dim) -> Window:
        """A common factor is kept outside, so that a value and its reshapes visibly have the same window."""
        unit = math.gcd(dims.content(ready.steady), dims.content(length)) or 1
        ready, length = Ready(ready.steady // unit, ready.warm), length // unit
        start, stop = (self.time.complete(ready, each) for each in (self.seen, self.seen + self.chunk))
        if ready != Ready(length):
            stop += self.final * (self.time.put(length, self.seen + self.chunk) - stop)
        return Window(start * unit, _natural(stop - start) * unit)

    # Progress

    def ready(self, node: Node, axis: int) -> Ready:
        if node in self.streams:
            return self.streams[node].ready
        if (node, axis) not in self._readies:
            if self.sources(node) or not self.time.varies(node.shape[axis]):
                found = Ready(node.shape[axis])
            elif node in self._of_streams:
                found = self._ready_by_operands(node, axis)
            else:
                found = Ready(self.cuts.length(node, axis) - self.probes.unsettled(node, axis))
            self._readies[node, axis] = found
        return self._readies[node, axis]

    def _ready_by_operands(self, node: Node, axis: int) -> Ready:
        """No more is ever ready than a whole run would give."""
        time, reaches = self.time, self.cuts.of(node, axis).reaches
        if set(dims.variables(length := self.cuts.length(node, axis))) != {time.symbol}:
            raise CannotStreamError(node, f"its length, {length}, depends on more than the signal's")
        limits = [Ready(length)]
        for reach in (reach for reach in reaches if reach.waits):
            ready = self.ready(arg := node.args[reach.operand], reach.axis)
            if (end := time.limit(arg.shape[reach.axis])) is not None:  # It is over at some point.
                limits.append(Ready(length, max(ready.warm, time.first(ready.steady, end))))
                continue
            steady = (ready.steady * reach.per - 1 - time.put(reach.high, ENDLESS)) // reach.step + 1
            started = time.first(ready.steady, reach.first + 1) if reach.first >= 0 else 0
            limits.insert(0, Ready(steady, max(ready.warm, started)))
        return time.earliest(*limits)

    # Values

    def window(self, node: Node, axis: int, window: Window) -> Node:
        if (key := (node, axis, window)) not in self._made:
            if node in self.streams:
                self._made[key] = self._recall(node, window)
            elif self.sources(node) or not self.time.varies(node.shape[axis]):
                self._made[key] = narrowed(self.whole(node), axis, *window)
            else:
                self._made[key] = self._cut(node, axis, window)
        return self._made[key]

    def whole(self, node: Node) -> Node:
        """For an operand that is not cut. If it has a time axis, that is cut later."""
        if source := self.sources(node):
            return source
        if node not in self.timed or self.time.axes(node):
            return node
        if (node,) not in self._made:
            attrs = {name: self._at_total(value) for name, value in node.attrs.items()}
            self._made[node,] = Maker(node)(node.op, *map(self.whole, node.args), **attrs)
            if any(self.time.axes(arg) for arg in node.args):
                raise CannotStreamError(node, _WHOLE.get(node.op, "it is one value for the whole signal"))
        return self._made[node,]

    def _at_total(self, value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(self._at_total, value))
        return self.time.put(value, self.total) if isinstance(value, dims.Poly) else value

    def _cut(self, node: Node, axis: int, window: Window) -> Node:
        cut, args, starts = self.cuts.of(node, axis), list(node.args), []
        for reach in cut.reaches:
            read = self._read_by(reach, node.args[reach.operand], window)
            args[reach.operand] = self.window(args[reach.operand], reach.axis, read)
            starts.append(read.start)
        uncut = set(range(len(args))) - {reach.operand for reach in cut.reaches}
        return cut.build([self.whole(arg) if n in uncut else arg for n, arg in enumerate(args)], starts, window)

    def _read_by(self, reach: Reach, operand: Node, window: Window) -> Window:
        low, high = (self.time.put(end, self.total) for end in (reach.low, reach.high))
        start = (window.start * reach.step + low) // reach.per
        stop = ((window.start + window.size - 1) * reach.step + high) // reach.per + 1
        if not reach.clipped:
            size = stop - start
            return Window(start, size if dims.at_most(0, size) else _natural(size * dims.minimum(window.size, 1)))
        ended = self.time.put(operand.shape[reach.axis], self.total)
        if operand in self._of_streams and not self.sources(operand):
            known = self.window_of(self.ready(operand, reach.axis), operand.shape[reach.axis])
            ended = known.start + known.size
        start = dims.maximum(start, 0)
        return Window(start, _natural(dims.minimum(dims.maximum(stop, reach.first + 1), ended) - start))

    def _recall(self, node: Node, window: Window) -> Node:
        """A window of a stream, which may start before this run's positions."""
        stream = self.streams[node]
        if window == stream.window:
            return stream.fresh
        if node in self.cuts.folds:
            raise CannotStreamError(node, "it has to wait, in an axis in which time is merged with another")
        behind = dims.substitute(stream.window.start - window.start, self._between_runs)
        kept = self.time.greatest(behind, *(max(each.ready.warm - 1, 0) for each in self.streams.values()))
        if (key := (node, kept)) not in self._made:
            self._made[key] = self._with_history(stream, kept) if kept is None or kept > 0 else stream.fresh
        earlier = self._made[key].shape[stream.axis] - stream.fresh.shape[stream.axis]
        return narrowed(self._made[key], stream.axis, window.start - stream.window.start + earlier, window.size)

    @property
    def _between_runs(self) -> dict[dims.Variable, Dim]:
        """Turns a formula of a run into one of how much signal came before it."""
        values: Sequence[tuple[Dim, Dim]] = (
            (self.seen, dims.of(self.time.symbol)), (self.chunk, 0), (self.final, 0), (self.total, ENDLESS << 1)
        )  # fmt: skip
        return {atom: value for dim, value in values if isinstance(atom := dims.as_atom(dim), Symbol)}

    def _with_history(self, stream: Stream, kept: int | None) -> Node:
        """Attention's keys and values are a cache that grows in place, since most of them stay from run to run."""
        fresh, axis = stream.fresh, stream.axis
        grows = kept is None or (self._attending and self.caches)
        length = dims.symbol(f"{self.time.symbol}_kept{len(self.tied)}") if grows or kept is None else kept
        history = self.state(fresh.dtype, with_length(fresh.shape, axis, length))
        joined = Maker(fresh)(Op.CONCAT, history, fresh, axis=axis)
        self.tied[history.attrs["name"]] = joined if grows else narrowed(joined, axis, fresh.shape[axis], length)
        self.most[history.attrs["name"]] = -1 if kept is None else kept
        return joined

    def state(self, dtype: DType, shape: Shape) -> Node:
        """An input that starts as zeros. Its next value is to be put in `tied`."""
        node = make(Op.INPUT, name=f"graphkiln.state{len(self.tied)}", dtype=dtype, shape=shape)
        self.inputs.append(node)
        self.tied[node.attrs["name"]] = node
        return node


_WHOLE = {
    Op.REDUCE: "it reduces over time",
    Op.MATMUL: "it sums over time",
    Op.SLICE: "it picks a fixed part of the signal, such as its end",
    Op.GATHER: "it picks a fixed part of the signal, such as its end",
    Op.FINAL: "it is what a loop ends with, after the whole signal",
}


def _natural(length: Dim) -> Dim:
    return dims.maximum(length, 0)
