"""Prints attention kernels: keys come a block at a time, under an online softmax, so the scores are never in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graphkiln.backends.common import has_mask, padded, volume
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import (
    Matrix,
    RowTiles,
    dot,
    odd_lines,
    pack,
    round_panel,
    round_rows,
    staged_as,
    thin_dot,
)
from graphkiln.backends.cpu.emit.queries import Queries, Running
from graphkiln.backends.cpu.micro_kernels import FMA, Arithmetic, MicroKernel
from graphkiln.backends.cpu.schedules import AttentionSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Variable
from graphkiln.ir.kernel import Attention
from graphkiln.ir.plan.backend import Emitted

Panels = Callable[[Dim], Matrix]  # The panel that starts at a column.

_HEADROOM = 4  # A weight may reach exp of this.
_FEW_QUERIES = 4
_PREFETCHED = 256  # The most elements of a row.
_MAX_SIZE = 2.0**126  # Neither this nor its inverse is a denormal.


class ScoreTile(NamedTuple):
    """`rows` queries from `row0`, by `keys` keys from `key0`."""

    row0: Dim
    rows: Dim
    key0: Dim
    keys: Dim


def _may_read_in_place(kernel: Attention, lanes: int) -> bool:
    """Whether there may be as few queries as in a decoder's step, and the operands are dense enough for a thin dot."""
    if dims.at_most(_FEW_QUERIES + 1, kernel.query.extent) or dims.stride(kernel.v.offset, kernel.channel) != 1:
        return False
    if any(x and x.dtype != kernel.score.dtype for x in (kernel.k, kernel.v)):
        return False
    if not (kernel.q and kernel.k) or dims.stride(kernel.k.offset, kernel.key) == 1:
        return True
    dense = all(dims.stride(x.offset, kernel.depth) == 1 for x in (kernel.q, kernel.k))
    return dense and kernel.depth.extent % lanes == 0


def _widest(length: Dim, lanes: int) -> int:
    """Eight vectors of sums hide the latency of a multiply-add."""
    return next(n * lanes for n in (8, 4, 2, 1) if length % (n * lanes) == 0)


def _rounding(micro: MicroKernel, depth: Dim, span: int) -> Arithmetic | None:
    """The whole depth of a product is one block."""
    if micro is FMA:
        return None
    block = dims.fixed(padded(depth, max(span, micro.shape[2])))
    return Arithmetic(micro, micro.right, block, scaled=not micro.on_tiles)


