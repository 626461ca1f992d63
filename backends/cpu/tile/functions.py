"""exp, log, tanh, erf, sin, cos and pow on tiles. LLVM would call the scalar C library once for each lane.

The float32 coefficients minimise the greatest relative error on the stated interval (Lawson's reweighted least
squares). `ULP_BOUNDS` covers rounding too, with or without FMA. In float64, exp, log and tanh use Taylor's series, and
the others do call the C library.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np

from graphkiln.backends.cpu.tile.vec import Variable, Vec, branch, call, fma, integer, repeat, select, unify
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType

ULP_BOUNDS = {"exp": 2, "log": 2, "sin": 2, "cos": 2, "tanh": 7, "erf": 3}

_LN2_HIGH = 0.693359375  # Nine bits, so that a multiple of it by an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def library(name: str, *operands: Vec) -> Vec:
    """Calls the C library for each lane."""
    args = unify(*operands)
    b, result = args[0].b, Variable(args[0])
    with repeat(integer(b, args[0].lanes)) as lane:
        scalars = [b.extract_element(arg.value, lane.scalar) for arg in args]
        value = call(b, f"{name}f" if args[0].dtype == FLOAT32 else name, scalars[0].type, *scalars)
        result.set(args[0].like(b.insert_element(result.get().value, value, lane.scalar)))
    return result.get()


def _float32_only(function: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    return lambda x: (function if x.dtype == FLOAT32 else _IN_FLOAT64[function.__name__])(x)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Lowest power first."""
    result = x.full(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Vec, low: float, high: float) -> Vec:
    """Keeps NaN, and is two instructions on x86."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _power_of_two(n: Vec) -> Vec:
    return ((n + 127) << 23).bits_as(FLOAT32)


def _nearest_power(x: Vec, bias: int = 0) -> tuple[Vec, Vec]:
    """The whole number that is nearest to `x / log(2)`, as a float, and as an integer that is `bias` greater."""
    rounder = 1.5 * 2**23 + 127 + bias  # Leaves an integer in the low bits, biased as an exponent is.
    shifted = fma(x, 1 / math.log(2), rounder)
    return shifted - rounder, shifted.bits_as(INT32) - (0x4B400000 + 127)


@_float32_only
def exp(x: Vec) -> Vec:
    x = _clamp(x, -176, 89)  # At the low end a power of two has the bits of 0, so a mask causes no slow underflow.
    series, n = _exp_in_parts(x)
    return series * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))  # 2**128 itself would overflow.


def one_plus_exp(x: Vec) -> Vec:
    """A sigmoid's denominator, with the bits of `1 + exp(x)`. The sum hides small values, so one power will do."""
    series, n = _exp_in_parts(_clamp(x, -80, 89), bias=-1)
    return fma(series, _power_of_two(n), 1)


def exp_to_one(x: Vec) -> Vec:
    """The bits of `exp`, for an `x` that is not positive. Then one power of two spans the range, denormals included."""
    if x.dtype != FLOAT32:
        return exp(x)
    series, n = _exp_in_parts(select(x < -110, -110, x), bias=32)  # At the low end, as in `exp`.
    return series * _power_of_two(n)


def _exp_in_parts(x: Vec, bias: int = 0) -> tuple[Vec, Vec]:
    """A factor near `2**-bias`, and the power of two that goes with it."""
    whole, n = _nearest_power(x, bias)
    r = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))  # |r| <= log(2) / 2
    coefficients = 1, 1, 0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602
    return _polynomial(r, [each * 2.0**-bias for each in coefficients]), n


def exp_below(x: Vec) -> Vec:
    """`exp` for softmax, in half the instructions. Its error is that of rounding `x`, and past 88 it gives junk."""
    if x.dtype != FLOAT32:
        return exp(x)
    x = select(x < -88, -88, x)  # There, n is -127, and its power of two has the bits of 0.
    whole, n = _nearest_power(x)
    series = _polynomial(fma(whole, -math.log(2), x), (1, 0.9999997, 0.4999915, 0.16667637, 0.04189798, 0.008290314))
    return series * _power_of_two(n)


