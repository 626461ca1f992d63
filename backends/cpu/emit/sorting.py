"""Prints sort kernels, which also do top-k and medians: all find a range of ranks.

A task takes a row, or a part of a long row's ranks. From a sample, it guesses between which keys those lie. One vector
pass over the row then counts the keys below and collects those between, and only these few are sorted. If the guess
proves wrong, the pass is repeated with no limit on that side. Tasks share nothing, so there is no merge.

Keys with positions are sorted by their digits, and keys alone by a network. Flags need no sort at all.
"""

from abc import ABC, abstractmethod

from graphkiln.backends.common import fitted, volume
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.loops import points_per_task
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import SortSchedule
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import BOOL, INT32, INT64, extremes, kind
from graphkiln.ir.kernel import Sort
from graphkiln.ir.plan.backend import Emitted

_SHORTEST_SAMPLED, _MOST_SAMPLES = 96, 2048
_PART, _MOST_PARTS = 1 << 14, 8  # Each part reads the whole row.
_SLOTS = 2048  # One for each value of a digit.
_COST = 64  # Of a key that is sorted, in multiply-adds.
_VECTORS = 8  # That a network sorts at once.


def emit_sort(kernel: Sort, schedule: SortSchedule) -> Emitted:
    in_a_run = dims.stride(kernel.offset, kernel.along) == 1
    if kernel.key.dtype == BOOL and kernel.start == 0 and in_a_run:
        return _emit_flags(kernel, schedule)
    return (_KeySort if kernel.stores_keys else _PairSort)(kernel, schedule).emit()


def _emit_flags(kernel: Sort, schedule: SortSchedule) -> Emitted:
    """One pass finds the flags that come first. A second finds the others, if any of those are wanted."""
    function, along = CpuFunction(kernel), kernel.along
    values, place = Values(function), offset("out", dims.substitute(kernel.offset, {along: 0}))
    with function.each_point(kernel.axes, points_per_task(schedule.grain, along.extent)) as tasks:
        values.hoist([kernel.key], [along])
        function.line("found = 0")
        with function.loop("side", 0, 2), values.loop(along, width=schedule.lanes, over=[kernel.key]):
            with function.block(f"if found >= {kernel.count}"):
                function.line("break")
            function.line(f"flags = {values.tile(kernel.key)}")
            function.line(f"wanted = (flags ^ b8(side {'!=' if kernel.descending else '=='} 0)){_within(values)}")
            with function.block("if holds(anywhere(wanted))"):
                room = kernel.count - variable("found")
                function.line(f"store_positions({place} + found, {along}, wanted, {room}, {schedule.register_lanes})")
                function.line("found += count_lanes(wanted)")
    return function.finish(tasks * dims.minimum(kernel.count, 1), volume((*kernel.axes, along)) * 4)


def _within(values: Values) -> str:
    """What cuts a mask off at the end of the row."""
    assert values.lanes
    return "" if values.lanes.left is None else f" & first({values.lanes.left}, {values.lanes.width})"


