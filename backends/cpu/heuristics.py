"""The heuristics that choose a schedule for each kind of kernel, and the options that the tuner has."""

import math
from dataclasses import replace

from graphkiln.backends.common import fitted, padded, volume
from graphkiln.backends.cpu import costs
from graphkiln.backends.cpu.conv_heuristics import choose_conv, choose_depthwise, choose_planes, writes_planes
from graphkiln.backends.cpu.loop_heuristics import choose_loops
from graphkiln.backends.cpu.micro_kernels import FMA, TILE_SIDE, Arithmetic, MicroKernel, fastest, usable
from graphkiln.backends.cpu.schedules import AttentionSchedule, ChainSchedule, MatmulSchedule, Tile
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis
from graphkiln.ir.dims.sizes import TYPICAL_LENGTH, typical
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, DType, as_dtype, kind
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Attention, Chain, Conv, Loops, Matmul
from graphkiln.ir.plan.backend import Schedule
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Knobs, powers_of_two
from graphkiln.ir.quantized import FORMATS

_DECODING_TASKS, _MAX_PARTS = 64, 16  # For one sequence's attention over a cache.
_CACHE_BLOCK = 128  # Keys. It is not tuned: a sliding layer's cache counts on moving its keys by whole blocks.
_CACHE_SUMS = 1 << 14  # Of a task's queries. They stay in the second-level cache, and share each block's packing.
_STREAMED_ROWS, _WIDENED_ROWS = 24, 48
_ROWS_ON_TILES = 96
_BAND_BYTES, _LEAST_BANDS = 256 << 10, 4
_THIN_TILES = 8  # In a task that takes all the panels.
_STAGED_BYTES = 256 << 10  # Of a task's rows, which stay in the second-level cache.
_WIDEST_TASK, _TASK_BYTES = 256, 16 << 10  # The columns and the weights of a task that multiplies bytes,
_BYTE_TASKS = 8  # and how many such tasks there should be.


def choose(kernel: Loops | Matmul | Conv | Attention, knobs: Knobs, target: Target, options: Options) -> Schedule:
    match kernel:
        case Matmul() if kernel.format and FORMATS[kernel.format].fields:
            return _block_matmul(kernel, knobs, target, options)
        case Matmul():
            return _matmul(kernel, knobs, target, options)
        case Conv() if writes_planes(kernel):
            return choose_planes(kernel, knobs, target)
        case Conv(depthwise=True):
            return choose_depthwise(kernel, knobs, target)
        case Conv():
            return choose_conv(kernel, knobs, target, options)
        case Attention():
            return _attention(kernel, knobs, target, options)
    return choose_loops(kernel, knobs, target)


