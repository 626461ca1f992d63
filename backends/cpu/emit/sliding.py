"""Prints the pools that slide along the last axis, in two passes over a task's lines.

The first folds the taps of all other axes, at each position of the input's line, into scratch. There the line is
padded, so the second folds the last axis's taps with no bounds test and no mask.
"""

from contextlib import ExitStack

from graphkiln.backends.common import literal, volume
from graphkiln.backends.cpu.emit.bounds import matters_if, narrowed
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.loops import blocks_of, points_per_task
from graphkiln.backends.cpu.emit.names import applied, typed
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import SlidingSchedule
from graphkiln.backends.cpu.windows import sliding_window
from graphkiln.backends.writer import enclosed, variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import tested, walk
from graphkiln.ir.kernel import MapReduce
from graphkiln.ir.ops import identity
from graphkiln.ir.plan.backend import Emitted

_UNROLLED = 7  # Taps.
_LONGEST_CHUNK = 1024  # Windows.


def emit_sliding(kernel: MapReduce, schedule: SlidingSchedule) -> Emitted:
    return _Sliding(kernel, schedule).emit()


class _Sliding:
    def __init__(self, kernel: MapReduce, schedule: SlidingSchedule) -> None:
        window = sliding_window(kernel)
        assert window
        self.kernel, self.window, self.lanes, self.grain = kernel, window, schedule.lanes, schedule.grain
        self.function = CpuFunction(kernel)
        self.values = Values(self.function)
        self.combine, self.dtype = window.reduction.combine, window.reduction.dtype
        self.padding = f"fill({typed(identity(self.combine, self.dtype), self.dtype)}, {self.lanes})"
        self.chunks, self.chunk = blocks_of("chunk", window.axis, _LONGEST_CHUNK)

    def emit(self) -> Emitted:
        """The passes are apart, since a load would stall on the stores that it straddles if they had just been made."""
        kernel, function, window = self.kernel, self.function, self.window
        pitch = dims.maximum(window.span(dims.minimum(window.axis.extent, self.chunk.most)), 1)
        per_task = points_per_task(self.grain, pitch)
        function.scratch("lines", self.dtype, per_task * pitch + self.lanes * window.stride)  # Tiles overshoot.
        run = "task" if self.chunks.extent == 1 else "run"
        if self.chunks.extent != 1:
            function.line(f"run, chunk = task // ({self.chunks.extent}), task % ({self.chunks.extent})")
        for fold in (self._fold_into_line, self._fold_along_line):
            function.line("line = lines")
            with function.each_point(kernel.axes[:-1], per_task, run) as runs, self.values.nested():
                fold()
                function.line(f"line += {pitch}")
        terms = window.stride * volume(kernel.row[:-1]) + window.taps.extent
        chunks = dims.ceil_div(window.axis.extent, self.chunk.most)  # With no window, the input may have no line.
        return function.finish(runs * chunks, volume(kernel.axes) * (terms + len(walk(kernel.value))) * 4)

    def _fold_into_line(self) -> None:
        function, values, window, chunk = self.function, self.values, self.window, self.chunk
        position = Axis("at", window.span(window.axis.extent))
        reduction, outer = window.at(self.kernel, dims.of(position)), self.kernel.row[:-1]
        tests = {test: tested(test) or 0 for test in matters_if(reduction)}
        start = chunk.start * window.stride
        stop = start + window.span(chunk.stop - chunk.start)
        on_the_line = {test: dim for test, dim in tests.items() if test.axes.isdisjoint(outer)}
        low, high, inside = narrowed(position, on_the_line)
        low = function.let("low", dims.minimum(dims.maximum(low, start), stop))
        function.line(f"high = max(min({high}, {stop}), {low})")
        high, place = variable("high"), offset("line", dims.of(position) - start)
        self._pad(position, start, low, place)
        values.hoist([reduction.body], [position, *outer])
        with values.loop(position, low, high, self.lanes, aligned=False), values.assuming(inside):
            function.line(f"total = {self.padding}")
            with ExitStack() as loops:
                for number, axis in enumerate(outer):
                    known = (test for test in tests if test.axes.isdisjoint([position, *outer[number + 1 :]]))
                    first, last, settled = narrowed(axis, {test: tests[test] for test in known})
                    loops.enter_context(values.loop(axis, first, last))
                    loops.enter_context(values.assuming(settled))
                term = enclosed(values.tile(reduction.body))
                function.line(f"total = {applied(self.combine, 'total', term) if outer else term}")
            assert values.lanes
            padding = literal(identity(self.combine, self.dtype), self.dtype)
            function.line(f"store({place}, keep(total, {values.lanes.left}, {padding}))")
        self._pad(position, high, stop, place)

    def _pad(self, position: Axis, start: Dim, stop: Dim, place: str) -> None:
        if start != stop:
            with self.function.loop(position.name, start, stop, self.lanes):
                self.function.line(f"store({place}, {self.padding})")

    def _fold_along_line(self) -> None:
        function, values, window, chunk = self.function, self.values, self.window, self.chunk
        taps, value = window.taps, self.kernel.value

        def term(tap: Dim) -> str:
            place = offset("line", (dims.of(window.axis) - chunk.start) * window.stride + tap * window.dilation)
            if window.stride == 1:
                return f"load({place}, {self.lanes})"
            return f"load_spaced({place}, {window.stride}, 1, {self.lanes})"

        with values.loop(window.axis, chunk.start, chunk.stop, self.lanes):
            function.line(f"folded = {self.padding}")
            unrolled = isinstance(taps.extent, int) and 1 < taps.extent <= _UNROLLED
            each_tap = tuple(range(dims.fixed(taps.extent))) if unrolled else f"range({taps.extent})"
            with function.block(f"for {taps} in {each_tap}"):
                function.line(f"folded = {applied(self.combine, 'folded', term(dims.of(taps)))}")
            values.define(window.reduction, "folded")
            values.store(values.tile(value))
