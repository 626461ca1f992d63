"""Chains. Their limits are lowered here, so that small images have many bands."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphkiln as gk
from graphkiln import ops
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.plan import Launch
from tests.support import CPUS, HOST, SIMULATOR, assert_close, check, compile_for, graph_of, plan_of, random


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr("graphkiln.compiler.fusion.chains._LEAST_BYTES", 1)


def conv(x, filters, taps=1, groups=1, **options):
    weights = random(filters, x.shape[1] // groups, taps, taps) / np.float32(taps * (x.shape[1] // groups) ** 0.5)
    return ops.conv(x, weights, random(filters), groups=groups, **options)


def block(x, wide=48, taps=3, **options):
    """An inverted residual, between channels-last values."""
    x = x.transpose(0, 3, 1, 2)
    y = conv(ops.maximum(conv(x, wide), 0), wide, taps, groups=wide, **options)
    y = conv(ops.maximum(y, 0), x.shape[1])
    return (x + y if y.shape == x.shape else y).transpose(0, 2, 3, 1)


def kinds(graph, device=HOST):
    return [step.kernel.split("_")[0] for step in plan_of(graph, device).steps if isinstance(step, Launch)]


@pytest.mark.parametrize(
    ("device", "options"),
    [
        (CPUS[0], {"padding": 1}),
        (CPUS[1], {"padding": 1, "stride": 2, "wide": 21}),
        (CPUS[2], {"padding": 4, "taps": 5, "dilation": 2}),
        (HOST, {"taps": 2, "stride": 3}),
    ],
)
def test_a_block_is_one_step(small, device, options):
    graph = graph_of(lambda x: block(x, **options), x=["n", 19, 11, 8])
    assert kinds(graph, device) == ["chain"]
    check(graph, *({"x": random(batch, 19, 11, 8)} for batch in (0, 1, 3)), device=device)


def test_a_stem_starts_a_chain_and_a_product_goes_with_the_larger_value(small):
    def network(x):
        x = conv(conv(conv(x, 16, 3, stride=2, padding=1), 16, 3, groups=16, padding=1), 32)
        return conv(x, 32, 3, groups=32, stride=2).transpose(0, 2, 3, 1)

    graph = graph_of(network, x=[2, 3, 37, 20])
    assert kinds(graph) == ["chain", "chain"]
    check(graph, {"x": random(2, 3, 37, 20)})


def test_a_large_block_has_the_same_bits_however_its_bands_are_shared():
    graph, x = graph_of(lambda x: block(x, 96, padding=1), x=[1, 47, 40, 8]), random(1, 47, 40, 8)
    assert kinds(graph) == ["chain"]
    (expected,) = check(graph, {"x": x})
    for threads in (1, 16):
        assert_array_equal(compile_for(HOST, graph, threads)(x), expected)
    model = gk.compile(graph)
    assert not list(divergences(capture(call_of(model.session, {"x": x})), 1e-5))
    assert model.profile({"x": x}).steps[0].gflops > 0


def test_a_value_that_is_read_elsewhere_stays_in_memory(small):
    def network(x):
        wide = conv(x.transpose(0, 3, 1, 2), 16)
        return (conv(conv(wide, 16, 3, groups=16, padding=1), 16) + wide).transpose(0, 2, 3, 1)

    def read_twice(x):
        wide = conv(x.transpose(0, 3, 1, 2), 16)
        return (conv(wide, 16, 3, groups=16, padding=1) + wide).transpose(0, 2, 3, 1)

    assert kinds(graph_of(network, x=[1, 9, 9, 8])) == ["matmul", "chain"]
    assert kinds(graph_of(read_twice, x=[1, 9, 9, 8])) == ["matmul", "conv"]


@pytest.mark.parametrize(
    ("shape", "device"), [([1, 14, 14, 8], HOST), ([1, "h", "w", 8], HOST), ([1, 64, 64, 8], SIMULATOR)]
)
def test_small_images_unknown_sizes_and_gpus_have_no_chains(shape, device):
    assert "chain" not in kinds(graph_of(lambda x: block(x, padding=1), x=shape), device)


def test_a_chain_can_be_tuned(small, tmp_path):
    graph, feeds = graph_of(lambda x: block(x, padding=1), x=[1, 19, 11, 8]), {"x": random(1, 19, 11, 8)}
    model = gk.compile(graph)
    before = model.run(feeds)["y0"]
    gk.tune(model, feeds, budget_s=1, path=tmp_path / "tuning.json")
    assert_close(model.run(feeds)["y0"], before)
