"""Published models, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import Workload, relative_error
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan import arena_layout, peak_live_bytes
from tests.guard_pages import guarded_runner
from tests.support import CPUS, compile_for, every_cpu, every_gpu

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", ["minilm", "gpt2"])
def test_matches_onnxruntime_at_any_size(name):
    model, peer = gk.compile(path := model_path(name)), onnxruntime.InferenceSession(path)
    for batch, length in [(1, 1), (1, 16), (3, 37), (2, 129), (2, 301), (1, 2)]:
        feeds = Workload(name, batch, length).feeds(padded=True)
        assert relative_error(model(**feeds), peer.run(None, feeds)[0]) <= 1e-4
    assert (
        sum(step.kernel.startswith("attention") for step in model.session.executable.plan.steps)
        == {"minilm": 6, "gpt2": 12}[name]
    )


@pytest.mark.parametrize(
    "workloads",
    [
        [Workload("dac", 1, 9), Workload("dac", 2, 1)],
        [Workload("piper", 1, 20), Workload("piper", 1, 3)],
        [Workload("whisper", 1, 3000)],
        [Workload("resnet50", 2, 224)],
    ],
    ids=lambda workloads: workloads[0].model,
)
def test_a_conv_net_matches_onnxruntime(workloads):
    model, peer = gk.compile(path := model_path(workloads[0].model)), onnxruntime.InferenceSession(path)
    for workload in workloads:
        feeds = workload.feeds()
        for actual, expected in zip(model.run(feeds).values(), peer.run(None, feeds), strict=True):
            assert relative_error(actual, expected) <= workload.tolerance


@every_cpu
def test_minilm_on_every_tile_shape_and_guard_pages(device):
    model, feeds = compile_for(device, model_path("minilm")), Workload("minilm", 3, 19).feeds(padded=True)
    (expected,) = onnxruntime.InferenceSession(model_path("minilm")).run(None, feeds)
    assert relative_error(guarded_runner(model, at_end=True).run(feeds)["last_hidden_state"], expected) <= 1e-4


@every_gpu
def test_minilm_runs_wholly_on_the_gpu(device):
    model = compile_for(device, model_path("minilm"), cpu_fallback=False)
    peer = onnxruntime.InferenceSession(model_path("minilm"))
    for size in [(1, 16)] if device.gpu.simulated else [(1, 16), (3, 37), (16, 64), (2, 301)]:
        feeds = Workload("minilm", *size).feeds(padded=True)
        assert relative_error(model(**feeds), peer.run(None, feeds)[0]) <= 1e-4
    assert not model.session.executable.plan.launches(on_gpu=False)


def test_minilm_has_a_tight_plan():
    model = compile_for(CPUS[1], model_path("minilm"))  # Where some products are paired, there are more kernels.
    assert (model.stats.n_steps, model.stats.n_kernels) == (56, 8)
    assert str(model.outputs[0]) == "last_hidden_state: float32[batch_size, sequence_length, 384]"
    for batch, length in [(1, 1), (1, 16), (1, 128), (16, 64), (7, 511)]:
        plan, sizes = model.session.executable.plan, Sizes({"batch_size": batch, "sequence_length": length})
        assert arena_layout(plan, sizes)[1] <= 1.15 * peak_live_bytes(plan, sizes)


@pytest.mark.parametrize(
    ("workload", "steps", "kernels"),
    [(Workload("ocr_det", 1, 480), 87, 55), (Workload("ocr_cls", 2, 192), 75, 52)],
    ids=str,
)
def test_layers_of_any_image_size_share_kernels(workload, steps, kernels):
    model, feeds = compile_for(CPUS[1], path := model_path(workload.model)), workload.feeds()
    assert (model.stats.n_steps, model.stats.n_kernels) == (steps, kernels)
    (actual,), (expected,) = model.run(feeds).values(), onnxruntime.InferenceSession(path).run(None, feeds)
    assert relative_error(actual, expected) <= 1e-4


def test_values_that_fusion_removes_can_be_outputs():
    proto, feeds = onnx.load(model_path("minilm")), Workload("minilm", 2, 9).feeds(padded=True)
    names = [
        next(node.output[0] for node in proto.graph.node if node.op_type == op) for op in ("Softmax", "Erf", "Pow")
    ]
    outputs = gk.compile(proto, outputs=names).run(feeds)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    assert list(outputs) == names
    for name, expected in zip(
        names, onnxruntime.InferenceSession(proto.SerializeToString()).run(names, feeds), strict=True
    ):
        assert relative_error(outputs[name], expected) <= 1e-4


def test_minilm_refuses_bad_inputs_and_carries_on():
    model, feeds = gk.compile(model_path("minilm"), threads=2), Workload("minilm", 4, 64).feeds()
    before = model(**feeds)
    with pytest.raises(gk.GraphkilnError, match=r"word_embeddings/Gather': index 30522 is out of range"):
        model(**{**feeds, "input_ids": np.full((4, 64), 30522)})
    with pytest.raises(gk.GraphkilnError, match=r"512.* sequence_length = 513"):
        model(**Workload("minilm", 1, 513).feeds())
    assert model(**Workload("minilm", 0, 5).feeds()).shape == (0, 5, 384)
    assert model(**Workload("minilm", 2, 0).feeds()).shape == (2, 0, 384)
    np.testing.assert_array_equal(model(**feeds), before)
