import copy
import gc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.gpu.simulator import Simulator
from graphkiln.ir.plan import Transfer
from graphkiln.ir.plan.driver import Arguments, Image, Span
from graphkiln.runtime.cuda.arrays import DeviceArray, Lease
from graphkiln.runtime.cuda.resources import Block
from tests.support import SIMULATOR, assert_close, check, compile_for, every_gpu, f32, graph_of, plan_of, random, run

X, W = random(5, 24), random(24, 24) / 5


def to_device(device, array):
    driver = device.driver
    with driver.active():
        block = Block(driver, array.nbytes, "a test")
        driver.upload(block.address, array.ctypes.data, array.nbytes, 0)
        driver.synchronize(0)
    return DeviceArray(driver, Lease(block), array.shape, array.dtype)


def by_interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__={**array.__cuda_array_interface__, **changes}, keep=array)


def by_dlpack(array):
    return SimpleNamespace(__dlpack_device__=lambda: (2, 0), __dlpack__=array.__dlpack__)


@pytest.fixture
def layer(device):
    return compile_for(device, graph_of(lambda x: ops.relu(x @ W), x=["n", 24]))


@every_gpu
class TestDeviceArrays:
    @pytest.mark.parametrize("disguise", [lambda x: x, by_interface, by_dlpack], ids=["ours", "interface", "dlpack"])
    def test_come_in_and_go_out_without_a_copy(self, device, layer, disguise, monkeypatch):
        x = to_device(device, X)
        with monkeypatch.context() as patched:
            for method in ("upload", "download", "copy"):
                patched.setattr(device.driver, method, None)
            y = layer(disguise(layer(disguise(x))))
        assert_close(y.numpy(), np.maximum(np.maximum(X @ W, 0) @ W, 0))

    def test_earlier_outputs_survive_and_dropped_ones_are_reused(self, device, layer):
        kept = [copy.copy(layer(to_device(device, X * scale))) for scale in range(5)]
        for scale, y in enumerate(kept):
            assert_close(y.numpy(), np.maximum(X * scale @ W, 0))
        assert len({layer(kept[1]).__cuda_array_interface__["data"] for _ in range(6)}) == 1

    def test_new_shapes_reuse_the_memory_of_outputs(self, device, layer, monkeypatch):
        inputs = {rows: to_device(device, random(rows, 24)) for rows in (20, 3, 24, 7, 0, 21)}
        layer(inputs[20])
        gc.collect()
        with monkeypatch.context() as patched:
            for method in ("allocate", "free"):
                patched.setattr(device.driver, method, None)
            for rows, x in inputs.items():
                assert_close(layer(x).numpy(), np.maximum(random(rows, 24) @ W, 0))

    def test_an_unaligned_one_is_staged(self, device, layer):
        flat = to_device(device, np.append(f32(0), X))
        shifted = by_interface(flat, shape=X.shape, data=(flat.__cuda_array_interface__["data"][0] + 4, False))
        assert_close(layer(shifted).numpy(), np.maximum(X @ W, 0))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"typestr": "<i4"}, "has dtype int32"),
            ({"typestr": "<c8"}, "cannot be shared: dtype complex64"),
            ({"typestr": ">f4"}, "bytes are swapped"),
            ({"strides": (4, 20)}, "is not contiguous"),
            ({"shape": (24, 5)}, "axis 1 must be 24"),
            ({"data": (X.ctypes.data, False)}, "on another device"),
        ],
    )
    def test_a_bad_one_is_named(self, device, layer, changes, message):
        with pytest.raises(gk.GraphkilnError, match=f"input 'x' .*{message}"):
            layer(by_interface(to_device(device, X), **changes))

    def test_a_cpu_model_refuses_one(self, device):
        with pytest.raises(gk.GraphkilnError, match="is on a GPU, but the model is not"):
            gk.compile(graph_of(abs, x=X))(to_device(device, X))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "uint8", "int64"])
def test_torch_shares_an_output_and_keeps_it_alive(dtype):
    model = compile_for(SIMULATOR, graph_of(lambda x: x.astype(dtype), x=[3]))
    shared = torch.from_dlpack(model(to_device(SIMULATOR, f32(0, 1, 1))))
    model(to_device(SIMULATOR, f32(1, 0, 0)))
    model.close()
    gc.collect()
    assert (str(shared.dtype), shared.tolist()) == (f"torch.{dtype}", [0, 1, 1])


@every_gpu
def test_state_replays_resets_and_survives_a_fault(device):
    builder = gk.Builder()
    total = builder.state("total", f32(10))
    builder.update(total, total + ops.take(f32(1, 2), builder.input("pick", "int64", [])))
    model = compile_for(device, builder.build({"before": total}))
    runner = model.runner()
    assert [runner.run({"pick": 1})["before"] for _ in range(7)] == list(range(10, 24, 2))
    with pytest.raises(gk.GraphkilnError, match="'gather': index -3 is out of range for an axis of length 2"):
        runner.run({"pick": -3})
    assert (runner.run({"pick": 0})["before"], model(0)) == (24, 10)
    runner.reset()
    assert runner.run({"pick": 0})["before"] == 10


