"""Symbolic integers, for tensor dimensions and for the index arithmetic inside kernels.

A `Dim` is an `int` or a `Poly`: a canonical sum of products of atoms. It is interned, so `==` means "provably equal".
Division is floor division, and dividing by zero gives zero: that only happens where a tensor is empty.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.interned import Interned

# A short formula can expand exponentially. These are far above what real models need.
_MAX_TERMS = 4096
_MAX_ARGUMENTS = 64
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
        _limit(len(self._text), _MAX_TEXT, "characters")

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
    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms, *_terms(other))) if isinstance(other, int | Poly) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Poly):
            return NotImplemented
        _limit(len(self.terms) * len(_terms(other)), _MAX_TERMS, "terms")
        return _collect((tuple(sorted(m + n, key=_order)), c * d) for m, c in self.terms for n, d in _terms(other))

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
            ends: list[float] = [coefficient]
            for atom in monomial:
                products = [a * b if a and b else 0 for a in ends for b in _atom_bounds(atom)]
                ends = [min(products), max(products)]
            low, high = low + ends[0], high + ends[-1]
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
    match _terms(dim):
        case [((atom,), 1)]:
            return atom
    return None


def atoms(dim: Dim) -> Iterator[Atom]:
    """The factors of the terms of `dim`, without looking inside calls."""
    return (atom for monomial, _ in _terms(dim) for atom in monomial)


def variables(dim: Dim) -> tuple[Variable, ...]:
    return () if isinstance(dim, int) else dim.variables


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(*args: Dim) -> Dim:
    return _extremum("min", args, at_most)


def maximum(*args: Dim) -> Dim:
    return _extremum("max", args, lambda a, b: at_most(b, a))


def broadcast(*args: Dim) -> Dim:
    """The length to which all of `args` stretch, given that those other than 1 are equal."""
    lengths = {part for arg in args for part in _arguments("broadcast", arg)} - {1}
    kept: list[Dim] = []
    for length in sorted(lengths, key=lambda length: (isinstance(length, Poly), len(str(length)), str(length))):
        if length == 0 or at_most(2, length):
            return length
        if not any(ones_together(length, other) for other in kept):
            kept.append(length)
            _limit(len(kept), _MAX_ARGUMENTS, "arguments of one broadcast")
    return _call("broadcast", kept) if kept else 1


def ones_together(a: Dim, b: Dim) -> bool:
    """Whether either is 1 only when the other is, as with `n` and `min(n, 512)`. Then neither ever stretches."""

    def deciding(dim: Dim) -> set[Dim]:
        return {part for part in _arguments("min", dim) if not at_most(2, part)}

    return a == b or deciding(a) == deciding(b)


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "//": lambda a, b: _divide(a, b)[0],
    "%": lambda a, b: _divide(a, b)[1],
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, values: Mapping[Variable, Dim]) -> Dim:
    """Replaces variables, all at once, and simplifies."""
    if not any(variable in values for variable in variables(dim)):
        return dim

    def replaced(atom: Atom) -> Dim:
        if isinstance(atom, Call):
            return FUNCTIONS[atom.function](*(substitute(arg, values) for arg in atom.args))
        return values[atom] if atom in values else of(atom)

    return map_atoms(dim, replaced)


def map_atoms(dim: Dim, replaced: Callable[[Atom], Dim]) -> Dim:
    return sum((product(map(replaced, monomial)) * coefficient for monomial, coefficient in _terms(dim)), 0)


def constant_term(dim: Dim) -> int:
    return dict(_terms(dim)).get((), 0)


def linear(dim: Dim, variable: Variable) -> tuple[Dim, Dim] | None:
    """`(slope, rest)` such that `dim == slope * variable + rest`, if neither then depends on the variable."""
    slope, rest = _factor_out(dim, variable)
    return None if variable in variables(slope) or variable in variables(rest) else (slope, rest)


def stride(dim: Dim, variable: Variable) -> Dim | None:
    split = linear(dim, variable)
    return split[0] if split else None


def recombine(dim: Dim) -> Dim:
    """Undoes splits such as `i // n * n + i % n`, which arise when an index is unflattened and flattened again."""
    for atom in atoms(dim):
        if isinstance(atom, Call) and atom.function == "%":
            (a, b), (slope, rest) = atom.args, _factor_out(dim, atom)
            joined = slope * (a - b * (a // b)) + rest
            if count_calls(joined) < count_calls(dim):
                return recombine(joined)
    return dim


def count_calls(dim: Dim, over: type = object) -> int:
    """How many calls it takes to evaluate `dim` as it is printed, of those that depend on a variable of type `over`."""
    calls = (atom for atom in set(atoms(dim)) if isinstance(atom, Call))
    varying = (call for call in calls if any(isinstance(v, over) for v in of(call).variables))
    return sum(1 + sum(count_calls(arg, over) for arg in call.args) for call in varying)


def bounds(dim: Dim) -> tuple[float, float]:
    """An interval that holds every value of `dim`. Its ends may be infinite."""
    return (dim, dim) if isinstance(dim, int) else dim.bounds


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved. False says nothing."""
    gap = b - a  # A run's guards compare plain integers, which must not pile up in the prover's memory.
    return gap >= 0 if isinstance(gap, int) else _never_negative(gap, _PROOF_DEPTH, _PROOF_CASES)


