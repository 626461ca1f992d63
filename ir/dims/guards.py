"""Conditions on dims that could not be proved while compiling, and so are checked when a new shape arrives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dims.wording import brief, input_lengths

NOT_NEGATIVE = "a longer input or other sizes: one of its lengths would be {1}"


@dataclass(frozen=True)
class Relation:
    need: str  # Of a guard that has none of its own.
    test: str  # In Python, of two integers.
    proved: Callable[[Dim, Dim], bool]  # Exact on integers.
    refuted: Callable[[Dim, Dim], bool]


def _differ(a: Dim, b: Dim) -> bool:
    return dims.at_most(a + 1, b) or dims.at_most(b + 1, a)


RELATIONS = {
    "==": Relation("two lengths to be equal, not {0} and {1}", "{0} == {1}", lambda a, b: a == b, _differ),
    "!=": Relation("a length other than {1}", "{0} != {1}", _differ, lambda a, b: a == b),
    "<=": Relation(
        "a length of at least {0}, not {1}", "{0} <= {1}", dims.at_most, lambda a, b: dims.at_most(b + 1, a)
    ),
    "->": Relation(
        "lengths that broadcast, but {0} is neither 1 nor {1}",
        "{0} in (1, {1})",
        lambda a, b: a in (1, b),
        lambda a, b: _differ(a, b) and _differ(a, 1),
    ),
}


@dataclass(frozen=True)
class Guard:
    left: Dim
    relation: str  # A key of RELATIONS.
    right: Dim
    origin: str = field(default="", compare=False)
    need: str = field(default="", compare=False)  # It completes "the node needs". {0} and {1} stand for the sides.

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
        return replace(self, left=self.left * active + gap, right=self.right * active)

    def __str__(self) -> str:
        need = self.need or RELATIONS[self.relation].need
        return need.replace("{0}", brief(self.left)).replace("{1}", brief(self.right))


class GuardError(GraphkilnError):
    symbols: Sequence[str] = ()  # Those that the guard depends on.


def check_length(origin: str, length: int) -> int:
    if length < 0:
        raise GraphkilnError(f"node {origin!r} gives the length {length}, but a length cannot be negative")
    return length


def check_guards(guards: Iterable[Guard], sizes: Sizes) -> None:
    for guard in guards:
        left, right = sizes(guard.left), sizes(guard.right)
        if not RELATIONS[guard.relation].proved(left, right):
            names = [variable.name for side in (guard.left, guard.right) for variable in dims.variables(side)]
            found = replace(guard, left=left, right=right)
            error = GuardError(f"node {guard.origin!r} needs {found}{input_lengths(names, sizes.symbols)}")
            error.symbols = names
            raise error
