"""Tuning to a tolerance: the arithmetic of each layer, from its measured time and its measured effect on the outputs.

The errors of different layers are all but independent, so their squares add up. Changes are therefore ranked by the
time that they save for the squared error that they add, and a bisection finds how many of them the tolerance allows.

A model with state runs its cases in order, as one sequence, and a stream is then flushed. A layer stays in float32
unless it has run on the cases.
"""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from graphkiln.compiler.passes.rounding import layers
from graphkiln.compiler.pipeline import optimize
from graphkiln.compiler.planning.schedule import Scheduled
from graphkiln.engine.pieces import joined
from graphkiln.engine.programs import Compiled, View
from graphkiln.engine.recipe import build
from graphkiln.engine.runner import Runner
from graphkiln.engine.session import Session
from graphkiln.instruments.calls import calls_of, exercise
from graphkiln.instruments.checking import relative_error
from graphkiln.instruments.splicing import Variant, splice
from graphkiln.ir.dtypes import Array
from graphkiln.ir.ops import ROUNDINGS
from graphkiln.ir.plan import Launch
from graphkiln.ir.plan.options import Part
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.executor import Executable, Feeds, Trace

Comparator = Callable[[Any, Any], bool]
EXACT = "float32"
_MARGIN = 0.9  # Of the tolerance, that the search may use. The rest is for inputs that it has not seen.
_MEASURING = 0.6  # Of the budget.
_LEAST_GAIN = 0.03  # Of a layer's time.
_RUNS = 5
Chosen = Mapping[str, str]  # The arithmetic of some layers. The others are exact.
Mixture = Callable[[Compiled], Executable]  # What runs in the place of each of the model's programs.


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


class _Times(NamedTuple):
    total: float  # In milliseconds.
    layers: Mapping[str, float]  # Of those that have run.


class Found(NamedTuple):
    tuning: Tuning
    layers: tuple[LayerResult, ...]
    before_ms: float
    after_ms: float
    error: float  # On the cases that the search did not use.
    tried: tuple[Point, ...]


