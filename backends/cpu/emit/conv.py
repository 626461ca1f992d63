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

from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.names import typed
from graphkiln.backends.cpu.emit.panels import Matrix, RowTiles, dot
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.backend import ConvSchedule, Lowered
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.kernel import Conv


def lower_conv(kernel: Conv, schedule: ConvSchedule) -> Lowered:
    return (_Winograd if schedule.points else _Direct)(kernel, schedule).lower()


def _weighted(positions: Sequence[Dim], strides: Sequence[int]) -> Dim:
    return sum((position * stride for position, stride in zip(positions, strides, strict=True)), 0)


def _strides(lengths: Sequence[int], unit: int) -> list[int]:
    return [unit * math.prod(lengths[place + 1 :]) for place in range(len(lengths))]


class _Conv(ABC):
    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        self.kernel, self.schedule, self.tile, self.cuts = kernel, schedule, schedule.tile, schedule.cuts
        self.function = Function(kernel)
        self.values = Values(self.function)
        self.dtype, self.channels = kernel.source.dtype, dims.fixed(kernel.k.extent)
        self.width = schedule.panels * self.tile.columns
        self.chunks = -(-dims.fixed(kernel.n.extent) // self.width)
        self.line = max(range(len(self.cuts)), key=lambda c: self.cuts[c].axis)  # The cut along which rows follow.
        self.firsts: list[Dim] = []  # For each cut, the block's first position,
        self.counts: list[Dim] = []  # and how many tiles it has.

    @abstractmethod
    def _prepare(self) -> None:
        """Does what all of a block's tasks need, once it is staged."""

    @abstractmethod
    def _compute(self) -> None: ...

    def lower(self) -> Lowered:
        kernel, function = self.kernel, self.function
        function.scratch("held", INT64, 1)
        tasks = self._place()
        self._lay_out()
        block = variable("task") // self.chunks
        with function.block(f"if held[0] != {block}"):
            function.line(f"held[0] = {block}")
            self._stage()
            self._prepare()
        self._compute()
        points = dims.product(axis.extent for axis in (*kernel.axes, *kernel.positions, kernel.n))
        return function.finish(tasks, points * (self.channels * math.prod(kernel.taps) + 16))

    def _place(self) -> Dim:
        """Finds the task's block and columns, and returns the number of tasks. An axis's blocks are of even size."""
        function = self.function
        totals = [dims.ceil_div(cut.length, cut.outputs) for cut in self.cuts]
        blocks = [Axis(f"block{c}", dims.ceil_div(totals[c], cut.tiles)) for c, cut in enumerate(self.cuts)]
        grid = (*self.kernel.axes, *(axis for axis in blocks if axis.extent != 1), Axis("chunk", self.chunks))
        function.split(variable("task"), grid)
        for c, (cut, total, block) in enumerate(zip(self.cuts, totals, blocks, strict=True)):
            number = 0 if block.extent == 1 else variable(block.name)
            size = 1 if cut.tiles == 1 else function.let(f"size{c}", dims.ceil_div(total, block.extent))
            self.firsts.append(function.let(f"first{c}", number * size * cut.outputs))
            even = size == 1 or total == size * block.extent
            self.counts.append(size if even else function.let(f"count{c}", dims.minimum(size, total - number * size)))
        self.col0 = function.let("col0", variable("chunk") * self.width)
        whole, n = self.kernel.n.extent % self.width == 0, self.kernel.n.extent
        self.columns = self.width if whole else function.let("columns", dims.minimum(n - self.col0, self.width))
        return dims.product(axis.extent for axis in grid)

    def _lay_out(self) -> None:
        """A line is dense, so that neighbouring taps are one run. A whole tile may be stored or read past its end."""
        spans = [dims.fixed(cut.span(cut.tiles)) for cut in self.cuts]
        line = (spans.pop(self.line) * self.channels // self.tile.lanes + 2) * self.tile.lanes
        self.strides = _strides(spans, line)
        self.strides.insert(self.line, self.channels)
        self.function.scratch("staged", self.dtype, line * math.prod(spans))

    @contextmanager
    def _loops(self, prefix: str, counts: Sequence[Dim]) -> Iterator[list[Dim]]:
        with ExitStack() as loops:
            loops.enter_context(self.values.nested())
            yield [
                0 if count == 1 else loops.enter_context(self.function.loop(f"{prefix}{c}", 0, count))
                for c, count in enumerate(counts)
            ]

    def _locate(self, axes: Sequence[Axis], along: Sequence[Dim], pads: Sequence[Dim]) -> None:
        """Defines a position on each axis, from one along each cut."""
        for number, (axis, pad) in enumerate(zip(axes, pads, strict=True)):
            parts = (at * cut.step for cut, at in zip(self.cuts, along, strict=True) if cut.axis == number)
            self.function.line(f"{axis} = {sum(parts, -pad)}")

    def _stage(self) -> None:
        kernel, function, values = self.kernel, self.function, self.values
        lanes = min(self.tile.lanes, 1 << (self.channels - 1).bit_length())
        with self._loops("s", [cut.span(count) for cut, count in zip(self.cuts, self.counts, strict=True)]) as index:
            starts = (first * cut.stride for first, cut in zip(self.firsts, self.cuts, strict=True))
            self._locate(kernel.inputs, [start + at for start, at in zip(starts, index, strict=True)], kernel.pads)
            function.line(f"row = {offset('staged', _weighted(index, self.strides))}")
            with function.block("if " + " and ".join(f"0 <= {axis} < {axis.extent}" for axis in kernel.inputs[1:])):
                values.hoist([kernel.source], [kernel.k])
                with values.loop(kernel.k, width=lanes):
                    function.line(f"store(row + k, {values.tile(kernel.source)})")
            with function.block("else"), function.loop("k", 0, self.channels, lanes):
                function.line(f"store(row + k, fill({typed(0, self.dtype)}, {lanes}))")

    @contextmanager
    def _panels(self, piece: Dim, pieces: int, depth: int) -> Iterator[tuple[Dim, Matrix]]:
        """Loops over the panels of one piece of the weights, and yields each one's first column and its weights."""
        columns, panels = self.tile.columns, self.schedule.panels
        chunk = sum((variable(axis.name) for axis in self.kernel.axes), 0) * self.chunks + variable("chunk")
        with ExitStack() as loop:
            column = 0 if panels == 1 else loop.enter_context(self.function.loop("j", 0, self.columns, columns))
            start = ((chunk * pieces + piece) * self.width + column) * depth
            self.function.line(f"weights = {offset(f'x{self.kernel.weights}', start)}")
            yield column, Matrix("weights", 0, columns)

    def _share(self, tiles: Dim) -> None:
        """Of a panel's columns, as each of so many tiles of rows prefetches them from the weights that come next."""
        self.function.line(f"share = {dims.ceil_div(self.tile.columns, tiles)}")

    @contextmanager
    def _slices(self, weights: Matrix, depth: int) -> Iterator[tuple[Dim, Dim]]:
        """Loops over parts of a panel that stay in the first-level cache, and yields each one's start and depth."""
        step = -(-depth // -(-depth // self.schedule.block_depth))
        with ExitStack() as loop:
            k0 = 0 if step == depth else loop.enter_context(self.function.loop("k0", 0, depth, step))
            part = step if depth % step == 0 else self.function.let("depth", dims.minimum(depth - k0, step))
            self.function.line(f"coming = {weights.at(k0 + part, 0).address}")
            yield k0, part

    def _multiply(self, c: Matrix, a: Matrix, b: Matrix, rows: RowTiles, depth: Dim, before: Dim) -> None:
        """Adds to `c` if `before` is positive."""
        options = {"ahead": "(coming, share)"} | ({"add": f"{before} > 0"} if before != 0 else {})
        with rows.each() as (row0, height):
            dot(self.function, c.at(row0, 0), a.at(row0, 0), b, height, depth, self.tile, **options)
            self.function.line(f"coming = coming + share * {depth}")

    def _finish(self, along: Sequence[Dim], sums: Matrix) -> None:
        """The epilogue of one position."""
        kernel, function, values = self.kernel, self.function, self.values
        self._locate(kernel.positions, along, [0] * len(kernel.positions))
        ragged = {kernel.positions[cut.axis]: None for cut in self.cuts if cut.step * cut.outputs > 1}
        with ExitStack() as inside:
            if ragged:
                inside.enter_context(function.block("if " + " and ".join(f"{axis} < {axis.extent}" for axis in ragged)))
            values.hoist([kernel.value], [kernel.n])
            with values.loop(kernel.n, self.col0, self.col0 + self.columns, self.tile.lanes):
                place = sums.at(0, dims.of(kernel.n) - self.col0).address
                values.define_product(kernel.value, f"load({place}, {self.tile.lanes})")
                values.store()


class _Direct(_Conv):
    """Implicit GEMM: a row of the product is a run of the staged input, so each run of taps is one piece of it."""

    def _prepare(self) -> None:
        pass

    def _compute(self) -> None:
        function, cuts, line, run = self.function, self.cuts, self.line, self.schedule.run
        capacities = [cut.tiles for cut in cuts]
        strides = _strides([*capacities[:line], *capacities[line + 1 :], capacities[line]], self.width)
        strides.insert(line, strides.pop())
        function.scratch("sums", self.dtype, math.prod(capacities) * self.width)
        taps = [cut.taps // run if c == line else cut.taps for c, cut in enumerate(cuts)]
        lines, depth = [1 if c == line else count for c, count in enumerate(self.counts)], run * self.channels
        rows = RowTiles(function, self.counts[line], self.tile.rows)
        self._share(rows.count * dims.product(lines))
        with self._loops("tap", taps) as tap:
            piece = function.let("piece", _weighted(tap, _strides(taps, 1)))
            with (
                self._panels(piece, math.prod(taps), depth) as (column, weights),
                self._slices(weights, depth) as (k0, part),
                self._loops("p", lines) as index,
            ):
                read = [p * cut.stride + t * cut.dilation for p, t, cut in zip(index, tap, cuts, strict=True)]
                a = Matrix("staged", _weighted(read, self.strides) + k0, cuts[line].stride * self.channels)
                c = Matrix("sums", _weighted(index, strides) + column, self.width)
                self._multiply(c, a, weights.at(k0, 0), rows, part, before=piece + k0)
        with self._loops("p", self.counts) as index:
            along = [first + p for first, p in zip(self.firsts, index, strict=True)]
            self._finish(along, Matrix("sums", _weighted(index, strides), 0))


class _Winograd(_Conv):
    """A row of the product is a tile of positions, and each point of the transform is one piece of it."""

    def __init__(self, kernel: Conv, schedule: ConvSchedule) -> None:
        super().__init__(kernel, schedule)
        self.transformed = [c for c, cut in enumerate(self.cuts) if cut.outputs > 1]
        self.pieces: int = schedule.points ** len(self.transformed)
        self.depth = self.cuts[self.line].segments * self.channels
        lanes = self.tile.lanes
        self.pitch = -(-(self.depth + -self.channels % lanes) // lanes) * lanes  # Of one point of one tile.
        self.capacity = math.prod(cut.tiles for cut in self.cuts)

    def _tile_stride(self, pitch: int) -> int:
        """An odd number of cache lines, so that the rows of a product fall in different cache sets."""
        line = 64 // self.dtype.itemsize
        return (-(-self.pieces * pitch // line) | 1) * line

    def _lay_out(self) -> None:
        super()._lay_out()
        self.function.scratch("points", self.dtype, self.capacity * self._tile_stride(self.pitch))
        self.function.scratch("products", self.dtype, self.capacity * self._tile_stride(self.width))
        self.function.scratch("sums", self.dtype, math.prod(cut.outputs for cut in self.cuts) * self.width)

    def _grid(self, pointer: str, start: Dim, side: int, pitch: int) -> str:
        return f"({offset(pointer, start)}, {', '.join(map(str, _strides([side] * len(self.transformed), pitch)))})"

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Dim, list[Dim]]]:
        """Yields each tile's row in the product, and its first position in the block."""
        self.function.line("tile = 0")
        with self._loops("t", self.counts) as index:
            yield variable("tile"), [t * cut.outputs for t, cut in zip(index, self.cuts, strict=True)]
            self.function.line("tile += 1")

    def _prepare(self) -> None:
        points, lanes, line = self.schedule.points, self.tile.lanes, self.cuts[self.line]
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
        rows = RowTiles(function, function.let("count", dims.product(self.counts)), self.tile.rows)
        outputs = self.cuts[self.transformed[0]].outputs
        self._share(rows.count)
        with (
            function.loop("point", 0, self.pieces) as point,
            self._panels(point, self.pieces, self.depth) as (column, weights),
            self._slices(weights, self.depth) as (k0, part),
        ):
            a = Matrix("points", point * self.pitch + k0, self._tile_stride(self.pitch))
            c = Matrix("products", point * self.width + column, self._tile_stride(self.width))
            self._multiply(c, a, weights.at(k0, 0), rows, part, before=k0)
        with self._tiles() as (tile, index):
            with function.loop("j", 0, self.columns, lanes) as j:
                source = self._grid("products", tile * self._tile_stride(self.width) + j, points, self.width)
                target = self._grid("sums", j, outputs, self.width)
                function.line(f"from_points({target}, {source}, {points}, {outputs}, {lanes})")
            sides = [cut.outputs for cut in self.cuts]
            with self._loops("p", sides) as within:
                along = [first + t + p for first, t, p in zip(self.firsts, index, within, strict=True)]
                self._finish(along, Matrix("sums", _weighted(within, _strides(sides, self.width)), 0))
