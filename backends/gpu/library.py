"""Functions that generated Triton kernels call, where Triton's own would not give the interpreter's result."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

_jit: Callable[[Callable[..., Any]], Any] = triton.jit


@_jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@_jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@_jit
def both(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@_jit
def either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@_jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@_jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@_jit
def trunc_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_int_signed():
        quotient = tl.where(b == -1, -a, a // tl.where((b == 0) | (b == -1), 1, b))
    else:
        quotient = a // tl.where(b == 0, 1, b)
    return tl.where(b == 0, 0, quotient)


@_jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient = trunc_div(a, b)
    return tl.where((b != 0) & (quotient * b != a) & ((a < 0) != (b < 0)), quotient - 1, quotient)


@_jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(b == 0, 0, a - floor_div(a, b) * b)


@_jit
def rem(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(b == 0, 0, a - trunc_div(a, b) * b)


@_jit
def shl(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    within = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(within, a << tl.where(within, count, 0), 0)


@_jit
def shr(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    within = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(within, a >> tl.where(within, count, 0), tl.where(a < 0, a - a - 1, 0))


@_jit
def broadcast(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a == 1, b, a)


@_jit
def saturate(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A float as an integer of the type of `low` and `high`."""
    floor, ceiling = low.to(x.dtype), high.to(x.dtype)
    inside = tl.where((x > floor) & (x < ceiling), x, 0).to(low.dtype)
    return tl.where(x <= floor, low, tl.where(x >= ceiling, high, inside))


@_jit
def less_128(codes: tl.tensor) -> tl.tensor:
    return (codes ^ 128).to(tl.int8, bitcast=True)


@_jit
def level(code: tl.tensor, zero: tl.constexpr) -> tl.tensor:
    """`code - zero` as a float, with no slow conversion: the code becomes the last places of 2**23."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)


@_jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Adds half of TF32's last place, and truncates. The sum is of floats, so NaN and infinity stay what they are."""
    leading = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    return (tl.fma(leading, 2**-11, x).to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)


# A bfloat16 is held as its bits: Triton's interpreter would round it wrongly.


@_jit
def from_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@_jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True)
    return (tl.where(x != x, bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)


@_jit
def checked(index: tl.tensor, length: tl.tensor, status: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """See `expr.Checked`. Threads may race to report, but whichever wins reports an index that is really bad."""
    position = tl.where(index < 0, index + length, index)
    outside = (position < 0) | (position >= length)
    faults = outside & wanted
    everywhere = status + faults.to(tl.int32) * 0
    tl.store(everywhere, 1, faults)
    tl.store(everywhere + 1, index, faults)
    return tl.where(outside, -1, position)


@_jit
def add_exactly(total: tl.tensor, lost: tl.tensor, terms: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Knuth's two-sum. `lost` collects what rounding has taken from `total`."""
    rounded = total + terms
    taken = rounded - total
    return rounded, lost + ((total - (rounded - taken)) + (terms - taken))


@_jit
def restored(total: tl.tensor, lost: tl.tensor) -> tl.tensor:
    """An infinite total has made `lost` NaN."""
    return tl.where(lost == lost, total + lost, total)


@_jit
def ordinal(x: tl.tensor, greatest: tl.tensor) -> tl.tensor:
    """Signed integers, of the type of `greatest`, that sort as `x` does. NaN is the greatest, and -0.0 equals 0.0."""
    if x.dtype.is_floating():
        bits = x.to(greatest.dtype, bitcast=True)
        key = tl.where(x != x, greatest, tl.where(bits < 0, -(bits & greatest), bits))
    elif x.dtype.is_int_unsigned():
        key = x.to(greatest.dtype) ^ (-1 - greatest)
    else:
        key = x.to(greatest.dtype)
    return key


@_jit
def rank_in_run(keys: tl.tensor) -> tl.tensor:
    """How many of each row's keys come before each of them. Of equal keys, the first comes first."""
    places = tl.arange(0, keys.shape[1])
    mine, theirs = keys[:, :, None], keys[:, None, :]
    earlier = places[None, None, :] < places[None, :, None]
    return tl.sum(((theirs < mine) | ((theirs == mine) & earlier)).to(tl.int32), 2)


@_jit
def rank_in_others(
    key: tl.tensor,
    valid: tl.tensor,
    run: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    kept: tl.tensor,
    length: tl.tensor,
    ways: tl.constexpr,
) -> tl.tensor:
    """How many keys come before each `key` in the sorted runs that are merged with its own, by a binary search of each.

    The runs of a `row` of this `length` are `width` apart, which is a power of two, and hold up to `kept` keys.
    """
    mine, own = key[:, None], run[:, None]
    other = own // ways * ways + tl.arange(0, ways)[None, :]
    searched = valid[:, None] & (other != own) & (other <= (length - 1) // width)
    size = tl.where(searched, tl.minimum(length - other * width, kept), 0)
    count, step = size * 0, width
    while step > 0:
        inside = count + step <= size
        theirs = tl.load(row[:, None] + (other * width + count + step - 1), inside, 0)
        count += tl.where(inside & ((theirs < mine) | ((theirs == mine) & (other < own))), step, 0)
        step //= 2
    return tl.sum(count, 1)
