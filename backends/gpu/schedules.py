"""How products, convs and attention run on a GPU: the tiles that they choose from, and the tuner's options.

The defaults are sized for the registers of sm_80 and the 99 KB of shared memory of sm_86. codegen.py has remedies for
when what is fused in takes more.
"""

import math
from dataclasses import replace
from functools import partial

from graphkiln.backends.common import fitted, padded, volume
from graphkiln.backends.gpu.arithmetic import multiplies_bytes, multiplies_halves
from graphkiln.backends.gpu.blocks import STEP
from graphkiln.backends.gpu.footprint import WARP
from graphkiln.backends.gpu.size_classes import Tile, TiledSchedule, Work
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Load, walk
from graphkiln.ir.kernel import Attention, Conv, Matmul
from graphkiln.ir.plan.backend import Schedule
from graphkiln.ir.plan.tuning import Knobs, powers_of_two

MIN_DOT = 16  # The least side of a tl.dot.
_MIN_BYTE_DEPTH = 32  # Of a tl.dot of bytes.
_BLOCK = 1024  # Elements in a program: 8 for each thread.
_WARPS, _STAGES = (2, 4, 8), (1, 2, 3, 4)
_MAX_PARTS = 256  # More than any GPU has multiprocessors.
_MAX_MATVEC_ROWS = 4  # Each row decodes the weights again.
_WARP_COLUMNS = 128  # In a matvec, each thread loads a word of four neighbouring columns at once.
_EPILOGUE_REGISTERS = 160  # Of a thread's 255, those that an epilogue's loads can take.

Sides = tuple[tuple[int, int, int], ...]  # Rows, columns and warps, from the largest tile down.
_MATMUL_TILES: Sides = (128, 64, 8), (64, 64, 4), (64, 64, 8), (32, 32, 4)  # `wgmma` takes 64 rows or more.
_CONV_TILES = _MATMUL_TILES[1:]


def choose(kernel: Matmul | Conv | Attention, knobs: Knobs, multiprocessors: int) -> Schedule:
    if isinstance(kernel, Conv) and kernel.depthwise:
        return _depthwise(kernel, knobs)
    most_parts = knobs.pick("splits", _MAX_PARTS, powers_of_two(1, 16))
    work = partial(Work, volume(kernel.axes), multiprocessors=multiprocessors, most_parts=most_parts)
    match kernel:
        case Matmul():
            return _matmul(kernel, work(kernel.m.extent, kernel.n.extent, kernel.k.extent), knobs)
        case Conv():
            sizes = volume(kernel.positions), kernel.n.extent, kernel.k.extent
            return _conv(kernel, work(*sizes, taps=math.prod(kernel.taps)), knobs)
        case Attention():
            return _attention(kernel, work(kernel.query.extent, kernel.channel.extent, kernel.key.extent), knobs)


def _matmul(kernel: Matmul, work: Work, knobs: Knobs) -> TiledSchedule:
    few_rows = 1 - dims.is_at_least(work.rows, _MAX_MATVEC_ROWS + 1) if kernel.format else 0
    choices = {"matvec": (_matvec(work, knobs), few_rows)} if few_rows != 0 else {}
    if few_rows != 1:
        sides = _roomy(_MATMUL_TILES, kernel, (kernel.m,))
        choices |= _products(work, sides, STEP if kernel.format else _depth(kernel, knobs), knobs)
    return work.schedule(choices)


def _conv(kernel: Conv, work: Work, knobs: Knobs) -> TiledSchedule:
    return work.schedule(_products(work, _roomy(_CONV_TILES, kernel, kernel.positions), _depth(kernel, knobs), knobs))


def _roomy(sides: Sides, kernel: Matmul | Conv, row_axes: tuple[Axis, ...]) -> Sides:
    """The tiles that leave registers for the epilogue's loads, which are all issued early. The smallest is kept."""
    loads = (expr for expr in walk(kernel.value) if isinstance(expr, Load))
    operands = sum(kernel.n in load.axes and not load.axes.isdisjoint(row_axes) for load in loads)
    each = operands * (1 if kernel.n.extent % 4 == 0 else 3)  # Loaded one at a time, a value has an address too.
    fit = [(m, n, warps) for m, n, warps in sides[:-1] if each * m * n <= _EPILOGUE_REGISTERS * warps * WARP]
    return (*fit, sides[-1])


