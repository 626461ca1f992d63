"""Finds the expressions on bytes for which `tile/codes.py` has shorter ways than their plain ops."""

from typing import NamedTuple

from graphkiln.ir.dtypes import FLOAT32, INT8, UINT8
from graphkiln.ir.expr import Apply, Expr, const, is_costly, walk
from graphkiln.ir.ops import Op

_BYTES = UINT8, INT8
_COSTLY, _LOOK_UP = 8, 16  # What a costly op and a look-up are worth, in plain ops.


class Quantizing(NamedTuple):
    primitive: str
    steps: Expr  # The value, in units of its scale.
    zero: Expr  # A code.


def find_quantizing(expr: Expr) -> Quantizing | None:
    """Either the codes, or those as floats and less their zero point, which is how a dequantize of them starts."""
    if expr.dtype != FLOAT32:
        return _codes(expr)
    match expr:
        case Apply(op=Op.SUB, args=(Apply(op=Op.CAST, args=(codes,)), Apply(op=Op.CAST, args=(zero,)))):
            pass
        case Apply(op=Op.CAST, args=(codes,)):
            zero = const(0, codes.dtype)
        case _:
            return None
    found = _codes(codes)
    return found._replace(primitive="nearest_step") if found and found.zero is zero else None


def _codes(expr: Expr) -> Quantizing | None:
    if expr.dtype not in _BYTES or not isinstance(expr, Apply) or expr.op is not Op.CAST:
        return None
    match expr.args[0]:
        case Apply(op=Op.ADD, args=(Apply(op=Op.ROUND, args=(steps,)), Apply(op=Op.CAST, args=(zero,)))):
            pass
        case Apply(op=Op.ROUND, args=(steps,)):
            zero = const(0, expr.dtype)
        case _:
            return None
    return Quantizing("to_codes", steps, zero) if steps.dtype == FLOAT32 and zero.dtype == expr.dtype else None


def find_tables(root: Expr) -> dict[Expr, Expr]:
    """The longest functions from a byte to a byte that are worth a table, as a quantized swish is, with their bytes."""
    behind: dict[Expr, list[Expr]] = {}  # The bytes through which all that varies reaches each, the earliest first.
    for expr in walk(root):
        varying = [behind[operand] for operand in expr.operands if operand.axes] if isinstance(expr, Apply) else []
        common = [byte for byte in varying[0] if all(byte in others for others in varying)] if varying else []
        behind[expr] = [*common, expr] if expr.dtype in _BYTES and expr.axes else common

    def is_table(expr: Expr) -> bool:
        if expr.dtype not in _BYTES or len(behind[expr]) < 2:
            return False
        parts = walk(expr, into=lambda each: each is not behind[expr][0])
        return sum(_COSTLY if is_costly(part) else 1 for part in parts if part.axes) >= _LOOK_UP

    tables: dict[Expr, Expr] = {}
    for expr in filter(is_table, walk(root, into=lambda each: not is_table(each))):
        tables |= {expr: behind[expr][0]} | find_tables(behind[expr][0])
    return tables
