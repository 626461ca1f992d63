"""The values of dims in one run."""

import math
from collections import defaultdict
from collections.abc import Mapping

from graphkiln.ir.dims import FUNCTIONS, Atom, Call, Dim, Poly, Shape

TYPICAL_LENGTH = 128  # Every heuristic takes this for a length that is known only at run time.


class Sizes:
    """Values for the symbols, and through them for any dim. Each distinct dim is worked out once."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols
        self._known: dict[Poly, int] = {}

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._known:
            self._known[dim] = sum(c * math.prod(map(self._atom, monomial)) for monomial, c in dim.terms)
        return self._known[dim]

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self, shape))

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Call):
            return self(FUNCTIONS[atom.function](*map(self, atom.args)))
        return self.symbols[atom.name]


def typical(dim: Dim, length: int = TYPICAL_LENGTH) -> int:
    """For heuristics: the value when every symbol is `length`."""
    return Sizes(defaultdict(lambda: length))(dim)
