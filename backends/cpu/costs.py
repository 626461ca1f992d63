"""The arithmetic that a product may use, and what each is expected to cost, in vector operations."""

import math
from dataclasses import replace
from typing import NamedTuple

from graphkiln.backends.cpu.blocks import can_pair
from graphkiln.backends.cpu.micro_kernels import FMA, TILE_SIDE, Arithmetic, MicroKernel, fastest, usable
from graphkiln.backends.cpu.schedules import Tile
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from graphkiln.ir.kernel import Param
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.target import Target
from graphkiln.ir.quantized import BlockFormat

SLICE_BYTES = 32 << 10  # Of weights, which stay in the first-level cache while a block's rows pass by.
_BYTES_PER_OP = 2  # What a core reads from memory in the time of one vector operation.
_ROUNDED_BLOCK = {INT16: 192, INT8: 128}  # The most values under one scale. More would cost accuracy.
_PAIRED_WORDS = 96  # Of a block. Twice as many no longer stay in the first-level cache beside the rows.
_TILES_DEPTH = 4096
_SHORT_SUM = 256  # A longer one would drift further than those of the plain product do.
_SHALLOW = 32  # Up to this depth, to look for outliers takes longer than a row that saturates would save.
_UNLIMITED = 1 << 30
_FINISH = 7  # For one vector of sums, at the end of a block.
_ROUND_VECTOR, _ROUND_BLOCK = 6, 60


class Product(NamedTuple):
    """What decides the arithmetic of a product with constant weights."""

    left: DType
    right: Param
    rounding: str
    rows: int | None  # None if only a run can tell.
    columns: int
    depth: int


def choices(product: Product, target: Target, options: Options, least_bytes: int = 1) -> list[Arithmetic]:
    """`least_bytes` is the narrowest that operands may be. The blocks are as long as accuracy allows."""
    general = _general_choices(product, target, least_bytes)
    rows = (row for row in usable(target) if not row.general and _gains(row, product))
    special = (_in_place_of(general[-1], row, product, options) for row in rows)
    return [*general, *filter(None, special)]


def _general_choices(product: Product, target: Target, least_bytes: int) -> list[Arithmetic]:
    left, right, rounding = product.left, product.right, product.rounding
    narrowest, plain = INT8 if least_bytes == 1 else INT16, Arithmetic(FMA, right.dtype, _UNLIMITED)
    if (left, right.dtype) == (UINT8, INT8):
        micro = fastest(target, least_bytes, may_saturate=right.short_sums > 1 and product.depth > _SHALLOW)
        run = right.short_sums // 2 if micro.saturates else 1
        return [Arithmetic(micro, narrowest, _UNLIMITED, run=run, lanes=target.lanes(INT32))]
    if not rounding:
        return [plain]
    weights = narrowest if rounding.startswith("int8") else INT16
    block = 32 if rounding.endswith("/32") and weights == INT8 else _ROUNDED_BLOCK[weights]
    return [plain, Arithmetic(fastest(target, weights.itemsize), weights, block, scaled=True)]


def _gains(row: MicroKernel, product: Product) -> bool:
    """Weights in several pieces are larger, which would slow a run that brings few rows."""
    rows, columns, depth = row.least
    enough_rows = row.pieces == 1 if product.rows is None else product.rows >= rows
    return enough_rows and product.columns >= columns and product.depth >= depth


def _in_place_of(general: Arithmetic, row: MicroKernel, product: Product, options: Options) -> Arithmetic | None:
    """The arithmetic of a row, if that is as accurate as the product must be."""
    if row.paired and (not options.winograd or row.left.itemsize == 1):
        return None
    if row.sums == INT32:
        fits = general.staged and row.right == general.weights and general.block % row.shape[2] == 0
        has_room = general.scaled or not row.paired  # Codes that were given may fill their type.
        return replace(general, micro=row, run=1) if fits and has_room else None
    how = Arithmetic(row, row.right, _PAIRED_WORDS if row.paired else _UNLIMITED, scaled=row.paired)
    if row.stands_in_for_float32:
        return how if options.winograd and product.right.dense and not product.rounding else None
    return how if product.rounding and (row.pieces > 1 or options.precision == "bfloat16") else None


def for_block_format(form: BlockFormat, depth: int, target: Target, options: Options) -> Arithmetic:
    """A scale for each 32 values leaves nothing for tile registers to gain, but `smmla` and pairing do gain."""
    micro = fastest(target, most_bytes=1, may_saturate=True)
    for row in usable(target):
        if row.shape[0] == 2 and row.left == micro.left:  # Both then read the same packed weights and the same rows.
            return Arithmetic(row, UINT8, depth, scaled=True, form=form, streaming=micro)
    if options.winograd and can_pair(form):
        micro = next((row for row in usable(target) if row.paired and row.left.itemsize == 1), micro)
    return Arithmetic(micro, UINT8, depth, scaled=True, form=form)


def in_even_blocks(how: Arithmetic, depth: int, most: int, lanes: int) -> Arithmetic:
    """`most` is as deep as a slice of the weights may be before they are rounded. Integers come in pairs of vectors.

    A matrix unit reads its weights from the second-level cache, so its blocks are not cut to fit the first.
    """
    most *= FLOAT32.itemsize // how.weights.itemsize if how.scaled else 1
    unit = 2 * lanes if how.staged else 1
    if how.micro.on_tiles:
        most, unit = _SHORT_SUM if how.micro.stands_in_for_float32 else _TILES_DEPTH, how.step
    elif how.micro.paired:
        unit = 3 * lanes * how.step
    even = -(-depth // -(-depth // min(most, how.block)))
    return replace(how, block=-(-even // unit) * unit)


def fitted(tile: Tile, how: Arithmetic, target: Target) -> Tile:
    """The tile that the micro-kernel has the registers for. One that is too wide keeps a row, which spills."""
    if how.micro.on_tiles:
        return Tile(2 * TILE_SIDE, 2 * TILE_SIDE, tile.lanes)
    most = how.most_rows(target.registers, tile.columns // tile.lanes)
    return replace(tile, rows=min(tile.rows, max(most, 1)))


def product_cost(how: Arithmetic, rows: int, depth: int, columns: int, lanes: int) -> float:
    """Arithmetic hides most of the time that the weights take to arrive, or the reverse."""
    finishes = -(-depth // how.block) if how.scaled else 0
    if how.micro.on_tiles:  # It takes whole tiles, and the sums leave them through memory.
        rows, depth, finishes = rows + -rows % TILE_SIDE, depth + -depth % how.step, finishes + 1
    each = depth / how.rate + _FINISH * finishes
    return math.hypot(rows * each * columns / lanes, depth * how.pitch(columns) * how.weights.itemsize / _BYTES_PER_OP)


def rounding_cost(how: Arithmetic, rows: float, depth: int, lanes: int) -> float:
    if not how.converts:
        return 0
    passes = 2 if how.micro.paired else how.micro.pieces
    return rows * (depth / lanes * _ROUND_VECTOR * passes + -(-depth // how.block) * _ROUND_BLOCK)
