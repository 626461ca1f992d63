"""Prints the map kernels that work on two axes at once: transpositions, and results whose last axis is short."""

from graphkiln.backends.cpu.access import crossing_loads
from graphkiln.backends.cpu.emit.function import Function, offset
from graphkiln.backends.cpu.emit.loops import loop_work
from graphkiln.backends.cpu.emit.turning import Span, Turned
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import InterleavedSchedule, TurnedSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis
from graphkiln.ir.kernel import MapReduce
from graphkiln.ir.plan.backend import Emitted


def _blocks(name: str, axis: Axis, size: int) -> tuple[Axis, Span]:
    """An axis that counts blocks of `axis`, and the span of the present one."""
    blocks = Axis(name, 1 if dims.at_most(axis.extent, size) else dims.ceil_div(axis.extent, size))
    start = 0 if blocks.extent == 1 else variable(name) * size
    return blocks, Span(axis, start, dims.minimum(start + size, axis.extent), size)


def emit_turned(kernel: MapReduce, schedule: TurnedSchedule) -> Emitted:
    function, vector = Function(kernel), kernel.axes[-1]
    down, across = _blocks("down", schedule.across, schedule.rows)
    right, along = _blocks("right", vector, schedule.columns)
    values, outer = Values(function), [axis for axis in kernel.axes if axis not in (vector, schedule.across)]
    turned = Turned(values, crossing_loads(kernel.value, vector, schedule.across), along, across, schedule.lanes)
    block = dims.minimum(schedule.across.extent, schedule.rows) * dims.minimum(vector.extent, schedule.columns)
    grid = [axis for axis in (*outer, down, right) if axis.extent != 1]
    with function.each_point(grid, dims.maximum(schedule.grain // dims.maximum(block, 1), 1)) as tasks:
        turned.fill()
        with values.loop(across.axis, across.start, across.stop):
            values.hoist([kernel.value], [vector])
            with values.loop(vector, along.start, along.stop, schedule.lanes, over=[kernel.value]):
                turned.read()
                values.store()
    return function.finish(tasks, 2 * loop_work(kernel))


def emit_interleaved(kernel: MapReduce, schedule: InterleavedSchedule) -> Emitted:
    """The lanes go along the last axis but one, and a tile for each position of the last is shuffled into place."""
    function, (*outer, vector, last), lanes = Function(kernel), kernel.axes, schedule.lanes
    values, count, (chunk, span) = Values(function), dims.fixed(last.extent), _blocks("chunk", vector, schedule.grain)
    function.scratch("parts", kernel.value.dtype, count * lanes)
    per_task = dims.maximum(schedule.grain // dims.maximum(dims.minimum(vector.extent, span.most) * count, 1), 1)
    with function.each_point([axis for axis in (*outer, chunk) if axis.extent != 1], per_task) as tasks:
        values.hoist([kernel.value], [vector, last])
        with values.loop(vector, span.start, span.stop, lanes, over=[kernel.value], inner=[last]):
            assert values.lanes
            values.hoist([kernel.value], [last])
            with values.loop(last):
                function.line(f"store({offset('parts', dims.of(last) * lanes)}, {values.tile(kernel.value)})")
            place = offset("out", dims.substitute(kernel.offset, {last: 0}))
            function.line(f"store_interleaved({place}, parts, {count}, {lanes}{values.lanes.count})")
    return function.finish(tasks, loop_work(kernel))
