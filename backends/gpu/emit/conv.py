"""Prints conv kernels: a program takes a block of positions and filters, and meets the taps in turn.

Each tap is a matrix product (implicit GEMM), or in a depthwise conv a multiply-add. The input is computed where it is
read, once for each tap. If that is costly, a launch before writes it to scratch.
"""

import math
from contextlib import ExitStack
from functools import partial

from graphkiln.backends.common import padded, volume
from graphkiln.backends.gpu.arithmetic import BYTES, Arithmetic, multiplies_bytes, multiplies_halves
from graphkiln.backends.gpu.emit.function import GpuFunction
from graphkiln.backends.gpu.emit.matmul import correction, padded_matrix
from graphkiln.backends.gpu.emit.operands import base, converted
from graphkiln.backends.gpu.emit.parts import Parts, dense, function_for, launches
from graphkiln.backends.gpu.emit.values import Values, scratch_of, type_name
from graphkiln.backends.gpu.size_classes import SizeClass, Tile, TiledSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import kind
from graphkiln.ir.expr import Apply, Expr, Load, is_costly, walk
from graphkiln.ir.kernel import Conv
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.backend import Emitted

_STAGING = Tile(1024, 1)
_LINE = 128  # Bytes in a line of the GPU's caches.
_MAX_UNROLLED_TAPS = 9  # Of a depthwise conv. Their loads are in flight together, and each takes registers.


def packed_shape(kernel: Conv, schedule: TiledSchedule) -> tuple[int, ...]:
    """[group, n, tap, k], padded to whole tiles."""
    columns, depth = padded_matrix(kernel, schedule)
    return dims.fixed(volume(kernel.axes)), columns, math.prod(kernel.taps), depth


def emit_conv(kernel: Conv, schedule: TiledSchedule | Tile, arithmetic: Arithmetic) -> list[Emitted]:
    staging = [_Conv(kernel, arithmetic, GpuFunction(kernel, _STAGING)).stage()] if _is_worth_staging(kernel) else []
    if isinstance(schedule, Tile):
        return [*staging, _Conv(kernel, arithmetic, GpuFunction(kernel, schedule)).depthwise()]
    return [*staging, *launches(schedule, partial(_Dense, kernel, arithmetic, packed_shape(kernel, schedule)))]


def _is_worth_staging(kernel: Conv) -> bool:
    """A load that is not along the channels is costly too where the arithmetic is cheap: depthwise, or in bytes."""
    exprs = [expr for expr in walk(kernel.source) if expr.axes]
    loads = (expr for expr in exprs if isinstance(expr, Load) and not expr.axes.isdisjoint(kernel.inputs))
    strided = any(dims.stride(load.offset, kernel.k) not in (0, 1) for load in loads)
    return any(map(is_costly, exprs)) or (strided and (kernel.depthwise or multiplies_bytes(kernel)))


def _unwidened(source: Expr) -> Expr:
    match source:
        case Apply(op=Op.CAST, args=(narrow,)) if kind(narrow.dtype) == "s":
            return narrow
    return source


