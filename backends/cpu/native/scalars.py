"""Index arithmetic: the operators on plain integers and bools. Each takes a builder and LLVM values.

Division rounds down, and by zero it gives zero, as in `ir.dims`. A constant divisor is positive.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from graphkiln.backends.cpu.tile.vec import I64

Scalar = Callable[..., Any]


def _wide(b: Any, x: Any) -> Any:
    return x if x.type == I64 else b.zext(x, I64)


def _arithmetic(name: str) -> Scalar:
    return lambda b, x, y: getattr(b, name)(_wide(b, x), _wide(b, y))


def _bitwise(name: str) -> Scalar:
    return lambda b, x, y: getattr(b, name)(*((x, y) if x.type == y.type else (_wide(b, x), _wide(b, y))))


def _comparison(symbol: str) -> Scalar:
    return lambda b, x, y: b.icmp_signed(symbol, _wide(b, x), _wide(b, y))


def _fixed(x: Any) -> int | None:
    return x.constant if isinstance(x, ir.Constant) else None


def _floor_div(b: Any, x: Any, y: Any) -> Any:
    if (divisor := _fixed(y)) and divisor & (divisor - 1) == 0:
        return b.ashr(x, I64(divisor.bit_length() - 1))
    if divisor:  # A negative number's complement is not negative, and has the complement of its quotient.
        sign = b.ashr(x, I64(63))
        return b.xor(b.udiv(b.xor(x, sign), y), sign)
    by_zero = b.icmp_signed("==", y, I64(0))
    safe = b.select(by_zero, I64(1), y)
    quotient = b.sdiv(x, safe)
    inexact = b.icmp_signed("!=", b.mul(quotient, safe), x)
    return b.select(by_zero, y, b.add(quotient, b.select(inexact, b.ashr(b.xor(x, safe), I64(63)), I64(0))))


def _floor_mod(b: Any, x: Any, y: Any) -> Any:
    if (divisor := _fixed(y)) and divisor & (divisor - 1) == 0:
        return b.and_(x, I64(divisor - 1))
    rest = b.sub(x, b.mul(_floor_div(b, x, y), y))
    return rest if divisor else b.select(b.icmp_signed("==", y, I64(0)), y, rest)


def _extremum(symbol: str) -> Scalar:
    return lambda b, *args: functools.reduce(lambda x, y: b.select(b.icmp_signed(symbol, x, y), x, y), args)


def _broadcast(b: Any, *args: Any) -> Any:
    return functools.reduce(lambda x, y: b.select(b.icmp_signed("==", x, I64(1)), y, x), args)


ON_SCALARS: dict[object, Scalar] = {
    **{getattr(operator, name): _arithmetic(name) for name in ("add", "sub", "mul")},
    **{getattr(operator, name): _bitwise(name) for name in ("and_", "or_", "xor")},
    **{
        getattr(operator, name): _comparison(symbol)
        for name, symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
    operator.lshift: _arithmetic("shl"),
    operator.rshift: _arithmetic("ashr"),
    operator.floordiv: _floor_div,
    operator.mod: _floor_mod,
    operator.neg: lambda b, x: b.neg(_wide(b, x)),
    "min": _extremum("<"),
    "max": _extremum(">"),
    "broadcast": _broadcast,
}
