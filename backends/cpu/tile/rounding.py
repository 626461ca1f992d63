"""Rounds floats to integers as a kernel runs. backends/cpu/rounding.py has the method, and `Arithmetic` the layout."""

import math
import operator
from collections.abc import Iterator, Sequence

from graphkiln.backends.cpu.micro_kernels import TABLE, TILE_SIDE, Arithmetic, MicroKernel
from graphkiln.backends.cpu.rounding import MAX_NORM, MAX_PAIRED_CODE, PAIRED_SIGNS
from graphkiln.backends.cpu.tile.arithmetic import UINT32, cast, fold_each, larger, minimum
from graphkiln.backends.cpu.tile.instructions import add_products, split
from graphkiln.backends.cpu.tile.memory import first, load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.sums import Rows
from graphkiln.backends.cpu.tile.vec import Operand, Pointer, Variable, Vec, fma, repeat, select
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, extremes
from graphkiln.ir.plan import abi

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_STEPS = 254  # From the least of a block of bytes to the greatest. Each of the two may round outwards.
_SAFE = 1e15  # Within this factor of 1, a square neither overflows nor vanishes.
_HUGE = 1e30  # From here on, a product in three pieces gives way.
_EXPONENT = 0x7F800000
_LARGEST_SCALE = 0x7E800000  # The bits of 2**126, whose inverse is no denormal.


class _Size:
    """What decides a block's scale, lane by lane. It compares floats as bits, where a NaN is beyond any number.

    For int16 that is the greatest magnitude and the sum of squares. For bytes it is the extreme on each side of zero.
    """

    def __init__(self, like: Vec, wide: bool) -> None:
        self.wide, self.peak = wide, Variable(like.bits_as(INT32))
        self.other = Variable(like if wide else (-like).bits_as(UINT32))

    def add(self, x: Vec) -> None:
        self.peak.set(larger(self.peak.get(), (abs(x) if self.wide else x).bits_as(INT32)))
        self.other.set(fma(x, x, self.other.get()) if self.wide else larger(self.other.get(), x.bits_as(UINT32)))


def _wide_scale(peak: Vec, squares: Vec, depth: int, largest: int = 32767) -> Vec:
    peak = peak.bits_as(FLOAT32)
    safe = (peak < _SAFE) & (peak > 1 / _SAFE)
    by_norm = select(safe, squares.intrinsic("sqrt") * (1 / MAX_NORM), peak * (math.sqrt(depth) / MAX_NORM))
    return larger(by_norm, peak * (1 / largest))


def _balancing_scale(peak: Vec, squares: Vec, count: Vec) -> Vec:
    """The power of two that is nearest the root mean square. It is 0 for a block of zeros, whose products then are."""
    peak = peak.bits_as(FLOAT32)
    safe = (peak < _SAFE) & (peak > 1 / _SAFE)
    size = select(safe, (squares * (count.convert(FLOAT32).full(2) / count.convert(FLOAT32))).intrinsic("sqrt"), peak)
    exponent = size.bits_as(INT32) & _EXPONENT
    return minimum(exponent, exponent.full(_LARGEST_SCALE)).bits_as(FLOAT32)


def codes_of(x: Vec, inverse: Vec, zero: Operand = 0) -> Vec:
    """In the low bits. Under a scale that is not finite they are junk, and their sums come to NaN or an infinity."""
    return fma(x, inverse, zero + _ROUNDER).bits_as(INT32)


def _scales_and_zeros(sizes: Sequence[_Size], micro: MicroKernel, depth: int, count: Vec) -> tuple[Vec, Vec]:
    """A lane for each block. Its zero point is the code that stands for 0, as a float."""
    peak, others = fold_each([size.peak.get() for size in sizes], larger), [size.other.get() for size in sizes]
    dtype = micro.left
    if dtype == FLOAT32:
        scale = _balancing_scale(peak, fold_each(others, operator.add), count)
        return scale, scale.full(0)
    if dtype == INT16:
        scale = _wide_scale(peak, fold_each(others, operator.add), depth, MAX_PAIRED_CODE if micro.paired else 32767)
        return scale, scale.full(0)
    below = -fold_each(others, larger).bits_as(FLOAT32)
    scale = peak.bits_as(FLOAT32) * (1 / _STEPS) + below * (1 / _STEPS)
    return scale, ((codes_of(below, scale.full(1) / scale) & 255) + int(extremes(dtype)[0])).convert(FLOAT32)


