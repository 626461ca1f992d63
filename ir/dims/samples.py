"""Counterexamples. Most claims that the prover is asked are false, and trying a few values shows that far sooner."""

import zlib
from collections.abc import Callable

from graphkiln.ir.dims.poly import Atom, Axis, Dim, Symbol
from graphkiln.ir.memo import memo

# At each sample point, a symbol is below one of these limits. Its name picks the value, so that symbols differ.
_LIMITS = (1, 3, 13, 1009, 1009, 1_000_003)

_FUNCTIONS: dict[str, Callable[..., int | None]] = {
    "//": lambda a, b: a // b if b else None,
    "%": lambda a, b: a % b if b else None,
    "min": min,
    "max": max,
    "broadcast": lambda *lengths: next((length for length in lengths if length != 1), 1),
}


def ever_negative(dim: Dim) -> bool:
    """Whether a point is known at which `dim` is negative. False says nothing."""
    return any((value := _value(dim, point)) is not None and value < 0 for point in range(len(_LIMITS)))


def _value(dim: Dim, point: int) -> int | None:
    """None where a loop is empty or a divisor is 0: no proof speaks of such a point."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, term in dim.terms:
        for atom in monomial:
            if (factor := _atom_values(atom)[point]) is None:
                return None
            term *= factor
        total += term
    return total


@memo
def _atom_values(atom: Atom) -> list[int | None]:
    return [_atom_value(atom, point) for point in range(len(_LIMITS))]


def _atom_value(atom: Atom, point: int) -> int | None:
    if isinstance(atom, Symbol):
        return zlib.crc32(atom.name.encode(errors="replace"), point) % _LIMITS[point]
    if isinstance(atom, Axis):  # At one of its ends.
        extent = _value(atom.extent, point)
        return None if extent is None or extent < 1 else (extent - 1) * (point % 2)
    args = [_value(arg, point) for arg in atom.args]
    return None if None in args else _FUNCTIONS[atom.function](*args)
