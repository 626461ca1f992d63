"""Prints matmul kernels: a program takes a tile of the result, and all or a part of the depth."""

import math
from functools import partial

from graphkiln.backends.common import padded, volume
from graphkiln.backends.gpu.arithmetic import BYTES, Arithmetic
from graphkiln.backends.gpu.blocks import STEP, SectionLayout
from graphkiln.backends.gpu.emit.blocks import BlockDecoder
from graphkiln.backends.gpu.emit.operands import base, converted, loaded
from graphkiln.backends.gpu.emit.parts import Parts, function_for, launches
from graphkiln.backends.gpu.emit.values import Values, cast, pointer, type_name
from graphkiln.backends.gpu.size_classes import SizeClass, TiledSchedule
from graphkiln.backends.writer import enclosed, variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.ir.kernel import Conv, Matmul
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.quantized import FORMATS

_GROUP = 8  # Large tiles are numbered down this many rows first, so that those running together share their operands.
_LARGE_ROWS = 64


def correction(weights: int, shape: tuple[int, ...], column: Dim, mask: str) -> str:
    """What sums in `arithmetic.BYTES` lack. `shape` is that of the packed weights."""
    return f"tl.load({pointer(f'x{weights} + {math.prod(shape)}', INT32)} + {column}, {mask}, 0)"


def padded_matrix(kernel: Matmul | Conv, schedule: TiledSchedule) -> tuple[int, ...]:
    """The columns and the depth of packed weights, which are whole tiles of every size class."""
    columns, depth = max(tile.columns for tile in schedule.tiles), max(tile.depth for tile in schedule.tiles)
    return Sizes({}).shape((padded(kernel.n.extent, columns), padded(kernel.k.extent, depth)))


def block_layout(kernel: Matmul, schedule: TiledSchedule) -> SectionLayout:
    columns, panel = padded_matrix(kernel, schedule)[0], min(tile.columns for tile in schedule.tiles)
    return SectionLayout(FORMATS[kernel.format], dims.fixed(kernel.k.extent), columns, panel)


def emit_matmul(kernel: Matmul, schedule: TiledSchedule, arithmetic: Arithmetic) -> list[Emitted]:
    return launches(schedule, partial(_MatmulPrinter, kernel, schedule, arithmetic))


