"""Prints scalar expressions as operations on Triton's blocks."""

import math
from collections.abc import Iterable

import numpy as np

from graphkiln.backends.common import INFIX, literal
from graphkiln.backends.gpu.emit.function import GpuFunction
from graphkiln.backends.writer import Scope, enclosed
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64, DType, Scalar, extremes, kind
from graphkiln.ir.expr import Apply, Checked, Const, Expr, Index, Load, Reinterpreted
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.driver import CHECK_WORDS

# By op, and then by the first class of dtype that matches; "" matches any. `{}` is an operand, safe beside operators.
_SPELLINGS: dict[Op, dict[str, str]] = {
    **{op: {"": f"{{}} {symbol} {{}}"} for op, symbol in INFIX.items()},  # Some are overridden below.
    Op.NEG: {"f": "{} * -1.0", "": "0 - {}"},  # Triton's own negation loses the sign of zero.
    Op.ABS: {"": "tl.abs({})"},
    Op.NOT: {"b": "{} == 0", "": "0 - {} - 1"},
    Op.FLOOR: {"": "tl.floor({})"},
    Op.CEIL: {"": "tl.ceil({})"},
    Op.ROUND: {"": "libdevice.rint({})"},
    Op.SQRT: {"": "libdevice.sqrt_rn({})"},
    **{op: {"": f"libdevice.{op.value}({{}})"} for op in (Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS)},
    Op.POW: {"": "libdevice.pow({}, {})"},
    Op.REM: {"f": "libdevice.fmod({}, {})", "": "rem({}, {})"},
    **{op: {"": f"{op.value}({{}}, {{}})"} for op in (Op.FLOOR_DIV, Op.TRUNC_DIV, Op.SHL, Op.SHR)},
    Op.MIN: {"b": "{} & {}", "": "minimum({}, {})"},
    Op.MAX: {"b": "{} | {}", "": "maximum({}, {})"},
    Op.LT: {"b": "({} == 0) & {}", "": "{} < {}"},
    Op.LE: {"b": "({} == 0) | {}", "": "{} <= {}"},
    Op.WHERE: {"": "tl.where({}, {}, {})"},
}


def type_name(dtype: DType) -> str:
    return "tl." + {"bool": "int1", "bfloat16": "uint16"}.get(dtype.name, dtype.name)


def pointer(address: str, dtype: DType) -> str:
    return f"{enclosed(address)}.to(tl.pointer_type({type_name(dtype)}))"


def scratch_of(dtype: DType) -> str:
    return "scratch" if dtype == FLOAT32 else pointer("scratch", dtype)


def typed(value: Scalar, dtype: DType, shape: str = "()") -> str:
    if kind(dtype) == "s" or (kind(dtype) == "f" and not _plain(value, dtype) and not math.isinf(value)):
        bits = (
            f"tl.full({shape}, {np.asarray(value, dtype).view(f'u{dtype.itemsize}'):#x}, tl.uint{8 * dtype.itemsize})"
        )
        return bits if dtype.name == "bfloat16" else f"{bits}.to({type_name(dtype)}, bitcast=True)"
    number = f'float("{value}")' if math.isinf(value) else literal(value, dtype)
    return f"tl.full({shape}, {number}, {type_name(dtype)})"


def _plain(value: Scalar, dtype: DType) -> bool:
    """Whether Triton keeps a number as it is. It would drop the sign of -0.0, and take a denormal for a float64."""
    if kind(dtype) != "f":
        return dtype != BOOL
    return math.copysign(1, value) > 0 if value == 0 else np.finfo(dtype).tiny <= abs(value) <= np.finfo(dtype).max


def applied(op: Op, dtype: DType, *args: str) -> str:
    """`dtype` is that of the operands."""
    spelling = next(text for kinds, text in _SPELLINGS[op].items() if kind(dtype) in kinds or not kinds)
    if op is Op.DIV and dtype == FLOAT32:
        spelling = "tl.div_rn({}, {})"  # `/` is approximate.
    return spelling.format(*(args if spelling.endswith(")") else map(enclosed, args)))


def cast(text: str, source: DType, target: DType) -> str:
    if source == target:
        return text
    if kind(source) == "s":
        wide = f"from_bfloat16({text})" if source.name == "bfloat16" else f"{enclosed(text)}.to(tl.float32)"
        return cast(wide, FLOAT32, target)
    if kind(target) == "s":
        wide = cast(text, source, FLOAT32)
        return f"to_bfloat16({wide})" if target.name == "bfloat16" else f"{enclosed(wide)}.to(tl.float16)"
    if target == BOOL:
        return f"{enclosed(text)} != 0"
    if kind(source) == "f" and kind(target) in "iu":
        return f"saturate({text}, {', '.join(typed(end, target) for end in extremes(target))})"
    return f"{enclosed(text)}.to({type_name(target)})"


