"""How index formulas change from one lane of a tile to the next.

A division or a bounds test along the lanes would need a gather or a mask for every tile. But each stays the same over a
stretch of its axis. So such a loop is cut into *segments*, within which quotients and tests are scalars.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Atom, Axis, Call, Dim
from graphkiln.ir.expr import Apply, Checked, Expr, Index, Load, Reinterpreted, tested, walk

_SHORTEST = 6  # Positions of a segment that a fixed divisor ends.
_MAX_CUTS = 24


@dataclass(frozen=True)
class Lanes:
    """An axis that is laid across tiles. Its variable is the position of lane 0."""

    axis: Axis
    width: int
    left: Dim | None  # How many positions are left from lane 0 on, if that can be fewer than `width`.
    aligned: bool = True  # Each tile starts at a multiple of its width.
    steady: Mapping[Call, Dim] = field(default_factory=dict)  # What each division comes to in the present segment.
    level: Collection[Expr] = ()  # The bounds tests that have one result throughout the present segment.
    reloaded: frozenset[Expr] = frozenset()  # The values that come from scratch, as whole tiles.

    def varies(self, expr: Expr) -> bool:
        """Whether the lanes of a tile may differ. An index that only its part of a concat ties to the axis does not."""
        if self.axis not in expr.axes or not self.level:
            return self.axis in expr.axes
        parts = walk(expr, into=lambda part: self.axis in part.axes and part not in self.level)
        return any(self.axis in part.axes and not self._passes_on(part) for part in parts)

    def _passes_on(self, expr: Expr) -> bool:
        """Whether it differs between lanes only if an operand does."""
        if expr in self.reloaded:
            return False
        if isinstance(expr, Load):
            return self.axis not in dims.variables(expr.offset)
        return isinstance(expr, Apply | Checked | Reinterpreted)

    def formula(self, dim: Dim) -> Dim:
        """The same in this segment, and linear if it can be."""
        return _replaced(dim, self.steady) if self.steady else dim

    def spacing(self, dim: Dim) -> tuple[Dim, int] | None:
        """A step, and how many neighbouring lanes have each value. In an aligned tile, `i % 64` may step by 1."""
        if (stride := dims.stride(self.formula(dim), self.axis)) is not None:
            return stride, 1
        for times in (n for n in (1, 2, 4, 8) if n < max(self.width, 2) and self.aligned):
            lane, copy = Axis("lane", self.width // times), Axis("copy", times)
            position = dims.symbol("tile") * self.width + dims.of(lane) * times + (dims.of(copy) if times > 1 else 0)
            moved = dims.substitute(dim, {self.axis: position})
            step = dims.stride(moved, lane)
            if isinstance(step, int) and copy not in dims.variables(moved):
                return step, times
        return None

    def stride(self, dim: Dim) -> Dim | None:
        step, times = self.spacing(dim) or (None, 1)
        return step if times == 1 else None

    @property
    def count(self) -> str:
        """The optional last argument of a load or a store."""
        return "" if self.left is None else f", {self.left}"


class Segments:
    """Where a loop by tiles is cut, for the sake of some expressions. `inner` are the loops inside it.

    The tests that are `assumed` hold throughout the loop.
    """

    def __init__(self, lanes: Lanes, roots: Sequence[Expr], inner: Collection[Axis], assumed: Collection[Expr]) -> None:
        self.axis, self.inner = lanes.axis, inner
        self.start = variable(f"{self.axis}_start")
        self.quotients: dict[Dim, str] = {}  # The variables to define at a segment's start, by their formulas.
        self.lengths: dict[str, None] = {}  # A segment is as long as the least of these.
        self.steady: dict[Call, Dim] = {}
        self.level: list[Expr] = []
        exprs = [expr for expr in walk(*roots, into=lambda expr: self.axis in expr.axes) if self.axis in expr.axes]
        formulas = [e.offset if isinstance(e, Load) else e.dim for e in exprs if isinstance(e, Load | Index)]
        for call in dict.fromkeys(call for formula in formulas for call in _divisions(formula, self.axis)):
            self._cut_at_carry(call)
        for expr in exprs:
            if expr not in assumed:
                self._cut_at_flip(expr)
        mended = (dims.stride(_replaced(dim, self.steady), self.axis) for dim in formulas if not lanes.spacing(dim))
        self.worthwhile = len(self.lengths) <= _MAX_CUTS and bool(self.level or any(s is not None for s in mended))

    def _line(self, dim: Dim) -> tuple[Dim, Dim] | None:
        """The slope of a formula, and its value at a segment's start."""
        slope, rest = dims.linear(_replaced(dim, self.steady), self.axis) or (None, 0)
        known = not any(axis in dims.variables(dim) for axis in self.inner)
        return (slope, slope * self.start + rest) if slope is not None and known else None

    def _cut_at_carry(self, call: Call) -> None:
        """Ends a segment where a division's quotient changes."""
        dividend, divisor = call.args
        slope, first = self._line(dividend) or (0, 0)
        shortest = _SHORTEST * (abs(slope) if isinstance(slope, int) else 1)
        if slope != 0 and self._line(divisor) == (0, divisor) and not dims.at_most(divisor + 1, shortest):
            name = f"{self.axis}_quotient{len(self.quotients)}"
            quotient = variable(self.quotients.setdefault(dims.of(Call("//", (first, divisor))), name))
            remainder = _replaced(dividend, self.steady) - quotient * divisor
            self.steady[call] = quotient if call.function == "//" else remainder
            self.lengths[f"same_quotient({first - quotient * divisor}, {divisor}, {slope})"] = None

    def _cut_at_flip(self, test: Expr) -> None:
        """Ends a segment where a bounds test changes its result."""
        dim = tested(test)
        if dim is not None and (line := self._line(dim)):
            slope, first = line
            self.level.append(test)
            if slope != 0:
                self.lengths[f"same_sign({first}, {slope})"] = None


def _divisions(dim: Dim, axis: Axis) -> Iterator[Call]:
    """Those that vary along an axis, the innermost first."""
    for atom in dims.atoms(dim):
        if isinstance(atom, Call) and axis in dims.of(atom).variables:
            yield from (call for arg in atom.args for call in _divisions(arg, axis))
            if atom.function in ("//", "%"):
                yield atom


def _replaced(dim: Dim, calls: Mapping[Call, Dim]) -> Dim:
    """Nothing is simplified again: a quotient may be negative where its load is masked off."""

    def replace(atom: Atom) -> Dim:
        if not isinstance(atom, Call):
            return dims.of(atom)
        args = tuple(_replaced(arg, calls) for arg in atom.args)
        return calls.get(atom, dims.of(Call(atom.function, args)))

    return dims.map_atoms(dim, replace)
