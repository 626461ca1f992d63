"""Finds the expressions that quantize to bytes, for which `tile/codes.py` has shorter ways than their plain ops."""

from typing import NamedTuple

from graphkiln.ir.dtypes import FLOAT32, INT8, UINT8
from graphkiln.ir.expr import Apply, Expr, const
from graphkiln.ir.ops import Op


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
    if expr.dtype not in (UINT8, INT8) or not isinstance(expr, Apply) or expr.op is not Op.CAST:
        return None
    match expr.args[0]:
        case Apply(op=Op.ADD, args=(Apply(op=Op.ROUND, args=(steps,)), Apply(op=Op.CAST, args=(zero,)))):
            pass
        case Apply(op=Op.ROUND, args=(steps,)):
            zero = const(0, expr.dtype)
        case _:
            return None
    return Quantizing("to_codes", steps, zero) if steps.dtype == FLOAT32 and zero.dtype == expr.dtype else None
