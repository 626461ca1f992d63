"""What the shapes so far say about the symbols: a model that has a tensor of length `n - 8` only runs where n >= 8."""

from collections.abc import Callable

from graphkiln.ir import dims
from graphkiln.ir.dims import Atom, Call, Dim, Shape


class Facts:
    """Takes the clamps that cannot bite out of later dims. `max(n - 8, 0)` beside `n - 8` would defeat every pass."""

    def __init__(self, rely_on: Callable[[Dim], None]) -> None:
        self._rely_on = rely_on
        self._least: dict[Dim, int] = {}  # Of formulas without a constant term.

    def copy(self) -> "Facts":
        other = Facts(self._rely_on)
        other._least = self._least.copy()
        return other

    def learn(self, shape: Shape) -> None:
        for length in shape:
            if dims.bounds(length)[0] < 0:
                varying, least = _as_bound(length)
                self._least[varying] = max(self._least.get(varying, least), least)

    def simplify(self, dim: Dim) -> Dim:
        return dims.map_atoms(dim, self._atom) if self._least else dim

    def _atom(self, atom: Atom) -> Dim:
        if not isinstance(atom, Call):
            return dims.of(atom)
        args = list(map(self.simplify, atom.args))
        if sign := {"max": 1, "min": -1}.get(atom.function):
            for arg in args.copy():
                if any(self._never_negative(sign * (other - arg)) for other in args if other != arg):
                    args.remove(arg)
        return dims.FUNCTIONS[atom.function](*args)

    def _never_negative(self, dim: Dim) -> bool:
        varying, least = _as_bound(dim)
        if known := self._least.get(varying, least - 1) >= least:
            self._rely_on(dim)
        return known


def _as_bound(dim: Dim) -> tuple[Dim, int]:
    """`dim >= 0`, as a formula in its lowest terms and its least value: `2 * n - 1 >= 0` is `n >= 1`."""
    constant = dims.constant_term(dim)
    factor = dims.content(dim - constant) or 1
    return (dim - constant) // factor, -(constant // factor)
