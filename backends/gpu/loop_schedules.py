"""How the kernels that are no anchor run on a GPU: the block that each program takes, and the tuner's options."""

from dataclasses import replace

from graphkiln.backends.common import volume
from graphkiln.backends.gpu.schedules import BlockSchedule, fitted
from graphkiln.ir import dims
from graphkiln.ir.kernel import Loops, Scatter, strided_accesses
from graphkiln.ir.plan.tuning import Knobs, powers_of_two

_BLOCK = 1024  # Elements in a program: 8 for each thread.
_MAX_RESIDENT_ROW = 4096  # A row up to this long stays in registers for all of a kernel's passes.
_WARPS = (2, 4, 8)


def choose(kernel: Loops, knobs: Knobs) -> BlockSchedule:
    block = _block(kernel)
    rows = knobs.pick("rows", block.rows, powers_of_two(block.rows // 4, block.rows * 4))
    return replace(block, rows=rows, warps=knobs.pick("warps", block.warps, _WARPS))


def _block(kernel: Loops) -> BlockSchedule:
    points, length = volume(kernel.axes), volume(kernel.row)
    if not kernel.row or isinstance(kernel, Scatter):
        return BlockSchedule(fitted(points * length, _BLOCK), 1)
    if kernel.axes and strided_accesses(kernel, kernel.axes[-1]) < strided_accesses(kernel, kernel.row[-1]):
        rows = fitted(points, 64)  # Neighbouring threads take neighbouring columns.
        return BlockSchedule(rows, fitted(length, _BLOCK // rows))
    resident = dims.at_most(length, _MAX_RESIDENT_ROW)
    columns = fitted(
        length, _MAX_RESIDENT_ROW if resident else _BLOCK if isinstance(length, int) or points == 1 else 256
    )
    return BlockSchedule(fitted(points, max(_BLOCK // columns, 1)), columns, warps=4 if columns <= _BLOCK else 8)
