"""Prints matmul kernels. A tile of the product goes through scratch to the epilogue, which is an ordinary loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from graphkiln.backends.common import padded
from graphkiln.backends.cpu.costs import SLICE_BYTES
from graphkiln.backends.cpu.emit.function import Function
from graphkiln.backends.cpu.emit.panels import (
    Matrix,
    RowTiles,
    dot,
    epilogue_lanes,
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
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.kernel import Matmul
from graphkiln.ir.plan.backend import Emitted


@dataclass(frozen=True)
class Task:
    """`count` rows from `top`, of the columns from `col0` up to `right`."""

    top: Dim
    count: Dim
    col0: Dim
    right: Dim
    panels: Dim  # Neighbouring tasks that have the same rows,
    total: Dim  # and all tasks.


def place_task(function: Function, kernel: Matmul, tile: Tile, block_rows: int) -> Task:
    """Blocks are of even size."""
    m, n = kernel.m.extent, kernel.n.extent
    tiles, blocks = dims.ceil_div(m, tile.rows), dims.ceil_div(m, block_rows)
    block = Axis("block", blocks * function.cut(tiles // blocks))
    panel = Axis("panel", dims.ceil_div(n, tile.columns))
    function.split(variable("task"), grid := (*kernel.axes, block, panel))
    start, stop = function.share("tile", block, tiles)
    top, col0 = function.let("top", start * tile.rows), function.let("col0", variable("panel") * tile.columns)
    count, end = function.let("count", dims.minimum(stop * tile.rows, m) - top), col0 + tile.columns
    right = function.let("right", end if n % tile.columns == 0 else dims.minimum(end, n))
    return Task(top, count, col0, right, panel.extent, dims.product(axis.extent for axis in grid))


def finish_tile(values: Values, kernel: Matmul, task: Task, product: Matrix, row0: Dim, rows: Dim, tile: Tile) -> None:
    lanes = epilogue_lanes(kernel.value, kernel.n, tile.columns, tile.lanes)
    with values.loop(kernel.m, row0, row0 + rows):
        values.hoist([kernel.value], [kernel.n])
        with values.loop(kernel.n, task.col0, task.right, lanes, over=[kernel.value]):
            place = product.at(dims.of(kernel.m) - row0, dims.of(kernel.n) - task.col0)
            values.define_product(kernel.value, f"load({place.address}, {lanes})")
            values.store()


def _prefetch_tile(function: Function, kernel: Matmul, task: Task, row0: Dim, rows: Dim, columns: int) -> None:
    """What the epilogue will write, and any residual that it will read, arrive while the tile is multiplied."""
    with function.loop(kernel.m.name, row0, row0 + rows):
        function.prefetch_output(kernel.n, columns, {kernel.n: task.col0})
        for load in (expr for expr in walk(kernel.value) if isinstance(expr, Load) and kernel.m in expr.axes):
            function.prefetch(load, kernel.n, columns, {kernel.n: task.col0})


def _stage_rows(function: Function, kernel: Matmul, schedule: MatmulSchedule, task: Task) -> Matrix:
    """Puts the task's rows in the form that an integer micro-kernel takes. Each thread does that for itself."""
    how, lanes, k, values = schedule.arithmetic, schedule.tile.lanes, kernel.k.extent, Values(function)
    left, source = how.micro.left, Matrix.of(kernel.a, kernel.m, kernel.k)
    pitch = odd_lines(how.row_length(k) + 2 * lanes, left)
    rows = Matrix(function.scratch("staged", left, schedule.block_rows * pitch), left, -task.top * pitch, pitch)
    with function.unless_tagged(variable("task") // task.panels):
        if how.scaled and source.column_stride == 1:
            target, source = rows.at(task.top, 0), source.at(task.top, 0)
            round_rows(function, target, source, task.count, schedule.block_rows, k, how, lanes)
            return rows
        with values.loop(kernel.m, task.top, task.top + task.count):
            row = rows.at(dims.of(kernel.m), 0)
            dense = Matrix(function.scratch("dense", FLOAT32, k + lanes), FLOAT32, 0, 0) if how.scaled else row
            with values.loop(kernel.k, width=lanes_along(k, lanes, dense.dtype)):
                value = staged_as(values.tile(kernel.a), kernel.a.dtype, dense.dtype)
                function.line(f"store({dense.at(0, dims.of(kernel.k)).address}, {value})")
            if how.scaled:
                round_rows(function, row, dense, 1, 1, k, how, lanes)
    return rows


def emit_matmul(kernel: Matmul, schedule: MatmulSchedule) -> Emitted:
    function, tile, how, k = Function(kernel), schedule.tile, schedule.arithmetic, kernel.k.extent
    dtype = how.sums if how.on_integers else kernel.a.dtype
    function.dtypes[kernel.b.param] = how.weights
    if how.on_integers:
        function.tag_scratch()
    blocked, task = not dims.at_most(k, how.block), place_task(function, kernel, tile, schedule.block_rows)
    a = _stage_rows(function, kernel, schedule, task) if how.on_integers else Matrix.of(kernel.a, kernel.m, kernel.k)
    row_tiles = RowTiles(function, task.count, tile.rows)
    packed, panel_length = kernel.params[kernel.b.param].packable, how.panel_length(k, tile.columns)
    with (values := Values(function)).nested():
        right = picked(values, kernel.b, task.panels * panel_length if packed else 1)
    sums = function.scratch("sums", dtype, (schedule.block_rows if blocked else tile.rows) * tile.columns)

    with ExitStack() as blocks:
        k0: Dim = 0
        depth, add, ahead = k, "False", None
        if_finished: Callable[[], AbstractContextManager[None]] = nullcontext
        if blocked:
            k0 = blocks.enter_context(function.loop("k0", 0, dims.maximum(k, 1), how.block))
            depth, add = function.let("depth", dims.minimum(k - k0, how.block)), "k0 > 0"
            if_finished = partial(function.block, f"if {k0 + how.block} >= {k}")
        if packed:
            start = variable("panel") * panel_length + how.in_panel(k0, tile.columns)
            weights = Matrix(right, how.weights, start, tile.columns)
            if not dims.at_most(k * kernel.n.extent * how.weights.itemsize, SLICE_BYTES):
                # Each tile of rows prefetches its share of the weights that come next.
                share = function.let("share", dims.ceil_div(tile.columns, row_tiles.count))
                ahead = replace(weights.at(depth, 0), row_stride=share).at(variable("t") * depth, 0)
        else:
            room = padded(dims.minimum(k, how.block), tile.lanes) * tile.columns
            weights = Matrix(function.scratch("weights", dtype, room), dtype, 0, tile.columns)
            source = replace(Matrix.of(kernel.b, kernel.k, kernel.n), pointer=right).at(k0, task.col0)
            pack(function, weights, source, depth, task.right - task.col0, tile.lanes)

        row0, rows = blocks.enter_context(row_tiles.each(task.top))
        product = Matrix(sums, dtype, (row0 - task.top) * tile.columns if blocked else 0, tile.columns)
        if dims.stride(kernel.offset, kernel.n) == 1:
            with if_finished():
                _prefetch_tile(function, kernel, task, row0, rows, tile.columns)
        dot(function, product, a.at(row0, how.in_row(k0)), weights, rows, depth, tile, how, add, ahead)
        with if_finished():
            finish_tile(values, kernel, task, product, row0, rows, tile)

    batch = dims.product(axis.extent for axis in kernel.axes)
    # Reading a weight costs about as much as using it in a tile of rows.
    return function.finish(task.total, batch * (kernel.m.extent + tile.rows) * kernel.n.extent * k)
