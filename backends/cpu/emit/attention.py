"""Prints attention kernels: keys come a block at a time, under an online softmax, so the scores are never in memory."""

import math

from graphkiln.backends.common import ZERO_IF, padded
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.names import TYPE_NAMES, typed
from graphkiln.backends.cpu.emit.panels import Matrix, dot, pack
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.backend import AttentionSchedule, Lowered
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.kernel import Attention


def lower_attention(kernel: Attention, schedule: AttentionSchedule) -> Lowered:
    return _Attention(kernel, schedule).lower()


class _Attention:
    def __init__(self, kernel: Attention, schedule: AttentionSchedule) -> None:
        self.kernel, self.schedule, self.tile, self.dtype = kernel, schedule, schedule.tile, kernel.v.dtype
        self.function = function = Function(kernel)
        self.values = Values(function)
        queries, keys, lanes = schedule.block_queries, schedule.block_keys, self.tile.lanes

        self.grid = (*kernel.axes, Axis("block", dims.ceil_div(kernel.query.extent, queries)))
        function.split(variable("task"), self.grid)
        self.top = top = function.let("top", variable("block") * queries)
        self.bottom = function.let("bottom", dims.minimum(top + queries, kernel.query.extent))

        self.width = padded(kernel.channel.extent, self.tile.columns)
        self.stat_lanes = 1 << (self.tile.rows - 1).bit_length()  # A tile's rows side by side.
        self.scores = Matrix(function.scratch("scores", self.dtype, self.tile.rows * keys), 0, keys)
        # For each query, so far: the greatest score, the sum of the weights lane by lane, and the weighted values.
        self.peaks, self.totals, self.sums = (
            Matrix(function.scratch(name, self.dtype, (queries + self.stat_lanes) * columns), -top * columns, columns)
            for name, columns in (("peaks", 1), ("totals", lanes), ("sums", self.width))
        )
        for name in ("shifts", "decays"):
            function.scratch(name, self.dtype, self.stat_lanes)

    def lower(self) -> Lowered:
        kernel, function, tile = self.kernel, self.function, self.tile
        self._clear()
        with function.loop("key0", 0, kernel.key.extent, self.schedule.block_keys) as key0:
            keys = function.let("keys", dims.minimum(kernel.key.extent - key0, self.schedule.block_keys))
            k, v = self._keys(key0, keys), self._values(key0, keys)
            with function.loop("row0", self.top, self.bottom, tile.rows) as row0:
                rows = function.let("rows", dims.minimum(self.bottom - row0, tile.rows))
                if kernel.q and k:
                    q = Matrix.of(kernel.q, kernel.query, kernel.depth).at(row0, 0)
                    with function.loop("col0", 0, keys, tile.columns) as col0:
                        dot(function, self.scores.at(0, col0), q, self._panel(k, col0), rows, kernel.depth.extent, tile)
                self._score(row0, rows, key0, keys)
                self._weigh(row0, rows, key0, keys)
                with function.loop("col0", 0, self.width, tile.columns) as col0:
                    dot(function, self.sums.at(row0, col0), self.scores, v.at(0, col0), rows, keys, tile, add="True")
        self._finish()
        pairs = dims.product(axis.extent for axis in (*kernel.axes, kernel.query, kernel.key))
        work = pairs * (kernel.depth.extent + kernel.channel.extent + 64)
        return function.finish(dims.product(axis.extent for axis in self.grid), work)

    def _fill(self, value: str) -> str:
        return f"fill({value}, {self.tile.lanes})"

    def _clear(self) -> None:
        function, key_count = self.function, self.kernel.key.extent
        with function.loop("query", self.top, self.bottom) as query:
            function.line(f"store({self.peaks.at(query, 0).address}, {typed(-math.inf, self.dtype)})")
            start = f"{TYPE_NAMES[self.dtype.name]}({key_count} == 0)"  # With no keys, the result is 0 / 1.
            function.line(f"store({self.totals.at(query, 0).address}, {self._fill(start)})")
            with function.loop("j", 0, self.width, self.tile.lanes) as j:
                function.line(f"store({self.sums.at(query, j).address}, {self._fill(typed(0, self.dtype))})")

    def _panel(self, panels: str, column: Dim) -> Matrix:
        return Matrix(panels, column * padded(self.kernel.depth.extent, self.tile.lanes), self.tile.columns)

    def _keys(self, key0: Dim, keys: Dim) -> str | None:
        """Packs a block of keys into panels."""
        kernel, function, tile = self.kernel, self.function, self.tile
        if kernel.k is None:
            return None
        panels = function.scratch(
            "panels", self.dtype, padded(kernel.depth.extent, tile.lanes) * self.schedule.block_keys
        )
        with function.loop("col0", 0, keys, tile.columns) as col0:
            source = Matrix.of(kernel.k, kernel.depth, kernel.key).at(0, key0 + col0)
            width = function.let("width", dims.minimum(keys - col0, tile.columns))
            pack(function, self._panel(panels, col0), source, kernel.depth.extent, width, tile.lanes)
        return panels

    def _values(self, key0: Dim, keys: Dim) -> Matrix:
        """A dense copy of a block of values. In place, their rows would often fall in the same few cache sets."""
        kernel = self.kernel
        copy = Matrix(self.function.scratch("values", self.dtype, self.schedule.block_keys * self.width), 0, self.width)
        source = Matrix.of(kernel.v, kernel.key, kernel.channel).at(key0, 0)
        pack(self.function, copy, source, keys, kernel.channel.extent, self.tile.lanes)
        return copy

    def _score(self, row0: Dim, rows: Dim, key0: Dim, keys: Dim) -> None:
        """Turns products into scores, and finds how far each row's peak has risen. A NaN shows in the weights."""
        kernel, function, values = self.kernel, self.function, self.values
        with values.loop(kernel.query, row0, row0 + rows):
            row = dims.of(kernel.query) - row0
            values.hoist([kernel.score], [kernel.key])
            function.line(f"peak = {self._fill(typed(-math.inf, self.dtype))}")
            with values.loop(kernel.key, key0, key0 + keys, self.tile.lanes):
                place = self.scores.at(row, dims.of(kernel.key) - key0).address
                values.define_product(kernel.score, f"load({place}, {self.tile.lanes})")
                function.line(f"score = {values.tile(kernel.score, past_end='-inf')}")
                function.line(f"store({place}, score)")
                function.line("peak = larger(peak, score)")
            function.line(f"store({offset('shifts', row)}, reduce_larger(peak))")
        peaks = self.peaks.at(row0, 0).address
        function.line(f"old = load({peaks}, {self.stat_lanes})")
        function.line(f"new = larger(old, load(shifts, {self.stat_lanes}))")
        function.line(f"store({peaks}, new, {rows})")
        function.line("shift = where(new == -inf, 0, new)  # -inf - -inf would be NaN.")
        function.line("store(shifts, shift)")
        function.line("store(decays, exp_nonpositive(old - shift))")

    def _weigh(self, row0: Dim, rows: Dim, key0: Dim, keys: Dim) -> None:
        """Turns scores into weights, and scales down what was summed under a lower peak."""
        function, lanes = self.function, self.tile.lanes
        with function.loop("i", 0, rows) as i:
            total = self.totals.at(row0 + i, 0).address
            function.line("level, decay = load(shifts + i, 1), load(decays + i, 1)")
            function.line(f"weights = load({total}, {lanes}) * decay")
            with function.loop("j", 0, keys, lanes) as j:
                function.line(f"weight = exp_nonpositive(load({self.scores.at(i, j).address}, {lanes}) - level)")
                function.line(f"store({self.scores.at(i, j).address}, weight)")
                function.line("weights = weights + weight")
            function.line(f"store({total}, weights)")
            with function.block(f"if {key0} > 0"), function.loop("j", 0, self.width, lanes) as j:
                place = self.sums.at(row0 + i, j).address
                function.line(f"store({place}, load({place}, {lanes}) * decay)")

    def _finish(self) -> None:
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.tile.lanes
        with values.loop(kernel.query, self.top, self.bottom):
            query = dims.of(kernel.query)
            function.line(f"total = reduce_add(load({self.totals.at(query, 0).address}, {lanes}))")
            values.hoist([kernel.value], [kernel.channel])
            with values.loop(kernel.channel, width=lanes):
                result = f"load({self.sums.at(query, dims.of(kernel.channel)).address}, {lanes}) / total"
                zero_if = ZERO_IF.get(kernel.zero_rows)
                values.define_product(kernel.value, f"where({zero_if}, 0, {result})" if zero_if else result)
                values.store()
