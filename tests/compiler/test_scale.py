"""What the passes cost on large models, counted in kernels, characters and bytes."""

import tracemalloc

import numpy as np
import pytest
from onnx import helper

import graphkiln as gk
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.ir.ops import Op
from graphkiln.runtime.storage.cache import Cache
from graphkiln.runtime.storage.programs import SharedWeights
from tests.support import assert_close, graph_of, onnx_model, plan_of, random


@pytest.mark.parametrize(("count", "kernels"), [(64, 1), (300, 4)])
def test_a_sum_of_many_inputs_with_unnamed_batch_axes(count, kernels):
    inputs = {f"x{number}": ("float32", [None, 4]) for number in range(count)}
    model = gk.compile(onnx_model([helper.make_node("Sum", list(inputs), ["y"])], inputs, ["y"]))
    plan = model.session.executable.plan
    assert len(plan.kernels) == kernels
    assert all(len(str(length)) < 200 * count for step in plan.steps for length in step.lengths)
    for stretched in (lambda number: False, lambda number: number % 3, lambda number: number < count - 1):
        feeds = {name: random(1 if stretched(n) else 5, 4, seed=n) for n, name in enumerate(inputs)}
        assert_close(model.run(feeds)["y"], sum(feeds.values()))
    with pytest.raises(gk.GraphkilnError, match="needs lengths that broadcast"):
        model.run({**feeds, "x40": random(2, 4)})


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_folding_lets_go_of_intermediates():
    weight = random(512, 512)

    def chain(x):
        value = x.builder.constant(weight)
        for number in range(20):
            value = x.builder.name(f"step{number}", value + 1)
        return x + value

    graph = graph_of(chain, x=[512, 512])
    assert peak_bytes(lambda: simplify(graph)) < 4 * weight.nbytes
    assert list(simplify(graph).names) == ["step19"]


def test_a_transposed_weight_is_copied_only_to_be_packed():
    weight = random(2048, 1024)
    graph = graph_of(lambda x: x @ x.builder.constant(weight).transpose(1, 0), x=["n", 1024])
    plan_of(graph_of(lambda x: x @ random(8, 8), x=["n", 8]))  # What is imported on first use does not count.
    assert peak_bytes(lambda: plan_of(graph)) < 1.5 * weight.nbytes


def test_weights_that_differ_in_one_element_are_not_merged():
    weights = [np.zeros(10_000, np.float32) for _ in range(3)]
    weights[1][1] = -0.0
    merged = merge_duplicates(graph_of(lambda x: [x * weight for weight in weights], x=[10_000]))
    assert sum(node.op is Op.CONSTANT for node in merged.nodes) == 2


def test_a_weight_that_is_kept_is_the_caches_copy(tmp_path):
    weights, packed = SharedWeights(Cache(tmp_path / "cache")), random(256, 128).T
    kept = weights.keep(packed)
    assert_close(kept, packed, rtol=0, atol=0)
    assert not kept.flags.writeable and weights.keep(kept) is kept
    assert len(list(weights.cache.entries("weights"))) == 1
