"""Prints the operands of a `tl.dot`, in the type that its arithmetic multiplies."""

from collections.abc import Sequence

from graphkiln.backends.gpu.arithmetic import BFLOAT16, Arithmetic
from graphkiln.backends.gpu.emit.values import Values, cast
from graphkiln.backends.writer import enclosed
from graphkiln.ir.dims import Axis
from graphkiln.ir.dtypes import DType, compute_type, kind
from graphkiln.ir.expr import Load


def converted(block: str, dtype: DType, arithmetic: Arithmetic) -> str:
    if kind(dtype) == "s" and dtype == arithmetic.dtype:
        return f"{enclosed(block)}.to(tl.bfloat16, bitcast=True)" if arithmetic is BFLOAT16 else block
    wide = cast(block, dtype, compute_type(dtype))
    return arithmetic.operand.format(enclosed(wide) if arithmetic.operand.startswith("{}.") else wide)


def loaded(values: Values, load: Load, axes: Sequence[Axis], arithmetic: Arithmetic) -> str:
    if arithmetic is BFLOAT16 and load.dtype == arithmetic.dtype:
        place = values.address(base(load.param, arithmetic), load.offset, axes, load.indirect)
        return f"tl.load({place}, {values.mask(axes)}, 0)"
    return converted(values.load(load, axes), load.dtype, arithmetic)


def base(param: int, arithmetic: Arithmetic) -> str:
    """Of a param that holds operands. Loaded as its bits, a bfloat16 would go through registers to be retyped."""
    return f"x{param}.to(tl.pointer_type(tl.bfloat16))" if arithmetic is BFLOAT16 else f"x{param}"
