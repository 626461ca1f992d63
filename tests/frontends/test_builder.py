import itertools

import numpy as np
import pytest
import torch

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.interpreter import interpret
from tests.support import assert_close, check, every_backend, f32, graph_of, random, run


def test_every_slice_of_a_symbolic_length_is_numpys():
    bounds = [None, 0, 1, 3, -1, -3, 2**63 - 1, -(2**63)]
    keys = [slice(*key) for key in itertools.product(bounds, bounds, [1, 2, -1, -3])]
    graph = graph_of(lambda x: [x[key] for key in keys], x=("int64", ["n"]))
    for x in map(np.arange, range(7)):
        assert [y.tolist() for y in interpret(graph, {"x": x}).values()] == [x[key].tolist() for key in keys]


@pytest.mark.parametrize(
    "key", [1, (..., -1), (None, 0, ..., None), (slice(1, None), np.int64(2), slice(None, None, -2))]
)
def test_basic_indexing(key):
    assert_close(run(lambda x: x[key], x := random(3, 4, 5)), x[key])


def test_unrelated_lengths_broadcast_at_run_time():
    graph = graph_of(lambda x, y: x + y, x=["a", "b"], y=["c", "d"])
    shapes = [((3, 40), (3, 40)), ((1, 40), (3, 1)), ((3, 1), (1, 40)), ((1, 1), (0, 5)), ((1, 1), (1, 1))]
    check(graph, *({"x": random(*x), "y": random(*y, seed=1)} for x, y in shapes))
    with pytest.raises(gk.GraphkilnError, match=r"'add' needs lengths that broadcast, but . is neither 1 nor"):
        gk.compile(graph)(random(2, 2), random(3, 2))


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (ops.gelu, torch.nn.functional.gelu),
        (lambda x: ops.gelu(x, approximate=True), torch.nn.GELU("tanh")),
        (ops.sigmoid, torch.sigmoid),
        (lambda x: ops.softmax(x, 1), torch.nn.Softmax(1)),
        (ops.log_softmax, torch.nn.LogSoftmax(-1)),
        (lambda x: ops.layer_norm(x, axis=(1, 2)), torch.nn.LayerNorm((5, 7), elementwise_affine=False)),
        (lambda x: ops.argmin(x, 1), lambda x: x.argmin(1)),
        (
            lambda x: ops.attention(x, -x, x, x[..., :5] > 0),
            lambda x: torch.nn.functional.scaled_dot_product_attention(x, -x, x, x[..., :5] > 0),
        ),
    ],
)
def test_composites_match_torch(ours, reference):
    assert_close(run(ours, x := random(4, 5, 7)), reference(torch.from_numpy(x)).numpy())


def test_a_long_concat():
    parts = [random(2, length) for length in range(70)]
    assert_close(run(lambda *parts: ops.concat(parts, 1), *parts), np.concatenate(parts, 1))


def test_lists_keep_their_kind():
    def function(x):
        return ops.where(x[0] > 0, [1.5, 2.5], [0.5, 0.5]), ops.attention(x, x, x, mask=[True, False])

    chosen, attended = run(function, f32([1, -1], [3, 4]))
    assert (chosen.tolist(), attended.tolist()) == ([1.5, 0.5], [[1, -1], [1, -1]])


def test_attention_broadcasts_its_values():
    assert run(lambda q, v: ops.attention(q, q, v, q[0, :3]), random(3, 4), random(2, 3, 5)).shape == (2, 3, 5)


@every_backend
def test_a_step_longer_than_any_axis(device):
    graph = graph_of(lambda x: (x[:: 2**63 - 1], x[:: -(2**63)]), x=["n", 2])
    assert [y.tolist() for y in check(graph, {"x": f32([1, 2], [3, 4])}, device=device)] == [[[1, 2]], [[3, 4]]]


@every_backend
def test_reversed_slices_of_flattened_views(device):
    def function(x):
        return [y.reshape(-1)[start::-1].cumsum(0) for y in (x[0].broadcast_to([4, 4]), x[:, :3]) for start in (6, 8)]

    assert run(function, np.arange(16).reshape(4, 4), device=device)[1].tolist() == [0, 3, 5, 6, 6, 9, 11, 12, 12]


def test_a_constant_is_copied():
    weight = f32(1, 2)
    graph = graph_of(lambda x: x * weight, x=[2])
    weight[:] = 0
    assert gk.compile(graph)(f32(1, 1)).tolist() == [1, 2]


def test_a_shape_may_be_a_formula():
    model = gk.compile(graph_of(lambda x, y: y.reshape(-1, 2).sum(1) + x, x=["n"], y=["2 * n"]))
    assert model(f32(1, 2), f32(1, 2, 3, 4)).tolist() == [4, 9]
    with pytest.raises(gk.GraphkilnError, match="axis 0 must be 4, as input 'x' has n = 2"):
        model(f32(1, 2), f32(1, 2, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x + i, r"add of float32\[2, 3\] and int64\[3\] needs operands of one dtype"),
        (lambda x, i: x @ x, "as rows on the right, not 3 and 2"),
        (lambda x, i: x + x.transpose(), "3 is neither 1 nor 2"),
        (lambda x, i: x.reshape(4, -1), "holds its 6 elements, not 4"),
        (lambda x, i: x.sum(2), "axis 2 is out of range for rank 2"),
        (lambda x, i: x[2], "slice .* at least 3 elements to read from, not of 2"),
        (lambda x, i: x[0, 0, 0], "too many indices"),
        (lambda x, i: x[i], "use `take`"),
        (lambda x, i: i * 0.5, "0.5 does not fit int64"),
        (lambda x, i: i.astype("uint8") + 300, "300 does not fit uint8"),
        (lambda x, i: i * [1, 2.5, 3], r"2.5 at \[1\] does not fit int64"),
        (lambda x, i: x + None, "None does not fit"),
        (lambda x, i: (x > 0) == 2, "2 does not fit bool"),
        (lambda x, i: x[:0].reshape(0, -1), "could be any length"),
        (lambda x, i: x.builder.input("z", "float32", "rows"), "must be a list"),
        (lambda x, i: ops.exp(i), "not defined for int64"),
        (lambda x, i: ops.take(x, x), "integer indices"),
        (lambda x, i: x.astype("complex64"), "complex64 is not supported"),
        (lambda x, i: x if x > 0 else i, "use `where`"),
        (lambda x, i: x + gk.Builder().constant(f32(1)), "not a tensor of this builder"),
        (lambda x, i: x + x.builder.input("x", "float32", []), "2 inputs or states are named 'x'"),
        (lambda x, i: x.builder.input("z", "float32", ["2 * n"]), "the length n, which is no axis of any input"),
        (lambda x, i: [], "no outputs"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        graph_of(function, x=[2, 3], i=("int64", [3]))


def test_an_empty_axis_can_be_resized_and_an_array_is_no_tensor():
    assert graph_of(lambda x: gk.ops.resize(x, size=[0, 8]), x=[1, 2, 0, 4]).outputs["y0"].shape == (1, 2, 0, 8)
    with pytest.raises(gk.GraphkilnError, match="must be a tensor"):
        gk.ops.conv(np.ones((1, 1, 3), "f"), np.ones((1, 1, 1), "f"))
