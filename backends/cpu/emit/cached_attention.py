"""Prints attention over a KV cache, of which only the lengths in use count: for tasks, for memory and for time.

The blocks of keys are dealt in turn to a fixed number of *parts*, which are summed apart and then joined in the order
of their first keys. With few queries each part is a task, and a second launch joins them. With many, a task takes all
the parts and joins them itself. The sums are the same either way, so a query's result does not depend on which others
come with it. Nor does it change if the keys of a window move by whole blocks.
"""

import math
from dataclasses import replace

from graphkiln.backends.common import volume
from graphkiln.backends.cpu.emit.attention import BlockAttention, Panels
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import Matrix
from graphkiln.backends.cpu.emit.queries import Queries, Running
from graphkiln.backends.cpu.schedules import AttentionSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.kernel import Attention, Param
from graphkiln.ir.plan.backend import Emitted

_USUAL_KEYS = 2048  # For the size of a step's team, which is chosen before the lengths are known.


class _Parts:
    """The running sums of one head's parts. Each part has `rows` rows, and the first of them is for query `top`."""

    def __init__(self, queries: Queries, pointer: str, rows: Dim, top: Dim) -> None:
        self.queries, self.pointer, self.rows, self.top = queries, pointer, rows, top
        self.count, self.block = queries.schedule.parts, queries.schedule.block_keys

    def running(self, part: Dim) -> Running:
        queries, pitch = self.queries, _pitch(self.queries)
        sums = Matrix(self.pointer, queries.dtype, (part * self.rows - self.top) * pitch, pitch)
        return Running(sums.at(0, queries.width + queries.step), sums.at(0, queries.width), sums)

    def oldest_block(self, limit: Dim) -> Dim:
        window = self.queries.kernel.window
        return self.queries.function.let("oldest", dims.maximum(limit - window, 0) // self.block) if window else 0

    def join(self) -> None:
        """Adds up the parts in which a query sees keys, and stores the results. The others may be unwritten."""
        queries = self.queries
        function, span, whole = queries.function, queries.span, queries.in_scratch()
        part = self.running(variable("block") % self.count)

        def add(target: Matrix, source: Matrix, lanes: int) -> None:
            total = f"load({target.address}, {lanes}) + load({source.address}, {lanes}) * weight"
            function.line(f"store({target.address}, {total})")

        queries.clear(whole)
        with function.loop("query", queries.top, queries.bottom) as query:
            function.line(f"limit = {queries.limit(query)}")
            first = self.oldest_block(variable("limit"))
            stop = function.let("stop", dims.minimum(dims.ceil_div(variable("limit"), self.block), first + self.count))
            running_max = f"load({part.maxima.at(query, 0).address}, 1)"
            function.line(f"peak = {typed(-math.inf, queries.dtype)}")
            with function.loop("block", first, stop):
                function.line(f"peak = larger({running_max}, peak)")
            function.line(f"store({whole.maxima.at(query, 0).address}, peak)")
            with function.loop("block", first, stop):
                function.line(f"weight = exp_below({running_max} - where(peak == -inf, 0, peak))")
                add(whole.totals.at(query, 0), part.totals.at(query, 0), queries.step)
                with function.loop("j", 0, queries.width, span) as j:
                    add(whole.sums.at(query, j), part.sums.at(query, j), span)
        queries.finish(whole)


def _pitch(queries: Queries) -> Dim:
    return queries.width + queries.step + queries.span


def _shared_sums(queries: Queries, head: Dim) -> str:
    """Where a head's parts are in the buffer that both launches take as their last param."""
    start = head * queries.schedule.parts * queries.kernel.query.extent * _pitch(queries)
    return f"x{len(queries.kernel.params) - 1} + {start}"


class CachedAttention(BlockAttention):
    def __init__(self, kernel: Attention, schedule: AttentionSchedule) -> None:
        self.is_split = dims.is_at_least(schedule.block_queries, kernel.query.extent)  # 1 if each part is a task.
        self.own_part = Axis("own_part", 1 + (schedule.parts - 1) * self.is_split)
        super().__init__(replace(kernel, params=(*kernel.params, Param(kernel.score.dtype))), schedule, self.own_part)
        # Packed keys would take scratch for the whole context. A thin product sums in another order than a tile does.
        self.keeps, self.may_read_in_place = 0, False
        dense_values = (self.v.row_stride, self.v.column_stride) == (kernel.channel.extent, 1)
        self.values_are_packed = dense_values and kernel.channel.extent == self.width

    def launches(self) -> list[Emitted]:
        kernel, join = self.kernel, Queries(self.kernel, self.schedule)
        join.function.line(f"parts = {_shared_sums(join, join.matrix)}")
        _Parts(join, "parts", kernel.query.extent, 0).join()
        shared = volume((*kernel.axes, kernel.query)) * self.schedule.parts * self.is_split * _pitch(self)
        return [
            replace(self.emit(), shared_bytes=shared * self.dtype.itemsize),
            join.function.finish(volume(join.grid) * self.is_split, 4 * shared),
        ]

    def emit(self) -> Emitted:
        kernel, function, parts = self.kernel, self.function, self._place_parts()
        end = self.fold_limits("end", self.top, self.bottom)
        oldest = parts.oldest_block(
            self.fold_limits("least", self.top, self.bottom, "min", end) if kernel.window else 0
        )
        first = oldest + variable(self.own_part.name)
        with function.block(f"if {first * parts.block} < {end}"):
            q = self.queries()
            function.line(f"stop = {first + 1} if is_split else {oldest + parts.count}")
            stop = dims.minimum(variable("stop"), dims.ceil_div(end, parts.block))
            with function.loop("block0", first, stop) as block0:
                self.running = parts.running(function.let("part", block0 % parts.count))
                self.attend(q, function.let("begin", block0 * parts.block), end, parts.count * parts.block)
        with function.block("if not is_split"):
            parts.join()
        keys = dims.minimum(kernel.key.extent, _USUAL_KEYS)
        work = volume((*kernel.axes, kernel.query)) * keys * (kernel.depth.extent + kernel.channel.extent + 64)
        return function.finish(volume(self.grid), work)

    def _place_parts(self) -> _Parts:
        """Their sums are in the shared buffer if the second launch joins them, and otherwise in scratch."""
        function, rows = self.function, self.schedule.block_queries
        own = function.scratch("own_parts", self.dtype, self.schedule.parts * rows * _pitch(self) * (1 - self.is_split))
        function.line(f"is_split = {self.is_split}")
        function.line(f"parts = {_shared_sums(self, self.matrix // self.schedule.parts)} if is_split else {own}")
        function.line(f"part_rows = {self.kernel.query.extent} if is_split else {rows}")
        function.line(f"part_top = 0 if is_split else {self.top}")
        return _Parts(self, "parts", variable("part_rows"), variable("part_top"))

    def next_block(self, key0: Dim, keys: Dim) -> None:
        """Defines `next0`, where prefetching starts: at the part's next block, or else at the next part's first.

        Nothing past the end is prefetched. That page may never have been touched, which is slow to find out.
        """
        block, function = self.schedule.block_keys, self.function
        later, other = key0 + self.schedule.parts * block, variable("begin") + block
        function.line(f"next0 = min({later} if {later} < end else {other}, end - {keys})")

    def pack(self, key0: Dim, keys: Dim) -> tuple[Panels, Panels]:
        self.next_block(key0, keys)
        return super().pack(key0, keys)

    def ahead_of_keys(self, key0: Dim, col0: Dim) -> Matrix | None:
        return self._ahead(self.v.at(key0 + col0, 0))

    def ahead_of_values(self, col0: Dim) -> Matrix | None:
        return self.k and self._ahead(self.k.at(0, variable("next0") + variable("keys") * col0 // self.width))

    def _ahead(self, start: Matrix) -> Matrix | None:
        """Only the first tile of queries prefetches. The others stay in one place."""
        if not (self.values_are_packed and self.k and (self.k.row_stride, self.k.column_stride) == (1, self.width)):
            return None
        self.function.line(f"pace = {self.tile.columns} if t == 0 else 0")
        return Matrix(start.pointer, start.dtype, start.start, variable("pace"))

    def prefetch_next_head(self) -> None:
        """The next head's keys are no rows beside these."""
