"""A loaded program, and the runners that share it."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakSet, ref

from graphkiln.base.errors import GraphkilnError, ScopeTakenError, needs_memory
from graphkiln.base.forks import fork_safe
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.variants import Variants
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import RANDOM_STATE, Place
from graphkiln.ir.signature import Apart, SharedLengthError, TensorSpec, check_names, shape_of, symbol_binder
from graphkiln.ir.wiring import UNWIRED
from graphkiln.runtime.runner import Executable, Observer, Runner, Trace

Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class Stats:
    n_nodes: int  # The ops of the graph as it was imported, each once.
    n_leafs: int  # Its inputs, constants and states.
    n_steps: int  # Kernel launches and transfers in the plan.
    n_kernels: int  # Distinct kernels.
    kernels_compiled: int  # Those that were not in the cache.


class Sessions(Protocol):
    """What stands behind a model: one session, or one for each case of its inputs."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def input_names(self) -> list[str]: ...

    def run(self, feeds: Feeds) -> dict[str, Any]: ...

    def runner(self, seed: int = 0) -> Runner: ...

    def serving(self, feeds: Feeds) -> "Session": ...

    def latest(self) -> "Session": ...

    def sole(self) -> "Session":
        """For what needs a model to have one plan."""

    def state(self) -> dict[str, Array]: ...

    def with_state(self, state: Mapping[str, Array]) -> "Sessions": ...

    def close(self) -> None: ...


