"""A model whose ranks or axes depend on its inputs. It compiles a graph for each case as that arrives."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from graphkiln.ir.dims import Poly
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.forks import fork_safe
from graphkiln.ir.graph import Graph
from graphkiln.ir.signature import TensorSpec, as_input, bind_symbols, check_names
from graphkiln.ir.undecided import Answer, UndecidedError
from graphkiln.model import Model, Stats, Timing
from graphkiln.runtime.profile import Profile


@dataclass
class _Fork:
    """A question, and where each answer so far has led."""

    undecided: UndecidedError
    branches: dict[Answer, "_Fork | Model"] = field(default_factory=dict)

    def answer(self, feeds: Mapping[str, Any]) -> Answer:
        question, specs = self.undecided.question, self.undecided.inputs
        check_names(specs, feeds)
        if isinstance(question, Poly):
            return bind_symbols(specs, [np.shape(feeds[spec.name]) for spec in specs])(question)
        if question.wanted == "rank":
            return int(np.ndim(feeds[question.name]))
        spec = next(spec for spec in specs if spec.name == question.name)
        bind_symbols([spec], [(values := as_input(spec, feeds[spec.name])).shape])
        return tuple(values.ravel().tolist())

    def models(self) -> list[Model]:
        return [m for each in self.branches.values() for m in (each.models() if isinstance(each, _Fork) else [each])]


class SpecialisingModel(Model):
    """What takes feeds goes to the model for those. `outputs` and `stats` are those of the last one."""

    def __init__(self, undecided: UndecidedError, compile: Callable[[Graph], Model]) -> None:
        self._root, self._compile = _Fork(undecided.with_traceback(None)), compile
        self._inputs, self._names = tuple(undecided.inputs), [spec.name for spec in undecided.inputs]
        self._lock = fork_safe(threading.RLock())
        self._last: Model | None = None
        self._closed = False

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        question = self._root.undecided.question
        return self._latest().inputs if not isinstance(question, Poly) and question.wanted == "rank" else self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._latest().outputs

    @property
    def stats(self) -> Stats:
        return self._latest().stats

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._for(feeds).run(feeds)

    def benchmark(self, feeds: Mapping[str, Any], warmup: int = 3, iterations: int = 20) -> Timing:
        return self._for(feeds).benchmark(feeds, warmup, iterations)

    def profile(self, feeds: Mapping[str, Any], warmup: int = 2, iterations: int = 5) -> Profile:
        return self._for(feeds).profile(feeds, warmup, iterations)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for model in self._root.models():
                model.close()

    def __repr__(self) -> str:
        return f"<Model ({', '.join(self._names)}), compiled for each case of {self._root.undecided.question}>"

    def __getattr__(self, name: str) -> NoReturn:
        """All else that a Model does needs its one plan."""
        if name.startswith("__") or not name.startswith("_"):
            raise AttributeError(name)
        raise GraphkilnError(f"{self._root.undecided}; it can only be run, benchmarked and profiled")

    def _latest(self) -> Model:
        if self._last is None:
            raise GraphkilnError(f"{self._root.undecided}; run it first")
        return self._last

    def _for(self, feeds: Mapping[str, Any]) -> Model:
        found: _Fork | Model = self._root
        while isinstance(found, _Fork):
            if (answer := found.answer(feeds)) not in found.branches:
                self._grow(found, answer)
            found = found.branches[answer]
        self._last = found
        return found

    def _grow(self, fork: _Fork, answer: Answer) -> None:
        with self._lock:
            if self._closed:
                raise GraphkilnError("the model is closed")
            try:
                fork.branches[answer] = fork.branches.get(answer) or self._compile(fork.undecided.resume(answer))
            except UndecidedError as further:
                fork.branches[answer] = _Fork(further.with_traceback(None))
