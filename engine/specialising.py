"""A model whose ranks or axes depend on its inputs. It compiles a graph for each case as that arrives."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.base.forks import fork_safe
from graphkiln.engine.session import Feeds, Session, Sessions
from graphkiln.engine.variants import Variants
from graphkiln.ir.dims import Poly
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Options
from graphkiln.ir.signature import (
    Apart,
    SharedLengthError,
    TensorSpec,
    as_input,
    bind_symbols,
    check_names,
    shape_of,
    symbol_binder,
)
from graphkiln.ir.undecided import Answer, OfInput, UndecidedError
from graphkiln.runtime.runner import Runner

_RECENT = 256  # Calls whose case is remembered. To answer the questions takes as long as a small model's run.


@dataclass
class Fork:
    """A question, and where each answer so far has led."""

    undecided: UndecidedError
    tied: Collection[str]  # The inputs that are state.
    branches: dict[Answer, "Fork | Session"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.specs = [spec for spec in self.undecided.inputs if spec.name not in self.tied]
        self._bind = symbol_binder(self.specs)

    def answer(self, feeds: Feeds) -> Answer:
        check_names(self.specs, feeds)
        if isinstance(question := self.undecided.question, Poly):
            sizes = self._bind([shape_of(spec, feeds[spec.name]) for spec in self.specs])
            if all(v.name in sizes.symbols for v in question.variables):
                return sizes(question)
        elif question.name not in self.tied:
            if question.wanted == "rank":
                return int(np.ndim(feeds[question.name]))
            spec = next(spec for spec in self.specs if spec.name == question.name)
            bind_symbols([spec], [(values := as_input(spec, feeds[spec.name])).shape])
            return tuple(values.ravel().tolist())
        raise GraphkilnError(f"state: {self.undecided}; feed that input yourself")

    def sessions(self) -> list[Session]:
        return [s for each in self.branches.values() for s in (each.sessions() if isinstance(each, Fork) else [each])]


class Specialiser:
    """Keeps a tree of the answers that calls have given, with a session at each leaf."""

    def __init__(
        self,
        undecided: UndecidedError,
        compile: Callable[[object], Session],
        options: Options,
        variants: Callable[[Apart], Sessions] | None,
    ) -> None:
        if options.stream:
            raise GraphkilnError(f"stream: {undecided}")
        self.root, self._compile = Fork(undecided.with_traceback(None), _tied(undecided, options)), compile
        self.input_names = [spec.name for spec in self.root.specs]
        self._variants = Variants(variants) if variants else None
        self._stateful = self.runner() if options.state else None
        self._lock = fork_safe(threading.RLock())
        self._last: Session | None = None
        self._by_value: frozenset[str] = frozenset()  # The inputs whose values decide a case, as all their shapes do.
        self._recent: dict[Hashable, Session] = {}
        self._closed = False

    def __str__(self) -> str:
        return f"({', '.join(self.input_names)}), compiled for each case of {self.root.undecided.question}"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        question = self.root.undecided.question
        unranked = not isinstance(question, Poly) and question.wanted == "rank"
        return self.latest().inputs if unranked else tuple(self.root.specs)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        return (self._stateful or self.serving(feeds)).run(feeds)

    def runner(self, seed: int = 0) -> Runner:
        return _CaseRunner(self.serving, seed)

    def state(self) -> dict[str, Array]:
        return self._stateful._state() if self._stateful else {}

    def with_state(self, state: Mapping[str, Array]) -> "Specialiser":
        if self._stateful:
            self._stateful._set_state(state)
        return self

    def serving(self, feeds: Feeds) -> Session:
        try:
            asked = self._by_value
            key = tuple([(n, x if type(x) is int else (x.shape, n in asked and x.tobytes())) for n, x in feeds.items()])
        except AttributeError:  # Not all are arrays.
            return self._find(feeds)
        if (found := self._recent.get(key)) is None:
            if len(self._recent) >= _RECENT:
                self._recent.clear()
            found = self._find(feeds)
            if self._by_value == asked:
                self._recent[key] = found
        self._last = found
        return found

    def _find(self, feeds: Feeds) -> Session:
        found: Fork | Session = self.root
        try:
            while isinstance(found, Fork):
                if isinstance(asked := found.undecided.question, OfInput) and asked.wanted == "values":
                    self._by_value |= {asked.name}
                if (answer := found.answer(feeds)) not in found.branches:
                    self._grow(found, answer)
                found = found.branches[answer]
            if self._variants:
                found.check_shapes(feeds)
        except SharedLengthError as mismatch:
            if not self._variants:
                raise
            with self._variants.after(mismatch) as variant:
                found = variant.serving(feeds)
        self._last = found
        return found

    def latest(self) -> Session:
        if self._last is None:
            raise GraphkilnError(f"{self.root.undecided}; run it first")
        return self._last

    def sole(self) -> NoReturn:
        raise GraphkilnError(f"{self.root.undecided}; it can only be run, benchmarked, profiled and saved")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for session in self.root.sessions():
                session.close()
            if self._variants:
                self._variants.close()

    @needs_memory("compile the model for these inputs")
    def _grow(self, fork: Fork, answer: Answer) -> None:
        with self._lock:
            if self._closed:
                raise GraphkilnError("the model is closed")
            try:
                fork.branches[answer] = fork.branches.get(answer) or self._compile(fork.undecided.resume(answer))
            except UndecidedError as further:
                fork.branches[answer] = Fork(further.with_traceback(None), fork.tied)


def _tied(undecided: UndecidedError, options: Options) -> Collection[str]:
    if not options.state:
        return ()
    from graphkiln.compiler.stateful.pairs import tied_inputs

    return tied_inputs((spec.name for spec in undecided.inputs), undecided.outputs, options.state)


class _CaseRunner(Runner):
    """Has a runner of each case that it has met, and takes its state from one to the next."""

    def __init__(self, serving: Callable[[Feeds], Session], seed: int) -> None:
        self._serving, self._seed, self._lock = serving, seed, fork_safe(threading.RLock())
        self._runners: dict[Session, Runner] = {}
        self._current: Runner | None = None
        self._waiting: Mapping[str, Array] = {}  # The state, while there is no current runner.

    def run(self, feeds: Feeds) -> dict[str, Any]:
        with self._lock:
            if (session := self._serving(feeds)) not in self._runners:
                self._runners[session] = session.runner(self._seed)
            if (runner := self._runners[session]) is not self._current:
                runner.reset()
                runner._set_state(self._state())
                self._current = runner
            return runner.run(feeds)

    def flush(self) -> NoReturn:
        raise GraphkilnError("only a model that was compiled with `stream` on an input has anything to flush")

    def fork(self) -> Runner:
        (other := _CaseRunner(self._serving, self._seed))._set_state(self._state())
        return other

    def reset(self) -> None:
        self._set_state({})

    def _state(self) -> dict[str, Array]:
        with self._lock:
            return self._current._state() if self._current else dict(self._waiting)

    def _set_state(self, state: Mapping[str, Array]) -> None:
        with self._lock:
            self._current, self._waiting = None, state