class _SampleSort(ABC):
    def __init__(self, kernel: Sort, schedule: SortSchedule) -> None:
        self.kernel, self.schedule, self.function = kernel, schedule, CpuFunction(kernel)
        self.values = Values(self.function)
        self.dtype = INT64 if kernel.key.dtype.itemsize == 8 else INT32
        self.length, self.first, self.stop = kernel.along.extent, kernel.start, kernel.start + kernel.count
        self.part = Axis("part", self._parts(dims.minimum(kernel.count // _PART + 1, _MOST_PARTS)))

    def emit(self) -> Emitted:
        kernel, function = self.kernel, self.function
        for name in ("pairs", "spare"):
            function.scratch(name, self.dtype, self._room())
        function.scratch("slots", INT64, _SLOTS)
        function.scratch("ends", INT64, 2)
        self._name_scratch()
        per_task = points_per_task(self.schedule.grain, self.length)
        with function.each_point((*kernel.axes, self.part), per_task) as tasks:
            self.values.hoist([kernel.key], [kernel.along])
            function.line("ends[0], ends[1] = {}, {}".format(*extremes(self.dtype)))
            if not dims.at_most(self.length, _SHORTEST_SAMPLED - 1):
                selective = f"{2 * kernel.count} <= {self.length} or {self.part.extent} > 1"
                with function.block(f"if {self.length} >= {_SHORTEST_SAMPLED} and ({selective})"):
                    self._guess()
            self._collect()
            self._sort()
            below, width = variable("below"), min(self.schedule.lanes, 8)
            start = dims.maximum(below - self.first, 0)
            stop = function.let("stop", dims.minimum(below + variable("found"), self.stop) - self.first)
            with self.values.loop(kernel.along, start, stop, width, aligned=False):
                self.values.store(self._result(dims.of(kernel.along) + self.first - below, width))
        work = volume(kernel.axes) * (self.length * 4 + kernel.count * _COST)
        return function.finish(tasks * dims.minimum(kernel.count, 1), work)

    @abstractmethod
    def _parts(self, most: Dim) -> Dim:
        """Of a row."""

    @abstractmethod
    def _room(self) -> Dim:
        """The elements of each of two buffers."""

    @abstractmethod
    def _name_scratch(self) -> None: ...

    @abstractmethod
    def _keep(self) -> None:
        """Adds the lanes that are `wanted` to those that are `found`."""

    @abstractmethod
    def _sort(self) -> None: ...

    @abstractmethod
    def _result(self, at: Dim, width: int) -> str: ...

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
        self._sort_pairs(count)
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
        """Leaves `found` keys, of the ranks from `below` on."""
        function, values, lanes = self.function, self.values, self.schedule.lanes
        (least, greatest), typed = extremes(self.dtype), TYPE_NAMES[self.dtype.name]
        function.line("below, found = 0, 0")
        with function.block("while True"):
            function.line(f"low, high, below, found = {typed}(ends[0]), {typed}(ends[1]), 0, 0")
            with values.loop(self.kernel.along, width=lanes, over=[self.kernel.key]):
                within = _within(values)
                function.line(f"keys = {self._key()}")
                with function.block("if holds(anywhere(keys <= high))"):
                    function.line(f"wanted = (low <= keys) & (keys <= high){within}")
                    with function.block("if holds(anywhere(wanted))"):
                        self._keep()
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

    def _sort_pairs(self, count: Dim | str) -> None:
        self.function.call(
            "sort",
            f"sort_pairs(pairs, spare, slots, count, {32 // self.dtype.itemsize})",
            pairs=(self.dtype, "pairs"),
            spare=(self.dtype, "spare"),
            slots=(INT64, "slots"),
            count=(None, count),
        )


class _PairSort(_SampleSort):
    def _parts(self, most: Dim) -> Dim:
        """Even on one thread, more parts stay in the cache better."""
        return most

    def _room(self) -> Dim:
        return 2 * self.length + 4 * self.schedule.lanes

    def _name_scratch(self) -> None:
        """The buffers hold pairs throughout."""

    def _keep(self) -> None:
        along, lanes = self.kernel.along, self.schedule.register_lanes
        self.function.line(f"store_pairs(pairs + found * 2, keys, {along}, wanted, {lanes})")

    def _sort(self) -> None:
        self._sort_pairs("found")

    def _result(self, at: Dim, width: int) -> str:
        return f"i64(load_spaced(pairs + {2 * at + 1}, 2, 1, {width}))"


class _KeySort(_SampleSort):
    """Floats are sorted as they are, and integers as `ordered` gives them. Only the sample is in pairs."""

    def __init__(self, kernel: Sort, schedule: SortSchedule) -> None:
        super().__init__(kernel, schedule)
        self.floats = kind(kernel.key.dtype) == "f"
        self.held = kernel.key.dtype if self.floats else self.dtype
        self.lanes = fitted(dims.ceil_div(self.length, _VECTORS), schedule.register_lanes)

    def _parts(self, most: Dim) -> Dim:
        """The quicksort cuts a row more cheaply, so there are only as many as the threads need."""
        least = dims.minimum(most, dims.maximum(3 - volume(self.kernel.axes), 1))
        return least * self.function.cut(most // least)

    def _room(self) -> Dim:
        return self.length + (_VECTORS + 2) * self.schedule.register_lanes + self.schedule.lanes

    def _name_scratch(self) -> None:
        self.function.alias("kept", self.held, "pairs", "Once the sample has served.")
        self.function.alias("in_order", self.held, "spare", "Likewise.")
        if self.floats:
            self.function.scratch("ties", self.held, self._room())

    def _keep(self) -> None:
        kept = self.values.tile(self.kernel.key) if self.floats else "keys"
        self.function.line(f"store_wanted(kept + found, {kept}, wanted, {self.schedule.register_lanes})")

    def _sort(self) -> None:
        args = {"target": (self.held, "in_order"), "keys": (self.held, "kept"), "ends": (INT64, "slots")}
        if self.floats:
            args["ties"] = self.held, "ties"
        name = "sort_floats" if self.floats else "sort_keys"
        self.function.call(name, f"{name}({', '.join(args)}, count, {self.lanes})", **args, count=(None, "found"))

    def _result(self, at: Dim, width: int) -> str:
        dtype, keys = self.kernel.key.dtype, f"load(in_order + {at}, {width})"
        if kind(dtype) == "u" and dtype.itemsize >= 4:
            return f"as_{TYPE_NAMES[dtype.name]}({keys} ^ {extremes(self.dtype)[0]})"
        return f"{TYPE_NAMES[dtype.name]}({keys})"
