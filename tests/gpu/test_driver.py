"""The real driver class. Each scenario has a process of its own, because a process loads libcuda once."""

import gc
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from tests.gpu.fake_cuda import FakeCuda

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the fake libcuda needs a C compiler")


def in_new_process(scenario, folder):
    from tests.support import python

    script = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import *; {scenario.__name__}(sys.argv[2])"
    assert python(script, Path(__file__).parents[2], folder) == "done"


def whole_life(folder):
    cuda = FakeCuda(folder)
    from tests.support import assert_close, gpu_listings, graph_of, open_device, random, sources_of

    table, weight = random(50, 256), random(256, 64) / 16
    graph = graph_of(lambda ids: ops.softmax(ops.take(table, ids) @ weight), ids=("int64", ["n"]))
    listings = gpu_listings(graph, "sm_90")
    for source in sources_of(graph, open_device("cuda"))[1]:
        cuda.teach(source, listings[source.name])

    def calls_of_a_run(ids):
        cuda.calls.clear()
        powers = np.exp(table[ids] @ weight)
        try:
            assert_close(model(ids), powers / powers.sum(1, keepdims=True))
        finally:
            assert not cuda.complaints, cuda.complaints
        return Counter(cuda.calls)

    model = gk.compile(graph, device="cuda")
    assert cuda.calls.count("cuMemcpyHtoDAsync") == 2, "each weight is uploaded"
    assert "cuFuncSetAttribute" in cuda.calls, "the tall product needs more than 48 KB"
    first, second, third = (calls_of_a_run(np.arange(40) + shift) for shift in range(3))
    assert (first["cuLaunchKernel"], first["cuGraphLaunch"]) == (4, 0), "a small product is split and joined"
    assert (second["cuStreamBeginCapture"], second["cuGraphLaunch"]) == (1, 1)
    assert (third["cuLaunchKernel"], third["cuGraphLaunch"], third["cuMemcpyHtoDAsync"], third["cuMemAlloc"]) == (
        0,
        1,
        1,
        0,
    )
    assert (third["cuStreamSynchronize"], third["cuCtxSynchronize"], first["cuMemGetInfo"]) == (1, 0, 0)
    assert calls_of_a_run(np.arange(5))["cuLaunchKernel"] == 4, "a new shape replays no graph"
    with pytest.raises(gk.GraphkilnError, match="index 50 is out of range"):
        model([50])
    with pytest.raises(gk.GraphkilnError, match=r"MiB of GPU memory, but only 1,0\d\d MiB is free"):
        model(np.zeros(2_000_000, np.int64))
    assert model.benchmark({"ids": [1]}, warmup=0, iterations=1).min_ms > 0
    assert "cuEventElapsedTime" in cuda.calls

    model.close()
    gc.collect()
    assert (cuda.complaints, cuda.live, cuda.device.free_bytes(), cuda.depth) == ([], {}, 1 << 30, 0)
    for device, message in [("cuda:1", "sm_70 is too old"), ("cuda:2", "there is no GPU 2: this process can see 2")]:
        with pytest.raises(gk.GraphkilnError, match=message):
            gk.compile(graph, device=device)
    print("done")


def no_device(folder):
    cuda = FakeCuda(folder, gpus=0)
    with pytest.raises(gk.GraphkilnError, match=r"no NVIDIA GPU is available .*NO_DEVICE.*'cuda-sim'"):
        gk.compile("never read.onnx", device="cuda")
    assert cuda.calls == ["cuInit"]
    print("done")


def no_extra(folder):
    for missing in ("cuda.bindings", "cuda", "triton"):
        sys.modules[missing] = None
        with pytest.raises(gk.GraphkilnError, match=rf"needs graphkiln's gpu extra, but {missing}.*pip install"):
            gk.compile("never read.onnx", device="cuda")
    print("done")


@pytest.mark.parametrize("scenario", [*(pytest.param(s, marks=needs_cc) for s in (whole_life, no_device)), no_extra])
def test_scenario(scenario, tmp_path):
    in_new_process(scenario, tmp_path)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="there is a driver")
def test_no_driver():
    with pytest.raises(gk.GraphkilnError, match=r"no NVIDIA driver is installed.*use device='cpu'"):
        gk.compile("never read.onnx", device="cuda")
