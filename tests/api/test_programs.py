"""Every program of a model is saved, tuned and seen by a scope: cases, variants, a stream's parts and plain ones."""

import copy
import pickle

import numpy as np
import pytest
from onnx import helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.engine import building, tuning_file
from graphkiln.engine.runner import Runner
from graphkiln.instruments import tuner
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan.tuning import Tuning
from tests.support import HOST, assert_close, dense_model, graph_of, onnx_model, parsed, random

W, X = random(64, 64, 3) / 14, random(1, 64, 300)
WITH_NAN = np.where(np.arange(300) == 200, np.float32("nan"), X)


def voice():
    def layers(x):
        hidden = x.builder.name("hidden", ops.tanh(ops.conv(x - x.mean(2, keepdims=True), W, padding=1)))
        return ops.conv(hidden, W, padding=1), hidden[:, :, ::2]

    return graph_of(layers, x=[1, 64, "t"])


def whole(pieces):
    return {name: np.concatenate([piece[name] for piece in pieces], 2) for name in ("y0", "y1")}


def with_parts():
    model = gk.compile(voice(), stream={"y0": 2})
    return model, lambda model: whole(list(model.iterate({"x": X}, 32))), interpret(voice(), {"x": X})


def with_a_variant():
    model = gk.compile(parsed("g (float[n] a, float[n] b) => (float[] y) { h = Concat <axis = 0> (a, b) y = Neg(h) }"))
    return model, lambda model: model.run({"a": [1.0], "b": [2.0, 3.0]}), {"y": -np.arange(1, 4, dtype="f")}


def with_cases_in_a_variant():
    text = """g (float[n, 2] a, float[n, 2] b, int64[1] axis) => (float[] y) {
        h = Concat <axis = 0> (a, b) y = ReduceSum <keepdims = 0> (h, axis) }"""
    feeds = {"a": np.ones((1, 2), "f"), "b": np.ones((2, 2), "f"), "axis": np.array([0])}
    return gk.compile(parsed(text)), lambda model: model.run(feeds), {"y": np.full(2, 3, "f")}


def with_a_plain_program():
    graph = graph_of(lambda x: ops.conv(x, W, padding=[(2, 0)]), x=[1, 64, "t"])
    return gk.compile(graph), lambda model: model.run({"x": WITH_NAN}), interpret(graph, {"x": WITH_NAN})


every_kind = pytest.mark.parametrize(
    "make", [with_parts, with_a_variant, with_cases_in_a_variant, with_a_plain_program]
)


def assert_right(actual, expected):
    for name, value in expected.items():
        assert_close(actual[name], value, atol=1e-4)


@every_kind
def test_what_has_run_is_saved_and_copied(make, tmp_path, monkeypatch):
    model, call, expected = make()
    assert_right(call(model), expected)
    model.save(tmp_path / "m.kiln")
    pickled = pickle.dumps(model)
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(building, "plan_for", None)
    for again in gk.load(tmp_path / "m.kiln"), pickle.loads(pickled), copy.copy(model):
        assert_right(call(again), expected)


@every_kind
def test_a_scope_sees_every_run(make):
    model, call, expected = make()
    with model.scope() as scope:
        assert_right(call(model), expected)
        frames = list(iter(lambda: scope.next_frame(0), None))
        assert set(expected) <= {node["name"] for node in frames[-1]["nodes"] if node.get("stats")}
        assert scope.tensor(next(iter(expected))).size
    assert len(frames) > 2 if make is with_parts else len(frames) == 1
    assert_right(call(model), expected)


def test_a_file_names_the_variant_that_it_lacks(tmp_path):
    model, call, _ = with_a_variant()
    model.save(tmp_path / "m.kiln")
    with pytest.raises(gk.GraphkilnError, match=r"axis 0 must be 1.*has no variant for that; run the model"):
        call(gk.load(tmp_path / "m.kiln"))


