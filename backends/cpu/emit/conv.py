"""Prints dense conv kernels.

The micro-kernel reads its rows from the staged block, directly or through Winograd's transform. The next task often
has the same block, and then finds it staged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from graphkiln.backends.common import padded
from graphkiln.backends.cpu.emit.function import offset
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import (
    IndirectionBuffer,
    Matrix,
    RowTiles,
    dot,
    lanes_along,
    odd_lines,
    round_rows,
)
from graphkiln.backends.cpu.emit.staging import Block, strides_of, weighted
from graphkiln.backends.cpu.schedules import ConvSchedule
from graphkiln.backends.cpu.winograd import exact_division
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

# Winograd's method gives way if a tile's sum of squares is this many times both 1 and that of one of its positions.
_ENERGY_RATIO = 2.0**20


def emit_conv(kernel: Conv, schedule: ConvSchedule) -> Emitted:
    return (_Winograd if schedule.points else _Direct)(kernel, schedule).emit()


class _Conv(Block, ABC):
    pieces: int  # How many matrices the weights are.
    depth: int  # The depth of each.

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        super().__init__(kernel, schedule.tiling, schedule.panels * schedule.tile.columns, schedule.tile.lanes)
        self.schedule, self.tile, self.how = schedule, schedule.tile, schedule.arithmetic
        self.left = self.how.micro.left if self.how.staged else kernel.source.dtype
        self.sums = self.how.sums if self.how.staged else kernel.source.dtype
        self.channels = dims.fixed(kernel.k.extent)
        self.capacity = math.prod(tiled.tiles for tiled in self.tiling)
        self.function.dtypes[kernel.weights] = self.how.weights

    @abstractmethod
    def _lay_out(self) -> None: ...

    @abstractmethod
    def _prepare(self) -> None:
        """Does what all of a block's tasks need."""

    @abstractmethod
    def _compute(self) -> None: ...

    def emit(self) -> Emitted:
        self._lay_out()
        with self.function.unless_tagged(variable("task") // self.chunks):
            self._prepare()
        with self.function.set_up_for(self.how.micro):
            self._compute()
        return self.function.finish(self.tasks, self.work(self.channels * math.prod(self.kernel.taps)))

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Dim, list[Dim]]]:
        """Yields each tile's row in the product, and its first position in the block."""
        self.function.line("tile = 0")
        with self.loops("t", self.counts) as index:
            yield variable("tile"), [t * tiled.outputs for t, tiled in zip(index, self.tiling, strict=True)]
            self.function.line("tile += 1")

    def _row_tiles(self) -> RowTiles:
        """Each tile prefetches its share of the block of weights that comes next."""
        count = self.function.let("count", dims.product(self.counts))
        rows = RowTiles(self.function, count, self.tile.rows, full=self.how.micro.on_tiles)
        self.function.line(f"share = {dims.ceil_div(self.how.pitch(self.tile.columns), rows.count)}")
        return rows

    def _chunk(self) -> Dim:
        return sum((variable(axis.name) for axis in self.kernel.axes), 0) * self.chunks + variable("chunk")

    def _multiply(self, c: Matrix, a: Matrix | IndirectionBuffer, rows: RowTiles, piece: Dim, before: Dim = 0) -> None:
        """Multiplies by one piece of the weights, a block at a time. It adds to `c` if `before` is positive."""
        function, how, depth, columns = self.function, self.how, self.depth, self.tile.columns
        with ExitStack() as loops:
            j = 0 if self.width == columns else loops.enter_context(function.loop("j", 0, self.columns, columns))
            k0 = 0 if how.block >= depth else loops.enter_context(function.loop("k0", 0, depth, how.block))
            part = how.block if depth % how.block == 0 else function.let("depth", dims.minimum(depth - k0, how.block))
            panel = (self._chunk() * self.pieces + piece) * self.schedule.panels + j // columns
            start = panel * how.panel_length(depth, columns) + how.in_panel(k0, columns)
            function.line(f"weights = {offset(f'x{self.kernel.weights}', start)}")
            row0, height = loops.enter_context(rows.each())
            weights = Matrix("weights", how.weights, 0, how.pitch(columns))
            ahead = replace(weights.at(part, 0), row_stride=variable("share")).at(variable("t") * part, 0)
            add = f"{before + k0} > 0" if before + k0 != 0 else "False"
            dot(function, c.at(row0, j), a.at(row0, how.in_row(k0)), weights, height, part, self.tile, how, add, ahead)

    def _rounded_pitch(self) -> int:
        """The room for a row that `round_rows` writes."""
        return dims.fixed(padded(self.how.row_length(self.depth), self.lanes))


