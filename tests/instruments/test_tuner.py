"""The probe really runs and compares every candidate here, but a fake says which is faster."""

import json
import random as stdlib_random
from dataclasses import replace

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.engine import tuning_file
from graphkiln.engine.building import plan_for
from graphkiln.instruments import tuner
from graphkiln.ir import kernel
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan.tuning import Knobs, Tuning
from tests.support import CPUS, HOST, SIMULATOR, assert_close, compile_for, dense_model, f32, graph_of, python, random

W, X = random(40, 48) / 6, random(9, 40)


@pytest.fixture
def judge(monkeypatch, tmp_path):
    """Every candidate that is right wins, unless a test says otherwise."""
    monkeypatch.setattr(tuning_file, "default_path", lambda: tmp_path / "own.json")

    def probe(*args, **options):
        verdict = gk.probe(*args, **{**options, "measurement_runs": 1})
        judge.errors.append(verdict.error)
        return replace(verdict, candidate_faster=verdict.completed and judge.wins(options))

    judge = type("Judge", (), {"wins": staticmethod(lambda options: True), "errors": []})
    monkeypatch.setattr(tuner, "probe", probe)
    sweep = tuner.Tuner._sweep
    monkeypatch.setattr(tuner.Tuner, "_sweep", lambda *args: sweep(*args) and False)
    return judge


def test_winners_are_saved_and_a_new_process_uses_them(judge, tmp_path):
    onnx.save(dense_model(W), path := tmp_path / "m.onnx")
    model = gk.compile(path)
    untuned, result = model.session.executable.plan.kernels, gk.tune(model, {"x": X}, 600, path=tmp_path / "t.json")
    assert (result.path, set(judge.errors)) == (tmp_path / "t.json", {None})
    assert model.session.executable.plan.kernels != untuned
    assert_close(model(X), np.maximum(X @ W, 0))
    saved = json.loads(result.path.read_text())["hardware"][tuning_file.hardware_of(HOST)]["kernels"]
    assert saved == {result.kernels[0].key: {**result.kernels[0].choices, "least_size": 108, "most_size": 1728}}
    script = """
        import sys, graphkiln
        model = graphkiln.compile(sys.argv[1], tuning=sys.argv[2])
        kernels = model.session.executable.plan.kernels
        print(*kernels, model.stats.kernels_compiled, "graphkiln.instruments.probing" in sys.modules)
    """
    assert python(script, path, result.path) == f"{' '.join(model.session.executable.plan.kernels)} 0 False"


def test_what_loses_on_the_whole_model_is_dropped(judge):
    judge.wins = lambda options: options["min_improvement"] != tuner._MODEL_MARGIN
    model = gk.compile(graph_of(ops.softmax, x=X))
    executable, result = model.session.executable, gk.tune(model, {"x": X}, 600)
    assert (result.path, result.after_ms, model.session.executable) == (None, result.before_ms, executable)
    assert not tuning_file.default_path().exists()


def test_tuning_leaves_the_state_alone_and_later_compiles_use_it(judge):
    builder = gk.Builder()
    count = builder.state("count", f32(0))
    builder.update(count, count + 1)
    graph = builder.build({"y": builder.input("x", "float32", [64]) * 0 + count + 1})
    model = gk.compile(graph)
    assert gk.tune(model, {"x": random(64)}, 600).path == tuning_file.default_path()
    assert (model(random(64)) == 1).all()
    assert gk.compile(graph).session.executable.plan.kernels == model.session.executable.plan.kernels


def test_instruments_repeat_from_one_state_and_skip_empty_kernels(judge):
    builder = gk.Builder()
    position = builder.state("position", 0)
    builder.update(position, position + 1)
    model = gk.compile(
        builder.build({"y": ops.take(random(1, 8), position), "z": -builder.input("x", "float32", ["n"])})
    )
    feeds = {"x": f32([])}
    assert len(model.profile(feeds).steps) == len(gk.tune(model, feeds, 600).kernels) == 2
    assert (model.benchmark(feeds).min_ms > 0, gk.probe(model, model, time_budget_ms=1e9).error) == (True, None)
    assert set(judge.errors) == {None}


def test_ctrl_c_keeps_what_was_found(judge):
    def interrupt_once(options):
        if len(judge.errors) == 5:
            raise KeyboardInterrupt
        return True

    judge.wins = interrupt_once
    with pytest.raises(KeyboardInterrupt):
        gk.tune(gk.compile(dense_model(W)), {"x": X}, 600)
    assert len(tuning_file.load_tuning(None, HOST, "").kernels) == 1


def test_a_kernel_that_writes_nothing_cannot_win(judge, monkeypatch):
    isolate = tuner.isolate

    def lazy(placed, choices, *rest):
        plan, data, sources = isolate(placed, choices, *rest)
        idle = tuple(replace(step, tasks=0) for step in plan.steps)
        return replace(plan, steps=idle) if choices["grain"] != 4096 else plan, data, sources

    monkeypatch.setattr(tuner, "isolate", lazy)
    result = gk.tune(gk.compile(graph_of(lambda x: x * 0, x=X)), {"x": X}, 600)
    assert ("outputs_differ" in judge.errors, result.kernels[0].choices["grain"]) == (True, 4096)