class _Conv:
    def __init__(self, kernel: Conv, arithmetic: Arithmetic, function: GpuFunction) -> None:
        self.kernel, self.arithmetic, self.function = kernel, arithmetic, function
        self.block = block = function.schedule
        self.values = Values(self.function)
        self.source = _unwidened(kernel.source) if multiplies_halves(kernel) else kernel.source
        self.taps = [Axis(f"tap{number}", count) for number, count in enumerate(kernel.taps)]
        self.row = Axis("row", volume(kernel.positions))
        down, across = dims.ceil_div(self.row.extent, block.rows), dims.ceil_div(kernel.n.extent, block.columns)
        self.grid = (*kernel.axes, Axis("down", down), Axis("across", across))
        self.input_axes = (*kernel.inputs, *kernel.axes, kernel.k)
        self.staged = _is_worth_staging(kernel)
        self.scratch = scratch_of(self.source.dtype)
        self.scratch_bytes = volume(self.input_axes) * self.source.dtype.itemsize if self.staged else 0

    def stage(self) -> Emitted:
        function, rows = self.function, self.block.rows
        self._spread("i", f"{function.program() * rows} + {function.arange(rows)}", self.input_axes)
        function.line(f"tl.store({self.scratch} + i, {self.values.operand(self.source)}, i_valid)")
        return function.finish(dims.ceil_div(volume(self.input_axes), rows), "input", self.scratch_bytes)

    def depthwise(self) -> Emitted:
        """The weights stay as the graph has them, [*taps, channel], and nothing is rounded."""
        kernel, function, values = self.kernel, self.function, self.values
        programs = self._place()
        values.lay_out(kernel.k, str(kernel.n))
        if not self.staged:
            values.hoist([kernel.source], kernel.inputs)
        taps = [tap for tap in self.taps if tap.extent != 1]
        with values.nested(), ExitStack() as loops:
            for number, tap in enumerate(taps):
                counter = "tl.static_range" if dims.at_most(volume(taps[number:]), _MAX_UNROLLED_TAPS) else "range"
                loops.enter_context(function.block(f"for {tap} in {counter}({tap.extent})"))
            self._find_inputs()
            self._read()
            function.line(f"b = tl.load(x{kernel.weights} + {function.index(dense([*taps, kernel.k]))}, k_valid, 0)")
            integers = self.arithmetic is BYTES
            function.line("total += a.to(tl.int32) * b.to(tl.int32)" if integers else "total = tl.fma(a, b, total)")
        self._finish()
        return function.finish(programs, "depthwise", self.scratch_bytes)

    def _spread(self, name: str, positions: str, axes: tuple[Axis, ...]) -> None:
        """Lays out one block over several axes, which share its mask."""
        joint = Axis(name, volume(axes))
        self.values.lay_out(joint, positions)
        self.function.split(dims.of(joint), axes)
        self.values.blocks |= {axis: self.values.blocks[joint] for axis in axes if axis.extent != 1}

    def _place(self, parts: tuple[Axis, ...] = ()) -> Dim:
        """Finds this program's block, starts its sums, and returns the number of programs."""
        kernel, function, rows, columns = self.kernel, self.function, self.block.rows, self.block.columns
        function.split(function.program(), (*parts, *self.grid))
        self._spread("row", f"down * {rows} + {function.arange(rows, '[:, None]')}", kernel.positions)
        self.values.lay_out(kernel.n, f"across * {columns} + {function.arange(columns, '[None, :]')}")
        function.line(f"total = tl.zeros(({rows}, {columns}), {type_name(self.arithmetic.sums)})")
        if kernel.fill:
            self.values.named(kernel.fill)
        return volume((*parts, *self.grid))

    def _find_inputs(self) -> None:
        """Where the present tap reads, and whether that is `inside` the input."""
        kernel, function = self.kernel, self.function
        for number, (axis, position, tap) in enumerate(zip(kernel.inputs, kernel.positions, self.taps, strict=True)):
            at = dims.of(position) * kernel.strides[number] - kernel.pads[number]
            at += dims.of(tap) * kernel.dilations[number] if tap.extent != 1 else 0
            function.line(f"{axis} = {function.index(at)}{' + row * 0' if position.extent == 1 else ''}")
        inside = (f"({axis} >= 0) & ({axis} < {function.index(axis.extent)})" for axis in kernel.inputs[1:])
        function.line(f"inside = row_valid & {' & '.join(inside)}")
        self.values.blocks |= dict.fromkeys(kernel.inputs, "inside")

    def _read(self) -> None:
        kernel, function, values = self.kernel, self.function, self.values
        fill = values.operand(kernel.fill) if kernel.fill else "0"
        if self.staged:
            place = f"{self.scratch} + {function.index(dense(self.input_axes))}"
            function.line(f"a = tl.load({place}, inside & k_valid, {fill})")
        else:
            function.line(f"a = tl.where(inside & k_valid, {values.operand(self.source)}, {fill})")

    def _finish(self) -> None:
        self.values.define_product(self.kernel.value, "total")
        self.values.store([self.row, *self.kernel.positions, self.kernel.n])


class _Dense(_Conv):
    """The parts of its sums lie in scratch after the staged input."""

    def __init__(self, kernel: Conv, arithmetic: Arithmetic, shape: tuple[int, ...], size: SizeClass) -> None:
        super().__init__(kernel, arithmetic, function_for(kernel, size))
        self.shape, self.step = shape, size.tile.depth
        self.function.dtypes[kernel.weights] = arithmetic.dtype
        self.parts = Parts(self.values, size, arithmetic.sums, padded(self.scratch_bytes, _LINE) // 4)
        self.results = (*kernel.axes, self.row, kernel.n)
        self.column = sum((variable(axis.name) * shape[1] for axis in kernel.axes), variable("col"))

    def multiply(self) -> Emitted:
        kernel, function, step = self.kernel, self.function, self.step
        *_, taps, depth = self.shape
        piece = Axis("piece", depth // step)
        programs = self._place(self.parts.axes)
        first = f"{base(kernel.weights, self.arithmetic)} + ({self.column}) * {taps * depth}"
        function.line(f"weights = {first} + {function.arange(step, '[:, None]')}")
        with self.values.nested(), function.block(f"for step in range({self.parts.share(str(taps * piece.extent))})"):
            function.split(variable("step"), [axis for axis in (*self.taps, piece) if axis.extent != 1])
            self._find_inputs()
            start = "" if piece.extent == 1 else f"piece * {step} + "
            self.values.lay_out(kernel.k, start + function.arange(step, "[None, :]"))
            self._read()
            a, b = converted("a", self.source.dtype, self.arithmetic), f"tl.load(weights + step * {step})"
            function.line(f"total = {self.arithmetic.dot(a, b, 'total')}")
        self.parts.end(self._finish, total=self.results)
        return self.parts.launch(programs)

    def join(self) -> Emitted:
        programs = self._place()
        with self.parts.each(total=self.results) as part:
            self.function.line(f"total += {part['total']}")
        self._finish()
        return self.parts.launch(programs)

    def _finish(self) -> None:
        if self.arithmetic is BYTES:
            mask = self.values.mask([self.kernel.n])
            self.function.line(f"total += {correction(self.kernel.weights, self.shape, self.column, mask)}")
        super()._finish()