class Handle:
    """All that the instruments know of a `gk.Model`."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    @property
    def _session(self) -> "Session":
        return self._sessions.sole()


class Watcher(Protocol):
    """An instrument that has every runner use a plan of its own, and sees each run."""

    _closed: bool

    def _observe(self, runner: Runner, trace: Trace) -> None: ...

    def close(self) -> None: ...


W = TypeVar("W", bound=Watcher)
_Watched = tuple[Executable, Watcher] | None


class Session:
    def __init__(
        self,
        executable: Executable,
        recipe: Recipe,
        kernels_compiled: int = 0,
        observers: Sequence[Observer] = (),
        variants: Callable[[Apart], Sessions] | None = None,
    ) -> None:
        self._compile_variant, self._variants = variants, Variants(variants) if variants else None
        self._loaded: tuple[Executable, Recipe] | None = executable, recipe
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.input_names = [spec.name for spec in self.inputs]
        self.stats, self.observers = _stats(executable, kernels_compiled), tuple(observers)
        self._lock = fork_safe(threading.RLock())  # Over the set of runners, and which plan they run.
        self._attaching = fork_safe(threading.RLock())  # Held through a compile, for which no run should wait.
        self._watched: _Watched = None
        self._runners: WeakSet[Runner] = WeakSet()
        self._idle: list[Runner] = []
        self._seeds = itertools.count()  # Callers of `run` that overlap draw different random numbers.
        stateful = any(spec.name != RANDOM_STATE for spec in executable.plan.specs(Place.STATE))
        stateful |= executable.plan.wiring != UNWIRED
        self.stateful = self.runner() if stateful else None  # The runner whose state all calls of `run` share.

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"

    @property
    def executable(self) -> Executable:
        return self._open()[0]

    @property
    def recipe(self) -> Recipe:
        return self._open()[1]

    @property
    def closed(self) -> bool:
        return self._loaded is None

    def serving(self, feeds: Feeds) -> "Session":
        try:
            if self._variants:
                self.check_shapes(feeds)
        except SharedLengthError as mismatch:
            with cast(Variants[Sessions], self._variants).after(mismatch) as variant:
                return variant.serving(feeds)
        return self

    def check_shapes(self, feeds: Feeds) -> None:
        check_names(self.inputs, feeds)
        self._bind([shape_of(spec, feeds[spec.name]) for spec in self.inputs])

    @cached_property
    def _bind(self) -> Callable[[Sequence[tuple[int, ...]]], object]:
        return symbol_binder(self.inputs)

    def sole(self) -> "Session":
        return self

    latest = sole

    def run(self, feeds: Feeds) -> dict[str, Any]:
        if self.stateful:
            return self.stateful.run(feeds)
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self.runner(next(self._seeds))
        try:
            return runner.run(feeds)
        finally:
            self._idle.append(runner)

    @needs_memory("start a runner")
    def runner(self, seed: int = 0) -> Runner:
        with self._lock:
            executable, observers = self._plan_under(self._watched)
            runner = Runner(executable.executor(), observers, seed, partial(_sibling, ref(self), self.executable, seed))
            runner._detour = self._variants.detour if self._variants else None
            self._runners.add(runner)
            return runner

    def private_runner(self) -> Runner:
        """On the model's own plan, with a copy of the state that `run` uses."""
        executor = self.executable.executor()
        executor.set_state(self.stateful._state() if self.stateful else {})
        return Runner(executor, self.observers)

    def state(self) -> dict[str, Array]:
        """What the next call of `run` starts from. Even a model with no state of its own counts its random draws."""
        runners = [self.stateful] if self.stateful else self._idle[-1:]
        return runners[0]._state() if runners else {}

    def with_state(self, state: Mapping[str, Array]) -> "Session":
        """For a session that nobody else has yet."""
        if state and not self.stateful:
            self._idle.append(self.runner(next(self._seeds)))
        if state:
            (self.stateful or self._idle[-1])._open().set_state(state)
        return self

    def copy(self) -> "Session":
        """Code and weights never change, so a copy shares them, and needs no source."""
        other = Session(*self._open(), self.stats.kernels_compiled, self.observers, self._compile_variant)
        return other.with_state(self.state())

    def adopt(self, executable: Executable, recipe: Recipe) -> None:
        """Carries on with a tuned plan."""
        with self._lock:
            self._open()
            self._loaded, self.stats = (executable, recipe), _stats(executable, self.stats.kernels_compiled)
            self._switch_runners(self._watched)

    def attach(self, build: Callable[[Recipe], tuple[Executable, W]]) -> W:
        """Switches to the plan that `build` makes, until its watcher closes and calls `detach`."""
        recipe = self.recipe
        with self._attaching:
            if (watched := self._watched) and not watched[1]._closed:
                raise ScopeTakenError("this model already has an open scope; close that one first")
            executable, watcher = build(recipe)
            with self._lock:
                try:
                    self._switch_runners((executable, watcher))
                    self._watched = executable, watcher  # Last, or a child forked meanwhile would have no handle on it.
                except BaseException:
                    watcher.close()
                    raise
        return watcher

    def detach(self) -> None:
        with self._lock:
            if self._watched and not self._watched[1]._closed:  # Another has been attached since.
                return
            self._watched = None
            if self._loaded:
                self._switch_runners(None)

    def close(self) -> None:
        with self._lock:
            self._loaded = None
            for runner in list(self._runners):
                runner._switch(None)
            if self._watched:
                self._watched[1].close()
            if self._variants:
                self._variants.close()
            self._compile_variant = self._variants = None  # They hold the source.

    def _open(self) -> tuple[Executable, Recipe]:
        if (loaded := self._loaded) is None:
            raise GraphkilnError("the model is closed")
        return loaded

    def _plan_under(self, watched: _Watched) -> tuple[Executable, tuple[Observer, ...]]:
        own = self.executable
        return (watched[0], (*self.observers, watched[1]._observe)) if watched else (own, self.observers)

    def _switch_runners(self, watched: _Watched) -> None:
        executable, observers = self._plan_under(watched)
        for runner in list(self._runners):
            runner._switch(executable, observers)


def _sibling(session: "ref[Session]", executable: Executable, seed: int) -> Runner:
    """A runner may outlive its session, and must not keep that alive, since the session keeps runners."""
    if alive := session():
        return alive.runner(seed)
    return Runner(executable.executor(), (), seed, partial(_sibling, session, executable, seed))


def _stats(executable: Executable, kernels_compiled: int) -> Stats:
    plan = executable.plan
    return Stats(plan.n_nodes, plan.n_leafs, len(plan.steps), len(plan.kernels), kernels_compiled)
