"""What a stream reads is proved for every length and all data: far patterns, long tables, wide pools and masks."""

import itertools

import numpy as np
import pytest
from onnx import helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.stateful.streams import stream_inputs
from graphkiln.compiler.stateful.timeline import ENDLESS, Timeline
from graphkiln.ir import dims
from graphkiln.ir.dims.inequalities import upper_bound
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.streaming import FINAL
from tests.support import assert_close, graph_of, onnx_model, random

LEAST = float(np.finfo("f").min)


def random_formula(rng, leaves, depth=3):
    if depth == 0:
        return leaves[rng.integers(len(leaves))] * int(rng.integers(-1, 4)) + int(rng.integers(-30, 30))
    a, b, n = random_formula(rng, leaves, depth - 1), random_formula(rng, leaves, depth - 1), int(rng.integers(2, 6))
    return [a + b, a - b, a // n, a % n, dims.minimum(a, b), dims.maximum(a, b)][rng.integers(6)]


def test_formulas_of_the_length_are_analysed_exactly():
    time = Timeline(dims.Symbol("t"))
    for seed in range(60):
        formula = random_formula(np.random.default_rng(seed), [time.length])
        values = np.array([Sizes({"t": length})(formula) for length in range(1500)])
        last_negative = max(np.flatnonzero(values < 0), default=-1)
        assert min(time.reaches(formula, 0), ENDLESS) == (ENDLESS if last_negative > 1200 else last_negative + 1)
        assert time.greatest(formula) == (None if values[900:].max() > values[:900].max() else values.max())


def test_a_bound_under_conditions_always_holds():
    leaves = i, j = dims.symbol("i"), dims.symbol("j")
    for seed in range(60):
        rng = np.random.default_rng(seed)
        objective, condition = random_formula(rng, leaves, 2), random_formula(rng, leaves, 2)
        points = (Sizes({"i": a, "j": b}) for a, b in itertools.product(range(16), repeat=2))
        greatest = max((at(objective) for at in points if at(condition) >= 0), default=-np.inf)
        assert greatest <= upper_bound(objective, (15 - i, 15 - j, condition)) < np.inf


def pieces_of(model, feeds, size, axis):
    runner, (length,) = model.runner(), {x.shape[axis] for x in feeds.values()}
    chunks = (
        {name: x.take(range(at, min(at + size, length)), axis) for name, x in feeds.items()}
        for at in range(0, length, size)
    )
    return [x for outputs in (*map(runner.run, chunks), runner.flush()) for x in outputs.values()]


def attend(x, seen, fill=-np.inf):
    return ops.softmax(x @ x.transpose(0, 2, 1) + ops.where(seen, 0.0, fill), -1) @ x


def back(x):
    """How far each key lies before each query."""
    at = x.builder.arange(x.shape[1])
    return at[:, None] - at


def test_a_causal_mask_with_a_padding_input():
    graph = graph_of(
        lambda x, pad: ops.attention(x, x, x, mask=(back(x) >= 0) & ~pad[:, None]),
        x=["batch", "time", 8],
        pad=("bool", ["batch", "time"]),
    )
    model, feeds = gk.compile(graph, stream={"x": 1, "pad": 1}), {"x": random(2, 12, 8), "pad": random(2, 12) > 0.3}
    pieces = pieces_of(model, feeds, 3, 1)
    assert (model.delay, [piece.shape[1] for piece in pieces]) == (0, [3, 3, 3, 3, 0])
    assert_close(np.concatenate(pieces, 1), interpret(graph, feeds)["y0"])


@pytest.mark.parametrize(
    "seen", [lambda d: (d >= 0) & ((d < 64) | (d == 2000)), lambda d: (d >= 0) & (d < 1500)], ids=["far", "wide"]
)
def test_a_mask_that_looks_far_back(seen):
    graph, feeds = graph_of(lambda x: attend(x, seen(back(x))), x=[1, "time", 4]), {"x": random(1, 2100, 4)}
    pieces = pieces_of(gk.compile(graph, stream={"x": 1}), feeds, 100, 1)
    assert_close(np.concatenate(pieces, 1), interpret(graph, feeds)["y0"], atol=1e-4)


def test_a_finite_mask_serves_if_the_scores_are_bounded():
    def block(x):
        x = ops.layer_norm(x, random(8), random(8)) @ random(8, 8)
        return attend(x, back(x) >= 0, -1e9)

    graph, feeds = graph_of(block, x=[1, "time", 8]), {"x": random(1, 12, 8) * 1e6}
    pieces = pieces_of(gk.compile(graph, stream={"x": 1}), feeds, 5, 1)
    assert_close(np.concatenate(pieces, 1), interpret(graph, feeds)["y0"], rtol=1e-3, atol=1e-3)


def floats(x, dtype="float32"):
    return x.builder.arange(x.shape[1]).astype(dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: floats(x, "float64") * 0.7,
        lambda x: floats(x) * 0.7 - 0.1,
        lambda x: floats(x) * 0.1 * 0.7 * 10,
        lambda x: ops.floor(floats(x) * (-1 / 7)),
        lambda x: 100 - floats(x) * (1 / 7),
        lambda x: floats(x) * 1_000_003,
        lambda x: floats(x) / 0.7,
        lambda x: (floats(x) - 50) / 7 + 0.5,
        lambda x: (floats(x) + 0.5) * (1 / 7) - 0.5,
    ],
)
def test_the_whole_part_of_a_float_is_that_of_the_whole_run(function):
    graph = graph_of(lambda x: x + function(x).astype("int64"), x=("int64", [1, "time"]))
    feeds = {"x": np.zeros((1, 3000), np.int64)}
    streamed = interpret(stream_inputs(graph, {"x": 1}), feeds | {FINAL: np.zeros(1, np.int64)}, {})
    np.testing.assert_array_equal(streamed["y0"], interpret(graph, feeds)["y0"])


