"""Prints conv kernels: a program takes a block of positions and filters, and meets the taps in turn.

Each tap is a matrix product (implicit GEMM), or in a depthwise conv a multiply-add. The input is computed where it is
read, once for each tap. If that is costly, a launch before writes it to scratch.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from graphkiln.backends.common import padded, volume
from graphkiln.backends.gpu.arithmetic import BYTES, Arithmetic, multiplies_bytes
from graphkiln.backends.gpu.emit.function import Function
from graphkiln.backends.gpu.emit.matmul import correction
from graphkiln.backends.gpu.emit.values import Values, scratch_of, type_name
from graphkiln.backends.gpu.schedules import BlockSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.expr import Load, is_costly, walk
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

_STAGING = BlockSchedule(1024, 1)
_MAX_UNROLLED_TAPS = 9  # Of a depthwise conv. Their loads are in flight together, and each takes registers.


def packed_shape(kernel: Conv, block: BlockSchedule) -> tuple[int, ...]:
    """[group, n, tap, k], padded to whole blocks."""
    groups, n, k = volume(kernel.axes), padded(kernel.n.extent, block.columns), padded(kernel.k.extent, block.depth)
    return Sizes({}).shape((groups, n, math.prod(kernel.taps), k))


def emit_conv(kernel: Conv, block: BlockSchedule, arithmetic: Arithmetic) -> list[Emitted]:
    conv = _Conv(kernel, block, arithmetic)
    last = conv.depthwise() if kernel.depthwise else conv.dense()
    return [_Conv(kernel, _STAGING, arithmetic).stage(), last] if conv.staged else [last]


def _is_worth_staging(kernel: Conv) -> bool:
    """A load that is not along the channels is costly too where the arithmetic is cheap: depthwise, or in bytes."""
    exprs = [expr for expr in walk(kernel.source) if expr.axes]
    loads = (expr for expr in exprs if isinstance(expr, Load) and not expr.axes.isdisjoint(kernel.inputs))
    strided = any(dims.stride(load.offset, kernel.k) not in (0, 1) for load in loads)
    return any(map(is_costly, exprs)) or (strided and (kernel.depthwise or multiplies_bytes(kernel)))


class _Conv:
    def __init__(self, kernel: Conv, block: BlockSchedule, arithmetic: Arithmetic) -> None:
        self.kernel, self.block, self.arithmetic = kernel, block, arithmetic
        self.function = Function(kernel, block)
        self.values = Values(self.function)
        if not kernel.depthwise:
            self.function.dtypes[kernel.weights] = arithmetic.weights
        self.taps = [Axis(f"tap{number}", count) for number, count in enumerate(kernel.taps)]
        self.row = Axis("row", volume(kernel.positions))
        down, across = dims.ceil_div(self.row.extent, block.rows), dims.ceil_div(kernel.n.extent, block.columns)
        self.grid = (*kernel.axes, Axis("down", down), Axis("across", across))
        self.input_axes = (*kernel.inputs, *kernel.axes, kernel.k)
        self.staged = _is_worth_staging(kernel)
        self.scratch = scratch_of(kernel.source.dtype)
        self.scratch_bytes = volume(self.input_axes) * kernel.source.dtype.itemsize * self.staged

    def stage(self) -> Emitted:
        function, rows = self.function, self.block.rows
        self._spread("i", f"{function.program() * rows} + {function.arange(rows)}", self.input_axes)
        function.line(f"tl.store({self.scratch} + i, {self.values.operand(self.kernel.source)}, i_valid)")
        return function.finish(dims.ceil_div(volume(self.input_axes), rows), "input", self.scratch_bytes)

    def dense(self) -> Emitted:
        kernel, function, step = self.kernel, self.function, self.block.depth
        _, width, taps, depth = shape = packed_shape(kernel, self.block)
        part = Axis("part", depth // step)
        column = sum((variable(axis.name) * width for axis in kernel.axes), variable("col"))
        self._place()
        function.line(
            f"weights = x{kernel.weights} + ({column}) * {taps * depth} + {function.arange(step, '[:, None]')}"
        )
        with self.values.nested(), function.block(f"for step in range({taps * part.extent})"):
            function.split(variable("step"), [axis for axis in (*self.taps, part) if axis.extent != 1])
            self._find_inputs()
            self.values.lay_out(kernel.k, f"part * {step} + " * (part.extent != 1) + function.arange(step, "[None, :]"))
            self._read()
            function.line(f"total = {self.arithmetic.dot('a', f'tl.load(weights + step * {step})', 'total', True)}")
        if self.arithmetic is BYTES:
            function.line(f"total += {correction(kernel.weights, shape, column)}")
        return self._finish("")

    def depthwise(self) -> Emitted:
        """The weights stay as the graph has them, [*taps, channel], and nothing is rounded."""
        kernel, function, values = self.kernel, self.function, self.values
        self._place()
        values.lay_out(kernel.k, str(kernel.n))
        if not self.staged:
            values.hoist([kernel.source], kernel.inputs)
        taps = [tap for tap in self.taps if tap.extent != 1]
        with values.nested(), ExitStack() as loops:
            for number, tap in enumerate(taps):
                unrolled = dims.at_most(volume(tuple(taps[number:])), _MAX_UNROLLED_TAPS)
                loops.enter_context(function.block(f"for {tap} in {'tl.static_' * unrolled}range({tap.extent})"))
            self._find_inputs()
            self._read()
            function.line(f"b = tl.load(x{kernel.weights} + {function.index(_offset([*taps, kernel.k]))}, k_valid, 0)")
            integers = self.arithmetic is BYTES
            function.line("total += a.to(tl.int32) * b.to(tl.int32)" if integers else "total = tl.fma(a, b, total)")
        return self._finish("depthwise")

    def _spread(self, name: str, positions: str, axes: tuple[Axis, ...]) -> None:
        """Lays out one block over several axes, which share its mask."""
        self.values.lay_out(joint := Axis(name, volume(axes)), positions)
        self.function.split(dims.of(joint), axes)
        self.values.blocks |= {axis: self.values.blocks[joint] for axis in axes if axis.extent != 1}

    def _place(self) -> None:
        """Finds this program's block, and starts its sums."""
        kernel, function, rows, columns = self.kernel, self.function, self.block.rows, self.block.columns
        function.split(function.program(), self.grid)
        self._spread("row", f"down * {rows} + {function.arange(rows, '[:, None]')}", kernel.positions)
        self.values.lay_out(kernel.n, f"across * {columns} + {function.arange(columns, '[None, :]')}")
        function.line(f"total = tl.zeros(({rows}, {columns}), {type_name(self.arithmetic.sums)})")
        if kernel.fill:
            self.values.named(kernel.fill)

    def _find_inputs(self) -> None:
        """Where the present tap reads, and whether that is `inside` the input."""
        kernel, function = self.kernel, self.function
        for number, (axis, position, tap) in enumerate(zip(kernel.inputs, kernel.positions, self.taps, strict=True)):
            at = dims.of(position) * kernel.strides[number] - kernel.pads[number]
            at += dims.of(tap) * kernel.dilations[number] * (tap.extent != 1)
            function.line(f"{axis} = {function.index(at)}{' + row * 0' * (position.extent == 1)}")
        inside = (f"({axis} >= 0) & ({axis} < {function.index(axis.extent)})" for axis in kernel.inputs[1:])
        function.line(f"inside = row_valid & {' & '.join(inside)}")
        self.values.blocks |= dict.fromkeys(kernel.inputs, "inside")

    def _read(self) -> None:
        kernel, function, values = self.kernel, self.function, self.values
        fill = values.operand(kernel.fill) if kernel.fill else "0"
        if self.staged:
            place = f"{self.scratch} + {function.index(_offset(self.input_axes))}"
            function.line(f"a = tl.load({place}, inside & k_valid, {fill})")
        else:
            function.line(f"a = tl.where(inside & k_valid, {values.operand(kernel.source)}, {fill})")

    def _finish(self, variant: str) -> Emitted:
        self.values.define_product(self.kernel.value, "total")
        self.values.store([self.row, *self.kernel.positions, self.kernel.n])
        return self.function.finish(volume(self.grid), variant, self.scratch_bytes)


def _offset(axes: Sequence[Axis]) -> Dim:
    """In a dense array that has these axes."""
    return sum((dims.of(axis) * volume(tuple(axes[place + 1 :])) for place, axis in enumerate(axes)), 0)
