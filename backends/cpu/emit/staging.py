"""What every kind of conv kernel does: find its block of positions, stage that block's input, and run the epilogue.

A task is some columns of a block. A thread first stages the block's input in its scratch: computed once, padded, and
channels-last, whatever it was. The sums go on to the epilogue without leaving the cache.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from graphkiln.backends.cpu.access import crossing_loads
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.panels import Matrix, lanes_along, staged_as
from graphkiln.backends.cpu.emit.turning import Span, Turned
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import TiledAxis, line_of
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import const
from graphkiln.ir.kernel import Conv


def weighted(positions: Sequence[Dim], strides: Sequence[int]) -> Dim:
    return sum((position * stride for position, stride in zip(positions, strides, strict=True)), 0)


def strides_of(lengths: Sequence[int], unit: int) -> list[int]:
    return [unit * math.prod(lengths[place + 1 :]) for place in range(len(lengths))]


def _if_inside(axes: Sequence[Axis]) -> str:
    return "if " + " and ".join(f"0 <= {axis} < {axis.extent}" for axis in axes)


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
        self.function.tag_scratch()
        self.tasks = self._place()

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

    def lay_out(self, dtype: DType, pitch: int, spare: int = 0, least: int = 0) -> None:
        """A line is dense, so that neighbouring taps are one run. Two whole tiles, and `spare` positions, may be stored
        or read past its end."""
        spans = [dims.fixed(tiled.span(tiled.tiles)) for tiled in self.tiling]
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
        channels, place = dims.fixed(kernel.k.extent), Matrix("place", self.dtype, 0, 0)
        row = through[0] if through else place
        lanes = min(self.lanes, 1 << (channels - 1).bit_length())
        lanes = lanes if kernel.depthwise else lanes_along(channels, lanes, row.dtype)
        target = row.at(0, dims.of(kernel.k) - start).address
        spans = [tiled.span(count) for tiled, count in zip(self.tiling, self.counts, strict=True)]
        starts = [first * tiled.stride for first, tiled in zip(self.firsts, self.tiling, strict=True)]
        turned = self._turned(Span(kernel.k, start, stop, self.width if kernel.depthwise else channels), starts, spans)
        with self.loops("s", spans[:-1]) as outer:
            if turned.blocks:
                self._locate(kernel.inputs[:-1], [*map(operator.add, starts, outer), 0], kernel.pads[:-1])
                with function.block(_if_inside(kernel.inputs[:-1])):
                    turned.fill()
            with self.loops("u", spans[-1:]) as inner:
                self._locate(kernel.inputs, list(map(operator.add, starts, outer + inner)), kernel.pads)
                function.line(f"place = {offset('staged', weighted(outer + inner, self.strides))}")
                for inside, source in (True, kernel.source), (False, kernel.fill or const(0, kernel.source.dtype)):
                    with function.block(_if_inside(kernel.inputs[1:]) if inside else "else"), values.nested():
                        values.hoist([source], [kernel.k])
                        with values.loop(kernel.k, start, stop, lanes, over=[] if turned.blocks else [source]):
                            if inside:
                                turned.read()
                            function.line(f"store({target}, {staged_as(values.tile(source), source.dtype, row.dtype)})")
                if through:
                    through[1](place)

    def _turned(self, channels: Span, starts: Sequence[Dim], spans: Sequence[Dim]) -> Turned:
        """What the source reads channels-first is transposed, a line at a time."""
        kernel, last, tiled = self.kernel, self.kernel.inputs[-1], self.tiling[-1]
        first, most = starts[-1] - kernel.pads[-1], dims.fixed(tiled.span(tiled.tiles))
        line = Span(last, dims.maximum(first, 0), dims.minimum(first + spans[-1], last.extent), most)
        loads = crossing_loads(kernel.source, kernel.k, last) if self.line == len(self.tiling) - 1 else []
        return Turned(self.values, loads, channels, line, self.lanes)

    def finish(self, along: Sequence[Dim], sums: Matrix, product: str = "{}") -> None:
        """The epilogue of one position. `product` is what the sums stand for."""
        kernel, function, values = self.kernel, self.function, self.values
        self._locate(kernel.positions, along, [0] * len(kernel.positions))
        ragged = {kernel.positions[tiled.axis]: None for tiled in self.tiling if tiled.step * tiled.outputs > 1}
        lanes = lanes_along(math.gcd(dims.fixed(kernel.n.extent), self.width), self.lanes, kernel.value.dtype)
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
