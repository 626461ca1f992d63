"""A runner: one user of a model's programs, with a state and working memory of its own."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np

from graphkiln.base.errors import GraphkilnError, NonFiniteError, needs_memory, out_of_memory
from graphkiln.base.forks import after_fork, fork_safe
from graphkiln.engine.cases import Case, Shortcut
from graphkiln.engine.programs import Compiled, Programs, View
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import RANDOM_STATE
from graphkiln.ir.signature import SharedLengthError
from graphkiln.ir.streaming import FINAL, LAST
from graphkiln.runtime.executor import Executor, Feeds, Trace
from graphkiln.runtime.held import Values, held_in
from graphkiln.runtime.memory import HOST_MEMORY

_SEED_SPACING = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples lie far apart.
_ENDS = np.zeros(1, np.int64)


class Runner:
    """Runs a model with state and working memory of its own. Get one from `Model.runner`."""

    def __init__(self, programs: Programs, seed: int = 0, view: View | None = None) -> None:
        """A `view` holds for this runner in place of the model's."""
        self.programs, self._seed, self._view = programs, seed, view
        self.lock = fork_safe(threading.RLock())  # A signal's handler runs on the thread that may hold it.
        self.observed: tuple[Executor, Trace] | None = None  # The last run, while the arena still holds its values.
        self._memory = programs.recipe.device.memory
        self._executors: dict[Case, Executor] = {}
        self._running: Executor | None = None
        self._shortcut: Shortcut | None = None
        self._arranging = False
        self._state: Values = {}
        self.reset()
        after_fork(self, Runner._recover)
        with programs.lock:
            programs.runners.add(self)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """New arrays, in the order of the model's outputs. A run that fails leaves the state as it was."""
        if self.programs.fills:
            feeds = self.programs.filled(feeds)
        with self.lock:
            return self.serve(self.programs.select(feeds), feeds)[1]

    def flush(self) -> dict[str, Any]:
        """Ends a stream, and returns the rest of its output. The next chunk starts a new one."""
        with self.lock:
            self._check_usable()
            if not self.programs.streams_inputs:
                raise GraphkilnError("only a model that was compiled with `stream` on an input has anything to flush")
            last = {name: held for name, held in self._state.items() if name.startswith(LAST)}
            if not last:
                raise GraphkilnError("there is nothing to flush: the stream has had no chunk, not even an empty one")
            feeds = {name.removeprefix(LAST): held.on_host(self._memory) for name, held in last.items()}
            return self.serve(self.programs.latest(), feeds, ends=True)[1]

    @needs_memory("fork the runner")
    def fork(self) -> "Runner":
        """Another runner, with a copy of this one's state."""
        other = Runner(self.programs, self._seed, self._view)
        with self.lock:
            self._check_usable()
            other.set_state({name: held.on_host(self._memory) for name, held in self._state.items()})
        return other

    @needs_memory("reset the model's state")
    def reset(self) -> None:
        """Puts the state back to its initial value, and starts the random numbers again."""
        self.set_state({RANDOM_STATE: np.array(self._seed * _SEED_SPACING % 2**64, np.uint64)} if self._seed else {})

    def __reduce__(self) -> NoReturn:
        raise GraphkilnError("a Runner cannot be pickled or copied; use `fork()`, or do that to its model")

    # The rest serves the engine and the instruments.

    def serve(self, program: Compiled, feeds: Feeds, ends: bool = False) -> tuple[Case, dict[str, Any]]:
        """Runs a program, or else its fallback, and says which. The caller holds `lock`. A stream `ends` so."""
        if self._shortcut and self._shortcut.applies(program.case, feeds):
            fallback = self.programs.program(self._shortcut.fallback)
            with suppress(NonFiniteError, SharedLengthError):
                return fallback.case, self.attempt(fallback, feeds, ends)
        try:
            return program.case, self.attempt(program, {**feeds, FINAL: _ENDS} if ends else feeds, ends)
        except (NonFiniteError, SharedLengthError) as error:
            cause = error.with_traceback(None)
        fallback = self.programs.fallback(program.case, cause, feeds)
        try:
            served = self.serve(fallback, feeds, ends)
        except GraphkilnError as error:
            raise (GraphkilnError(f"{cause}, and {error}") if isinstance(cause, SharedLengthError) else error) from None
        by_inputs_alone = not (program.executable.plan.states or fallback.case.answers)
        if isinstance(cause, SharedLengthError) and served[0] == fallback.case and by_inputs_alone:
            self._shortcut = Shortcut(program.case, fallback.case, cause.unshared, program.executable.specs)
        return served

    def state(self) -> dict[str, Array]:
        """A copy on the host. What is still at its start is left out."""
        with self.lock:
            self._check_usable()
            return {name: HOST_MEMORY.copy_of(name, held.on_host(self._memory)) for name, held in self._state.items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        with self.lock:
            self._check_usable()
            self._state = held_in(self._memory, state)
            self.free_spares()

    def free_spares(self) -> None:
        """Those are buffers that the state has had, which are kept for its next values."""
        with self.lock:
            self._check_usable()
            for executor in self._executors.values():
                executor.restart(self._state)

    @contextmanager
    def arranging(self) -> Iterator[Values]:
        """The state, for its span tables to change between runs."""
        with self.lock:
            self._check_usable()
            try:
                self._arranging = True
                yield self._state
            finally:
                self._arranging = False

    def release(self) -> None:
        """Frees the working memory, once any run in progress has ended. With a closed model's, the state goes too."""
        with self.lock:
            self._executors, self.observed = {}, None
            if self.programs.closed:
                self._state = {}

    def attempt(self, program: Compiled, feeds: Feeds, ends: bool) -> dict[str, Any]:
        """One run of one program, which commits all of its state or none."""
        if self._running or self._arranging:
            self._check_usable()
        executable_for, observers = self._view or self.programs.view
        executable, executor = executable_for(program), self._executors.get(program.case)
        if executor is None or executor.executable is not executable:
            with needs_memory("start a runner"):
                executor = self._executors[program.case] = executable.executor()
        executor.state, self.observed = self._state, None
        try:
            self._running = executor
            if observers:
                outputs, trace = executor.trace(feeds)
                self.observed = executor, trace
                for observer in observers:
                    observer(self, trace)
            else:
                outputs = executor.run(feeds)
            if ends:
                bound = {state.name for state in executor.plan.states if state.bound}
                executor.state = {name: held for name, held in executor.state.items() if name not in bound}
            self._state = executor.state
            executor.commit()
            return outputs
        except BaseException as error:
            self._undo(executor)
            if isinstance(error, MemoryError):  # `needs_memory` would double the time of a small run.
                raise out_of_memory("run the model", error) from error
            raise
        finally:
            self._running = None

    def _undo(self, executor: Executor) -> None:
        executor.roll_back()
        self._state, self.observed = executor.state, None

    def _recover(self) -> None:
        """In a forked child, which lacks the thread that may have been using this runner."""
        self._arranging = False
        if self._running:
            with suppress(GraphkilnError):  # A GPU's context does not survive a fork at all.
                self._undo(self._running)
            self._running, self._executors = None, {}

    def _check_usable(self) -> None:
        if self.programs.closed:
            raise GraphkilnError("the model is closed")
        if self._running or self._arranging:
            raise GraphkilnError("a signal's handler has interrupted a run, so it can only close the model, or raise")
