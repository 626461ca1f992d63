"""A model whose ranks or axes depend on its inputs. It compiles a graph for each case as that arrives."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.base.forks import fork_safe
from graphkiln.engine.session import Feeds, Session
from graphkiln.ir.dims import Poly
from graphkiln.ir.signature import TensorSpec, as_input, bind_symbols, check_names
from graphkiln.ir.undecided import Answer, UndecidedError

if TYPE_CHECKING:
    from graphkiln.ir.graph import Graph


@dataclass
class _Fork:
    """A question, and where each answer so far has led."""

    undecided: UndecidedError
    branches: dict[Answer, "_Fork | Session"] = field(default_factory=dict)

    def answer(self, feeds: Feeds) -> Answer:
        question, specs = self.undecided.question, self.undecided.inputs
        check_names(specs, feeds)
        if isinstance(question, Poly):
            return bind_symbols(specs, [np.shape(feeds[spec.name]) for spec in specs])(question)
        if question.wanted == "rank":
            return int(np.ndim(feeds[question.name]))
        spec = next(spec for spec in specs if spec.name == question.name)
        bind_symbols([spec], [(values := as_input(spec, feeds[spec.name])).shape])
        return tuple(values.ravel().tolist())

    def sessions(self) -> list[Session]:
        return [s for each in self.branches.values() for s in (each.sessions() if isinstance(each, _Fork) else [each])]


class Specialiser:
    """Keeps a tree of the answers that calls have given, with a session at each leaf."""

    def __init__(self, undecided: UndecidedError, compile: Callable[["Graph"], Session]) -> None:
        self._root, self._compile = _Fork(undecided.with_traceback(None)), compile
        self.input_names = [spec.name for spec in undecided.inputs]
        self._lock = fork_safe(threading.RLock())
        self._last: Session | None = None
        self._closed = False

    def __str__(self) -> str:
        return f"({', '.join(self.input_names)}), compiled for each case of {self._root.undecided.question}"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        undecided = self._root.undecided
        unranked = not isinstance(undecided.question, Poly) and undecided.question.wanted == "rank"
        return self.latest().inputs if unranked else tuple(undecided.inputs)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        return self.serving(feeds).run(feeds)

    @needs_memory("compile the model for these inputs")
    def serving(self, feeds: Feeds) -> Session:
        found: _Fork | Session = self._root
        while isinstance(found, _Fork):
            if (answer := found.answer(feeds)) not in found.branches:
                self._grow(found, answer)
            found = found.branches[answer]
        self._last = found
        return found

    def latest(self) -> Session:
        if self._last is None:
            raise GraphkilnError(f"{self._root.undecided}; run it first")
        return self._last

    def sole(self) -> NoReturn:
        raise GraphkilnError(f"{self._root.undecided}; it can only be run, benchmarked and profiled")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for session in self._root.sessions():
                session.close()

    def _grow(self, fork: _Fork, answer: Answer) -> None:
        with self._lock:
            if self._closed:
                raise GraphkilnError("the model is closed")
            try:
                fork.branches[answer] = fork.branches.get(answer) or self._compile(fork.undecided.resume(answer))
            except UndecidedError as further:
                fork.branches[answer] = _Fork(further.with_traceback(None))
