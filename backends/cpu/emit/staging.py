"""What every kind of conv kernel does: find its block of positions, stage that block's input, and run the epilogue.

A task is some columns of a block. A thread first stages the block's input in its scratch: computed once, padded, and
channels-last, whatever it was. The sums go on to the epilogue without leaving the cache.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from graphkiln.backends.common import volume
from graphkiln.backends.cpu.access import crossing_loads
from graphkiln.backends.cpu.emit.epilogue import finish_row
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.panels import Matrix, lanes_along, round_rows, staged_as
from graphkiln.backends.cpu.emit.transposing import Span, TransposedLoads
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.micro_kernels import Arithmetic
from graphkiln.backends.cpu.schedules import TiledAxis, line_of
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import FLOAT32, DType
from graphkiln.ir.expr import const
from graphkiln.ir.kernel import Conv

_FEW_CHANNELS = 4
_LEAST_TILES = 8  # In a block that is cut. With fewer, loading the weights takes longer than using them.


def weighted(positions: Sequence[Dim], strides: Sequence[int]) -> Dim:
    return sum((position * stride for position, stride in zip(positions, strides, strict=True)), 0)


def strides_of(lengths: Sequence[int], unit: int) -> list[int]:
    return [unit * math.prod(lengths[place + 1 :]) for place in range(len(lengths))]


class Block:
    """One task's block, `width` columns wide."""

    def __init__(self, kernel: Conv, tiling: Sequence[TiledAxis], width: int, lanes: int) -> None:
        self.kernel, self.tiling, self.width, self.lanes = kernel, tiling, width, lanes
        self.function = CpuFunction(kernel)
        self.values = Values(self.function)
        self.chunks = -(-dims.fixed(kernel.n.extent) // width)
        self.line = tiling.index(line_of(tiling))
        self.firsts: list[Dim] = []  # The block's first position along each tiled axis.
        self.counts: list[Dim] = []  # How many tiles it has along each.
        self.plain_line = self.line == len(tiling) - 1  # It is not cut into phases.
        self.is_stem = dims.at_most(kernel.k.extent, _FEW_CHANNELS) and self.plain_line and not kernel.depthwise
        self.function.tag_scratch()
        self.values.prepare_epilogue(kernel.value, lanes)
        self.tasks = self._place()
        self.spans = [tiled.span(count) for tiled, count in zip(tiling, self.counts, strict=True)]  # Of the input.

    def _place(self) -> Dim:
        """Finds the task's block and columns, and returns the number of tasks. An axis's blocks are of even size."""
        function = self.function
        totals = [dims.ceil_div(tiled.length, tiled.outputs) for tiled in self.tiling]
        counts = [dims.ceil_div(total, tiled.tiles) for total, tiled in zip(totals, self.tiling, strict=True)]
        # The outermost axis is cut, so that lines stay long.
        outermost = next((c for c, tiled in enumerate(self.tiling) if tiled.axis and tiled.tiles > 1), None)
        if outermost is not None:
            most = math.prod(tiled.tiles for tiled in self.tiling if tiled.axis) // _LEAST_TILES
            counts[outermost] *= function.cut(dims.minimum(totals[outermost] // counts[outermost], most))
        blocks = [Axis(f"block{c}", count) for c, count in enumerate(counts)]
        grid = (*self.kernel.axes, *(axis for axis in blocks if axis.extent != 1), Axis("chunk", self.chunks))
        function.split(variable("task"), grid)
        for c, (tiled, total, block) in enumerate(zip(self.tiling, totals, blocks, strict=True)):
            start, stop = function.share(f"tile{c}", block, total)
            self.firsts.append(function.let(f"first{c}", start * tiled.outputs))
            self.counts.append(1 if tiled.tiles == 1 else function.let(f"count{c}", stop - start))
        self.col0 = function.let("col0", variable("chunk") * self.width)
        whole, n = self.kernel.n.extent % self.width == 0, self.kernel.n.extent
        self.columns = self.width if whole else function.let("columns", dims.minimum(n - self.col0, self.width))
        return volume(grid)

    def lay_out(self, dtype: DType, pitch: int, spare: int = 0, least: int = 0) -> None:
        """Sets aside room for the staged input, of at least `least` elements.

        A line is dense, so neighbouring taps are one run. Two vectors and `spare` positions past its end may be used.
        """
        spans = [dims.fixed(tiled.span(tiled.tiles)) for tiled in self.tiling]
        if self.is_stem:
            spare = max(spare, self.lanes)
        line = ((spans.pop(self.line) + spare) * pitch // self.lanes + 3) * self.lanes
        self.strides, self.dtype = strides_of(spans, line), dtype
        self.strides.insert(self.line, pitch)
        self.function.scratch("staged", dtype, max(line * math.prod(spans), least))

    @contextmanager
    def loops(self, prefix: str, counts: Sequence[Dim]) -> Iterator[list[Dim]]:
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

    def stage(self, start: Dim, stop: Dim, rounding: Arithmetic | None = None) -> None:
        """Stages the channels from `start` up to `stop`. With a `rounding`, each position has scales of its own."""
        kernel, function, values = self.kernel, self.function, self.values
        if self.is_stem and not rounding:
            self._stage_along_lines()
            return
        channels = dims.fixed(kernel.k.extent)
        row = place = Matrix("place", self.dtype, 0, 0)
        if rounding:
            row = Matrix(function.scratch("unrounded", FLOAT32, channels + self.lanes), FLOAT32, 0, 0)
        lanes = min(self.lanes, 1 << (channels - 1).bit_length())
        lanes = lanes_along(math.gcd(channels, self.width) if kernel.depthwise else channels, lanes, row.dtype)
        target = row.at(0, dims.of(kernel.k) - start).address
        crossing = crossing_loads(kernel.source, kernel.k, kernel.inputs[-1]) if self.plain_line else []
        own = Span(kernel.k, start, stop, self.width if kernel.depthwise else channels)
        transposed = TransposedLoads(
            values, crossing, own, self._inside_line()[1], self.lanes
        )  # Of channels-first data.
        with self.loops("s", self.spans[:-1]) as outer:
            if transposed.blocks:
                with function.block(f"if {self.locate_input(outer)}"):
                    transposed.fill()
            with self.loops("u", self.spans[-1:]) as inner:
                header = f"if {self.locate_input(outer + inner)}"
                function.line(f"place = {offset('staged', weighted(outer + inner, self.strides))}")
                for inside, source in (True, kernel.source), (False, kernel.fill or const(0, kernel.source.dtype)):
                    with function.block(header if inside else "else"), values.nested():
                        values.hoist([source], [kernel.k])
                        with values.loop(kernel.k, start, stop, lanes, over=[source]):
                            if inside:
                                transposed.read()
                            function.line(f"store({target}, {staged_as(values.tile(source), source.dtype, row.dtype)})")
                if rounding:
                    round_rows(function, place, row, 1, 1, channels, rounding, self.lanes)

    def locate_input(self, index: Sequence[Dim]) -> str:
        """Defines a position of the input, or without its last axis a line. Returns the test that it is inside."""
        axes = self.kernel.inputs if len(index) == len(self.tiling) else self.kernel.inputs[:-1]
        along = [
            first * tiled.stride + at for first, tiled, at in zip(self.firsts, self.tiling, [*index, 0], strict=False)
        ]
        self._locate(axes, along, self.kernel.pads[: len(axes)])
        return " and ".join(f"0 <= {axis} < {axis.extent}" for axis in axes[1:]) or "True"

    def _inside_line(self) -> tuple[Dim, Span]:
        """Where a line of the block starts in the input, and the part of it that is no padding."""
        axis, tiled = self.kernel.inputs[-1], self.tiling[-1]
        first, most = self.firsts[-1] * tiled.stride - self.kernel.pads[-1], dims.fixed(tiled.span(tiled.tiles))
        return first, Span(axis, dims.maximum(first, 0), dims.minimum(first + self.spans[-1], axis.extent), most)

    def _stage_along_lines(self) -> None:
        """A stem's few channels would not fill the lanes. So the lanes go along the line, and are then interleaved."""
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.lanes
        first, line = self._inside_line()
        source, channels = kernel.source, dims.fixed(kernel.k.extent)
        fill = kernel.fill or const(0, source.dtype)
        function.scratch("parts", self.dtype, channels * lanes)
        with values.nested():
            function.line(f"padding = {staged_as(f'fill({values.operand(fill)}, {lanes})', source.dtype, self.dtype)}")

        def pad(start: Dim, stop: Dim) -> None:
            with function.loop("at", start * channels, stop * channels, lanes):
                function.line("store(place + at, padding)")

        with self.loops("s", self.spans[:-1]) as outer:
            header = f"if {self.locate_input(outer)} and {line.start} < {line.stop}"
            function.line(f"place, done = {offset('staged', weighted([*outer, 0], self.strides))}, 0")
            with function.block(header):
                pad(0, line.start - first)
                with values.loop(line.axis, line.start, line.stop, lanes, [source], [kernel.k], aligned=False):
                    with values.loop(kernel.k):
                        part = staged_as(values.tile(source), source.dtype, self.dtype)
                        function.line(f"store(parts + {dims.of(kernel.k) * lanes}, {part})")
                    place = offset("place", (dims.of(line.axis) - first) * channels)
                    function.line(f"store_interleaved({place}, parts, {channels}, {lanes})")
                function.line(f"done = {line.stop - first}")
            pad(variable("done"), self.spans[-1])

    @contextmanager
    def at_output(self, along: Sequence[Dim]) -> Iterator[None]:
        """Defines a position of the output. The block is skipped if a last tile or phase puts that past the end."""
        positions = self.kernel.positions
        self._locate(positions, along, [0] * len(positions))
        ragged = dict.fromkeys(positions[tiled.axis] for tiled in self.tiling if tiled.step * tiled.outputs > 1)
        inside = " and ".join(f"{axis} < {axis.extent}" for axis in ragged)
        with self.function.block(f"if {inside}") if ragged else nullcontext():
            yield

    def epilogue(self, sums: Matrix, product: str = "{}") -> None:
        """Finishes the present position. `product` is the format that makes the conv's result of the sums."""
        span = self.col0, self.col0 + self.columns
        finish_row(self.values, self.kernel, replace(sums, row_stride=self.width), span, self.lanes, product)

    def work(self, depth: int) -> Dim:
        kernel = self.kernel
        return volume((*kernel.axes, *kernel.positions, kernel.n)) * (depth + 16)
