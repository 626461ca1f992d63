"""Many dims as one straight-line function, for when they must be evaluated at every run. `Sizes` takes far longer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphkiln.ir.dims import Atom, Call, Dim, Poly


class Formulas:
    """Each method gives the Python text of a value. What was asked for before is not computed again."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._known: dict[Poly, str] = {}
        self.symbols: list[str] = []  # Those that the formulas so far read.

    def __call__(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return f"{dim:d}"
        if dim not in self._known:
            terms = [self._term(atoms, coefficient) for atoms, coefficient in dim.terms]
            self._known[dim] = self.let(" + ".join(terms) if len(terms) < 32 else f"sum({self.listed(terms)})")
        return self._known[dim]

    def let(self, text: str) -> str:
        return text if text.isidentifier() else self._names.setdefault(text, f"v{len(self._names)}")

    def greatest(self, values: Iterable[str]) -> str:
        first, *others = sorted(set(values))
        if len(others) == 1:
            return self.let(f"{first} if {first} > {others[0]} else {others[0]}")
        return self.let(f"max({', '.join([first, *others])})") if others else first

    def listed(self, values: Iterable[str]) -> str:
        return self.let(f"({''.join(f'{value}, ' for value in values)})")

    def compile(self, result: str, *helpers: Callable[..., int]) -> Callable[[Mapping[str, int]], Any]:
        """The function takes the values of the symbols. The formulas may call the helpers by name."""
        lines = [
            "def evaluate(symbols):",
            *(f"{name} = {text}" for text, name in self._names.items()),
            f"return {result}",
        ]
        scope: dict[str, Callable[..., Any]] = {helper.__name__: helper for helper in helpers}
        exec("\n    ".join(lines), scope)
        return scope["evaluate"]

    def _term(self, atoms: Iterable[Atom], coefficient: int) -> str:
        factors = list(map(self._atom, atoms))
        return " * ".join(factors if factors and coefficient == 1 else [*factors, f"{coefficient:d}"])

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Call):
            if atom.name not in self.symbols:
                self.symbols.append(atom.name)
            return self.let(f"symbols[{atom.name!r}]")
        args = list(map(self, atom.args))
        match atom.function, args:
            case "max", _:
                return self.greatest(args)
            case "min", [a, b]:
                return self.let(f"{a} if {a} < {b} else {b}")
            case "min", _:
                return self.let(f"min({', '.join(args)})")
            case "broadcast", _:
                for arg in args[1:]:
                    args[0] = self.let(f"{arg} if {args[0]} == 1 else {args[0]}")
                return args[0]
        return self.let(f"{args[1]} and {args[0]} {atom.function} {args[1]}")
