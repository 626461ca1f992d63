"""How dtypes, ops and numbers are spelled in kernel source."""

import numpy as np

from graphkiln.ir.dtypes import FLOAT32, DType, Scalar, kind
from graphkiln.ir.ops import Op

TYPE_NAMES = {
    "bool": "b8",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
}

# Any other op is a function of the op's own name.
PREFIX = {Op.NEG: "-", Op.NOT: "~"}
INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOOR_DIV: "//", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
    Op.SHL: "<<", Op.SHR: ">>", Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=",
}  # fmt: skip


def literal(value: Scalar, dtype: DType) -> str:
    """The shortest text that gives `value` back when it is read as a Python number and converted to `dtype`."""
    if kind(dtype) not in "fs":
        return str(int(value))
    if dtype == FLOAT32 and np.float32(float(short := str(np.float32(value)))) == value:
        return short
    return repr(float(value))


def typed(value: Scalar, dtype: DType) -> str:
    return f"{TYPE_NAMES[dtype.name]}({literal(value, dtype)})"


def applied(op: Op, *args: str) -> str:
    """The arguments of an operator must already be in any parentheses that they need."""
    if op in INFIX:
        return f" {INFIX[op]} ".join(args)
    return PREFIX[op] + args[0] if op in PREFIX else f"{op.value}({', '.join(args)})"
