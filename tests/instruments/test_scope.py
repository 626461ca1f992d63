import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.dtypes import KINDS, kind
from graphkiln.ir.plan import Place
from tests.support import assert_close, compile_for, dense_model, every_backend, f32, graph_of, random

W, X = random(8, 6), random(3, 8)


@pytest.fixture
def model():
    return gk.compile(dense_model(W))


def numpy_stats(x):
    x = x.astype(np.float64)
    finite = x[np.isfinite(x)]
    counts = {"n": x.size, "n_nan": np.isnan(x).sum(), "n_inf": np.isinf(x).sum(), "n_zero": (x == 0).sum()}
    figures = (np.min, np.max, np.mean, lambda x: np.sqrt(np.mean(x * x)))
    return counts | (
        {name: f(finite) for name, f in zip(("min", "max", "mean", "rms"), figures, strict=True)} if finite.size else {}
    )


@every_backend
@pytest.mark.parametrize("dtype", KINDS)
def test_stats_agree_with_numpy(device, dtype):
    views = {
        "reversed": lambda x: x[::-1],
        "strided": lambda x: x[::-1, ::2],
        "flat": lambda x: x[::-1, ::2].transpose().reshape(-1),
    }
    builder = gk.Builder()
    x = builder.input("x", dtype, ["n", 37])
    model = compile_for(device, builder.build({name: view(x) for name, view in views.items()}))
    cases = [random(70, 37, dtype=dtype), random(0, 37, dtype=dtype)]
    if kind(cases[0].dtype) in "fs":
        cases[0][0, :5] = np.nan, np.inf, -np.inf, 0, np.inf
        cases.append(np.full((2, 37), np.nan, cases[0].dtype))
    with model.scope("^[a-z]{2}") as scope:
        for case in cases:
            model(case)
            nodes = {
                node["name"]: node for node in json.loads(json.dumps(scope.next_frame(), allow_nan=False))["nodes"]
            }
            for name, view in views.items():
                assert nodes[name]["stats"] == pytest.approx(numpy_stats(view(case)), rel=1e-12, abs=1e-12)
                assert (nodes[name]["type"], nodes[name]["plumbing"]) == (dtype, True)
                assert_close(scope.tensor(name), view(case))


@every_backend
def test_a_value_that_fusion_removed_has_its_onnx_name(device):
    model = compile_for(device, dense_model(W))
    with model.scope() as scope:
        assert_close(model(X), np.maximum(X @ W, 0))
        frame = scope.next_frame(timeout=1.0)
        assert_close(scope.tensor("h"), X @ W)
    assert [(n["name"], n["op"], n["src"], n.get("leaf"), n["shape"]) for n in frame["nodes"]] == [
        ("x", "input", [], "input", [3, 8]),
        ("w", "constant", [], "weight", [8, 6]),
        ("h", "MatMul", [0, 1], None, [3, 6]),
        ("y", "Relu", [2], None, [3, 6]),
    ]
    assert (frame["seq"], frame["n_nodes"], frame["n_leafs"], frame["t_capture_ms"] > 0) == (0, 4, 2, True)
    assert {node["buffer"] for node in frame["nodes"]} == {"gpu" if device.gpu else "cpu"}


@every_backend
def test_the_kernels_mode_keeps_the_models_own_kernels(device):
    model = compile_for(device, dense_model(W))
    plain = model(X)
    with model.scope(mode="kernels") as scope:
        np.testing.assert_array_equal(model(X), plain)
        assert [(node["name"], node["src"]) for node in scope.next_frame()["nodes"]] == [
            ("x", []),
            ("w", []),
            ("y", [0, 1]),
        ]
        assert set(model.session.executable.plan.kernels) < set(
            scope.executable_for(model.session.programs.latest()).plan.kernels
        )
        np.testing.assert_array_equal(scope.tensor("y"), plain)


@pytest.mark.parametrize(("pattern", "seen"), [("^y", [("h", "uncaptured"), ("y", None)]), ("nothing", [])])
def test_filters(model, pattern, seen):
    with model.scope(pattern) as scope:
        model(X)
        assert [(node["name"], node.get("leaf")) for node in scope.next_frame()["nodes"]] == seen
        with pytest.raises(gk.GraphkilnError, match="does not capture 'h'"):
            scope.tensor("h")


