"""Tuning to a tolerance. All is really run and compared, but a fake says how long each step takes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.engine import tuning_file
from graphkiln.instruments.checking import relative_error
from tests.support import HOST, assert_close, graph_of, onnx_model, parsed, random

CASES = [{"x": random(40, 256, seed=seed)} for seed in range(3)]


def branches():
    """y = main + slight / 1000, so the second product can bear far more error."""
    nodes = [
        make_node("MatMul", ["x", "a"], ["m"], "main"),
        make_node("MatMul", ["x", "b"], ["s"], "slight"),
        make_node("Mul", ["s", "small"], ["t"]),
        make_node("Add", ["m", "t"], ["y"]),
    ]
    constants = {"a": random(256, 256), "b": random(256, 256, seed=1), "small": np.float32(1e-3)}
    return onnx_model(nodes, {"x": ("float32", ["rows", 256])}, ["y"], constants)


@pytest.fixture(autouse=True)
def smaller_weights_are_faster(monkeypatch, tmp_path):
    def step_ms(trace):
        buffers = trace.plan.buffers
        weights = ([buffers[n] for n in step.buffers if buffers[n].place.name == "WEIGHT"] for step in trace.plan.steps)
        return np.array([sum(buffer.nbytes for buffer in each) / 1e6 for each in weights])

    monkeypatch.setattr("graphkiln.instruments.tolerance.step_ms", step_ms)
    monkeypatch.setattr(tuning_file, "default_path", lambda: tmp_path / "own.json")
    if not any(f"+{feature}" in HOST.cpu.features for feature in ("avx2", "dotprod")):
        pytest.skip("this CPU gains nothing from integers")


def chosen(result):
    return {layer.name: layer.arithmetic for layer in result.layers}


@pytest.mark.parametrize("tolerance", [1e-7, 1e-4, 1e-3, 5e-2])
def test_the_result_is_within_the_tolerance_on_other_inputs(tolerance):
    model, x = gk.compile(branches()), random(70, 256, seed=9)
    exact, result = model(x), gk.tune(model, CASES, tolerance=tolerance)
    assert max(result.error, relative_error(model(x), exact)) <= tolerance
    assert (chosen(result)["main"] == "float32") == (tolerance < 2e-4)
    assert tolerance < 1e-4 or chosen(result)["slight"] != "float32"
    assert_close(gk.compile(branches())(x), exact, rtol=0, atol=0)


def test_the_choices_go_to_a_named_file_or_a_kiln_and_to_one_model_only(tmp_path):
    onnx.save(branches(), path := tmp_path / "m.onnx")
    model, x, named = gk.compile(path), CASES[0]["x"], tmp_path / "t.json"
    exact, _ = model(x), gk.tune(model, CASES, tolerance=5e-2, path=named)
    model.save(tmp_path / "m.kiln")
    assert json.loads(named.read_text())["version"] == 2
    assert (model(x) != exact).any()
    for again in gk.compile(path, tuning=named), gk.load(tmp_path / "m.kiln"):
        assert_close(again(x), model(x), rtol=0, atol=0)
    (other := branches()).graph.name = "another"
    named.rename(tmp_path / "own.json")
    for plain in gk.compile(other, tuning=tmp_path / "own.json"), gk.compile(path):
        assert_close(plain(x), exact, rtol=0, atol=0)


def test_a_comparator_stands_for_the_error():
    def close(expected, actual):
        return abs(actual["y"] - expected["y"]).max() < 2e-3

    result = gk.tune(gk.compile(branches()), CASES, comparator=close)
    assert chosen(result)["main"] == "float32" != chosen(result)["slight"]


def test_format_2_still_opens():
    content = tuning_file.read_file(Path(__file__).parents[1] / "fixtures/v2.tuning.json", must_exist=True)
    tuning = tuning_file.tuning_in(content["hardware"]["znver3 avx2"], "0123")
    assert (tuning.arithmetic, tuning.stored) == ({"main": "int16", "main#2": "int8/32"}, {"act": True})


@pytest.mark.parametrize(
    ("feeds", "options", "message"),
    [(CASES[0], {"tolerance": 1e-2}, "two cases or more"), (CASES, {"tolerance": -1}, "positive number")],
)
def test_wrong_arguments(feeds, options, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.tune(gk.compile(branches()), feeds, **options)


def convs(x):
    for seed in range(3):
        x = gk.ops.tanh(gk.ops.conv(x, random(128, 128, 7, seed=seed) / 30, padding=3))
    return x


@pytest.mark.parametrize("tolerance", [1e-5, 5e-2])
def test_a_stream_is_judged_through_its_flush(tolerance):
    """Every chunk is shorter than the delay, so no run but the flush gives any output."""
    graph, x = graph_of(convs, x=[1, 128, "t"]), random(1, 128, 50)
    model = gk.compile(graph, stream={"x": 2}, winograd=False)  # With AVX2, nothing would beat Winograd's method.
    result = gk.tune(model, [{"x": random(1, 128, 2, seed=n)} for n in range(3)], tolerance=tolerance)
    runner = model.runner()
    actual = np.concatenate([runner.run({"x": x})["y0"], runner.flush()["y0"]], 2)
    assert relative_error(actual, gk.compile(graph)(x)) <= tolerance
    assert (result.error > 0) == (tolerance > 1e-3) == (set(chosen(result).values()) != {"float32"})


def test_cases_run_in_order_through_the_state():
    """The product reaches the output only in the next run."""
    nodes = [make_node("MatMul", ["x", "a"], ["h_next"], "main"), make_node("Add", ["x", "h"], ["y"])]
    inputs = dict.fromkeys("xh", ("float32", ["rows", 256]))
    model = gk.compile(onnx_model(nodes, inputs, ["y", "h_next"], {"a": random(256, 256)}), state="auto")
    assert chosen(gk.tune(model, CASES, tolerance=1e-6)) == {"main": "float32"}
    result = gk.tune(model, CASES, tolerance=5e-2)
    assert chosen(result) != {"main": "float32"} and result.error > 0


def test_a_layer_that_has_not_run_stays_exact():
    proto = parsed("""g (float[n, 256] x, bool rare) => (float[] y) {
        y = If (rare) <then_branch = t () => (float[] seldom) { seldom = MatMul(x, b) },
                       else_branch = e () => (float[] often) { often = MatMul(x, a) }> }""")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(random(256, 256, seed=ord(n)), n) for n in "ab")
    found = chosen(gk.tune(gk.compile(proto), [case | {"rare": False} for case in CASES], tolerance=5e-2))
    assert found["seldom"] == "float32" != found["often"]


def test_a_layer_whose_effect_comes_after_the_last_case_stays_exact():
    """The whole model's error is slight, which says nothing of a layer that has not reached an output."""
    proto = parsed("""g (float[40, 256] x, float[200, 256] queue) => (float[] y, float[] queue_next) {
        early = MatMul(x, a)
        late = MatMul(x, b)
        first, rest = Split(queue, parts)
        queue_next = Concat <axis = 0> (rest, late)
        y = Sum(x, early, first) }""")
    constants = {"a": random(256, 256) * np.float32(1e-6), "b": random(256, 256, seed=1), "parts": np.int64([40, 160])}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    found = chosen(gk.tune(gk.compile(proto, state="auto"), CASES, tolerance=1e-4))
    assert found["late"] == "float32" != found["early"]
