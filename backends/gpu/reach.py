"""How large the integers of a kernel's index arithmetic can become, which decides whether 32 bits hold them."""

import math

from graphkiln.backends.common import volume
from graphkiln.ir import dims
from graphkiln.ir.dims import Atom, Axis, Call, Dim, Poly, Symbol
from graphkiln.ir.dims.poly import Monomial, collect, terms_of
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Attention, Conv, Kernel, MapReduce, Matmul, Scan, Scatter, Sort, contents
from graphkiln.ir.memo import memo


@memo
def reach(kernel: Kernel) -> Dim:
    """A formula of the kernel's lengths that no index exceeds in magnitude.

    Terms are not allowed to cancel, since each is added to a pointer on its own.
    """
    items = contents(kernel)
    formulas = [item for item in items if isinstance(item, Poly)]
    extents = [item.extent for item in items if isinstance(item, Axis)]
    starts = [item.offset for item in items if isinstance(item, Load)]
    greatest: dict[Monomial, int] = {}
    for formula in (*formulas, *extents, *starts, kernel.offset, *_implied(kernel)):
        for part in dims.subformulas(formula):
            for monomial, coefficient in terms_of(_magnitude(part)):
                greatest[monomial] = max(coefficient, greatest.get(monomial, 0))
    return collect(greatest.items())


def _implied(kernel: Kernel) -> list[Dim]:
    """The indices that a printer makes up: those of joined axes, of packed weights, and of copies in scratch."""
    match kernel:
        case Matmul():
            return [kernel.n.extent * kernel.k.extent]
        case Conv():
            windows = zip(kernel.positions, kernel.strides, kernel.taps, kernel.dilations, kernel.pads, strict=True)
            return [
                volume((*kernel.axes, kernel.n, kernel.k)) * math.prod(kernel.taps),
                volume((*kernel.axes, kernel.k, *kernel.inputs)),
                *(axis.extent * stride + taps * dilation + pad for axis, stride, taps, dilation, pad in windows),
            ]
        case Attention():
            return [kernel.window]
        case Sort():
            return [2 * volume((*kernel.axes, *kernel.row))]
        case Scatter():
            return [volume((*kernel.axes, *kernel.row))]
    assert isinstance(kernel, MapReduce | Scan)
    return [volume(kernel.axes), volume(kernel.row)]


@memo
def _magnitude(formula: Dim) -> Dim:
    """A bound that has no axes, and in which no term is negative."""
    return sum((abs(c) * dims.product(map(_atom_magnitude, atoms)) for atoms, c in terms_of(formula)), 0)


def _atom_magnitude(atom: Atom) -> Dim:
    own = dims.of(atom)
    low, high = dims.bounds(own)
    if math.isfinite(low) and math.isfinite(high):
        return int(max(-low, high))
    if low >= 0 and _is_invariant(own):
        return own
    match atom:
        case Axis(extent=limit) | Call("%", (_, limit)):
            return _magnitude(limit)
        case Call("//", (a, b)):
            divisible = _is_invariant(b) and dims.bounds(b)[0] >= 0
            return dims.of(Call("//", (_magnitude(a), b))) + 1 if divisible else _magnitude(a)
    assert isinstance(atom, Call), "a symbol is never negative"
    return sum(map(_magnitude, atom.args), 0)


def _is_invariant(formula: Dim) -> bool:
    return all(isinstance(variable, Symbol) for variable in dims.variables(formula))
