"""Prints matmul kernels. A tile of the product goes through scratch to the epilogue, which is an ordinary loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphkiln.backends.common import padded, volume
from graphkiln.backends.cpu.costs import SLICE_BYTES
from graphkiln.backends.cpu.emit.epilogue import finish_row
from graphkiln.backends.cpu.emit.function import CpuFunction
from graphkiln.backends.cpu.emit.panels import (
    Matrix,
    RowTiles,
    dot,
    dot_transposed,
    lanes_along,
    odd_lines,
    pack,
    picked,
    round_rows,
    staged_as,
)
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import MatmulSchedule, Tile
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import FLOAT32, INT32, UINT8
from graphkiln.ir.expr import Expr, Load, walk
from graphkiln.ir.kernel import Matmul
from graphkiln.ir.plan.backend import Emitted

_SHALLOW = 48  # Up to this depth, a tile takes little longer than a change of the float mode.
_ROUNDED_ROWS = 4
_FEW_AND_ODD = 1, 3, 5, 7  # Panels.
_LEAST_TILES = 3  # In a block that is added for the sake of balance.

Multiply = Callable[[Matrix, Dim, Dim], None]  # Takes where the sums go, the first row of a tile, and its height.


@dataclass(frozen=True)
class Task:
    """`count` rows from `top`, of the columns from `col0` up to `right`."""

    top: Dim
    count: Dim
    col0: Dim
    right: Dim
    width: int  # The most columns that a task has.
    panels: Dim  # How many neighbouring tasks have the same rows.
    total: Dim  # How many tasks there are.


class _Block(NamedTuple):
    """A block of a panel, and the weights that the present tile of rows prefetches meanwhile."""

    weights: Matrix
    ahead: Matrix | None = None
    ahead_width: Dim | None = None  # Of each row of `ahead`, if those do not lie end to end.


def place_task(function: CpuFunction, kernel: Matmul, schedule: MatmulSchedule) -> Task:
    """Finds the task's rows and columns. The blocks of rows are of even size."""
    m, n = kernel.m.extent, kernel.n.extent
    tile, width = schedule.tile, schedule.width
    tiles, blocks = dims.ceil_div(m, tile.rows), dims.ceil_div(m, schedule.block_rows)
    panel = Axis("panel", dims.ceil_div(n, width))
    if panel.extent in _FEW_AND_ODD and not kernel.axes:  # Two threads would end a whole task apart.
        blocks = dims.maximum(dims.minimum(dims.ceil_div(blocks, 2) * 2, tiles // _LEAST_TILES), blocks)
    block = Axis("block", blocks * function.cut(tiles // blocks))
    grid = *kernel.axes, block, panel
    function.split(variable("task"), grid)
    start, stop = function.share("tile", block, tiles)
    top = function.let("top", start * tile.rows)
    col0 = function.let("col0", variable("panel") * width)
    count = function.let("count", dims.minimum(stop * tile.rows, m) - top)
    end = col0 + width
    right = function.let("right", end if n % width == 0 else dims.minimum(end, n))
    return Task(top, count, col0, right, width, panel.extent, volume(grid))


def finish_tile(values: Values, kernel: Matmul, task: Task, product: Matrix, row0: Dim, rows: Dim, tile: Tile) -> None:
    with values.loop(kernel.m, row0, row0 + rows):
        finish_row(values, kernel, product.at(dims.of(kernel.m) - row0, 0), (task.col0, task.right), tile.lanes)


def _prefetch_tile(function: CpuFunction, kernel: Matmul, row0: Dim, rows: Dim, col0: Dim, columns: int) -> None:
    """What the epilogue will write, and any residual that it will read, arrive while the tile is multiplied."""
    with function.loop(kernel.m.name, row0, row0 + rows):
        function.prefetch_output(kernel.n, columns, {kernel.n: col0})
        for load in (expr for expr in walk(kernel.value) if isinstance(expr, Load) and kernel.m in expr.axes):
            function.prefetch(load, kernel.n, columns, {kernel.n: col0})


def _stage_rows(function: CpuFunction, kernel: Matmul, schedule: MatmulSchedule, task: Task) -> Matrix:
    """Puts the task's rows in the micro-kernel's form, unless they have it. Each thread does that for itself."""
    how, lanes, k, values = schedule.arithmetic, schedule.tile.lanes, kernel.k.extent, Values(function)
    left, source = how.micro.left, Matrix.of(kernel.a, kernel.m, kernel.k)
    whole_words = k % how.step == 0 and source.column_stride == 1
    if left == source.dtype == UINT8 and whole_words and not how.micro.on_tiles:
        return source
    rows = _room_for_rows(function, kernel, schedule, task)
    with function.unless_tagged(variable("task") // task.panels):
        if how.converts and source.column_stride == 1:
            target, source = rows.at(task.top, 0), source.at(task.top, 0)
            round_rows(function, target, source, task.count, schedule.block_rows, k, how, lanes)
            return rows
        with values.loop(kernel.m, task.top, task.top + task.count):
            row = rows.at(dims.of(kernel.m), 0)
            dense = Matrix(function.scratch("dense", FLOAT32, k + lanes), FLOAT32, 0, 0) if how.converts else row
            with values.loop(kernel.k, width=lanes_along(k, lanes, dense.dtype)):
                value = staged_as(values.tile(kernel.a), kernel.a.dtype, dense.dtype)
                function.line(f"store({dense.at(0, dims.of(kernel.k)).address}, {value})")
            if how.converts:
                round_rows(function, row, dense, 1, 1, k, how, lanes)
    return rows


def _compute_rows(
    function: CpuFunction, kernel: Matmul, prologue: Expr, schedule: MatmulSchedule, task: Task
) -> Matrix:
    """Stages the task's rows of a prologue. If they are rounded, that is done a few rows at a time."""
    how, lanes, k, values = schedule.arithmetic, schedule.tile.lanes, kernel.k.extent, Values(function)
    rows, end = _room_for_rows(function, kernel, schedule, task), task.top + task.count

    def compute(target: Matrix, start: Dim, stop: Dim) -> None:
        with values.loop(kernel.m, start, stop):
            values.hoist([prologue], [kernel.k])
            with values.loop(kernel.k, width=2 * lanes if k % (2 * lanes) == 0 else lanes, over=[prologue]):
                place = target.at(dims.of(kernel.m), dims.of(kernel.k))
                function.line(f"store({place.address}, {values.tile(prologue)})")

    with function.unless_tagged(variable("task") // task.panels):
        if not how.converts:
            compute(rows, task.top, end)
            return rows
        pitch = odd_lines(k + 2 * lanes, FLOAT32)
        dense = Matrix(function.scratch("dense", FLOAT32, _ROUNDED_ROWS * pitch), FLOAT32, 0, pitch)
        with function.loop("first", task.top, end, _ROUNDED_ROWS) as first:
            count = function.let("some", dims.minimum(end - first, _ROUNDED_ROWS))
            compute(dense.at(-first, 0), first, first + count)
            round_rows(function, rows.at(first, 0), dense, count, _ROUNDED_ROWS, k, how, lanes)
    return rows


def _room_for_rows(function: CpuFunction, kernel: Matmul, schedule: MatmulSchedule, task: Task) -> Matrix:
    how, left = schedule.arithmetic, schedule.arithmetic.micro.left
    pitch = odd_lines(how.row_length(kernel.k.extent) + 2 * schedule.tile.lanes, left)
    return Matrix(function.scratch("staged", left, schedule.block_rows * pitch), left, -task.top * pitch, pitch)


class Product(ABC):
    """One task: a block of rows, times one panel of the right operand, or several of a thin one.

    A subclass says how the operands are read.
    """

    row_tiles: RowTiles
    sums: Matrix

    def __init__(self, kernel: Matmul, schedule: MatmulSchedule) -> None:
        self.kernel, self.schedule, self.tile, self.how = kernel, schedule, schedule.tile, schedule.arithmetic
        self.function = function = CpuFunction(kernel)
        self.dtype = self.how.sums if self.how.staged else kernel.a.dtype
        function.dtypes[kernel.b.param] = self.how.weights
        self.values = Values(function)
        if self.how.staged or kernel.prologue:
            function.tag_scratch()
            self.values.prepare_epilogue(kernel.value, self.tile.lanes)
        self.task = place_task(function, kernel, schedule)
        self.blocked = not dims.at_most(kernel.k.extent, self.how.block)

    @abstractmethod
    def emit(self) -> Emitted: ...

    @abstractmethod
    def _multiplier(self, k0: Dim, depth: Dim) -> Multiply:
        """Makes a block of the panel ready, for all the tiles of rows."""

    def _by_panels(self) -> None:
        """A block of the panel stays in the cache while each tile of rows passes by."""
        function, task, block, k = self.function, self.task, self.how.block, self.kernel.k.extent
        with function.loop("k0", 0, dims.maximum(k, 1), block) if self.blocked else nullcontext(0) as k0:
            depth = function.let("depth", dims.minimum(k - k0, block)) if self.blocked else k
            multiply = self._multiplier(k0, depth)
            with self.row_tiles.each(task.top) as (row0, rows):
                product = self.sums.at(row0 - task.top, 0) if self.blocked else self.sums
                multiply(product, row0, rows)
                with self._in_last_block(k0), function.keeping_denormals():
                    finish_tile(self.values, self.kernel, task, product, row0, rows, self.tile)

    def _in_last_block(self, k0: Dim) -> AbstractContextManager[None]:
        if not self.blocked:
            return nullcontext()
        return self.function.block(f"if {k0 + self.how.block} >= {self.kernel.k.extent}")

    def _scratch(self, name: str, rows: Dim) -> Matrix:
        columns = self.task.width
        return Matrix(self.function.scratch(name, self.dtype, rows * columns), self.dtype, 0, columns)


class DenseProduct(Product):
    """The right operand has an element for each weight."""

    def __init__(self, kernel: Matmul, schedule: MatmulSchedule) -> None:
        super().__init__(kernel, schedule)
        function = self.function
        if kernel.prologue:
            self.a = _compute_rows(function, kernel, kernel.prologue, schedule, self.task)
        elif self.how.staged:
            self.a = _stage_rows(function, kernel, schedule, self.task)
        else:
            self.a = Matrix.of(kernel.a, kernel.m, kernel.k)
        self.row_tiles = RowTiles(function, self.task.count, self.tile.rows, full=self.how.micro.on_tiles)
        self.packed = kernel.params[kernel.b.param].packable
        self.panel_length = self.how.panel_length(kernel.k.extent, self.tile.columns)
        matrix_length = dims.ceil_div(kernel.n.extent, self.tile.columns) * self.panel_length
        with self.values.nested():
            self.right = picked(self.values, kernel.b, matrix_length if self.packed else 1)
        brief = dims.at_most(kernel.k.extent * schedule.panels, _SHALLOW)
        roomy = schedule.panels == 1 or schedule.block_rows * schedule.width * self.dtype.itemsize <= SLICE_BYTES
        self.shallow = brief and roomy and not (self.blocked or self.how.staged)
        sum_rows = schedule.block_rows if self.blocked or self.shallow else self.tile.rows
        self.sums = self._scratch("sums", max(sum_rows, schedule.streamed_rows))

    def emit(self) -> Emitted:
        """All the rows decide the way, and not the task's, so that no sum's order depends on the thread count."""
        kernel, function, rows = self.kernel, self.function, self.kernel.m.extent
        by_panels = not self._may_stream() or self._source().column_stride == 1
        if by_panels and self.shallow:
            self._all_tiles_first()
        elif by_panels:
            short_calls = self.blocked and not self.how.micro.general  # Too short to change the mode for each.
            with function.set_up_for(self.how.micro), function.flushing_denormals() if short_calls else nullcontext():
                self._by_panels()
        elif dims.at_most(rows, self.schedule.streamed_rows):
            self._along_depth()
        else:
            with function.block(f"if {rows} <= {self.schedule.streamed_rows}"):
                self._along_depth()
            with function.block("else"):
                self._by_panels()
        batch = volume(kernel.axes)
        # Reading a weight costs about as much as using it in a tile of rows.
        return function.finish(self.task.total, batch * (rows + self.tile.rows) * kernel.n.extent * kernel.k.extent)

    def _all_tiles_first(self) -> None:
        """The products come before all the epilogue, so that the float mode changes only once."""
        task, multiply = self.task, self._multiplier(0, self.kernel.k.extent)
        with self.function.flushing_denormals(), self.row_tiles.each(task.top) as (row0, rows):
            multiply(self.sums.at(row0 - task.top, 0), row0, rows)
        finish_tile(self.values, self.kernel, task, self.sums, task.top, task.count, self.tile)

    def _may_stream(self) -> bool:
        most = self.schedule.streamed_rows
        return most > 0 and not dims.at_most(most + 1, self.kernel.m.extent)

    def _source(self) -> Matrix:
        """The task's columns of a right operand that is not packed."""
        kernel = self.kernel
        return replace(Matrix.of(kernel.b, kernel.k, kernel.n), pointer=self.right).at(0, self.task.col0)

    def _along_depth(self) -> None:
        """For a few rows, to transpose the right operand would take longer than to use it."""
        kernel, task = self.kernel, self.task
        shape = task.count, kernel.k.extent, task.right - task.col0
        rows = self.schedule.streamed_tile_rows
        dot_transposed(self.function, self.sums, self.a.at(task.top, 0), self._source(), shape, rows, self.tile.lanes)
        finish_tile(self.values, kernel, task, self.sums, task.top, task.count, self.tile)

    def _multiplier(self, k0: Dim, depth: Dim) -> Multiply:
        function, kernel, tile = self.function, self.kernel, self.tile
        weights, ahead, width = self._packed_block(k0, depth) if self.packed else self._unpacked_block(k0, depth)
        widened = self._widened(weights, depth)
        narrow_results = kernel.value.dtype.itemsize == 1  # Several panels of them share a cache line.

        def multiply(c: Matrix, row0: Dim, rows: Dim) -> None:
            left, add = self.a.at(row0, self.how.in_row(k0)), "k0 > 0" if self.blocked else "False"
            if narrow_results:
                self._prefetch(k0, row0, rows, 0, self.task.width)
            with self._each_panel() as panel:
                col0, onward = panel * tile.columns, panel * self.panel_length
                rest = rows, depth, tile, self.how, add, ahead and ahead.at(0, onward)
                if not narrow_results:
                    self._prefetch(k0, row0, rows, col0, tile.columns)
                if widened:
                    with function.block(f"if {self.task.count} >= {self.schedule.widened_rows}"):
                        dot(function, c, left, widened, *rest)
                with function.block("else") if widened else nullcontext():
                    dot(function, c.at(0, col0), left, weights.at(0, onward), *rest, ahead_width=width)

        return multiply

    def _prefetch(self, k0: Dim, row0: Dim, rows: Dim, col0: Dim, columns: int) -> None:
        if dims.stride(self.kernel.offset, self.kernel.n) == 1:
            with self._in_last_block(k0):
                _prefetch_tile(self.function, self.kernel, row0, rows, self.task.col0 + col0, columns)

    @contextmanager
    def _each_panel(self) -> Iterator[Dim]:
        if self.schedule.panels == 1:
            yield 0
            return
        function, task = self.function, self.task
        count: Dim = self.schedule.panels
        if dims.ceil_div(self.kernel.n.extent, self.tile.columns) % count != 0:
            count = function.let("panels", dims.ceil_div(task.right - task.col0, self.tile.columns))
        flushing = nullcontext() if self.dtype == INT32 else function.flushing_denormals()
        with flushing, function.loop("j", 0, count) as panel:
            yield panel

    def _widened(self, weights: Matrix, depth: Dim) -> Matrix | None:
        """A copy in float32 of a block of 16-bit weights, which the tiles of a task with many rows share."""
        least = self.schedule.widened_rows
        if not least or dims.at_most(self.kernel.m.extent, least - 1):
            return None
        widened = self._scratch("widened", dims.minimum(self.kernel.k.extent, self.how.block))
        with self.function.block(f"if {self.task.count} >= {least}"):
            pack(self.function, widened, weights, depth, self.tile.columns, self.tile.columns)
        return widened

    def _packed_block(self, k0: Dim, depth: Dim) -> _Block:
        length = self.schedule.panels * self.panel_length
        start = variable("panel") * length + self.how.in_panel(k0, self.tile.columns)
        weights = Matrix(self.right, self.how.weights, start, self.how.pitch(self.tile.columns))
        if self._fits_cache():
            return _Block(weights)
        following = weights.at(depth, 0) if self.schedule.panels == 1 else weights.at(0, length)
        return _Block(weights, self._share_of(following, depth))

    def _unpacked_block(self, k0: Dim, depth: Dim) -> _Block:
        """Packs the block into scratch, unless a few rows can read it where it lies."""
        function, task, tile, k = self.function, self.task, self.tile, self.kernel.k.extent
        weights = self._scratch("weights", padded(dims.minimum(k, self.how.block), tile.lanes))
        source, columns = self._source(), task.right - task.col0
        if source.column_stride == 1 and self._may_stream():
            function.line(f"right_block, pitch = {source.at(k0, 0).address}, {source.row_stride}")
            many_rows = f"{self.kernel.m.extent} > {self.schedule.streamed_rows}"
            with function.block(f"if {many_rows} or {columns} < {tile.columns}"):
                pack(function, weights, source.at(k0, 0), depth, columns, tile.lanes)
                function.line(f"right_block, pitch = weights, {tile.columns}")
            weights = Matrix("right_block", self.dtype, 0, variable("pitch"))
        else:
            pack(function, weights, source.at(k0, 0), depth, columns, tile.lanes)
        if self._fits_cache() or 1 not in (source.row_stride, source.column_stride):
            return _Block(weights)
        next_panel = source.at(0, tile.columns).start
        if source.column_stride != 1:  # The columns lie end to end, so the next panel is one run, as if it were packed.
            return _Block(weights, self._share_of(replace(source, start=next_panel + k0 * tile.columns), depth))
        function.line(f"following = {source.at(k0 + depth, 0).start} if {k0 + depth} < {k} else {next_panel}")
        share = self._share()
        return _Block(weights, replace(source, start=variable("following") + variable("t") * share), share)

    def _fits_cache(self) -> bool:
        return dims.at_most(self.kernel.k.extent * self.kernel.n.extent * self.how.weights.itemsize, SLICE_BYTES)

    def _share(self) -> Dim:
        return self.function.let("share", dims.ceil_div(self.how.pitch(self.tile.columns), self.row_tiles.count))

    def _share_of(self, following: Matrix, depth: Dim) -> Matrix:
        """The present tile's share of a run of weights that is as long as the block."""
        return replace(following, row_stride=self._share(), column_stride=1).at(variable("t") * depth, 0)
