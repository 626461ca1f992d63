"""One value of a block format, as an expression over loads of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, INT64, DType, as_dtype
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
    (code, scale, minimum), d = form.fields(bits, position % form.values), floating(form.d, form.factor)
    value: _Number = (d if scale is None else d * scale) * (code - form.zero)
    if form.dmin is None:
        return value.expr
    dmin = floating(form.dmin, form.factor)
    return (value - (dmin if minimum is None else dmin * minimum)).expr
