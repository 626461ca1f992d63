"""The heuristics for kernels that are no anchor: which axis takes the lanes, and how many."""

from graphkiln.backends.common import accumulator_type, fitted, volume
from graphkiln.backends.cpu.access import crossing_loads, is_dense, is_near
from graphkiln.backends.cpu.flags import counted_flags, sought_flags
from graphkiln.backends.cpu.schedules import (
    ColumnSchedule,
    InterleavedSchedule,
    LoopSchedule,
    SlidingSchedule,
    SortSchedule,
    TransposedSchedule,
)
from graphkiln.backends.cpu.windows import sliding_window
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, stride
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Index, Load, Reduce, is_costly, walk
from graphkiln.ir.kernel import Loops, MapReduce, Sort, strided_accesses
from graphkiln.ir.plan.backend import Schedule
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Knobs

_GRAIN = 4096  # Elements. Claiming a task then costs a few percent of even the lightest kernel.
_SHORT, _LONGEST_INTERLEAVED = 4, 8
_LINE_LANES = 16  # The lines of a pool are often short.
_STREAMS, _MOST_STREAMS = 4, 32  # Rows that are read side by side.
_WIDE, _COLUMNS, _CACHED = 1024, 2048, 1 << 18  # Elements.
_BLOCK, _SIDE = 4096, 64  # Elements of a transposed block, which stays in the first-level cache.


def choose_loops(kernel: Loops, knobs: Knobs, target: Target) -> Schedule:
    grain = knobs.pick("grain", _GRAIN, (1 << 8, 1 << 10, 1 << 14, 1 << 16, 1 << 20))
    if isinstance(kernel, Sort):
        return SortSchedule(fitted(kernel.along.extent, 32), target.lanes(kernel.key.dtype), grain)
    if isinstance(kernel, MapReduce):
        if not kernel.row and not kernel.also and (schedule := _on_two_axes(kernel, target, grain)):
            return schedule
        if (window := sliding_window(kernel)) and knobs.pick("sliding", 1, (0, 1)):
            lanes = min(2 * target.lanes(window.reduction.dtype), _LINE_LANES)
            return SlidingSchedule(fitted(window.axis.extent, lanes), grain)
        candidates = [*kernel.row[-1:], *kernel.axes[-1:]]
    else:  # The row is taken in order.
        candidates = [axis for axis in kernel.axes[-1:] if stride(kernel.offset, axis) == 1]
    if not candidates:
        return LoopSchedule(None, 1, grain)

    best = min(candidates, key=lambda axis: (_is_short(axis), strided_accesses(kernel, axis)))
    vector = candidates[knobs.pick("axis", candidates.index(best), range(len(candidates)))]
    # Independent vectors hide latency, as long as they fit in the registers.
    costly = any(is_costly(expr) for expr in walk(kernel.value) if vector in expr.axes)
    light_fold = isinstance(kernel, MapReduce) and kernel.row and not costly
    gathers = any(not is_dense(stride(x.offset, vector)) for x in walk(kernel.value) if isinstance(x, Load))
    scatters = stride(kernel.offset, vector) not in (0, 1)
    contiguous_unroll = 4 if light_fold or _chases(kernel) else 2
    unroll = knobs.pick("unroll", 1 if gathers or scatters else contiguous_unroll, (1, 2, 4, 8))
    lanes = fitted(vector.extent, _register_lanes(kernel, vector, target) * unroll)
    if light_fold and not gathers and _folds_wide_columns(kernel, vector):
        return ColumnSchedule(_STREAMS, _COLUMNS, lanes, grain)
    return LoopSchedule(vector, lanes, grain)


def _folds_wide_columns(kernel: Loops, vector: Axis) -> bool:
    """Whether it is one reduction across the lanes, over more rows than the hardware follows, which are far apart."""
    if not isinstance(kernel, MapReduce) or len(kernel.row) > 1 or vector in kernel.row:
        return False
    (row,), (reduction, *others) = kernel.row, [each for stage in kernel.stages for each in stage]
    if others or kernel.stores_row or kernel.also or accumulator_type(reduction, row.extent, 1) != reduction.dtype:
        return False
    if vector not in reduction.axes or dims.at_most(volume(kernel.axes) * row.extent, _CACHED):
        return False
    return not dims.at_most(row.extent, _MOST_STREAMS) and not dims.at_most(vector.extent, _WIDE)


def _on_two_axes(kernel: MapReduce, target: Target, grain: int) -> Schedule | None:
    if len(kernel.axes) < 2:
        return None
    outer, (vector, last) = kernel.axes[:-1], kernel.axes[-2:]
    loads = [expr for expr in walk(kernel.value) if isinstance(expr, Load)]
    short = _is_short(last) or (dims.at_most(last.extent, _LONGEST_INTERLEAVED) and strided_accesses(kernel, last))
    if short and isinstance(last.extent, int) and last.extent and not _is_short(vector):
        gathered = [sum(not is_near(load.offset, axis) for load in loads) for axis in (vector, last)]
        if stride(kernel.offset, vector) == last.extent and (gathered[0] <= gathered[1] or last.extent < _SHORT):
            return InterleavedSchedule(fitted(vector.extent, _register_lanes(kernel, vector, target)), grain)
    across = max(reversed(outer), key=lambda axis: len(crossing_loads(kernel.value, last, axis)))
    if short or _is_short(across) or not crossing_loads(kernel.value, last, across):
        return None
    lanes = target.lanes(FLOAT32)
    rows = max(fitted(across.extent, _SIDE), lanes)
    return TransposedSchedule(across, rows, _BLOCK // rows, lanes, grain)


def _chases(kernel: Loops) -> bool:
    """Whether one gather waits for another, as in a binary search."""
    indirect = {expr for expr in walk(kernel.value) if isinstance(expr, Load) and expr.indirect}
    return any(not indirect.isdisjoint(walk(*load.operands)) for load in indirect)


def _is_short(axis: Axis) -> bool:
    return dims.at_most(axis.extent, _SHORT)


def _register_lanes(kernel: Loops, vector: Axis, target: Target) -> int:
    """Positions do not count: most are in bounds tests, which take no tile of int64."""
    reductions = [expr for expr in walk(kernel.value) if isinstance(expr, Reduce) and vector in kernel.row]
    flags = {each: found for each in reductions if (found := counted_flags(each) or sought_flags(each))}
    tiles = walk(kernel.value, *flags.values(), into=lambda expr: expr not in flags)
    dtypes = (expr.dtype for expr in tiles if vector in expr.axes and not isinstance(expr, Index))
    return min(target.lanes(dtype) for dtype in (FLOAT32, *dtypes))
