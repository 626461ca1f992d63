"""How the kernels that are no anchor run on a GPU: the block that each program takes, and the tuner's options."""

from dataclasses import dataclass

from graphkiln.backends.common import fitted, volume
from graphkiln.backends.gpu.size_classes import Tile
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.kernel import Loops, MapReduce, Scatter, Sort, strided_accesses
from graphkiln.ir.plan.tuning import Knobs, powers_of_two

_BLOCK, _SMALL_BLOCK = 1024, 512  # Elements in a program. The second is for work that may be too little for the first.
_WARP_ELEMENTS = 256  # 8 for each thread.
_MAX_RESIDENT_ROW = 4096  # A row up to this long stays in registers for all of a kernel's passes.
_WARPS = (2, 4, 8)
_PROGRAMS_EACH = 4  # On each multiprocessor, so that enough loads are in flight to use the memory's bandwidth.
_MIN_PARTS = _MIN_STEPS = 4  # Fewer parts of a row, or fewer blocks in each, would not repay another launch.
_RUN = 64  # A sort starts by comparing all pairs within runs of this length.


@dataclass(frozen=True)
class LoopSchedule(Tile):
    """At the sizes at which `is_split` is 1, each row is cut in `parts`, which have a program each."""

    parts: Dim = 1
    is_split: Dim = 0


def choose(kernel: Loops, knobs: Knobs, multiprocessors: int) -> LoopSchedule:
    rows, columns = _block(kernel, multiprocessors)
    warps = knobs.pick("warps", min(max(rows * columns // _WARP_ELEMENTS, 2), 8), _WARPS)
    if isinstance(kernel, Sort):
        return LoopSchedule(rows, columns, warps=warps)
    rows = knobs.pick("rows", rows, powers_of_two(rows // 4, rows * 4))
    if not _may_split(kernel, rows, columns, multiprocessors):
        return LoopSchedule(rows, columns, warps=warps)
    programs = multiprocessors * knobs.pick("programs_each", _PROGRAMS_EACH, (8, 16))
    blocks, steps = dims.ceil_div(volume(kernel.axes), rows), dims.ceil_div(volume(kernel.row), columns)
    parts = dims.minimum(programs // dims.maximum(blocks, 1), steps // _MIN_STEPS)
    return LoopSchedule(rows, columns, warps=warps, parts=parts, is_split=dims.is_at_least(parts, _MIN_PARTS))


def _block(kernel: Loops, multiprocessors: int) -> tuple[int, int]:
    points, length = volume(kernel.axes), volume(kernel.row)
    if isinstance(kernel, Sort):
        columns = fitted(length, _RUN)
        return fitted(points, min((_RUN // columns) ** 2, _SMALL_BLOCK // columns)), columns
    elements = _BLOCK if dims.at_most(_BLOCK * multiprocessors, points * length) else _SMALL_BLOCK
    if not kernel.row or isinstance(kernel, Scatter):
        return fitted(points * length, elements), 1
    if kernel.axes and strided_accesses(kernel, kernel.axes[-1]) < strided_accesses(kernel, kernel.row[-1]):
        rows = fitted(points, 64 if dims.at_most(64 * multiprocessors, points) else 32)  # Across the threads.
        return rows, fitted(length, _BLOCK // rows)
    if dims.at_most(length, _MAX_RESIDENT_ROW):
        columns = fitted(length, _MAX_RESIDENT_ROW)
    else:
        columns = _BLOCK if isinstance(length, int) or points == 1 else 256
    return fitted(points, max(elements // columns, 1)), columns


def _may_split(kernel: Loops, rows: int, columns: int, multiprocessors: int) -> bool:
    """Whether at some sizes its rows are long, and too few to occupy the GPU."""
    if isinstance(kernel, Scatter) or (isinstance(kernel, MapReduce) and not kernel.stages):
        return False
    points, length, shortest = volume(kernel.axes), volume(kernel.row), _MIN_PARTS * _MIN_STEPS * columns
    fewest = shortest if length != 0 and points % length == 0 else points  # Square scores have a row for each key.
    return not dims.at_most(length + 1, shortest) and not dims.at_most(rows * multiprocessors + 1, fewest)
