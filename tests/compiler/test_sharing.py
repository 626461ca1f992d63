"""Steps that differ only in offsets, sizes or scalars share a kernel, and are still right."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.engine.building import plan_for
from graphkiln.frontends.numpy.trace import trace
from graphkiln.ir.plan.tuning import Tuning
from tests.support import HOST, assert_close, check, every_cpu, graph_of, plan_of, random, sources_of

W, TAPS = random(48, 24) / 5, random(48, 1, 3, 3)


def halved(x):
    return x[::2] + 1


def depthwise(x):
    return ops.conv(x.reshape(1, *x.shape).transpose(0, 3, 1, 2), TAPS, groups=48).transpose(0, 2, 3, 1)


# Each as (function, the input's shape, the shapes to run at, steps, kernels).
CASES = {
    "offsets": (lambda x: [ops.tanh(x[t]) for t in range(9)], [9, 48], [], 9, 1),
    "offsets of either sign": (
        lambda x: [ops.concat([x[:t] * 2, x[10:50]])[:40] for t in (3, 7, 20)] + [x[::-1][t:][:40] for t in (1, 5)],
        [60, 48],
        [],
        5,
        2,
    ),
    "positions": (lambda x: [x.builder.arange(99)[t : t + 48].astype("f") * x for t in (0, 7, 30)], [48], [], 3, 1),
    "flat lengths": (lambda x: [ops.exp(x[:n]) for n in (64, 128, 640)], [640], [], 3, 1),
    "rows of a product": (lambda x: [x[:n] @ W for n in (33, 50, 200)], [200, 48], [], 3, 1),
    "rows of a norm": (lambda x: [ops.softmax(x[:n]) for n in (40, 77)], [77, 48], [], 2, 1),
    "columns of a sum": (lambda x: [x[:, :n].max(0) for n in (40, 72, 88)], ["n", 88], [(1, 88), (45, 88)], 6, 2),
    "formulas": (
        lambda x: [y := halved(x), y := halved(y), halved(y)],
        ["n", 48],
        [(0, 48), (1, 48), (301, 48)],
        3,
        1,
    ),
    "formulas in a stencil": (
        lambda x: [y := depthwise(x), depthwise(y[0])],
        ["h", "w", 48],
        [(5, 5, 48), (9, 14, 48)],
        2,
        1,
    ),
    "floats": (
        lambda x: [ops.minimum(x * a, b) for a, b in ((2.0, 2.0), (-0.0, np.inf), (np.nan, 1.0), (0.5, -3.0))],
        ["n", 5],
        [(7, 5)],
        4,
        1,
    ),
    "scalars of two types": (
        lambda x: [(x * a).astype("int32") + b for a, b in ((3.0, -7), (50.0, 2**31 - 999))],
        [70],
        [],
        2,
        1,
    ),
    "scalars in an epilogue": (lambda x: [x @ (W * a) * a for a in (2.0, 3.0)], ["n", 48], [(13, 48)], 2, 1),
    # What the code gains from knowing stays baked in.
    "short loops": (lambda x: [ops.exp(x[:n]) for n in (4, 16)], [16], [], 2, 2),
    "whole and ragged vectors": (lambda x: [ops.exp(x[:n]) for n in (128, 129)], [129], [], 2, 2),
    "lengths of a row": (lambda x: [x[:, :n].sum(1) for n in (64, 128)], [3, 128], [], 2, 2),
    "depths": (lambda x: [x[:, :k] @ W[:k] for k in (40, 48)], [50, 48], [], 2, 2),
    "packed widths": (lambda x: [x @ random(48, n) for n in (64, 128)], [50, 48], [], 2, 2),
    "divisors": (lambda x: [(x[d] * 99).astype("int32") // d for d in (3, 7)], [8, 70], [], 2, 2),
}


@every_cpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_counts_and_values(name, device):
    function, declared, shapes, steps, kernels = CASES[name]
    graph = graph_of(function, x=declared)
    plan = plan_of(graph, device)
    assert (len(plan.steps), len(plan.kernels)) == (steps, kernels)
    check(graph, *({"x": random(*shape)} for shape in shapes or [declared]), device=device, rtol=1e-4, atol=1e-4)


def test_a_traced_loop_of_equal_steps_has_few_kernels():
    def recur(x, w):
        h, out = np.zeros(16, np.float32), np.zeros((100, 16), np.float32)
        for t in range(100):
            out[t] = h = np.tanh(h @ w + x[t])
        return out

    x, w = random(100, 16), random(16, 16) / 8
    assert_close(gk.jit(recur)(x, w), recur(x, w), atol=1e-4)
    plan = plan_of(trace(recur, (x, w), {}).graph)
    assert (len(plan.steps), len(plan.kernels)) == (125, 9)


def test_a_formula_is_worked_out_by_the_caller():
    _, (source,) = sources_of(graph_of(lambda x: halved(halved(halved(x))), x=["n", 48]))
    assert "// 2" not in source.text


def test_a_tuned_kernel_keeps_its_own_name_and_choices():
    graph = graph_of(lambda x: [x[:n] @ W for n in (33, 50, 200)], x=[200, 48])
    keys = [step.about.key for step in plan_of(graph).steps]
    alone = [plan_of(graph_of(lambda x, n=n: x[:n] @ W, x=[200, 48])).steps[0].about.key for n in (33, 50, 200)]
    assert keys == alone and len(set(keys)) == 3
    first, tuned, last = plan_for(graph, HOST, tuning=Tuning({keys[1]: {"rows": 2}})).plan.steps
    assert first.kernel == last.kernel != tuned.kernel
