"""The heuristics for convs: which algorithm, and how large a block."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphkiln.backends.cpu import costs
from graphkiln.backends.cpu.micro_kernels import FMA, Arithmetic, MicroKernel, fastest
from graphkiln.backends.cpu.schedules import (
    MAX_ADDRESSED_ROWS,
    ConvSchedule,
    DepthwiseSchedule,
    PlaneSchedule,
    Tile,
    TiledAxis,
    line_of,
)
from graphkiln.backends.cpu.winograd import PAIRS, WHOLE_PAIRS, exact_division, tap_transform
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis
from graphkiln.ir.dims.sizes import TYPICAL_LENGTH, Sizes
from graphkiln.ir.dtypes import FLOAT32, INT8, UINT8
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.kernel import Conv, Param
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Knobs
from graphkiln.ir.quantized import SMALL_SUM

_MAX_POINTS = {1: 10, 2: 6}  # By the number of transformed axes. More would take the error past 1e-5.
_MAX_TAPS = 16
_MAX_SPAN = 4096  # Input positions of one axis in a block, however long the stride.
_TYPICAL_CHUNK = 50_000_000  # Multiplies of one conv in a stream. A codec's layers take about this many for two frames.
_TASKS = 8  # Blocks shrink, within reason, until there are this many.
_REREAD_BYTES = 3 << 20  # They do not shrink if each would read more weights than this.
_BLOCK_BYTES = 640 << 10  # A block of input up to this size stays in the second-level cache.
_RESIDENT_BYTES = 512 << 10  # Weights up to this size stay there from one block to the next.
_MAX_ROUNDED_POINTS = 8  # With more, a transform would magnify the error of int16 past that of float16.
_STAGED_DEPTHWISE = 48 << 10, 64  # The bytes and the channels of a depthwise block that is staged.
_IN_PLACE_DEPTHWISE = 64 << 10, 192  # The same, for one that is read in place.
_DEPTHWISE_BYTES = 40 << 10, 192  # The same, for one that is staged as bytes,
_LEAST_POSITIONS, _MOST_POSITIONS = 98, 392  # and its outputs in each channel.
_DEPTHWISE_RUN = 7
_PLANE_BLOCK, _SIGNAL_BLOCK = (32, 128), 1024  # The rows and columns of a block that is channels-first.


class _Method(NamedTuple):
    points: int
    tiling: list[TiledAxis]
    how: Arithmetic
    run: int


def choose_conv(kernel: Conv, knobs: Knobs, target: Target, options: Options) -> ConvSchedule:
    tile, channels = _tile(kernel, knobs, target), dims.fixed(kernel.k.extent)
    panels, typical = -(-dims.fixed(kernel.n.extent) // tile.columns), _typical(kernel, options)
    depth = knobs.pick(
        "depth", costs.SLICE_BYTES // (tile.columns * kernel.source.dtype.itemsize), (64, 128, 256, 512, 4096)
    )

    def cost(method: _Method) -> float:
        return _cost(method, channels, panels * tile.columns, tile.lanes, typical)

    methods = list(_methods(kernel, target, options, depth, tile.lanes))
    points = knobs.pick("points", min(methods, key=cost).points, (method.points for method in methods))
    _, tiling, how, run = min((method for method in methods if method.points == points), key=cost)
    tile = costs.fitted(tile if points else replace(tile, rows=min(tile.rows, MAX_ADDRESSED_ROWS)), how, target)
    panels = -(-dims.fixed(kernel.n.extent) // tile.columns)

    depth_bytes = _products(tiling, points) * channels * how.weights.itemsize * how.micro.pieces
    weight_bytes = depth_bytes * panels * tile.columns
    resident_rows, streamed_rows = (48, 64) if points else (256, 128)
    rows = resident_rows if weight_bytes <= _RESIDENT_BYTES else streamed_rows
    widths = [n for n in (1, 2, 4, 8) if n <= panels]
    thin_widths = [n for n in widths if n * depth_bytes * tile.columns <= costs.SLICE_BYTES]
    if thin_widths and not points and how.micro.general and not how.panel_header(tile.columns):
        wide = knobs.pick("panels", max(thin_widths), thin_widths)
        rows = knobs.pick("block", max(min(rows // wide, _tiles(tiling, typical) // _TASKS), 64), (32, 64, 128, 256))
        return ConvSchedule(tile, tuple(_blocked(tiling, rows, tile.rows)), wide, how, 0, run, thin=True)
    if weight_bytes <= _REREAD_BYTES and panels < _TASKS // 2:
        rows = min(rows, max(_tiles(tiling, typical) * panels // _TASKS, 24 if points else 64))
    tiling = _blocked(tiling, knobs.pick("block", rows, (16, 24, 32, 48, 64, 96, 128, 256, 512)), tile.rows)
    # A block that the cache cannot hold is read again for each task, so tasks are made wider.
    uncached = points and math.prod(tiled.tiles for tiled in tiling) * depth_bytes > _BLOCK_BYTES
    wide = knobs.pick("panels", min(4, max(panels // 4, 1)) if uncached else 1, widths)
    return ConvSchedule(tile, tuple(tiling), wide, how, points, run)


def choose_depthwise(kernel: Conv, knobs: Knobs, target: Target) -> DepthwiseSchedule:
    micro = fastest(target)
    if kernel.source.dtype == UINT8 and micro.rate > 1 and micro.left != INT8:
        return _depthwise_on_bytes(kernel, knobs, target, micro)
    lanes, tiling = target.lanes(FLOAT32), _tiling(kernel)
    needed = -(-dims.fixed(kernel.n.extent) // lanes)
    in_place = _is_dense_load(kernel.source, kernel.k) and kernel.n.extent % lanes == 0
    block_bytes, channels = _IN_PLACE_DEPTHWISE if in_place else _STAGED_DEPTHWISE
    widths = [n for n in range(min(channels // lanes, needed), 0, -1) if not in_place or needed % n == 0]
    width = lanes * knobs.pick("vectors", min(widths, key=lambda n: -needed % n / needed + 0.5 / n), widths)
    positions = block_bytes // (width * FLOAT32.itemsize * math.prod(kernel.strides))
    tiling = _blocked(tiling, knobs.pick("block", max(positions, 48), (32, 64, 128, 256, 512, 1024)), 1)
    return DepthwiseSchedule(tuple(tiling), width, lanes, *_window(line_of(tiling)), in_place, FMA)


def _depthwise_on_bytes(kernel: Conv, knobs: Knobs, target: Target, micro: MicroKernel) -> DepthwiseSchedule:
    """A task has whole registers of codes if it can, and neighbouring tasks have the same rows of the image."""
    lanes, tiling, channels = target.lanes(FLOAT32), _tiling(kernel), dims.fixed(kernel.n.extent)
    block_bytes, most = _DEPTHWISE_BYTES
    needed = -(-channels // lanes)
    widths = range(1, min(most // lanes, needed) + 1)
    best = min(widths, key=lambda n: -(-needed // n) * (n + -n % 4 / 2 + 1.5))
    width = lanes * knobs.pick("vectors", best, widths)
    image = _tiles([tiled for tiled in tiling if tiled.axis], Sizes(defaultdict(lambda: TYPICAL_LENGTH)))
    shared = max(image * -(-channels // width) // _TASKS, _LEAST_POSITIONS)
    positions = min(block_bytes // (width * math.prod(kernel.strides)), shared, _MOST_POSITIONS)
    tiling = _blocked(tiling, knobs.pick("block", max(positions, 48), (32, 64, 128, 256, 512, 1024)), 1)
    return DepthwiseSchedule(tuple(tiling), width, lanes, *_window(line_of(tiling)), False, micro)


def _window(line: TiledAxis) -> tuple[int, int]:
    """How many outputs and how many taps a depthwise micro-kernel has in registers."""
    run = max(n for n in range(1, _DEPTHWISE_RUN + 1) if line.taps % n == 0) if line.dilation == 1 else 1
    return min(range(8, 3, -1), key=lambda n: -(-line.tiles // n) * (n + 2)), run


def writes_planes(kernel: Conv) -> bool:
    """Whether its result is channels-first, as `passes.convs` allows that of a few convs to be."""
    along_lines = dims.stride(kernel.offset, kernel.positions[-1]) == 1 and len(kernel.positions) in (2, 3)
    several = dims.product(axis.extent for axis in (*kernel.axes, kernel.n)) != 1
    return along_lines and several and kernel.source.dtype == FLOAT32 and not kernel.fill


def choose_planes(kernel: Conv, knobs: Knobs, target: Target) -> PlaneSchedule:
    lanes = target.lanes(FLOAT32)
    down, across = (
        TiledAxis(a, kernel.positions[a].extent, 1, kernel.taps[a], kernel.strides[a], kernel.dilations[a])
        for a in range(len(kernel.positions) - 2, len(kernel.positions))
    )
    run = down.taps if down.dilation == 1 and down.taps <= _DEPTHWISE_RUN else 1
    group = 1 if kernel.depthwise else dims.fixed(kernel.n.extent)
    filters = next((n for n in (4, 2) if group % n == 0 and n * (run + 4) < target.registers), 1)
    slots = min((target.registers - 1) // filters - run, 8)
    if down.axis == 0:
        across = replace(across, outputs=slots * lanes, tiles=max(_SIGNAL_BLOCK // (slots * lanes), 1))
        return PlaneSchedule((down, across), lanes, filters, slots, run)
    if isinstance(height := down.length, int):
        slots = min(range(slots, 3, -1), key=lambda n: -(-height // n) * (n + 2))
    rows, columns = _PLANE_BLOCK
    tiles = knobs.pick("block", max(rows // (slots * down.stride), 1), (1, 2, 4, 8))
    tiling = replace(down, outputs=slots, tiles=tiles), replace(across, outputs=lanes, tiles=columns // lanes)
    return PlaneSchedule(tiling, lanes, filters, slots, run)


def _is_dense_load(source: Expr, channels: Axis) -> bool:
    if not isinstance(source, Load) or source.mask or source.indirect:
        return False
    return source.dtype == FLOAT32 and dims.stride(source.offset, channels) == 1


def _typical(kernel: Conv, options: Options) -> Sizes:
    batch = dict.fromkeys((symbol.name for symbol in dims.variables(kernel.positions[0].extent)), 1)
    weights = dims.fixed(kernel.k.extent * kernel.n.extent) * math.prod(kernel.taps)
    length = min(_TYPICAL_CHUNK // max(weights, 1) + 1, TYPICAL_LENGTH) if options.stream else TYPICAL_LENGTH
    return Sizes(defaultdict(lambda: length, batch))


def _methods(kernel: Conv, target: Target, options: Options, most: int, lanes: int) -> Iterator[_Method]:
    """Each way to compute a conv."""
    plain, channels, left = _tiling(kernel), dims.fixed(kernel.k.extent), kernel.source.dtype
    right, line = kernel.params[kernel.weights], line_of(plain)

    def choices(tiling: Sequence[TiledAxis], depth: int, least_bytes: int = 1) -> list[Arithmetic]:
        product = costs.Product(left, right, kernel.rounding, _known_tiles(tiling), dims.fixed(kernel.n.extent), depth)
        return costs.choices(product, target, options, least_bytes)

    # Floats are converted position by position. Any other operand takes a line of taps in one product.
    run = line.taps if line.dilation == 1 else 1
    for how in choices(plain, channels if left == FLOAT32 else run * channels):
        taps = 1 if how.converts else run
        yield _Method(0, plain, costs.in_even_blocks(how, taps * channels, most, lanes), taps)
    if not options.winograd or (left != FLOAT32 and left == right.dtype):
        return
    most_rounded = 4 if kernel.rounding.endswith("/w4") else _MAX_ROUNDED_POINTS
    for points, tiling in _transforms(plain).items():
        depth = line_of(tiling).segments * channels
        for how in choices(tiling, depth, least_bytes=2):
            if not how.staged or how.micro.stands_in_for_float32:
                accurate = True
            elif how.converts:  # The transform would magnify the error of one piece of bfloat16.
                accurate = points <= most_rounded and (how.scaled or how.micro.pieces > 1)
            else:
                accurate = _is_exact(points, tiling, channels, right)
            if accurate:
                yield _Method(points, tiling, costs.in_even_blocks(how, depth, most, lanes), 1)


def _known_tiles(tiling: Sequence[TiledAxis]) -> int | None:
    """Those of one item of the batch, if its size is fixed."""
    tiles = dims.product(dims.ceil_div(tiled.length, tiled.outputs) for tiled in tiling if tiled.axis)
    return tiles if isinstance(tiles, int) else None


def _is_exact(points: int, tiling: Sequence[TiledAxis], channels: int, weights: Param) -> bool:
    """Whether bytes can take a transform: the transformed taps must fit int16, and the shifted sums int32."""
    if points not in WHOLE_PAIRS:
        return False
    transformed = [tiled for tiled in tiling if tiled.outputs > 1]
    growth = math.prod(abs(tap_transform(points, tiled.segment_taps, INT8)).sum(1).max() for tiled in transformed)
    largest = math.prod(tiled.taps for tiled in tiling) * channels * 255 * 128
    if weights.small_sums:
        largest = min(largest, SMALL_SUM)
    return bool(growth * 128 < 2**15) and largest << exact_division(points, len(transformed))[1] < 2**31


def _tile(kernel: Conv, knobs: Knobs, target: Target) -> Tile:
    """Strides in scratch are constants, so a tile can have as many rows as there are registers for."""
    lanes = target.lanes(kernel.source.dtype)
    needed = -(-dims.fixed(kernel.n.extent) // lanes)
    widths = (4, 3, 2) if target.registers >= 32 else (2, 3)
    # The least padding first. Then not three panels, which two threads or four cannot share evenly.
    best = min(widths, key=lambda n: (round(-needed % n / needed, 1), -(-needed // n) == 3)) if needed > 1 else 1
    vectors = knobs.pick("vectors", best, range(1, max(widths) + 1))
    most = min((target.registers - vectors - 1) // vectors, 12)
    return Tile(knobs.pick("rows", most, (n for n in (4, 6, 8) if n < most)), vectors * lanes, lanes)


def _tiling(kernel: Conv) -> list[TiledAxis]:
    """A dilated axis is several undilated ones, interleaved: it is split into those phases."""
    tiling = []
    for axis, position in enumerate(kernel.positions):
        taps, stride, dilation = kernel.taps[axis], kernel.strides[axis], kernel.dilations[axis]
        if stride == 1 and dilation > 1 and taps > 1:
            tiling += [
                TiledAxis(axis, dims.ceil_div(position.extent, dilation), dilation, taps),
                TiledAxis(axis, dilation),
            ]
        else:
            tiling.append(TiledAxis(axis, position.extent, 1, taps, stride, dilation))
    return tiling


def _transforms(tiling: Sequence[TiledAxis]) -> dict[int, list[TiledAxis]]:
    """The tiling under each number of points that applies. Taps that are too many for one transform take several."""
    tapped = [tiled for tiled in tiling if tiled.taps > 1]
    if (
        len(tapped) not in _MAX_POINTS
        or len({tiled.taps for tiled in tapped}) > 1
        or any(tiled.stride > 1 for tiled in tapped)
    ):
        return {}
    taps, found = tapped[0].taps, {}
    may_split = len(tapped) == 1 and tapped[0].axis == tiling[-1].axis
    for points in (n for n in PAIRS if n <= _MAX_POINTS[len(tapped)] and taps <= _MAX_TAPS):
        outputs = {segments: points + 1 - -(-taps // segments) for segments in ((1, 2, 3) if may_split else (1,))}
        usable = [segments for segments in outputs if outputs[segments] > 1 and taps >= 2 * segments]
        if usable:
            best = min(usable, key=lambda segments: segments / outputs[segments])
            found[points] = [replace(c, outputs=outputs[best], segments=best) if c.taps > 1 else c for c in tiling]
    return found


def _tiles(tiling: Sequence[TiledAxis], sizes: Sizes) -> int:
    return math.prod(-(-sizes(tiled.length) // tiled.outputs) for tiled in tiling)


def _products(tiling: Sequence[TiledAxis], points: int) -> int:
    """The number of multiplies for one tile, one channel and one filter."""
    return math.prod(points * tiled.segments if tiled.outputs > 1 else tiled.taps for tiled in tiling)


def _cost(method: _Method, channels: int, filters: int, lanes: int, sizes: Sizes) -> float:
    points, tiling, how, _ = method
    tiles, products, segments = _tiles(tiling, sizes), _products(tiling, points), line_of(tiling).segments
    cost = costs.product_cost(how, tiles, segments * channels, filters, lanes) * products / segments
    if not points:
        return cost + costs.rounding_cost(how, tiles * math.prod(tiled.stride for tiled in tiling), channels, lanes)
    axes = sum(tiled.outputs > 1 for tiled in tiling)
    transforms = tiles * products * (channels + filters) / lanes * (4 + 4 * axes)
    return cost + transforms + costs.rounding_cost(how, tiles * products / segments, segments * channels, lanes)


def _blocked(tiling: Sequence[TiledAxis], rows: int, unit: int) -> list[TiledAxis]:
    """Gives a block about `rows` tiles, from the last axis back. A line keeps enough for its halo to be small."""
    blocked: list[TiledAxis] = []
    line = line_of(tiling)
    for tiled in reversed(tiling):
        room = max(rows // unit, 1) if tiled.axis == line.axis and tiled is not line else rows
        if tiled is line and line.axis > 1:  # In an image, a block that is nearly square has the least halo.
            room = min(room, math.isqrt(2 * rows) + 1)
        total = dims.ceil_div(tiled.length, tiled.outputs)
        if isinstance(total, int):
            tiles = -(-total // max(round(total / room), 1))
        elif tiled is line and line.axis == 1:  # A signal is long.
            tiles = -(-room // unit) * unit
        else:  # The side of an image may be short.
            tiles = min(room, 16)
        blocked.append(replace(tiled, tiles=max(min(tiles, _MAX_SPAN // tiled.stride), 1)))
        rows = max(round(rows / blocked[-1].tiles), 1)
    return blocked[::-1]