def choose_chain(kernel: Chain, knobs: Knobs, target: Target, stages: tuple[Schedule, ...]) -> ChainSchedule:
    """The tallest band whose values fit the cache, in an even number, since two threads should end together."""
    height, between = kernel.stages[-1].height, kernel.stages[:-1]

    def held_bytes(rows: int) -> int:
        held = zip(between, kernel.rows_held(rows), strict=False)
        return sum(count * stage.pitch * stage.kernel.value.dtype.itemsize for stage, count in held)

    fitting = [rows for rows in range(1, height // _LEAST_BANDS + 1) if held_bytes(rows) <= _BAND_BYTES]
    rows = knobs.pick("rows", max(fitting, default=1), (n for n in (1, 2, 4, 8, 16) if n < height))
    return ChainSchedule(min(-(-height // (2 * rows)) * 2, height), target.lanes(FLOAT32), stages)


def _tile(knobs: Knobs, target: Target, dtype: DType, vectors: int) -> Tile:
    """As many rows as leave registers for one row of `b` and a broadcast of `a`. Past 8, addressing them costs more."""
    lanes, vectors = target.lanes(dtype), knobs.pick("vectors", vectors, range(1, 5))
    most = (target.registers - vectors - 1) // vectors
    return Tile(knobs.pick("rows", min(most, 8), (n for n in (1, 2, 4, 6, 8, 12) if n <= most)), vectors * lanes, lanes)


def _matmul(kernel: Matmul, knobs: Knobs, target: Target, options: Options) -> MatmulSchedule:
    dtype, width = kernel.a.dtype, kernel.n.extent
    widths = (4, 3, 2, 1) if target.registers >= 32 else (2, 3, 1)
    vectors = widths[0]
    if isinstance(width, int):  # The widest tile that pads the columns by little more than the best does.
        padded = [-(-width // (n * target.lanes(dtype))) * n for n in widths]
        vectors = next(n for n, total in zip(widths, padded, strict=True) if total <= 1.1 * min(padded))
    tile, packed = _tile(knobs, target, dtype, vectors), kernel.params[kernel.b.param].packable
    how = _arithmetic(kernel, knobs, target, options, tile, packed)
    rows = (16 if packed else 32) * tile.rows  # A task that packs its own panel has more, to share that cost.
    if how.micro.on_tiles:
        rows = _ROWS_ON_TILES
    elif kernel.prologue or (
        how.staged and not how.micro.stands_in_for_float32
    ):  # A copy in float32 is no larger than the rows.
        rows = min(max(_STAGED_BYTES // (dims.fixed(kernel.k.extent) * how.micro.left.itemsize), rows // 4), rows)
    tile = costs.fitted(tile, how, target)
    tiles = -(-rows // tile.rows) if how.micro.paired else rows // tile.rows
    widened = _widened_rows(kernel, knobs, target, how) if packed else 0
    panels = 1
    if how.staged and not how.converts:
        panels, tiles = _task_of_bytes(kernel, knobs, tile, how, tiles)
    elif packed and not widened:
        panels = _panels(kernel, knobs, tile, how)
        tiles = tiles if panels == 1 else _THIN_TILES
    block_rows = tile.rows * knobs.pick("tiles", tiles, powers_of_two(1, 64))
    if packed:
        return MatmulSchedule(tile, block_rows, how, widened_rows=widened, panels=panels)
    streamed = min(_streamed_rows(kernel, knobs), block_rows)
    return MatmulSchedule(tile, block_rows, how, streamed, streamed_tile_rows=6 if target.registers >= 32 else 3)


def _panels(kernel: Matmul, knobs: Knobs, tile: Tile, how: Arithmetic) -> int:
    """A task of a thin product takes all the panels, so that it writes whole rows, one after another."""
    depth, columns = kernel.k.extent, kernel.n.extent
    if not (isinstance(depth, int) and isinstance(columns, int) and 0 < depth <= how.block) or how.micro.on_tiles:
        return 1
    panels = -(-columns // tile.columns)
    if panels < 2 or depth * columns * how.weights.itemsize > costs.SLICE_BYTES:
        return 1
    return knobs.pick("panels", panels, (1, panels))


def _task_of_bytes(kernel: Matmul, knobs: Knobs, tile: Tile, how: Arithmetic, tiles: int) -> tuple[int, int]:
    """Its panels, and its tiles of rows, which are about `tiles`. Two threads get equal shares of the rows.

    A task has vectors enough to fill a register with codes, if enough tasks are then left.
    """
    depth, columns = dims.fixed(kernel.k.extent), dims.fixed(kernel.n.extent)
    rows = typical(kernel.m.extent, 1)  # Of one image, or else of a sequence of the usual length.
    if rows <= 1 and kernel.m.extent != 1:
        rows = TYPICAL_LENGTH
    total, panels = -(-rows // tile.rows), -(-columns // tile.columns)
    if total > tiles or (total >= 4 and panels % 2 and panels < _BYTE_TASKS):
        tiles = -(-total // (2 * max(round(total / tiles / 2), 1)))
    if depth > how.block:
        return 1, tiles
    counts = [n for n in range(1, panels + 1) if n == 1 or n * tile.columns <= _WIDEST_TASK]
    cached = (n for n in counts if n * depth * tile.columns * how.weights.itemsize <= _TASK_BYTES)
    enough = (n for n in cached if -(-total // tiles) * -(-panels // n) >= _BYTE_TASKS)

    def lanes_then_size(count: int) -> tuple[int, int]:
        return min(math.gcd(count * tile.columns, columns), 4 * tile.lanes), count

    return knobs.pick("panels", max(enough, key=lanes_then_size, default=1), counts), tiles


def _block_matmul(kernel: Matmul, knobs: Knobs, target: Target, options: Options) -> MatmulSchedule:
    """A tile has its sums twice. With 16 registers the floats stay in memory, where each step adds to them."""
    lanes, rows = target.lanes(FLOAT32), knobs.pick("rows", 6 if target.registers >= 32 else 4, (2, 3, 4))
    tiles = knobs.pick("tiles", 132 // rows, (4, 8, 16, 64))
    how = costs.for_block_format(FORMATS[kernel.format], dims.fixed(kernel.k.extent), target, options)
    rows += -rows % how.micro.shape[0]
    return MatmulSchedule(Tile(rows, 2 * lanes, lanes), rows * tiles, how)


def _widened_rows(kernel: Matmul, knobs: Knobs, target: Target, how: Arithmetic) -> int:
    """Zen widens a weight beside its multiplies, for nothing. Other cores give up a multiply's turn for it."""
    if how.staged or kind(how.weights) != "s" or not kernel.params[kernel.b.param].narrow:
        return 0
    return knobs.pick("widened", 0 if target.cpu.startswith("znver") else _WIDENED_ROWS, (0, 24, 48, 96))


def _streamed_rows(kernel: Matmul, knobs: Knobs) -> int:
    """Up to how many rows it is quicker to read the right operand where it lies than to pack it."""
    if kind(kernel.a.dtype) != "f" or kernel.a.dtype != kernel.b.dtype:
        return 0
    rows = _STREAMED_ROWS
    if dims.stride(kernel.b.offset, kernel.n) != 1:
        if any(dims.stride(operand.offset, kernel.k) != 1 for operand in (kernel.a, kernel.b)):
            return 0
        if isinstance(kernel.k.extent, int):  # The lanes of each sum are added up, which only a deep one makes up for.
            rows = min(rows, kernel.k.extent // 8)
    return knobs.pick("streamed", rows, (0, 8, 16, 32, 64))


def _arithmetic(kernel: Matmul, knobs: Knobs, target: Target, options: Options, tile: Tile, packed: bool) -> Arithmetic:
    """Only weights that are packed ahead are multiplied as integers."""
    left, (rows, depth, columns) = kernel.a.dtype, (axis.extent for axis in (kernel.m, kernel.k, kernel.n))
    right = as_dtype(FORMATS[kernel.format].dtype) if kernel.format else kernel.b.dtype
    most = costs.SLICE_BYTES // (tile.columns * left.itemsize) // 64 * 64
    depths = (n for n in (16, 64, 128, 256, 512, 1024, 4096) if not dims.at_most(depth, n // 2))
    most = knobs.pick("depth", most, depths)
    plain = Arithmetic(FMA, right, most)
    if not (packed and isinstance(depth, int) and isinstance(columns, int) and depth):
        return plain
    narrow = kernel.params[kernel.b.param].narrow
    widens_quickly = narrow == "bfloat16" or target.native_half
    if narrow and not kernel.rounding and knobs.pick("narrow", int(widens_quickly), (0, 1)):
        return replace(plain, weights=as_dtype(narrow))
    known_rows = rows if isinstance(rows, int) else None
    weights = replace(kernel.params[kernel.b.param], dtype=right)
    ways = costs.choices(costs.Product(left, weights, kernel.rounding, known_rows, columns, depth), target, options)
    rows = TYPICAL_LENGTH if known_rows is None else known_rows
    return min(
        (costs.in_even_blocks(how, depth, most, tile.lanes) if how.staged else plain for how in ways),
        key=lambda how: (
            costs.product_cost(how, rows, depth, columns, tile.lanes)
            + costs.rounding_cost(how, rows, depth, tile.lanes)
        ),
    )


def _attention(kernel: Attention, knobs: Knobs, target: Target, options: Options) -> AttentionSchedule:
    dtype, micro = kernel.score.dtype, _attention_micro(kernel, target, options)
    if micro.on_tiles:
        tile = Tile(2 * TILE_SIDE, 2 * TILE_SIDE, target.lanes(dtype))
    else:
        wide = target.registers >= 32 and kernel.channel.extent % (4 * target.lanes(dtype)) == 0
        tile = _tile(knobs, target, dtype, vectors=4 if wide else 2)
    if _reads_cache(kernel):
        return _cached_attention(kernel, knobs, tile, micro)
    queries = knobs.pick("queries", 96, powers_of_two(16, 512))
    keys = knobs.pick("keys", 128, powers_of_two(64, 1024))
    return AttentionSchedule(tile, queries, dims.fixed(padded(keys, tile.columns)), micro)


def _cached_attention(kernel: Attention, knobs: Knobs, tile: Tile, micro: MicroKernel) -> AttentionSchedule:
    """A block of keys must be whole panels, and the codes of int16 come in pairs of vectors."""
    if _CACHE_BLOCK % tile.columns or (tile.columns == tile.lanes and micro is not FMA):
        tile = Tile(min(tile.rows, 6), 2 * tile.lanes, tile.lanes)
    queries = max(min(_CACHE_SUMS // max(typical(kernel.channel.extent), 1), 256), 96)
    heads = max(typical(volume(kernel.axes), 1), 1)  # The number of sequences must not change a sum's order.
    parts = knobs.pick("parts", fitted(-(-_DECODING_TASKS // heads), _MAX_PARTS, 2), powers_of_two(2, 64))
    return AttentionSchedule(tile, knobs.pick("queries", queries, powers_of_two(16, 512)), _CACHE_BLOCK, micro, parts)


def _reads_cache(kernel: Attention) -> bool:
    """Whether a run brings any number of queries to keys that are held: in a fixed room, or picked head by head.

    A packed batch has limits and picked keys too, but there the heads of a key lie side by side.
    """
    if not kernel.limit or isinstance(kernel.query.extent, int) or (kernel.q and kernel.q.indirect):
        return False
    if isinstance(kernel.key.extent, int):
        return kernel.key.extent > 0
    return bool(kernel.v.indirect) and dims.stride(kernel.v.offset, kernel.key) == kernel.channel.extent


def _are_rows_of_halves(x: Load | None, key: Axis, along: Axis, lanes: int) -> bool:
    if x is None or x.dtype != FLOAT16 or along.extent % lanes != 0 or dims.at_most(along.extent, 31):
        return False
    return dims.stride(x.offset, along) == 1 and isinstance(dims.stride(x.offset, key), int)


def _can_round_cache(kernel: Attention, lanes: int) -> bool:
    operands = (kernel.k, kernel.depth), (kernel.v, kernel.channel)
    dense_queries = kernel.q is not None and dims.stride(kernel.q.offset, kernel.depth) == 1
    return dense_queries and all(_are_rows_of_halves(x, kernel.key, along, lanes) for x, along in operands)


def _attention_micro(kernel: Attention, target: Target, options: Options) -> MicroKernel:
    """Keys and values are rounded as it runs, which only many queries make up for.

    A cache of float16 is rounded for any number of queries, so that all its steps give a query the same bits.
    """
    depth, width, micro = kernel.depth.extent, kernel.channel.extent, fastest(target, least_bytes=2)
    if not kernel.rounding or not (isinstance(depth, int) and isinstance(width, int)):
        return FMA
    if _reads_cache(kernel):
        return micro if micro.rate > 1 and _can_round_cache(kernel, target.lanes(FLOAT32)) else FMA
    few = dims.at_most(dims.minimum(kernel.query.extent, kernel.key.extent), 31)
    if few or (kernel.limit and not (kernel.q and kernel.q.indirect)):
        return FMA
    if options.precision == "bfloat16":
        for row in usable(target):
            if row.types[0] == "bfloat16" and row.pieces == 1 and min(depth, width) >= row.shape[2]:
                return row
    return micro if micro.rate > 1 and all(48 <= length <= 256 for length in (depth, width)) else FMA
