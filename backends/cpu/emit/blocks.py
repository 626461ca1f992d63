"""Prints products with weights in a block format. Each thread rounds its rows to int8 itself, so there is no barrier.

One tile of rows reads the packed weights as they stream from memory. More share a panel that is decoded once.
"""

from graphkiln.backends.cpu.blocks import STEP, BlockLayout
from graphkiln.backends.cpu.emit.function import offset
from graphkiln.backends.cpu.emit.matmul import Multiply, Product
from graphkiln.backends.cpu.emit.panels import Matrix, RowTiles, picked
from graphkiln.backends.cpu.schedules import MatmulSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, UINT8, DType
from graphkiln.ir.kernel import Matmul
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.quantized import FORMATS

_WEIGHTS = "(matrix, stream, start)"
_Arguments = dict[str, tuple[DType | None, Dim | str]]


class BlockProduct(Product):
    def __init__(self, kernel: Matmul, schedule: MatmulSchedule) -> None:
        super().__init__(kernel, schedule)
        self.layout = layout = BlockLayout(FORMATS[kernel.format], self.how.micro)
        self.depth = dims.fixed(kernel.k.extent)
        self.steps, self.blocks = self.depth // STEP, self.depth // layout.form.values
        self.kind = f"{kernel.format.upper()}, {layout.micro.name}"
        self.shape = f"columns={self.tile.columns}, lanes={self.tile.lanes}"
        self.sums = self._scratch("sums", self.tile.rows)

    def emit(self) -> Emitted:
        kernel, function, task = self.kernel, self.function, self.task
        self._stage_rows()
        blocks = task.panels * self.blocks
        self.matrix = picked(self.values, kernel.b, self.layout.matrix_bytes(blocks) * self.tile.columns)
        self.stream_bytes = self.layout.stream_bytes(blocks) * self.tile.columns
        self.row_tiles = RowTiles(function, task.count, self.tile.rows, full=self.layout.two_by_two)
        self._by_panels()
        return function.finish(task.total, (kernel.m.extent + 8) * kernel.n.extent * self.depth // 2)

    def _staged(self, row: Dim, step: Dim = 0) -> str:
        return offset("staged", ((row - self.task.top) * self.steps + step) * self.layout.row_words)

    def _stage_rows(self) -> None:
        kernel, function, task, values, layout = self.kernel, self.function, self.task, self.values, self.layout
        rows = self.schedule.block_rows
        function.scratch("staged", FLOAT32, dims.minimum(kernel.m.extent, rows) * self.steps * layout.row_words)
        if layout.two_by_two:
            function.scratch(
                "couples", UINT8, dims.minimum(kernel.m.extent + 1, rows) * self.blocks * layout.unpacked_bytes
            )
        with function.unless_tagged(variable("task") // task.panels):
            with values.loop(kernel.m, task.top, task.top + task.count), values.loop(kernel.k, width=STEP):
                target = self._staged(dims.of(kernel.m), dims.of(kernel.k) // STEP)
                function.line(f"quantize({target}, {values.tile(kernel.a)}, {self.kind})")
            if layout.two_by_two:
                with function.block(f"if {task.count} > {self.tile.rows}"):
                    function.line(f"couple_rows(couples, staged, {task.count}, {self.steps}, {self.kind})")

    def _multiplier(self, k0: Dim, depth: Dim) -> Multiply:
        """The block is the whole panel. Each tile prefetches its share of the next."""
        function, layout, tiles, columns = self.function, self.layout, self.row_tiles.count, self.tile.columns
        copy = self.matrix
        if layout.unpacks:
            copy = function.scratch("unpacked", UINT8, self.blocks * layout.unpacked_bytes * columns)
            with function.block(f"if {tiles} > 1"):
                unpack = "couple_columns" if layout.two_by_two else "unpack_panel"
                body = f"{unpack}(copy, {_WEIGHTS}, blocks, {self.kind}, {self.shape})"
                self._call("unpack", body, copy=(UINT8, copy))

        def multiply(c: Matrix, row0: Dim, rows: Dim) -> None:
            tile: _Arguments = {"c": (FLOAT32, c.address), "rows": (None, rows)}
            with function.block(f"if {tiles} > 1"):
                shared: _Arguments = {"copy": (UINT8, copy), "tile": (None, "t"), "tiles": (None, tiles)}
                self._shared_dot(row0, tile | shared)
            with function.block("else"):
                kind = f"{self.kernel.format.upper()}, {(self.how.streaming or self.how.micro).name}"
                body = f"integer_dot(c, a, {_WEIGHTS}, rows, blocks, {kind}, {self._tile_shape})"
                self._call("packed_dot", body, **tile, a=(FLOAT32, self._staged(row0)))

        return multiply

    @property
    def _tile_shape(self) -> str:
        return f"max_rows={self.tile.rows}, {self.shape}"

    def _shared_dot(self, row0: Dim, args: _Arguments) -> None:
        rest = f"{_WEIGHTS}, rows, blocks, {self.kind}, {self._tile_shape}, shared=(copy, tile, tiles)"
        if self.layout.two_by_two:
            couples = offset("couples", (row0 - self.task.top) * self.blocks * self.layout.unpacked_bytes)
            self._call("dot", f"dot_of_couples(c, couples, {rest})", **args, couples=(UINT8, couples))
        else:
            self._call("dot", f"integer_dot(c, a, {rest})", **args, a=(FLOAT32, self._staged(row0)))

    def _call(self, name: str, body: str, **args: tuple[DType | None, Dim | str]) -> None:
        """Of a micro-kernel that is also given the task's panel."""
        self.function.call(
            f"{self.kernel.format}_{name}",
            body,
            **args,
            matrix=(UINT8, self.matrix),
            stream=(None, self.stream_bytes),
            start=(None, variable("panel") * self.blocks),
            blocks=(None, self.blocks),
        )
