"""Decisions that both back ends must make alike."""

from collections.abc import Sequence

import numpy as np

from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, DType, Scalar, kind
from graphkiln.ir.expr import Apply, Index, Load, Reduce, walk
from graphkiln.ir.kernel import Attention
from graphkiln.ir.ops import Op

_MAX_FLOAT32_TERMS = 1024  # In one lane of a running sum.

# When a row of attention is zero instead of NaN, by the `total` of its weights. See `ops.ZERO_ROWS`.
ZERO_IF = {"masked": "total == 0", "all": "~(total > 0)"}

INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOOR_DIV: "//", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
    Op.SHL: "<<", Op.SHR: ">>", Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=",
}  # fmt: skip


def accumulator_type(reduction: Reduce, length: Dim, lanes: int) -> DType:
    """A long float32 sum is kept in float64, or its later terms would be rounded away."""
    short = dims.at_most(length, _MAX_FLOAT32_TERMS * lanes)
    return FLOAT64 if reduction.dtype == FLOAT32 and reduction.combine is Op.ADD and not short else reduction.dtype


def has_mask(kernel: Attention) -> bool:
    """Whether a query may not see some keys. Their scores are -inf, and their values must not reach it."""
    exprs = walk(kernel.score)
    biased = any(isinstance(expr, Load | Index) and kernel.key in expr.axes for expr in exprs)
    return bool(kernel.limit) or biased or any(isinstance(expr, Apply) and expr.op is Op.WHERE for expr in exprs)


def matrix_layout(load: Load, rows: Axis, columns: Axis) -> tuple[Dim, Dim, Dim]:
    """The start, the row stride and the column stride of an anchor's operand."""
    by_row = dims.linear(load.offset, rows)
    by_column = by_row and dims.linear(by_row[1], columns)
    assert by_row and by_column, "fusion leaves an anchor's operands with fixed strides"
    return by_column[1], by_row[0], by_column[0]


def volume(axes: Sequence[Axis]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def padded(length: Dim, unit: int) -> Dim:
    return dims.ceil_div(length, unit) * unit


def fitted(length: Dim, most: int, least: int = 1) -> int:
    """The smallest power of two that covers `length`, within limits."""
    while most > least and dims.at_most(length, most // 2):
        most //= 2
    return most


def literal(value: Scalar, dtype: DType) -> str:
    """The shortest text that gives `value` back when it is read as a Python number and converted to `dtype`."""
    if kind(dtype) not in "fs":
        return str(int(value))
    if dtype == FLOAT32 and abs(value) < 1e38 and np.float32(float(short := str(np.float32(value)))) == value:
        return short
    return repr(float(value))
