"""Tuning to a tolerance: the arithmetic of each layer, from its measured time and its measured effect on the outputs.

The errors of different layers are all but independent, so their squares add up. Changes are therefore ranked by the
time that they save for the squared error that they add, and a bisection finds how many of them the tolerance allows.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from graphkiln.compiler.passes.rounding import layers
from graphkiln.compiler.pipeline import optimize
from graphkiln.engine.recipe import build
from graphkiln.engine.session import Feeds, Session
from graphkiln.instruments.checking import relative_error
from graphkiln.instruments.splicing import Variant, splice
from graphkiln.ir.ops import ROUNDINGS
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.runner import Executable, Executor

Comparator = Callable[[Any, Any], bool]
EXACT = "float32"
_MARGIN = 0.9  # Of the tolerance, that the search may use. The rest is for inputs that it has not seen.
_MEASURING = 0.6  # Of the budget.
_LEAST_GAIN = 0.03  # Of a layer's time.
_RUNS = 5


@dataclass(frozen=True)
class LayerResult:
    name: str
    arithmetic: str
    before_ms: float  # In float32.
    after_ms: float
    error: float  # Of the model's outputs, if only this layer is rounded.


class Point(NamedTuple):
    ms: float
    error: float


class Found(NamedTuple):
    tuning: Tuning
    executable: Executable
    layers: tuple[LayerResult, ...]
    before_ms: float
    after_ms: float
    error: float  # On the cases that the search did not use.
    tried: tuple[Point, ...]


class ToleranceSearch:
    def __init__(
        self,
        session: Session,
        cases: Sequence[Feeds],
        tolerance: float,
        comparator: Comparator | None,
        report: Callable[[str], None],
    ) -> None:
        self.tolerance, self.comparator, self.report = tolerance, comparator, report
        self.recipe = replace(session.recipe, options=replace(session.recipe.options, precision=EXACT))
        self.graph, self.state, self.cases = self.recipe.graph(), session.private_runner()._state(), cases
        self.used, self.unseen = range(len(cases) * 2 // 3), range(len(cases) * 2 // 3, len(cases))
        scheduled = replace(self.recipe, tuning=self._tuning({})).plan(self.graph)
        self.names, self.exact = list(layers(scheduled.fused.graph).values()), Variant.of(scheduled, build(scheduled))
        self.reference = self._spliced({})
        self.expected = [self._run(self.reference.executor(), feeds) for feeds in cases]
        self.variants: dict[str, Variant] = {EXACT: self.exact}
        self.options: dict[str, dict[str, Point]] = {}  # For each layer, the arithmetics that are worth a thought.
        self.tried: list[Point] = []

    def run(self, budget_s: float) -> Found:
        deadline, uniform = time.monotonic() + budget_s * _MEASURING, dict[str, Executable]()
        for rounding in ROUNDINGS[: 1 if self.recipe.device.gpu else None]:
            self.report(f"compiling in {rounding}")
            scheduled = replace(self.recipe, tuning=self._tuning(dict.fromkeys(self.names, rounding))).plan(self.graph)
            if (variant := Variant.of(scheduled, build(scheduled))).fits(self.exact):
                self.variants[rounding] = variant
                uniform[rounding] = self.recipe.device.load(variant.program, self.recipe.threads)
        self._weigh({EXACT: self.reference, **uniform}, deadline)
        path = self._path()

        def fails(count: int, cases: Sequence[int], share: float) -> bool:
            self.report(f"trying {count} of {len(path) - 1} changes")
            error, accepted = self._judge(self._spliced(path[count]), cases, share)
            self.tried.append(Point(sum(self.options[n][path[count].get(n, EXACT)].ms for n in self.options), error))
            return not accepted

        count = bisect_left(range(1, len(path)), True, key=lambda count: fails(count, self.used, _MARGIN))
        while count and fails(count, self.unseen, 1):
            count -= count // 8 + 1
        return self._settle([path[count], *map(self._as_precision, ("fast", "int8")), {}])

    # Measuring

    def _weigh(self, uniform: Mapping[str, Executable], deadline: float) -> None:
        """The slowest layers first. If time runs out, the others are given their share of the whole model's error."""
        times = dict(zip(uniform, self._step_times(list(uniform.values())), strict=True))
        whole = {how: self._judge(executable, self.used[:1])[0] for how, executable in uniform.items()}
        steps, total = self.exact.steps, float(times[EXACT].sum())
        for layer in sorted(steps, key=lambda layer: -times[EXACT][steps[layer]].sum()):
            self.report(f"measuring {layer}")
            own = self.options[layer] = {EXACT: Point(float(times[EXACT][steps[layer]].sum()), 0)}
            for how in sorted(uniform, key=lambda how: whole[how]):
                ms, kernels = float(times[how][steps[layer]].sum()), self.variants[how].kernels(layer)
                plainer = takewhile(how.__ne__, self.variants)
                known = any(kernels == self.variants[other].kernels(layer) for other in plainer)
                if not known and ms < (1 - _LEAST_GAIN) * min(point.ms for point in own.values()):
                    guess = whole[how] * math.sqrt(own[EXACT].ms / total)
                    slight = whole[how] < self.tolerance / 10 < math.inf
                    skip = slight or time.monotonic() > deadline
                    own[how] = Point(ms, guess if skip else self._judge(self._spliced({layer: how}), self.used[:1])[0])

    def _step_times(self, executables: Sequence[Executable]) -> list[Any]:
        """In milliseconds. The plans take turns, and a step's least time counts."""
        executors = [each.executor() for each in executables]
        times: list[Any] = [np.inf] * len(executables)
        for _ in range(_RUNS):
            for number, executor in enumerate(executors):
                for _ in range(2):  # The first fills the caches.
                    self._restart(executor)
                    trace = executor.trace(self.cases[0])[1]
                times[number] = np.minimum(times[number], np.diff(trace.steps)[:, 0] / 1e6)
        return times

    def _judge(self, executable: Executable, cases: Sequence[int], share: float = 1) -> tuple[float, bool]:
        """The greatest error, and whether the results will do."""
        executor = executable.executor()
        pairs = [(self.expected[case], self._run(executor, self.cases[case])) for case in cases]
        error = max(relative_error(actual[name], expected[name]) for expected, actual in pairs for name in expected)
        approved = self.comparator is None or all(self.comparator(*pair) for pair in pairs)
        return error, approved and error <= share * self.tolerance

    def _run(self, executor: Executor, feeds: Feeds) -> dict[str, Any]:
        self._restart(executor)
        return {name: np.asarray(value) for name, value in executor.run(feeds).items()}

    def _restart(self, executor: Executor) -> None:
        executor.reset()
        executor.set_state(self.state)

    # Choosing

    def _path(self) -> list[dict[str, str]]:
        """From float32 to the fastest of all, by one change at a time: the one that buys its time most cheaply."""

        def price(change: tuple[str, str]) -> float:
            layer, how = change
            now, then = self.options[layer][path[-1].get(layer, EXACT)], self.options[layer][how]
            return (then.error**2 - now.error**2) / (now.ms - then.ms) if then.ms < now.ms else math.inf

        path: list[dict[str, str]] = [{}]
        changes = [(layer, how) for layer, own in self.options.items() for how in own if math.isfinite(own[how].error)]
        while changes and price(best := min(changes, key=price)) < math.inf:
            path.append({**path[-1], best[0]: best[1]})
        return path

    def _as_precision(self, precision: str) -> dict[str, str]:
        graph = optimize(self.graph, replace(self.recipe.options, precision=precision), self._tuning({}))
        return {name: node.attrs["rounding"] for node, name in layers(graph).items() if "rounding" in node.attrs}

    def _settle(self, candidates: list[dict[str, str]]) -> Found:
        """The fastest that holds on every case when it is really compiled. The last is float32."""
        self.report("confirming on the whole model")
        every, sound = range(len(self.cases)), []
        for chosen in candidates:
            known = {layer: how for layer, how in chosen.items() if layer in self.options and how in self.variants}
            if not chosen or self._judge(self._spliced(known), every)[1]:
                tuning = self._tuning({layer: chosen.get(layer, EXACT) for layer in self.names})
                executable = self.recipe.load(replace(self.recipe, tuning=tuning).plan(self.graph))
                sound += [(tuning, executable)] * (not chosen or self._judge(executable, every)[1])
        totals = [float(times.sum()) for times in self._step_times([executable for _, executable in sound])]
        tuning, executable = sound[totals.index(min(totals))]
        results = (
            LayerResult(layer, how, own[EXACT].ms, *own.get(how, own[EXACT]))
            for layer, own in self.options.items()
            for how in [tuning.arithmetic[layer]]
        )
        rest = totals[-1] - sum(own[EXACT].ms for own in self.options.values())
        tried = tuple(sorted({Point(point.ms + rest, point.error) for point in self.tried}))
        error = self._judge(executable, self.unseen)[0]
        return Found(tuning, executable, tuple(results), totals[-1], min(totals), error, tried)

    def _tuning(self, arithmetic: Mapping[str, str]) -> Tuning:
        return replace(self.recipe.tuning, arithmetic=arithmetic)

    def _spliced(self, chosen: Mapping[str, str]) -> Executable:
        program = splice(self.exact, {layer: self.variants[how] for layer, how in chosen.items()})
        return self.recipe.device.load(program, self.recipe.threads)
