"""Symbolic integers, for tensor dimensions and for the index arithmetic inside kernels.

A `Dim` is an `int` or a `Poly`: a canonical sum of products of atoms. It is interned, so `==` means "provably equal".
Division is floor division, and dividing by zero gives zero: that only happens where a tensor is empty.
`poly` holds that form. Here are the functions that simplify by proofs, and the prover, which in turn uses them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from graphkiln.ir.dims.poly import (
    Atom,
    Axis,
    Call,
    Dim,
    Poly,
    Shape,
    Symbol,
    Variable,
    as_atom,
    atom_bounds,
    atoms,
    bounds,
    by_axes,
    collect,
    constant_term,
    content,
    count_calls,
    factor_out,
    fixed,
    limit_size,
    linear,
    map_atoms,
    monomial_quotient,
    of,
    product,
    stride,
    subformulas,
    symbol,
    terms_of,
    variables,
    without_factor,
)
from graphkiln.ir.dims.samples import ever_negative
from graphkiln.ir.memo import memo

__all__ = [
    "FUNCTIONS", "Atom", "Axis", "Call", "Dim", "Poly", "Shape", "Symbol", "Variable", "as_atom", "at_most", "atoms",
    "bounds", "broadcast", "by_axes", "ceil_div", "constant_term", "content", "count_calls", "divide", "factor_out",
    "fixed", "is_at_least", "linear", "map_atoms", "maximum", "minimum", "of", "ones_together", "product", "recombine",
    "stride", "subformulas", "substitute", "symbol", "terms_of", "variables", "without_factor",
]  # fmt: skip

_MAX_ARGUMENTS = 64  # Of a min or a max. Far above what real models need: each new one is compared with all the others.
_MAX_STRETCHED = 1024  # Lengths in one broadcast. A sum of that many inputs has a formula for each partial sum.


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def is_at_least(a: Dim, b: Dim) -> Dim:
    """A formula that is 1 where `a >= b`, and 0 elsewhere."""
    return minimum(maximum(a - b + 1, 0), 1)


def minimum(*args: Dim) -> Dim:
    numbers = [arg for arg in args if not isinstance(arg, Poly)]
    return min(numbers) if len(numbers) == len(args) else _extremum("min", args)


def maximum(*args: Dim) -> Dim:
    numbers = [arg for arg in args if not isinstance(arg, Poly)]
    return max(numbers) if len(numbers) == len(args) else _extremum("max", args)


def broadcast(*args: Dim) -> Dim:
    """The length to which all of `args` stretch, given that those other than 1 are equal."""
    lengths = {part for arg in args for part in _arguments("broadcast", arg)} - {1}
    kept: dict[frozenset[Dim], Dim] = {}
    for length in sorted(lengths, key=lambda length: (isinstance(length, Poly), len(text := str(length)), text)):
        if isinstance(length, int) or at_most(2, length):
            return length
        kept.setdefault(_may_be_one(length), length)
        limit_size(len(kept), _MAX_STRETCHED, "arguments of one broadcast")
    return _call("broadcast", kept.values()) if kept else 1


def ones_together(a: Dim, b: Dim) -> bool:
    """Whether either is 1 only when the other is, as with `n` and `min(n, 512)`. Then neither ever stretches."""
    return a == b or _may_be_one(a) == _may_be_one(b)


@memo
def _may_be_one(dim: Dim) -> frozenset[Dim]:
    """The parts of a minimum that can make it less than 2. Any other dim is its own only part."""
    return frozenset(part for part in _arguments("min", dim) if not at_most(2, part))


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "//": lambda a, b: divide(a, b)[0],
    "%": lambda a, b: divide(a, b)[1],
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, values: Mapping[Variable, Dim]) -> Dim:
    """Replaces variables, all at once, and simplifies."""
    pairs = tuple([(variable, values[variable]) for variable in variables(dim) if variable in values])
    return _substitute(dim, pairs) if pairs else dim


@memo
def _substitute(dim: Dim, pairs: tuple[tuple[Variable, Dim], ...]) -> Dim:
    values = dict(pairs)

    def replaced(atom: Atom) -> Dim:
        if isinstance(atom, Call):
            return FUNCTIONS[atom.function](*(substitute(arg, values) for arg in atom.args))
        return values[atom] if atom in values else of(atom)

    return map_atoms(dim, replaced)


@memo
def recombine(dim: Dim, magnify: bool = True) -> Dim:
    """Undoes splits such as `i // n * n + i % n`, which arise when an index is unflattened and flattened again.

    With `magnify`, it also saves a remainder at the price of large terms that cancel, which 32 bits may not hold.
    """
    for atom in atoms(dim):
        if isinstance(atom, Call) and atom.function == "%":
            (a, b), (slope, rest) = atom.args, factor_out(dim, atom)
            joined = slope * (a - b * (a // b)) + rest
            modest = slope == 1 or as_atom(a // b) not in set(atoms(joined))
            if count_calls(joined) < count_calls(dim) and (magnify or modest):
                return recombine(joined, magnify)
    return dim


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved. False says nothing."""
    gap = b - a  # A run's guards compare plain integers, which must not pile up in the prover's memory.
    return gap >= 0 if isinstance(gap, int) else _never_negative(gap, _PROOF_DEPTH, _PROOF_CASES)