@pytest.mark.parametrize("mode", ["values", "kernels"])
def test_numbered_values_and_outputs_that_are_inputs(mode):
    model = gk.compile(graph_of(lambda x: ((x * 1 + 0) @ W @ W.T, x), x=X))
    with model.scope(mode=mode) as scope:
        model(X)
        assert_close(scope.tensor("v6"), X @ W)
        assert_close(scope.tensor("y1"), X)


def test_unread_frames_are_dropped_oldest_first(model):
    for _ in range(2):
        with model.scope() as scope:
            for _ in range(40):
                model(X)
            assert [frame["seq"] for frame in iter(lambda: scope.next_frame(timeout=0), None)] == list(range(8, 40))


def test_errors_are_distinct_and_leave_the_scope_free(model):
    for options, message in [({"filter": "("}, "not a regular expression"), ({"mode": "all"}, "mode must be")]:
        with pytest.raises(gk.GraphkilnError, match=message) as caught:
            model.scope(**options)
        assert not isinstance(caught.value, gk.ScopeTakenError)
    with model.scope() as scope:
        with pytest.raises(gk.ScopeTakenError):
            model.scope()
        with pytest.raises(gk.GraphkilnError, match="latest run"):
            scope.tensor("h")


def test_closing_frees_the_plan_and_wakes_a_reader(model):
    scope = model.scope()
    model(X)
    scope.next_frame()
    executable = weakref.ref(scope.executable_for(model.session.programs.latest()))
    with ThreadPoolExecutor(1) as reader:
        waiting = reader.submit(scope.next_frame)
        scope.close()
        assert waiting.result() is None
    gc.collect()
    assert executable() is None
    assert_close(model(X), np.maximum(X @ W, 0))


@every_backend
def test_state_carries_over_both_ways(device):
    builder = gk.Builder()
    total = builder.state("total", f32(0))
    builder.update(total, following := builder.name("next", total + 1))
    model = compile_for(device, builder.build({"y": ops.relu(following)}))
    runner = model.runner()
    assert [model(), model(), runner.run({})["y"]] == [1, 2, 1]
    with model.scope("next") as scope:
        assert [model(), runner.run({})["y"]] == [3, 2]
        assert [node.get("leaf") for node in scope.next_frame()["nodes"]] == ["kv", None]
    assert [model(), runner.run({})["y"]] == [4, 3]


@pytest.mark.parametrize("mode", ["values", "kernels"])
def test_a_cache_that_grows_is_not_copied(mode):
    decoder = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        decoder (float[1, 8] x, float[n, 8] past) => (float[1, m] y, float[m, 8] present) {
            present = Concat<axis = 0>(past, x)
            keys = Transpose(present)
            y = MatMul(x, keys)
        }""")
    model = gk.compile(decoder, state={"past": "present"})
    with model.scope(mode=mode):
        for step in range(3):
            y = model(x=X[step : step + 1])
        executor, trace = model.session.shared.observed
        copies = [each for each in executor.plan.buffers if each.place in (Place.KEPT, Place.OUTPUT)]
        assert max(np.prod(trace.sizes.shape(each.shape)) for each in copies) < X.size
    assert_close(y, X[2:] @ X.T)


def test_opening_and_closing_while_other_threads_run(model):
    running = True

    def call():
        while running:
            assert_close(model(X), np.maximum(X @ W, 0))

    with ThreadPoolExecutor(3) as callers:
        calls = [callers.submit(call) for _ in range(3)]
        try:
            for _ in range(4):
                with model.scope() as scope:
                    assert scope.next_frame(timeout=60)["n_nodes"] == 4
        finally:
            running = False
    assert [each.result() for each in calls] == [None] * 3


def test_a_file_that_changed_is_noticed(tmp_path):
    onnx.save(dense_model(W), path := tmp_path / "m.onnx")
    model = gk.compile(path)
    onnx.save(dense_model(-W), path)
    with pytest.raises(gk.GraphkilnError, match="has changed since"):
        model.scope()