def round_rows(
    target: Rows,
    source: Rows,
    rows: Vec,
    depth: Vec,
    micro: int,
    block: int,
    lanes: int,
    group: int,
    status: Pointer | None = None,
) -> None:
    """Makes a left operand. It may write junk to the end of a row's last vector.

    A `group` of rows shares the long wait for a fold, a square root and a division. The last row fills up a short one.
    With the run's `status`, it gives way to the plain program on a NaN, an infinity or a huge value.
    """
    kind = TABLE[micro]
    if kind.on_tiles and kind.sums == FLOAT32:
        _cut_in_pieces(target, source, rows, depth, kind, status)
        return
    dtype, header = kind.left, Arithmetic(kind, INT8, block, scaled=True).row_header
    with repeat((rows + (group - 1)) / group) as turn, repeat((depth + (block - 1)) / block) as number:
        members = [minimum(turn * group + n, rows - 1) for n in range(group)]
        floats = [source[0] + (source[1] * row + number * block) for row in members]
        codes = [target[0] + (target[1] * row + number * (block + header) + header) for row in members]
        count = minimum(depth - number * block, depth.full(block))
        sizes = [_Size(zeros(source[0], lanes), wide=dtype.itemsize > 1) for _ in members]
        for k, tiles in _side_by_side(floats, count, lanes):
            for size, start, x in zip(sizes, floats, tiles, strict=True):
                size.add(x)
                prefetch(start + (source[1] * group + k))
        scale, zero = _scales_and_zeros(sizes, kind, block, count)
        inverse = scale.full(1) / scale
        if dtype == FLOAT32:
            inverse = select(scale > 0, inverse, 0)
        for n, start in enumerate(codes):
            store(start.retyped(FLOAT32) + -1, scale.shuffle([n]))
            if dtype.itemsize == 1:
                store(start.retyped(FLOAT32) + -2, zero.shuffle([n]))
        for k, tiles in _side_by_side(floats, count, lanes):
            for n, (start, x) in enumerate(zip(codes, tiles, strict=True)):
                if dtype == FLOAT32:
                    signs = x.like(x.value.type([*map(float, PAIRED_SIGNS)] * (lanes // len(PAIRED_SIGNS))))
                    store(start + k, x * (signs * inverse.shuffle([n])))
                else:
                    store(start + k, codes_of(x, inverse.shuffle([n]), zero.shuffle([n])).convert(dtype))
        if kind.paired:
            _store_own_terms([start.retyped(kind.sums) for start in codes], count, kind, lanes)


def _store_own_terms(blocks: Sequence[Pointer], count: Vec, micro: MicroKernel, lanes: int) -> None:
    """Of blocks of `count` values, which are given as words. See `PairedSums`."""
    paired = (count + (micro.word - 1)) / micro.word / 3 * 3
    totals = [Variable(zeros(start, lanes)) for start in blocks]
    with repeat((paired + (3 * lanes - 1)) / (3 * lanes)) as turn:
        for offset in range(0, 3 * lanes, lanes):
            k = turn * (3 * lanes) + offset
            within = first(paired - k, lanes)
            starts_a_pair = within & within.like(within.value.type([(offset + n) % 3 == 0 for n in range(lanes)]))
            for start, total in zip(blocks, totals, strict=True):
                x, y = (load(start + (k + n), lanes, starts_a_pair) for n in (0, 1))
                total.set(add_products(micro, total.get(), [x], [y]))
    terms = -fold_each([total.get() for total in totals], operator.add)
    for n, start in enumerate(blocks):
        store(start + -2, terms.shuffle([n]))


def _cut_in_pieces(
    target: Rows, source: Rows, rows: Vec, depth: Vec, micro: MicroKernel, status: Pointer | None
) -> None:
    """The last step of a row is filled up with zeros."""
    step, half = micro.shape[2], rows.b.module.native_half
    peak = Variable(zeros(source[0].retyped(INT32), step))
    with repeat(rows) as row:
        for k, (rest,) in _side_by_side([source[0] + source[1] * row], depth, step):
            peak.set(larger(peak.get(), abs(rest).bits_as(INT32)))
            for number in range(micro.pieces):
                piece = cast(rest, micro.left, half)
                store(target[0] + (target[1] * row + k * micro.pieces + number * step), piece)
                rest -= cast(piece, FLOAT32, half)
    if status is not None:
        with rows.b.if_then((~(peak.get().bits_as(FLOAT32) < _HUGE)).any().scalar, likely=False):
            store(status + abi.STATUS, zeros(status.retyped(INT64), 1).full(abi.NON_FINITE))


def _side_by_side(rows: Sequence[Pointer], count: Vec, lanes: int) -> Iterator[tuple[Vec, list[Vec]]]:
    """A loop along rows. It yields a place and each row's tile there, once for whole tiles and once for the rest."""
    with repeat(count / lanes) as tile:
        yield tile * lanes, [load(row + tile * lanes, lanes) for row in rows]
    rest = count & lanes - 1
    with count.b.if_then((rest != 0).scalar):
        yield count - rest, [load(row + (count - rest), lanes, first(rest, lanes)) for row in rows]


def round_panel(target: Pointer, source: Rows, depth: Vec, block: int, columns: int, lanes: int) -> None:
    """Makes one block of a right operand in int16 or bfloat16, from up to `block` rows. Its words go to `target`."""
    if target.dtype.name == "bfloat16":
        _panel_for_tiles(target, source, depth, columns, lanes)
        return
    with repeat(depth.full(columns // lanes)) as vector:
        start, size = source[0] + vector * lanes, _Size(zeros(source[0], lanes), wide=True)
        with repeat(depth) as k:
            size.add(load(start + source[1] * k, lanes))
        scale = _wide_scale(size.peak.get(), size.other.get(), block)
        store(target.retyped(FLOAT32) + (vector * lanes - columns), scale)
        inverse = scale.full(1) / scale
        with repeat((depth + 1) >> 1) as word:
            even = load(start + source[1] * (word * 2), lanes)
            odd = load(start + source[1] * (word * 2 + 1), lanes, (word * 2 + 1 < depth).splat(1))
            words = codes_of(even, inverse) & 0xFFFF | codes_of(odd, inverse) << 16
            store(target + (word * columns + vector * lanes) * 2, split(words, INT16))


def _panel_for_tiles(target: Pointer, source: Rows, depth: Vec, columns: int, lanes: int) -> None:
    """A tile register reads the last step whole, and 0 times junk may be NaN. So that step is filled up with zeros."""
    step, half = 2 * TILE_SIDE, depth.b.module.native_half
    in_turn = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
    with repeat((depth + (step - 1)) / step * TILE_SIDE) as word:
        for column in range(0, columns, lanes):
            rows = word * 2, word * 2 + 1
            even, odd = (load(source[0] + (source[1] * k + column), lanes, (k < depth).splat(1)) for k in rows)
            store(target + (word * columns + column) * 2, cast(even.shuffle(in_turn, odd), target.dtype, half))