def _depth(kernel: Matmul | Conv, knobs: Knobs) -> int:
    k, least = kernel.k.extent, _MIN_BYTE_DEPTH if multiplies_bytes(kernel) else MIN_DOT
    # In rows of other lengths, narrow values are loaded one at a time, each into a register.
    usual = 64 if (multiplies_bytes(kernel) or multiplies_halves(kernel)) and k % 16 == 0 else 32
    return knobs.pick("depth", fitted(k, usual, least), powers_of_two(least, fitted(k, 8 * least)))


def _products(work: Work, sides: Sides, depth: int, knobs: Knobs) -> dict[str, tuple[Tile, Dim]]:
    def tuned(tile: Tile, prefix: str) -> Tile:
        return replace(
            tile,
            rows=knobs.pick(f"{prefix}rows", fitted(work.rows, tile.rows, MIN_DOT), powers_of_two(MIN_DOT, 256)),
            columns=knobs.pick(f"{prefix}columns", tile.columns, powers_of_two(MIN_DOT, fitted(work.columns, 256))),
            warps=knobs.pick(f"{prefix}warps", tile.warps, _WARPS),
        )

    stages = knobs.pick("stages", 3, _STAGES)
    ladder = [Tile(rows, fitted(work.columns, most, MIN_DOT), depth, warps, stages) for rows, most, warps in sides]
    return work.choices(ladder, tuned)


def _matvec(work: Work, knobs: Knobs) -> Tile:
    """Narrow tiles occupy the GPU with no second launch. Each warp goes along the depth, as far as that lasts."""
    widths, steps = (32, 16, 8, 4), dims.fixed(dims.ceil_div(work.depth, STEP))
    columns = next((width for width in widths if dims.at_most(width * work.multiprocessors, work.columns)), widths[-1])
    columns = knobs.pick("matvec_columns", columns, widths)
    each = _WARP_COLUMNS // columns
    warps = next((count for count in (8, 4, 2) if 3 * dims.fixed(padded(steps, count * each)) <= 4 * steps), 1)
    warps = knobs.pick("matvec_warps", warps, (1, *_WARPS))
    return Tile(1, columns, warps * each * STEP, warps)


def _depthwise(kernel: Conv, knobs: Knobs) -> Tile:
    """Neighbouring threads take neighbouring channels. A block is only 32 wide where 64 would leave more lanes idle."""
    n = kernel.n.extent
    columns = fitted(n, 64 if padded(n, 64) == padded(n, 32) else 32)
    columns = knobs.pick("columns", columns, powers_of_two(fitted(n, 16), fitted(n, 128)))
    elements = _BLOCK if n % 4 == 0 else _BLOCK // 4  # Loaded one at a time, each has an address in registers.
    rows = fitted(volume(kernel.positions), elements // columns)
    rows = knobs.pick("rows", rows, powers_of_two(max(rows // 4, 1), rows * 2))
    return Tile(rows, columns, warps=knobs.pick("warps", 4, _WARPS))


def _attention(kernel: Attention, work: Work, knobs: Knobs) -> TiledSchedule:
    """Values that are wider than a tile take several programs, which each compute the scores."""

    def tuned(tile: Tile, prefix: str) -> Tile:
        queries = knobs.pick(f"{prefix}queries", tile.rows, powers_of_two(MIN_DOT, 128))
        return replace(tile, rows=queries, warps=knobs.pick(f"{prefix}warps", tile.warps, _WARPS))

    side = _head_side(kernel)
    keys, stages = knobs.pick("keys", side // 2, powers_of_two(MIN_DOT, 128)), knobs.pick("stages", 2, _STAGES)
    heights = 32 if kernel.v.indirect else 64, MIN_DOT  # A slot takes registers too.
    ladder = [Tile(queries, fitted(work.columns, side, MIN_DOT), keys, stages=stages) for queries in heights]
    return work.schedule(work.choices(ladder, tuned))


def head_step(kernel: Attention) -> int:
    """How much of the depth of queries and keys one product takes."""
    side = _head_side(kernel)
    return fitted(kernel.depth.extent, side, MIN_DOT) if dims.at_most(kernel.depth.extent, side) else 32


def _head_side(kernel: Attention) -> int:
    """Rows of other lengths are loaded one element at a time, and each element's address takes registers."""
    return 64 if kernel.depth.extent % MIN_DOT == kernel.channel.extent % MIN_DOT == 0 else 32
