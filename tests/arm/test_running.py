"""The whole runtime on this CPU, which under `--arm` is an emulated one: threads, block formats and small models."""

import time

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.interpreter import interpret
from tests.backends.test_quantized import as_rounded, blocks_of, linear, values_of
from tests.support import HOST, assert_close, check, graph_of, random


def test_the_core_that_was_asked_for_is_compiled_for_and_its_sdot_is_found(pytestconfig):
    if (core := pytestconfig.option.arm) != HOST.cpu.cpu:
        pytest.skip("no core is being emulated")
    assert HOST.cpu.triple.startswith("aarch64")
    assert ("+dotprod" in HOST.cpu.features) == (core != "cortex-a72")
    assert ("+i8mm" in HOST.cpu.features) == (core == "neoverse-v2")


def test_a_second_thread_wakes_takes_tasks_and_changes_no_bit():
    weights, x = random(128, 128) / 10, random(400, 128)
    graph = graph_of(lambda x: ops.softmax(ops.relu(x @ weights) @ weights), x=["n", 128])
    alone, executor = gk.compile(graph, threads=1)(x), gk.compile(graph, threads=2).session.executable.executor()
    assert_close(alone, interpret(graph, {"x": x})["y0"])
    for _ in range(3):
        time.sleep(0.05)  # The helper falls asleep.
        deadline, helped = time.monotonic() + 60, False
        while not helped:
            assert time.monotonic() < deadline
            outputs, trace = executor.trace({"x": x})
            np.testing.assert_array_equal(outputs["y0"], alone)
            helped = trace.tracks["thread 1"].any()


def test_a_bad_index_on_any_thread_stops_the_run_and_spoils_no_other():
    model = gk.compile(graph_of(ops.take, x=[9, 64], i=("int64", ["n"])), threads=2)
    table, indices = random(9, 64), np.arange(20_000) % 9
    with pytest.raises(gk.GraphkilnError, match="index 9 is out of range"):
        model(table, np.append(indices, 9))
    assert_close(model(table, indices), table[indices])


@pytest.mark.parametrize("name", ["q8_0", "q4_k", "q6_k", "iq4_nl"])
def test_a_block_format_of_each_kind(name):
    model = gk.compile(linear(blocks := blocks_of(name, 20, 512), name))
    for x in (random(1, 512), random(13, 512)):
        expected = as_rounded(x, name).astype("d") @ values_of(blocks, name).T + random(20)
        assert_close(model(x), expected.astype("f"), atol=3e-5)


def test_a_small_vision_transformer():
    def network(image):
        x = ops.relu(ops.conv(image, random(32, 3, 3, 3) / 5, stride=2, padding=1))
        x = x + ops.conv(x, random(32, 1, 3, 3) / 3, padding=1, groups=32)
        x = x.reshape(32, -1).transpose()
        q, k, v = ((x @ (random(32, 32, seed=n) / 6)).reshape(-1, 2, 16).swapaxes(0, 1) for n in range(3))
        x = ops.layer_norm(x + ops.attention(q, k, v).swapaxes(0, 1).reshape(-1, 32))
        return ops.softmax(ops.gelu(x @ (random(32, 50) / 6)).mean(0) @ random(50, 10))

    check(graph_of(network, image=[1, 3, 16, "width"]), *({"image": random(1, 3, 16, width)} for width in (16, 27)))
