"""NumPy's ufuncs, over tensors that already have the dtype of the loop that NumPy would pick."""

import math
import operator
from collections.abc import Callable

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.ops import elementary
from graphkiln.frontends.ops.arrays import full_like
from graphkiln.frontends.ops.basic import bitcast, rounds_once
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8, compute_type, kind
from graphkiln.ir.ops import Op

Rule = Callable[..., Tensor]


def _by_kind(kinds: str, special: Rule, general: Rule) -> Rule:
    return lambda x, *rest: (special if kind(x.dtype) in kinds else general)(x, *rest)


def _logical(function: Rule) -> Rule:
    return lambda *args: function(*(arg.astype(BOOL) for arg in args))


def _same(x: Tensor) -> Tensor:
    return x


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.node.op is Op.CONSTANT and not exponent.ndim:
        return base**exponent
    if kind(exponent.dtype) == "i":
        base.builder.measure(exponent.min())  # A negative one fails the run, as it fails in NumPy.
    return elementary.integer_power(base, exponent)


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    def euclid(_: Tensor, values: list[Tensor]) -> list[Tensor]:
        x, y = values[:2]
        for _step in range(4):
            x, y = ops.where(y == 0, x, y), x.builder.compute(Op.REM, x, y)  # The remainder by 0 is 0.
        return [x, y, (y != 0).max().astype(INT64)]

    rounds = 3 * a.dtype.itemsize + 1  # The worst case, Fibonacci's numbers, takes 1.44 steps for each bit.
    start = [*(x.broadcast_to((a + b).shape) for x in (a, b)), a.builder.constant(1)]
    return abs(a.builder.loop(rounds, start, euclid, flag=2)[0])


def _bit_count(x: Tensor) -> Tensor:
    bits = abs(x).astype(f"u{x.dtype.itemsize}").astype("uint64")
    for width, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        bits = (bits & mask) + (bits >> width & mask)
    return (bits * 0x0101010101010101 >> 56).astype(UINT8)


def _is_ordinary(x: Tensor) -> Tensor:
    return (x != 0) & (abs(x) < math.inf)


@rounds_once
def _cbrt(x: Tensor) -> Tensor:
    """A third of the bits guesses the inverse root, which a series mends. A step of Newton's method then rounds it."""
    facts = np.finfo(x.dtype)
    tiny = abs(x) < float(facts.tiny)
    size = ops.where(tiny, abs(x) * 2.0**60, abs(x))
    at_one = int(4 / 3 * (facts.maxexp - 1.05) * 2**facts.nmant)
    inverse = bitcast(at_one - (elementary.bits_of(size) >> 16) * 21845, x.dtype)
    for _ in range(2):
        error = 1 - size * inverse * inverse * inverse
        inverse = inverse + inverse * error * (1 / 3 + error * (2 / 9 + error * (14 / 81)))
    root = size * inverse * inverse
    root = root - (root - size / (root * root)) * (1 / 3)
    return ops.where(_is_ordinary(x), elementary.copysign(ops.where(tiny, root * 2.0**-20, root), x), x)


