"""What every kind of conv kernel does: find its block of positions, stage that block's input, and run the epilogue.

A task is some columns of a block. A thread first stages the block's input in its scratch: computed once, padded, and
channels-last, whatever it was. The sums go on to the epilogue without leaving the cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from graphkiln.backends.cpu.access import crossing_loads
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.panels import Matrix, epilogue_lanes, lanes_along, staged_as
from graphkiln.backends.cpu.emit.turning import Span, Turned
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import TiledAxis, line_of
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import DType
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
        self.function = Function(kernel)
        self.values = Values(self.function)
        self.chunks = -(-dims.fixed(kernel.n.extent) // width)
        self.line = tiling.index(line_of(tiling))
        self.firsts: list[Dim] = []  # For each tiled axis, the block's first position,
        self.counts: list[Dim] = []  # and how many tiles it has.
        self.plain_line = self.line == len(tiling) - 1  # It is not cut into phases.
        self.few = dims.at_most(kernel.k.extent, _FEW_CHANNELS) and self.plain_line and not kernel.depthwise
        self.function.tag_scratch()
        self.tasks = self._place()
        self.spans = [tiled.span(count) for tiled, count in zip(tiling, self.counts, strict=True)]  # Of the input.

    def _place(self) -> Dim:
        """Finds the task's block and columns, and returns the number of tasks. An axis's blocks are of even size."""
        function = self.function
        totals = [dims.ceil_div(tiled.length, tiled.outputs) for tiled in self.tiling]
        counts = [dims.ceil_div(total, tiled.tiles) for total, tiled in zip(totals, self.tiling, strict=True)]
        # The outermost axis is cut, so that lines stay long.
        for c in [c for c, tiled in enumerate(self.tiling) if tiled.axis and tiled.tiles > 1][:1]:
            most = math.prod(tiled.tiles for tiled in self.tiling if tiled.axis) // _LEAST_TILES
            counts[c] *= function.cut(dims.minimum(totals[c] // counts[c], most))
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
        return dims.product(axis.extent for axis in grid)

    def lay_out(self, dtype: DType, pitch: int, spare: int = 0, least: int = 0) -> None:
        """A line is dense, so that neighbouring taps are one run. Two whole tiles, and `spare` positions, may be stored
        or read past its end."""
        spans, spare = [dims.fixed(tiled.span(tiled.tiles)) for tiled in self.tiling], max(spare, self.lanes * self.few)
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

    def stage(self, start: Dim, stop: Dim, through: tuple[Matrix, Callable[[Matrix], None]] | None = None) -> None:
        """The channels from `start` up to `stop`. They may go `through` a row, and a function that puts it in place."""
        kernel, function, values = self.kernel, self.function, self.values
        if self.few and not through:
            self._stage_along_lines()
            return
        channels, place = dims.fixed(kernel.k.extent), Matrix("place", self.dtype, 0, 0)
        row = through[0] if through else place
        lanes = min(self.lanes, 1 << (channels - 1).bit_length())
        lanes = lanes if kernel.depthwise else lanes_along(channels, lanes, row.dtype)
        target = row.at(0, dims.of(kernel.k) - start).address
        crossing = crossing_loads(kernel.source, kernel.k, kernel.inputs[-1]) if self.plain_line else []
        own = Span(kernel.k, start, stop, self.width if kernel.depthwise else channels)
        turned = Turned(values, crossing, own, self._inside_line()[1], self.lanes)  # What is channels-first.
        with self.loops("s", self.spans[:-1]) as outer:
            if turned.blocks:
                with function.block(f"if {self.locate_input(outer)}"):
                    turned.fill()
            with self.loops("u", self.spans[-1:]) as inner:
                header = f"if {self.locate_input(outer + inner)}"
                function.line(f"place = {offset('staged', weighted(outer + inner, self.strides))}")
                for inside, source in (True, kernel.source), (False, kernel.fill or const(0, kernel.source.dtype)):
                    with function.block(header if inside else "else"), values.nested():
                        values.hoist([source], [kernel.k])
                        with values.loop(kernel.k, start, stop, lanes, over=[source]):
                            if inside:
                                turned.read()
                            function.line(f"store({target}, {staged_as(values.tile(source), source.dtype, row.dtype)})")
                if through:
                    through[1](place)

    def locate_input(self, index: Sequence[Dim]) -> str:
        """Defines a position of the input, or without its last axis a line. Returns the test that it is inside."""
        axes = self.kernel.inputs[: None if len(index) == len(self.tiling) else -1]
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
        """For a stem. Its few channels would not fill the lanes, so those go along the line, and are interleaved."""
        kernel, function, values, lanes = self.kernel, self.function, self.values, self.lanes
        (first, line), source, channels = self._inside_line(), kernel.source, dims.fixed(kernel.k.extent)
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

    def finish(self, along: Sequence[Dim], sums: Matrix, product: str = "{}") -> None:
        """The epilogue of one position. `product` is what the sums stand for."""
        kernel, function, values = self.kernel, self.function, self.values
        self._locate(kernel.positions, along, [0] * len(kernel.positions))
        ragged = {kernel.positions[tiled.axis]: None for tiled in self.tiling if tiled.step * tiled.outputs > 1}
        lanes = epilogue_lanes(kernel.value, kernel.n, self.width, self.lanes)
        with ExitStack() as inside:
            if ragged:
                inside.enter_context(function.block("if " + " and ".join(f"{axis} < {axis.extent}" for axis in ragged)))
            values.hoist([kernel.value], [kernel.n])
            with values.loop(kernel.n, self.col0, self.col0 + self.columns, lanes, over=[kernel.value]):
                place = sums.at(0, dims.of(kernel.n) - self.col0).address
                values.define_product(kernel.value, product.format(f"load({place}, {lanes})"))
                values.store()

    def work(self, depth: int) -> Dim:
        kernel = self.kernel
        return dims.product(axis.extent for axis in (*kernel.axes, *kernel.positions, kernel.n)) * (depth + 16)
