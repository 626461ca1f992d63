"""One value of a block format, as an expression over loads of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, DType, as_dtype
from graphkiln.ir.expr import Apply, Expr, Index, Reinterpreted, const
from graphkiln.ir.ops import Op
from graphkiln.ir.quantized import BlockFormat


@dataclass(frozen=True)
class _Number:
    """An expression with Python's operators."""

    expr: Expr

    def apply(self, op: Op, other: "_Number | Dim") -> "_Number":
        dtype = self.expr.dtype
        return _Number(Apply(dtype, op, (self.expr, _number(other, dtype).expr)))

    def to(self, dtype: DType) -> "_Number":
        return self if dtype == self.expr.dtype else _Number(Apply(dtype, Op.CAST, (self.expr,)))

    def __add__(self, other: "_Number | Dim") -> "_Number":
        return self.apply(Op.ADD, other)

    def __sub__(self, other: "_Number | Dim") -> "_Number":
        return self.apply(Op.SUB, other)

    def __mul__(self, other: "_Number | Dim") -> "_Number":
        return self.apply(Op.MUL, other)


def _number(value: _Number | Dim, dtype: DType) -> _Number:
    if isinstance(value, _Number):
        return value.to(dtype)
    return _Number(const(value, dtype)) if isinstance(value, int) else _Number(Index(INT64, value)).to(dtype)


def decoded(form: BlockFormat, position: Dim, byte_of_row: Callable[[Dim], Expr]) -> Expr:
    start = position // form.values * form.nbytes

    def bits(byte: Dim, bit: Dim, count: int) -> _Number:
        value = _Number(byte_of_row(start + byte)).to(INT32)
        value = value if bit == 0 else value.apply(Op.SHR, bit)
        return value if bit + count == 8 else value.apply(Op.AND, (1 << count) - 1)

    def floating(byte: int, dtype: DType) -> _Number:
        word = bits(byte, 0, 8)
        for higher in range(1, dtype.itemsize):
            word += bits(byte + higher, 0, 8).apply(Op.SHL, 8 * higher)
        return _Number(Reinterpreted(dtype, word.to(as_dtype(f"int{8 * dtype.itemsize}")).expr)).to(FLOAT32)

    if form.dtype == "int8":
        return _Number(byte_of_row(start)).to(INT8).to(FLOAT32).expr
    if form.fields is None:
        return floating(0, as_dtype(form.dtype)).expr
    code, scale, minimum = form.fields(bits, position % form.values)
    level: _Number = (_looked_up(form.levels, code) if form.levels else code) - form.zero
    if form.factor == UINT8:  # In two halves, since the whole factor may be a denormal.
        exponent = bits(form.d, 0, 8)
        half = exponent.apply(Op.SHR, 1)
        return (_power_of_two(half - 64) * level * _power_of_two(exponent - half - 64)).expr
    d = floating(form.d, form.factor)
    value: _Number = (d if scale is None else d * scale) * level
    if form.dmin is None:
        return value.expr
    dmin = floating(form.dmin, form.factor)
    return value.apply(Op.ADD if form.adds_minimum else Op.SUB, dmin if minimum is None else dmin * minimum).expr


def _looked_up(levels: tuple[int, ...], code: _Number) -> _Number:
    """Each half of the table is the bytes of one constant."""
    halves = (_number(int.from_bytes(levels[n : n + 8], "little", signed=True), INT64) for n in (0, 8))
    low, high = (half.apply(Op.SHR, code.apply(Op.AND, 7) * 8).apply(Op.AND, 255).to(INT32) for half in halves)
    return low + (high - low) * code.apply(Op.SHR, 3)


def _power_of_two(exponent: _Number) -> _Number:
    return _Number(Reinterpreted(FLOAT32, (exponent + 127).apply(Op.SHL, 23).expr))
