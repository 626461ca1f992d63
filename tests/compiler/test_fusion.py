"""Which kernels a graph becomes, and that they are right."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.fusion.fuse import fuse
from graphkiln.compiler.pipeline import optimize
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan import Place, arena_layout, peak_live_bytes
from tests.support import check, graph_of, plan_of, random, sources_of

W, BIAS = random(24, 24) / 5, random(24)


def heads(x):
    return x.reshape(*x.shape[:2], 3, 8).transpose(0, 2, 1, 3)


def self_attention(x):
    return (
        ops.attention(heads(x), heads(x), heads(x), x[:, None, None, :, 0]).transpose(0, 2, 1, 3).reshape(x.shape) @ W
    )


def soft_capped(x):
    causal = x.builder.arange(x.shape[1])
    return ops.softmax(ops.where(causal[:, None] >= causal, ops.tanh(x @ x.swapaxes(1, 2) / 30) * 30, -1e9)) @ x


def batched_heads(x):
    """Heads folded into the batch, and unfolded only to add a mask."""
    q = heads(x).reshape(-1, x.shape[1], 8)
    scores = (q @ q.swapaxes(1, 2)).reshape(x.shape[0], 3, x.shape[1], x.shape[1]) + x[:, None, None, :, 0]
    return ops.softmax(scores.reshape(-1, x.shape[1], x.shape[1])) @ q


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: ops.gelu(x * 2 + BIAS), "map"),
        (lambda x: ops.exp(x.transpose(2, 0, 1)[::2]).reshape(-1) + 1, "map"),
        (lambda x: ops.concat([x + 1, -x], -1), "map"),
        (lambda x: ops.layer_norm(x + BIAS, BIAS, BIAS), "reduce"),
        (lambda x: ops.layer_norm(x, axis=(0, 2)), "reduce"),
        (lambda x: ops.softmax(x, 0), "reduce"),
        (lambda x: x.sum(1), "reduce reduce"),  # Few columns are summed by bands of rows.
        (lambda x: ops.argmax(x, -1), "reduce"),
        (lambda x: ops.log(ops.exp(x).sum(-1)) + x.max(-1), "reduce"),
        (lambda x: x.sum(-1).max(-1), "reduce reduce"),
        (lambda x: x @ BIAS + 1, "reduce"),
        (lambda x: ops.relu(x).cumsum(1), "scan"),
        (lambda x: ops.gelu(x @ W + BIAS) + x, "matmul"),
        (lambda x: x.swapaxes(1, 2) @ x, "matmul"),
        (lambda x: ops.layer_norm(x @ W + BIAS + x), "matmul reduce"),
        (lambda x: ops.sigmoid(x @ W) * (x @ -W), "matmul matmul"),
        (lambda x: ops.exp(x) @ W, "map matmul"),
        (lambda x: ((y := x @ W), y + 1), "matmul map"),
        (lambda x: ops.softmax(x) @ W, "attention"),
        (soft_capped, "attention"),
        (batched_heads, "attention"),
        (self_attention, "map attention matmul"),
        (lambda x: (x, y := -x, y.reshape(-1)), "map map map"),
    ],
)
def test_kernels(function, kernels):
    graph = graph_of(function, x=["b", "n", 24])
    assert " ".join(step.kernel.split("_")[0] for step in plan_of(graph).steps) == kernels
    check(graph, {"x": random(2, 5, 24)}, {"x": random(3, 37, 24)}, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: ((y := x + 1).sum(0), y.sum(1)), "it is read by 2 kernels"),
        (lambda x: (y := x + 1) * y[::-1], "it is read at several positions"),
        (lambda x: x * ops.exp(x[0]), "it is costly, and would be computed repeatedly"),
        (lambda x: x - x.sum(0) - x.sum(1, True), "its row is not the row of the kernel that reads it"),
    ],
)
def test_a_refusal_keeps_its_reason(function, reason):
    assert set(fuse(optimize(graph_of(function, x=[6, 7]))).reasons.values()) == {reason, "it is a result"}


def test_repeated_layers_are_one_kernel():
    def layers(x):
        for seed in range(5):
            x = ops.relu(x @ random(24, 24, seed=seed) + random(24, seed=seed))
        return x

    plan = plan_of(graph_of(layers, x=["rows", 24]))
    assert (len(plan.steps), len(plan.kernels)) == (5, 1)
    assert plan.kernels == plan_of(graph_of(layers, other=["name", 24])).kernels


def test_a_chain_of_30000_nodes_compiles():
    def chain(x):
        for _ in range(10_000):
            x = abs(x * 0.5 - 1)
        return x

    model = gk.compile(graph_of(chain, x=["n"]))
    assert (model.stats.n_nodes, model.stats.n_kernels <= 4) == (30_000, True)
    np.testing.assert_array_equal(model(random(50)), chain(random(50)))


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x + 1])
def test_a_long_chain_of_shuffles_stays_small(between):
    def shuffles(x):
        for _ in range(40):
            x = between(x.reshape(3, 5, 7).transpose().reshape(-1))
        return x.reshape(15, 7) @ random(7, 4)

    graph = graph_of(shuffles, x=[105])
    assert max(len(source.text) for source in sources_of(graph)[1]) < 2000
    check(graph, {"x": random(105)}, rtol=1e-4, atol=1e-4)


class TestMemory:
    def test_a_spent_operand_is_overwritten_in_place(self):
        plan = plan_of(graph_of(lambda x: ops.layer_norm(x @ W) @ W, x=["n", 24]))
        assert len(plan.placed(Place.ARENA)) == 1

    def test_an_anchor_never_overwrites_its_own_operand(self):
        graph = graph_of(lambda x: ((y := x @ W) @ W + y) @ W, x=["n", 24])
        assert len(plan_of(graph).placed(Place.ARENA)) == 2

    @pytest.mark.parametrize("lengths", [{"a": 1, "b": 900}, {"a": 900, "b": 1}, {"a": 64, "b": 64}, {"a": 0, "b": 3}])
    def test_live_buffers_never_overlap_at_any_size(self, lengths):
        def function(x, y):
            for _ in range(4):
                x, y = (x @ y.transpose()) @ (y @ W), (y @ x.transpose()) @ (x @ W)
            return x, y

        plan, sizes = plan_of(graph_of(function, x=["a", 24], y=["b", 24])), Sizes(lengths)
        offsets, total = arena_layout(plan, sizes)
        for step in range(len(plan.steps)):
            live = [slot.buffer for slot in plan.slots if slot.first_step <= step <= slot.last_step]
            edges = [
                e
                for span in sorted((offsets[n], offsets[n] + sizes(plan.buffers[n].nbytes)) for n in live)
                for e in span
            ]
            assert edges == sorted(edges)
        assert all(offset % 64 == 0 for offset in offsets.values())
        assert peak_live_bytes(plan, sizes) <= total < sum(sizes(plan.buffers[n].nbytes) for n in offsets)


def test_relative_positions_are_skewed_without_a_division():
    def skew(x):
        batch, n, _ = x.shape
        flat = ops.pad(ops.pad(x, [(0, 1)]).reshape(batch, 2 * n * n), [(0, n - 1)])
        return flat.reshape(batch, n + 1, 2 * n - 1)[:, :n, n - 1 :] + 1

    graph = graph_of(lambda n, x: skew(x), n=["n"], x=["batch", "n", "2 * n - 1"])
    assert "gather" not in "".join(source.text for source in sources_of(graph)[1])
    check(graph, *({"n": random(n), "x": random(2, n, 2 * n - 1)} for n in (1, 2, 19)))
