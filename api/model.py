"""A compiled model."""

import itertools
import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from graphkiln.ir.dtypes import Array
from graphkiln.ir.errors import GraphkilnError, ScopeTakenError
from graphkiln.ir.forks import fork_safe
from graphkiln.ir.log import log
from graphkiln.ir.plan import RANDOM_STATE, Place
from graphkiln.ir.signature import TensorSpec
from graphkiln.recipe import Recipe
from graphkiln.runtime.profile import Profile, Reporter, log_compute, make_profile, median_trace
from graphkiln.runtime.runner import Executable, Observer, Runner

if TYPE_CHECKING:
    from graphkiln.runtime.scope import Scope

_Scoped = tuple[Executable, "Scope"] | None  # An open scope, and the plan that feeds it.


@dataclass(frozen=True)
class Stats:
    n_nodes: int  # The ops of the graph as it was imported, each once.
    n_leafs: int  # Its inputs, constants and states.
    n_steps: int  # Kernel launches and transfers in the plan.
    n_kernels: int  # Distinct kernels.
    kernels_compiled: int  # Those that were not in the cache.


@dataclass(frozen=True)
class Timing:
    average_ms: float
    median_ms: float
    min_ms: float


@cache
def _reporters() -> tuple[Observer, ...]:
    return (Reporter(path),) if (path := os.environ.get("GRAPHKILN_PROFILE")) else ()


