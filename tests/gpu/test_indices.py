"""Kernels index in 32 bits until a shape arrives that needs 64."""

from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.gpu.footprint import Footprint
from graphkiln.engine import kernels
from graphkiln.engine.devices import open_device
from graphkiln.frontends.ops import arrays
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan.driver import NARROW_REACH, Image
from graphkiln.runtime.cuda import kernels as loaded
from tests.support import SIMULATOR, assert_close, compile_for, every_gpu, graph_of, plan_of, random, sources_of


@every_gpu
def test_a_shape_beyond_32_bits_compiles_its_kernels_once(device, monkeypatch, tmp_path):
    """The inputs are empty, so that their lengths can be huge."""
    builder = gk.Builder()
    length = builder.input("x", "float32", ["n", 0]).shape[0]
    places = builder.arange(3 * length).reshape(3, length)
    gk.compile(builder.build({"y": places[:, -1]}), device.kind).save(tmp_path / "last.kiln")
    model, built, build = gk.load(tmp_path / "last.kiln", device.kind), [], kernels.build_for_gpu
    monkeypatch.setattr(kernels, "build_for_gpu", lambda *args: built.append(args) or build(*args))
    for n, builds in [(1000, 0), (1 << 27, 0), (1 << 30, 1), (1 << 40, 1), (5, 1)]:
        assert model(np.empty((n, 0), np.float32)).tolist() == [n - 1, 2 * n - 1, 3 * n - 1]
        assert len(built) == builds


def everything(x):
    mixed = ops.attention(x, x, x) @ random(16, 16)
    return ops.conv(mixed.swapaxes(1, 2), random(16, 16, 3)).sum(), arrays.argsort(x[0, :, 0])


def test_the_64_bit_twins_compile_and_agree(monkeypatch):
    graph, x = graph_of(everything, x=["b", "n", 16]), random(2, 70, 16)
    model = compile_for(SIMULATOR, graph)
    expected = model(x)
    monkeypatch.setattr(loaded, "NARROW_REACH", 1)
    for actual, wanted in zip(model.runner().run({"x": x}).values(), expected, strict=True):
        assert_close(actual, wanted, rtol=0, atol=0)
    backend, sources = sources_of(graph, open_device("cuda", arch="sm_90"))
    twins = [Image.of(source, 0, 0, b"").wide for source in sources]
    assert all(replace(twin, params=source.params) == source for twin, source in zip(twins, sources, strict=True))
    for _, listing in backend.disassemble(twins):
        assert (Footprint.of(listing).spilled_bytes, b".param .u32" in listing) == (0, False)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x + 1, ["n", 1024]),
        (lambda x: x @ random(1024, 1024), ["n", 1024]),
        (lambda x: x.sum(0), ["n", 1024]),
        (lambda x: x.transpose() + 1, ["n", 1024]),
        (lambda x: x[::-1].transpose() + 1, ["n", 1024]),
        (lambda x: x.reshape(-1, 16, 64).swapaxes(0, 1) + 1, ["n", 1024]),
        (lambda x: x[::4096, 0] + 1, ["n", 1024]),
        (lambda x: ops.attention(x, x, x), [16, "n", 64]),
    ],
)
def test_the_bound_follows_the_largest_buffer(function, shape):
    steps = plan_of(graph_of(function, x=shape), SIMULATOR).steps

    def is_wide(n):
        sizes = Sizes({"n": n})
        return {sizes(step.reach) >= NARROW_REACH for step in steps if sizes(step.tasks)}

    assert (is_wide(1 << 18), True in is_wide(1 << 21)) == ({False}, True)
