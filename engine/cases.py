"""The guards of a model's programs, and the questions that lead a call to one of them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.recipe import Recipe
from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.plan.options import Part
from graphkiln.ir.signature import TensorSpec, Unshared, as_input, bind_symbols, check_names, shape_of, symbol_binder
from graphkiln.ir.undecided import Answer, UndecidedError
from graphkiln.runtime.executor import Feeds


class Case(NamedTuple):
    """When a program runs. Most models need only the one with all the defaults."""

    unshared: tuple[Unshared, ...] = ()  # Axes that have one name in the file, and different lengths in the call.
    answers: tuple[Answer, ...] = ()  # About the ranks and axes that only a call can tell.
    part: Part = Part.WHOLE
    plain: bool = False  # A fast path has given way.
    fed: tuple[str, ...] = ()  # The inputs with a default that the call overrides, sorted. The others are constants.

    @property
    def graph(self) -> "Case":
        """The case of the whole program that is compiled from the same graph."""
        return Case(self.unshared, self.answers, fed=self.fed)

    @property
    def parent(self) -> "Case":
        """Of a graph's case: that with one condition less, in the order of `fed`, `unshared` and `answers`."""
        if self.answers:
            return self._replace(answers=self.answers[:-1])
        return self._replace(unshared=self.unshared[:-1]) if self.unshared else Case()


class Shortcut:
    """Leads from a program straight to its fallback with unshared dims, which a decoder may need at every step.

    It applies while the axes that differed still do. If the fallback then fits the rest, it is the one for the call.
    """

    def __init__(self, failed: Case, fallback: Case, unshared: Unshared, specs: Sequence[TensorSpec]) -> None:
        self.failed, self.fallback = failed, fallback
        numbers = dict(unshared)
        found: dict[Dim, dict[int, tuple[str, int]]] = defaultdict(dict)
        for spec in specs:
            for axis, dim in enumerate(spec.shape):
                found[dim].setdefault(numbers[spec.name][axis] if spec.name in numbers else 0, (spec.name, axis))
        self._different = [list(axes.values()) for axes in found.values() if len(axes) > 1]

    def applies(self, case: Case, feeds: Feeds) -> bool:
        try:
            return case == self.failed and all(
                len({feeds[name].shape[axis] for name, axis in axes}) == len(axes) for axes in self._different
            )
        except (AttributeError, LookupError, TypeError):  # The program says what is wrong with the feeds.
            return False


class Fork:
    """Stands in the place of a program, where there is one for each answer to a question."""

    def __init__(self, undecided: UndecidedError, recipe: Recipe) -> None:
        if recipe.options.stream:
            raise GraphkilnError(f"stream: {undecided}")
        self.undecided, self.question, self.recipe = undecided.with_traceback(None), undecided.question, recipe
        self._bound: dict[str, str] = {}
        if recipe.options.state:
            from graphkiln.compiler.stateful.pairs import pairs_by_names

            self._bound = pairs_by_names([x.name for x in undecided.inputs], undecided.outputs, recipe.options.state)
        self.inputs = tuple(spec for spec in undecided.inputs if spec.name not in self._bound)
        self._bind = symbol_binder(self.inputs)

    def answer(self, feeds: Feeds) -> Answer:
        check_names(self.inputs, feeds)
        question = self.question
        if isinstance(question, Poly):
            sizes = self._bind([shape_of(spec, feeds[spec.name]) for spec in self.inputs])
            if all(v.name in sizes.symbols for v in question.variables):
                return sizes(question)
        elif question.name not in self._bound:
            if question.wanted == "rank":
                return int(np.ndim(feeds[question.name]))
            spec = next(spec for spec in self.inputs if spec.name == question.name)
            values = as_input(spec, feeds[spec.name])
            bind_symbols([spec], [values.shape])
            return tuple(values.ravel().tolist())
        raise GraphkilnError(f"state: {self.undecided}; feed that input yourself")
