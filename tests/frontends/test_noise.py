"""The random ops. Every seed is fixed, so each statistical bound either always holds or never does."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.onnx import noise
from graphkiln.ir.interpreter import interpret
from tests.frontends.single_op import Single
from tests.support import check, compile_for, every_backend, graph_of

N = 100_000
BLANK = np.zeros(N, "f")
NORMAL = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)


def assert_uniform(samples):
    """The Kolmogorov-Smirnov test, at the level of 0.001."""
    assert abs(np.sort(samples, None) - (np.arange(samples.size) + 0.5) / samples.size).max() < 1.95 / samples.size**0.5


def both(x):
    return ops.random_uniform(x), ops.random_normal(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(dtype):
    uniform, normal = interpret(graph_of(both, x=(dtype, ["n"])), {"x": BLANK.astype(dtype)}).values()
    assert uniform.dtype == normal.dtype == dtype
    assert 0 <= uniform.min() < uniform.max() < 1
    assert 4 < abs(normal).max() < 6
    assert_uniform(uniform)
    assert_uniform(NORMAL(normal))


def test_ops_runs_seeds_and_neighbours_are_independent():
    graph = graph_of(lambda x: [*both(x), *both(x), ops.random_normal(x, seed=1), ops.random_normal(x, seed=2)], x=[N])
    states = [{"graphkiln.random": np.array(key, np.uint64)} for key in (0, 1, 2, 1 << 32, 1 << 63)]
    draws = [y for state in states for y in interpret(graph, {"x": BLANK}, state).values()]
    assert states[1] == {"graphkiln.random": 2}
    correlations = np.corrcoef([*draws, *(np.roll(y, 1) for y in draws)])
    assert abs(correlations - np.eye(len(correlations))).max() < 4.5 / N**0.5


def test_a_seed_fixes_the_stream_whatever_else_is_drawn():
    alone = graph_of(lambda x: ops.random_normal(x, seed=5), x=[N])
    second = graph_of(lambda x: [ops.random_normal(x), ops.random_normal(x, seed=5.0)], x=[N])
    np.testing.assert_array_equal(interpret(alone, {"x": BLANK})["y0"], interpret(second, {"x": BLANK})["y1"])


@every_backend
def test_every_back_end_draws_the_same_and_a_reset_repeats_it(device):
    graph, feeds = graph_of(both, x=["n", 7]), {"x": np.zeros((5, 7), "f")}
    check(graph, feeds, feeds, device=device)
    runner = compile_for(device, graph).runner()
    first, second = (runner.run(feeds)["y0"] for _ in range(2))
    runner.reset()
    assert (first != second).all()
    assert runner.run(feeds)["y0"].tolist() == first.tolist() == interpret(graph, feeds)["y0"].tolist()


ONNX = {
    "RandomUniform": (Single("RandomUniform", shape=[4, N // 4], low=-1.0, high=3.0), lambda y: (y + 1) / 4),
    "RandomUniformLike": (Single("RandomUniformLike", BLANK.astype("i"), dtype=TensorProto.DOUBLE), lambda y: y),
    "RandomNormal": (Single("RandomNormal", shape=[N], mean=2.0, scale=3.0, seed=0.5), lambda y: NORMAL((y - 2) / 3)),
    "RandomNormalLike": (Single("RandomNormalLike", BLANK), NORMAL),
}


@pytest.mark.parametrize("op", sorted(set(noise.CONVERTERS) - {"Bernoulli", "Dropout", "Multinomial"}))
def test_onnx_distributions(op):
    single, to_uniform = ONNX[op]
    (y,), (theirs,) = single.interpreted(), single.expected()
    assert (y.dtype, y.shape) == (theirs.dtype, theirs.shape)
    assert_uniform(to_uniform(y))


def test_bernoulli():
    (y,) = Single("Bernoulli", BLANK[:, None] + np.float32([0, 0.3, 1]), dtype=TensorProto.BOOL).interpreted()
    assert y.dtype == bool
    assert y.mean(0).tolist() == [0, pytest.approx(0.3, abs=0.005), 1]


def test_integers_are_refused():
    with pytest.raises(gk.GraphkilnError, match="must be floats, not int32"):
        graph_of(ops.random_normal, x=("int32", [2]))
