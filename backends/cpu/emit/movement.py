"""Prints the map kernels that work on two axes at once: transpositions, and results whose last axis is short."""

from graphkiln.backends.cpu.access import crossing_loads
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.loops import blocks_of, loop_work, points_per_task
from graphkiln.backends.cpu.emit.transposing import TransposedLoads
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import InterleavedSchedule, TransposedSchedule
from graphkiln.ir import dims
from graphkiln.ir.kernel import MapReduce
from graphkiln.ir.plan.backend import Emitted


def emit_transposed(kernel: MapReduce, schedule: TransposedSchedule) -> Emitted:
    function, vector = CpuFunction(kernel), kernel.axes[-1]
    down, across = blocks_of("down", schedule.across, schedule.rows)
    right, along = blocks_of("right", vector, schedule.columns)
    values, outer = Values(function), [axis for axis in kernel.axes if axis not in (vector, schedule.across)]
    crossing = crossing_loads(kernel.value, vector, schedule.across)
    transposed = TransposedLoads(values, crossing, along, across, schedule.lanes)
    block = dims.minimum(schedule.across.extent, schedule.rows) * dims.minimum(vector.extent, schedule.columns)
    grid = [axis for axis in (*outer, down, right) if axis.extent != 1]
    with function.each_point(grid, points_per_task(schedule.grain, block)) as tasks:
        transposed.fill()
        with values.loop(across.axis, across.start, across.stop):
            values.hoist([kernel.value], [vector])
            with values.loop(vector, along.start, along.stop, schedule.lanes, over=[kernel.value]):
                transposed.read()
                values.store()
    return function.finish(tasks, 2 * loop_work(kernel))


def emit_interleaved(kernel: MapReduce, schedule: InterleavedSchedule) -> Emitted:
    """The lanes go along the last axis but one, and a tile for each position of the last is shuffled into place."""
    *outer, vector, last = kernel.axes
    function, lanes, count = CpuFunction(kernel), schedule.lanes, dims.fixed(last.extent)
    values = Values(function)
    chunk, span = blocks_of("chunk", vector, schedule.grain)
    function.scratch("parts", kernel.value.dtype, count * lanes)
    per_task = points_per_task(schedule.grain, dims.minimum(vector.extent, span.most) * count)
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