class _Direct(_Conv):
    """Implicit GEMM: a tile is one position, its row is in the staged input, and each run of taps is one piece."""

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        super().__init__(kernel, schedule)
        self.runs = [t.taps // schedule.run if c == self.line else t.taps for c, t in enumerate(self.tiling)]
        self.pieces, self.depth = math.prod(self.runs), schedule.run * self.channels

    @contextmanager
    def _taps(self) -> Iterator[tuple[Dim, Dim]]:
        """Yields each piece's number, and how far its rows are from the first piece's."""
        with self.loops("tap", self.runs) as taps:
            offsets = [tap * tiled.dilation for tap, tiled in zip(taps, self.tiling, strict=True)]
            yield self.function.let("piece", weighted(taps, strides_of(self.runs, 1))), weighted(offsets, self.strides)

    def _lay_out(self) -> None:
        self.lay_out(self.left, self._rounded_pitch() if self.how.converts else self.channels)
        self.function.scratch("starts", INT64, self.capacity)
        self.function.scratch("sums", self.sums, self.capacity * self.width)
        if self.schedule.thin:
            self.function.scratch("shifts", INT64, self.pieces)

    def _prepare(self) -> None:
        self.stage(0, self.channels, self.how if self.how.converts else None)
        with self._tiles() as (tile, index):
            read = [position * tiled.stride for position, tiled in zip(index, self.tiling, strict=True)]
            self.function.line(f"starts[{tile}] = {weighted(read, self.strides)}")
        if self.schedule.thin:
            with self._taps() as (piece, shift):
                self.function.line(f"shifts[{piece}] = {shift}")

    def _compute(self) -> None:
        rows, sums = self._row_tiles(), Matrix("sums", self.sums, 0, self.width)
        staged = IndirectionBuffer("staged", self.left, 0, "starts")
        with self.function.flushing_denormals():
            if self.schedule.thin:
                self._multiply_all_taps(sums, staged, rows)
            else:
                with self._taps() as (piece, shift):
                    self._multiply(sums, staged.at(0, shift), rows, piece, before=piece)
        with self._tiles() as (tile, index), self.at_output([a + b for a, b in zip(self.firsts, index, strict=True)]):
            self.epilogue(sums.at(tile, 0))

    def _multiply_all_taps(self, c: Matrix, a: IndirectionBuffer, rows: RowTiles) -> None:
        """The sums stay in registers from one piece to the next."""
        how, columns, panels = self.how, self.tile.columns, self.schedule.panels
        depth = dims.fixed(padded(self.depth, how.step))
        weights = Matrix(f"x{self.kernel.weights}", how.weights, 0, columns)
        with rows.each() as (row0, height), self.function.loop("j", 0, self.columns, columns) as j:
            b = weights.at((self._chunk() * self.pieces * panels + j // columns) * depth, 0)
            shifts = "shifts", self.pieces, panels * depth // how.step
            dot(self.function, c.at(row0, j), a.at(row0, 0), b, height, depth, self.tile, how, shifts=shifts)


class _Winograd(_Conv):
    """A row of the product is a tile of positions, and each point of the transform is one piece of it.

    Floats are rounded after the transform. Bytes are transformed exactly, in int16; see `winograd.WHOLE_PAIRS`.
    """

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        super().__init__(kernel, schedule)
        self.transformed = [c for c, tiled in enumerate(self.tiling) if tiled.outputs > 1]
        self.pieces = schedule.points ** len(self.transformed)
        self.depth = self.tiling[self.line].segments * self.channels
        self.input = FLOAT32 if self.how.converts else self.left
        self.input_lanes = lanes_along(self.channels, self.lanes, self.input)
        self.unrounded = dims.fixed(padded(self.depth + -self.channels % self.lanes, self.lanes))
        self.pitch = self._rounded_pitch() if self.how.converts else self.unrounded  # Of one point of one tile.
        self.point_stride = odd_lines(self.pieces * self.pitch, self.left)
        self.product_stride = odd_lines(self.pieces * self.width, self.sums)

    def _lay_out(self) -> None:
        products = self.capacity * self.product_stride * self.sums.itemsize // self.input.itemsize
        self.lay_out(self.input, self.channels, least=products)
        self.function.alias("products", self.sums, "staged", "The input is transformed by now, so reuse its room.")
        self.function.scratch("points", self.left, self.capacity * self.point_stride)
        self.function.scratch("sums", self.sums, math.prod(tiled.outputs for tiled in self.tiling) * self.width)

    def _grid(self, pointer: str, start: Dim, side: int, pitch: int) -> str:
        return f"({offset(pointer, start)}, {', '.join(map(str, strides_of([side] * len(self.transformed), pitch)))})"

    def _prepare(self) -> None:
        function, points, lanes, line = self.function, self.schedule.points, self.input_lanes, self.tiling[self.line]
        strides = ", ".join(str(self.strides[c]) for c in self.transformed)
        self.stage(0, self.channels)
        with function.flushing_denormals(), self._tiles() as (tile, index):
            rows = target = Matrix("points", self.left, tile * self.point_stride, self.pitch)
            if self.how.converts:
                name = function.scratch("unrounded", FLOAT32, self.pieces * self.unrounded)
                target = Matrix(name, FLOAT32, 0, self.unrounded)
            with self.loops("segment", [line.segments]) as (segment,), function.loop("k", 0, self.channels, lanes) as k:
                start = weighted(index, self.strides) + segment * line.segment_taps * self.channels + k
                at = target.start + segment * self.channels + k
                grid = self._grid(target.pointer, at, points, dims.fixed(target.row_stride))
                function.line(f"to_points({grid}, ({offset('staged', start)}, {strides}), {points}, {lanes})")
            if self.how.converts:
                round_rows(function, rows, target, self.pieces, self.pieces, self.depth, self.how, self.lanes)

    def _compute(self) -> None:
        function, rows, sides = self.function, self._row_tiles(), [tiled.outputs for tiled in self.tiling]
        with function.flushing_denormals(), function.loop("point", 0, self.pieces) as point:
            a = Matrix("points", self.left, point * self.pitch, self.point_stride)
            self._multiply(Matrix("products", self.sums, point * self.width, self.product_stride), a, rows, point)
        with self._tiles() as (tile, index):
            self._transform_back(tile)
            with self.loops("p", sides) as within:
                along = [first + t + p for first, t, p in zip(self.firsts, index, within, strict=True)]
                sums = Matrix("sums", self.sums, weighted(within, strides_of(sides, self.width)), 0)
                with self.at_output(along):
                    if self.sums == INT32:
                        factor, shift = exact_division(self.schedule.points, len(self.transformed))
                        self.epilogue(sums, f"{{}} * {factor} >> {shift}")
                    else:
                        self._give_way_if_swamped(sums)
                        self.epilogue(sums)

    def _transform_back(self, tile: Dim) -> None:
        """Makes a tile's sums of its products. In each lane, `energy` is the sum of their squares."""
        function, points, lanes = self.function, self.schedule.points, self.lanes
        outputs = self.tiling[self.transformed[0]].outputs
        function.line(f"energy = fill({typed(0, self.sums)}, {lanes})")
        with function.loop("j", 0, self.columns, lanes) as j:
            source = self._grid("products", tile * self.product_stride + j, points, self.width)
            target = self._grid("sums", j, outputs, self.width)
            function.line(f"energy = energy + from_points({target}, {source}, {points}, {outputs}, {lanes})")
        if self.sums != INT32:
            function.line(f"large = holds(anywhere(~(energy < {_ENERGY_RATIO})))")

    def _give_way_if_swamped(self, sums: Matrix) -> None:
        """The transform mixes a tile's positions. So each gets a NaN of the others, and their rounding errors too."""
        function, lanes = self.function, self.lanes
        with function.block("if large"):
            function.line(f"own = fill(f32(0.0), {lanes})")
            with function.loop("j", 0, self.columns, lanes) as j:
                function.line(f"part = load({sums.at(0, j).address}, {lanes})")
                function.line("own = own + part * part")
            with function.block(f"if not holds(anywhere(own * {_ENERGY_RATIO} > reduce_add(energy)))"):
                function.give_way()