def far_table(x):
    table = np.tri(3000, dtype=bool)
    table[2500, 2990] = True
    return attend(x, x.builder.constant(table)[: x.shape[1], : x.shape[1]])


@pytest.mark.parametrize(
    ("function", "delay"),
    [
        (far_table, 2990),  # It waits once, for that key.
        (lambda x: attend(x, (back(x) >= 0) | (back(x) == -3000)), 3000),
        (lambda x: attend(x, (back(x) >= 0) & (back(x) < 5000), LEAST), 0),
        (lambda x: ops.max_pool(x.transpose(0, 2, 1), 10_007), 0),
        (lambda x: ops.avg_pool(x.transpose(0, 2, 1), 41, stride=1, padding=20, count_include_pad=False), 20),
        (lambda x: x[:, ::20_011][:, ::3], 0),
        (lambda x: x[:, :9000] * 2, 0),
        (lambda x: ops.take(x, (floats(x) / 3).astype("int64"), axis=1), 0),
        (lambda x: ops.take(x, (floats(x) * (x.builder.constant(2, "float32") / 3)).astype("int64"), axis=1), 0),
        (lambda x: ops.take(x, ((floats(x[:, 299::300]) + 0.5) * 300 - 0.5).astype("int64"), axis=1), 0),
        (
            lambda x: ops.take(
                x, (x.builder.arange(x.shape[1] * 3).astype("float32") * (1 / 3)).astype("int64"), axis=1
            ),
            0,
        ),
        (lambda x: ops.resize(x.transpose(0, 2, 1), scale=2.0, mode="linear", coordinates="pytorch_half_pixel"), 1),
    ],
)
def test_the_delay(function, delay):
    assert stream_inputs(graph_of(function, x=["batch", "time", 2]), {"x": 1}).streaming.delay == delay


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / x.shape[1], "depend on the length"),
        (lambda x: x[:, :, x.shape[1] % 2 :][:, :, :1], "cannot stream"),
        (lambda x: x[:, : x.shape[1] % 9000], "fewer positions"),
        (lambda x: attend(x, back(x) >= 0, -1e4), "finite fill"),
        (lambda x: attend(x, (back(x) >= 0) & (x[:, None, :, 0] > 0), LEAST), "whole row"),
        (lambda x: attend(x, (back(x) >= 0) | (x[:, None, :, 0] > 5)), "any later position"),
        (lambda x: x + ops.random_normal(x), "cannot stream"),
        (lambda x: attend(x, back(x).astype("int32") * 2**24 * 4 >= 0), "any later position"),  # It wraps.
        (lambda x: attend(x, (back(x) * 2**24 * 4).astype("int32") >= 0), "any later position"),
        (lambda x: attend(x, (at := floats(x) + 2**24)[:, None] >= at), "any later position"),  # It rounds.
        (lambda x: attend(x, (back(x) >= 0) | ~(ops.tanh(ops.sqrt(x[:, None, :, 0])) <= 2)), "any later position"),
    ],
)
def test_what_cannot_be_proved_is_refused(function, reason):
    with pytest.raises(gk.GraphkilnError, match=reason):
        gk.compile(graph_of(function, x=["batch", "time", 2]), stream={"x": 1})


