"""Operations on tiles that are more than one instruction: conversions, safe integer division, and reductions."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from graphkiln.backends.cpu.tile.vec import Vec, select, unify
from graphkiln.ir.dtypes import FLOAT32, DType, extremes, kind

UINT16, UINT32 = np.dtype("uint16"), np.dtype("uint32")


def minimum(a: Vec, b: Vec) -> Vec:
    return _pick_or_nan(a < b, a, b)


def maximum(a: Vec, b: Vec) -> Vec:
    return _pick_or_nan(a > b, a, b)


def _pick_or_nan(a_wins: Vec, a: Vec, b: Vec) -> Vec:
    """x86's own min and max lose only a NaN in `a`. Between two tiles, to set all bits there is the quickest cure."""
    if kind(a.dtype) != "f" or a.weak or b.weak or a.lanes != b.lanes:
        return select(a_wins | (a != a), a, b)
    bits = select(a_wins, a, b).bits_as(np.dtype(f"int{8 * a.dtype.itemsize}"))
    return select(a != a, -1, bits).bits_as(a.dtype)


def larger(a: Vec, b: Vec) -> Vec:
    """One instruction, where `maximum` takes three or four. It keeps a NaN of `b` alone."""
    return select(a > b, a, b)


def smaller(a: Vec, b: Vec) -> Vec:
    return select(a < b, a, b)


def broadcast(a: Vec, b: Vec) -> Vec:
    """Of lengths; see `dims.broadcast`."""
    return select(a == 1, b, a)


def variadic(function: Callable[[Vec, Vec], Vec]) -> Callable[..., Vec]:
    return lambda *args: functools.reduce(function, args)


def fold(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Combines the lanes, as a tree."""
    while (half := x.lanes // 2) >= 1:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x


def fold_each(tiles: Sequence[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Lane `n` of the result is `fold` of tile `n`. There may be as many tiles as lanes, and they share each step."""
    tiles = [*tiles, *[tiles[-1]] * ((1 << (len(tiles) - 1).bit_length()) - len(tiles))]
    run = tiles[0].lanes  # Of the lanes that belong to one result.
    while run := run // 2:
        places = range(tiles[0].lanes * min(len(tiles), 2))
        low, high = ([n for n in places if n & run == side] for side in (0, run))
        pairs = zip(tiles[::2], tiles[1::2] or tiles, strict=True)
        tiles = [combine(x.shuffle(low, y), x.shuffle(high, y)) for x, y in pairs]
    return tiles[0]


# Integer division never traps, not even in the zero-filled lanes past a tensor's end.


def trunc_div(a: Vec, b: Vec) -> Vec:
    a, b = unify(a, b)
    if kind(a.dtype) == "u":
        return select(b == 0, 0, a / select(b == 0, 1, b))
    return select(b == -1, -a, select(b == 0, 0, a / select((b == 0) | (b == -1), 1, b)))


def rem(a: Vec, b: Vec) -> Vec:
    a, b = unify(a, b)
    if kind(a.dtype) == "f":
        return a.like(a.b.frem(a.value, b.value))
    return select(b == 0, 0, a - trunc_div(a, b) * b)


def floor_div(a: Vec, b: Vec) -> Vec:
    a, b = unify(a, b)
    quotient = trunc_div(a, b)
    return select((b != 0) & (quotient * b != a) & ((a ^ b) < 0), quotient - 1, quotient)


def floor_mod(a: Vec, b: Vec) -> Vec:
    a, b = unify(a, b)
    return select(b == 0, 0, a - floor_div(a, b) * b)


def shift_left(a: Vec, count: Vec) -> Vec:
    a, count = unify(a, count)
    return select(_within_width(count), a << count, 0)


def shift_right(a: Vec, count: Vec) -> Vec:
    a, count = unify(a, count)
    return select(_within_width(count), a >> count, select(a < 0, a.full(-1), 0))


def _within_width(count: Vec) -> Vec:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def cast(x: Vec, dtype: DType, native_half: bool) -> Vec:
    """Storage types go through float32. Without `native_half`, LLVM would call helpers that a process may not have."""
    if x.dtype == dtype:
        return x.convert(dtype)
    if kind(x.dtype) == "s":
        x = _widen_bfloat(x) if x.dtype != "float16" else _widen_half(x, native_half)
    if kind(dtype) == "s":
        x = x.convert(FLOAT32)
        return (_narrow_bfloat(x) if dtype != "float16" else _narrow_half(x, native_half)).bits_as(dtype)
    if kind(x.dtype) == "f" and kind(dtype) in "iu":
        low, high = extremes(dtype)
        if dtype.itemsize < 4:  # Both ends are floats too, so it is enough to clamp. A NaN fails the first test.
            x = larger(select(x == x, x, 0) if low else x, x.full(low))
            return select(x < high, x, high).convert(dtype)
        inside = select((x > low) & (x < high + 1), x, 0).convert(dtype)
        return select(x <= low, low, select(x >= high + 1, high, inside))
    return x.convert(dtype)


def _widen_bfloat(x: Vec) -> Vec:
    return (x.bits_as(UINT16).convert(UINT32) << 16).bits_as(FLOAT32)


def _narrow_bfloat(x: Vec) -> Vec:
    bits = x.bits_as(UINT32)
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return (select(x != x, bits | 0x400000, nearest_even) >> 16).convert(UINT16)


def _widen_half(x: Vec, native: bool) -> Vec:
    if native:
        half = x.b.bitcast(x.value, ir.VectorType(ir.HalfType(), x.lanes))
        return Vec(x.b, x.b.fpext(half, x.type_as(FLOAT32)), FLOAT32)
    bits = x.bits_as(UINT16).convert(UINT32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, size.full(224 << 23), 112 << 23)
    subnormal = (size.convert(FLOAT32) * 2.0**-24).bits_as(UINT32)
    return (select(size < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).bits_as(FLOAT32)


def _narrow_half(x: Vec, native: bool) -> Vec:
    if native:
        half = x.b.fptrunc(x.value, ir.VectorType(ir.HalfType(), x.lanes))
        return Vec(x.b, x.b.bitcast(half, x.type_as(UINT16)), UINT16)
    size = abs(x)
    bits = size.bits_as(UINT32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(UINT32) - 0x3F000000  # Beside 0.5, float32's last place is float16's least value.
    result = select(x != x, 0x7E00, select(size >= 65520, 0x7C00, select(size < 2.0**-14, subnormal, normal)))
    return (result | ((x.bits_as(UINT32) >> 16) & 0x8000)).convert(UINT16)


# For how many steps `value + step * n` stays as it is now, counting the present one. See `emit.lanes.Segments`.


def same_sign(value: Vec, step: Vec) -> Vec:
    return _steps_within(select(value < 0, ~value, value), select((value < 0) == (step > 0), step, 0))


def same_quotient(remainder: Vec, divisor: Vec, step: Vec) -> Vec:
    room = select(step < 0, remainder, divisor - 1 - remainder)
    return _steps_within(select((divisor > 0) & (room > 0), room, 0), step)


def _steps_within(room: Vec, step: Vec) -> Vec:
    return select(step == 0, 1 << 62, room / select(step == 0, 1, abs(step)) + 1)
