"""`torch.compile` and `torch.export` with CUDA tensors."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import graphkiln as gk
from graphkiln.base.versions import require_version
from graphkiln.runtime.cuda import arrays
from tests.support import SIMULATOR, every_gpu


@pytest.fixture(autouse=True)
def backend():
    """It is imported late, since a GPU machine's PyTorch may be too old for it."""
    require_version("torch")
    from graphkiln.integrations import torch_backend

    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch_backend


@pytest.fixture
def where(device, backend, monkeypatch):
    """PyTorch's name for the GPU. On the simulator, the host's tensors stand in for those of a GPU."""
    if not device.gpu.simulated:
        return "cuda"
    lend = torch.Tensor.__dlpack__
    monkeypatch.setattr("graphkiln.frontends.torch.captured.gpu_among", lambda values: torch.device("cpu"))
    monkeypatch.setattr(backend, "compile", lambda graph, _, **options: gk.compile(graph, "cuda-sim", **options))
    monkeypatch.setattr(arrays, "_DLPACK_ON_GPU", SIMULATOR.driver.dlpack_device[:1])
    monkeypatch.setattr(SIMULATOR.driver, "owns", lambda *span: True)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", lambda x, stream=None, **options: lend(x, **options))
    return "cpu"


@every_gpu
def test_a_module_runs_on_its_tensors_in_place_and_follows_its_weights(device, where, backend, monkeypatch):
    module = nn.Sequential(nn.Linear(8, 16), nn.GELU()).to(where)
    compiled = torch.compile(module, backend=backend.backend, dynamic=True, options={"cpu_fallback": False})
    compiled(torch.randn(4, 8, device=where))
    module[0].weight.data[5, 7] = 9
    compiled(torch.randn(4, 8, device=where))
    for method in ("upload", "download", "copy"):
        monkeypatch.setattr(device.driver, method, None)
    inputs = [torch.randn(rows, 8, device=where) for rows in (3, 5, 5, 5)]
    assert_close(list(map(compiled, inputs)), list(map(module, inputs)))


@every_gpu
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda x: x + 1, lambda x: x.permute(2, 0, 1)),
        (lambda x: x * 2, lambda x: x[:, ::2, 1:]),
        (lambda x: (x * 2, x > 0), lambda x: x.bfloat16()),
        (lambda x: x * x, lambda x: torch.view_as_complex(x).conj()),
        (lambda x: (x * x, x.real + 1), lambda x: torch.view_as_complex(x[:0])),
        (lambda x: x.add_(1)[0], lambda x: x),
        (lambda x: (x.sum(1).cpu(), x.sum().item()), lambda x: x),
    ],
    ids=["permuted", "gaps", "bfloat16", "complex", "empty", "written", "to the host"],
)
def test_tensors_come_back_as_from_eager(where, backend, function, make):
    x = torch.randn(3, 4, 2, device=where)
    ours, theirs = make(x.clone()), make(x.clone())
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        actual = torch.compile(function, backend=backend.backend, fullgraph=True)(ours)
    assert_close((actual, ours), (function(theirs), theirs), check_stride=True, rtol=1e-5, atol=1e-5)


def captured_with(function, *devices):
    """Fake tensors can be on a GPU that is not there."""
    from graphkiln.frontends.torch.captured import Captured

    module = torch.fx.symbolic_trace(function)
    with FakeTensorMode():
        for node, device in zip(module.graph.find_nodes(op="placeholder"), devices, strict=True):
            node.meta["example_value"] = torch.empty(4, 4, device=device)
    return Captured(module)


def test_the_graph_runs_on_the_gpu_that_any_of_its_tensors_is_on():
    captured = captured_with(lambda x, y: ((x @ x).softmax(-1), -y), "cuda:1", "cpu")
    assert (captured.gpu, captured_with(lambda x: (-x,), "cpu").gpu) == (torch.device("cuda:1"), None)
    x = torch.randn(4, 4)
    actual = gk.compile(captured.graph({})[0], "cuda-sim")(x.numpy(), x.numpy())
    assert_close(list(map(torch.from_numpy, actual)), [(x @ x).softmax(-1), -x])
    with pytest.raises(gk.GraphkilnError, match="on cuda:0 and cuda:1, but a model runs on one GPU"):
        captured_with(lambda x, y: (-x, -y), "cuda:0", "cuda:1")


@every_gpu
def test_a_program_may_be_exported_on_the_gpu(device, where):
    module, x = nn.Linear(8, 4), torch.randn(2, 8)
    program = torch.export.export(copy.deepcopy(module).to(where), (x.to(where),))
    np.testing.assert_allclose(gk.compile(program, device.kind)(x.numpy()), module(x), atol=1e-5)