@rounds_once
def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    b = b.astype(a.dtype)
    return ops.where(a == b, a + 1, ops.maximum(a, b) + elementary.log1p(2 ** -abs(a - b)) / math.log(2))


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """In three factors, since the whole power may be beyond a float's range though the result is not."""
    wide, rest = x.astype(FLOAT64), ops.minimum(ops.maximum(exponent.astype(INT64), -3000), 3000)
    third = rest * 21845 >> 16
    factor, last = (bitcast(part + 1023 << 52, FLOAT64) for part in (third, rest - 2 * third))
    return (wide * factor * factor * last).astype(x.dtype)


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The two share no value, which would have to be stored."""
    wide = x.astype(compute_type(x.dtype))
    return _fraction_of(wide).astype(x.dtype), _exponent_of(wide)


def _fraction_of(x: Tensor) -> Tensor:
    """A denormal is first made normal."""
    facts = np.finfo(x.dtype)
    normal = elementary.bits_of(ops.where(abs(x) < float(facts.tiny), x * 2.0**64, x))
    field = 2 * facts.maxexp - 1 << facts.nmant
    return ops.where(_is_ordinary(x), bitcast(normal & ~field | -facts.minexp << facts.nmant, x.dtype), x)


def _exponent_of(x: Tensor) -> Tensor:
    """A denormal has that of its bits as a whole number, less a constant."""
    facts = np.finfo(x.dtype)
    size = elementary.bits_of(x) & 2 ** (facts.bits - 1) - 1
    whole = elementary.bits_of(size.astype(x.dtype)) >> facts.nmant
    field = size >> facts.nmant
    exponent = ops.where(field == 0, whole + (facts.minexp - facts.nmant), field) + facts.minexp
    return ops.where((size == 0) | (field == 2 * facts.maxexp - 1), 0, exponent)


def _nextafter(x: Tensor, towards: Tensor) -> Tensor:
    """Floats of one sign are in the order of their bits."""
    bits, least = elementary.bits_of(x), 1 - 2 ** (8 * x.dtype.itemsize - 1)
    from_zero = ops.where(towards < 0, least, full_like(bits, 1))
    moved = ops.where(x == 0, from_zero, ops.where((towards > x) == (x > 0), bits + 1, bits - 1))
    return ops.where((x == towards) | ops.isnan(towards), towards, ops.where(ops.isnan(x), x, bitcast(moved, x.dtype)))


def _spacing(x: Tensor) -> Tensor:
    away = full_like(x, math.inf) if kind(x.dtype) == "s" else ops.where(x < 0, -math.inf, full_like(x, math.inf))
    return ops.where(ops.isinf(x), math.nan, _nextafter(x, away) - x)


def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    return elementary.copysign(ops.where(ops.isinf(x), 0, x - ops.trunc(x)), x), ops.trunc(x)


UFUNCS: dict[np.ufunc, Callable[..., Tensor | tuple[Tensor, Tensor]]] = {
    np.add: _by_kind("b", operator.or_, operator.add),
    np.subtract: operator.sub,
    np.multiply: _by_kind("b", operator.and_, operator.mul),
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.fmod: lambda a, b: a.builder.compute(Op.REM, a, b),
    np.divmod: lambda a, b: (a // b, a % b),
    np.power: _by_kind("iu", _integer_power, operator.pow),
    np.float_power: operator.pow,
    np.gcd: _gcd,
    np.lcm: lambda a, b: abs(a) // _gcd(a, b) * abs(b),
    np.matmul: _by_kind("b", lambda a, b: a.astype(INT32) @ b.astype(INT32) > 0, operator.matmul),
    np.negative: operator.neg,
    np.positive: _same,
    np.conjugate: _same,
    np.absolute: _by_kind("b", _same, abs),
    np.fabs: abs,
    np.sign: ops.sign,
    np.signbit: elementary.signbit,
    np.copysign: elementary.copysign,
    np.heaviside: lambda x, at_zero: ops.where(x == 0, at_zero, ops.maximum(ops.sign(x), 0)),
    np.square: lambda x: x * x,
    np.reciprocal: _by_kind("iu", lambda x: ops.where(abs(x) == 1, x, 0), lambda x: 1 / x),
    np.sqrt: ops.sqrt,
    np.cbrt: _cbrt,
    np.hypot: elementary.hypot,
    np.exp: ops.exp,
    np.exp2: lambda x: 2**x,
    np.expm1: elementary.expm1,
    np.log: ops.log,
    np.log2: lambda x: elementary.logarithm(x, 2),
    np.log10: lambda x: elementary.logarithm(x, 10),
    np.log1p: elementary.log1p,
    np.logaddexp: elementary.logaddexp,
    np.logaddexp2: _logaddexp2,
    np.sin: ops.sin,
    np.cos: ops.cos,
    np.tan: elementary.tan,
    np.sinh: elementary.sinh,
    np.cosh: elementary.cosh,
    np.tanh: ops.tanh,
    np.arcsin: elementary.asin,
    np.arccos: elementary.acos,
    np.arctan: elementary.atan,
    np.arctan2: elementary.atan2,
    np.arcsinh: elementary.asinh,
    np.arccosh: elementary.acosh,
    np.arctanh: elementary.atanh,
    **dict.fromkeys((np.deg2rad, np.radians), rounds_once(lambda x: x * (math.pi / 180))),
    **dict.fromkeys((np.rad2deg, np.degrees), rounds_once(lambda x: x * (180 / math.pi))),
    np.floor: _by_kind("biu", _same, ops.floor),
    np.ceil: _by_kind("biu", _same, ops.ceil),
    np.trunc: _by_kind("biu", _same, ops.trunc),
    np.rint: ops.rint,
    np.modf: _modf,
    np.frexp: _frexp,
    np.ldexp: _ldexp,
    np.nextafter: _nextafter,
    np.spacing: _spacing,
    np.minimum: ops.minimum,
    np.maximum: ops.maximum,
    np.fmin: lambda a, b: ops.where((a < b) | ops.isnan(b), a, b),
    np.fmax: lambda a, b: ops.where((a > b) | ops.isnan(b), a, b),
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.isnan: ops.isnan,
    np.isinf: ops.isinf,
    np.isfinite: lambda x: ~(ops.isnan(x) | ops.isinf(x)),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_xor: _logical(operator.xor),
    np.logical_not: _logical(operator.invert),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.bitwise_count: _bit_count,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
}