def test_a_position_table_streams_to_its_end_and_no_further():
    table, x = random(1, 20_000, 2), random(1, 20_000, 2)
    nodes = [
        helper.make_node("Shape", ["x"], ["length"], start=1, end=2),
        helper.make_node("Slice", ["table", "zero", "length", "one"], ["rows"]),
        helper.make_node("Add", ["x", "rows"], ["y"], "add"),
    ]
    constants = {"table": table, "zero": np.int64([0]), "one": np.int64([1])}
    model = gk.compile(onnx_model(nodes, {"x": ("float32", [1, "time", 2])}, ["y"], constants), stream={"x": 1})
    runner = model.runner()
    assert model.delay == 0
    assert_close(runner.run({"x": x[:, :19_000]})["y"], (x + table)[:, :19_000])
    with pytest.raises(gk.GraphkilnError, match=r"'add' needs .* at most 20000"):
        runner.run({"x": x[:, :1001]})
    assert_close(runner.run({"x": x[:, 19_000:]})["y"], (x + table)[:, 19_000:])


@pytest.mark.parametrize(("op", "size"), [("AveragePool", 17), ("MaxPool", 9001)])
def test_a_wide_pool(op, size):
    pool = helper.make_node(op, ["x"], ["y"], kernel_shape=[size], strides=[size])
    model = gk.compile(onnx_model([pool], {"x": ("float32", [1, 1, "time"])}, ["y"], {}), stream={"x": 2})
    x, fold = random(1, 1, 4 * size), np.mean if op == "AveragePool" else np.max
    pieces = pieces_of(model, {"x": x}, size + 3, 2)
    assert [piece.shape[2] for piece in pieces] == [1, 1, 1, 1, 0]
    assert_close(np.concatenate(pieces, 2), fold(x.reshape(1, 1, 4, size), 3))


def test_noise_is_that_of_whole_runs():
    graph, x = graph_of(lambda x: x + ops.random_normal(x), x=[1, "time", 2]), random(1, 9, 2)
    whole, runner = gk.compile(graph).runner(seed=5), gk.compile(graph, stream={"x": 1}).runner(seed=5)
    for _ in range(2):
        pieces = [*(runner.run({"x": chunk}) for chunk in np.split(x, 3, 1)), runner.flush()]
        assert_close(np.concatenate([piece["y0"] for piece in pieces], 1), whole.run({"x": x})["y0"])


def test_iterate_cuts_every_output_that_has_time():
    def outputs(x, other):
        h = ops.conv(x, random(4, 4, 3), padding=1)
        return h + 1, h.transpose(0, 2, 1), ops.max_pool(h, 5), x * 2, x.sum(2), other + 1

    graph, feeds = graph_of(outputs, x=[1, 4, "time"], other=["n"]), {"x": random(1, 4, 1003), "other": random(7)}
    pieces, whole = list(gk.compile(graph, stream={"y0": -1}).iterate(feeds, size=32)), interpret(graph, feeds)
    for name, axis in {"y0": 2, "y1": 1, "y2": 2, "y3": 2}.items():
        assert_close(np.concatenate([piece[name] for piece in pieces], axis), whole[name], atol=1e-4)
    for piece, name in itertools.product(pieces, ("y4", "y5")):
        assert_close(piece[name], whole[name], atol=1e-3)


@pytest.mark.parametrize(("mode", "scale"), [("linear", 1.5), ("nearest", 1.5), ("nearest", 0.5)])
def test_an_exported_resize_by_a_fraction(mode, scale):
    import torch

    module, x = torch.nn.Upsample(scale_factor=scale, mode=mode), torch.from_numpy(random(1, 2, 61))
    program = torch.export.export(module, (x,), dynamic_shapes=[{2: torch.export.Dim.AUTO}])
    pieces = pieces_of(gk.compile(program, stream={"input": 2}), {"input": x.numpy()}, 7, 2)
    assert_close(np.concatenate(pieces, 2), module(x).numpy(), atol=1e-4)
