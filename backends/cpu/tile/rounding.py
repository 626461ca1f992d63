"""Rounds floats to integers as a kernel runs. backends/cpu/rounding.py has the method, and `Arithmetic` the layout."""

import math
import operator
from collections.abc import Callable

from graphkiln.backends.cpu.micro_kernels import TABLE, Arithmetic
from graphkiln.backends.cpu.rounding import MAX_NORM
from graphkiln.backends.cpu.tile.arithmetic import fold, larger
from graphkiln.backends.cpu.tile.instructions import split
from graphkiln.backends.cpu.tile.matrix import Rows
from graphkiln.backends.cpu.tile.memory import first, load, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, repeat, select
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_SAFE = 1e15  # Within this factor of 1, a square neither overflows nor vanishes.


class _Size:
    """The greatest magnitude and the sum of squares, lane by lane. As bits, a NaN is greater than any number."""

    def __init__(self, like: Vec, wide: bool) -> None:
        self.peak, self.squares, self.wide = Variable(like.bits_as(INT32)), Variable(like), wide

    def add(self, x: Vec) -> None:
        self.peak.set(larger(self.peak.get(), abs(x).bits_as(INT32)))
        if self.wide:
            self.squares.set(fma(x, x, self.squares.get()))

    def scale(self, depth: int, across_lanes: bool) -> Vec:
        peak, squares = self.peak.get(), self.squares.get()
        if across_lanes:
            peak, squares = fold(peak, larger), fold(squares, operator.add)
        peak = peak.bits_as(FLOAT32)
        if not self.wide:
            return peak * (1 / 127)
        safe = (peak < _SAFE) & (peak > 1 / _SAFE)
        by_norm = select(safe, squares.intrinsic("sqrt") * (1 / MAX_NORM), peak * (math.sqrt(depth) / MAX_NORM))
        return larger(by_norm, peak * (1 / 32767))


def _codes(x: Vec, inverse: Vec, shift: int = 0) -> Vec:
    """In the low bits. Under a scale that is not finite they are junk, and their sums come to NaN or an infinity."""
    return fma(x, inverse, _ROUNDER + shift).bits_as(INT32)


def round_rows(target: Rows, source: Rows, rows: Vec, depth: Vec, micro: int, block: int, lanes: int) -> None:
    """Makes a left operand. It may write junk up to `lanes` past a row's end."""
    layout = Arithmetic(TABLE[micro], INT8, block, scaled=True)

    def each_tile(start: Pointer, count: Vec, use: Callable[[Vec, Vec], None]) -> None:
        with repeat(count / lanes) as tile:
            use(tile * lanes, load(start + tile * lanes, lanes))
        with count.b.if_then(((rest := count & lanes - 1) != 0).scalar):
            use(count - rest, load(start + (count - rest), lanes, first(rest, lanes)))

    with repeat(rows) as row, repeat((depth + (block - 1)) / block) as number:
        start, left = source[0] + source[1] * row + number * block, depth - number * block
        codes = target[0] + target[1] * row + (number * (block + layout.row_header) + layout.row_header)
        count, size = select(left < block, left, block), _Size(zeros(start, lanes), codes.dtype == INT16)
        each_tile(start, count, lambda _, x: size.add(x))
        store(codes.retyped(FLOAT32) + -1, scale := size.scale(block, across_lanes=True))
        inverse = scale.full(1) / scale
        each_tile(start, count, lambda k, x: store(codes + k, _codes(x, inverse, layout.shift).convert(codes.dtype)))


def round_panel(target: Pointer, source: Rows, depth: Vec, block: int, columns: int, lanes: int) -> None:
    """Makes one block of a right operand in int16, from up to `block` rows. `target` is where its words go."""
    with repeat(depth.full(columns // lanes)) as vector:
        start, size = source[0] + vector * lanes, _Size(zeros(source[0], lanes), wide=True)
        with repeat(depth) as k:
            size.add(load(start + source[1] * k, lanes))
        store(target.retyped(FLOAT32) + (vector * lanes - columns), scale := size.scale(block, across_lanes=False))
        inverse = scale.full(1) / scale
        with repeat((depth + 1) >> 1) as word:
            even = load(start + source[1] * (word * 2), lanes)
            odd = load(start + source[1] * (word * 2 + 1), lanes, (word * 2 + 1 < depth).splat(1))
            words = _codes(even, inverse) & 0xFFFF | _codes(odd, inverse) << 16
            store(target + (word * columns + vector * lanes) * 2, split(words, INT16))
