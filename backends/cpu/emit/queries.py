"""What an attention kernel keeps for a block of queries, and the launch that joins what parts of the keys gave."""

import math
from dataclasses import replace
from typing import NamedTuple

from graphkiln.backends.common import ZERO_IF, padded, volume
from graphkiln.backends.cpu.emit.function import CpuFunction
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import Matrix
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import AttentionSchedule
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.kernel import Attention, Param
from graphkiln.ir.plan.backend import Emitted

_LEAST_QUERIES = 24  # A task is not cut finer than this, since each piece packs the keys for itself.


class Running(NamedTuple):
    """A row for each query, of what the keys so far have given."""

    maxima: Matrix  # The running max.
    totals: Matrix  # The weights' sum, in each lane.
    sums: Matrix  # The weighted values.


class Queries:
    """A task's queries, from `top` to `bottom`. If the keys are in parts, a buffer of their sums is the last param."""

    def __init__(self, kernel: Attention, schedule: AttentionSchedule, task_for_each_part: bool) -> None:
        self.dtype, self.schedule, self.tile = kernel.score.dtype, schedule, schedule.tile
        self.kernel = replace(kernel, params=(*kernel.params, Param(self.dtype))) if schedule.part_keys else kernel
        self.function = function = CpuFunction(self.kernel)
        self.values = Values(function)
        function.tag_scratch()
        self.span = min(2 * self.tile.lanes, self.tile.columns & -self.tile.columns)  # Scores in one softmax step.
        self.width = padded(kernel.channel.extent, self.tile.columns)
        self.part = Axis("part", dims.ceil_div(kernel.key.extent, schedule.part_keys) if schedule.part_keys else 0)

        queries, rows = kernel.query.extent, math.gcd(self.tile.rows, schedule.block_queries)
        tiles, self.blocks = dims.ceil_div(queries, rows), dims.ceil_div(queries, schedule.block_queries)
        block = Axis("block", self.blocks * function.cut(queries // (self.blocks * max(_LEAST_QUERIES, rows))))
        self.grid = (*kernel.axes, self.part, block) if task_for_each_part else (*kernel.axes, block)
        function.split(variable("task"), self.grid)
        start, stop = function.share("tile", block, tiles)
        self.top = function.let("top", start * rows)
        self.bottom = function.let("bottom", dims.minimum(stop * rows, queries))
        if kernel.limit:
            function.scratch("limits", INT64, schedule.block_queries)
            with self.values.loop(kernel.query, self.top, self.bottom):
                limit = f"min(max({self.values.operand(kernel.limit)}, 0), {kernel.key.extent})"
                function.line(f"store(limits + {dims.of(kernel.query) - self.top}, {limit})")

    def drop_idle_queries(self) -> None:
        """Stores the results of the last queries if they see no key, as padding does, and moves `bottom` up."""
        kernel, function, values = self.kernel, self.function, self.values
        function.line(f"busy = {self.top}")
        with function.loop("query", self.top, self.bottom) as query:
            function.line(f"busy = query + 1 if {self.limit(query)} > 0 else busy")
        with values.loop(kernel.query, variable("busy"), self.bottom):
            values.hoist([kernel.value], [kernel.channel])
            with values.loop(kernel.channel, width=self.tile.lanes):
                values.define_product(kernel.value, f"fill({typed(0, self.dtype)}, {self.tile.lanes})")
                values.store()
        self.bottom = variable("busy")

    def in_scratch(self) -> Running:
        def rows(name: str, columns: Dim) -> Matrix:
            pointer = self.function.scratch(name, self.dtype, self.schedule.block_queries * columns)
            return Matrix(pointer, self.dtype, -self.top * columns, columns)

        return Running(rows("maxima", 1), rows("totals", self.span), rows("sums", self.width))

    def of_part(self, matrix: Dim) -> Running:
        """A part's rows are in the shared buffer, which has a matrix for each part of each head."""
        pitch = self.width + 2 * self.span
        sums = Matrix(f"x{len(self.kernel.params) - 1}", self.dtype, matrix * self.kernel.query.extent * pitch, pitch)
        return Running(sums.at(0, self.width + self.span), sums.at(0, self.width), sums)

    def emitted(self, work: Dim) -> Emitted:
        rows = volume((*self.kernel.axes, self.part, self.kernel.query))
        shared = rows * (self.width + 2 * self.span) * self.dtype.itemsize
        return replace(self.function.finish(volume(self.grid), work), shared_bytes=shared)

    def limit(self, query: Dim) -> str:
        return f"limits[{query - self.top}]"

    def fill(self, value: str) -> str:
        return f"fill({value}, {self.span})"

    def clear(self, running: Running) -> None:
        function = self.function
        with function.loop("query", self.top, self.bottom) as query:
            function.line(f"store({running.maxima.at(query, 0).address}, {typed(-math.inf, self.dtype)})")
            keys = self.limit(query) if self.kernel.limit else self.kernel.key.extent
            start = f"{TYPE_NAMES[self.dtype.name]}({keys} == 0)"  # With no keys, it gives 0 / 1.
            function.line(f"store({running.totals.at(query, 0).address}, {self.fill(start)})")
            with function.loop("j", 0, self.width, self.span) as j:
                function.line(f"store({running.sums.at(query, j).address}, {self.fill(typed(0, self.dtype))})")

    def finish(self, running: Running) -> None:
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.tile.lanes
        with values.loop(kernel.query, self.top, self.bottom):
            query = dims.of(kernel.query)
            function.line(f"total = reduce_add(load({running.totals.at(query, 0).address}, {self.span}))")
            if kernel.sink:
                function.line(f"top_score = load({running.maxima.at(query, 0).address}, 1)")
                sunk = f"exp({values.operand(kernel.sink, bare=False)} - top_score)"
                function.line(f"total = where(top_score == -inf, total, total + {sunk})")
            values.hoist([kernel.value], [kernel.channel])
            with values.loop(kernel.channel, width=lanes):
                result = f"load({running.sums.at(query, dims.of(kernel.channel)).address}, {lanes}) / total"
                zero_if = ZERO_IF.get(kernel.zero_rows)
                values.define_product(kernel.value, f"where({zero_if}, 0, {result})" if zero_if else result)
                values.store()


def emit_join(kernel: Attention, schedule: AttentionSchedule) -> Emitted:
    """Adds up, in order, the parts in which a query sees keys. The others were never written."""
    block, size = Queries(kernel, schedule, task_for_each_part=False), schedule.part_keys
    function, span, whole = block.function, block.span, block.in_scratch()
    first = function.let("first0", variable("task") // block.grid[-1].extent * block.part.extent)
    part = block.of_part(first + variable("part"))

    def add(target: Matrix, source: Matrix) -> None:
        total = f"load({target.address}, {span}) + load({source.address}, {span}) * weight"
        function.line(f"store({target.address}, {total})")

    block.clear(whole)
    with function.loop("query", block.top, block.bottom) as query:
        oldest = f"max({block.limit(query)} - {kernel.window}, 0) // {size}, " if kernel.window else ""
        each_part = f"for part in range({oldest}({block.limit(query)} + {size - 1}) // {size})"
        running_max = f"load({part.maxima.at(query, 0).address}, 1)"
        function.line(f"peak = {typed(-math.inf, block.dtype)}")
        with function.block(each_part):
            function.line(f"peak = larger({running_max}, peak)")
        with function.block(each_part):
            function.line(f"weight = exp_below({running_max} - where(peak == -inf, 0, peak))")
            add(whole.totals.at(query, 0), part.totals.at(query, 0))
            with function.loop("j", 0, block.width, span) as j:
                add(whole.sums.at(query, j), part.sums.at(query, j))
    block.finish(whole)
    return block.emitted(volume((*kernel.axes, block.part, kernel.query)) * block.width * 4)
