"""Times a model's runs, whole or step by step, on a copy of its state."""

from dataclasses import dataclass

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.session import Session
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.profile import Profile, make_profile, median_trace
from graphkiln.runtime.executor import Feeds


@dataclass(frozen=True)
class Timing:
    average_ms: float
    median_ms: float
    min_ms: float


def benchmark(session: Session, feeds: Feeds, warmup: int, iterations: int) -> Timing:
    runs, call = _runs(warmup, iterations), call_of(session, feeds)
    executor = call.executor()
    times = [executor.time(lambda: executor.run(call.feeds)) for _ in executor.repeats(runs)][warmup:]
    return Timing(float(np.mean(times)), float(np.median(times)), min(times))


def profile(session: Session, feeds: Feeds, warmup: int, iterations: int) -> Profile:
    from graphkiln.instruments.roofline import roofline_of

    recipe, runs, call = session.programs.recipe, _runs(warmup, iterations), call_of(session, feeds)
    executor = call.executor()
    trace = median_trace([executor.trace(call.feeds)[1] for _ in executor.repeats(runs)][warmup:])
    return make_profile(trace, roofline_of(recipe.device, recipe.threads))


def _runs(warmup: int, iterations: int) -> int:
    if not all(isinstance(n, int | np.integer) for n in (warmup, iterations)) or warmup < 0 or iterations < 1:
        raise GraphkilnError(
            f"warmup must be a whole number, and iterations a positive one, not {warmup} and {iterations}"
        )
    return warmup + iterations
