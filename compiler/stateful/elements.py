"""What one element of a value is, in terms of its position and the signal's length. Data is unknown.

The answer is a list of cases. At any position, at least one case holds and has the element's value. Where more than
one holds, or a value is a range, the analysis does not know.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dims.inequalities import Conditions, upper_bound
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, extremes, kind
from graphkiln.ir.graph import Node
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import POINTWISE, Op

_MOST_CASES, _DEEPEST = 256, 100  # Beyond these, an element is unknown.
_WHOLE = 1 << 24  # Up to here, float32 holds every integer.
_LONG = 1 << 22  # A formula in 32 bits is trusted if it stays exact for this many positions.
_EXACT = (INT32, INT64, FLOAT32, FLOAT64)
_MONOTONIC = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.MIN, Op.MAX, Op.TANH, Op.CAST, Op.LT, Op.LE}


class Range(NamedTuple):
    """Of a float that is not known to be an integer."""

    low: float
    high: float


class Case(NamedTuple):
    conditions: Conditions
    value: Any  # A `Dim` or a `Range`. A bool is 0 or 1.


def ends(value: Dim | Range) -> Range:
    if isinstance(value, Range):
        return value
    return Range(value, value) if isinstance(value, int) else Range(-(2.0**62), 2.0**62)


class Elements:
    """`domain` holds for all positions that are asked about. `opaque` gives a range for the nodes not to look into."""

    def __init__(self, domain: Conditions, opaque: Callable[[Node], Range | None]) -> None:
        self.domain, self._opaque = domain, opaque
        self.unknowns: list[Dim] = []
        self._known: dict[tuple[Node, Shape], list[Case]] = {}
        self._depth = 0

    def greatest(self, objective: Dim, conditions: Conditions) -> float:
        return upper_bound(objective, tuple(dict.fromkeys((*self.domain, *conditions))))

    def possible(self, conditions: Conditions) -> bool:
        return self.greatest(0, conditions) >= 0

    def cases(self, node: Node, index: Shape) -> list[Case]:
        if (node, index) not in self._known:
            self._depth += 1
            found = list(self._cases(node, index) if self._depth < _DEEPEST else self._anything(node))
            self._depth -= 1
            self._known[node, index] = list(dict.fromkeys(found if len(found) < _MOST_CASES else self._anything(node)))
        return self._known[node, index]

    def under(self, conditions: Conditions, cases: Iterable[tuple[Conditions, Any]]) -> Iterator[Case]:
        """The cases that are possible under further conditions."""
        for own, value in cases:
            joint = tuple(c for c in dict.fromkeys((*conditions, *own)) if not isinstance(c, int) or c < 0)
            if not joint or self.possible(joint):
                yield Case(joint, value)

    def _cases(self, node: Node, index: Shape) -> Iterator[Case]:
        if bounds := self._opaque(node):
            yield Case((), bounds)
        elif node.op is Op.IOTA:
            yield Case((), index[0])
        elif node.op is Op.DIM:
            yield from self.under((), _of_length(node.attrs["size"]))
        elif node.op is Op.CONSTANT:
            yield from self.under((), self._of_table(node, index))
        elif node.op in POINTWISE:
            for conditions, values in self._operands(node.args, node.shape, index, node.op):
                yield from self.under(conditions, self._apply(node, values))
        elif node.op is Op.BROADCAST:
            yield from (Case(conditions, x) for conditions, (x,) in self._operands(node.args, node.shape, index))
        elif node.op in (Op.PERMUTE, Op.RESHAPE, Op.SLICE, Op.CONCAT, Op.GATHER):
            for conditions, (operand, place) in self.under((), self._sources(node, index)):
                yield from self.under(conditions, self.cases(operand, place))
        else:
            yield from self._anything(node)

    def _anything(self, node: Node) -> list[Case]:
        return self._between(node, *(extremes(node.dtype) if kind(node.dtype) in "biu" else (-math.inf, math.inf)))

    def _between(self, node: Node, low: Any, high: Any) -> list[Case]:
        if node.dtype == BOOL:
            return [Case((), value) for value in range(int(low), int(high) + 1)]
        if kind(node.dtype) in "fs":
            is_integer = low == high and abs(float(low)) <= _WHOLE and low == int(low)
            return [Case((), int(low) if is_integer else Range(float(low), float(high)))]
        if low == high:
            return [Case((), int(low))]
        excess = self._unknown()
        return [Case((int(high) - int(low) - excess,), int(low) + excess)]

    def _unknown(self) -> Dim:
        """Some integer that is not negative."""
        self.unknowns.append(dims.symbol(f"?{len(self.unknowns)}"))
        return self.unknowns[-1]

    # Ops that move elements

    def _sources(self, node: Node, index: Shape) -> Iterator[Case]:
        """The value of each case is an operand and an index into it."""
        x, attrs = node.args[0], node.attrs
        if node.op is Op.PERMUTE:
            yield Case((), (x, tuple(index[attrs["axes"].index(axis)] for axis in range(len(index)))))
        elif node.op is Op.RESHAPE:
            yield Case((), (x, _before_reshape(index, node.shape, x.shape)))
        elif node.op is Op.SLICE:
            ranges = zip(attrs["starts"], attrs["steps"], index, strict=True)
            yield Case((), (x, tuple(start + step * at for start, step, at in ranges)))
        elif node.op is Op.CONCAT:
            axis, at = attrs["axis"], index[attrs["axis"]]
            for part in node.args:
                yield Case((at, part.shape[axis] - 1 - at), (part, (*index[:axis], at, *index[axis + 1 :])))
                at -= part.shape[axis]
        else:
            start = attrs["axis"]
            stop = start + len(node.shape) - len(x.shape) + len(node.args) - 1
            for conditions, picks in self._operands(node.args[1:], node.shape[start:stop], index[start:stop]):
                sides = ([(at, at), (-1 - at, at + n)] for at, n in zip(picks, x.shape[start:], strict=False))
                for chosen in product(*sides):  # A negative index counts from the end.
                    signs, places = zip(*chosen, strict=True)
                    yield Case((*conditions, *signs), (x, (*index[:start], *places, *index[stop:])))

    def _operands(self, args: Sequence[Node], shape: Shape, index: Shape, op: Op | None = None) -> list[Case]:
        """The value of each case has an element of each operand. One that `op` would ignore is not looked at."""
        found = [Case((), ())]
        for arg in args:
            earlier, found = found, []
            for conditions, values in earlier:
                if _ignores_next(op, arg, values):
                    found.append(Case(conditions, (*values, 0)))
                    continue
                for stretching, place in self.under(conditions, _before_broadcast(index, shape, arg.shape)):
                    found += [Case(c, (*values, x)) for c, x in self.under(stretching, self.cases(arg, place))]
        return found

    def _of_table(self, node: Node, index: Shape) -> Iterator[Case]:
        """A constant is a count, or else its values fall in a few classes, each within a region of its last axes."""
        table = node.attrs["value"]
        table = table[tuple(slice(at, at + 1) if isinstance(at, int) else slice(None) for at in index)]
        places = [at for at, length in zip(index, table.shape, strict=True) if length != 1]
        table = table.squeeze().astype(FLOAT32) if kind(node.dtype) == "s" else table.squeeze()
        if table.size <= 1:
            yield from self._between(node, table.item(), table.item()) if table.size else ()
        elif table.ndim == 1 and node.dtype in (INT32, INT64) and (np.diff(table) == table[1] - table[0]).all():
            yield Case((), int(table[0]) + int(table[1] - table[0]) * places[0])
        else:
            for members in _classes(table):
                values = table[members]
                for region, (own, value) in product(
                    _regions(members, places), self._between(node, values.min(), values.max())
                ):
                    yield Case((*region, *own), value)

    # Arithmetic

    def _apply(self, node: Node, values: Sequence[Any]) -> Sequence[tuple[Conditions, Any]]:
        if node.op is Op.WHERE:
            return [Case((), values[1] if values[0] else values[2])]
        ranges = list(map(ends, values))
        are_numbers = all(low == high for low, high in ranges)
        is_exact = all(x.dtype in (*_EXACT, BOOL) for x in (node, *node.args))
        are_formulas = is_exact and not are_numbers and not any(isinstance(value, Range) for value in values)
        if are_formulas and (cases := self._of_formulas(node, *values)):
            may_overflow = node.op in (Op.ADD, Op.SUB, Op.MUL, Op.CAST) and node.dtype in (INT32, FLOAT32)
            return self._anything(node) if may_overflow and not _fits(cases[0][1], node.dtype) else cases
        crosses_zero = node.op is Op.DIV and ranges[1].low <= 0 <= ranges[1].high
        of_floats = all(kind(arg.dtype) in "fs" for arg in node.args) and (node.op, node.dtype) != (Op.CAST, BOOL)
        if not are_numbers and not (node.op in _MONOTONIC and of_floats and not crosses_zero):
            return self._anything(node)
        with np.errstate(all="ignore"):
            corners = zip(node.args, zip(*product(*ranges), strict=True), strict=True)
            results = evaluate(node, [np.array(each, arg.dtype) for arg, each in corners], Sizes({}))
        results = results[results == results]  # Data is never NaN or infinite: adding -inf to it gives -inf.
        if not are_numbers and kind(node.dtype) in "biu":  # But a NaN fails every test, and casts to 0.
            results = np.append(results, np.zeros(1, node.dtype))
        return self._between(node, results.min(), results.max()) if results.size else self._anything(node)

    def _of_formulas(self, node: Node, a: Dim, b: Dim = 0, *_: Dim) -> list[tuple[Conditions, Dim]] | None:
        on_integers = kind(node.args[0].dtype) == "i"
        match node.op:
            case Op.ADD | Op.SUB | Op.NEG:
                return [((), {Op.ADD: a + b, Op.SUB: a - b, Op.NEG: -a}[node.op])]
            case Op.MUL if on_integers and max(dims.content(a), dims.content(b)) <= _WHOLE:
                return [((), a * b)]
            case Op.CAST if on_integers and node.dtype != BOOL:
                return [((), a)]
            case Op.ABS:
                return [((a,), a), ((-1 - a,), -a)]
            case Op.MIN | Op.MAX:
                when_less, otherwise = (a, b) if node.op is Op.MIN else (b, a)
                return [((b - a,), when_less), ((a - b - 1,), otherwise)]
            case Op.LT | Op.LE:
                room = b - a if node.op is Op.LE else b - a - 1
                return [((room,), 1), ((-1 - room,), 0)]
            case Op.EQ | Op.NE:
                same, different = (1, 0) if node.op is Op.EQ else (0, 1)
                return [((a - b, b - a), same), ((a - b - 1,), different), ((b - a - 1,), different)]
            case Op.TRUNC_DIV | Op.REM if on_integers and isinstance(b, int) and b > 0:
                quotients = [((a,), a // b), ((-1 - a,), -(-a // b))]
                return [(sign, a - q * b if node.op is Op.REM else q) for sign, q in quotients]
            case Op.FLOOR_DIV if isinstance(b, int):
                return [((), dims.divide(a, b)[0])]
            case Op.FLOOR_DIV if self.greatest(-b, ()) < 0:  # A reflection divides by a length, and seldom passes 1.
                turns = (-2 - self._unknown(), -1, 0, 1, 2 + self._unknown())
                sides = ((-1 - b - a,), (), (), (), (a - 2 * b,))
                return [((*side, a - q * b, q * b + b - 1 - a), q) for q, side in zip(turns, sides, strict=True)]
        return None


def _of_length(length: Dim) -> Iterator[Case]:
    """A length with a term such as `min(n - 1, 1)` is a number in all but one case."""
    minima = [atom for atom in dims.atoms(length) if isinstance(atom, dims.Call) and atom.function == "min"]
    if len(minima) != 1:
        yield Case((), length)
        return
    (least,) = minima
    for part in least.args:
        replacements = {atom: part if atom == least else dims.of(atom) for atom in dims.atoms(length)}
        value = dims.map_atoms(length, replacements.__getitem__)
        yield Case(tuple(other - part for other in least.args), value)


def _fits(formula: Dim, dtype: DType) -> bool:
    """Whether it neither wraps nor rounds."""
    sizes = Sizes({variable.name: _LONG for variable in dims.variables(formula)})
    terms = (math.prod((sizes(dims.of(atom)) for atom in atoms), start=c) for atoms, c in dims.terms_of(formula))
    return sum(map(abs, terms)) <= (_WHOLE if dtype == FLOAT32 else np.iinfo(INT32).max)


def _ignores_next(op: Op | None, operand: Node, earlier: tuple[Any, ...]) -> bool:
    if op is Op.WHERE:
        return (len(earlier), *earlier[:1]) in ((1, 0), (2, 1))
    return operand.dtype == BOOL and (op, earlier) in ((Op.AND, (0,)), (Op.OR, (1,)))


def _before_broadcast(index: Shape, shape: Shape, own: Shape) -> Iterator[Case]:
    """Only a run can tell whether a length that differs from the result's is 1."""
    choices: list[list[tuple[Conditions, Dim]]] = []
    for at, full, length in zip(index[::-1], shape[::-1], own[::-1], strict=False):
        if length in (1, full):
            choices.insert(0, [((), 0 if length == 1 else at)])
        else:
            choices.insert(0, [((length - 1 - at,), at), ((1 - length, at - 1), 0)])
    for chosen in product(*choices):
        yield Case(tuple(c for conditions, _ in chosen for c in conditions), tuple(at for _, at in chosen))


