"""The canonical form of a symbolic integer: a sum of products of atoms. `dims` re-exports what others need of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.interned import Interned
from graphkiln.ir.memo import memo

# A short formula can expand exponentially. These are far above what real models need.
_MAX_TERMS = 4096
_MAX_TEXT = 1 << 16


@dataclass(frozen=True, eq=False)
class Symbol(Interned):
    """A length that is known only at run time. Never negative."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Axis(Interned):
    """A loop variable, from 0 to `extent - 1`."""

    name: str
    extent: Dim

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Call(Interned):
    """An application of one of `FUNCTIONS` that does not simplify."""

    function: str
    args: tuple[Dim, ...]

    def __post_init__(self) -> None:
        limit_size(len(self._text), _MAX_TEXT, "characters")

    @cached_property
    def _text(self) -> str:
        if self.function in ("//", "%"):
            left, right = (f"({arg})" if " " in str(arg) or "-" in str(arg) else str(arg) for arg in self.args)
            return f"{left} {self.function} {right}"
        return f"{self.function}({', '.join(map(str, self.args))})"

    def __str__(self) -> str:
        return self._text


Variable: TypeAlias = Symbol | Axis
Atom: TypeAlias = Symbol | Axis | Call
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


@dataclass(frozen=True, eq=False, repr=False)
class Poly(Interned):
    terms: tuple[Term, ...]  # In a fixed order, with any constant last.

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, (int, Poly)) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, (int, Poly)) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divide(other, self)[1]

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        found = (
            (v for a in atom.args for v in variables(a)) if isinstance(atom, Call) else (atom,) for atom in atoms(self)
        )
        return tuple(dict.fromkeys(v for group in found for v in group))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        low = high = 0.0
        for monomial, coefficient in self.terms:
            ends = [coefficient * end for end in _monomial_bounds(monomial)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @cached_property
    def _text(self) -> str:
        return self.format(str)

    def format(self, spell: Callable[[Atom], str]) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            bare = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and text))
            factors = [f"({spell(a)})" if not bare and _is_division(a) else spell(a) for a in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.append(str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + " * ".join(factors)
        return text

    def __repr__(self) -> str:
        return self._text


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


@memo
def of(atom: Atom) -> Poly:
    return Poly((((atom,), 1),))


def symbol(name: str) -> Poly:
    return of(Symbol(name))


def fixed(dim: Dim) -> int:
    """A dim that is known to hold no symbol."""
    assert isinstance(dim, int), f"{dim} is not fixed"
    return dim


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    match terms_of(dim):
        case [((atom,), 1)]:
            return atom
    return None


def atoms(dim: Dim) -> Iterator[Atom]:
    """The factors of the terms of `dim`, without looking inside calls."""
    return (atom for monomial, _ in terms_of(dim) for atom in monomial)


def subformulas(dim: Dim) -> list[Dim]:
    """`dim`, and the arguments of its calls at any depth."""
    calls = dict.fromkeys(atom for atom in atoms(dim) if isinstance(atom, Call))
    return [dim, *(part for call in calls for arg in call.args for part in subformulas(arg))]


def variables(dim: Dim) -> tuple[Variable, ...]:
    return () if isinstance(dim, int) else dim.variables


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def map_atoms(dim: Dim, replaced: Callable[[Atom], Dim]) -> Dim:
    parts = ((product(map(replaced, monomial)), coefficient) for monomial, coefficient in terms_of(dim))
    return collect((monomial, c * coefficient) for part, coefficient in parts for monomial, c in terms_of(part))


def constant_term(dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    monomial, coefficient = dim.terms[-1]
    return 0 if monomial else coefficient


def content(dim: Dim) -> int:
    """The greatest number that divides every term."""
    return math.gcd(*(coefficient for _, coefficient in terms_of(dim)))


@memo
def by_axes(dim: Dim) -> tuple[Dim, tuple[tuple[Monomial, Dim], ...]]:
    """The part of `dim` that no axis changes, and the factor of each product of atoms that one does change."""
    groups: dict[Monomial, list[Term]] = {}
    for monomial, coefficient in terms_of(dim):
        varying = tuple(atom for atom in monomial if Axis in map(type, of(atom).variables))
        groups.setdefault(varying, []).append((tuple(atom for atom in monomial if atom not in varying), coefficient))
    start = collect(groups.pop((), []))
    return start, tuple((varying, collect(groups[varying])) for varying in sorted(groups, key=_monomial_order))


@memo
def linear(dim: Dim, variable: Variable) -> tuple[Dim, Dim] | None:
    """`(slope, rest)` such that `dim == slope * variable + rest`, if neither then depends on the variable."""
    slope, rest = factor_out(dim, variable)
    return None if variable in variables(slope) or variable in variables(rest) else (slope, rest)


def stride(dim: Dim, variable: Variable) -> Dim | None:
    split = linear(dim, variable)
    return split[0] if split else None


@memo
def count_calls(dim: Dim, over: type = object) -> int:
    """How many calls it takes to evaluate `dim` as it is printed, of those that depend on a variable of type `over`."""
    calls = (atom for atom in set(atoms(dim)) if isinstance(atom, Call))
    varying = (call for call in calls if any(isinstance(v, over) for v in of(call).variables))
    return sum(1 + sum(count_calls(arg, over) for arg in call.args) for call in varying)


def bounds(dim: Dim) -> tuple[float, float]:
    """An interval that holds every value of `dim`. Its ends may be infinite."""
    return (dim, dim) if isinstance(dim, int) else dim.bounds


def limit_size(count: int, most: int, things: str) -> None:
    if count > most:
        raise GraphkilnError(f"a length's formula is too large: it expands to more than {most} {things}")


def terms_of(dim: Dim) -> tuple[Term, ...]:
    if isinstance(dim, Poly):
        return dim.terms
    return (((), dim),) if dim else ()


def _order(atom: Atom) -> tuple[bool, str]:
    return isinstance(atom, Symbol), str(atom)


@memo
def _monomial_order(monomial: Monomial) -> tuple[bool, list[tuple[bool, str]]]:
    return not monomial, [_order(atom) for atom in monomial]


def collect(terms: Iterable[Term]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return _from_ordered(
        [(monomial, sums[monomial]) for monomial in sorted(sums, key=_monomial_order) if sums[monomial]]
    )


def _from_ordered(terms: Sequence[Term]) -> Dim:
    """`collect`, for terms that are already distinct, in order and not zero."""
    if not terms:
        return 0
    return Poly(tuple(terms)) if terms[0][0] else terms[0][1]


@memo
def _add(a: Poly, b: Dim) -> Dim:
    if isinstance(b, Poly):
        return collect(a.terms + b.terms)
    constant = constant_term(a)
    return Poly((a.terms[:-1] if constant else a.terms) + terms_of(constant + b))


@memo
def _multiply(a: Poly, b: Dim) -> Dim:
    limit_size(len(a.terms) * len(terms_of(b)), _MAX_TERMS, "terms")
    if isinstance(b, int):
        return Poly(tuple([(monomial, c * b) for monomial, c in a.terms])) if b else 0
    return collect([(tuple(sorted(m + n, key=_order)), c * d) for m, c in a.terms for n, d in b.terms])


def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    from graphkiln.ir import dims  # Division simplifies by proofs, which are written over this form.

    return dims.divide(a, b)


def _is_division(atom: Atom) -> bool:
    return isinstance(atom, Call) and atom.function in ("//", "%")


def monomial_quotient(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def factor_out(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    places = ((m, m.index(atom), c) for m, c in terms_of(dim) if atom in m)
    slope = collect([(m[:at] + m[at + 1 :], c) for m, at, c in places])
    return slope, _from_ordered([term for term in terms_of(dim) if atom not in term[0]])


def without_factor(dim: Dim, factor: Dim) -> Dim:
    """`dim / factor`, if that is a single atom which every term has, or else `dim`."""
    slope, rest = factor_out(dim, atom) if (atom := as_atom(factor)) else (0, dim)
    return slope if rest == 0 else dim


@memo
def _monomial_bounds(monomial: Monomial) -> tuple[float, float]:
    ends: tuple[float, float] = 1, 1
    for atom in monomial:
        products = [a * b if a and b else 0 for b in atom_bounds(atom) for a in ends]
        ends = min(products), max(products)
    return ends


@memo
def atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return 0, math.inf
    if isinstance(atom, Axis):
        return 0, max(bounds(atom.extent)[1] - 1, 0)
    lows, highs = zip(*map(bounds, atom.args), strict=True)
    match atom.function:
        case "min":
            return min(lows), min(highs)
        case "max":
            return max(lows), max(highs)
        case "broadcast":
            return min(lows), max(highs)
        case "%" if lows[1] >= 0:
            return 0, max(highs[1] - 1, 0)
        case "//" if lows[1] >= 0:
            high = highs[0] // max(lows[1], 1) if math.isfinite(highs[0]) else highs[0]
            return min(lows[0], 0), max(high, 0)
    return -math.inf, math.inf
