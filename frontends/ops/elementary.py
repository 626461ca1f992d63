"""The elementary functions that are no ops of their own. Each stays accurate near 0 and for large values."""

import functools
import math

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.basic import (
    bitcast,
    cos,
    exp,
    isinf,
    like,
    log,
    maximum,
    minimum,
    rint,
    rounds_once,
    sin,
    sqrt,
    tanh,
    where,
)
from graphkiln.frontends.tensor import Axes, Operand, Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, FLOAT64

# (atan(t) - t) / t³ as a polynomial in t², highest power first, interpolated at Chebyshev's nodes for t < tan(π/8).
_ATAN = {
    FLOAT32: (-0.06451928, 0.10743731, -0.14263956, 0.1999954, -0.3333333),
    FLOAT64: (
        -0.019176887119062257, 0.03923165829558719, -0.0508544973794026, 0.0585814891280221, -0.06664511447381948,
        0.07692183190826087, -0.09090904578123903, 0.11111111015256361, -0.14285714284666542, 0.1999999999999552,
        -0.3333333333333333,
    ),
}  # fmt: skip
_BITS_AT_ONCE = 6  # Of an integer exponent. With more, most powers overflow.
_HUGE = 1e9  # Beyond it, x² + 1 rounds to x² in any float, and soon overflows.


def bits_of(x: Tensor) -> Tensor:
    """As a signed integer of the same width."""
    return bitcast(x, f"i{x.dtype.itemsize}")


def signbit(x: Tensor) -> Tensor:
    """True for -0.0 too, and for a NaN that has the sign."""
    return bits_of(x) < 0


def copysign(x: Tensor, sign: Tensor) -> Tensor:
    """It works on the bits, since a NaN has a sign too."""
    magnitude = 2 ** (8 * x.dtype.itemsize - 1) - 1
    return bitcast(bits_of(x) & magnitude | bits_of(sign) & ~magnitude, x.dtype)


@rounds_once
def hypot(a: Tensor, b: Operand) -> Tensor:
    """The squares could overflow."""
    a, b = abs(a), abs(like(a, b))
    large, small = maximum(a, b), minimum(a, b)
    ratio = where(large == 0, 0, small / large)
    return where(isinf(a) | isinf(b), math.inf, large * sqrt(ratio * ratio + 1))


def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Of integers, with an exponent that is data and is not negative. It takes one step for each bit."""
    builder = base.builder

    def steps(values: list[Tensor]) -> list[Tensor]:
        result, square, rest = values
        for _ in range(_BITS_AT_ONCE):
            result, square, rest = where(rest & 1 == 1, result * square, result), square * square, rest >> 1
        return [result, square, rest]

    def start() -> list[Tensor]:
        return [builder.inside(x.broadcast_to((base + exponent).shape)) for x in (like(base, 1), base, exponent)]

    def all_bits() -> Tensor:
        return builder.loop(-(-8 * base.dtype.itemsize // _BITS_AT_ONCE), start(), lambda _, x: steps(x))[0]

    if builder.varies(exponent):
        return all_bits()
    small = dims.minimum(builder.measure(exponent.max() < 2**_BITS_AT_ONCE), 1)
    return builder.either(small, lambda: [steps(start())[0]], lambda: [all_bits()])[0]


@rounds_once
def logarithm(x: Tensor, base: int) -> Tensor:
    """A quotient within rounding of an integer is that integer, so that exact powers have exact logarithms."""
    quotient = log(x) / math.log(base)
    whole, error = rint(quotient), 1.5 * float(np.finfo(x.dtype).eps)
    return where(abs(quotient - whole) <= abs(whole) * error, whole, quotient)


@rounds_once
def log1p(x: Tensor) -> Tensor:
    """Kahan's correction: the ratio undoes the rounding of `1 + x`."""
    rounded = x + 1
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


@rounds_once
def expm1(x: Tensor) -> Tensor:
    half = tanh(x * 0.5)
    return where(abs(x) < 1, half * 2 / (1 - half), exp(x) - 1)


@rounds_once
def logaddexp(a: Tensor, b: Operand) -> Tensor:
    b = like(a, b)
    return where(a == b, a + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b))))


@rounds_once
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    peak = x.max(axis, keepdims=True)
    shift = where(isinf(peak), 0, peak)
    total = exp(x - shift).sum(axis, keepdims)
    return log(total) + shift.reshape(total.shape)


@rounds_once
def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


@rounds_once
def atan(x: Tensor) -> Tensor:
    """Turns the angle back by 0, π/4 or π/2, whichever leaves the least."""
    if x.dtype not in _ATAN:
        raise GraphkilnError(f"atan is not defined for {x.dtype}")
    a = abs(x)
    near, far = a < math.tan(math.pi / 8), a > math.tan(3 * math.pi / 8)
    t = where(near, a, where(far, -1, a - 1) / where(far, a, a + 1))
    square, (first, *rest) = t * t, _ATAN[x.dtype]
    tail = functools.reduce(lambda total, term: total * square + term, rest, like(x, first))
    angle = where(near, 0, where(far, math.pi / 2, like(x, math.pi / 4))) + (t + t * square * tail)
    return where(x > 0, angle, where(x < 0, -angle, x))


@rounds_once
def atan2(y: Tensor, x: Operand) -> Tensor:
    x = like(y, x)
    slope = where(abs(y) == abs(x), (y != 0).astype(y.dtype), abs(y / x))  # Neither 0 / 0 nor inf / inf is NaN here.
    angle = atan(slope)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


@rounds_once
def asin(x: Tensor) -> Tensor:
    return atan(x / sqrt((1 - x) * (1 + x)))


@rounds_once
def acos(x: Tensor) -> Tensor:
    return atan(sqrt((1 - x) / (1 + x))) * 2


@rounds_once
def sinh(x: Tensor) -> Tensor:
    return tanh(x) * cosh(x)


@rounds_once
def cosh(x: Tensor) -> Tensor:
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows before cosh does.
    return root * 0.5 * root + 0.5 / root / root


@rounds_once
def asinh(x: Tensor) -> Tensor:
    a = abs(x)
    return copysign(where(a > _HUGE, log(a) + math.log(2), log1p(a + a * a / (sqrt(a * a + 1) + 1))), x)


@rounds_once
def acosh(x: Tensor) -> Tensor:
    above = x - 1
    return where(x > _HUGE, log(x) + math.log(2), log1p(above + sqrt(above) * sqrt(x + 1)))


@rounds_once
def atanh(x: Tensor) -> Tensor:
    a = abs(x)
    return copysign(log1p(a * 2 / (1 - a)) * 0.5, x)
