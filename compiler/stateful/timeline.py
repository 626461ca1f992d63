"""Exact answers about formulas of a signal's length.

The lengths fall into a few *spans*. Within one, a formula is linear along each remainder of some period, and its
structure tells both the spans and their periods. So the first and the last period of each span decide every question.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Atom, Call, Dim, Symbol
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Node
from graphkiln.ir.memo import memo

ENDLESS = 1 << 36  # No signal is this long. It stands for the length of one that has not ended.
_HORIZON = 4 * ENDLESS
_LONGEST_PERIOD = 1 << 23
_FUNCTIONS: dict[str, Any] = {
    "//": np.floor_divide,
    "%": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


class CannotStreamError(GraphkilnError):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"node {node.label!r} cannot stream: {reason}")


class IrregularLengthError(GraphkilnError):
    """A formula cannot be analysed. Whoever knows the node that it belongs to refuses that node."""


@dataclass(frozen=True)
class Ready:
    """How many positions are complete: none until the signal has `warm` positions, and then a formula of its length."""

    steady: Dim
    warm: int = 0


class _Span(NamedTuple):
    start: int
    stop: int
    period: int  # A span with no pattern has its own length as its period.


def _span(start: int, stop: int, period: int = _HORIZON) -> _Span:
    if min(period, stop - start) > _LONGEST_PERIOD:
        raise IrregularLengthError(f"its lengths follow no pattern that repeats within {_LONGEST_PERIOD} positions")
    return _Span(start, stop, min(period, stop - start))


class Timeline:
    def __init__(self, symbol: Symbol) -> None:
        self.symbol, self.length = symbol, dims.of(symbol)
        self._spans: dict[Atom, list[_Span]] = {symbol: [_Span(0, _HORIZON, 1)]}
        self._reached: dict[Dim, int] = {}
        self._earliest: dict[tuple[Ready, ...], Ready] = {}

    def varies(self, dim: Dim) -> bool:
        return self.symbol in dims.variables(dim)

    def decides(self, dim: Dim) -> bool:
        """Whether a formula depends on nothing but the signal's length."""
        return set(dims.variables(dim)) <= {self.symbol}

    def axes(self, node: Node) -> list[int]:
        return [axis for axis, dim in enumerate(node.shape) if self.varies(dim)]

    def at(self, dim: Dim, length: Dim) -> Dim:
        return dims.substitute(dim, {self.symbol: length})

    # Questions

    def until(self, holds: Callable[..., Any], *formulas: Dim) -> int:
        """The length from which a test of some formulas never holds again. The test may look only at their signs.

        The result is at least `ENDLESS` if there is no such length.
        """
        spans = self._spans_of(*formulas)
        for formula in formulas:
            spans = self._split_at_zeros(spans, formula)
        for span in reversed(spans):
            lengths = np.arange(span.stop - span.period, span.stop)
            found = lengths[holds(*(self._values(formula, lengths) for formula in formulas))]
            if found.size:
                return int(found[-1]) + 1
        return 0

    def reaches(self, dim: Dim, least: Dim) -> int:
        """The length from which a formula is never below another."""
        excess = dim - least
        if excess not in self._reached:
            self._reached[excess] = self.until(lambda values: values < 0, excess)
        return self._reached[excess]

    def settles(self, dim: Dim) -> int:
        """The length from which a formula keeps one value."""
        if not self.decides(dim):
            return ENDLESS
        last = self.at(dim, _HORIZON - 1)
        return max(self.reaches(dim, last), self.reaches(last, dim))

    def limit(self, dim: Dim) -> int | None:
        """The one value that a formula has for all long signals."""
        return dims.fixed(self.at(dim, ENDLESS)) if self.settles(dim) < ENDLESS else None

    def agree(self, a: Dim, b: Dim, stop: int) -> bool:
        """Whether two formulas are equal at all lengths below `stop`."""
        return self.until(lambda gap, room: (gap != 0) & (room > 0), a - b, stop - self.length) == 0

    def greatest(self, dim: Dim) -> int | None:
        """The result is None for a formula that grows without bound."""
        spans = self._spans_of(dim)
        if (self._steps(dim, spans[-1])[1] > 0).any():
            return None
        ends = (np.r_[start : start + period, stop - period : stop] for start, stop, period in spans)
        return max(int(self._values(dim, lengths).max()) for lengths in ends)

    def rate(self, dim: Dim) -> Fraction:
        """By how much a formula grows, in the long run, with each position of the signal."""
        span = self._spans_of(dim)[-1]
        return Fraction(int(self._steps(dim, span)[1].max()), span.period)

    def earliest(self, *limits: Ready) -> Ready:
        """What is complete by all the limits. It is never negative, and it never falls as the signal goes on."""
        if limits not in self._earliest:
            self._earliest[limits] = self._find_earliest(limits)
        return self._earliest[limits]

    def _find_earliest(self, limits: tuple[Ready, ...]) -> Ready:
        warm = max(1, *(limit.warm for limit in limits))  # Even padding waits, since the first run starts at nothing.
        formulas = dict.fromkeys(_unstretched(limit.steady) for limit in limits)
        warm = max(warm, *(self.reaches(formula, 0) for formula in formulas))
        kept: list[Dim] = []
        for formula in formulas:
            if all(self.reaches(formula, other) > warm for other in kept):
                kept = [*(other for other in kept if self.reaches(other, formula) > warm), formula]
        steady = dims.minimum(*kept)
        warm = max(warm, self.reaches(self.at(steady, self.length + 1), steady))
        if warm >= ENDLESS:
            raise IrregularLengthError("it has fewer positions for some longer signals")
        return Ready(steady, 0 if self.agree(steady, 0, warm) else warm)

    def complete(self, ready: Ready, length: Dim) -> Dim:
        """The positions that are ready when the signal has a length."""
        return (dims.is_at_least(length, ready.warm) if ready.warm else 1) * self.at(ready.steady, length)

    def delay(self, ready: Ready, length: Dim) -> int:
        """How much more signal it takes, at most, until a value has as many positions as a whole run would give."""

        def suffices(delay: int) -> bool:
            return self.reaches(self.complete(ready, self.length + delay), length) <= 1

        enough = next((delay for delay in (1 << bits for bits in range(30)) if suffices(delay)), 1 << 30)
        return bisect_left(range(enough), True, lo=enough // 2, key=suffices)

    # Spans

    def _spans_of(self, *formulas: Dim) -> list[_Span]:
        """Spans that serve for all the formulas at once."""
        parts = [self._spans_of_atom(atom) for atom in {atom for each in formulas for atom in dims.atoms(each)}]
        edges = sorted({0, _HORIZON, *(span.start for part in parts for span in part)})
        spans = []
        for start, stop in pairwise(edges):
            periods = (span.period for part in parts for span in part if span.start <= start < span.stop)
            spans.append(_span(start, stop, math.lcm(*periods)))
        for factors in (factors for each in formulas for factors, _ in dims.terms_of(each) if len(factors) > 1):
            spans = [span if self._is_linear(factors, span) else _span(span.start, span.stop) for span in spans]
        return spans

    def _is_linear(self, factors: tuple[Atom, ...], span: _Span) -> bool:
        changing = [self._steps(dims.of(factor), span)[1] != 0 for factor in factors]
        return bool((np.count_nonzero(changing, axis=0) <= 1).all())

    def _spans_of_atom(self, atom: Atom) -> list[_Span]:
        if atom not in self._spans:
            if not isinstance(atom, Call):
                raise IrregularLengthError(f"its length depends on {atom}, and not only on the signal's")
            spans = self._spans_of(*atom.args)
            if atom.function in ("//", "%"):
                spans = [self._divided(span, *atom.args) for span in spans]
            else:
                for a, b in combinations((*atom.args, 1) if atom.function == "broadcast" else atom.args, 2):
                    spans = self._split_at_zeros(spans, a - b)
            self._spans[atom] = spans
        return self._spans[atom]

    def _divided(self, span: _Span, a: Dim, b: Dim) -> _Span:
        """A quotient repeats when the dividend has grown by a multiple of the divisor."""
        divisors, changes = self._steps(b, span)
        if changes.any():
            return _span(span.start, span.stop)
        divisors = np.maximum(abs(divisors), 1)
        turns = np.unique(divisors // np.gcd(divisors, self._steps(a, span)[1]))
        return _span(span.start, span.stop, span.period * math.lcm(*turns.tolist()))

    def _split_at_zeros(self, spans: list[_Span], dim: Dim) -> list[_Span]:
        """Spans in which the formula keeps its sign along each remainder."""

        def split(span: _Span) -> Iterator[_Span]:
            values, steps = self._steps(dim, span)
            (moving,) = steps.nonzero()
            turns = np.clip(-values[moving] // steps[moving], -1, _HORIZON // span.period + 1)
            zeros = span.start + moving + turns * span.period
            zeros = zeros[(turns >= 0) & (zeros < span.stop)]
            low, high = (int(zeros.min()), int(zeros.max()) + 1) if zeros.size else (span.stop, span.stop)
            yield from (_span(span.start, low, span.period), _span(low, high), _span(high, span.stop, span.period))

        return [part for span in spans for part in split(span) if part.period]

    def _steps(self, dim: Dim, span: _Span) -> tuple[Array, Array]:
        """The values in the span's first period, and how much each has grown one period later."""
        values = self._values(dim, np.arange(span.start, min(span.start + 2 * span.period, span.stop)))
        later = values[span.period :]
        return values[: len(later)], later - values[: len(later)]

    def _values(self, dim: Dim, lengths: Array) -> Array:
        known: dict[Atom, Array] = {self.symbol: lengths}

        def of_atom(atom: Atom) -> Array:
            if atom not in known and isinstance(atom, Call):
                known[atom] = functools.reduce(_FUNCTIONS[atom.function], map(of_dim, atom.args))
            return known[atom]

        def of_dim(formula: Dim) -> Any:
            return sum(math.prod(map(of_atom, factors), start=c) for factors, c in dims.terms_of(formula))

        with np.errstate(all="ignore"):
            return np.asarray(of_dim(dim) + np.zeros_like(lengths))


@memo
def _unstretched(dim: Dim) -> Dim:
    """A broadcast of two lengths has no one value while they differ, as they may in mid-stream. Their maximum has."""

    def replaced(atom: Atom) -> Dim:
        if not isinstance(atom, Call):
            return dims.of(atom)
        return dims.FUNCTIONS["max" if atom.function == "broadcast" else atom.function](*map(_unstretched, atom.args))

    return dims.map_atoms(dim, replaced)
