"""`gk.probe`: is a candidate right, and really faster?"""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.engine.session import Handle, Session
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.seeding import seeded_input
from graphkiln.ir import dims
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.plan.driver import Driver
from graphkiln.runtime.executor import Executor

Feeds = Mapping[str, Any]
DEFAULT_LENGTH = 8
clock = time.perf_counter


@dataclass(frozen=True)
class Verdict:
    completed: bool = False
    candidate_faster: bool = False
    reference_ms: float | None = None
    candidate_ms: float | None = None
    error: str | None = None  # One of the names in docs/instruments.md.
    detail: str = ""


class _Stop(Exception):
    """With an error's name, and the detail."""


@needs_memory("probe the models")
def probe(
    reference: Handle | Callable[..., Any],
    candidate: Handle | Callable[..., Any],
    cases: Sequence[Feeds] | None = None,
    *,
    warmup_runs: int = 1,
    measurement_runs: int = 5,
    time_budget_ms: float = 1000,
    min_improvement: float = 0.05,
    atol: float = 1e-4,
    rtol: float = 1e-3,
    min_free_device_bytes: int = 128 << 20,
    comparator: Callable[[Any, Any], bool] | None = None,
    lengths: Mapping[str, int] | None = None,
) -> Verdict:
    """Compares two models or callables on each case, and then times them in turns. It reports errors, and raises none.

    Without `cases`, models get seeded inputs, with each symbolic length from `lengths`, or else 8. `comparator` takes
    both results and replaces the test by `atol` and `rtol`. A model's own state is not touched.
    """
    try:
        _check(warmup_runs=warmup_runs, measurement_runs=measurement_runs, least=1, whole=True)
        _check(time_budget_ms=time_budget_ms, atol=atol, rtol=rtol, min_free_device_bytes=min_free_device_bytes)
        _check(min_improvement=min_improvement, below=1)
        if not (comparator is None or callable(comparator)) or not isinstance(lengths, Mapping | None):
            raise _Stop("invalid_options", "comparator must be a function, and lengths a dict")
        models = [engine.session for engine in (reference, candidate) if isinstance(engine, Handle)]
        if not (callable(reference) and callable(candidate)):
            raise _Stop("unsupported_graph", "the reference and the candidate must be models or callables")
        if len({frozenset((spec.name, spec.dtype, len(spec.shape)) for spec in model.inputs) for model in models}) > 1:
            raise _Stop("unsupported_graph", f"the models take different inputs: {reference} and {candidate}")
        cases = _seeded(models[0], lengths or {}) if cases is None and models else cases
        if not isinstance(cases, Sequence) or not cases or not all(isinstance(case, Mapping) for case in cases):
            raise _Stop("invalid_options", "cases must be a list with at least one dict of inputs")
        drivers = _drivers(models, min_free_device_bytes)
        engines = [_Engine(name, e, drivers) for name, e in (("reference", reference), ("candidate", candidate))]
        for number, case in enumerate(cases):
            expected = [engines[0].run(case)[0] for _ in range(warmup_runs)][-1]
            expected = expected if comparator else _arrays(expected)  # Copies: the two may write to one buffer.
            actual = [engines[1].run(case)[0] for _ in range(warmup_runs)][-1]
            if difference := _compare(expected, actual, comparator, atol, rtol):
                raise _Stop("outputs_differ", f"case {number}: {difference}")
        medians, bests = _race(engines, cases, measurement_runs, time_budget_ms)
    except _Stop as stop:
        return Verdict(error=stop.args[0], detail=stop.args[1])
    # Noise only ever adds time. It can tilt the median of a few runs, but seldom the best of them as well.
    faster = all(ours < theirs * (1 - min_improvement) for theirs, ours in (medians, bests))
    return Verdict(True, faster, float(medians[0]), float(medians[1]))


def _check(least: int = 0, below: float = math.inf, whole: bool = False, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, int | np.integer if whole else int | float | np.number) or not least <= value < below:
            ceiling = f" and below {below}" if below < math.inf else ""
            wanted = f"a {'whole' if whole else 'finite'} number, at least {least}{ceiling}"
            raise _Stop("invalid_options", f"{name} must be {wanted}, not {value!r}")


def _seeded(model: Session, lengths: Mapping[str, int]) -> list[Feeds]:
    names = {v.name for spec in model.inputs for dim in spec.shape for v in dims.variables(dim)}
    if not set(lengths) <= names or not all(isinstance(n, int | np.integer) and n >= 0 for n in lengths.values()):
        raise _Stop("invalid_options", f"lengths must give whole numbers for some of {sorted(names)}, not {lengths}")
    sizes = Sizes({name: int(lengths.get(name, DEFAULT_LENGTH)) for name in names})
    rng = np.random.default_rng(0)
    try:
        return [{spec.name: seeded_input(rng, spec, sizes) for spec in model.inputs}]
    except GraphkilnError as error:
        raise _Stop("unsupported_graph", str(error)) from None


