"""Bounds a formula under conditions, by Fourier-Motzkin elimination. The bound always holds, but may not be tight."""

import math
from collections.abc import Sequence
from itertools import islice, product

from graphkiln.ir import dims
from graphkiln.ir.dims import Call, Dim
from graphkiln.ir.memo import memo

Conditions = tuple[Dim, ...]  # Each of these formulas is at least 0.
_Rows = dict[tuple[int, ...], int]  # The coefficients of each inequality, and its constant term.

_GOAL = dims.symbol("?goal")
_MOST_CHOICES, _MOST_ROWS = 256, 200  # Beyond these, facts are dropped, which only loosens the bound.


@memo
def upper_bound(objective: Dim, conditions: Conditions) -> float:
    """The result is -inf if the conditions cannot all hold, and inf if no bound is found."""
    formulas = [objective - _GOAL, *conditions]
    meanings: dict[Call, list[Conditions]] = {}
    pending = list(formulas)
    while pending:
        for atom in dims.atoms(pending.pop()):
            if isinstance(atom, Call) and atom not in meanings:
                few = math.prod(map(len, meanings.values())) <= _MOST_CHOICES
                meanings[atom] = _meaning(atom) if few else [()]
                pending += atom.args
    return max(_solve([*formulas, *sum(choice, ())]) for choice in product(*meanings.values()))


def _meaning(call: Call) -> list[Conditions]:
    """Linear conditions on the value of a call, of which one set holds."""
    own = dims.of(call)
    match call:
        case Call("//", (a, int(b))) if b > 0:
            return [(a - own * b, own * b + b - 1 - a)]
        case Call("%", (a, int(b))) if b > 0:
            rest = a - dims.of(Call("//", (a, b))) * b
            return [(own, b - 1 - own, own - rest, rest - own)]
        case Call("min", args):
            return [(own - chosen, *(arg - own for arg in args)) for chosen in args]
        case Call("max", args):
            return [(chosen - own, *(own - arg for arg in args)) for chosen in args]
        case Call("broadcast", args):
            return [(own - chosen, chosen - own) for chosen in args]
    return [()]


def _solve(formulas: Sequence[Dim]) -> float:
    """Each product of atoms is one unknown. All but the goal are eliminated."""
    terms = [dict(dims.terms_of(formula)) for formula in formulas]
    unknowns = list(dict.fromkeys([(*dims.atoms(_GOAL),), *(key for each in terms for key in each if key)]))
    terms += [{key: 1} for key in unknowns[1:] if not any(isinstance(atom, Call) for atom in key)]
    rows: _Rows = {}
    for each in terms:
        _add(rows, [each.get(key, 0) for key in unknowns], each.get((), 0))
    nothing = (0,) * len(unknowns)
    while rows.get(nothing, 0) >= 0:
        columns = enumerate(zip(*rows, strict=True))
        costs = [(_cost(column), place) for place, column in columns if place and any(column)]
        if not costs:
            return rows.get((-1, *nothing[1:]), math.inf)
        rows = _eliminate(rows, min(costs)[1])
    return -math.inf


def _cost(column: tuple[int, ...]) -> tuple[int, int]:
    """An elimination is exact over the integers if the unknown's coefficients are 1 on one side."""
    return min(max(column), -min(column)), sum(c > 0 for c in column) * sum(c < 0 for c in column)


def _eliminate(rows: _Rows, place: int) -> _Rows:
    result = {row: constant for row, constant in rows.items() if not row[place]}
    lows, highs = [row for row in rows if row[place] > 0], [row for row in rows if row[place] < 0]
    for low, high in islice(product(lows, highs), _MOST_ROWS):
        p, q = -high[place], low[place]
        _add(result, [p * a + q * b for a, b in zip(low, high, strict=True)], p * rows[low] + q * rows[high])
    return result


def _add(rows: _Rows, coefficients: list[int], constant: int) -> None:
    """The unknowns are integers, so dividing by a common factor may round the constant down."""
    factor = math.gcd(*coefficients) or 1
    row = tuple(coefficients if factor == 1 else [c // factor for c in coefficients])
    rows[row] = min(constant // factor, rows.get(row, constant // factor))
