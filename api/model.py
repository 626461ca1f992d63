"""A compiled model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.plan import Place
from graphkiln.ir.signature import TensorSpec
from graphkiln.runtime.runner import Executable, Runner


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


class Model:
    """What `gk.compile` returns. Any number of threads may call it at once."""

    def __init__(self, executable: Executable, kernels_compiled: int) -> None:
        plan = executable.plan
        self._executable: Executable | None = executable
        self._inputs, self._outputs = executable.inputs, executable.outputs
        self._names = [spec.name for spec in self._inputs]
        self._stats = Stats(plan.n_nodes, plan.n_leafs, len(plan.steps), len(plan.kernels), kernels_compiled)
        self._runners: WeakSet[Runner] = WeakSet()
        self._idle: list[Runner] = []
        self._stateful = self.runner() if plan.placed(Place.STATE) else None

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
            runner = self.runner()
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

    def runner(self) -> Runner:
        """A runner with its own state and working memory."""
        if self._executable is None:
            raise GraphkilnError("the model is closed")
        runner = Runner(self._executable.executor())
        self._runners.add(runner)
        return runner

    def benchmark(self, feeds: Mapping[str, Any], warmup: int = 3, iterations: int = 20) -> Timing:
        """Times whole runs, on a GPU with its events. The model's state is not touched."""
        if warmup < 0 or iterations < 1:
            raise GraphkilnError(f"benchmark needs warmup >= 0 and iterations >= 1, not {warmup} and {iterations}")
        runner = self.runner()
        timed = np.array([runner._time(feeds) for _ in range(warmup + iterations)][warmup:])
        return Timing(float(timed.mean()), float(np.median(timed)), float(timed.min()))

    def close(self) -> None:
        """Frees the weights, the code and every runner's memory, once the runs in progress have ended."""
        self._executable = None
        for runner in list(self._runners):
            runner._close()

    def __repr__(self) -> str:
        return f"<Model ({', '.join(map(str, self._inputs))}) -> ({', '.join(map(str, self._outputs))})>"
