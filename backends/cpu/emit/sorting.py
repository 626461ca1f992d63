"""Prints sort kernels, which also do top-k and medians: all find the positions of a range of ranks.

A task takes a row, or a part of a long row's ranks. From a sample, it guesses between which keys those lie. One vector
pass over the row then counts the keys below and collects those between, and only these few are sorted. If the guess
proves wrong, the pass is repeated with no limit on that side. Tasks share nothing, so there is no merge.
"""

from graphkiln.backends.common import volume
from graphkiln.backends.cpu.emit.function import CpuFunction
from graphkiln.backends.cpu.emit.loops import points_per_task
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import LoopSchedule
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import INT32, INT64, extremes
from graphkiln.ir.kernel import Sort
from graphkiln.ir.plan.backend import Emitted

_SHORTEST_SAMPLED, _MOST_SAMPLES = 96, 2048
_PART, _MOST_PARTS = 1 << 14, 8  # Each part reads the whole row.
_SLOTS = 2048  # One for each value of a digit.
_COST = 64  # Of a key that is sorted, in multiply-adds.


def emit_sort(kernel: Sort, schedule: LoopSchedule) -> Emitted:
    return _SampleSort(kernel, schedule).emit()


class _SampleSort:
    def __init__(self, kernel: Sort, schedule: LoopSchedule) -> None:
        self.kernel, self.schedule, self.function = kernel, schedule, CpuFunction(kernel)
        self.values = Values(self.function)
        self.dtype = INT64 if kernel.key.dtype.itemsize == 8 else INT32
        self.length, self.first, self.stop = kernel.along.extent, kernel.start, kernel.start + kernel.count
        self.part = Axis("part", dims.minimum(kernel.count // _PART + 1, _MOST_PARTS))

    def emit(self) -> Emitted:
        kernel, function, lanes = self.kernel, self.function, self.schedule.lanes
        for name in ("pairs", "spare"):
            function.scratch(name, self.dtype, 2 * self.length + 4 * lanes)
        function.scratch("slots", INT64, _SLOTS)
        function.scratch("ends", INT64, 2)
        per_task = points_per_task(self.schedule.grain, self.length)
        with function.each_point((*kernel.axes, self.part), per_task) as tasks:
            self.values.hoist([kernel.key], [kernel.along])
            function.line("ends[0], ends[1] = {}, {}".format(*extremes(self.dtype)))
            if not dims.at_most(self.length, _SHORTEST_SAMPLED - 1):
                selective = f"{2 * kernel.count} <= {self.length} or {self.part.extent} > 1"
                with function.block(f"if {self.length} >= {_SHORTEST_SAMPLED} and ({selective})"):
                    self._guess()
            self._collect()
            self._sort("found")
            below, width = variable("below"), min(lanes, 8)
            start = dims.maximum(below - self.first, 0)
            stop = function.let("stop", dims.minimum(below + variable("found"), self.stop) - self.first)
            with self.values.loop(kernel.along, start, stop, width, aligned=False):
                place = 2 * (dims.of(kernel.along) + self.first - below) + 1
                self.values.store(f"i64(load_spaced(pairs + {place}, 2, 1, {width}))")
        work = volume(kernel.axes) * (self.length * 4 + kernel.count * _COST)
        return function.finish(tasks * dims.minimum(kernel.count, 1), work)

    def _key(self) -> str:
        key = f"ordered({self.values.tile(self.kernel.key)})"
        return f"~{key}" if self.kernel.descending else key

    def _guess(self) -> None:
        """The sample is jittered, since data is often periodic."""
        function, along = self.function, self.kernel.along
        count = function.let("samples", dims.minimum(self.length // 64 + 24, _MOST_SAMPLES))
        gap = function.let("gap", self.length // count)
        with function.loop("sample", 0, count), self.values.nested():
            function.line(f"{along} = sample * {gap} + ((sample * 40503 & 65535) * {gap} >> 16)")
            function.line(f"store(pairs + sample * 2, {self._key()})")
        self._sort(count)
        numbers = {"count": count, "length": self.length, "first": self.first, "stop": self.stop}
        numbers |= {"part": variable("part"), "parts": self.part.extent}
        function.call(
            "bracket",
            f"bracket(ends, sample, {', '.join(numbers)})",
            ends=(INT64, "ends"),
            sample=(self.dtype, "pairs"),
            **{name: (None, value) for name, value in numbers.items()},
        )

    def _collect(self) -> None:
        """Leaves `found` pairs, of the ranks from `below` on."""
        function, values, lanes = self.function, self.values, self.schedule.lanes
        (least, greatest), typed = extremes(self.dtype), TYPE_NAMES[self.dtype.name]
        function.line("below, found = 0, 0")
        with function.block("while True"):
            function.line(f"low, high, below, found = {typed}(ends[0]), {typed}(ends[1]), 0, 0")
            with values.loop(self.kernel.along, width=lanes, over=[self.kernel.key]):
                assert values.lanes
                within = "" if values.lanes.left is None else f" & first({values.lanes.left}, {lanes})"
                function.line(f"keys = {self._key()}")
                with function.block("if holds(anywhere(keys <= high))"):
                    function.line(f"wanted = (low <= keys) & (keys <= high){within}")
                    function.line(f"collect(pairs + found * 2, keys, {self.kernel.along}, wanted)")
                    function.line(f"below += count_lanes((keys < low){within})")
                    function.line("found += count_lanes(wanted)")
                    with function.block(f"if below + found >= {self.stop} and ends[1] > {least}"):
                        function.line(f"high = {typed}(ends[1] - 1)  # Its later ties rank too late.")
            with function.block(f"if part == 0 and below > {self.first}"):
                function.line(f"ends[0] = {least}")
            with function.block(f"elif part == {self.part.extent - 1} and below + found < {self.stop}"):
                function.line(f"ends[1] = {greatest}")
            with function.block("else"):
                function.line("break")

    def _sort(self, count: Dim | str) -> None:
        self.function.call(
            "sort",
            f"sort_pairs(pairs, spare, slots, count, {32 // self.dtype.itemsize})",
            pairs=(self.dtype, "pairs"),
            spare=(self.dtype, "spare"),
            slots=(INT64, "slots"),
            count=(None, count),
        )
