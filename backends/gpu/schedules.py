"""How each kind of kernel runs on a GPU: the schedules, the heuristics that choose them, and the tuner's options.

The defaults are sized for the registers of sm_80 and the 99 KB of shared memory of sm_86. codegen.py has remedies for
when what is fused in takes more.
"""

from dataclasses import dataclass, replace

from graphkiln.backends.common import padded, volume
from graphkiln.backends.gpu.arithmetic import multiplies_bytes
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.kernel import Attention, Conv, Matmul
from graphkiln.ir.plan.backend import Schedule
from graphkiln.ir.plan.tuning import Knobs, powers_of_two

MIN_DOT = 16  # The least side of a tl.dot.
_MIN_BYTE_DEPTH = 32  # Of a tl.dot of bytes.
_BLOCK = 1024  # Elements in a program: 8 for each thread.
_WARPS, _STAGES = (2, 4, 8), (1, 2, 3, 4)
_PROGRAMS = 128  # About what it takes to occupy a large GPU.


@dataclass(frozen=True)
class BlockSchedule:
    """How a kernel runs on a GPU: each program takes a block of `rows` by `columns`."""

    rows: int  # Parallel points, rows of a product, or queries.
    columns: int  # Positions of the row, columns of a product, or keys.
    depth: int = 0  # Of a product, in one step.
    warps: int = 4
    stages: int = 1  # Of the pipeline that loads ahead.
    channels: int = 0  # Of attention's values. Wider ones take several programs, which each compute the scores.


@dataclass(frozen=True)
class GpuMatmulSchedule:
    """A product of up to `thin_rows` rows has few blocks, so it takes smaller ones, and cuts its depth in `splits`."""

    tall: BlockSchedule
    thin: BlockSchedule
    thin_rows: int
    splits: int
    group: int  # Blocks are numbered down this many rows first, so that those running together share their operands.


def choose(kernel: Matmul | Conv | Attention, knobs: Knobs) -> Schedule:
    match kernel:
        case Matmul():
            return _matmul(kernel, knobs)
        case Conv():
            return _depthwise(kernel, knobs) if kernel.depthwise else _conv(kernel, knobs)
        case Attention():
            return _attention(kernel, knobs)


def fitted(length: Dim, most: int, least: int = 1) -> int:
    """The smallest power of two that covers `length`, within limits."""
    while most > least and dims.at_most(length, most // 2):
        most //= 2
    return most


def _depth(kernel: Matmul | Conv, knobs: Knobs) -> int:
    k, least, usual = kernel.k.extent, MIN_DOT, 32
    if multiplies_bytes(kernel):  # In rows of other lengths they are loaded one at a time, each into a register.
        least, usual = _MIN_BYTE_DEPTH, 64 if k % 16 == 0 else 32
    return knobs.pick("depth", fitted(k, usual, least), powers_of_two(least, fitted(k, 8 * least)))


def _matmul(kernel: Matmul, knobs: Knobs) -> GpuMatmulSchedule:
    n, k = kernel.n.extent, kernel.k.extent
    columns = knobs.pick("columns", fitted(n, 64, MIN_DOT), powers_of_two(MIN_DOT, fitted(n, 256)))
    depth = _depth(kernel, knobs)
    splits = 1
    if not kernel.axes and isinstance(n, int):  # Each split should still take several steps.
        splits = max(min(_PROGRAMS // -(-n // columns), k // (4 * depth) if isinstance(k, int) else 8), 1)
        splits = knobs.pick("splits", splits, powers_of_two(1, 16))
    rows, stages = knobs.pick("rows", 128, (32, 64, 256)), knobs.pick("stages", 3, _STAGES)
    tall = BlockSchedule(rows, columns, depth, knobs.pick("warps", 8, _WARPS), stages)
    return GpuMatmulSchedule(tall, replace(tall, rows=MIN_DOT, warps=4), thin_rows=32, splits=splits, group=8)


def _conv(kernel: Conv, knobs: Knobs) -> BlockSchedule:
    n = kernel.n.extent
    return BlockSchedule(
        rows=knobs.pick("rows", 64, (16, 32, 128, 256)),
        columns=knobs.pick("columns", fitted(n, 64, MIN_DOT), powers_of_two(MIN_DOT, fitted(n, 256))),
        depth=_depth(kernel, knobs),
        warps=knobs.pick("warps", 4, _WARPS),
        stages=knobs.pick("stages", 3, _STAGES),
    )


def _depthwise(kernel: Conv, knobs: Knobs) -> BlockSchedule:
    """Neighbouring threads take neighbouring channels. A block is only 32 wide where 64 would leave more lanes idle."""
    n = kernel.n.extent
    columns = fitted(n, 64 if padded(n, 64) == padded(n, 32) else 32)
    columns = knobs.pick("columns", columns, powers_of_two(fitted(n, 16), fitted(n, 128)))
    elements = _BLOCK if n % 4 == 0 else _BLOCK // 4  # Loaded one at a time, each has an address in registers.
    rows = fitted(volume(kernel.positions), elements // columns)
    rows = knobs.pick("rows", rows, powers_of_two(max(rows // 4, 1), rows * 2))
    return BlockSchedule(rows, columns, warps=knobs.pick("warps", 4, _WARPS))


def _attention(kernel: Attention, knobs: Knobs) -> BlockSchedule:
    depth, channels = kernel.depth.extent, kernel.channel.extent
    # Rows of other lengths are loaded one element at a time, and each element's address takes registers.
    side = 64 if depth % MIN_DOT == channels % MIN_DOT == 0 else 32
    return BlockSchedule(
        rows=knobs.pick("queries", 32 if kernel.v.indirect else 64, (16, 32, 64, 128)),  # A slot takes registers too.
        columns=knobs.pick("keys", side // 2, (16, 32, 64, 128)),
        depth=fitted(depth, side, MIN_DOT) if dims.at_most(depth, side) else 32,
        warps=knobs.pick("warps", 4, _WARPS),
        stages=knobs.pick("stages", 2, _STAGES),
        channels=fitted(channels, side, MIN_DOT),
    )