# Calls


def _call(function: str, args: Iterable[Dim]) -> Dim:
    """A call of a commutative, idempotent function."""
    ordered = tuple(sorted(args, key=lambda arg: (isinstance(arg, int), str(arg))))
    return ordered[0] if len(ordered) == 1 else of(Call(function, ordered))


def _arguments(function: str, dim: Dim) -> tuple[Dim, ...]:
    atom = as_atom(dim)
    return atom.args if isinstance(atom, Call) and atom.function == function else (dim,)


@memo
def _extremum(function: str, args: Shape) -> Dim:
    def beats(a: Dim, b: Dim) -> bool:
        return at_most(a, b) if function == "min" else at_most(b, a)

    kept: list[Dim] = []
    for arg in args:
        shift = constant_term(arg)
        for candidate in (part + shift for part in _arguments(function, arg - shift)):
            if not any(beats(other, candidate) for other in kept):
                kept = [*(other for other in kept if not beats(candidate, other)), candidate]
                limit_size(len(kept), _MAX_ARGUMENTS, f"arguments of one {function}")
    return _call(function, kept)


# Division


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Some `(q, r)` with `a == q * b + r`, where `q` takes the terms that `b` visibly divides."""
    lead, scale = max(terms_of(b), key=lambda term: len(term[0]))
    quotient = collect(
        (rest, c // scale)
        for m, c in terms_of(a)
        if (rest := monomial_quotient(m, lead)) is not None and (c % scale == 0 or not m)
    )
    remainder = a - quotient * b
    return (quotient, remainder) if len(terms_of(remainder)) <= len(terms_of(a)) else (0, a)


def _is_remainder(r: Dim, b: Dim) -> bool:
    return r == 0 or (at_most(0, r) and at_most(r + 1, b))


def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    if b == 0:
        return 0, 0
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    return _divide(a, b)


@memo
def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    if isinstance(b, int) and b < 0:
        quotient, rest = divide(-a, -b)
        return quotient, -rest
    quotient, rest = _long_division(a, b)
    if _is_remainder(rest, b):
        return quotient, rest
    if at_most(0, b):
        for factor in sorted({math.gcd(content(b), c) for m, c in terms_of(rest) if m} - {1}, reverse=True):
            high, low = _long_division(rest, factor)
            if _is_remainder(low, factor):  # (4i + j) // 8 is i // 2 when j < 4.
                q, r = divide(high, b // factor)
                return quotient + q, r * factor + low
        if len(inner := _arguments("//", rest)) == 2:
            return quotient + inner[0] // (inner[1] * b), of(Call("%", (rest, b)))
    return quotient + of(Call("//", (rest, b))), of(Call("%", (rest, b)))


# Proofs

_PROOF_DEPTH = 8
_PROOF_CASES = 2**_PROOF_DEPTH  # They are shared out among the branches of a proof.


@memo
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
                end = atom_bounds(atom)[1]
                return any, (a, *([int(end)] if math.isfinite(end) else []))
    end = atom_bounds(atom)[1 if upper else 0]
    return any, ((int(end),) if math.isfinite(end) else ())


@memo
def _never_negative(dim: Dim, depth: int, cases: int) -> bool:
    """Replaces one atom at a time by its limit on the side that makes `dim` smaller."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or cases == 0 or ever_negative(dim):
        return low >= 0
    free_axes = [atom for atom in atoms(dim) if isinstance(atom, Axis) and linear(dim, atom)]
    for atom in (*free_axes, *sorted(atoms(dim), key=lambda atom: (not isinstance(atom, Call), -len(str(atom))))):
        slope, rest = factor_out(dim, atom)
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