@_float32_only
def log(x: Vec) -> Vec:
    denormal = x < 2.0**-126
    bits = select(denormal, x * 2.0**23, x).bits_as(INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # Chosen to leave a mantissa between sqrt(1/2) and sqrt(2).
    f, n = (bits - (exponent << 23)).bits_as(FLOAT32) - 1, exponent.convert(FLOAT32)
    n = select(denormal, n - 23, n)
    series = _polynomial(
        f, (-0.5, 0.3333333, -0.2500082, 0.20001227, -0.16623357, 0.14201757, -0.13160184, 0.12761582, -0.076345)
    )
    result = fma(n, _LN2_HIGH, fma(f * f, series, n * _LN2_LOW) + f)
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, x.full(-math.inf), math.nan))


@_float32_only
def tanh(x: Vec) -> Vec:
    """It is exactly 1 in float32 from 9.01 on."""
    square = x * x
    numerator = x * _polynomial(square, (1, 0.13379712, 0.0034940287, 2.0583382e-05, 1.3318931e-08))
    inside = numerator / _polynomial(square, (1, 0.46713027, 0.025871051, 0.00032830832, 7.7619626e-07))
    return select(square >= 9.01 * 9.01, x.full(1).intrinsic("copysign", x), _clamp(inside, -1, 1))


@_float32_only
def erf(x: Vec) -> Vec:
    """From 1 on, it fits the logarithm of what is missing to 1: that is all that a GELU's negative tail keeps."""
    a = select(abs(x) > 4, 4, abs(x))
    near = _polynomial(x * x, (1.1283791, -0.37612325, 0.1128018, -0.026711298, 0.0049175355, -0.00056313514))
    missing = _polynomial(a, (-0.0029283592, -1.1165036, -0.6558276, -0.08769336, 0.014453945, -0.0011066532))
    return select(a < 1, x * near, (x.full(1) - exp_below(missing)).intrinsic("copysign", x))


def _pieces(value: Fraction, places: Sequence[int]) -> list[float]:
    """Parts that add up to a number, each cut off at a binary place."""
    cut = [Fraction(math.floor(value * 2**place), 2**place) for place in places]
    return [float(more - less) for less, more in pairwise([Fraction(0), *cut])]


_PI = Fraction(math.pi) + Fraction(math.sin(math.pi))  # The sine is what math.pi leaves out.
_PI_PIECES = {FLOAT32: _pieces(_PI, (9, 22, 36, 70)), FLOAT64: _pieces(_PI, (26, 90))}  # Short, so multiples are exact.


def _sine(x: Vec, name: str) -> Vec:
    """Takes off a whole number of half turns, or for the cosine that and a half, in the type that suffices."""

    def reduced(dtype: DType) -> tuple[Vec, Vec]:
        r, rounder, half = x.convert(dtype), 1.5 / float(np.finfo(dtype).eps), 0.5 if name == "cos" else 0
        shifted = fma(r, 1 / math.pi, half) + rounder if half else fma(r, 1 / math.pi, rounder)
        n = shifted - rounder - half if half else shifted - rounder
        for piece in _PI_PIECES[dtype]:
            r = fma(n, -piece, r)
        return r.convert(FLOAT32), shifted.bits_as(INT32 if dtype == FLOAT32 else INT64).convert(INT32)

    def value(r: Vec, turns: Vec) -> Vec:
        square = r * r  # |r| <= pi / 2
        series = _polynomial(square, (-0.1666666, 0.008333066, -0.00019809569, 2.6056994e-06))
        sine = fma(r * square, series, r).intrinsic("copysign", r)
        return (sine.bits_as(INT32) ^ (turns << 31)).bits_as(FLOAT32)

    def far() -> Vec:
        huge, wide = abs(x) > 2**24, value(*reduced(FLOAT64))
        beyond = branch(~huge.any(), lambda: wide, lambda: select(huge, library(name, x), wide))
        return select(outside, beyond, near)  # A lane's value must not depend on its neighbours.

    near, outside = value(*reduced(FLOAT32)), abs(x) > 256
    return branch(~outside.any(), lambda: near, far)


