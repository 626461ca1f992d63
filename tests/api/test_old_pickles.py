"""Pickles that earlier releases wrote in mid-use carry on with the right values. They never change.

Each model below ran the first `BEFORE` of its steps and was then pickled: the predictor by commit c64b8fd, and the
others by 6908c70. The expected values come from NumPy or the interpreter, over all the steps.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.interpreter import interpret
from tests.support import assert_close, f32, graph_of, parsed

FIXTURES = Path(__file__).parents[1] / "fixtures"
BEFORE = 3


def unpickled(name):
    return pickle.loads(lzma.decompress((FIXTURES / f"{name}.pickle.xz").read_bytes()))


def wave(*shape, phase=0):
    """Values that depend on no library's random numbers."""
    return np.sin(np.arange(np.prod(shape)) * 1.7 + phase).astype(np.float32).reshape(shape)


def decoder():
    """A cache that grows, and a total of a fixed size."""
    proto = parsed("""m (float[1, n, 4] x, float[1, past, 4] cache, float[1, 1, 4] total)
        => (float[] y, float[] keys, float[] new_total) <int64[1] time = {1}> {
        keys = Concat <axis = 1> (cache, x)
        transposed = Transpose <perm = [0, 2, 1]> (keys)
        scores = MatMul(x, transposed)
        weights = Softmax(scores)
        attended = MatMul(weights, keys)
        added = ReduceSum(x, time)
        new_total = Add(total, added)
        y = Add(attended, new_total) }""")
    steps = [{"x": wave(1, n, 4, phase=n)} for n in (3, 1, 2, 1, 70, 2)]
    return proto, {"state": {"cache": "keys", "total": "new_total"}}, steps


def codec():
    """Convs that look ahead, one of them strided, and attention over a window."""

    def layers(x):
        x = ops.tanh(ops.conv(x, wave(4, 4, 5) / 2, padding=2))
        x = ops.conv(x, wave(4, 4, 3, phase=1) / 2, stride=2, padding=1).swapaxes(1, 2)
        positions = x.builder.arange(x.shape[1])
        distance = positions[:, None] - positions[None]
        x = x + ops.attention(x, x, x, mask=(distance >= 0) & (distance < 5))
        return ops.conv(x.swapaxes(1, 2), wave(2, 4, 3, phase=2), padding=1)

    steps = [{"x": wave(1, 4, n, phase=n)} for n in (150, 2, 9, 1, 12, 0, 7)]
    return graph_of(layers, x=[1, 4, "t"]), {"stream": {"x": 2}}, steps


def table():
    """A state that is written in place."""

    def write_row(x, row):
        rows = x.builder.state("rows", np.zeros((6, 4), np.float32), in_place=True)
        x.builder.update(rows, written := ops.scatter(rows, x, row))
        return written * 2

    steps = [{"x": wave(4, phase=step), "row": row} for step, row in enumerate((4, 0, 2, 5, 0))]
    return graph_of(write_row, x=[4], row=("int64", [])), {}, steps


def noise():
    graph = graph_of(lambda x: (x + ops.random_uniform(x), ops.random_normal(x, seed=7)), x=[5])
    return graph, {}, [{"x": wave(5, phase=step)} for step in range(5)]


def cases():
    """It is compiled for each value of `axis`, and its state goes from one case to the other."""
    proto = parsed("""m (float[1, 3] x, int64[1] axis, float[past, 3] rows) => (float[] y, float[] all_rows) {
        all_rows = Concat <axis = 0> (rows, x)
        y = ReduceSum <keepdims = 0> (all_rows, axis) }""")
    steps = [{"x": wave(1, 3, phase=step), "axis": np.array([axis])} for step, axis in enumerate((0, 1, 0, 1, 0, 0))]
    return proto, {"state": {"rows": "all_rows"}}, steps


def test_a_cache_and_a_fixed_state_carry_on():
    model, (_, _, steps) = unpickled("v2.decoder"), decoder()
    for number in range(BEFORE, len(steps)):
        x, keys = steps[number]["x"], np.concatenate([step["x"] for step in steps[: number + 1]], 1)
        weights = np.exp(x @ keys.swapaxes(1, 2))
        assert_close(model(x), weights / weights.sum(2, keepdims=True) @ keys + keys.sum(1))


def test_a_stream_carries_on_to_its_flush():
    model, (graph, _, steps) = unpickled("v2.codec"), codec()
    whole = interpret(graph, {"x": np.concatenate([step["x"] for step in steps], 2)})["y0"]
    given = 78  # The positions of output that had come before the pickle.
    pieces = [model.run(step)["y0"] for step in steps[BEFORE:]]
    rest = model.session.shared.flush()["y0"]
    assert rest.size
    assert_close(np.concatenate([*pieces, rest], 2), whole[..., given:])


def test_a_stream_can_be_flushed_at_once():
    model, (graph, _, steps) = unpickled("v2.codec"), codec()
    whole = interpret(graph, {"x": np.concatenate([step["x"] for step in steps[:BEFORE]], 2)})["y0"]
    assert_close(model.session.shared.flush()["y0"], whole[..., 78:])


@pytest.mark.parametrize("make", [table, noise])
def test_a_builders_state_and_the_random_numbers_carry_on(make):
    model, (graph, _, steps), state = unpickled(f"v2.{make.__name__}"), make(), {}
    expected = [interpret(graph, step, state) for step in steps]
    for step, outputs in zip(steps[BEFORE:], expected[BEFORE:], strict=True):
        actual = model.run(step)
        for name, value in outputs.items():
            assert_close(actual[name], value)


def test_a_model_with_cases_carries_its_state_from_one_to_another():
    model, (_, _, steps) = unpickled("v2.cases"), cases()
    for number in range(BEFORE, len(steps)):
        rows = np.concatenate([step["x"] for step in steps[: number + 1]])
        assert_close(model.run(steps[number])["y"], rows.sum(steps[number]["axis"].item()))


def test_a_predictor_opens_under_the_name_of_its_first_module():
    """It has y = relu(x @ [[1, -2], [3, 4]]), and one thread."""
    assert b"graphkiln.predictor" in lzma.decompress((FIXTURES / "v1.predictor.pickle.xz").read_bytes())
    predictor = unpickled("v1.predictor")
    batch = predictor({"x": f32([1, 0], [2, 1]), "id": np.array([7, 8])})
    assert (type(predictor), predictor.threads) == (gk.Predictor, 1)
    assert (batch["y"].tolist(), batch["id"].tolist()) == ([[1, 0], [5, 0]], [7, 8])