class _MatmulPrinter:
    def __init__(self, kernel: Matmul, schedule: TiledSchedule, arithmetic: Arithmetic, size: SizeClass) -> None:
        self.kernel, self.schedule, self.arithmetic, self.tile = kernel, schedule, arithmetic, size.tile
        self.function = function_for(kernel, size)
        self.values = Values(self.function)
        self.parts = Parts(self.values, size, arithmetic.sums)
        self.packed = kernel.params[kernel.b.param].packable and not kernel.format
        if self.packed:
            self.function.dtypes[kernel.b.param] = arithmetic.dtype
        self.results = (*kernel.axes, kernel.m, kernel.n)

    def multiply(self) -> Emitted:
        kernel = self.kernel
        programs = self._place((*self.parts.axes, *kernel.axes))
        if kernel.b.indirect:
            self.values.named(kernel.b.indirect)
        decoder = BlockDecoder(self.values, kernel.b, block_layout(kernel, self.schedule)) if kernel.format else None
        if decoder and self.tile.rows == 1:
            self._matvec(decoder)
        else:
            self._dots(decoder)
        self.parts.end(self._finish, total=self.results)
        return self.parts.launch(programs)

    def join(self) -> Emitted:
        programs = self._place(self.kernel.axes)
        self._start(self.tile.rows)
        with self.parts.each(total=self.results) as part:
            self.function.line(f"total += {part['total']}")
        self._finish()
        return self.parts.launch(programs)

    def _place(self, outer: tuple[Axis, ...]) -> Dim:
        """Finds this program's tile, and returns the number of programs."""
        kernel, function, rows, columns = self.kernel, self.function, self.tile.rows, self.tile.columns
        down = Axis("down", dims.ceil_div(kernel.m.extent, rows))
        across = Axis("across", dims.ceil_div(kernel.n.extent, columns))
        if rows < _LARGE_ROWS or dims.at_most(down.extent, _GROUP):
            function.split(function.program(), (*outer, across, down))
        else:
            function.split(function.program(), (*outer, Axis("tile", down.extent * across.extent)))
            band = enclosed(function.index(across.extent * _GROUP))
            function.line(f"top = tile // {band} * {_GROUP}")
            function.line(f"height = tl.minimum({function.index(down.extent)} - top, {_GROUP})")
            function.line(f"down, across = top + tile % {band} % height, tile % {band} // height")
        self.values.lay_out(kernel.m, f"{variable('down') * rows} + {function.arange(rows, '[:, None]')}")
        self.values.lay_out(kernel.n, f"across * {columns} + {function.arange(columns, '[None, :]')}")
        return volume((*outer, down, across))

    def _start(self, rows: int) -> None:
        self.function.line(f"total = tl.zeros(({rows}, {self.tile.columns}), {type_name(self.arithmetic.sums)})")

    def _steps(self) -> str:
        return f"range({self.parts.share(self.function.index(dims.ceil_div(self.kernel.k.extent, self.tile.depth)))})"

    def _dots(self, decoder: BlockDecoder | None) -> None:
        kernel, function, values, depth = self.kernel, self.function, self.values, self.tile.depth
        ragged = kernel.k.extent % depth != 0
        self._start(self.tile.rows)
        if decoder:
            function.line(f"j = tl.arange(0, {STEP})[:, None]")
        with function.block(f"for step in {self._steps()}"):
            values.lay_out(kernel.k, f"step * {depth} + {function.arange(depth, '[None, :]')}", ragged)
            function.line(f"a = {loaded(values, kernel.a, [kernel.m, kernel.k], self.arithmetic)}")
            if decoder:
                decoder.load("j")
                b = converted(decoder.value("j"), FLOAT32, self.arithmetic)
            else:
                positions = f"step * {depth} + {function.arange(depth, '[:, None]')}"
                values.lay_out(kernel.k, positions, masked=ragged and not self.packed)
                b = self._packed() if self.packed else loaded(values, kernel.b, [kernel.k, kernel.n], self.arithmetic)
            function.line(f"b = {b}")
            function.line(f"total = {self.arithmetic.dot('a', 'b', 'total')}")

    def _packed(self) -> str:
        depth = padded_matrix(self.kernel, self.schedule)[1]
        return f"tl.load({base(self.kernel.b.param, self.arithmetic)} + col * {depth} + k)"

    def _matvec(self, decoder: BlockDecoder) -> None:
        """A thread takes a step of a few columns, and sums it in float32. No sum crosses threads until the end."""
        kernel, function, values, steps = self.kernel, self.function, self.values, self.tile.depth // STEP
        ragged = kernel.k.extent % self.tile.depth != 0
        self._start(steps)
        with function.block(f"for stretch in {self._steps()}"):
            function.line(f"step = stretch * {steps} + {function.arange(steps, '[:, None]')}")
            with function.block(f"for first in tl.static_range(0, {STEP}, {decoder.run})"):
                decoder.load("first", f"step < {decoder.layout.steps}" if ragged else "")
                with function.block(f"for j in tl.static_range(first, first + {decoder.run})"):
                    values.lay_out(kernel.k, f"step * {STEP} + j", ragged)
                    function.line(f"a = {cast(values.load(kernel.a, [kernel.m, kernel.k]), kernel.a.dtype, FLOAT32)}")
                    function.line(f"total = tl.fma(a, {decoder.value('j')}, total)")
        function.line("total = tl.sum(total, 0, keep_dims=True)")

    def _finish(self) -> None:
        if self.arithmetic is BYTES:
            shape, mask = padded_matrix(self.kernel, self.schedule), self.values.mask([self.kernel.n])
            self.function.line(f"total += {correction(self.kernel.b.param, shape, variable('col'), mask)}")
        self.values.define_product(self.kernel.value, "total")
        self.values.store([self.kernel.m, self.kernel.n])
