"""Converters for ATen's pointwise ops. The operands are promoted to the type that PyTorch gave the result."""

import operator
from collections.abc import Callable

import torch

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.ops import elementary
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.call import AtenNode, Converter, Number, table
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64, kind
from graphkiln.ir.ops import Op

_Function = Callable[..., Tensor]

_DIVISOR = "another divisor: this is an integer division by zero"


def _arithmetic(function: _Function) -> Converter:
    return lambda call, *args: function(*map(call.operand, args))


def _exact(function: _Function) -> Converter:
    """For a function that needs no wider type, and takes bools as they are."""
    return lambda call, *args: function(*map(call.cast, args))


def _comparison(function: _Function) -> Converter:
    return lambda call, *args: function(*(call.cast(x, call.common_type()) for x in args))


def _rounding(function: _Function) -> Converter:
    return lambda call, x: function(x) if kind(x.dtype) in "fs" else x


def _scaled(function: _Function) -> Converter:
    def convert(call: AtenNode, a: Number, b: Number, alpha: Number) -> Tensor:
        return function(call.operand(a), times(call, b, alpha))

    return convert


def times(call: AtenNode, x: Number, factor: Number) -> Tensor:
    return call.operand(x) if not isinstance(factor, Tensor) and factor == 1 else call.operand(x) * call.operand(factor)


def _divisor(call: AtenNode, divisor: Number) -> Tensor:
    """An integer division by zero fails, as it does in PyTorch."""
    value, builder, given = call.operand(divisor), call.builder, call.node.args[1]
    if kind(value.dtype) == "f":
        return value
    with builder.scope(call.node.meta.get("origin", call.node.name)):
        if isinstance(given, torch.fx.Node) and isinstance(given.meta["val"], torch.Tensor):
            builder.assume(builder.measure((value == 0).astype(INT64).sum()), "==", 0, _DIVISOR)
        elif isinstance(given, torch.fx.Node):
            builder.assume(call.scalars.dim(given.meta["val"]), "!=", 0, _DIVISOR)
        elif given == 0:
            raise GraphkilnError("integer division by zero")
    return value


def _division(function: _Function) -> Converter:
    return lambda call, dividend, divisor: function(call.operand(dividend), _divisor(call, divisor))


def _divide(call: AtenNode, dividend: Number, divisor: Number, rounding: str | None = None) -> Tensor:
    a, b = call.operand(dividend), _divisor(call, divisor)
    if rounding == "trunc":
        return ops.trunc(a / b) if kind(a.dtype) == "f" else call.builder.compute(Op.TRUNC_DIV, a, b)
    return a // b if rounding else a / b


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    known = exponent.node.attrs["value"] if exponent.node.op is Op.CONSTANT and not exponent.ndim else None
    if kind(base.dtype) == "f":
        return 1 / ops.sqrt(base) if known == -0.5 else ops.sqrt(base) if known == 0.5 else base**exponent
    if known is not None and known >= 0:
        return base**exponent
    inverse = ops.where(abs(base) == 1, ops.where(exponent & 1 == 1, base, 1), 0)  # Only 1 and -1 have a whole one.
    return ops.where(exponent < 0, inverse, elementary.integer_power(base, exponent))


def _clamp(call: AtenNode, x: Tensor, low: Number | None, high: Number | None) -> Tensor:
    x = call.cast(x) if low is None else ops.maximum(call.cast(x), call.cast(low))
    return x if high is None else ops.minimum(x, call.cast(high))


def _round_decimals(call: AtenNode, x: Tensor, decimals: int) -> Tensor:
    x, scale = call.operand(x), 10.0 ** abs(decimals)
    return ops.rint(x * scale) / scale if decimals >= 0 else ops.rint(x / scale) * scale


def _elu(x: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
    return ops.where(x > 0, x * scale, elementary.expm1(x * input_scale) * (alpha * scale))


_ARITHMETIC: dict[str, _Function] = {
    "abs": abs,
    "neg _neg_view": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "mul.Tensor mul.Scalar": operator.mul,
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "exp2": lambda x: 2**x,
    "log2": lambda x: elementary.logarithm(x, 2),
    "log10": lambda x: elementary.logarithm(x, 10),
    "copysign.Tensor copysign.Scalar": elementary.copysign,
    "hypot": elementary.hypot,
    "fmax": lambda a, b: ops.where((a < b) | ops.isnan(a), b, a),
    "fmin": lambda a, b: ops.where((a > b) | ops.isnan(a), b, a),
    "silu": lambda x: x / (1 + ops.exp(-x)),
    "leaky_relu": lambda x, slope: ops.where(x > 0, x, x * slope),
    "elu": _elu,
    **{name: getattr(ops, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "erf", "relu", "sigmoid")},
    **{name: getattr(elementary, name) for name in ("log1p", "expm1", "logaddexp", "tan", "sinh", "cosh")},
    **{name: getattr(elementary, name) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
}
_EXACT: dict[str, _Function] = {
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "bitwise_not logical_not": operator.invert,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor logical_and": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor logical_or": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor logical_xor": operator.xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": operator.lshift,
    "__lshift__.Tensor __lshift__.Scalar": operator.lshift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": operator.rshift,
    "__rshift__.Tensor __rshift__.Scalar": operator.rshift,
}
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge

CONVERTERS = table(
    {
        **{names: _arithmetic(function) for names, function in _ARITHMETIC.items()},
        **{names: _exact(function) for names, function in _EXACT.items()},
        **{f"{f.__name__}.Tensor {f.__name__}.Scalar": _comparison(f) for f in _COMPARISONS},
        "add.Tensor add.Scalar": _scaled(operator.add),
        "sub.Tensor sub.Scalar": _scaled(operator.sub),
        "floor_divide floor_divide.Scalar": _division(operator.floordiv),
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _division(operator.mod),
        "fmod.Tensor fmod.Scalar": _division(lambda a, b: a.builder.compute(Op.REM, a, b)),
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor": _rounding(ops.floor),
        "ceil": _rounding(ops.ceil),
        "trunc": _rounding(ops.trunc),
        "round": _rounding(ops.rint),
        "round.decimals": _round_decimals,
        "clamp clamp.Tensor hardtanh": _clamp,
        "gelu": lambda call, x, approximate: ops.gelu(x, approximate == "tanh"),
        "isnan": lambda call, x: ops.isnan(x),
        "isinf": lambda call, x: ops.isinf(x),
        "signbit": lambda call, x: elementary.signbit(x if kind(x.dtype) == "f" else x.astype(FLOAT32)),
        "where.self prims::where": lambda call, mask, a, b: ops.where(mask.astype(BOOL), call.cast(a), call.cast(b)),
    }
)
