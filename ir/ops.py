"""The op set, and the facts about each op that passes look up."""

from dataclasses import dataclass
from enum import Enum

from graphkiln.ir.dtypes import DType, Scalar, extremes


class Op(Enum):
    """Each value is the op's name in `.gkir` files, so it never changes. docs/ir.md defines them."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and every pass looks up every node's op.

    INPUT = "input"
    CONSTANT = "constant"
    STATE = "state"

    NEG = "neg"
    ABS = "abs"
    NOT = "invert"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    TANH = "tanh"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    FLOOR_DIV = "floor_div"
    TRUNC_DIV = "trunc_div"
    REM = "rem"
    POW = "pow"
    MIN = "min"
    MAX = "max"
    AND = "bit_and"
    OR = "bit_or"
    XOR = "bit_xor"
    SHL = "shl"
    SHR = "shr"
    EQ = "eq"
    NE = "ne"
    LT = "lt"
    LE = "le"
    WHERE = "where"
    CAST = "cast"
    BITCAST = "bitcast"
    QUANTIZE = "quantize"
    DEQUANTIZE_LINEAR = "dequantize_linear"

    IOTA = "iota"
    DIM = "dim"
    RESHAPE = "reshape"
    PERMUTE = "permute"
    BROADCAST = "broadcast"
    SLICE = "slice"
    WINDOWS = "windows"
    CONCAT = "concat"
    GATHER = "gather"
    SCATTER = "scatter"
    DEQUANTIZE = "dequantize"

    REDUCE = "reduce"
    SCAN = "scan"
    ARGSORT = "argsort"
    SORT = "sort"

    MATMUL = "matmul"
    CONV = "conv"
    ATTENTION = "attention"

    CARRIED = "carried"
    LOOP = "loop"
    FINAL = "final"
    WHEN = "when"
    EITHER = "either"

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Pointwise:
    arity: int
    kinds: str  # The classes of dtype it takes; see dtypes.KINDS.
    compares: bool = False  # The result is bool.
    costly: bool = False  # Worth a trip through memory to avoid computing it twice.


POINTWISE = {
    **dict.fromkeys((Op.NEG, Op.ABS), Pointwise(1, "iuf")),
    Op.NOT: Pointwise(1, "biu"),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.ROUND), Pointwise(1, "f")),
    **dict.fromkeys((Op.SQRT, Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS), Pointwise(1, "f", costly=True)),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL), Pointwise(2, "iuf")),
    **dict.fromkeys((Op.DIV, Op.POW), Pointwise(2, "f", costly=True)),
    **dict.fromkeys((Op.FLOOR_DIV, Op.TRUNC_DIV), Pointwise(2, "iu", costly=True)),
    Op.REM: Pointwise(2, "iuf", costly=True),
    **dict.fromkeys((Op.MIN, Op.MAX), Pointwise(2, "biuf")),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), Pointwise(2, "biu")),
    **dict.fromkeys((Op.SHL, Op.SHR), Pointwise(2, "iu")),
    **dict.fromkeys((Op.EQ, Op.NE, Op.LT, Op.LE), Pointwise(2, "biuf", compares=True)),
    Op.WHERE: Pointwise(3, "biufs"),
    Op.CAST: Pointwise(1, "biufs"),
    Op.BITCAST: Pointwise(1, "iufs"),
    Op.QUANTIZE: Pointwise(3, "iu", costly=True),  # The kinds of these two are those of the codes.
    Op.DEQUANTIZE_LINEAR: Pointwise(3, "iu"),
}

LEAVES = frozenset({Op.INPUT, Op.CONSTANT, Op.STATE})
# Index arithmetic on one operand.
VIEWS = frozenset({Op.RESHAPE, Op.PERMUTE, Op.BROADCAST, Op.SLICE, Op.WINDOWS, Op.WHEN})
GENERATORS = frozenset({Op.IOTA, Op.DIM})  # Index arithmetic on none.
SORTS = frozenset({Op.ARGSORT, Op.SORT})
ANCHORS = frozenset({Op.MATMUL, Op.CONV, Op.ATTENTION})
CONTROL = frozenset({Op.CARRIED, Op.LOOP, Op.FINAL})  # Their values do not follow from their operands' alone.
COMBINERS = (Op.ADD, Op.MUL, Op.MIN, Op.MAX)  # What a reduction or a scan folds with.


# The narrowest integers to which an anchor on float32 may round its operands. A back end may always do better.
# An integer type. After it may come the most values under one scale, or the most points of a Winograd transform.
ROUNDINGS = "int16", "int16/w4", "int8/32", "int8"

# What attention makes of a row of scores whose softmax is NaN. "none": NaN. "masked": zeros if every score is -inf, as
# PyTorch's attention does. "all": zeros also if a score is NaN or +inf, as PyTorch's ONNX export of it does.
ZERO_ROWS = ("none", "masked", "all")


def identity(combine: Op, dtype: DType) -> Scalar:
    """The result of folding no values."""
    least, greatest = extremes(dtype)
    return {Op.ADD: 0, Op.MUL: 1, Op.MIN: greatest, Op.MAX: least}[combine]