def test_the_simulator_is_searched_but_never_saved(judge):
    result = gk.tune(compile_for(SIMULATOR, dense_model(W)), {"x": X}, 600)
    assert (result.candidates > 5, result.path, set(judge.errors)) == (True, None, {None})
    assert not tuning_file.default_path().exists()


@pytest.mark.parametrize("device", [*CPUS, SIMULATOR], ids=["avx512", "avx2", "neon", "cuda-sim"])
@pytest.mark.parametrize("seed", range(4))
def test_any_choice_of_knobs_is_right(device, seed, tmp_path):
    def block(x):
        y = ops.layer_norm(ops.gelu(x @ random(300, 72)))
        return ops.attention(y, y, y), ops.softmax(y @ y.transpose(), 0), y.cumsum(0)

    graph, rng, chosen = graph_of(block, x=["n", 300]), stdlib_random.Random(seed), {}
    for placed in plan_for(graph, device).steps.values():
        placed.backend.schedule(placed.call.kernel, knobs := Knobs())
        chosen[kernel.key(placed.call.kernel)] = {
            name: rng.choice([*options, -1, 10**9]) for name, options in knobs.options.items()
        }
    (path := tmp_path / "t.json").write_bytes(tuning_file.updated(path, device, "", Tuning(chosen)))
    model = compile_for(device, graph, tuning=path)
    for x in (random(3, 300) / 17, random(77, 300) / 17):
        for actual, expected in zip(model(x), interpret(graph, {"x": x}).values(), strict=True):
            assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_plain_attention_is_a_saved_choice(tmp_path):
    graph = graph_of(lambda x: ops.softmax(x @ x.transpose()) @ x, x=X)
    fused = gk.compile(graph)
    (path := tmp_path / "t.json").write_bytes(
        tuning_file.updated(path, HOST, fused.session.recipe.source.digest, Tuning({}, True))
    )
    plain = gk.compile(graph, tuning=path)
    assert (fused.stats.n_steps, plain.stats.n_steps) == (1, 3)
    assert_close(plain(X), fused(X))


HEADER = '{"format": "graphkiln tuning", "version": 1, "hardware": '


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "{", "is damaged"),
        ("\x89PNG", "is damaged"),
        ('{"name": "package"}', "is not a graphkiln tuning file"),
        ('{"format": "graphkiln tuning", "version": 3}', "has format 3, not 1 or 2; upgrade"),
        (HEADER + '{"any": {"kernels": {"k": {"rows": "8"}}}}}', "the choices for 'k' must be whole numbers"),
    ],
)
def test_a_damaged_file_is_named_and_never_overwritten(judge, text, message, caplog):
    (path := tuning_file.default_path()).write_text(text)
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.compile(dense_model(W), tuning=path)
    model = gk.compile(dense_model(W))  # The user's own file is no reason not to run.
    assert message in caplog.text
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.tune(model, {"x": X})
    assert path.read_text() == text


def test_another_machines_results_are_named_and_kept(tmp_path, caplog):
    (path := tmp_path / "t.json").write_text(HEADER + '{"other cpu": {"kernels": {"k": {"rows": 2}}}}}', "utf-8-sig")
    gk.compile(dense_model(W), tuning=path)
    assert "was tuned on other cpu, not on this" in caplog.text
    assert json.loads(tuning_file.updated(path, HOST, "", Tuning()))["hardware"]["other cpu"] == {
        "kernels": {"k": {"rows": 2}}
    }


def test_kernel_keys_are_stable():
    """Users' tuning files hold them. If a kernel's form must change, the old keys need a migration."""
    assert [step.about.key for step in gk.compile(dense_model(W)).session.executable.plan.steps] == [
        "matmul-3779d526c594e03a"
    ]


def test_a_choice_holds_only_in_its_size_class(judge):
    model = gk.compile(dense_model(W))
    (default,) = model.session.executable.plan.kernels
    gk.tune(model, {"x": X}, 600)
    for rows, is_default in (1, True), (9, False), (30, False), (400, True):
        (step,) = model.profile({"x": (x := random(rows, 40))}).steps
        assert (step.kernel == default) == is_default
        assert_close(model(x), np.maximum(x @ W, 0))


def test_a_fusion_is_tried_the_other_way(judge):
    def network(x):
        with x.builder.scope("act"):
            x = ops.tanh(x)
        with x.builder.scope("conv"):
            return ops.conv(x, random(16, 16, 3))

    model, x = gk.compile(graph := graph_of(network, x=[1, 16, 40])), random(1, 16, 40)
    steps = model.stats.n_steps
    gk.tune(model, {"x": x}, 600)
    assert (model.session.recipe.tuning.stored, model.stats.n_steps) == ({"act": True}, steps + 1)
    assert gk.compile(graph).stats.n_steps == steps + 1
    assert_close(model(x), interpret(graph, {"x": x})["y0"], atol=1e-4)
