"""Prints conv kernels.

A task is some columns of a block of positions. A thread first stages the block's input in its scratch: computed once,
padded with zeros and channels-last, whatever it was. The micro-kernel reads its rows from there, directly or through
Winograd's transform, and the sums go on to the epilogue without leaving the cache. The next task often has the same
block, and then finds it staged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import IndirectionBuffer, Matrix, RowTiles, dot
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import ConvSchedule, line_of
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.plan.target import CACHE_LINE


def emit_conv(kernel: Conv, schedule: ConvSchedule) -> Emitted:
    return (_Winograd if schedule.points else _Direct)(kernel, schedule).emit()


def _weighted(positions: Sequence[Dim], strides: Sequence[int]) -> Dim:
    return sum((position * stride for position, stride in zip(positions, strides, strict=True)), 0)


def _strides(lengths: Sequence[int], unit: int) -> list[int]:
    return [unit * math.prod(lengths[place + 1 :]) for place in range(len(lengths))]


class _Conv(ABC):
    pieces: int  # The weights are this many matrices,
    depth: int  # each this deep.

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        self.kernel, self.schedule, self.tile, self.tiling = kernel, schedule, schedule.tile, schedule.tiling
        self.function = Function(kernel)
        self.values = Values(self.function)
        self.dtype, self.channels = kernel.source.dtype, dims.fixed(kernel.k.extent)
        self.width = schedule.panels * self.tile.columns
        self.chunks = -(-dims.fixed(kernel.n.extent) // self.width)
        self.line = self.tiling.index(line_of(self.tiling))
        self.capacity = math.prod(tiled.tiles for tiled in self.tiling)
        self.firsts: list[Dim] = []  # For each tiled axis, the block's first position,
        self.counts: list[Dim] = []  # and how many tiles it has.

    @abstractmethod
    def _prepare(self) -> None:
        """Does what all of a block's tasks need, once it is staged."""

    @abstractmethod
    def _compute(self) -> None: ...

    def emit(self) -> Emitted:
        kernel, function = self.kernel, self.function
        function.tag_scratch()
        tasks = self._place()
        self._lay_out()
        with function.unless_tagged(variable("task") // self.chunks):
            self._stage()
            self._prepare()
        self._compute()
        points = dims.product(axis.extent for axis in (*kernel.axes, *kernel.positions, kernel.n))
        return function.finish(tasks, points * (self.channels * math.prod(kernel.taps) + 16))

    def _place(self) -> Dim:
        """Finds the task's block and columns, and returns the number of tasks. An axis's blocks are of even size."""
        function = self.function
        totals = [dims.ceil_div(tiled.length, tiled.outputs) for tiled in self.tiling]
        blocks = [Axis(f"block{c}", dims.ceil_div(totals[c], tiled.tiles)) for c, tiled in enumerate(self.tiling)]
        grid = (*self.kernel.axes, *(axis for axis in blocks if axis.extent != 1), Axis("chunk", self.chunks))
        function.split(variable("task"), grid)
        for c, (tiled, total, block) in enumerate(zip(self.tiling, totals, blocks, strict=True)):
            number = 0 if block.extent == 1 else variable(block.name)
            size = 1 if tiled.tiles == 1 else function.let(f"size{c}", dims.ceil_div(total, block.extent))
            self.firsts.append(function.let(f"first{c}", number * size * tiled.outputs))
            even = size == 1 or total == size * block.extent
            self.counts.append(size if even else function.let(f"count{c}", dims.minimum(size, total - number * size)))
        self.col0 = function.let("col0", variable("chunk") * self.width)
        whole, n = self.kernel.n.extent % self.width == 0, self.kernel.n.extent
        self.columns = self.width if whole else function.let("columns", dims.minimum(n - self.col0, self.width))
        return dims.product(axis.extent for axis in grid)

    @abstractmethod
    def _lay_out(self) -> None: ...

    def _lay_out_staged(self, reused: int = 0) -> None:
        """A line is dense, so that neighbouring taps are one run. A whole tile may be stored or read past its end."""
        spans = [dims.fixed(tiled.span(tiled.tiles)) for tiled in self.tiling]
        line = (spans.pop(self.line) * self.channels // self.tile.lanes + 2) * self.tile.lanes
        self.strides = _strides(spans, line)
        self.strides.insert(self.line, self.channels)
        self.function.scratch("staged", self.dtype, max(line * math.prod(spans), reused))

    @contextmanager
    def _loops(self, prefix: str, counts: Sequence[Dim]) -> Iterator[list[Dim]]:
        with ExitStack() as loops:
            loops.enter_context(self.values.nested())
            yield [
                0 if count == 1 else loops.enter_context(self.function.loop(f"{prefix}{c}", 0, count))
                for c, count in enumerate(counts)
            ]

    def _locate(self, axes: Sequence[Axis], along: Sequence[Dim], pads: Sequence[Dim]) -> None:
        """Defines a position on each axis, from one along each tiled axis."""
        for number, (axis, pad) in enumerate(zip(axes, pads, strict=True)):
            parts = (at * tiled.step for tiled, at in zip(self.tiling, along, strict=True) if tiled.axis == number)
            self.function.line(f"{axis} = {sum(parts, -pad)}")

    def _stage(self) -> None:
        kernel, function, values = self.kernel, self.function, self.values
        lanes = min(self.tile.lanes, 1 << (self.channels - 1).bit_length())
        with self._loops(
            "s", [tiled.span(count) for tiled, count in zip(self.tiling, self.counts, strict=True)]
        ) as index:
            starts = (first * tiled.stride for first, tiled in zip(self.firsts, self.tiling, strict=True))
            self._locate(kernel.inputs, [start + at for start, at in zip(starts, index, strict=True)], kernel.pads)
            function.line(f"row = {offset('staged', _weighted(index, self.strides))}")
            with function.block("if " + " and ".join(f"0 <= {axis} < {axis.extent}" for axis in kernel.inputs[1:])):
                values.hoist([kernel.source], [kernel.k])
                with values.loop(kernel.k, width=lanes):
                    function.line(f"store(row + k, {values.tile(kernel.source)})")
            with function.block("else"), function.loop("k", 0, self.channels, lanes):
                function.line(f"store(row + k, fill({typed(0, self.dtype)}, {lanes}))")

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Dim, list[Dim]]]:
        """Yields each tile's row in the product, and its first position in the block."""
        self.function.line("tile = 0")
        with self._loops("t", self.counts) as index:
            yield variable("tile"), [t * tiled.outputs for t, tiled in zip(index, self.tiling, strict=True)]
            self.function.line("tile += 1")

    def _row_tiles(self) -> RowTiles:
        """Each prefetches its share of the slice of weights that comes next."""
        rows = RowTiles(self.function, self.function.let("count", dims.product(self.counts)), self.tile.rows)
        self.function.line(f"share = {dims.ceil_div(self.tile.columns, rows.count)}")
        return rows

    def _multiply(self, c: Matrix, a: Matrix | IndirectionBuffer, rows: RowTiles, piece: Dim, before: Dim = 0) -> None:
        """By one piece of the weights, a slice of a panel at a time. It adds to `c` if `before` is positive."""
        function, depth, columns = self.function, self.depth, self.tile.columns
        chunk = sum((variable(axis.name) for axis in self.kernel.axes), 0) * self.chunks + variable("chunk")
        step = -(-depth // -(-depth // self.schedule.block_depth))
        with ExitStack() as loops:
            j = 0 if self.width == columns else loops.enter_context(function.loop("j", 0, self.columns, columns))
            k0 = 0 if step == depth else loops.enter_context(function.loop("k0", 0, depth, step))
            part = step if depth % step == 0 else function.let("depth", dims.minimum(depth - k0, step))
            start = ((chunk * self.pieces + piece) * self.width + j) * depth + k0 * columns
            function.line(f"weights = {offset(f'x{self.kernel.weights}', start)}")
            row0, height = loops.enter_context(rows.each())
            weights = Matrix("weights", self.dtype, 0, columns)
            ahead = replace(weights.at(part, 0), row_stride=variable("share")).at(variable("t") * part, 0)
            add = f"{before + k0} > 0" if before + k0 != 0 else "False"
            dot(function, c.at(row0, j), a.at(row0, k0), weights, height, part, self.tile, add, ahead)

    def _finish(self, along: Sequence[Dim], sums: Matrix) -> None:
        """The epilogue of one position."""
        kernel, function, values = self.kernel, self.function, self.values
        self._locate(kernel.positions, along, [0] * len(kernel.positions))
        ragged = {kernel.positions[tiled.axis]: None for tiled in self.tiling if tiled.step * tiled.outputs > 1}
        with ExitStack() as inside:
            if ragged:
                inside.enter_context(function.block("if " + " and ".join(f"{axis} < {axis.extent}" for axis in ragged)))
            values.hoist([kernel.value], [kernel.n])
            with values.loop(kernel.n, self.col0, self.col0 + self.columns, self.tile.lanes):
                place = sums.at(0, dims.of(kernel.n) - self.col0).address
                values.define_product(kernel.value, f"load({place}, {self.tile.lanes})")
                values.store()


class _Direct(_Conv):
    """Implicit GEMM: a tile is one position, its row is in the staged input, and each run of taps is one piece."""

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        super().__init__(kernel, schedule)
        self.runs = [
            tiled.taps // schedule.run if c == self.line else tiled.taps for c, tiled in enumerate(self.tiling)
        ]
        self.pieces, self.depth = math.prod(self.runs), schedule.run * self.channels

    def _lay_out(self) -> None:
        self._lay_out_staged()
        self.function.scratch("starts", INT64, self.capacity)
        self.function.scratch("sums", self.dtype, self.capacity * self.width)

    def _prepare(self) -> None:
        with self._tiles() as (tile, index):
            read = [position * tiled.stride for position, tiled in zip(index, self.tiling, strict=True)]
            self.function.line(f"starts[{tile}] = {_weighted(read, self.strides)}")

    def _compute(self) -> None:
        rows, sums = self._row_tiles(), Matrix("sums", self.dtype, 0, self.width)
        with self._loops("tap", self.runs) as taps:
            piece = self.function.let("piece", _weighted(taps, _strides(self.runs, 1)))
            shift = _weighted(
                [tap * tiled.dilation for tap, tiled in zip(taps, self.tiling, strict=True)], self.strides
            )
            self._multiply(sums, IndirectionBuffer("staged", self.dtype, shift, "starts"), rows, piece, before=piece)
        with self._tiles() as (tile, index):
            self._finish([first + t for first, t in zip(self.firsts, index, strict=True)], sums.at(tile, 0))


class _Winograd(_Conv):
    """A row of the product is a tile of positions, and each point of the transform is one piece of it."""

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        super().__init__(kernel, schedule)
        self.transformed = [c for c, tiled in enumerate(self.tiling) if tiled.outputs > 1]
        self.pieces = schedule.points ** len(self.transformed)
        self.depth = self.tiling[self.line].segments * self.channels
        lanes = self.tile.lanes
        self.pitch = -(-(self.depth + -self.channels % lanes) // lanes) * lanes  # Of one point of one tile.

    def _tile_stride(self, pitch: int) -> int:
        """An odd number of cache lines, so that the rows of a product fall in different cache sets."""
        line = CACHE_LINE // self.dtype.itemsize
        return (-(-self.pieces * pitch // line) | 1) * line

    def _lay_out(self) -> None:
        self._lay_out_staged(reused=self.capacity * self._tile_stride(self.width))
        self.function.line("products = staged  # It is spent once it is transformed, and the cache is tight.")
        self.function.scratch("points", self.dtype, self.capacity * self._tile_stride(self.pitch))
        self.function.scratch("sums", self.dtype, math.prod(tiled.outputs for tiled in self.tiling) * self.width)

    def _grid(self, pointer: str, start: Dim, side: int, pitch: int) -> str:
        return f"({offset(pointer, start)}, {', '.join(map(str, _strides([side] * len(self.transformed), pitch)))})"

    def _prepare(self) -> None:
        points, lanes, line = self.schedule.points, self.tile.lanes, self.tiling[self.line]
        strides = ", ".join(str(self.strides[c]) for c in self.transformed)
        with (
            self._tiles() as (tile, index),
            self._loops("segment", [line.segments]) as (segment,),
            self.function.loop("k", 0, self.channels, lanes) as k,
        ):
            start = _weighted(index, self.strides) + segment * line.segment_taps * self.channels + k
            target = tile * self._tile_stride(self.pitch) + segment * self.channels + k
            grid = self._grid("points", target, points, self.pitch)
            self.function.line(f"to_points({grid}, ({offset('staged', start)}, {strides}), {points}, {lanes})")

    def _compute(self) -> None:
        function, points, lanes = self.function, self.schedule.points, self.tile.lanes
        rows, outputs = self._row_tiles(), self.tiling[self.transformed[0]].outputs
        with function.loop("point", 0, self.pieces) as point:
            a = Matrix("points", self.dtype, point * self.pitch, self._tile_stride(self.pitch))
            self._multiply(
                Matrix("products", self.dtype, point * self.width, self._tile_stride(self.width)), a, rows, point
            )
        with self._tiles() as (tile, index):
            with function.loop("j", 0, self.columns, lanes) as j:
                source = self._grid("products", tile * self._tile_stride(self.width) + j, points, self.width)
                target = self._grid("sums", j, outputs, self.width)
                function.line(f"from_points({target}, {source}, {points}, {outputs}, {lanes})")
            sides = [tiled.outputs for tiled in self.tiling]
            with self._loops("p", sides) as within:
                along = [first + t + p for first, t, p in zip(self.firsts, index, within, strict=True)]
                self._finish(along, Matrix("sums", self.dtype, _weighted(within, _strides(sides, self.width)), 0))