# Canonical form


def _limit(count: int, most: int, things: str) -> None:
    if count > most:
        raise GraphkilnError(f"a length's formula is too large: it expands to more than {most} {things}")


def _terms(dim: Dim) -> tuple[Term, ...]:
    if isinstance(dim, Poly):
        return dim.terms
    return (((), dim),) if dim else ()


def _order(atom: Atom) -> tuple[bool, str]:
    return isinstance(atom, Symbol), str(atom)


def _collect(terms: Iterable[Term]) -> Dim:
    sums: dict[Monomial, int] = defaultdict(int)
    for monomial, coefficient in terms:
        sums[monomial] += coefficient
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums[()]
    return Poly(tuple(sorted(kept, key=lambda term: (not term[0], [_order(atom) for atom in term[0]]))))


def _call(function: str, args: Iterable[Dim]) -> Dim:
    """A call of a commutative, idempotent function."""
    ordered = tuple(sorted(args, key=lambda arg: (isinstance(arg, int), str(arg))))
    return ordered[0] if len(ordered) == 1 else of(Call(function, ordered))


def _arguments(function: str, dim: Dim) -> tuple[Dim, ...]:
    atom = as_atom(dim)
    return atom.args if isinstance(atom, Call) and atom.function == function else (dim,)


def _extremum(function: str, args: Iterable[Dim], beats: Callable[[Dim, Dim], bool]) -> Dim:
    kept: list[Dim] = []
    for arg in args:
        shift = constant_term(arg)
        for candidate in (part + shift for part in _arguments(function, arg - shift)):
            if not any(beats(other, candidate) for other in kept):
                kept = [*(other for other in kept if not beats(candidate, other)), candidate]
                _limit(len(kept), _MAX_ARGUMENTS, f"arguments of one {function}")
    return _call(function, kept)


def _is_division(atom: Atom) -> bool:
    return isinstance(atom, Call) and atom.function in ("//", "%")


# Division


