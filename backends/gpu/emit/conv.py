"""Prints conv kernels, as implicit GEMM: a program takes a block of positions and filters, and meets the taps in turn.

The input is computed where it is read, once for each tap. If that is costly, a launch before writes it to scratch.
"""

import math

from graphkiln.backends.common import padded, volume
from graphkiln.backends.gpu.emit.function import Function
from graphkiln.backends.gpu.emit.matmul import dot
from graphkiln.backends.gpu.emit.values import Values
from graphkiln.backends.gpu.schedules import BlockSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import FLOAT16, FLOAT32
from graphkiln.ir.expr import is_costly, walk
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

_STAGING = BlockSchedule(1024, 1)


def packed_shape(kernel: Conv, block: BlockSchedule) -> tuple[int, ...]:
    """[group, n, tap, k], padded to whole blocks."""
    groups, n, k = volume(kernel.axes), padded(kernel.n.extent, block.columns), padded(kernel.k.extent, block.depth)
    return Sizes({}).shape((groups, n, math.prod(kernel.taps), k))


def emit_conv(kernel: Conv, block: BlockSchedule, precision: str) -> list[Emitted]:
    staged = any(is_costly(expr) and expr.axes for expr in walk(kernel.source))
    return [*([_stage(kernel, precision)] if staged else []), _multiply(kernel, block, precision, staged)]


def _input_axes(kernel: Conv) -> tuple[Axis, ...]:
    return (*kernel.inputs, *kernel.axes, kernel.k)


def _begin(kernel: Conv, block: BlockSchedule, precision: str) -> tuple[Function, Values]:
    function = Function(kernel, block)
    function.dtypes[kernel.weights] = FLOAT16 if precision == "float16" else FLOAT32
    return function, Values(function)


def _spread(values: Values, name: str, positions: str, axes: tuple[Axis, ...]) -> None:
    """Lays out one block over several axes, which share its mask."""
    values.lay_out(joint := Axis(name, volume(axes)), positions)
    values.function.split(dims.of(joint), axes)
    values.blocks |= {axis: values.blocks[joint] for axis in axes if axis.extent != 1}


def _stage(kernel: Conv, precision: str) -> Emitted:
    (function, values), axes = _begin(kernel, _STAGING, precision), _input_axes(kernel)
    _spread(values, "i", f"{function.program() * _STAGING.rows} + {function.arange(_STAGING.rows)}", axes)
    function.line(f"tl.store(scratch + i, {values.operand(kernel.source)}, i_valid)")
    return function.finish(dims.ceil_div(volume(axes), _STAGING.rows), "input", volume(axes) * FLOAT32.itemsize)


def _multiply(kernel: Conv, block: BlockSchedule, precision: str, staged: bool) -> Emitted:
    function, values = _begin(kernel, block, precision)
    line, (_, width, taps, depth) = function.line, packed_shape(kernel, block)
    row, slices = Axis("row", volume(kernel.positions)), depth // block.depth
    grid = (*kernel.axes, Axis("down", dims.ceil_div(row.extent, block.rows)), Axis("across", width // block.columns))
    function.split(function.program(), grid)
    _spread(values, "row", f"down * {block.rows} + {function.arange(block.rows, '[:, None]')}", kernel.positions)
    values.lay_out(kernel.n, f"across * {block.columns} + {function.arange(block.columns, '[None, :]')}")
    column = sum((variable(axis.name) * width for axis in kernel.axes), variable("col"))
    line(f"weights = x{kernel.weights} + ({column}) * {taps * depth} + {function.arange(block.depth, '[:, None]')}")
    line(f"total = tl.zeros(({block.rows}, {block.columns}), tl.float32)")
    with values.nested(), function.block(f"for step in range({taps * slices})"):
        tap_axes = [Axis(f"tap{number}", count) for number, count in enumerate(kernel.taps)]
        function.split(variable("step"), [axis for axis in (*tap_axes, Axis("part", slices)) if axis.extent != 1])
        for number, (axis, position, tap) in enumerate(zip(kernel.inputs, kernel.positions, tap_axes, strict=True)):
            at = dims.of(position) * kernel.strides[number] - kernel.pads[number]
            at += dims.of(tap) * kernel.dilations[number] * (tap.extent != 1)
            line(f"{axis} = {function.index(at)}{' + row * 0' * (position.extent == 1)}")
        inside = (f"({axis} >= 0) & ({axis} < {function.index(axis.extent)})" for axis in kernel.inputs[1:])
        line(f"inside = row_valid & {' & '.join(inside)}")
        values.blocks |= dict.fromkeys(kernel.inputs, "inside")
        values.lay_out(kernel.k, f"part * {block.depth} + " * (slices != 1) + function.arange(block.depth, "[None, :]"))
        if staged:
            axes = _input_axes(kernel)
            offset = sum((dims.of(axis) * volume(axes[place + 1 :]) for place, axis in enumerate(axes)), 0)
            line(f"a = tl.load(scratch + {function.index(offset)}, inside & k_valid, 0)")
        else:
            line(f"a = tl.where(inside & k_valid, {values.operand(kernel.source)}, 0.0)")
        line(f"total = {dot('a', f'tl.load(weights + step * {block.depth})', 'total', precision)}")
    values.define_product(kernel.value, "total")
    values.store([row, *kernel.positions, kernel.n])
    return function.finish(volume(grid), scratch_bytes=volume(_input_axes(kernel)) * FLOAT32.itemsize * staged)
