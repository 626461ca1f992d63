"""Turns the bounds tests of padding into the ranges of loops."""

from collections.abc import Mapping

from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Apply, Const, Expr, Reduce, bounds_tests, tested, walk
from graphkiln.ir.kernel import Loops
from graphkiln.ir.ops import Op, identity


def matters_if(reduction: Reduce) -> list[Expr]:
    """The bounds tests outside which a term changes nothing, as in the padding of a pool."""
    match reduction.body:
        case Apply(op=Op.WHERE, args=(condition, _, Const(value=padding))):
            return bounds_tests(condition) if padding == identity(reduction.combine, reduction.dtype) else []
    return []


def at_every_tap(kernel: Loops, axis: Axis) -> dict[Expr, Dim]:
    """The bounds tests that vary along an axis and along the row, each with its formula at its least."""
    least: dict[Expr, Dim] = {}
    for test in (test for test in walk(kernel.value) if axis in test.axes and not test.axes.isdisjoint(kernel.row)):
        dim = tested(test) or 0
        if dim != 0 and all(isinstance(dims.stride(dim, tap), int) for tap in kernel.row):
            falling = [tap for tap in kernel.row if dims.fixed(dims.stride(dim, tap) or 0) < 0]
            least[test] = dims.substitute(dim, {tap: tap.extent - 1 if tap in falling else 0 for tap in kernel.row})
    return least


def narrowed(axis: Axis, tests: Mapping[Expr, Dim]) -> tuple[Dim, Dim, list[Expr]]:
    """The range of an axis outside which some test's formula is negative, and the tests that this settles."""
    starts: list[Dim] = [0]
    stops, settled = [axis.extent], []
    for test, dim in tests.items():
        slope, rest = dims.linear(dim, axis) or (0, 0)
        if isinstance(slope, int) and slope:
            if slope > 0:
                starts.append(-(rest // slope))
            else:
                stops.append(rest // -slope + 1)
            settled.append(test)
    return dims.maximum(*starts), dims.minimum(*stops), settled
