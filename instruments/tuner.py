"""`gk.tune`: searches each kernel's schedule, and the graph's choices, with the probe as the only judge."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.base.log import log
from graphkiln.compiler.planning.place import Placed
from graphkiln.engine import tuning_file
from graphkiln.engine.building import build_program
from graphkiln.engine.kernels import build_kernels
from graphkiln.engine.loading import load
from graphkiln.engine.programs import Compiled
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.session import Handle, Session
from graphkiln.instruments.calls import Call, calls_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import disagreement
from graphkiln.instruments.isolate import isolate
from graphkiln.instruments.probing import Verdict, probe
from graphkiln.instruments.profile import median_trace
from graphkiln.instruments.tolerance import Comparator, LayerResult, Point, ToleranceSearch
from graphkiln.ir import kernel
from graphkiln.ir.graph import Node
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.tuning import Choices, Knobs, Tuning, around
from graphkiln.runtime.executor import Executable, Executor, Feeds
from graphkiln.runtime.memory import HOST_MEMORY
from graphkiln.runtime.storage.atomic import write_file
from graphkiln.runtime.storage.cache import Cache

_SEARCH_SHARE = 0.65  # Of the budget. The rest confirms the winners on the whole model.
_MIN_SHARE = 0.001  # A kernel with less of the model's time is left alone.
_KERNEL_MARGIN, _MODEL_MARGIN = 0.02, 0.015
_TURN_MS = 1.0  # A short kernel is repeated until a timed run takes about this long.
_TOLERANCE = 1e-4
_HOTTEST = 4  # The kernels whose fusions are tried the other way.
Report = Callable[[str], None]


@dataclass(frozen=True)
class KernelResult:
    key: str
    name: str
    before_ms: float  # In the whole model, over all its steps.
    after_ms: float
    choices: Choices


@dataclass(frozen=True)
class TuningResult:
    before_ms: float
    after_ms: float
    kernels: tuple[KernelResult, ...]
    plain_attention: bool
    candidates: int
    path: Path | None  # Where the winners were saved, if there were any.
    interrupted: bool = False
    layers: tuple[LayerResult, ...] = ()  # The rest is for a tolerance.
    error: float | None = None  # Against float32, on the cases that the search did not use.
    tried: tuple[Point, ...] = ()  # The time and the error of each mixture that it ran.


@needs_memory("tune the model")
def tune(
    model: Handle,
    feeds: Feeds | Sequence[Feeds],
    budget_s: float = 60,
    *,
    path: tuning_file.PathLike | None = None,
    tolerance: float | None = None,
    comparator: Comparator | None = None,
) -> TuningResult:
    """Makes the model faster on inputs like `feeds`, one case or a list of them, if that can be done, and saves how.

    The choices go to `path`, for `compile(tuning=path)`, or else to the user's own file, which later compiles use.
    Ctrl-C ends the search; what it has found is confirmed and saved before the interrupt goes on.

    With a `tolerance` on the relative L2 error, or a `comparator` of float32's outputs and the candidate's, it chooses
    each layer's arithmetic instead. That takes two cases or more, and is saved only to a `path`.
    """
    result = run_tuner(model, feeds, budget_s, path, tolerance, comparator, lambda text: log.info("%s", text))
    if result.interrupted:
        raise KeyboardInterrupt
    return result


def run_tuner(
    model: Handle,
    feeds: Feeds | Sequence[Feeds],
    budget_s: float,
    path: tuning_file.PathLike | None,
    tolerance: float | None,
    comparator: Comparator | None,
    report: Report,
) -> TuningResult:
    if not isinstance(model, Handle) or not isinstance(path, str | os.PathLike | None):
        raise GraphkilnError(f"tune takes a compiled model and a file's path, not {model!r:.60} and {path!r}")
    if not isinstance(budget_s, int | float) or not 0 < budget_s < math.inf:
        raise GraphkilnError(f"the budget must be a positive number of seconds, not {budget_s!r}")
    cases = list(feeds) if isinstance(feeds, list | tuple) and feeds else [cast(Feeds, feeds)]
    if tolerance is None and comparator is None:
        return _tune_schedules(model.session, cases, budget_s, _writable(path), report)
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise GraphkilnError(f"the tolerance must be a positive number, not {tolerance!r}")
    if len(cases) < 2:
        raise GraphkilnError("a tolerance takes two cases or more, since some are kept back to check the result")
    session, target = model.session, _writable(path) if path else None
    if target and target.resolve() == tuning_file.default_path().resolve():
        raise GraphkilnError(f"choices that change results never go to {target}, which all compiles read")
    found = ToleranceSearch(session, cases, tolerance or math.inf, comparator, report).run(budget_s)
    if _is_simulated(session.programs.recipe):
        target = None
    _adopt(session, found.tuning, target)
    times, plain = (found.before_ms, found.after_ms), found.tuning.plain_attention
    return TuningResult(*times, (), plain, len(found.tried), target, False, found.layers, found.error, found.tried)


def _tune_schedules(
    session: Session, cases: Sequence[Feeds], budget_s: float, path: Path, report: Report
) -> TuningResult:
    """Each program that the cases use gets an equal share of the budget, and starts from what the others have found."""
    recipe, calls, results = session.programs.recipe, calls_of(session, cases), list[TuningResult]()
    tuning = recipe.tuning
    for call in calls:
        tuning, result = Tuner(call, tuning, budget_s / len(calls), report).run()
        results.append(result)
        if result.interrupted:
            break
    if tuning != recipe.tuning:
        _adopt(session, tuning, path)
    return TuningResult(
        sum(result.before_ms for result in results),
        sum(result.after_ms for result in results),
        tuple(each for result in results for each in result.kernels),
        tuning.plain_attention,
        sum(result.candidates for result in results),
        path if tuning != recipe.tuning else None,
        results[-1].interrupted,
    )


def _adopt(session: Session, tuning: Tuning, path: Path | None) -> None:
    recipe = session.programs.recipe
    if path:
        saved = replace(tuning, arithmetic={}) if path == tuning_file.default_path() else tuning
        write_file(path, tuning_file.updated(path, recipe.device, recipe.source.digest, saved))
    session.programs.adopt(tuning)


def _writable(named: tuning_file.PathLike | None) -> Path:
    """Better to find out now than after the search."""
    path = Path(named) if named else tuning_file.default_path()
    if not named:
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True)
    if not os.access(path.parent, os.W_OK):
        raise GraphkilnError(f"cannot write {path}: its folder is missing or read-only")
    tuning_file.read_file(path, must_exist=False)
    return path


def _is_simulated(recipe: Recipe) -> bool:
    """The simulator's times say nothing about a GPU."""
    return bool(recipe.device.gpu and recipe.device.gpu.simulated)


