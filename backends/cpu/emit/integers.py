"""Prints products with integer weights. Each thread rounds a block of rows to int8 for itself, so there is no barrier.

One tile of rows reads the packed weights as they stream from memory. More share a panel that is unpacked once.
"""

from graphkiln.backends.cpu.blocks import STEP, BlockLayout
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.matmul import finish_tile, place_task
from graphkiln.backends.cpu.emit.panels import Matrix, RowTiles, picked
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import IntegerSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, UINT8, DType
from graphkiln.ir.kernel import Matmul
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.quantized import FORMATS


def emit_integer_matmul(kernel: Matmul, schedule: IntegerSchedule) -> Emitted:
    function, tile, layout = CpuFunction(kernel), schedule.tile, BlockLayout(FORMATS[kernel.format], schedule.micro)
    values, depth = Values(function), dims.fixed(kernel.k.extent)
    steps, panel_bytes = depth // STEP, depth // layout.form.values * layout.block_bytes * tile.columns
    kind = f"{kernel.format.upper()}, {layout.micro.name}"
    function.tag_scratch()
    task = place_task(function, kernel, tile, schedule.block_rows)
    capacity = dims.minimum(kernel.m.extent, schedule.block_rows)
    sums = Matrix(function.scratch("sums", FLOAT32, tile.rows * tile.columns), FLOAT32, 0, tile.columns)
    function.scratch("words", FLOAT32, schedule.block_rows * steps * layout.groups * 2)
    function.scratch("codes", layout.activations, capacity * depth)

    def activations(row: Dim, step: Dim = 0) -> tuple[str, str]:
        at = (row - task.top) * steps + step
        return offset("codes", at * STEP), offset("words", at * layout.groups * 2)

    with (
        function.unless_tagged(variable("task") // task.panels),
        values.loop(kernel.m, task.top, task.top + task.count),
        values.loop(kernel.k, width=STEP),
    ):
        codes, words = activations(dims.of(kernel.m), dims.of(kernel.k) // STEP)
        function.line(f"quantize({codes}, {words}, {values.tile(kernel.a)}, {kind})")
    matrix = picked(values, kernel.b, task.panels * panel_bytes)
    function.line(f"weights = {offset(matrix, variable('panel') * panel_bytes)}")
    shape = f"columns={tile.columns}, lanes={tile.lanes}"
    row_tiles = RowTiles(function, task.count, tile.rows)
    shared = "weights"
    if layout.unpacks:
        shared = function.scratch("unpacked", UINT8, steps * layout.unpacked_bytes * tile.columns)
        with function.block(f"if {row_tiles.count} > 1"):
            function.line(f"unpack_panel(unpacked, weights, {steps}, {kind}, {shape})")
    # Each tile prefetches its share of the next panel.
    share = function.let("share", dims.ceil_div(layout.mean_step_bytes(tile.columns), row_tiles.count))
    with row_tiles.each(task.top) as (row0, rows):
        codes, words = activations(row0)
        body = f"integer_dot(c, (codes, words), panel, rows, steps, {kind}, max_rows={tile.rows}, {shape}"

        def multiply(name: str, panel: str, rest: str = "", **more: tuple[DType | None, Dim | str]) -> None:
            left = {"c": (FLOAT32, "sums"), "codes": (layout.activations, codes), "words": (FLOAT32, words)}
            sizes = {"rows": (None, rows), "steps": (None, steps)}
            function.call(f"{kernel.format}_{name}", f"{body}{rest})", **left, panel=(UINT8, panel), **sizes, **more)

        with function.block(f"if {row_tiles.count} > 1"):
            ahead = offset("weights", variable("t") * steps * share + panel_bytes)
            multiply("dot", shared, ", ahead=(ahead, share)", ahead=(UINT8, ahead), share=(None, share))
        with function.block("else"):
            multiply("packed_dot", "weights")
        finish_tile(values, kernel, task, sums, row0, rows, tile)
    return function.finish(task.total, (kernel.m.extent + 8) * kernel.n.extent * depth // 2)
