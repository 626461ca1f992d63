"""The clock is a fake that the engines advance, so nothing here depends on real time."""

import math
from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.backends.gpu.simulator import Simulator
from graphkiln.instruments import probing
from tests.support import SIMULATOR, compile_for, dense_model, every_backend, f32, graph_of, random

CASES = [{"x": f32(1, 2)}, {"x": f32(3)}]


class Clock:
    def __init__(self):
        self.now, self.order = 0.0, []

    def engine(self, ms, function=lambda x: x):
        def run(x):
            self.now += ms / 1e3
            self.order.append(ms)
            return function(x)

        return run


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(probing, "clock", lambda: clock.now)
    return clock


@pytest.mark.parametrize(("ms", "faster"), [(9, True), (9.6, False), (10, False), (20, False)])
def test_medians_are_summed_and_must_beat_the_margin(clock, ms, faster):
    verdict = gk.probe(clock.engine(10), clock.engine(ms), CASES)
    assert (verdict.completed, verdict.candidate_faster, verdict.error) == (True, faster, None)
    assert (verdict.reference_ms, verdict.candidate_ms) == pytest.approx((20, 2 * ms))


def test_noise_in_the_references_runs_is_no_win(clock):
    disturbed = map(clock.engine, [10, 10, 14, 14, 14, 10])
    verdict = gk.probe(lambda x: next(disturbed)(x), clock.engine(10), CASES[:1])
    assert (verdict.reference_ms, verdict.candidate_faster) == (pytest.approx(14), False)


def test_the_engines_take_turns_going_first(clock):
    gk.probe(clock.engine(1), clock.engine(2), CASES[:1], measurement_runs=3)
    assert clock.order == [1, 2, 1, 2, 2, 1, 1, 2]


@pytest.mark.parametrize(
    ("wrong", "detail"),
    [
        (lambda x: x + 0.01, "off by"),
        (lambda x: x * np.inf, "not finite"),
        (lambda x: x[None], "[1, 2]"),
        (np.float64, "float64"),
        (lambda x: (x, x), "2 outputs"),
    ],
)
def test_a_faster_but_wrong_candidate_is_refused(clock, wrong, detail):
    verdict = gk.probe(clock.engine(10), clock.engine(1, wrong), CASES)
    assert (verdict.completed, verdict.candidate_faster, verdict.error) == (False, False, "outputs_differ")
    assert detail in verdict.detail
    assert gk.probe(clock.engine(10), clock.engine(1, wrong), CASES, comparator=lambda a, b: True).candidate_faster


@every_backend
def test_a_model_is_not_faster_than_itself_and_keeps_its_state(device, monkeypatch):
    monkeypatch.setattr(probing, "clock", iter(np.arange(100) / 1e3).__next__)
    builder = gk.Builder()
    count = builder.state("count", f32(0))
    builder.update(count, count + 1)
    model = compile_for(device, builder.build({"y": builder.input("x", "float32", ["n"]) + count}))
    verdict = gk.probe(model, model, min_improvement=0.01)
    assert (verdict.completed, verdict.candidate_faster, model(f32([0]))) == (True, False, 0)


def test_results_are_copied_matched_by_name_and_compared_whole():
    def writing(value, buffer=np.zeros(1)):  # noqa: B008
        return lambda: np.add(0, value, out=buffer)

    def refused(reference, candidate):
        return gk.probe(reference, candidate, [{}], time_budget_ms=1e9).error == "outputs_differ"

    assert refused(writing(1), writing(2))
    assert refused(lambda: 1 + 1j, lambda: 1 + 5j)
    assert refused(lambda: {"a": 1, "b": 2}, lambda: {"b": 1, "a": 2})
    assert not refused(lambda: {"a": 1, "b": 2}, lambda: {"b": 2, "a": 1})


def test_seeded_inputs():
    model, seen = gk.compile(graph_of(lambda x, i: x, x=["a", "b"], i=("int32", [99]))), []
    assert gk.probe(model, lambda x, i: seen.append((x, i)) or x, lengths={"b": 50}, time_budget_ms=1e9).completed
    x, i = seen[0]
    assert (x.shape, -0.5 <= x.min() < -0.4, 0.4 < x.max() < 0.5, set(i)) == ((8, 50), True, True, {0, 1})


@pytest.mark.parametrize(
    "options",
    [
        {"cases": []},
        {"cases": None},
        {"warmup_runs": 0},
        {"measurement_runs": 0},
        {"min_improvement": 1},
        {"min_improvement": -0.1},
        {"time_budget_ms": -1},
        {"time_budget_ms": math.inf},
        {"atol": math.nan},
        {"rtol": -1},
        {"comparator": 3},
        {"lengths": 5},
    ],
    ids=str,
)
def test_invalid_options(options):
    verdict = gk.probe(abs, abs, **{"cases": CASES, **options})
    assert (verdict.error, next(iter(options)) in verdict.detail) == ("invalid_options", True)


def test_the_other_named_errors(clock):
    model = gk.compile(dense_model(random(2, 2)))
    small = compile_for(replace(SIMULATOR, driver=Simulator(1 << 20)), dense_model(random(2, 2)))
    verdicts = {
        "unsupported_graph": gk.probe(model, gk.compile(graph_of(abs, other=[2]))),
        "low_device_memory": gk.probe(model, small),
        "run_failed": gk.probe(model, model, CASES),
        "over_budget": gk.probe(clock.engine(150), clock.engine(50), CASES),
    }
    assert [(v.error, v.completed, v.candidate_faster) for v in verdicts.values()] == [
        (name, False, False) for name in verdicts
    ]