def _drivers(models: Sequence[Session], min_free_bytes: int) -> list[Driver]:
    drivers = [
        driver for model in models if not model.programs.closed and (driver := model.programs.recipe.device.driver)
    ]
    for driver in drivers:
        with driver.active():
            if (free := driver.free_bytes()) < min_free_bytes:
                raise _Stop("low_device_memory", f"{free} bytes are free on the GPU, and {min_free_bytes} are wanted")
    return drivers


class _Engine:
    def __init__(self, name: str, engine: Handle | Callable[..., Any], drivers: Sequence[Driver]) -> None:
        self._name, self._engine, self._drivers = name, engine, drivers
        self._executors: dict[int, Executor] = {}  # Of a model, for each case.

    def run(self, case: Feeds) -> tuple[Any, float]:
        """The result, and the milliseconds from an idle device to an idle device."""
        try:
            run = partial(cast(Callable[..., Any], self._engine), **case)
            if isinstance(self._engine, Handle):
                if id(case) not in self._executors:
                    self._executors[id(case)] = call_of(self._engine.session, case).executor()
                self._executors[id(case)].roll_back()
                run = partial(self._executors[id(case)].run, case)
            self._synchronize()
            start = clock()
            result = run()
            self._synchronize()
            return result, (clock() - start) * 1e3
        except Exception as error:
            raise _Stop("run_failed", f"the {self._name} raised {type(error).__name__}: {error}") from None

    def _synchronize(self) -> None:
        for driver in self._drivers:
            with driver.active():
                driver.synchronize(None)
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()


def _race(engines: Sequence[_Engine], cases: Sequence[Feeds], runs: int, budget_ms: float) -> tuple[Array, Array]:
    """For each engine, the sum of its medians over the cases, and that of its best times."""
    medians, bests, spent = np.zeros(2), np.zeros(2), 0.0
    for case in cases:
        times: list[list[float]] = [[], []]
        for number in range(runs):
            for side in (1, 0) if number % 2 else (0, 1):
                times[side].append(engines[side].run(case)[1])
                spent += times[side][-1]
                if spent >= budget_ms:
                    raise _Stop("over_budget", f"the timed runs used up the budget of {budget_ms} ms")
        medians += np.median(times, axis=1)
        bests += np.min(times, axis=1)
    return medians, bests


def _compare(
    expected: Any, actual: Any, comparator: Callable[[Any, Any], bool] | None, atol: float, rtol: float
) -> str | None:
    try:
        if comparator:
            return None if comparator(expected, actual) else "the comparator refused the candidate's result"
        found = _arrays(actual)
        if len(expected) != len(found):
            return f"there are {len(found)} outputs, not {len(expected)}"
        if all(isinstance(key, str) for key in (*expected, *found)):  # Both have names, so those must match.
            if expected.keys() != found.keys():
                return f"the outputs are {list(found)}, not {list(expected)}"
            found = {key: found[key] for key in expected}
        differences = (
            (key, _difference(a, b, atol, rtol)) for (key, a), b in zip(expected.items(), found.values(), strict=True)
        )
        return next((f"output {key!r} {text}" for key, text in differences if text), None)
    except _Stop:
        raise
    except Exception as error:
        return f"the results cannot be compared: {type(error).__name__}: {error}"


def _arrays(result: Any) -> dict[str | int, Array]:
    """Host copies of a result's arrays, by name if it is a dict, and otherwise by position."""

    def on_host(value: Any) -> Array:
        value = value.detach().cpu() if hasattr(value, "detach") else value
        if (array := np.array(value.numpy() if hasattr(value, "numpy") else value)).dtype.kind in "OSU":
            raise TypeError(f"{value!r:.40} is not an array of numbers")
        return array

    items = (
        result.items()
        if isinstance(result, Mapping)
        else enumerate(result if isinstance(result, tuple | list) else [result])
    )
    try:
        return {key: on_host(value) for key, value in items}
    except (TypeError, ValueError, RuntimeError) as error:
        raise _Stop("outputs_differ", f"a result cannot be compared without a comparator: {error}") from None


def _difference(a: Array, b: Array, atol: float, rtol: float) -> str | None:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"is {b.dtype}{list(b.shape)}, not {a.dtype}{list(a.shape)}"
    wide: DType = np.dtype({"i": np.longdouble, "u": np.longdouble, "c": np.complex128}.get(a.dtype.kind, np.float64))
    a, b = a.astype(wide), b.astype(wide)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return "is not finite"
    return f"is off by up to {abs(a - b).max():.3g}" if (abs(a - b) > atol + rtol * abs(a)).any() else None
