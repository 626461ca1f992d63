import json
import logging

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.instruments.profile import make_profile
from graphkiln.runtime.executor import Trace
from tests.support import SIMULATOR, compile_for, dense_model, every_backend, graph_of, python, random

W = random(64, 96)


def layers(x):
    with x.builder.scope("norm"):
        x = ops.layer_norm(x)
    with x.builder.scope("dense"):
        x = ops.relu(x @ W)
    with x.builder.scope("softmax"):
        return ops.softmax(x)


@every_backend
def test_steps_speak_in_the_models_names(device):
    profile = compile_for(device, graph_of(layers, x=["n", 64])).profile({"x": random(40, 64)}, warmup=0, iterations=1)
    assert [(s.name, s.op, s.shape) for s in profile.steps] == [
        ("norm", "reduce", (40, 64)), ("dense", "matmul", (40, 96)), ("softmax", "reduce", (40, 96)),
    ]  # fmt: skip
    dense = profile.steps[1]
    assert dense.gflops * dense.ms * 1e6 == pytest.approx(2 * 40 * 64 * 96)
    assert dense.gbps * dense.ms * 1e6 == pytest.approx(4 * (40 * 64 + 64 * 96 + 40 * 96))
    assert (dense.roofline is None) == (device is SIMULATOR)
    for rows in (profile.by_op, profile.by_shape):
        assert [row.ms for row in rows] == sorted((row.ms for row in rows), reverse=True)
        assert (sum(row.ms for row in rows), sum(row.percent for row in rows)) == pytest.approx((profile.total_ms, 100))
    assert "matmul [40, 96]" in {row.name for row in profile.by_shape}


def test_each_threads_work_lies_inside_its_own_step():
    """So no step can be charged for its neighbour's time."""
    _, trace = (
        gk.compile(graph_of(layers, x=["n", 64]), threads=3)
        .session.executable.executor()
        .trace({"x": random(9000, 64)})
    )
    assert (np.diff(trace.steps.ravel()) >= 0).all()
    assert np.any([spans[:, 1] for spans in trace.tracks.values()], axis=0).all()
    for spans in trace.tracks.values():
        ran = spans[:, 1] > 0
        assert (spans[ran, 0] >= trace.steps[ran, 0]).all()
        assert (spans[ran, 1] <= trace.steps[ran, 1]).all()


def test_a_heavy_step_between_light_ones_gets_the_time():
    _, real = gk.compile(graph_of(layers, x=[4, 64])).session.executable.executor().trace({"x": random(4, 64)})
    profile = make_profile(Trace(real.plan, real.sizes, np.array([[[10, 20], [25, 1005], [1005, 1015]]]) * 1000))
    assert [(row.name, row.calls, row.percent) for row in profile.by_op[:1]] == [("matmul", 1, pytest.approx(98))]


def test_the_chrome_trace_has_a_track_for_each_thread_and_the_gpu(tmp_path):
    graph = graph_of(lambda x: abs(x).astype("float64") @ W.astype("d"), x=[40, 64])
    compile_for(SIMULATOR, graph, threads=2).profile({"x": random(40, 64)}).export_chrome_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == ["gpu", "thread 0", "thread 1"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["cat"] for event in slices if event["tid"] == 0] == ["cast", "transfer", "transfer"]
    assert all(event["ts"] >= 0 and event["dur"] >= 0 and event["pid"] == 0 for event in slices)
    assert "matmul" in {event["cat"] for event in slices}


RUN_TWICE = """
    import os, sys, logging
    logging.basicConfig(stream=sys.stdout)
    os.environ["GRAPHKILN_PROFILE"] = sys.argv[2]
    import graphkiln
    model = graphkiln.compile(sys.argv[1])
    print(model([[1] * 64]).shape, model([[1] * 64] * 2).shape)
"""


def test_the_environment_variable_appends_a_report_after_every_run(tmp_path):
    onnx.save(dense_model(W), path := tmp_path / "m.onnx")
    assert python(RUN_TWICE, path, tmp_path / "report") == python(RUN_TWICE, path, "") == "(1, 96) (2, 96)"
    report = (tmp_path / "report").read_text()
    assert report.count("graph 'test': 1 steps") == report.count("by op and output shape") == 2
    assert "matmul [2, 96]" in report
    warning, shapes = python(RUN_TWICE, path, tmp_path / "absent" / "report").splitlines()
    assert ("cannot write" in warning, shapes) == (True, "(1, 96) (2, 96)")


def test_phases_are_logged(empty_cache, caplog):
    with caplog.at_level(logging.DEBUG, "graphkiln"):
        gk.compile(dense_model(W))(random(3, 64))
    for phase in ("import", "simplify", "fuse", "compile", "load", "bind", "compute"):
        assert f"{phase} took" in caplog.text
    assert all(fact in caplog.text for fact in ("the cache lacks a plan", "for ('dense', 'act')", "the arena takes"))