class BlockAttention(Queries):
    def __init__(self, kernel: Attention, schedule: AttentionSchedule, *within: Axis) -> None:
        super().__init__(kernel, schedule, *within)
        function, keys = self.function, schedule.block_keys
        self.keeps = dims.minimum(self.blocks - 1, 1)  # 1 if packed keys are kept for the head's next task, or else 0.
        self.may_read_in_place = _may_read_in_place(kernel, self.tile.lanes)
        self.q = Matrix.picked(self.values, kernel.q, kernel.query, kernel.depth) if kernel.q else None
        self.k = Matrix.picked(self.values, kernel.k, kernel.depth, kernel.key) if kernel.k else None
        self.v = Matrix.picked(self.values, kernel.v, kernel.key, kernel.channel)
        self.values_are_packed = False  # Whether they lie as a product takes them.
        self.masked = has_mask(kernel)
        self.value_sizes: Matrix | None = None  # See `_normalize_values`.

        self.key_rounding = _rounding(schedule.micro, kernel.depth.extent, self.span)
        self.value_rounding = _rounding(schedule.micro, keys, self.span)
        self.scores, self.weights = (
            Matrix(function.scratch(name, self.dtype, self.tile.rows * keys + self.step), self.dtype, 0, keys)
            for name in ("scores", "weights")
        )
        self.running: Running

    def emit(self) -> Emitted:
        kernel, function, block = self.kernel, self.function, self.schedule.block_keys
        self.running = self.in_scratch()
        if kernel.limit:
            self.drop_idle_queries()
        begin: Dim = 0
        end = self.fold_limits("end", self.top, self.bottom) if kernel.limit else kernel.key.extent
        if kernel.window:
            least = self.fold_limits("least", self.top, self.bottom, "min", end)
            begin = function.let("begin", dims.maximum((least - kernel.window) // block * block, 0))
        q = self.queries()
        owner = self.matrix * self.keeps + variable("task") * (1 - self.keeps)
        with function.unless_tagged(owner * kernel.key.extent + begin if kernel.window else owner):
            function.line("tag[1] = 0  # How many keys are packed.")
        self.attend(q, begin, end, block)
        self.finish(self.running)
        pairs = volume((*kernel.axes, kernel.query, kernel.key))
        return function.finish(volume(self.grid), pairs * (kernel.depth.extent + kernel.channel.extent + 64))

    def attend(self, q: Matrix | None, begin: Dim, end: Dim, step: int) -> None:
        """Finds the running sums, over a block of keys at each `step`."""
        function = self.function
        with function.set_up_for(self.schedule.micro), self._again_unless_finite() if self.masked else nullcontext():
            self.clear(self.running)
            with function.loop("key0", begin, end, step) as key0:
                keys = function.let("keys", dims.minimum(end - key0, self.schedule.block_keys))
                self._attend_to_block(q, *self.pack(key0, keys), key0, keys, begin)

    @contextmanager
    def _again_unless_finite(self) -> Iterator[None]:
        """A masked key has the weight 0, but 0 times a NaN is NaN. So such a task runs again, and is then `careful`."""
        function, channels = self.function, padded(self.kernel.channel.extent, self.tile.lanes)
        width = _widest(channels, self.tile.lanes)
        with function.block("for careful in range(2)"):
            yield
            function.line(f"checksum = fill({typed(0, self.dtype)}, {width})")
            with function.loop("query", self.top, self.bottom) as query, function.loop("j", 0, channels, width) as j:
                function.line(f"checksum = checksum + load({self.running.sums.at(query, j).address}, {width})")
            with function.block("if not holds(anywhere(~(abs(checksum) < inf)))"):
                function.line("break")
            function.line("tag[1] = 0")

    def _attend_to_block(self, q: Matrix | None, k: Panels, v: Panels, key0: Dim, keys: Dim, begin: Dim) -> None:
        """Takes each tile of queries through one block of keys."""
        function = self.function
        row_tiles = RowTiles(function, self.bottom - self.top, self.tile.rows, full=self.schedule.micro.on_tiles)
        with row_tiles.each(self.top) as (row0, rows), ExitStack() as blocks:
            if self.kernel.limit:
                keys = function.let("seen", dims.minimum(self.fold_limits("reach", row0, row0 + rows) - key0, keys))
                blocks.enter_context(function.block(f"if {keys} > 0"))
            if self.kernel.window:
                shortest = self.fold_limits("shortest", row0, row0 + rows, "min", variable("reach"))
                blocks.enter_context(function.block(f"if {shortest - self.kernel.window} < {key0 + keys}"))
            tile = ScoreTile(row0, rows, key0, keys)
            if q:
                with function.flushing_denormals():
                    self.multiply_keys(q, k, tile)
            with function.block(f"if key0 == {begin}"):
                self._start_rows(tile)
            self._softmax_step(tile)
            if self.masked:
                with function.block("if careful"):
                    self._add_seen_values(tile)
                blocks.enter_context(function.block("else"))
            with function.flushing_denormals():
                self.multiply_values(v, tile)

    def multiply_keys(self, q: Matrix, k: Panels, tile: ScoreTile) -> None:
        function, lanes, depth = self.function, self.tile.lanes, self.kernel.depth.extent
        for in_place in self._ways():
            if in_place and self.q and self.k:
                left, right = self.q.at(tile.row0, 0), self.k.at(0, tile.key0)
                width = lanes if right.column_stride != 1 else _widest(self.schedule.block_keys, lanes)
                thin_dot(function, self.scores, left, right, (tile.rows, depth, tile.keys), width, add=False)
                continue
            with function.loop("col0", 0, tile.keys, self.tile.columns) as col0:
                ahead = self.ahead_of_keys(tile.key0, col0)
                operands = self.scores.at(0, col0), q.at(tile.row0, 0), k(col0)
                dot(function, *operands, tile.rows, depth, self.tile, self.key_rounding, ahead=ahead)

    def multiply_values(self, v: Panels, tile: ScoreTile) -> None:
        function, sums = self.function, self.running.sums.at(tile.row0, 0)
        for in_place in self._ways():
            if in_place:
                shape, width = (tile.rows, tile.keys, self.kernel.channel.extent), _widest(self.width, self.tile.lanes)
                thin_dot(function, sums, self.weights, self.v.at(tile.key0, 0), shape, width, add=True)
                continue
            if self.value_sizes:
                with function.loop("j", 0, tile.keys, self.span) as j, function.loop("row", 0, tile.rows) as row:
                    self._scale(self.weights.at(row, j), f"load({self.value_sizes.at(j, 0).address}, {self.span})")
            weights = self._left("shares", self.weights, self.tile.rows, tile.rows, tile.keys, self.value_rounding)
            with function.loop("col0", 0, self.width, self.tile.columns) as col0:
                ahead = self.ahead_of_values(col0)
                operands = sums.at(0, col0), weights, v(col0)
                dot(function, *operands, tile.rows, tile.keys, self.tile, self.value_rounding, add="True", ahead=ahead)

    def _add_seen_values(self, tile: ScoreTile) -> None:
        """The careful way to multiply by the values: one key at a time, and only if it is not masked."""
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.tile.lanes
        query, key = dims.of(kernel.query), dims.of(kernel.key)
        place, stop = (query - tile.row0, key - tile.key0), tile.key0 + tile.keys
        with values.loop(kernel.query, tile.row0, tile.row0 + tile.rows), values.loop(kernel.key, tile.key0, stop):
            values.define_product(kernel.score, f"load({self.scores.at(*place).address}, 1)")
            seen = f"holds({values.operand(kernel.score, bare=False)} != -inf)"
            header = f"if key < {self.limit(query)} and {seen}" if kernel.limit else f"if {seen}"
            with function.block(header), values.loop(kernel.channel, width=lanes):
                total = self.running.sums.at(query, dims.of(kernel.channel)).address
                value = staged_as(values.tile(kernel.v), kernel.v.dtype, self.dtype)
                term = f"load({self.weights.at(*place).address}, 1) * {value}"
                function.line(f"store({total}, load({total}, {lanes}) + {term})")

    def _scale(self, place: Matrix, factor: str, lanes: int = 0) -> None:
        self.function.line(f"store({place.address}, load({place.address}, {lanes or self.span}) * {factor})")

    def ahead_of_keys(self, key0: Dim, col0: Dim) -> Matrix | None:
        """What to prefetch during the product with a panel of keys."""
        return None

    def ahead_of_values(self, col0: Dim) -> Matrix | None:
        return None

    def _ways(self) -> Iterator[bool]:
        """Opens a block for each way to take a product: with keys and values read in place, or packed."""
        if not self.may_read_in_place or dims.at_most(self.kernel.query.extent, _FEW_QUERIES):
            yield self.may_read_in_place
            return
        for header, in_place in (f"if {self.kernel.query.extent} <= {_FEW_QUERIES}", True), ("else", False):
            with self.function.block(header):
                yield in_place

    def fold_limits(self, name: str, top: Dim, bottom: Dim, fold: str = "max", start: Dim = 0) -> Dim:
        """The greatest of some queries' limits, or with another `fold` the least."""
        self.function.line(f"{name} = {start}")
        with self.function.loop("query", top, bottom) as query:
            self.function.line(f"{name} = {fold}({name}, {self.limit(query)})")
        return variable(name)

    def queries(self) -> Matrix | None:
        kernel = self.kernel
        if not self.q:
            return None
        rows = self.q.at(self.top, 0)
        count, depth, most = self.bottom - self.top, kernel.depth.extent, self.schedule.block_queries
        if self.key_rounding and rows.column_stride != 1:
            pitch = self.key_rounding.block
            pointer = self.function.scratch("dense", self.dtype, padded(most, self.span) * pitch)
            dense = Matrix(pointer, self.dtype, 0, pitch)
            pack(self.function, dense, rows, count, depth, self.tile.lanes)
            rows = dense
        return self._left("queries", rows, most, count, depth, self.key_rounding).at(-self.top, 0)

    def _left(self, name: str, rows: Matrix, most: int, count: Dim, depth: Dim, how: Arithmetic | None) -> Matrix:
        """Rows as a product takes them: as they are, or rounded."""
        if how is None:
            return rows
        dtype = how.micro.left
        pitch = odd_lines(how.row_length(how.block) + 2 * self.tile.lanes, dtype)
        rounded = Matrix(self.function.scratch(name, dtype, most * pitch), dtype, 0, pitch)
        round_rows(self.function, rounded, rows, count, most, depth, how, self.tile.lanes)
        return rounded.at(0, how.row_header)

    def pack(self, key0: Dim, keys: Dim) -> tuple[Panels, Panels]:
        """Copies a block of keys into panels and its values into dense rows, unless an earlier task of the head did.

        A head with one task, as in decoding, has nothing to keep, so each block takes the place of the last.
        """
        kernel, function, tile, block = self.kernel, self.function, self.tile, self.schedule.block_keys
        keeps, depth = self.keeps, padded(kernel.depth.extent, tile.lanes)
        room = dims.maximum(padded(kernel.key.extent, block) * keeps, block)
        first = function.let("first0", key0 * keeps)
        # Floats that are to be rounded are not kept.
        float_room, float_first = (block, 0) if self.value_rounding else (room, first)
        pointer = function.scratch("panels", self.dtype, depth * float_room)
        panels = Matrix(pointer, self.dtype, float_first * depth, tile.columns)
        values = self.v.at(key0, 0)
        if not self.values_are_packed:
            pointer = function.scratch("values", self.dtype, float_room * self.width)
            values = Matrix(pointer, self.dtype, float_first * self.width, self.width)
        k: Panels = lambda column: replace(panels, start=panels.start + column * depth)  # noqa: E731
        v: Panels = partial(values.at, 0)
        rounded_k = self.key_rounding and self.rounded_panels("key_codes", self.key_rounding, room, first)
        columns, first_column = room // block * self.width, first // block * self.width
        rounded_v = self.value_rounding and self.rounded_panels(
            "value_codes", self.value_rounding, columns, first_column
        )
        if self.value_rounding and self.value_rounding.scaled and self.masked:
            self.value_sizes = Matrix(function.scratch("sizes", self.dtype, room), self.dtype, first, 1)
        with self._unless_packed(key0 + keys):
            if self.k:
                with function.loop("col0", 0, keys, tile.columns) as col0:
                    source = self.k.at(0, key0 + col0)
                    width = function.let("width", dims.minimum(keys - col0, tile.columns))
                    pack(function, k(col0), source, kernel.depth.extent, width, tile.lanes)
                    if rounded_k and self.key_rounding:
                        round_panel(function, rounded_k(col0), k(col0), kernel.depth.extent, self.key_rounding, tile)
            if not self.values_are_packed:
                pack(function, values, self.v.at(key0, 0), keys, kernel.channel.extent, tile.lanes)
            if self.value_sizes:
                self._normalize_values(values, self.value_sizes, keys)
            if rounded_v and self.value_rounding:
                with function.loop("col0", 0, self.width, tile.columns) as col0:
                    round_panel(function, rounded_v(col0), v(col0), keys, self.value_rounding, tile)
        return rounded_k or k, rounded_v or v

    @contextmanager
    def _unless_packed(self, keys: Dim) -> Iterator[None]:
        tests = [f"{self.kernel.query.extent} > {_FEW_QUERIES}"] if self.may_read_in_place else []
        if self.keeps != 0:
            tests.append(f"tag[1] < {keys}")
        with self.function.block(f"if {' and '.join(tests)}") if tests else nullcontext():
            if self.keeps != 0:
                self.function.line(f"tag[1] = {keys}")
            yield

    def _normalize_values(self, values: Matrix, sizes: Matrix, keys: Dim) -> None:
        """Divides each key's values by their greatest size, by which its weights are multiplied instead.

        A block's keys share their scales when they are rounded, so a large one that is masked would coarsen the rest.
        """
        function, channels = self.function, padded(self.kernel.channel.extent, self.tile.lanes)
        width = _widest(channels, self.tile.lanes)
        with function.flushing_denormals(), function.loop("d", 0, keys) as d:
            function.line(f"greatest = fill(f32({1 / _MAX_SIZE}), {width})")
            with function.loop("j", 0, channels, width) as j:
                function.line(f"greatest = larger(abs(load({values.at(d, j).address}, {width})), greatest)")
            function.line(f"size = min(reduce_larger(greatest), {_MAX_SIZE})")
            function.line(f"store({sizes.at(d, 0).address}, size)")
            with function.loop("j", 0, channels, width) as j:
                self._scale(values.at(d, j), "(1 / size)", width)

    def rounded_panels(self, name: str, how: Arithmetic, room: Dim, first: Dim = 0) -> Panels:
        """Sets aside `room` columns of panels. Those of the present block start at `first`."""
        columns = self.tile.columns
        each = how.panel_length(how.block, columns) // columns
        self.function.scratch(name, how.weights, room * each)
        return lambda column: Matrix(name, how.weights, (first + column) * each + how.in_panel(0, columns), columns)

    @contextmanager
    def _scores(self, tile: ScoreTile) -> Iterator[Dim]:
        """A loop over one query's products, which defines `score`. It yields the place in the block."""
        kernel, function, values = self.kernel, self.function, self.values
        query, key = dims.of(kernel.query), dims.of(kernel.key) - tile.key0
        with values.loop(kernel.key, tile.key0, tile.key0 + tile.keys, self.step, over=[kernel.score]):
            values.define_product(kernel.score, f"load({self.scores.at(query - tile.row0, key).address}, {self.step})")
            function.line(f"score = {values.tile(kernel.score, past_end='-inf')}")
            if kernel.limit:
                function.line(f"score = keep(score, {self.limit(query)} - key, -inf)")
            yield key

    def _start_rows(self, tile: ScoreTile) -> None:
        """The running max starts at the first block's greatest score. From -inf, that block would be taken twice."""
        kernel, function = self.kernel, self.function
        with self.values.loop(kernel.query, tile.row0, tile.row0 + tile.rows):
            self.values.hoist([kernel.score], [kernel.key])
            function.line(f"peak = {self.fill(typed(-math.inf, self.dtype))}")
            with self._scores(tile):
                function.line("peak = larger(score, peak)")
            function.line(f"store({self.running.maxima.at(dims.of(kernel.query), 0).address}, reduce_larger(peak))")
            self.prefetch_next_head()

    def prefetch_next_head(self) -> None:
        """Asks for a query's row of the output, and the same row of the next head. Another core often has them."""
        kernel, function = self.kernel, self.function
        row: dict[Variable, Dim] = {kernel.key: dims.of(kernel.query), kernel.depth: 0, kernel.channel: 0}
        if isinstance(kernel.channel.extent, int):
            function.prefetch_output(kernel.channel, min(kernel.channel.extent, _PREFETCHED), row)
        head = kernel.axes[-1] if kernel.axes else None
        for load, along in ((kernel.q, kernel.depth), (kernel.k, kernel.depth), (kernel.v, kernel.channel)):
            if load and head and head in load.axes and isinstance(along.extent, int):
                function.prefetch(load, along, min(along.extent, _PREFETCHED), row | {head: dims.of(head) + 1})

    def _softmax_step(self, tile: ScoreTile) -> None:
        """Turns products into weights: each score's `exp`, less the running max. A NaN shows in the weights.

        The running max may lag. Only if a score is far above it does it rise, and then the row is taken again.
        """
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.step
        with values.loop(kernel.query, tile.row0, tile.row0 + tile.rows):
            query = dims.of(kernel.query)
            running_max, total = self.running.maxima.at(query, 0).address, self.running.totals.at(query, 0).address
            values.hoist([kernel.score], [kernel.key])
            function.line(f"running_max, peak = load({running_max}, 1), {self.fill(typed(-math.inf, self.dtype))}")
            clear = f"added = {self.fill(typed(0, self.dtype))}"
            function.line(clear)
            with function.block("for _ in range(2)"):
                function.line("shift = where(running_max == -inf, 0, running_max)  # -inf - -inf would be NaN.")
                function.line(clear)
                with self._scores(tile) as key:
                    function.line("peak, weight = larger(peak, score), exp_below(score - shift)")
                    function.line(f"store({self.weights.at(query - tile.row0, key).address}, weight)")
                    function.line("added = added + weight")
                with function.block(f"if not holds(anywhere(peak > running_max + {_HEADROOM}))"):
                    function.line("break")
                function.line("higher = reduce_larger(peak)")
                function.line("decay, running_max = exp_below(running_max - higher), higher")
                function.line(f"store({running_max}, running_max)")
                self._scale(self.running.totals.at(query, 0), "decay", lanes)
                with function.loop("j", 0, self.width, self.span) as j:
                    self._scale(self.running.sums.at(query, j), "decay")
            function.line(f"store({total}, load({total}, {lanes}) + added)")
