"""Prints attention kernels: keys come a block at a time, under an online softmax, so the scores are never in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from graphkiln.backends.common import padded, volume
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import Matrix, RowTiles, dot, odd_lines, pack, round_panel, round_rows, thin_dot
from graphkiln.backends.cpu.emit.queries import Queries, emit_join
from graphkiln.backends.cpu.micro_kernels import FMA, Arithmetic
from graphkiln.backends.cpu.schedules import AttentionSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Variable
from graphkiln.ir.dtypes import INT16
from graphkiln.ir.kernel import Attention
from graphkiln.ir.plan.backend import Emitted

Panels = Callable[[Dim], Matrix]  # The panel that starts at a column.

_HEADROOM = 4  # A weight may reach exp of this.
_FEW_QUERIES = 4
_PREFETCHED = 256  # Elements of a row, at most.


def emit_attention(kernel: Attention, schedule: AttentionSchedule) -> list[Emitted]:
    return [_Attention(kernel, schedule).emit(), *([emit_join(kernel, schedule)] if schedule.part_keys else [])]


def _has_dense_operands(kernel: Attention, lanes: int) -> bool:
    """And may have as few queries as a decoder's step."""
    if dims.at_most(_FEW_QUERIES + 1, kernel.query.extent) or dims.stride(kernel.v.offset, kernel.channel) != 1:
        return False
    if any(x and x.dtype != kernel.score.dtype for x in (kernel.k, kernel.v)):
        return False
    if not (kernel.q and kernel.k) or dims.stride(kernel.k.offset, kernel.key) == 1:
        return True
    return kernel.depth.extent % lanes == 0 and all(
        dims.stride(x.offset, kernel.depth) == 1 for x in (kernel.q, kernel.k)
    )


def _widest(length: Dim, lanes: int) -> int:
    """Eight vectors of sums hide the latency of a multiply-add."""
    return next(n * lanes for n in (8, 4, 2, 1) if length % (n * lanes) == 0)


