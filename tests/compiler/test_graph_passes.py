import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.pipeline import optimize
from graphkiln.ir.ops import LEAVES
from tests.support import f32, graph_of, random, run


def ops_left(function, **inputs):
    return [node.op.value for node in optimize(graph_of(function, **inputs)).nodes if node.op not in LEAVES]


def test_constants_fold_unless_they_grow():
    def function(x):
        column = x.builder.constant(random(50, 1))
        return x * ops.exp(column + 1), x + column * column.transpose(), x + x.builder.arange(50).astype("float32")

    assert ops_left(function, x=[50]) == ["mul", "mul", "add", "iota", "cast", "add"]


def test_state_is_never_folded():
    assert ops_left(lambda x: x.builder.state("s", f32(1)) + 1, x=[]) == ["add"]


def test_duplicates_merge_but_look_alikes_do_not():
    assert ops_left(lambda x: ops.exp(x * 2) + ops.exp(x * 2), x=[4]) == ["mul", "exp", "add"]
    assert ops_left(lambda x: (x * 0.0, x * -0.0, x.sum(0, True), x.sum(1, True)), x=[4, 4]) == [
        "mul",
        "mul",
        "reduce",
        "reduce",
    ]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: 1 * x / 1 - 0, []),
        (lambda x: x + 0, ["add"]),
        (lambda x: x.transpose().transpose(), []),
        (lambda x: x.reshape(-1).reshape(2, -1, 2), ["reshape"]),
        (lambda x: x**2, ["mul"]),
        (lambda x: ops.take(x, 3, axis=1), ["slice", "reshape"]),
        (lambda x: ops.concat([x, -x], 1)[:, 4:], ["neg"]),
        (lambda x: ops.exp(x)[:, :0], ["broadcast"]),
    ],
)
def test_simplification(function, left):
    assert ops_left(function, x=["n", 4]) == left


@pytest.mark.parametrize("exponent", [1, 2, 3, -1, 0.5])
def test_expanded_powers_keep_the_special_values(exponent):
    x = f32(0, -0.0, 1.5, -1.5, np.inf, -np.inf, np.nan)
    with np.errstate(divide="ignore"):
        assert (np.signbit(run(lambda x: x**exponent, x)[:2]) == np.signbit(np.float_power(x[:2], exponent))).all()


class TestAttention:
    QKV = dict.fromkeys("qkv", ("float32", ["b", "n", 8]))

    def test_is_found_and_its_factors_move_to_the_scores(self):
        def exported(q, k, v):
            weights = ops.softmax((q * 0.5) @ (k.swapaxes(1, 2) * 0.25))
            return ops.where(ops.isnan(weights), 0, weights) @ v

        assert ops_left(exported, **self.QKV) == ["permute", "matmul", "mul", "mul", "attention"]

    def test_is_left_alone_if_the_weights_are_wanted(self):
        assert "attention" not in ops_left(
            lambda q, k, v: ((p := ops.softmax(q @ k.swapaxes(1, 2))) @ v, p), **self.QKV
        )

    def test_a_factor_that_keeps_the_product_in_range_stays(self):
        huge = np.full((2, 2), 1e25, "f")
        assert np.isfinite(run(lambda q, k: ops.softmax((q * 1e-25) @ (k * 1e-25)) @ k, huge, huge)).all()


def test_names_survive_the_passes():
    builder = gk.Builder()
    x = builder.input("x", "float32", [4])
    with builder.scope("square"):
        y = builder.name("first", x**2) + builder.name("second", x**2)
    graph = optimize(builder.build({"y": y}))
    assert graph.names["first"] is graph.names["second"]
    assert graph.names["first"].origin == "square"
