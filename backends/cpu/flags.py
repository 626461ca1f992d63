"""Reductions to int64 that only count flags, or seek where one is true. Their loops need no tile of int64."""

from graphkiln.ir.dtypes import BOOL, INT64, Scalar
from graphkiln.ir.expr import Apply, Const, Expr, Index, Reduce, const
from graphkiln.ir.ops import Op, identity


def counted_flags(reduction: Reduce) -> Expr | None:
    """The bools that a sum counts, if that is all it does."""
    return _counted(reduction.body) if reduction.combine is Op.ADD else None


def sought_flags(reduction: Reduce) -> Expr | None:
    """The bools that say where the term is a position, if it changes nothing elsewhere, as in argmax."""
    if reduction.combine not in (Op.MIN, Op.MAX):
        return None
    return _sought(reduction.body, identity(reduction.combine, reduction.dtype))


def _counted(term: Expr) -> Expr | None:
    match term:
        case Apply(op=Op.CAST, args=(flag,)) if (flag.dtype, term.dtype) == (BOOL, INT64):
            return flag
        case Apply(op=Op.WHERE, args=(inside, part, Const(value=0))):
            return _within(inside, _counted(part))
    return None


def _sought(term: Expr, nothing: Scalar) -> Expr | None:
    match term:
        case Apply(op=Op.WHERE, args=(inside, part, Const(value=otherwise))) if otherwise == nothing:
            return inside if isinstance(part, Index) else _within(inside, _sought(part, nothing))
    return None


def _within(inside: Expr, flags: Expr | None) -> Expr | None:
    return None if flags is None else Apply(BOOL, Op.WHERE, (inside, flags, const(False, BOOL)))
