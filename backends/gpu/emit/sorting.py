"""Prints sorts. One launch sorts short runs of each row, and each of the following merges eight runs into one.

Every element finds its own rank, by counting those that come before it, so no program waits for another. A run keeps
only as many elements as the last rank that is wanted, which makes a top-k cheap after the first launch.
"""

from collections.abc import Callable
from dataclasses import replace

from graphkiln.backends.common import volume
from graphkiln.backends.gpu.emit.function import GpuFunction
from graphkiln.backends.gpu.emit.loops import flattened
from graphkiln.backends.gpu.emit.values import Values, cast, pointer, typed
from graphkiln.backends.gpu.size_classes import Tile
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import INT32, INT64, compute_type, extremes
from graphkiln.ir.kernel import Sort
from graphkiln.ir.plan.backend import Emitted

_WAYS = 8
_MERGE = Tile(128, _WAYS)
_LONGEST_ROW = 1 << 36  # No GPU has the memory for a longer one's scratch.


def emit_sort(kernel: Sort, schedule: Tile) -> list[Emitted]:
    """The merges are one source. Those of runs as long as the row have no programs."""
    launches, width = [_MergeSort(kernel, schedule).runs()], schedule.columns
    if dims.at_most(kernel.along.extent, width):
        return launches
    merger = _MergeSort(kernel, _MERGE, "width", "side")
    merge = merger.merge(only=dims.at_most(kernel.along.extent, width * _WAYS))
    while width < _LONGEST_ROW and not dims.at_most(kernel.along.extent, width):
        tasks, side = merger.merging(width), (len(launches) - 1) % 2
        launches.append(replace(merge, tasks=tasks, scratch_bytes=launches[0].scratch_bytes, arguments=(width, side)))
        width *= _WAYS
    return launches


class _MergeSort:
    """Scratch holds positions, or the values that are stored in their place, and then keys.

    Each has two sides, of which a merge reads one and writes the other.
    """

    def __init__(self, kernel: Sort, block: Tile, *arguments: str) -> None:
        self.block, self.function = block, GpuFunction(kernel, block, arguments)
        self.kernel, self.i, self.r = flattened(kernel)
        self.function.kernel = self.kernel
        self.values = Values(self.function)
        self.stop, self.size = kernel.start + kernel.count, self.i.extent * self.r.extent
        self.key_type = INT64 if kernel.key.dtype.itemsize == 8 else INT32
        self.scratch_bytes = 2 * self.size * (INT64.itemsize + self.key_type.itemsize)

    def runs(self) -> Emitted:
        kernel, function, values, length = self.kernel, self.function, self.values, self.r.extent
        rows, width = self.block.rows, self.block.columns
        grid = Axis("block", dims.ceil_div(self.i.extent, rows)), Axis("run", dims.ceil_div(length, width))
        function.split(function.program(), grid)
        values.lay_out(self.i, f"{variable('block') * rows} + {function.arange(rows, '[:, None]')}")
        values.lay_out(self.r, f"run * {width} + {function.arange(width, '[None, :]')}")
        function.line(f"valid, greatest = i_valid & r_valid, {typed(extremes(self.key_type)[1], self.key_type)}")
        key = f"ordinal({cast(values.operand(kernel.key), kernel.key.dtype, compute_type(kernel.key.dtype))}, greatest)"
        function.line(f"key = tl.where(valid, {f'-1 - {key}' if kernel.descending else key}, greatest)")
        function.line(f"position, rank = {values.operand(kernel.value)}, rank_in_run(key)")

        def keep() -> None:
            self._find_scratch()
            self._keep(dims.of(self.i) * length + variable("run") * width)

        if dims.at_most(length, width):
            self._store()
        elif dims.at_most(width + 1, length):
            keep()
        else:
            self._store_if(f"{function.index(length)} <= {width}", keep)
        return function.finish(volume(grid), "runs", self.scratch_bytes * dims.is_at_least(length, width + 1))

    def merge(self, only: bool) -> Emitted:
        """Runs are `width` apart. The first `kept` of each are there, or as many as the row's end leaves."""
        function, line, length = self.function, self.function.line, self.function.index(self.r.extent)
        row, side = dims.of(self.i) * self.r.extent, variable("side")
        line(f"item = {function.program() * self.block.rows} + {function.arange(self.block.rows)}")
        line(f"runs, kept = tl.cdiv({length}, width), tl.minimum(width, {function.index(self.stop)})")
        self.values.lay_out(self.i, "item // kept // runs")
        line("run, slot = item // kept % runs, item % kept")
        line(f"valid = i_valid & (run * width + slot < {length})")
        self._find_scratch()
        line(f"row = {function.index(side * self.size + row)}")
        line("key = tl.load(keys + row + run * width + slot, valid, 0)")
        line("position = tl.load(positions + row + run * width + slot, valid, 0)")
        line(f"rank = slot + rank_in_others(key, valid, run, keys + row, width, kept, {length}, {_WAYS})")
        if only:
            self._store()
        else:
            merged = variable("run") // _WAYS * _WAYS * variable("width")
            self._store_if(f"runs <= {_WAYS}", lambda: self._keep((1 - side) * self.size + row + merged))
        return function.finish(0, "merge", self.scratch_bytes)

    def merging(self, width: int) -> Dim:
        """How many programs merge runs of this width."""
        items = self.i.extent * dims.ceil_div(self.r.extent, width) * dims.minimum(width, self.stop)
        return dims.ceil_div(items, self.block.rows) * dims.is_at_least(self.r.extent, width + 1)

    def _find_scratch(self) -> None:
        self.function.line(f"positions = {pointer('scratch', self.kernel.value.dtype)}")
        after = f"{pointer('scratch', INT64)} + {self.function.index(2 * self.size)}"
        self.function.line(f"keys = {pointer(after, self.key_type)}")

    def _store_if(self, is_last: str, keep: Callable[[], None]) -> None:
        with self.function.block(f"if {is_last}"):
            self._store()
        with self.function.block("else"):
            keep()

    def _keep(self, start: Dim) -> None:
        """Writes a run to scratch."""
        function = self.function
        function.line(f"place, needed = {function.index(start)} + rank, valid & (rank < {function.index(self.stop)})")
        function.line("tl.store(keys + place, key, needed)")
        function.line("tl.store(positions + place, position, needed)")

    def _store(self) -> None:
        """Writes the result, once a rank is that in the whole row."""
        kernel, index, rank = self.kernel, self.function.index, Axis("rank", self.r.extent)
        after_start = f" & (rank >= {index(kernel.start)})" if kernel.start != 0 else ""
        self.function.line(f"wanted = valid{after_start} & (rank < {index(self.stop)})")
        self.values.blocks |= dict.fromkeys((self.i, rank), "wanted")
        offset = dims.substitute(kernel.offset, {self.r: dims.of(rank) - kernel.start})
        self.values.store([self.i, rank], "position", offset)
