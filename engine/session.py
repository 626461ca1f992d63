"""A model's programs, and the runners that serve its own calls."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graphkiln.engine.cases import Case, Fork
from graphkiln.engine.pieces import in_pieces
from graphkiln.engine.programs import Compiled, Programs
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.runner import Runner
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import RANDOM_STATE
from graphkiln.ir.plan.options import Part
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.undecided import OfInput
from graphkiln.runtime.executor import Executable, Feeds


@dataclass(frozen=True)
class Stats:
    n_nodes: int  # The ops of the graph as it was imported, each once.
    n_leafs: int  # Its inputs, constants and states.
    n_steps: int  # Kernel launches and transfers in the plan.
    n_kernels: int  # Distinct kernels.
    kernels_compiled: int  # Those that were not in the cache.


@dataclass(frozen=True)
class Interface:
    """What can still be asked of a closed model."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stats: Stats

    @staticmethod
    def of(program: Compiled) -> "Interface":
        executable, plan = program.executable, program.executable.plan
        stats = Stats(plan.n_nodes, plan.n_leafs, len(plan.steps), len(plan.kernels), program.kernels_compiled)
        return Interface(executable.inputs, executable.outputs, stats)


class Session:
    def __init__(self, programs: Programs, state: Mapping[str, Array] | None = None) -> None:
        """`state` is what the first call of `run` starts from."""
        self.programs, root = programs, programs.entry(Case())
        self._idle: list[Runner] = []
        self._tails: list[Runner] = []  # Those of `iterate`. Their memory takes longer to get than to fill.
        self._seeds = itertools.count()  # Callers of `run` that overlap draw different random numbers.
        self._question = root.question if isinstance(root, Fork) else None
        self._inputs = root.inputs if isinstance(root, Fork) else root.executable.inputs
        self._at_close: Interface | None = None
        self.metadata = programs.recipe.source.metadata
        self.input_names = [spec.name for spec in self._inputs]
        states = () if isinstance(root, Fork) else root.executable.plan.states
        stateful = programs.recipe.options.state or any(each.name != RANDOM_STATE for each in states)
        self.shared = Runner(programs) if stateful else None  # The runner whose state all calls of `run` use.
        if state and not self.shared:
            self._idle.append(Runner(programs, next(self._seeds)))
        if state:
            (self.shared or self._idle[-1]).set_state(state)

    def __str__(self) -> str:
        if self._question is not None:
            return f"({', '.join(self.input_names)}), compiled for each case of {self._question}"
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.interface.outputs))})"

    @property
    def recipe(self) -> Recipe:
        return self.programs.latest().recipe

    @property
    def executable(self) -> Executable:
        return self.programs.latest().executable

    @property
    def interface(self) -> Interface:
        return self._at_close or Interface.of(self.programs.latest())

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        unranked = isinstance(self._question, OfInput) and self._question.wanted == "rank"
        return self.interface.inputs if unranked else self._inputs

    def run(self, feeds: Feeds) -> dict[str, Any]:
        if self.shared:
            return self.shared.run(feeds)
        runner = self._borrow()
        try:
            return runner.run(feeds)
        finally:
            self._idle.append(runner)

    def iterate(self, feeds: Feeds, size: int, seed: int | None) -> Iterator[dict[str, Any]]:
        """The head has run when this returns, so bad feeds are refused at once."""
        borrowed = self._borrow() if seed is None and not self.shared else None
        runner = Runner(self.programs, seed) if seed is not None else borrowed or self.shared
        assert runner
        try:
            with runner.lock:
                head, values = runner.serve(self.programs.program(Case(part=Part.HEAD)), feeds)
        finally:
            if borrowed:
                self._idle.append(borrowed)
        return self._pieces(head, values, size)

    def _pieces(self, head: Case, values: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
        try:
            runner = self._tails.pop()
        except IndexError:
            runner = Runner(self.programs)
        yield from in_pieces(runner, head, values, size)
        self._tails.append(runner)

    def _borrow(self) -> Runner:
        try:
            return self._idle.pop()
        except IndexError:
            return Runner(self.programs, next(self._seeds))

    def state(self) -> dict[str, Array]:
        """What the next call of `run` starts from. Even a model with no state of its own counts its random draws."""
        runners = [self.shared] if self.shared else self._idle[-1:]
        return runners[0].state() if runners else {}

    def close(self) -> None:
        if self.programs.compiled and (self._question is None or self.programs.has_run):
            self._at_close = self.interface
        self.programs.close()


class Handle:
    """All that the instruments know of a `gk.Model`."""

    def __init__(self, session: Session) -> None:
        self.session = session