class Tuner:
    """Searches the schedules of one program."""

    def __init__(self, call: Call, tuning: Tuning, budget_s: float, report: Report) -> None:
        self.recipe, self.cache = replace(call.program.recipe, tuning=tuning), Cache()
        if tuning != call.program.recipe.tuning:
            call = replace(call, program=Compiled(call.program.case, *load(self.recipe, first=False)))
        self.call, self.budget_s, self.report = call, budget_s, report
        self.deadline = time.monotonic() + budget_s * _SEARCH_SHARE
        self.captured = capture(call)
        self.keys = {step: kernel.key(placed.call.kernel) for step, placed in self.captured.scheduled.steps.items()}
        self.found: dict[str, Choices] = {}
        self.candidates = 0

    def run(self) -> tuple[Tuning, TuningResult]:
        original, interrupted = self.call.program.executable, False
        before = self._kernel_times(original)
        try:
            self._search(before)
        except KeyboardInterrupt:
            interrupted = True
        self.report("confirming on the whole model")
        tuning, executable, speedup = self._confirm(original, sum(before.values()), before, interrupted)

        kept = executable is not original and not _is_simulated(self.recipe)
        comparable = kept and replace(tuning, kernels={}) == replace(self.recipe.tuning, kernels={})
        after = self._kernel_times(executable) if comparable else before
        tuning, total = tuning if kept else self.recipe.tuning, sum(before.values())
        kernels = tuple(
            KernelResult(key, self._name(key), ms, after[key], self._knobs(key, tuning.kernels.get(key)).values)
            for key, ms in before.items()
        )
        after_ms = total / speedup if kept else total
        return tuning, TuningResult(
            total, after_ms, kernels, tuning.plain_attention, self.candidates, None, interrupted
        )

    # The search, one kernel at a time

    def _search(self, times: dict[str, float]) -> None:
        """Varies one knob at a time, hottest kernel first, for as long as anything improves."""
        open_keys = [key for key, ms in times.items() if ms >= _MIN_SHARE * sum(times.values())]
        tried: dict[str, list[Choices]] = {key: [] for key in open_keys}
        while open_keys and time.monotonic() < self.deadline:
            for key in open_keys.copy():
                # No kernel may use up the time of those after it.
                share = times[key] / sum(times[other] for other in open_keys[open_keys.index(key) :])
                if not self._sweep(key, tried[key], time.monotonic() + share * (self.deadline - time.monotonic())):
                    open_keys.remove(key)

    def _sweep(self, key: str, tried: list[Choices], deadline: float) -> bool:
        """Returns whether another sweep might find more."""
        start = best = self._knobs(key, self.found.get(key, self.recipe.tuning.kernels.get(key))).values
        (leader,) = self._alone(key, [best])
        for knob in best:
            nearby = (
                self._knobs(key, {**best, knob: option}).values for option in self._knobs(key, best).options[knob]
            )
            fresh = [choices for choices in nearby if choices != best and choices not in tried]
            if fresh and time.monotonic() > deadline:
                return True
            self.report(f"{key}: {knob}")
            tried += [best, *fresh]
            for choices, rival in zip(fresh, self._alone(key, fresh), strict=True):
                if leader and rival and self._beats(rival, leader, key):
                    best, leader = choices, rival
                    self.found[key] = best
        return best != start

    def _alone(self, key: str, variants: Sequence[Choices]) -> list[Executable | None]:
        """They are all compiled before any is timed. One that the device cannot take is None."""
        placed, device = self._placed(key), self.recipe.device
        isolated = [isolate(placed, choices, self.captured.sizes, self.captured) for choices in variants]
        needed = list(dict.fromkeys(source for _, _, sources in isolated for source in sources))
        binaries, _ = build_kernels({placed.backend: needed}, self.cache)
        device = device if placed.on_gpu else replace(device, gpu=None, driver=None)

        def loaded(program: Program) -> Executable | None:
            try:
                return device.load(program, self.recipe.threads)
            except GraphkilnError as error:
                log.debug("a candidate for %s was not loaded: %s", key, error)
                return None

        return [loaded(Program(plan, data, binaries)) for plan, data, _ in isolated]

    def _beats(self, rival: Executable, leader: Executable, key: str) -> bool:
        self.candidates += 1
        executors = [each.executor() for each in (leader, rival)]
        memory = self.recipe.device.memory if leader.plan.on_gpu else HOST_MEMORY
        spare = leader.executor()
        repeats = min(math.ceil(_TURN_MS / min(spare.time(lambda: spare.run({})) for _ in range(2))), 200)

        def repeated(executor: Executor) -> Executor:
            for _ in range(repeats):
                executor.run({})
            return executor

        def agree(a: Executor, b: Executor) -> bool:
            expected, actual = (each.state[each.plan.states[-1].name].on_host(memory) for each in (a, b))
            return disagreement(actual, expected, _TOLERANCE) is None

        ours, theirs = (partial(repeated, executor) for executor in executors)
        options: dict[str, Any] = {
            "min_improvement": _KERNEL_MARGIN,
            "comparator": agree,
            "time_budget_ms": 1e3 * self.budget_s,
        }
        # A quick look turns most away, and a longer one keeps noise from picking the winner.
        return all(probe(ours, theirs, [{}], measurement_runs=runs, **options).candidate_faster for runs in (3, 11))

    def _placed(self, key: str) -> Placed:
        return next(self.captured.scheduled.steps[step] for step, found in self.keys.items() if found == key)

    def _name(self, key: str) -> str:
        return next((node.origin for node in self._placed(key).call.group.nodes if node.origin), key)

    def _knobs(self, key: str, choices: Choices | None) -> Knobs:
        placed, knobs = self._placed(key), Knobs(choices)
        placed.backend.schedule(placed.call.kernel, knobs)
        return knobs

    # The whole model

    def _kernel_times(self, executable: Executable) -> dict[str, float]:
        """Milliseconds by kernel, most first. Transfers are left out."""
        executor = self.call.executor(executable)
        trace = median_trace([executor.trace(self.call.feeds)[1] for _ in executor.repeats(5)])
        times: dict[str, float] = defaultdict(float)
        for step, launch in trace.plan.launches().items():
            if trace.sizes(launch.tasks):
                times[launch.about.key] += int(trace.steps[step, 1] - trace.steps[step, 0]) / 1e6
        return {key: ms for key, ms in sorted(times.items(), key=lambda item: -item[1]) if ms}

    def _confirm(
        self, original: Executable, run_ms: float, times: dict[str, float], hurry: bool
    ) -> tuple[Tuning, Executable, float]:
        """A kernel alone has warm caches, so only what also wins on the whole model is kept."""
        best, executable, speedup = self.recipe.tuning, original, 1.0
        end = time.monotonic() + self.budget_s * (1 - _SEARCH_SHARE)
        runs = min(max(int(self.budget_s * 1e3 * 0.01 / max(run_ms, 1e-3)), 5), 300)

        def attempt(tuning: Tuning) -> bool:
            nonlocal best, executable, speedup
            self.candidates += 1
            scheduled = replace(self.recipe, tuning=tuning).plan(self.captured.graph)
            rival = self.recipe.device.load(build_program(scheduled, self.cache)[0], self.recipe.threads)
            verdicts = (self._race(executable, rival, runs) for _ in range(2))  # It must win twice.
            if len(wins := list(takewhile(lambda verdict: verdict.candidate_faster, verdicts))) == 2:
                best, executable = tuning, rival
                speedup *= (wins[-1].reference_ms or 1) / (wins[-1].candidate_ms or 1)
            return len(wins) == 2

        def adding(keys: list[str]) -> Tuning:
            return replace(
                best, kernels={**best.kernels, **{key: {**self.found[key], **self._size_class(key)} for key in keys}}
            )

        winners = sorted(self.found, key=lambda key: -times[key])
        if winners and not attempt(adding(winners)) and len(winners) > 1:
            for key in winners:
                if not hurry and time.monotonic() < end:
                    attempt(adding([key]))
        has_attention = best.plain_attention or any(key.startswith("attention") for key in times)
        is_packed = any(each.padding for each in executable.plan.skipped)  # Plain attention would undo that.
        if has_attention and not is_packed and not hurry and time.monotonic() < end:
            attempt(replace(best, plain_attention=not best.plain_attention))
        for node, stored in self._doubtful_fusions(times):
            if not hurry and time.monotonic() < end:
                attempt(replace(best, stored={**best.stored, node.origin: not stored}))
        return best, executable, speedup

    def _size_class(self, key: str) -> Choices:
        size = self._placed(key).call.group.root.size
        return {} if isinstance(size, int) else around(self.captured.sizes(size))

    def _doubtful_fusions(self, times: dict[str, float]) -> list[tuple[Node, bool]]:
        """For the hottest kernels: one stored operand that could be fused, and one member that could be stored."""
        weighed, found = self.captured.scheduled.fused.weighed, []
        for call in (self._placed(key).call for key in list(times)[:_HOTTEST]):
            members = (n for n in reversed(call.group.nodes) if n in weighed and n not in call.group.placed)
            found += [*[arg for arg in call.args if weighed.get(arg)][:1], *list(members)[:1]]
        return [(node, weighed[node]) for node in dict.fromkeys(found)]

    def _race(self, leader: Executable, rival: Executable, runs: int) -> Verdict:
        def running(executable: Executable) -> Callable[[], dict[str, Any]]:
            executor = self.call.executor(executable)
            repeats = executor.repeats(runs + 1)
            return lambda: (next(repeats), executor.run(self.call.feeds))[1]

        def agree(a: dict[str, Any], b: dict[str, Any]) -> bool:
            return not any(disagreement(b[name], a[name], _TOLERANCE) for name in a)

        options: dict[str, Any] = {"measurement_runs": runs, "min_improvement": _MODEL_MARGIN, "comparator": agree}
        verdict = probe(running(leader), running(rival), [{}], time_budget_ms=1e9, **options)
        if verdict.error:
            log.warning("a tuned plan was refused: %s", verdict.detail)
        return verdict
