"""Which of a kernel's numbers could as well be passed at run time. Each is a parameter of the kernel's pattern."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from graphkiln.ir import dims
from graphkiln.ir.dims import Atom, Axis, Call, Dim, Poly
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.expr import Apply, Const, Expr, Index, Load
from graphkiln.ir.kernel import Attention, Conv, Kernel, Loops, MapReduce, Matmul, map_fields, strided_accesses
from graphkiln.ir.ops import Op

_SHORT = 32  # A loop up to this long may be unrolled or take narrower vectors, and such a stride may be shuffled.
_LONG = 4096  # A loop up to this long is one task.
_WIDEST = 64  # Lanes. A length that the lanes divide needs no mask.
_VECTOR = 16
# These are cheaper when their second operand is known.
_BY_CONSTANT = {Op.FLOOR_DIV, Op.TRUNC_DIV, Op.REM, Op.POW, Op.SHL, Op.SHR}


@dataclass(frozen=True)
class Parameter:
    value: Dim | Const
    is_extent: bool = False
    traits: Hashable = None  # What the code gains from knowing. Kernels that differ in it have different patterns.


def fill_parameters(kernel: Kernel, fill: Callable[[Parameter], Any]) -> Kernel:
    """Gives each parameter a dim or an expression. Kernels with the same pattern are asked in the same order."""
    return _Filler(kernel, fill).filled()


def _is_stencil(kernel: Kernel) -> bool:
    """Its row is unrolled, and each tap's address and test for padding fold into constants."""
    if not isinstance(kernel, Loops) or not kernel.row:
        return False
    return len(kernel.row) > 1 or dims.at_most(kernel.row[0].extent + 1, _SHORT)


def _outer_axes(kernel: Kernel) -> tuple[Axis, ...]:
    """Those that do not lie across the lanes of a vector."""
    match kernel:
        case Matmul():
            return (*kernel.axes, kernel.m)
        case Conv():
            return (*kernel.axes, *kernel.positions, *kernel.inputs)
        case Attention():
            return (*kernel.axes, kernel.query)
    if isinstance(kernel, MapReduce) and kernel.axes and kernel.row:
        along_row = strided_accesses(kernel, kernel.row[-1]) <= strided_accesses(kernel, kernel.axes[-1])
        return kernel.axes if along_row else kernel.axes[:-1]
    return kernel.axes[:-1]


def _counted_axes(kernel: Kernel) -> tuple[Axis, ...]:
    """Those whose fixed extent is only a number of iterations: no depth, no part of a layout, and rarely a divisor."""
    if isinstance(kernel, Matmul):
        return (kernel.m,)
    if not isinstance(kernel, Loops) or _is_stencil(kernel) or not kernel.axes:
        return ()
    first, last = kernel.axes[0], kernel.axes[-1]
    ragged = not kernel.row and last.extent % _VECTOR != 0  # Unrolled, only its last vector is masked.
    return (first,) if ragged else (first, last)


class _Filler:
    def __init__(self, kernel: Kernel, fill: Callable[[Parameter], Any]) -> None:
        self.kernel, self.fill = kernel, fill
        self.outer, self.counted, self.is_stencil = _outer_axes(kernel), _counted_axes(kernel), _is_stencil(kernel)
        self.free_strides = isinstance(kernel, Loops) and not self.is_stencil
        self.done: dict[Expr | Axis, Any] = {}

    def filled(self) -> Kernel:
        return map_fields(self.kernel, self._item, offset=self._offset, value=self._operand)

    def _item(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self._item, item))
        if isinstance(item, Poly):
            return self._formula(item, free_start=False, free_strides=False)
        if isinstance(item, Expr | Axis):
            if item not in self.done:
                self.done[item] = self._axis(item) if isinstance(item, Axis) else self._expr(item)
            return self.done[item]
        return item

    def _axis(self, axis: Axis) -> Axis:
        extent = axis.extent
        if isinstance(extent, int) and (axis not in self.counted or extent <= _SHORT):
            return axis
        size = ("fixed", extent <= _LONG) if isinstance(extent, int) else dims.bounds(extent)[1]
        alignment = None if axis in self.outer else math.gcd(dims.content(extent), _WIDEST)
        return Axis(axis.name, self.fill(Parameter(extent, is_extent=True, traits=(size, alignment))))

    def _expr(self, expr: Expr) -> Expr:
        match expr:
            case Load():
                return map_fields(expr, self._item, offset=self._offset)
            case Index():
                return Index(expr.dtype, self._formula(expr.dim, not self.is_stencil, self.free_strides))
            case Apply() if expr.op not in _BY_CONSTANT:
                return Apply(expr.dtype, expr.op, tuple(map(self._operand, expr.args)))
        return map_fields(expr, self._item)

    def _operand(self, expr: Expr) -> Any:
        """Each use of a constant is a parameter of its own: two that are equal here may differ in another kernel."""
        return self.fill(Parameter(expr)) if isinstance(expr, Const) and expr.dtype != BOOL else self._item(expr)

    def _offset(self, offset: Dim) -> Dim:
        return self._formula(offset, free_start=True, free_strides=self.free_strides)

    def _formula(self, dim: Dim, free_start: bool, free_strides: bool) -> Dim:
        """A start and strides that are symbolic are always parameters. The flags say whether fixed ones are too."""
        start, strides = dims.by_axes(dim)
        result: Dim = self.fill(Parameter(start)) if free_start or isinstance(start, Poly) else start
        for atoms, stride in strides:
            if isinstance(stride, Poly) or (free_strides and abs(stride) > _SHORT):
                stride = self.fill(Parameter(stride))
            result += stride * dims.product(dims.of(self._atom(atom)) for atom in atoms)
        return result

    def _atom(self, atom: Atom) -> Any:
        """A call is not simplified again: a proof would take a parameter's value to be a length."""
        return Call(atom.function, self._item(atom.args)) if isinstance(atom, Call) else self._item(atom)