class Model:
    """What `gk.compile` returns. Any number of threads may call it at once."""

    def __init__(self, executable: Executable, recipe: Recipe, kernels_compiled: int) -> None:
        self._executable: Executable | None = executable
        self._recipe: Recipe | None = recipe
        self._inputs, self._outputs = executable.inputs, executable.outputs
        self._names = [spec.name for spec in self._inputs]
        self._stats = _stats(executable, kernels_compiled)
        self._observers = (*_reporters(), *[log_compute] * log.isEnabledFor(logging.DEBUG))
        self._lock = fork_safe(threading.RLock())  # Over the set of runners, and which plan they run.
        self._opening_scope = fork_safe(threading.RLock())  # Held through a compile, for which no run should wait.
        self._scoped: _Scoped = None
        self._runners: WeakSet[Runner] = WeakSet()
        self._idle: list[Runner] = []
        self._seeds = itertools.count()  # Callers of `run` that overlap draw different random numbers.
        stateful = any(spec.name != RANDOM_STATE for spec in executable.plan.specs(Place.STATE))
        self._stateful = self.runner() if stateful else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype` and a `shape`."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    @property
    def stats(self) -> Stats:
        return self._stats

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays, in the order of `outputs`. If the model has state, all calls of `run` share one copy of it."""
        if self._stateful:
            return self._stateful.run(feeds)
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self.runner(next(self._seeds))
        try:
            return runner.run(feeds)
        finally:
            self._idle.append(runner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """`run`, with inputs by position or by name. Returns one array, or a tuple if there are several outputs."""
        feeds = dict(zip(self._names, args, strict=False), **kwargs)
        if len(feeds) < len(args) + len(kwargs):
            raise GraphkilnError(
                f"the model takes {self._names}, once each, but got {len(args)} arguments and {list(kwargs)}"
            )
        results = tuple(self.run(feeds).values())
        return results[0] if len(results) == 1 else results

    def runner(self, seed: int = 0) -> Runner:
        """A runner with its own state and working memory. `seed` decides what the model's random ops draw."""
        if not isinstance(seed, int | np.integer):
            raise GraphkilnError(f"a seed must be a whole number, not {seed!r:.60}")
        with self._lock:
            executable, observers = self._plan_under(self._scoped)
            self._runners.add(runner := Runner(executable.executor(), observers, int(seed)))
            return runner

    def benchmark(self, feeds: Mapping[str, Any], warmup: int = 3, iterations: int = 20) -> Timing:
        """Times whole runs, on a GPU with its events. The model's state is not touched."""
        runner = self._private_runner()
        executor = runner._open()
        timed = np.array(
            [executor.time(lambda: runner.run(feeds)) for _ in executor.repeats(_runs(warmup, iterations))][warmup:]
        )
        return Timing(float(timed.mean()), float(np.median(timed)), float(timed.min()))

    def profile(self, feeds: Mapping[str, Any], warmup: int = 2, iterations: int = 5) -> Profile:
        """Times each step, and returns the run with the median total. The model's state is not touched."""
        from graphkiln.roofline import roofline_of

        recipe, executor = self._open_recipe(), self._private_runner()._open()
        trace = median_trace([executor.trace(feeds)[1] for _ in executor.repeats(_runs(warmup, iterations))][warmup:])
        return make_profile(trace, roofline_of(recipe.device, recipe.threads))

    def scope(self, filter: str | None = None, *, mode: str = "values") -> "Scope":
        """Opens the model's one scope: a frame of statistics after each run, of the values whose names match `filter`.

        In the mode "values", the model switches to a plan that computes each of them, even those that fusion removes.
        In "kernels", it keeps its own kernels, and only their results are seen.
        """
        from graphkiln.runtime.scope import Scope
        from graphkiln.scoping import instrument, matcher

        matches, recipe = matcher(filter, mode), self._open_recipe()
        with self._opening_scope:
            if (scoped := self._scoped) and not scoped[1]._closed:
                raise ScopeTakenError("this model already has an open scope; close that one first")
            scheduled, entries = instrument(recipe, matches, mode)
            scope = Scope(scheduled.plan, entries, on_close=self._leave_scope)
            executable = recipe.load(scheduled)
            with self._lock:
                try:
                    self._switch_runners((executable, scope))
                    self._scoped = executable, scope  # Last, or a child forked meanwhile would have it and no handle.
                except BaseException:
                    scope.close()
                    raise
        return scope

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file for `gk.load`, with the initial state. The model's source must still be as it was."""
        from graphkiln.kiln import save

        if not isinstance(path, str | os.PathLike):
            raise GraphkilnError(f"save takes a path, not a {type(path).__name__}")
        save(self._open_recipe(), os.fspath(path))

    def close(self) -> None:
        """Frees the weights, the code and every runner's memory, once the runs in progress have ended."""
        with self._lock:
            self._executable = self._recipe = None
            for runner in list(self._runners):
                runner._switch(None)
            if self._scoped:
                self._scoped[1].close()

    def __reduce__(self) -> tuple[Any, ...]:
        from graphkiln.pickling import packed, restore

        recipe = self._open_recipe()
        return restore, (packed(recipe), recipe.asked_threads, self._state())

    def __deepcopy__(self, memo: object = None) -> "Model":
        """Code and weights never change, so a copy shares them, and needs no source."""
        with self._lock:
            copy = Model(self._open(), self._open_recipe(), self._stats.kernels_compiled)
        return copy._with_state(self._state())

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<Model ({', '.join(map(str, self._inputs))}) -> ({', '.join(map(str, self._outputs))})>"

    def _open(self) -> Executable:
        if self._executable is None:
            raise GraphkilnError("the model is closed")
        return self._executable

    def _open_recipe(self) -> Recipe:
        if self._recipe is None:
            raise GraphkilnError("the model is closed")
        return self._recipe

    def _private_runner(self) -> Runner:
        """On the model's own plan, with a copy of the state that `run` uses."""
        executor = self._open().executor()
        executor.set_state(self._stateful._state() if self._stateful else {})
        return Runner(executor, self._observers)

    def _state(self) -> dict[str, Array]:
        """What the next call of `run` starts from. Even a model with no state of its own counts its random draws."""
        runners = [self._stateful] if self._stateful else self._idle[-1:]
        return runners[0]._state() if runners else {}

    def _with_state(self, state: Mapping[str, Array]) -> "Model":
        """For a model that nobody else has yet."""
        if state and not self._stateful:
            self._idle.append(self.runner(next(self._seeds)))
        if state:
            (self._stateful or self._idle[-1])._open().set_state(state)
        return self

    def _adopt(self, executable: Executable, recipe: Recipe) -> None:
        """Carries on with a tuned plan."""
        with self._lock:
            self._open()
            self._executable, self._recipe = executable, recipe
            self._stats = _stats(executable, self._stats.kernels_compiled)
            self._switch_runners(self._scoped)

    def _plan_under(self, scoped: _Scoped) -> tuple[Executable, tuple[Observer, ...]]:
        own = self._open()
        return (scoped[0], (*self._observers, scoped[1]._observe)) if scoped else (own, self._observers)

    def _switch_runners(self, scoped: _Scoped) -> None:
        executable, observers = self._plan_under(scoped)
        for runner in list(self._runners):
            runner._switch(executable, observers)

    def _leave_scope(self) -> None:
        with self._lock:
            if self._scoped and not self._scoped[1]._closed:  # Another has been opened since.
                return
            self._scoped = None
            if self._executable:
                self._switch_runners(None)


def _stats(executable: Executable, kernels_compiled: int) -> Stats:
    plan = executable.plan
    return Stats(plan.n_nodes, plan.n_leafs, len(plan.steps), len(plan.kernels), kernels_compiled)


def _runs(warmup: int, iterations: int) -> int:
    if not all(isinstance(n, int | np.integer) for n in (warmup, iterations)) or warmup < 0 or iterations < 1:
        raise GraphkilnError(
            f"warmup must be a whole number, and iterations a positive one, not {warmup} and {iterations}"
        )
    return warmup + iterations