def _before_reshape(index: Shape, shape: Shape, own: Shape) -> Shape:
    """The last axes that both shapes have keep their indices, and so need no division."""
    left = [(at, length) for at, length in zip(index, shape, strict=True) if length != 1]
    places: list[Dim] = []
    for length in reversed(own):
        at, covered = left.pop() if left and length != 1 else (0, 1)
        while left and covered != length and length != 1:
            outer, count = left.pop()
            at, covered = at + outer * covered, covered * count
        if covered != length:
            rest, at = dims.divide(at, length)
            left = [(rest, covered // length)]
        places.insert(0, at)
    return tuple(places)


def _classes(table: Array) -> list[Array]:
    """Where a table holds each sort of value that a mask may tell apart."""
    edges = (-math.inf, -1e30, -1e3, -1e-30, 0, math.inf) if kind(table.dtype) == "f" else (-1, 0, math.inf)
    below = [table <= edge for edge in edges]
    return [each for each in (below[0], *map(np.not_equal, below[1:], below)) if each.any()]


def _regions(members: Array, places: Sequence[Dim]) -> Iterator[Conditions]:
    """Bounds on the last two indices and on their difference: below the diagonal, on it, and above it."""
    row, column = (0, *places)[-2:]
    grid = members.reshape(-1, *(1, *members.shape)[-2:]).any(0)
    height, width = grid.shape
    for part in np.tril(grid, -1), np.tril(np.triu(grid)), np.triu(grid, 1):
        rows = np.flatnonzero(part.any(1))
        if rows.size:
            first, last = part.argmax(1)[rows], width - 1 - part[:, ::-1].argmax(1)[rows]
            slacks = [
                (row, rows.min(), 0),
                (-row, -rows.max(), 1 - height),
                (column, first.min(), 0),
                (-column, -last.max(), 1 - width),
                (column - row, (first - rows).min(), 1 - height),
                (row - column, (rows - last).min(), 1 - width),
            ]  # A bound that is only the table's edge is left out.
            yield tuple(formula - int(least) for formula, least, edge in slacks if least > edge)