def test_a_later_program_is_never_made_of_a_changed_source():
    proto = parsed("g (float[n] a, float[n] b) => (float[] y) { h = Concat <axis = 0> (a, b) y = Sin(h) }")
    model = gk.compile(proto)
    proto.graph.node[1].op_type = "Cos"
    with pytest.raises(gk.GraphkilnError, match="source has changed"):
        model([1.0], [2.0, 3.0])


def test_state_goes_through_a_plain_program():
    graph = graph_of(lambda x: ops.conv(x, W, padding=1), x=[1, 64, "t"])
    runner = gk.compile(graph, stream={"x": 2}).runner()
    pieces = [*(runner.run({"x": chunk}) for chunk in np.split(WITH_NAN, 3, 2)), runner.flush()]
    assert_close(np.concatenate([p["y0"] for p in pieces], 2), interpret(graph, {"x": WITH_NAN})["y0"], atol=1e-4)


def test_the_tuner_searches_every_part_and_all_take_its_choices(monkeypatch, tmp_path):
    def search(self):
        key = (
            next(key for key in self.keys.values() if key.startswith("conv"))
            if self.call.program.case.part != "head"
            else ""
        )
        searched.append(self.call.program.case.part)
        kernels = {**self.recipe.tuning.kernels, **({key: {"rows": 1}} if key else {})}
        return Tuning(kernels), tuner.TuningResult(1, 1, (), False, 0, None)

    (model, call, expected), searched = with_parts(), []
    before = [program.executable.plan.kernels for program in model.session.programs.compiled]
    monkeypatch.setattr(tuner.Tuner, "run", search)
    gk.tune(model, {"x": X}, path=tmp_path / "t.json")
    after = [program.executable.plan.kernels for program in model.session.programs.compiled]
    assert searched == ["whole", "head", "tail"]
    assert [a != b for a, b in zip(before, after, strict=True)] == [True, False, True]
    assert_right(call(model), expected)


def test_tuning_one_model_leaves_the_others_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning_file, "default_path", lambda: tmp_path / "own.json")
    sources = [dense_model(random(32, width)) for width in (48, 80, 112)]

    def tune(source):
        (key,) = gk.compile(source).session.executable.plan.kernel_keys
        (tmp_path / "own.json").write_bytes(
            tuning_file.updated(tmp_path / "own.json", HOST, "", Tuning({key: {"rows": 1}}))
        )

    untuned = [gk.compile(source).session.executable.plan.kernels for source in sources]
    tune(sources[0])
    tuned = gk.compile(sources[0]).session.executable.plan.kernels
    tune(sources[1])
    assert untuned[0] != tuned and untuned[1] != gk.compile(sources[1]).session.executable.plan.kernels
    monkeypatch.setattr(building, "plan_for", None)
    assert [gk.compile(sources[n]).session.executable.plan.kernels for n in (0, 2)] == [tuned, untuned[2]]


def test_lengths_that_keep_differing_go_straight_to_their_program(monkeypatch):
    nodes = [helper.make_node("Neg", [name], [name.upper()]) for name in "abc"]
    model = gk.compile(onnx_model(nodes, dict.fromkeys("abc", ("float32", ["n"])), ["A", "B", "C"]))
    runner, tried, attempt = model.runner(), [], Runner.attempt

    def noted(self, program, *rest):
        tried.append(program.case.unshared)
        return attempt(self, program, *rest)

    def programs_tried(*lengths):
        tried.clear()
        feeds = dict(zip("abc", map(random, lengths), strict=True))
        for name, y in runner.run(feeds).items():
            assert_close(y, -feeds[name.lower()])
        return list(tried)

    monkeypatch.setattr(Runner, "attempt", noted)
    usual, unshared = programs_tried(1, 5, 1)
    assert programs_tried(1, 6, 1) == programs_tried(2, 7, 2) == [unshared]
    assert programs_tried(3, 3, 3) == [usual]
    assert programs_tried(1, 2, 3)[:2] == [unshared, usual]
    with pytest.raises(gk.GraphkilnError, match="input 'c' is missing"):
        runner.run({"a": random(1), "b": random(2)})
