"""Recognises the reductions that are pools along a kernel's last axis."""

import math
from dataclasses import dataclass, replace

from graphkiln.backends.common import accumulator_type, volume
from graphkiln.backends.cpu.access import MAX_STEP
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Variable
from graphkiln.ir.expr import Checked, Expr, Index, Load, Reduce, walk
from graphkiln.ir.kernel import MapReduce, substitute

_MAX_STRIDE, _MAX_DILATION, _MAX_SPAN = 8, 16, 4096


@dataclass(frozen=True)
class Window:
    """The terms of `reduction` depend on `axis` and on its `taps` only through `axis * stride + taps * dilation`."""

    reduction: Reduce
    axis: Axis
    taps: Axis
    stride: int
    dilation: int

    def span(self, count: Dim) -> Dim:
        """How many positions of the input `count` neighbouring windows cover."""
        return (count - 1) * self.stride + (self.taps.extent - 1) * self.dilation + 1

    def at(self, kernel: MapReduce, position: Dim) -> Reduce:
        """The reduction whose terms are those at one position of the input, which no window need have a tap at."""
        windows = pow(self.stride, -1, self.dilation)
        taps = (1 - windows * self.stride) // self.dilation
        moved: dict[Variable, Dim] = {self.axis: position * windows, self.taps: position * taps}
        body = substitute(replace(kernel, value=self.reduction.body), moved, {}).value
        return Reduce(body.dtype, self.reduction.combine, body, kernel.row[:-1])


def sliding_window(kernel: MapReduce) -> Window | None:
    """The kernel's one reduction, if neighbouring windows share work: they overlap, or have taps along other axes."""
    reductions = [expr for expr in walk(kernel.value) if isinstance(expr, Reduce)]
    if len(reductions) != 1 or not kernel.axes or kernel.stores_row or kernel.also:
        return None
    (reduction,), axis, (*outer, taps) = reductions, kernel.axes[-1], kernel.row
    steps = _steps(reduction.body, axis, taps)
    if not steps or dims.stride(kernel.offset, axis) != 1:
        return None
    window = Window(reduction, axis, taps, *steps)
    if window.dilation > _MAX_DILATION or dims.at_most(axis.extent, max(window.dilation, MAX_STEP)):
        return None
    if not (dims.at_most(1, taps.extent) and dims.at_most(window.span(1), _MAX_SPAN)):
        return None
    if any(accumulator_type(reduction, terms, 1) != reduction.dtype for terms in (volume(outer), taps.extent)):
        return None
    overlap = not dims.at_most(window.span(1), window.stride)
    return window if window.stride <= _MAX_STRIDE and (outer or overlap) else None


def _steps(body: Expr, axis: Axis, taps: Axis) -> tuple[int, int] | None:
    """The stride and the dilation, if all formulas agree on them and the loads go along memory."""
    ratios = set()
    for expr in walk(body):
        if isinstance(expr, Checked) and not expr.axes.isdisjoint([axis, taps]):
            return None
        if isinstance(expr, Load | Index):
            formula = expr.offset if isinstance(expr, Load) else expr.dim
            stride, dilation = dims.stride(formula, axis), dims.stride(formula, taps)
            if not (isinstance(stride, int) and isinstance(dilation, int)):
                return None
            if step := math.gcd(stride, dilation):
                if stride * dilation <= 0 or (isinstance(expr, Load) and step > MAX_STEP):
                    return None
                ratios.add((abs(stride) // step, abs(dilation) // step))
    return ratios.pop() if len(ratios) == 1 else None
