"""Prints matmul kernels. A tile of the product goes through scratch to the epilogue, which is an ordinary loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from graphkiln.backends.common import padded
from graphkiln.backends.cpu.emit.function import Function
from graphkiln.backends.cpu.emit.panels import Matrix, RowTiles, dot, pack
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import MatmulSchedule, Tile
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import as_dtype
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.kernel import Matmul
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.quantized import FORMATS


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
    block, panel = Axis("block", dims.ceil_div(m, block_rows)), Axis("panel", dims.ceil_div(n, tile.columns))
    function.split(variable("task"), grid := (*kernel.axes, block, panel))
    size = function.let("size", dims.ceil_div(m, block.extent * tile.rows) * tile.rows)
    top, col0 = function.let("top", variable("block") * size), function.let("col0", variable("panel") * tile.columns)
    count, end = function.let("count", dims.minimum(size, m - top)), col0 + tile.columns
    right = function.let("right", end if n % tile.columns == 0 else dims.minimum(end, n))
    return Task(top, count, col0, right, panel.extent, dims.product(axis.extent for axis in grid))


def finish_tile(values: Values, kernel: Matmul, task: Task, product: Matrix, row0: Dim, rows: Dim, lanes: int) -> None:
    with values.loop(kernel.m, row0, row0 + rows):
        values.hoist([kernel.value], [kernel.n])
        with values.loop(kernel.n, task.col0, task.right, lanes):
            place = product.at(dims.of(kernel.m) - row0, dims.of(kernel.n) - task.col0)
            values.define_product(kernel.value, f"load({place.address}, {lanes})")
            values.store()


def _prefetch_tile(function: Function, kernel: Matmul, task: Task, row0: Dim, rows: Dim, columns: int) -> None:
    """What the epilogue will write, and any residual that it will read, arrive while the tile is multiplied."""
    with function.loop(kernel.m.name, row0, row0 + rows):
        function.prefetch_output(kernel.n, columns, {kernel.n: task.col0})
        for load in (expr for expr in walk(kernel.value) if isinstance(expr, Load) and kernel.m in expr.axes):
            function.prefetch(load, kernel.n, columns, {kernel.n: task.col0})


def emit_matmul(kernel: Matmul, schedule: MatmulSchedule) -> Emitted:
    function, tile, dtype, k = Function(kernel), schedule.tile, kernel.a.dtype, kernel.k.extent
    if kernel.format:
        function.dtypes[kernel.b.param] = as_dtype(FORMATS[kernel.format].dtype)
    blocked, task = not dims.at_most(k, schedule.block_depth), place_task(function, kernel, tile, schedule.block_rows)
    row_tiles = RowTiles(function, task.count, tile.rows)
    sums = function.scratch("sums", dtype, (schedule.block_rows if blocked else tile.rows) * tile.columns)

    with ExitStack() as blocks:
        k0: Dim = 0
        depth, add, ahead = k, "False", None
        if_finished: Callable[[], AbstractContextManager[None]] = nullcontext
        if blocked:
            k0 = blocks.enter_context(function.loop("k0", 0, dims.maximum(k, 1), schedule.block_depth))
            depth = function.let("depth", dims.minimum(k - k0, schedule.block_depth))
            add = "k0 > 0"
            if_finished = partial(function.block, f"if {k0 + schedule.block_depth} >= {k}")
        if kernel.params[kernel.b.param].packable:
            weights = Matrix(
                f"x{kernel.b.param}", function.dtypes[kernel.b.param], task.col0 * k + k0 * tile.columns, tile.columns
            )
            # Each tile of rows prefetches its share of the weights that come next.
            share = function.let("share", dims.ceil_div(tile.columns, row_tiles.count))
            ahead = replace(weights.at(depth, 0), row_stride=share).at(variable("t") * depth, 0)
        else:
            room = padded(dims.minimum(k, schedule.block_depth), tile.lanes) * tile.columns
            weights = Matrix(function.scratch("weights", dtype, room), dtype, 0, tile.columns)
            source = Matrix.of(kernel.b, kernel.k, kernel.n).at(k0, task.col0)
            pack(function, weights, source, depth, task.right - task.col0, tile.lanes)

        row0, rows = blocks.enter_context(row_tiles.each(task.top))
        product = Matrix(sums, dtype, (row0 - task.top) * tile.columns if blocked else 0, tile.columns)
        a = Matrix.of(kernel.a, kernel.m, kernel.k).at(row0, k0)
        if dims.stride(kernel.offset, kernel.n) == 1:
            with if_finished():
                _prefetch_tile(function, kernel, task, row0, rows, tile.columns)
        dot(function, product, a, weights, rows, depth, tile, add, ahead)
        with if_finished():
            finish_tile(Values(function), kernel, task, product, row0, rows, tile.lanes)

    batch = dims.product(axis.extent for axis in kernel.axes)
    # Reading a weight costs about as much as using it in a tile of rows.
    return function.finish(task.total, batch * (kernel.m.extent + tile.rows) * kernel.n.extent * k)