class _Compiler:
    """One of the model's programs, in any mixture of arithmetics."""

    def __init__(self, program: Compiled) -> None:
        self.recipe = replace(program.recipe, options=replace(program.recipe.options, precision=EXACT))
        self.graph = self.recipe.graph()
        scheduled = self._plan({})
        self.names = list(layers(scheduled.fused.graph).values())
        self.variants = {EXACT: Variant.of(scheduled, build(scheduled))}
        self.steps = self.variants[EXACT].steps

    def add(self, rounding: str) -> None:
        scheduled = self._plan(dict.fromkeys(self.names, rounding))
        variant = Variant.of(scheduled, build(scheduled))
        if variant.fits(self.variants[EXACT]):
            self.variants[rounding] = variant

    def spliced(self, chosen: Chosen) -> Executable:
        donors = {layer: self.variants[how] for layer, how in chosen.items() if layer in self.steps}
        return self.recipe.device.load(splice(self.variants[EXACT], donors), self.recipe.threads)

    def compiled(self, chosen: Chosen) -> Executable:
        return self.recipe.load(self._plan(chosen, unchained=False))

    def as_precision(self, precision: str) -> Chosen:
        tuning = replace(self.recipe.tuning, arithmetic={})
        graph = optimize(self.graph, replace(self.recipe.options, precision=precision), tuning)
        return {name: node.attrs["rounding"] for node, name in layers(graph).items() if "rounding" in node.attrs}

    def _plan(self, chosen: Chosen, unchained: bool = True) -> Scheduled:
        tuning = replace(self.recipe.tuning, arithmetic=chosen, unchained=unchained)
        return replace(self.recipe, tuning=tuning).plan(self.graph)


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
        self.programs, self.state, self.cases = session.programs, session.state(), cases
        served = [call.program for call in calls_of(session, cases) if not call.program.case.plain]
        self.compilers = {program.case: _Compiler(program) for program in served}
        # The search sees the `used` cases, and measures single layers on a `sample` of those.
        self.every, self.used = range(len(cases)), range(len(cases) * 2 // 3)
        self.unseen = self.every if session.shared else range(len(self.used), len(cases))
        alike = not session.shared and len({program.case._replace(part=Part.WHOLE) for program in served}) == 1
        self.sample = self.used[:1] if alike else self.used
        # A state can hold a layer's effect back until after the last case, so only measuring shows that it has any.
        self.may_lag = bool(self.programs.recipe.options.state or (session.shared and not self.programs.streams_inputs))
        reference = self._spliced({})
        self.expected = cache(lambda cases: self._results(reference, cases))
        self.options: dict[str, dict[str, Point]] = {}  # For each layer, the arithmetics that are worth a thought.
        self.measured: set[str] = set()  # The layers that ran, and are not known to leave the outputs as they are.
        self.tried: list[Point] = []

    def run(self, budget_s: float) -> Found:
        deadline, compilers = time.monotonic() + budget_s * _MEASURING, self.compilers.values()
        roundings = ROUNDINGS[:1] if self.programs.recipe.device.gpu else ROUNDINGS
        for rounding in roundings:
            self.report(f"compiling in {rounding}")
            for compiler in compilers:
                compiler.add(rounding)
        arithmetics = [how for how in (EXACT, *roundings) if all(how in each.variants for each in compilers)]
        self._weigh(arithmetics, deadline)
        path = self._path()

        def fails(count: int, cases: range, share: float) -> bool:
            self.report(f"trying {count} of {len(path) - 1} changes")
            error, accepted = self._judge(self._spliced(path[count]), cases, share)
            self.tried.append(Point(sum(self.options[n][path[count].get(n, EXACT)].ms for n in self.options), error))
            return not accepted

        count = bisect_left(range(1, len(path)), True, key=lambda count: fails(count, self.used, _MARGIN))
        while count and fails(count, self.unseen, 1):
            count -= count // 8 + 1
        return self._settle([path[count], *map(self._as_precision, ("fast", "int8")), {}], arithmetics)

    # Measuring

    def _weigh(self, arithmetics: Sequence[str], deadline: float) -> None:
        """The slowest layers first. If time runs out, the others are given their share of the whole model's error."""
        names = [layer for compiler in self.compilers.values() for layer in compiler.steps]
        uniform = {how: self._spliced(dict.fromkeys(names, how)) for how in arithmetics}
        times = dict(zip(uniform, self._times(list(uniform.values())), strict=True))
        whole = {how: self._judge(mixture, self.sample)[0] for how, mixture in uniform.items()}
        exact = times[EXACT].layers
        self.options = {layer: {EXACT: Point(exact.get(layer, 0), 0)} for layer in names}
        self.measured = set(exact) if any(whole.values()) else set()
        for layer in sorted(self.measured, key=lambda layer: (-exact[layer], layer)):
            self.report(f"measuring {layer}")
            own = self.options[layer]
            for how in sorted(uniform, key=lambda how: whole[how]):
                ms, plainer = times[how].layers.get(layer, math.inf), takewhile(how.__ne__, arithmetics)
                known = any(self._kernels(layer, how) == self._kernels(layer, other) for other in plainer)
                if known or ms >= (1 - _LEAST_GAIN) * min(point.ms for point in own.values()):
                    continue
                slight, late = whole[how] < self.tolerance / 10 < math.inf, time.monotonic() > deadline
                if (slight or late) and not self.may_lag:
                    error = whole[how] * math.sqrt(exact[layer] / times[EXACT].total)
                elif late:
                    continue
                else:
                    error = self._judge(self._spliced({layer: how}), self.sample)[0]
                if error:
                    own[how] = Point(ms, error)
                else:  # What it computes has not reached an output.
                    self.measured.discard(layer)
            if self.may_lag and len(own) == 1:
                self.measured.discard(layer)

    def _kernels(self, layer: str, how: str) -> list[tuple[str, ...]]:
        return [each.variants[how].kernels(layer) for each in self.compilers.values() if layer in each.steps]

    def _times(self, mixtures: Sequence[Mixture]) -> list[_Times]:
        """The mixtures take turns, and a step's least time in each run counts."""
        traced: list[tuple[Compiled, Trace]] = []
        runners = [self._runner(mixture, traced) for mixture in mixtures]
        least: list[dict[int, Any]] = [{} for _ in mixtures]
        found = [_Times(0, {})] * len(mixtures)
        for _ in range(_RUNS):
            for number, runner in enumerate(runners):
                for _ in range(2):  # The first fills the caches.
                    traced.clear()
                    runner.set_state(self.state)
                    list(exercise(runner, [self.cases[case] for case in self.sample]))
                layers: dict[str, float] = defaultdict(float)
                for run, (program, trace) in enumerate(traced):
                    ms = least[number][run] = np.minimum(least[number].get(run, np.inf), step_ms(trace))
                    compiler = self.compilers.get(program.case)
                    for layer, steps in compiler.steps.items() if compiler else ():
                        if any(_has_run(trace, step) for step in steps):
                            layers[layer] += float(ms[steps].sum())
                found[number] = _Times(float(sum(ms.sum() for ms in least[number].values())), dict(layers))
        return found

    def _judge(self, mixture: Mixture, cases: range, share: float = 1) -> tuple[float, bool]:
        """The greatest error, and whether the results will do."""
        pairs = list(zip(self.expected(cases), self._results(mixture, cases), strict=True))
        error = max(relative_error(actual[name], expected[name]) for expected, actual in pairs for name in expected)
        approved = self.comparator is None or all(self.comparator(*pair) for pair in pairs)
        return error, approved and error <= share * self.tolerance

    def _results(self, mixture: Mixture, cases: range) -> list[dict[str, Any]]:
        runner = Runner(self.programs, view=View(mixture))
        runner.set_state(self.state)
        results = exercise(runner, [self.cases[case] for case in cases])
        return [joined(pieces, self.programs) for pieces in results if pieces]

    def _runner(self, mixture: Mixture, traced: list[tuple[Compiled, Trace]]) -> Runner:
        running: list[Compiled] = []

        def executable_for(program: Compiled) -> Executable:
            running[:] = [program]
            return mixture(program)

        return Runner(self.programs, view=View(executable_for, (lambda _, trace: traced.append((running[0], trace)),)))

    # Choosing

    def _path(self) -> list[dict[str, str]]:
        """From float32 to the fastest of all, by one change at a time: the one that buys its time most cheaply."""

        def price(change: tuple[str, str]) -> float:
            layer, how = change
            now, then = self.options[layer][path[-1].get(layer, EXACT)], self.options[layer][how]
            return (then.error**2 - now.error**2) / (now.ms - then.ms) if then.ms < now.ms else math.inf

        path: list[dict[str, str]] = [{}]
        changes = [
            (layer, how)
            for layer in sorted(self.measured)
            for how, point in self.options[layer].items()
            if math.isfinite(point.error)
        ]
        while changes and price(best := min(changes, key=price)) < math.inf:
            path.append({**path[-1], best[0]: best[1]})
        return path

    def _as_precision(self, precision: str) -> Chosen:
        found = (compiler.as_precision(precision) for compiler in self.compilers.values())
        return {layer: how for chosen in found for layer, how in chosen.items() if layer in self.measured}

    def _settle(self, candidates: Sequence[Chosen], arithmetics: Sequence[str]) -> Found:
        """The fastest that holds on every case when it is really compiled. The last is float32."""
        self.report("confirming on the whole model")
        sound: list[tuple[Chosen, Mixture]] = []
        for chosen in candidates:
            known = {layer: how for layer, how in chosen.items() if how in arithmetics}
            if not chosen or self._judge(self._spliced(known), self.every)[1]:
                mixture = self._mixture(lambda compiler, chosen=chosen: compiler.compiled(chosen))  # type: ignore[misc]
                if not chosen or self._judge(mixture, self.every)[1]:
                    sound.append((chosen, mixture))
        totals = [times.total for times in self._times([mixture for _, mixture in sound])]
        chosen, mixture = sound[totals.index(min(totals))]
        arithmetic = {layer: chosen.get(layer, EXACT) for each in self.compilers.values() for layer in each.names}
        results = tuple(
            LayerResult(layer, arithmetic[layer], own[EXACT].ms, *own.get(arithmetic[layer], own[EXACT]))
            for layer, own in sorted(self.options.items(), key=lambda item: -item[1][EXACT].ms)
        )
        rest = totals[-1] - sum(own[EXACT].ms for own in self.options.values())
        tried = tuple(sorted({Point(point.ms + rest, point.error) for point in self.tried}))
        tuning = replace(self.programs.recipe.tuning, arithmetic=arithmetic)
        return Found(tuning, results, totals[-1], min(totals), self._judge(mixture, self.unseen)[0], tried)

    def _spliced(self, chosen: Chosen) -> Mixture:
        return self._mixture(lambda compiler: compiler.spliced(chosen))

    def _mixture(self, make: Callable[[_Compiler], Executable]) -> Mixture:
        made = {case: make(compiler) for case, compiler in self.compilers.items()}
        return lambda program: made.get(program.case, program.executable)


def step_ms(trace: Trace) -> Array:
    ms: Array = np.diff(trace.steps)[:, 0] / 1e6
    return ms


def _has_run(trace: Trace, number: int) -> bool:
    step = trace.plan.steps[number]
    return isinstance(step, Launch) and trace.sizes(step.tasks) > 0
