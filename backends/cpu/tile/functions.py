"""exp, log, tanh, erf, sin and cos on float32 tiles. LLVM would call the scalar C library once for each lane.

The coefficients minimise the greatest relative error on the stated interval (Lawson's reweighted least squares).
`ULP_BOUNDS` covers rounding too, with or without FMA. float64 tiles do use the C library.
"""

import math
from collections.abc import Callable, Sequence

from graphkiln.backends.cpu.tile.vec import Variable, Vec, branch, call, fma, integer, repeat, select, unify
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64

ULP_BOUNDS = {"exp": 2, "log": 2, "sin": 2, "cos": 2, "tanh": 7, "erf": 7}

_LN2_HIGH = 0.693359375  # Nine bits, so that a multiple of it by an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI_HIGH = math.ldexp(round(math.ldexp(math.pi, 27)), -28)  # 29 bits, for multiples below 2**24.
_HALF_PI_LOW = (math.pi / 2 - _HALF_PI_HIGH) + math.cos(math.pi / 2)  # The cosine is what math.pi / 2 leaves out.


def library(name: str, *operands: Vec) -> Vec:
    """Calls the C library for each lane."""
    args = unify(*operands)
    b, result = args[0].b, Variable(args[0])
    with repeat(integer(b, args[0].lanes)) as lane:
        scalars = [b.extract_element(arg.value, lane.scalar) for arg in args]
        value = call(b, name + "f" * (args[0].dtype == FLOAT32), scalars[0].type, *scalars)
        result.set(args[0].like(b.insert_element(result.get().value, value, lane.scalar)))
    return result.get()


def _float32_only(function: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    return lambda x: function(x) if x.dtype == FLOAT32 else library(function.__name__, x)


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


def _exp_parts(x: Vec) -> tuple[Vec, Vec]:
    """`(m, n)` with `exp(x) == m * 2**n`."""
    shifted = fma(x, 1 / math.log(2), 1.5 * 2**23)  # Rounds to an integer, which lands in the low bits.
    n = shifted - 1.5 * 2**23
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))  # |r| <= log(2) / 2
    series = _polynomial(r, (1, 1, 0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602))
    return series, shifted.bits_as(INT32) - 0x4B400000


@_float32_only
def exp(x: Vec) -> Vec:
    series, n = _exp_parts(_clamp(x, -104, 89))
    return series * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))  # 2**128 itself would overflow.


def exp_nonpositive(x: Vec) -> Vec:
    """`exp` for softmax, in two thirds of the instructions."""
    if x.dtype != FLOAT32:
        return exp(x)
    series, n = _exp_parts(select(x < -88, -88, x))  # There, n is -127, and its power of two has the bits of 0.
    return series * _power_of_two(n)


@_float32_only
def log(x: Vec) -> Vec:
    bits = x.bits_as(INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # Chosen to leave a mantissa between sqrt(1/2) and sqrt(2).
    f, n = (bits - (exponent << 23)).bits_as(FLOAT32) - 1, exponent.convert(FLOAT32)
    series = _polynomial(
        f, (-0.5, 0.3333333, -0.2500082, 0.20001227, -0.16623357, 0.14201757, -0.13160184, 0.12761582, -0.076345)
    )
    result = fma(n, _LN2_HIGH, fma(f * f, series, n * _LN2_LOW) + f)
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, x.full(-math.inf), math.nan))


def _saturating(x: Vec, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Vec:
    """An odd function that is exactly 1 in float32 from `limit` on."""
    square = x * x
    inside = _clamp(x * _polynomial(square, numerator) / _polynomial(square, denominator), -1, 1)
    return select(square >= limit * limit, x.full(1).intrinsic("copysign", x), inside)


@_float32_only
def tanh(x: Vec) -> Vec:
    numerator = (1, 0.13379712, 0.0034940287, 2.0583382e-05, 1.3318931e-08)
    return _saturating(x, 9.01, numerator, (1, 0.46713027, 0.025871051, 0.00032830832, 7.7619626e-07))


@_float32_only
def erf(x: Vec) -> Vec:
    numerator = (1.1283791, 0.1904107, 0.0527492, 0.0037657777, 0.00028488264, 2.050005e-06)
    return _saturating(x, 3.92, numerator, (1, 0.50207984, 0.11411079, 0.01496954, 0.0011625676, 3.809086e-05))


def _sine(x: Vec, quarter_turns: int, name: str) -> Vec:
    def reduced() -> Vec:
        wide = x.convert(FLOAT64)
        shifted = fma(wide, 2 / math.pi, 1.5 * 2**52)
        n, quadrant = shifted - 1.5 * 2**52, shifted.bits_as(INT64).convert(INT32) + quarter_turns
        r = fma(n, -_HALF_PI_LOW, fma(n, -_HALF_PI_HIGH, wide)).convert(FLOAT32)  # |r| <= pi / 4
        square = r * r
        odd = fma(r * square, _polynomial(square, (-0.16666654, 0.00833215, -0.00019513801)), r).intrinsic(
            "copysign", r
        )
        even = _polynomial(square, (1, -0.5, 0.041666646, -0.0013887301, 2.4431463e-05))
        value = select((quadrant & 1) == 0, odd, even)
        return (value.bits_as(INT32) ^ ((quadrant & 2) << 30)).bits_as(FLOAT32)

    far = abs(x) > 2**24
    near = reduced()
    return branch(~far.any(), lambda: near, lambda: select(far, library(name, x), near))


@_float32_only
def sin(x: Vec) -> Vec:
    return _sine(x, 0, "sin")


@_float32_only
def cos(x: Vec) -> Vec:
    return _sine(x, 1, "cos")
