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


class BlockProduct(Product):
    def __init__(self, kernel: Matmul, schedule: MatmulSchedule) -> None:
        super().__init__(kernel, schedule)
        self.layout = layout = BlockLayout(FORMATS[kernel.format], self.how.micro)
        self.depth = dims.fixed(kernel.k.extent)
        self.steps = self.depth // STEP
        self.panel_bytes = self.depth // layout.form.values * layout.block_bytes * self.tile.columns
        self.kind = f"{kernel.format.upper()}, {layout.micro.name}"
        self.shape = f"columns={self.tile.columns}, lanes={self.tile.lanes}"
        self.sums = self._scratch("sums", self.tile.rows)

    def emit(self) -> Emitted:
        kernel, function, task = self.kernel, self.function, self.task
        self._stage_rows()
        matrix = picked(self.values, kernel.b, task.panels * self.panel_bytes)
        function.line(f"weights = {offset(matrix, variable('panel') * self.panel_bytes)}")
        self.row_tiles = RowTiles(function, task.count, self.tile.rows, full=self.layout.two_by_two)
        self._by_panels()
        return function.finish(task.total, (kernel.m.extent + 8) * kernel.n.extent * self.depth // 2)

    def _activations(self, row: Dim, step: Dim = 0) -> tuple[str, str]:
        at = (row - self.task.top) * self.steps + step
        return offset("codes", at * STEP), offset("words", at * self.layout.groups * self.layout.row_words)

    def _stage_rows(self) -> None:
        kernel, function, task, values, layout = self.kernel, self.function, self.task, self.values, self.layout
        rows = self.schedule.block_rows
        function.scratch("words", FLOAT32, rows * self.steps * layout.groups * layout.row_words)
        function.scratch("codes", layout.activations, dims.minimum(kernel.m.extent, rows) * self.depth)
        if layout.two_by_two:
            function.scratch(
                "couples", UINT8, dims.minimum(kernel.m.extent + 1, rows) * self.steps * layout.unpacked_bytes
            )
        with function.unless_tagged(variable("task") // task.panels):
            with values.loop(kernel.m, task.top, task.top + task.count), values.loop(kernel.k, width=STEP):
                codes, words = self._activations(dims.of(kernel.m), dims.of(kernel.k) // STEP)
                function.line(f"quantize({codes}, {words}, {values.tile(kernel.a)}, {self.kind})")
            if layout.two_by_two:
                with function.block(f"if {task.count} > {self.tile.rows}"):
                    function.line(f"couple_rows(couples, codes, words, {task.count}, {self.steps}, {self.kind})")

    def _multiplier(self, k0: Dim, depth: Dim) -> Multiply:
        """The block is the whole panel. Each tile prefetches its share of the next."""
        function, layout, tiles, columns = self.function, self.layout, self.row_tiles.count, self.tile.columns
        shared = "weights"
        if layout.unpacks:
            shared = function.scratch("unpacked", UINT8, self.steps * layout.unpacked_bytes * columns)
            with function.block(f"if {tiles} > 1"):
                function.line(f"unpack_panel(unpacked, weights, {self.steps}, {self.kind}, {self.shape})")
        share = function.let("share", dims.ceil_div(layout.mean_step_bytes(columns), tiles))

        def multiply(c: Matrix, row0: Dim, rows: Dim) -> None:
            with function.block(f"if {tiles} > 1"):
                ahead = offset("weights", variable("t") * self.steps * share + self.panel_bytes)
                if layout.two_by_two:
                    self._dot_of_couples(c, row0, rows, ahead, share)
                else:
                    self._dot("dot", c, shared, row0, rows, ahead=(UINT8, ahead), share=(None, share))
            with function.block("else"):
                self._dot("packed_dot", c, "weights", row0, rows)

        return multiply

    def _dot_of_couples(self, c: Matrix, row0: Dim, rows: Dim, ahead: str, share: Dim) -> None:
        options = f"max_rows={self.tile.rows}, columns={self.tile.columns}, ahead=(ahead, share)"
        self.function.call(
            f"{self.kernel.format}_dot",
            f"dot_of_couples(c, couples, panel, rows, steps, {self.kind}, {options})",
            c=(FLOAT32, c.address),
            couples=(UINT8, offset("couples", (row0 - self.task.top) * self.steps * self.layout.unpacked_bytes)),
            panel=(UINT8, "unpacked"),
            rows=(None, rows),
            steps=(None, self.steps),
            ahead=(UINT8, ahead),
            share=(None, share),
        )

    def _dot(
        self, name: str, c: Matrix, panel: str, row0: Dim, rows: Dim, **ahead: tuple[DType | None, Dim | str]
    ) -> None:
        codes, words = self._activations(row0)
        kind = f"{self.kernel.format.upper()}, {(self.how.streaming or self.how.micro).name}"
        options = f"max_rows={self.tile.rows}, {self.shape}" + (", ahead=(ahead, share)" if ahead else "")
        self.function.call(
            f"{self.kernel.format}_{name}",
            f"integer_dot(c, (codes, words), panel, rows, steps, {kind}, {options})",
            c=(FLOAT32, c.address),
            codes=(self.layout.activations, codes),
            words=(FLOAT32, words),
            panel=(UINT8, panel),
            rows=(None, rows),
            steps=(None, self.steps),
            **ahead,
        )
