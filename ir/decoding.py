"""One value of a block format, as an expression over loads of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, DType, as_dtype
from graphkiln.ir.expr import Apply, Expr, Index, Reinterpreted, const
from graphkiln.ir.fields import Field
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

    def __and__(self, other: "_Number | Dim") -> "_Number":
        return self.apply(Op.AND, other)

    def __xor__(self, other: "_Number | Dim") -> "_Number":
        return self.apply(Op.XOR, other)

    def __rshift__(self, other: "_Number | Dim") -> "_Number":
        return self.apply(Op.SHR, other)


def _number(value: _Number | Dim, dtype: DType) -> _Number:
    if isinstance(value, _Number):
        return value.to(dtype)
    return _Number(const(value, dtype)) if isinstance(value, int) else _Number(Index(INT64, value)).to(dtype)


def decoded(form: BlockFormat, position: Dim, byte_of_row: Callable[[Dim], Expr], rank: Callable[[Expr], Expr]) -> Expr:
    """`rank` loads an element of the format's `grid_ranks`."""
    start, j = position // form.values * form.nbytes, position % form.values

    def bits(byte: Dim, bit: Dim, count: int) -> _Number:
        value = _Number(byte_of_row(start + byte)).to(INT32)
        value = value if bit == 0 else value >> bit
        return value if bit + count == 8 else value & (1 << count) - 1

    def floating(place: int | tuple[int, ...], dtype: DType) -> _Number:
        if isinstance(place, tuple):
            width, pieces = 4, [bits(byte, 4, 4) for byte in place]
        else:
            width, pieces = 8, [bits(place + byte, 0, 8) for byte in range(dtype.itemsize)]
        word = pieces[0]
        for number, piece in enumerate(pieces[1:], 1):
            word += piece.apply(Op.SHL, width * number)
        return _Number(Reinterpreted(dtype, word.to(as_dtype(f"int{8 * dtype.itemsize}")).expr)).to(FLOAT32)

    def of_group(factor: _Number, multiple: Field | None) -> _Number:
        return factor * multiple(bits, j // form.group) if multiple else factor

    if form.dtype == "int8":
        return _Number(byte_of_row(start)).to(INT8).to(FLOAT32).expr
    if form.fields is None:
        return floating(0, as_dtype(form.dtype)).expr
    code = form.fields.code(bits, j)
    if form.fields.sign:
        code = _Number(rank(code.to(INT64).expr)).to(INT32) + form.fields.sign(bits, j) * (1 << form.bits - 1)
    level: _Number = (_looked_up(form.levels, code) if form.levels else code) - form.zero
    if form.factor == UINT8:  # In two halves, since the whole factor may be a denormal.
        exponent = bits(0, 0, 8)
        half = exponent >> 1
        return (_power_of_two(half - 64) * level * _power_of_two(exponent - half - 64)).expr
    d = floating(form.d, form.factor)
    if form.unit != 1:
        d *= _Number(const(form.unit, FLOAT32))
    value = of_group(d, form.fields.scale) * level
    if form.dmin is None:
        return value.expr
    minimum = of_group(floating(form.dmin, form.factor), form.fields.minimum)
    return (value + minimum if form.adds_minimum else value - minimum).expr


def _looked_up(levels: tuple[int, ...], code: _Number) -> _Number:
    """Each half of the table is the bytes of one constant."""
    halves = (_number(int.from_bytes(levels[n : n + 8], "little", signed=True), INT64) for n in (0, 8))
    low, high = ((half >> (code & 7) * 8 & 255).to(INT32) for half in halves)
    return low + (high - low) * (code >> 3)


def _power_of_two(exponent: _Number) -> _Number:
    return _Number(Reinterpreted(FLOAT32, (exponent + 127).apply(Op.SHL, 23).expr))
