"""The vector parts of a sort. It works on *pairs* in scratch: a key, as a signed integer, and its position."""

from graphkiln.backends.cpu.tile.memory import arange, load, load_spaced, store, zeros
from graphkiln.backends.cpu.tile.vec import I1, I32, I64, Pointer, Variable, Vec, call, repeat, select
from graphkiln.ir.dtypes import INT32, INT64, extremes, kind


def ordered(x: Vec) -> Vec:
    """Integers of 32 or 64 bits in the same order as `x`. The zeros are equal, and so are NaNs, which are last."""
    dtype = INT64 if x.dtype.itemsize == 8 else INT32
    least, greatest = extremes(dtype)
    if kind(x.dtype) == "f":
        bits = x.bits_as(dtype)
        size = bits & greatest
        return select(x != x, greatest, select(bits < 0, -size, size))
    return x.bits_as(dtype) ^ least if kind(x.dtype) == "u" and x.dtype.itemsize >= 4 else x.convert(dtype)


def median(x: Vec, y: Vec, z: Vec) -> Vec:
    low, high = select(x < y, x, y), select(x < y, y, x)
    return select(z < low, low, select(z > high, high, z))


def is_negative_zero(x: Vec) -> Vec:
    dtype = INT64 if x.dtype.itemsize == 8 else INT32
    return x.bits_as(dtype) == extremes(dtype)[0]


def sort_by_counting(target: Pointer, pairs: Pointer, count: Vec, lanes: int) -> None:
    """For a few pairs. Each lane counts the keys that come before its own, so nothing branches."""
    b = count.b
    with repeat((count + (lanes - 1)) / lanes) as tile:
        first = tile * lanes
        keys, places = load_spaced(pairs + first * 2, 2, 1, lanes), arange(first, lanes).convert(pairs.dtype)
        own, ranks = select(count - first < lanes, count - first, lanes), Variable(zeros(pairs, lanes))

        def tally(before: Vec, ranks: Variable = ranks) -> None:
            ranks.set(ranks.get() + before.convert(pairs.dtype))

        with repeat(first) as n:
            tally(load(pairs + n * 2, 1) <= keys)
        with repeat(own) as n:
            other = load(pairs + (first + n) * 2, 1)
            tally((other < keys) | ((other == keys) & (places > first + n)))
        with repeat(count - first - own) as n:
            tally(load(pairs + (first + own + n) * 2, 1) < keys)
        for lane in range(lanes):
            with b.if_then((own > lane).scalar):
                rank = Vec.of(b, b.extract_element(ranks.get().value, I32(lane)), pairs.dtype).convert(INT64)
                store(target + rank * 2, load(pairs + (first + lane) * 2, 2))


def bit_length(x: Vec) -> Vec:
    """As an unsigned number."""
    return 64 - Vec.of(x.b, call(x.b, "llvm.ctlz.i64", I64, x.scalar, I1(0)), INT64, weak=True)
