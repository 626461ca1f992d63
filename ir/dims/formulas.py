"""Many dims as one straight-line function, for when they must be evaluated at every run. `Sizes` takes far longer."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphkiln.ir.dims import Atom, Call, Dim, Poly

Evaluator = Callable[[Mapping[str, int]], Any]  # It takes the values of the symbols.

_NAME = re.compile(r"\bv\d+")


class Formulas:
    """Each method gives the Python text of a value. What was asked for before is not computed again."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._known: dict[Poly, str] = {}
        self.symbols: dict[str, str] = {}  # Those that the formulas so far read, and the names of their values.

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
        return self._extreme("max", ">", values)

    def least(self, values: Iterable[str]) -> str:
        return self._extreme("min", "<", values)

    def listed(self, values: Iterable[str]) -> str:
        return self.let(f"({''.join(f'{value}, ' for value in values)})")

    def compile(self, result: str) -> Evaluator:
        lines = [f"{name} = {text}" for text, name in self._names.items()]
        return _function("symbols", [*lines, f"return {result}"])

    def compile_incremental(self, result: str, *helpers: Callable[..., int]) -> Callable[[], Evaluator]:
        """Returns a maker of evaluators, each of which computes again only what depends on a symbol that has changed.

        One that has raised, as on Ctrl-C, is spent. The formulas may call the helpers by name.
        """
        constants, groups = self._by_symbols()
        body = ["changed = 0"]
        for bit, (symbol, name) in enumerate(self.symbols.items()):
            body.append(f"if {name} != symbols[{symbol!r}]:")
            body += _indented([f"{name} = symbols[{symbol!r}]", f"changed |= {1 << bit}"])
        for mask, lines in groups:
            body += [f"if changed & {mask}:", *_indented(lines)]
        body.append(f"symbols = yield {result}")
        unknown = [f"{name} = None" for name in self.symbols.values()]
        generator = _function("", [*constants, *unknown, "symbols = yield", "while True:", *_indented(body)], *helpers)

        def start() -> Evaluator:
            running = generator()
            next(running)
            evaluate: Evaluator = running.send
            return evaluate

        return start

    def _by_symbols(self) -> tuple[list[str], list[tuple[int, list[str]]]]:
        """The assignments that depend on no symbol, and the others in groups, by a mask with a bit for each symbol.

        A value's mask includes those of its operands, so in the order of their masks the groups can be evaluated.
        """
        masks = {name: 1 << bit for bit, name in enumerate(self.symbols.values())}
        groups: dict[int, list[str]] = defaultdict(list)
        for text, name in self._names.items():
            if name not in masks:
                masks[name] = 0
                for operand in _NAME.findall(text):
                    masks[name] |= masks[operand]
                groups[masks[name]].append(f"{name} = {text}")
        constants = groups.pop(0, [])
        return constants, sorted(groups.items())

    def _extreme(self, function: str, beats: str, values: Iterable[str]) -> str:
        first, *others = sorted(set(values))
        if len(others) == 1:
            return self.let(f"{first} if {first} {beats} {others[0]} else {others[0]}")
        return self.let(f"{function}({', '.join([first, *others])})") if others else first

    def _term(self, atoms: Iterable[Atom], coefficient: int) -> str:
        factors = list(map(self._atom, atoms))
        return " * ".join(factors if factors and coefficient == 1 else [*factors, f"{coefficient:d}"])

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Call):
            return self.symbols.setdefault(atom.name, self.let(f"symbols[{atom.name!r}]"))
        args = list(map(self, atom.args))
        match atom.function, args:
            case "max", _:
                return self.greatest(args)
            case "min", _:
                return self.least(args)
            case "broadcast", _:
                for arg in args[1:]:
                    args[0] = self.let(f"{arg} if {args[0]} == 1 else {args[0]}")
                return args[0]
        return self.let(f"{args[1]} and {args[0]} {atom.function} {args[1]}")


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _function(parameters: str, body: Iterable[str], *helpers: Callable[..., int]) -> Callable[..., Any]:
    scope: dict[str, Callable[..., Any]] = {helper.__name__: helper for helper in helpers}
    exec("\n".join([f"def evaluate({parameters}):", *_indented(body)]), scope)
    return scope["evaluate"]
