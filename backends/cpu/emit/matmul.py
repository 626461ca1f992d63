"""Prints matmul kernels. A tile of the product goes through scratch to the epilogue, which is an ordinary loop."""

from contextlib import ExitStack

from graphkiln.backends.common import padded
from graphkiln.backends.cpu.emit.function import Function
from graphkiln.backends.cpu.emit.panels import Matrix, RowTiles, dot, pack
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.backend import Lowered, MatmulSchedule
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.kernel import Matmul


def lower_matmul(kernel: Matmul, schedule: MatmulSchedule) -> Lowered:
    function, tile, dtype = Function(kernel), schedule.tile, kernel.a.dtype
    values = Values(function)
    m, n, k = kernel.m.extent, kernel.n.extent, kernel.k.extent
    blocked = not dims.at_most(k, schedule.block_depth)

    grid = (
        *kernel.axes,
        Axis("block", dims.ceil_div(m, schedule.block_rows)),
        Axis("panel", dims.ceil_div(n, tile.columns)),
    )
    function.split(variable("task"), grid)
    size = function.let("size", dims.ceil_div(m, grid[-2].extent * tile.rows) * tile.rows)  # Blocks are of even size.
    top, col0 = function.let("top", variable("block") * size), function.let("col0", variable("panel") * tile.columns)
    row_tiles = RowTiles(function, function.let("count", dims.minimum(size, m - top)), tile.rows)
    right = function.let(
        "right", col0 + tile.columns if n % tile.columns == 0 else dims.minimum(col0 + tile.columns, n)
    )
    sums = function.scratch("sums", dtype, (schedule.block_rows if blocked else tile.rows) * tile.columns)

    with ExitStack() as blocks:
        k0: Dim = 0
        depth, options = k, {}
        if blocked:
            k0 = blocks.enter_context(function.loop("k0", 0, dims.maximum(k, 1), schedule.block_depth))
            depth = function.let("depth", dims.minimum(k - k0, schedule.block_depth))
            options["add"] = "k0 > 0"
        if kernel.params[kernel.b.param].packable:
            weights = Matrix(f"x{kernel.b.param}", col0 * k + k0 * tile.columns, tile.columns)
            # Each tile of rows prefetches its share of the weights that come next.
            share = function.let("share", dims.ceil_div(tile.columns, row_tiles.count))
            ahead = Matrix(weights.pointer, weights.at(depth, 0).start, share)
        else:
            room = padded(dims.minimum(k, schedule.block_depth), tile.lanes) * tile.columns
            weights, ahead = Matrix(function.scratch("weights", dtype, room), 0, tile.columns), None
            pack(
                function, weights, Matrix.of(kernel.b, kernel.k, kernel.n).at(k0, col0), depth, right - col0, tile.lanes
            )

        row0, rows = blocks.enter_context(row_tiles.each(top))
        product = Matrix(sums, (row0 - top) * tile.columns if blocked else 0, tile.columns)
        if ahead:
            function.line(f"ahead = {ahead.at(variable('t') * depth, 0).rows}")
            options["ahead"] = "ahead"
        dot(
            function,
            product,
            Matrix.of(kernel.a, kernel.m, kernel.k).at(row0, k0),
            weights,
            rows,
            depth,
            tile,
            **options,
        )

        if blocked:
            blocks.enter_context(function.block(f"if {k0 + schedule.block_depth} >= {k}"))
        with values.loop(kernel.m, row0, row0 + rows):
            values.hoist([kernel.value], [kernel.n])
            with values.loop(kernel.n, col0, right, tile.lanes):
                place = product.at(dims.of(kernel.m) - row0, dims.of(kernel.n) - col0)
                values.define_product(kernel.value, f"load({place.address}, {tile.lanes})")
                values.store()

    batch = dims.product(axis.extent for axis in kernel.axes)
    # Reading a weight costs about as much as using it in a tile of rows.
    return function.finish(dims.product(axis.extent for axis in grid), batch * (m + tile.rows) * n * k)
