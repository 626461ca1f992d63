"""Conditions on dims that could not be proved while compiling, and so are checked when a new shape arrives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes


@dataclass(frozen=True)
class Relation:
    phrase: str
    test: str  # In Python, of two integers.
    proved: Callable[[Dim, Dim], bool]  # Exact on integers.
    refuted: Callable[[Dim, Dim], bool]


def _differ(a: Dim, b: Dim) -> bool:
    return dims.at_most(a + 1, b) or dims.at_most(b + 1, a)


RELATIONS = {
    "==": Relation("to equal", "{0} == {1}", lambda a, b: a == b, _differ),
    "!=": Relation("to differ from", "{0} != {1}", _differ, lambda a, b: a == b),
    "<=": Relation("to be at most", "{0} <= {1}", dims.at_most, lambda a, b: dims.at_most(b + 1, a)),
    "->": Relation(
        "to be 1 or to equal", "{0} in (1, {1})", lambda a, b: a in (1, b), lambda a, b: _differ(a, b) and _differ(a, 1)
    ),
}


@dataclass(frozen=True)
class Guard:
    left: Dim
    relation: str  # A key of RELATIONS.
    right: Dim
    origin: str = field(default="", compare=False)

    @property
    def proved(self) -> bool:
        return RELATIONS[self.relation].proved(self.left, self.right)

    @property
    def refuted(self) -> bool:
        return RELATIONS[self.relation].refuted(self.left, self.right)

    def under(self, conditions: Iterable[Dim]) -> "Guard":
        """The guard that asks nothing unless all the conditions are 1."""
        if (active := dims.product(conditions)) == 1:
            return self
        gap = 1 - active if self.relation == "!=" else 0
        return Guard(self.left * active + gap, self.relation, self.right * active, self.origin)

    def __str__(self) -> str:
        return f"{self.left} {RELATIONS[self.relation].phrase} {self.right}"


def check_length(origin: str, length: int) -> int:
    if length < 0:
        raise GraphkilnError(f"node {origin!r} gives the length {length}, but a length cannot be negative")
    return length


def check_guards(guards: Iterable[Guard], sizes: Sizes) -> None:
    for guard in guards:
        if not RELATIONS[guard.relation].proved(sizes(guard.left), sizes(guard.right)):
            names = dict.fromkeys(v.name for v in (*dims.variables(guard.left), *dims.variables(guard.right)))
            found = ", ".join(f"{name} = {sizes.symbols[name]}" for name in names)
            raise GraphkilnError(f"node {guard.origin!r} needs {guard}, but the inputs have {found}")
