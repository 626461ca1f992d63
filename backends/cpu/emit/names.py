"""How ops and numbers are spelled in kernel source."""

from graphkiln.backends.common import INFIX, literal
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.ops import Op

PREFIX = {Op.NEG: "-", Op.NOT: "~"}  # An op that has no operator is a function of the op's own name.


def typed(value: Scalar, dtype: DType) -> str:
    return f"{TYPE_NAMES[dtype.name]}({literal(value, dtype)})"


def applied(op: Op, *args: str) -> str:
    """The arguments of an operator must already be in any parentheses that they need."""
    if op in INFIX:
        return f" {INFIX[op]} ".join(args)
    return PREFIX[op] + args[0] if op in PREFIX else f"{op.value}({', '.join(args)})"