@every_gpu
def test_graphs_follow_shapes_and_a_growing_arena(device):
    graph = graph_of(lambda x: ops.layer_norm(x @ W) @ W, x=["n", 24])
    lengths = [3, 3, 3, 40, 3, 40, 3, 40, 3, 0, 0, 0, 3]
    check(graph, *({"x": random(n, 24, seed=seed)} for seed, n in enumerate(lengths)), device=device, atol=1e-4)


class TestPlacement:
    @staticmethod
    def mixed(x):
        """Only the float64 products need the CPU."""
        y = ops.layer_norm(x @ W).astype("float64")
        z = ops.tanh(y @ W.astype("d") + y) @ W.astype("d")
        return ops.softmax(z.astype("float32") @ W), z

    @every_gpu
    def test_transfers_are_only_at_the_splits(self, device):
        graph = graph_of(self.mixed, x=[40, 24])
        steps = [
            "copy" if isinstance(step, Transfer) else "gpu" if step.on_gpu else "cpu"
            for step in plan_of(graph, device).steps
        ]
        assert " ".join(steps) == "gpu gpu copy cpu cpu copy gpu gpu gpu"
        check(graph, *({"x": random(40, 24, seed=seed)} for seed in range(3)), device=device, atol=1e-4)

    @every_gpu
    def test_a_model_may_be_all_on_the_cpu(self, device):
        assert run(lambda a: a @ a, np.array([[1, 2], [3, 4]]), device=device).tolist() == [[7, 10], [15, 22]]

    def test_the_fallback_can_be_an_error(self):
        graph = graph_of(self.mixed, x=X)
        gk.compile(graph, device="cuda-sim")
        with pytest.raises(gk.GraphkilnError, match=r"needs the CPU.*node 'matmul': .* no matmul of float64"):
            gk.compile(graph, device="cuda-sim", cpu_fallback=False)


@every_gpu
@pytest.mark.parametrize("rows", [5, 50])
def test_lower_precision_is_opt_in(device, rows):
    x, weight = random(rows, 256), random(256, 32)
    exact = (x.astype("d") @ weight, x.astype("d") @ x.T)

    def errors(precision):
        lowered = replace(device, gpu=replace(device.gpu, precision=precision))
        results = compile_for(lowered, graph_of(lambda x: (x @ weight, x @ x.transpose()), x=x))(x)
        return [np.linalg.norm(y - wanted) / np.linalg.norm(wanted) for y, wanted in zip(results, exact, strict=True)]

    assert max(errors("float32")) < 1e-5 < min(errors("float16"))
    assert max(*errors("float16"), *errors("tf32")) < 2e-3


def test_too_little_memory_for_the_weights():
    with pytest.raises(gk.GraphkilnError, match="the model's weights would take 4 MiB of GPU memory, but only 1 MiB"):
        compile_for(replace(SIMULATOR, driver=Simulator(1 << 20)), graph_of(lambda x: x * random(1024, 1024), x=[]))


def test_an_allocation_is_tried_whatever_the_driver_says_is_free():
    class Unified(Simulator):
        def free_bytes(self):
            return 0

    assert compile_for(replace(SIMULATOR, driver=Unified()), graph_of(lambda x: x * W, x=[]))(2).shape == W.shape


def test_spare_outputs_and_headroom_give_way_when_memory_is_short():
    device = replace(SIMULATOR, driver=Simulator(16_200))
    model = compile_for(device, graph_of(lambda x: x + 1, x=["n"]))
    x = to_device(device, random(1000))
    for length in (700, 1000):  # The input, the output and a place to stage each then take 16,064 bytes.
        gc.collect()
        y = model(by_interface(x, shape=(length,))).numpy()
        assert_close(y, random(1000)[:length] + 1)


@pytest.mark.parametrize(
    ("statement", "verb"),
    [
        ("tl.store(out + i, tl.load(x0 + i + 1))", "reads"),
        ("tl.store(out + i - 1, tl.load(x0 + i))", "writes"),
        ("tl.store(x0 + i, 1.0)", "writes"),
        ("tl.atomic_add(out + i * 2, 1.0)", "writes"),
    ],
)
def test_the_simulator_checks_every_address(statement, verb):
    simulator, text = Simulator(), f"def stray(x0, out, scratch, status):\n    i = tl.arange(0, 4)\n    {statement}\n"
    start, nothing = simulator.allocate(1024), Span(0, 0)
    arguments = Arguments([Span(start, 16)], Span(start + 512, 16), [], nothing, nothing)
    with pytest.raises(gk.GraphkilnError, match=f"kernel stray {verb} .* outside its buffers"):
        simulator.launch(simulator.load(Image("stray", ["float32"] * 2, 0, 0, text.encode())), 1, arguments, 0)