@_float32_only
def sin(x: Vec) -> Vec:
    return _sine(x, "sin")


@_float32_only
def cos(x: Vec) -> Vec:
    return _sine(x, "cos")


def power(x: Vec, y: Vec) -> Vec:
    """In float32 it goes through float64's exp and log, whose error then all but never shows."""
    x, y = unify(x, y)
    if x.dtype != FLOAT32:
        return library("pow", x, y)
    size = select(abs(x) == 1, 1, _wide_exp(y.convert(FLOAT64) * _wide_log(abs(x).convert(FLOAT64))).convert(FLOAT32))
    whole = y.intrinsic("floor") == y
    odd = whole & ((y * 0.5).intrinsic("floor") * 2 != y)
    result = select(odd, size.intrinsic("copysign", x), select((x < 0) & (x > -math.inf) & ~whole, math.nan, size))
    return select(y == 0, 1, result)


# float64

_WIDE_LN2 = 0.6931471803691238, 1.9082149292705877e-10  # The first has 32 bits.


def _wide_power_of_two(n: Vec) -> Vec:
    """Of a whole number in a float."""
    return ((n + (2.0**52 + 1023)).bits_as(INT64) << 52).bits_as(FLOAT64)


def _wide_expm1_parts(x: Vec) -> tuple[Vec, Vec]:
    """`n` and `m` such that `exp(x) == 2**n * (1 + m)`."""
    n = fma(x, 1 / math.log(2), 1.5 * 2**52) - 1.5 * 2**52
    r = fma(n, -_WIDE_LN2[1], fma(n, -_WIDE_LN2[0], x))
    even, odd = (_polynomial(r * r, [1 / math.factorial(k) for k in range(first, 14, 2)]) for first in (2, 3))
    return n, fma(r * r, fma(odd, r, even), r)


def _wide_exp(x: Vec) -> Vec:
    n, m = _wide_expm1_parts(_clamp(x, -1418, 710))  # As in `exp`.
    half = (n * 0.5).intrinsic("floor")
    return (m + 1) * _wide_power_of_two(half) * _wide_power_of_two(n - half)


def _wide_log(x: Vec) -> Vec:
    denormal = x < 2.0**-1022
    bits = select(denormal, x * 2.0**52, x).bits_as(UINT64)
    biased = (bits + ((1023 << 52) - 0x3FE6A09E667F3BCD)) >> 52  # As in `log`.
    f = (bits - ((biased - 1023) << 52)).bits_as(FLOAT64) - 1
    n = (biased | 0x433 << 52).bits_as(FLOAT64) - (2.0**52 + 1023)
    n = select(denormal, n - 52, n)
    s, half_square = f / (f + 2), f * f * 0.5
    series = s * s * _polynomial(s * s, [2 / k for k in range(3, 23, 2)])
    result = fma(n, _WIDE_LN2[0], f - (half_square - fma(s, half_square + series, n * _WIDE_LN2[1])))
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, x.full(-math.inf), math.nan))


def _wide_tanh(x: Vec) -> Vec:
    n, m = _wide_expm1_parts(_clamp(abs(x) * 2, 0, 40))
    scale = _wide_power_of_two(n)
    expm1 = fma(scale, m, scale - 1)
    return (expm1 / (expm1 + 2)).intrinsic("copysign", x)


_IN_FLOAT64: dict[str, Callable[[Vec], Vec]] = {name: partial(library, name) for name in ("erf", "sin", "cos")}
_IN_FLOAT64 |= {"exp": _wide_exp, "log": _wide_log, "tanh": _wide_tanh}
