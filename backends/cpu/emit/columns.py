"""Prints the reductions down the columns of a wide matrix.

A pass down one strip of columns would take a line from every page. So a task keeps a total for each of many columns in
scratch, and reads a few rows at a time from left to right.
"""

from graphkiln.backends.cpu.emit.bounds import matters_if, narrowed
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.loops import blocks_of, loop_work, points_per_task
from graphkiln.backends.cpu.emit.names import applied, typed
from graphkiln.backends.cpu.emit.values import Values
from graphkiln.backends.cpu.schedules import ColumnSchedule
from graphkiln.backends.writer import enclosed
from graphkiln.ir import dims
from graphkiln.ir.expr import tested
from graphkiln.ir.kernel import MapReduce
from graphkiln.ir.ops import identity
from graphkiln.ir.plan.backend import Emitted


def emit_columns(kernel: MapReduce, schedule: ColumnSchedule) -> Emitted:
    (*outer, column), (row,), ((reduction,),) = kernel.axes, kernel.row, kernel.stages
    function, lanes = CpuFunction(kernel), schedule.lanes
    values, (chunks, span) = Values(function), blocks_of("chunk", column, schedule.columns)
    totals = offset(function.scratch("totals", reduction.dtype, span.most), dims.of(column) - span.start)
    tests = {test: tested(test) or 0 for test in matters_if(reduction) if column not in test.axes}
    first, last, inside = narrowed(row, tests)
    per_task = points_per_task(schedule.grain, dims.minimum(column.extent, span.most) * row.extent)
    with function.each_point([axis for axis in (*outer, chunks) if axis.extent != 1], per_task) as tasks:
        values.hoist([kernel.value], [column, row])
        with function.loop(column.name, span.start, span.stop, lanes):
            start = typed(identity(reduction.combine, reduction.dtype), reduction.dtype)
            function.line(f"store({totals}, fill({start}, {lanes}))")
        with (
            function.loop("top", first, last, schedule.rows) as top,
            values.loop(column, span.start, span.stop, lanes),
        ):
            function.line(f"total = load({totals}, {lanes})")
            with values.loop(row, top, dims.minimum(top + schedule.rows, last)), values.assuming(inside):
                function.line(f"total = {applied(reduction.combine, 'total', enclosed(values.tile(reduction.body)))}")
            function.line(f"store({totals}, total)")
        with values.loop(column, span.start, span.stop, lanes):
            values.define(reduction, f"load({totals}, {lanes})")
            values.store()
    return function.finish(tasks, loop_work(kernel))
