"""The heuristics that choose a schedule for each kind of kernel.

Every block compiles without spills, and fits in the 99 KB of shared memory that the smallest supported GPU has.
"""

from graphkiln.ir import dims
from graphkiln.ir.backend import BlockSchedule, GpuMatmulSchedule, Schedule
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.kernel import Attention, Kernel, Loops, Matmul, Scatter, strided_accesses

MIN_DOT = 16  # The least side of a tl.dot.
_BLOCK = 1024  # Elements in a program: 8 for each thread.
_MAX_RESIDENT_ROW = 4096  # A row up to this long stays in registers for all of a kernel's passes.
_PROGRAMS = 128  # About what it takes to occupy a large GPU.


def choose(kernel: Kernel) -> Schedule:
    match kernel:
        case Matmul():
            return _matmul(kernel)
        case Attention():
            return _attention(kernel)
    return _loops(kernel)


def fitted(length: Dim, most: int, least: int = 1) -> int:
    """The smallest power of two that covers `length`, within limits."""
    while most > least and dims.at_most(length, most // 2):
        most //= 2
    return most


def _matmul(kernel: Matmul) -> GpuMatmulSchedule:
    n, k = kernel.n.extent, kernel.k.extent
    columns, depth = fitted(n, 64, MIN_DOT), fitted(k, 32, MIN_DOT)
    splits = 1
    if not kernel.axes and isinstance(n, int):  # Each split should still take several steps.
        splits = max(min(_PROGRAMS // -(-n // columns), k // (4 * depth) if isinstance(k, int) else 8), 1)
    tall = BlockSchedule(rows=128, columns=columns, depth=depth, warps=8, stages=3)
    return GpuMatmulSchedule(
        tall, BlockSchedule(MIN_DOT, columns, depth, stages=3), thin_rows=32, splits=splits, group=8
    )


def _attention(kernel: Attention) -> BlockSchedule:
    depth, channels = kernel.depth.extent, kernel.channel.extent
    # Rows of other lengths are loaded one element at a time, and each element's address takes registers.
    side = 64 if depth % MIN_DOT == channels % MIN_DOT == 0 else 32
    return BlockSchedule(
        64, side // 2, fitted(depth, side, MIN_DOT), stages=2, channels=fitted(channels, side, MIN_DOT)
    )


def _loops(kernel: Loops) -> BlockSchedule:
    points, length = _size(kernel.axes), _size(kernel.row)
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


def _size(axes: tuple[Axis, ...]) -> Dim:
    return dims.product(axis.extent for axis in axes)