class _Attention(Queries):
    def __init__(self, kernel: Attention, schedule: AttentionSchedule) -> None:
        super().__init__(kernel, schedule, task_for_each_part=bool(schedule.part_keys))
        function, keys = self.function, schedule.block_keys
        self.head = variable("task") // self.grid[-1].extent  # With its part, if there are parts.
        self.keeps = dims.minimum(self.blocks - 1, 1)  # Whether packed keys are kept for the head's next task.
        # A thin product sums in another order than a tile does.
        self.may_read_in_place = not schedule.part_keys and _has_dense_operands(kernel, self.tile.lanes)
        self.k = Matrix.picked(self.values, kernel.k, kernel.depth, kernel.key) if kernel.k else None
        self.v = Matrix.picked(self.values, kernel.v, kernel.key, kernel.channel)
        dense = (self.v.row_stride, self.v.column_stride, kernel.channel.extent) == (self.width, 1, self.width)
        self.values_are_packed = dense and bool(schedule.part_keys)

        # How each of the two products is computed. Its whole depth is one block.
        self.by_depth, self.by_keys = (
            None if schedule.micro is FMA else Arithmetic(schedule.micro, INT16, dims.fixed(padded(n, self.span)), True)
            for n in (kernel.depth.extent, keys)
        )
        self.scores, self.weights = (
            Matrix(function.scratch(name, self.dtype, self.tile.rows * keys + self.span), self.dtype, 0, keys)
            for name in ("scores", "weights")
        )
        self.running = self.of_part(self.head) if schedule.part_keys else self.in_scratch()

    def emit(self) -> Emitted:
        kernel, function = self.kernel, self.function
        start, begin, end = self._key_range()
        with function.block(f"if {begin} < {end}") if self.schedule.part_keys else nullcontext():
            self.clear(self.running)
            q = self._queries()
            owner = self.head * self.keeps + variable("task") * (1 - self.keeps)
            with function.unless_tagged(owner * kernel.key.extent + begin if kernel.window else owner):
                function.line("tag[1] = 0  # Keys that are packed.")
            with function.loop("key0", begin, end, self.schedule.block_keys) as key0:
                keys = function.let("keys", dims.minimum(end - key0, self.schedule.block_keys))
                self._meet(q, *self._pack(key0, keys, start), key0, keys, begin)
        if not self.schedule.part_keys:
            self.finish(self.running)
        pairs = volume((*kernel.axes, kernel.query, kernel.key))
        return self.emitted(pairs * (kernel.depth.extent + kernel.channel.extent + 64))

    def _key_range(self) -> tuple[Dim, Dim, Dim]:
        """Where the task's part of the keys starts, and from where to where its queries see any."""
        kernel, function, size, block = self.kernel, self.function, self.schedule.part_keys, self.schedule.block_keys
        begin = start = variable("part") * size
        end = self._reach("end", self.top, self.bottom) if kernel.limit else kernel.key.extent
        if kernel.window:
            least = self._reach("least", self.top, self.bottom, "min", end)
            begin = function.let("begin", dims.maximum((least - kernel.window) // block * block, start))
        return start, begin, function.let("stop", dims.minimum(end, start + size)) if size else end

    def _meet(self, q: Matrix | None, k: Panels, v: Panels, key0: Dim, keys: Dim, begin: Dim) -> None:
        """Takes each tile of queries through one block of keys."""
        kernel, function, tile, sums = self.kernel, self.function, self.tile, self.running.sums
        row_tiles, depth = RowTiles(function, self.bottom - self.top, tile.rows), kernel.depth.extent
        with row_tiles.each(self.top) as (row0, rows), ExitStack() as blocks:
            if kernel.limit:
                keys = function.let("seen", dims.minimum(self._reach("reach", row0, row0 + rows) - key0, keys))
                blocks.enter_context(function.block(f"if {keys} > 0"))
            for in_place in self._ways() if q else ():
                if in_place and kernel.q and self.k:
                    left, right = Matrix.of(kernel.q, kernel.query, kernel.depth).at(row0, 0), self.k.at(0, key0)
                    width = tile.lanes if right.column_stride != 1 else _widest(self.schedule.block_keys, tile.lanes)
                    thin_dot(function, self.scores, left, right, (rows, depth, keys), width, add=False)
                elif q:
                    with function.loop("col0", 0, keys, tile.columns) as col0:
                        ahead = self._ahead(self.v, key0 + col0)
                        operands = self.scores.at(0, col0), q.at(row0, 0), k(col0)
                        dot(function, *operands, rows, depth, tile, self.by_depth, ahead=ahead)
            with function.block(f"if key0 == {begin}"):
                self._start_rows(row0, rows, key0, keys)
            self._softmax_step(row0, rows, key0, keys)
            for in_place in self._ways():
                if in_place:
                    shape, width = (rows, keys, kernel.channel.extent), _widest(self.width, tile.lanes)
                    thin_dot(function, sums.at(row0, 0), self.weights, self.v.at(key0, 0), shape, width, add=True)
                    continue
                weights = self._left("shares", self.weights, tile.rows, rows, keys, self.by_keys)
                with function.loop("col0", 0, self.width, tile.columns) as col0:
                    ahead = self._ahead(self.k, key0 + self.schedule.block_keys * (self.width + col0) // self.width)
                    operands = sums.at(row0, col0), weights, v(col0)
                    dot(function, *operands, rows, keys, tile, self.by_keys, add="True", ahead=ahead)

    def _ahead(self, cache: Matrix | None, key: Dim) -> Matrix | None:
        """What the first tile prefetches: during its product with keys their values, and during that the next keys.

        It stays in one place if no query sees `key`. That page may never have been touched, which is slow to find out.
        """
        dense = self.values_are_packed and self.k and (self.k.row_stride, self.k.column_stride) == (1, self.width)
        if not (dense and cache):
            return None
        self.function.line(f"wanted = min(max(end - ({key}), 0), 1) if t == 0 else 0")
        wanted = variable("wanted")
        return Matrix(cache.pointer, cache.dtype, cache.start + key * self.width * wanted, self.tile.columns * wanted)

    def _ways(self) -> Iterator[bool]:
        """Opens a block for each way to take a product: with keys and values read in place, or packed."""
        if not self.may_read_in_place or dims.at_most(self.kernel.query.extent, _FEW_QUERIES):
            yield self.may_read_in_place
            return
        for header, in_place in (f"if {self.kernel.query.extent} <= {_FEW_QUERIES}", True), ("else", False):
            with self.function.block(header):
                yield in_place

    def _reach(self, name: str, top: Dim, bottom: Dim, fold: str = "max", start: Dim = 0) -> Dim:
        """The greatest of some queries' limits, or with another `fold` the least."""
        self.function.line(f"{name} = {start}")
        with self.function.loop("query", top, bottom) as query:
            self.function.line(f"{name} = {fold}({name}, {self.limit(query)})")
        return variable(name)

    def _queries(self) -> Matrix | None:
        kernel = self.kernel
        if not kernel.q:
            return None
        rows = Matrix.of(kernel.q, kernel.query, kernel.depth).at(self.top, 0)
        count, depth, most = self.bottom - self.top, kernel.depth.extent, self.schedule.block_queries
        if self.by_depth and rows.column_stride != 1:
            pitch = self.by_depth.block
            dense = Matrix(
                self.function.scratch("dense", self.dtype, padded(most, self.span) * pitch), self.dtype, 0, pitch
            )
            pack(self.function, dense, rows, count, depth, self.tile.lanes)
            rows = dense
        return self._left("queries", rows, most, count, depth, self.by_depth).at(-self.top, 0)

    def _left(self, name: str, rows: Matrix, most: int, count: Dim, depth: Dim, how: Arithmetic | None) -> Matrix:
        """Rows as a product takes them: as they are, or rounded."""
        if how is None:
            return rows
        pitch = odd_lines(how.row_length(how.block) + 2 * self.tile.lanes, INT16)
        rounded = Matrix(self.function.scratch(name, INT16, most * pitch), INT16, 0, pitch)
        round_rows(self.function, rounded, rows, count, most, depth, how, self.tile.lanes)
        return rounded.at(0, how.row_header)

    def _pack(self, key0: Dim, keys: Dim, start: Dim) -> tuple[Panels, Panels]:
        """Copies a block of keys into panels and its values into dense rows, unless an earlier task of the head did.

        A head with one task, as in decoding, has nothing to keep, so each block takes the place of the last.
        """
        kernel, function, tile, block = self.kernel, self.function, self.tile, self.schedule.block_keys
        keeps, depth = self.keeps, padded(kernel.depth.extent, tile.lanes)
        room = dims.maximum(padded(self.schedule.part_keys or kernel.key.extent, block) * keeps, block)
        first = function.let("first0", (key0 - start) * keeps)
        # Floats that are to be rounded are not kept.
        float_room, float_first = (block, 0) if self.by_keys else (room, first)
        panels = Matrix(
            function.scratch("panels", self.dtype, depth * float_room), self.dtype, float_first * depth, tile.columns
        )
        values = self.v.at(key0, 0)
        if not self.values_are_packed:
            pointer = function.scratch("values", self.dtype, float_room * self.width)
            values = Matrix(pointer, self.dtype, float_first * self.width, self.width)
        k: Panels = lambda column: replace(panels, start=panels.start + column * depth)  # noqa: E731
        v: Panels = partial(values.at, 0)
        rounded_k = self._rounded_panels("key_codes", self.by_depth, room, first)
        rounded_v = self._rounded_panels(
            "value_codes", self.by_keys, room // block * self.width, first // block * self.width
        )
        many = f"{kernel.query.extent} > {_FEW_QUERIES} and " * self.may_read_in_place
        with function.block(f"if {many}tag[1] < {key0 + keys}"):
            function.line(f"tag[1] = {key0 + keys}")
            if self.k:
                with function.loop("col0", 0, keys, tile.columns) as col0:
                    source = self.k.at(0, key0 + col0)
                    width = function.let("width", dims.minimum(keys - col0, tile.columns))
                    pack(function, k(col0), source, kernel.depth.extent, width, tile.lanes)
                    if rounded_k and self.by_depth:
                        round_panel(function, rounded_k(col0), k(col0), kernel.depth.extent, self.by_depth, tile)
            if not self.values_are_packed:
                pack(function, values, self.v.at(key0, 0), keys, kernel.channel.extent, tile.lanes)
            if rounded_v and self.by_keys:
                with function.loop("col0", 0, self.width, tile.columns) as col0:
                    round_panel(function, rounded_v(col0), v(col0), keys, self.by_keys, tile)
        return rounded_k or k, rounded_v or v

    def _rounded_panels(self, name: str, how: Arithmetic | None, room: Dim, first: Dim) -> Panels | None:
        """`room` columns of panels, of which the present block's start at `first`."""
        if how is None:
            return None
        columns = self.tile.columns
        each = how.panel_length(how.block, columns) // columns
        self.function.scratch(name, INT16, room * each)
        return lambda column: Matrix(name, INT16, (first + column) * each + how.in_panel(0, columns), columns)

    @contextmanager
    def _scores(self, row0: Dim, key0: Dim, keys: Dim) -> Iterator[Dim]:
        """A loop over one query's products, which defines `score`. It yields the place in the block."""
        kernel, function, values = self.kernel, self.function, self.values
        query, key = dims.of(kernel.query), dims.of(kernel.key) - key0
        with values.loop(kernel.key, key0, key0 + keys, self.span, over=[kernel.score]):
            values.define_product(kernel.score, f"load({self.scores.at(query - row0, key).address}, {self.span})")
            function.line(f"score = {values.tile(kernel.score, past_end='-inf')}")
            if kernel.limit:
                function.line(f"score = keep(score, {self.limit(query)} - key, -inf)")
            yield key

    def _start_rows(self, row0: Dim, rows: Dim, key0: Dim, keys: Dim) -> None:
        """The running max starts at the first block's greatest score. From -inf, that block would be taken twice."""
        kernel, function = self.kernel, self.function
        with self.values.loop(kernel.query, row0, row0 + rows):
            self.values.hoist([kernel.score], [kernel.key])
            function.line(f"peak = {self.fill(typed(-math.inf, self.dtype))}")
            with self._scores(row0, key0, keys):
                function.line("peak = larger(score, peak)")
            function.line(f"store({self.running.maxima.at(dims.of(kernel.query), 0).address}, reduce_larger(peak))")
            if not self.schedule.part_keys:
                self._prefetch()

    def _prefetch(self) -> None:
        """A query's row of the output, and the rows of its number in the next head. Another core often has them."""
        kernel, function = self.kernel, self.function
        row: dict[Variable, Dim] = {kernel.key: dims.of(kernel.query), kernel.depth: 0, kernel.channel: 0}
        if isinstance(width := kernel.channel.extent, int):
            function.prefetch_output(kernel.channel, min(width, _PREFETCHED), row)
        for load, along in ((kernel.q, kernel.depth), (kernel.k, kernel.depth), (kernel.v, kernel.channel)):
            if load and kernel.axes and (head := kernel.axes[-1]) in load.axes and isinstance(along.extent, int):
                function.prefetch(load, along, min(along.extent, _PREFETCHED), row | {head: dims.of(head) + 1})

    def _softmax_step(self, row0: Dim, rows: Dim, key0: Dim, keys: Dim) -> None:
        """Turns products into weights: each score's `exp`, less the running max. A NaN shows in the weights.

        The running max may lag. Only if a score is far above it does it rise, and then the row is taken again.
        """
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.span
        with values.loop(kernel.query, row0, row0 + rows):
            query = dims.of(kernel.query)
            running_max, total = self.running.maxima.at(query, 0).address, self.running.totals.at(query, 0).address
            values.hoist([kernel.score], [kernel.key])
            function.line(f"running_max, peak = load({running_max}, 1), {self.fill(typed(-math.inf, self.dtype))}")
            function.line(clear := f"added = {self.fill(typed(0, self.dtype))}")
            with function.block("for _ in range(2)"):
                function.line("shift = where(running_max == -inf, 0, running_max)  # -inf - -inf would be NaN.")
                function.line(clear)
                with self._scores(row0, key0, keys) as key:
                    function.line("peak, weight = larger(peak, score), exp_below(score - shift)")
                    function.line(f"store({self.weights.at(query - row0, key).address}, weight)")
                    function.line("added = added + weight")
                with function.block(f"if not holds(anywhere(peak > running_max + {_HEADROOM}))"):
                    function.line("break")
                function.line("higher = reduce_larger(peak)")
                function.line("decay, running_max = exp_below(running_max - higher), higher")
                function.line(f"store({running_max}, running_max)")
                function.line(f"store({total}, load({total}, {lanes}) * decay)")
                with function.loop("j", 0, self.width, lanes) as j:
                    place = self.running.sums.at(query, j).address
                    function.line(f"store({place}, load({place}, {lanes}) * decay)")
            function.line(f"store({total}, load({total}, {lanes}) + added)")
