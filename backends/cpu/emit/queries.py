"""What an attention kernel keeps for a block of queries."""

import math
from typing import NamedTuple

from graphkiln.backends.common import ZERO_IF, padded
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
from graphkiln.ir.kernel import Attention

_LEAST_QUERIES = 24  # A task is not cut finer than this, since each piece packs the keys for itself.


class Running(NamedTuple):
    """A row for each query, of what the keys so far have given."""

    maxima: Matrix  # The running max.
    totals: Matrix  # The weights' sum, in each lane.
    sums: Matrix  # The weighted values.


class Queries:
    """A task's queries, from `top` to `bottom`. Each head has tasks for every point of the axes `within`."""

    def __init__(self, kernel: Attention, schedule: AttentionSchedule, *within: Axis) -> None:
        self.kernel, self.dtype, self.schedule, self.tile = kernel, kernel.score.dtype, schedule, schedule.tile
        self.function = function = CpuFunction(kernel)
        self.values = Values(function)
        function.tag_scratch()
        self.span = min(2 * self.tile.lanes, self.tile.columns & -self.tile.columns)  # Of a loop along the sums.
        # Scores in one step of the softmax. A cache's rows are long, and more vectors hide more of an `exp`'s latency.
        self.step = 4 * self.tile.lanes if schedule.parts else self.span
        self.width = padded(kernel.channel.extent, self.tile.columns)

        queries, rows = kernel.query.extent, math.gcd(self.tile.rows, schedule.block_queries)
        tiles, self.blocks = dims.ceil_div(queries, rows), dims.ceil_div(queries, schedule.block_queries)
        block = Axis("block", self.blocks * function.cut(queries // (self.blocks * max(_LEAST_QUERIES, rows))))
        self.grid = (*kernel.axes, *within, block)
        self.matrix = variable("task") // block.extent  # The number of its head, and its point within that.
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

        return Running(rows("maxima", 1), rows("totals", self.step), rows("sums", self.width))

    def limit(self, query: Dim) -> str:
        return f"limits[{query - self.top}]"

    def fill(self, value: str) -> str:
        return f"fill({value}, {self.step})"

    def clear(self, running: Running) -> None:
        function = self.function
        with function.loop("query", self.top, self.bottom) as query:
            function.line(f"store({running.maxima.at(query, 0).address}, {typed(-math.inf, self.dtype)})")
            keys = self.limit(query) if self.kernel.limit else self.kernel.key.extent
            start = f"{TYPE_NAMES[self.dtype.name]}({keys} == 0)"  # With no keys, it gives 0 / 1.
            function.line(f"store({running.totals.at(query, 0).address}, {self.fill(start)})")
            with function.loop("j", 0, self.width, self.span) as j:
                function.line(f"store({running.sums.at(query, j).address}, fill({typed(0, self.dtype)}, {self.span}))")

    def finish(self, running: Running) -> None:
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.tile.lanes
        with values.loop(kernel.query, self.top, self.bottom):
            query = dims.of(kernel.query)
            function.line(f"total = reduce_add(load({running.totals.at(query, 0).address}, {self.step}))")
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