class Values(Scope):
    function: GpuFunction

    def __init__(self, function: GpuFunction) -> None:
        super().__init__(function)
        self.blocks: dict[Axis, str | None] = {}  # The axes whose variables are blocks, and each one's mask.

    def lay_out(self, axis: Axis, positions: str, masked: bool = True, end: str = "") -> None:
        self.function.line(f"{axis} = {positions}")
        self.blocks[axis] = f"{axis}_valid" if masked else None
        if masked:
            self.function.line(f"{axis}_valid = {axis} < {end or self.function.index(axis.extent)}")

    def mask(self, axes: Iterable[Axis], also: Expr | None = None) -> str:
        wanted = set(axes)
        parts = list(dict.fromkeys(mask for axis, mask in self.blocks.items() if mask and axis in wanted))
        return " & ".join([*parts, self.operand(also, bare=False)] if also else parts)

    def address(self, base: str, offset: Dim, axes: Iterable[Axis], indirect: Expr | None = None) -> str:
        """It is as wide as `axes`, even where it does not vary along them."""
        terms = [base, *([self.operand(indirect, bare=False)] if indirect else [])]
        if offset != 0:
            terms.append(self.function.index(offset))
        covered, wanted = {*dims.variables(offset), *(indirect.axes if indirect else ())}, set(axes)
        return " + ".join([*terms, *(f"{axis} * 0" for axis in self.blocks if axis in wanted and axis not in covered)])

    def store(self, axes: Iterable[Axis], value: str | None = None, at: Dim | None = None) -> None:
        """Writes a block over `axes`, by default the kernel's value, to the output."""
        kernel = self.function.kernel
        value, mask = in_memory(value or self.operand(kernel.value), kernel.value.dtype), self.mask(axes)
        at = kernel.offset if at is None else at
        self.function.line(f"tl.store({self.address('out', at, axes)}, {value}{f', {mask}' if mask else ''})")

    def load(self, load: Load, axes: Iterable[Axis]) -> str:
        mask = self.mask(axes, load.mask)
        place = self.address(f"x{load.param}", load.offset, axes, load.indirect)
        return from_memory(f"tl.load({place}, {mask}, 0)" if mask else f"tl.load({place})", load.dtype)

    def _print(self, expr: Expr) -> str:
        match expr:
            case Const():
                return typed(expr.value, expr.dtype)
            case Index(dim=int(value)):
                return typed(value, INT64)
            case Index():
                text = self.function.index(expr.dim)
                return text if self.function.wide else f"{enclosed(text)}.to(tl.int64)"
            case Load():
                return self.load(expr, expr.axes)
            case Checked():
                index, wanted = self.operand(expr.index), self.mask(expr.axes, expr.mask) or "True"
                length = self.function.index(expr.length)
                return f"checked({index}, {length}, status + {expr.check * CHECK_WORDS}, {wanted})"
            case Reinterpreted():
                return f"{self.operand(expr.bits, bare=False)}.to({type_name(expr.dtype)}, bitcast=True)"
            case Apply(op=Op.CAST, args=(source,)):
                return cast(self.operand(source), source.dtype, expr.dtype)
            case Apply():
                return applied(expr.op, expr.args[-1].dtype, *(self._argument(expr, arg) for arg in expr.args))
        raise AssertionError(f"{type(expr).__name__} is defined by the kernel's loops")

    def _argument(self, parent: Apply, arg: Expr) -> str:
        """Beside an operator, a plain number takes the other operand's dtype."""
        infix = all(text.startswith("{} ") for text in _SPELLINGS[parent.op].values()) or parent.op in (Op.LT, Op.LE)
        if isinstance(arg, Const) and infix and arg.dtype in (FLOAT32, INT64) and _plain(arg.value, arg.dtype):
            alone = all(isinstance(other, Const) for other in parent.args)
            return self.operand(arg) if alone else literal(arg.value, arg.dtype)
        return self.operand(arg)


def in_memory(value: str, dtype: DType) -> str:
    return f"{enclosed(value)}.to(tl.uint8)" if dtype == BOOL else value


def from_memory(value: str, dtype: DType) -> str:
    return f"{value} != 0" if dtype == BOOL else value