def _quotient(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _factor_out(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    slope = _collect((rest, c) for m, c in _terms(dim) if (rest := _quotient(m, (atom,))) is not None)
    return slope, _collect((m, c) for m, c in _terms(dim) if atom not in m)


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Some `(q, r)` with `a == q * b + r`, where `q` takes the terms that `b` visibly divides."""
    lead, scale = max(_terms(b), key=lambda term: len(term[0]))
    quotient = _collect(
        (rest, c // scale)
        for m, c in _terms(a)
        if (rest := _quotient(m, lead)) is not None and (c % scale == 0 or not m)
    )
    remainder = a - quotient * b
    return (quotient, remainder) if len(_terms(remainder)) <= len(_terms(a)) else (0, a)


def _is_remainder(r: Dim, b: Dim) -> bool:
    return r == 0 or (at_most(0, r) and at_most(r + 1, b))


def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    if b == 0:
        return 0, 0
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if isinstance(b, int) and b < 0:
        quotient, rest = _divide(-a, -b)
        return quotient, -rest
    quotient, rest = _long_division(a, b)
    if _is_remainder(rest, b):
        return quotient, rest
    if at_most(0, b):
        content = math.gcd(*(c for _, c in _terms(b)))
        for factor in sorted({math.gcd(content, c) for m, c in _terms(rest) if m} - {1}, reverse=True):
            high, low = _long_division(rest, factor)
            if _is_remainder(low, factor):  # (4i + j) // 8 is i // 2 when j < 4.
                q, r = _divide(high, b // factor)
                return quotient + q, r * factor + low
        if len(inner := _arguments("//", rest)) == 2:
            return quotient + inner[0] // (inner[1] * b), of(Call("%", (rest, b)))
    return quotient + of(Call("//", (rest, b))), of(Call("%", (rest, b)))


# Proofs

_PROOF_DEPTH = 8
_PROOF_CASES = 2**_PROOF_DEPTH  # They are shared out among the branches of a proof.


def _atom_bounds(atom: Atom) -> tuple[float, float]:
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


def _limits(atom: Atom, upper: bool) -> tuple[Callable[[Iterable[bool]], bool], tuple[Dim, ...]]:
    """Symbolic limits on one side of an atom, and whether a proof needs `any` of them or `all`."""
    match atom:
        case Axis(extent=extent):
            return any, (extent - 1 if upper else 0,)
        case Call("min" | "max" as function, args):
            return (all if upper == (function == "max") else any), args
        case Call("%", (_, b)) if at_most(0, b):
            return any, (b - 1 if upper else 0,)
        case Call("//", (a, b)) if upper and at_most(0, b):
            ends: dict[Variable, Dim] = {v: v.extent - 1 for v in variables(a) if isinstance(v, Axis)}
            count, rest = _long_division(substitute(a, ends) + 1, b)
            if ends and rest == 0 and at_most(a + 1, count * b):
                return any, (count - 1,)
            if at_most(0, a):
                end = _atom_bounds(atom)[1]
                return any, (a, *([int(end)] if math.isfinite(end) else []))
    end = _atom_bounds(atom)[upper]
    return any, ((int(end),) if math.isfinite(end) else ())


@lru_cache(maxsize=1 << 14)
def _never_negative(dim: Dim, depth: int, cases: int) -> bool:
    """Replaces one atom at a time by its limit on the side that makes `dim` smaller."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or cases == 0:
        return low >= 0
    free_axes = [atom for atom in atoms(dim) if isinstance(atom, Axis) and linear(dim, atom)]
    for atom in (*free_axes, *sorted(atoms(dim), key=lambda atom: (not isinstance(atom, Call), -len(str(atom))))):
        slope, rest = _factor_out(dim, atom)
        least, most = bounds(slope)
        if not isinstance(atom, Symbol) and atom not in atoms(slope) and (least >= 0 or most <= 0):
            quantifier, limits = _limits(atom, upper=least < 0)
            if quantifier(_never_negative(slope * limit + rest, depth - 1, cases // len(limits)) for limit in limits):
                return True
            match atom:
                case Call("//", (a, int(b))):  # b * (a // b) is a, or up to b - 1 less.
                    scaled = slope * (a if least < 0 else a - b + 1) + rest * b + b - 1
                    return _never_negative(scaled, depth - 1, cases)
            return False
    return False
