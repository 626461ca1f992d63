"""`stream=`: chunks and pieces, joined, equal what the interpreter makes of the whole signal."""

import os
import pickle

import numpy as np
import pytest
from onnx import helper

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import Workload, relative_error
from graphkiln import ops
from graphkiln.compiler.stateful.applying import apply_options
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan.options import Options
from graphkiln.ir.verify import verify
from tests.support import HOST, assert_close, compile_for, every_backend, graph_of, onnx_model, random

CHANNELS = 4


def weights(rng, *shape):
    return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f")


def conv(x, rng):
    taps, stride, dilation = (int(rng.choice(n)) for n in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
    span, groups = (taps - 1) * dilation, int(rng.choice([1, 1, CHANNELS]))
    before = int(rng.integers(span + 1))
    w, bias = weights(rng, CHANNELS, CHANNELS // groups, taps), weights(rng, CHANNELS, 1)[:, 0]
    return ops.conv(x, w, bias, stride=stride, dilation=dilation, groups=groups, padding=[(before, span - before)])


def transposed(x, rng):
    stride, extra = int(rng.integers(1, 4)), int(rng.integers(4))
    w, bias = weights(rng, CHANNELS, CHANNELS, stride + extra), weights(rng, CHANNELS, 1)[:, 0]
    return ops.conv_transpose(
        x, w, bias, stride=stride, padding=[(extra // 2, int(rng.integers(extra - extra // 2 + 1)))]
    )


def padded(x, rng):
    return ops.pad(
        x, [tuple(rng.integers(4, size=2).tolist())], mode=rng.choice(["constant", "edge", "reflect"]), value=0.5
    )


def pooled(x, rng):
    pool = ops.max_pool if rng.random() < 0.5 else ops.avg_pool
    return pool(x, 3, stride=int(rng.integers(1, 3)), padding=int(rng.integers(2)))


def residual(x, rng):
    return x + ops.conv(ops.tanh(x), weights(rng, CHANNELS, CHANNELS, 3), dilation=2, padding=2)


def joined(x, rng):
    later = ops.conv(x, weights(rng, 2, CHANNELS, 5), padding=2)
    return ops.concat([x[:, :2], later], 1)


def attention(x, rng, window=5):
    rows, at = x.transpose(0, 2, 1), x.builder.arange(x.shape[2])
    seen = (at[:, None] >= at) & (at[:, None] - at < window) if window else at[:, None] >= at
    scores = ops.where(seen, (rows @ weights(rng, CHANNELS, CHANNELS)) @ x, -np.inf)
    return (ops.softmax(scores, -1) @ rows).transpose(0, 2, 1)


LAYERS = {
    **{layer.__name__: layer for layer in (conv, transposed, padded, pooled, residual, joined, attention)},
    "causal": lambda x, rng: attention(x, rng, None),
    "sliced": lambda x, rng: x[:, :, int(rng.integers(3)) : -int(rng.integers(1, 3))],
    "thinned": lambda x, rng: x[:, :, ::2],
    "summed": lambda x, rng: x.cumsum(2) * 0.2,
    "positions": lambda x, rng: x + ops.sin(x.builder.arange(x.shape[2]).astype("float32")),
    "first position": lambda x, rng: x + (x.builder.arange(x.shape[2])[:1] + 1).astype("float32"),
    "normed": lambda x, rng: x / ops.sqrt((x * x).mean(1, keepdims=True) + 0.1),
}


def stack(seed, names=None):
    rng = np.random.default_rng(seed)
    names = names or rng.choice(list(LAYERS), int(rng.integers(2, 5))).tolist()

    def apply(x):
        for name in names:
            x = LAYERS[name](x, rng)
        return x

    return graph_of(apply, x=["batch", CHANNELS, "time"])


def in_chunks(runner, name, signal, axis, seed=0, out_axis=None):
    """Some chunks are empty, and many have one position."""
    cuts = np.cumsum(np.random.default_rng(seed).choice([0, 1, 1, 2, 3, 7, 20], signal.shape[axis]))
    chunks = np.split(signal, cuts[cuts <= signal.shape[axis]], axis)
    pieces = [*(runner.run({name: chunk}) for chunk in chunks), runner.flush()]
    return np.concatenate([x for piece in pieces for x in piece.values()], axis if out_axis is None else out_axis)


def check_stream(source, signal, whole, axis=2, out_axis=None, device=HOST, **options):
    runner = compile_for(device, source, 2, stream={"x": axis}, **options).runner()
    for seed in range(1 if device.gpu else 2):  # A flush leaves the runner ready for another stream.
        assert_close(in_chunks(runner, "x", signal, axis, seed, out_axis), whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(name):
    graph, x = stack(1, [name]), random(2, CHANNELS, 150)
    check_stream(graph, x, interpret(graph, {"x": x})["y0"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("STACKS", 40))))
def test_random_stacks(seed):
    graph, x = stack(seed), random(1 + seed % 2, CHANNELS, 120 + seed % 7)
    verify(apply_options(graph, Options(stream={"x": 2}).settled()))
    check_stream(graph, x, interpret(graph, {"x": x})["y0"])


@every_backend
def test_on_each_back_end(device):
    graph, x = stack(0, ["residual", "attention", "transposed"]), random(1, CHANNELS, 14)
    check_stream(graph, x, interpret(graph, {"x": x})["y0"], device=device)


def test_the_first_position_is_kept_for_all_the_later_ones():
    x = random(1, CHANNELS, 40)
    check_stream(graph_of(lambda x: x - x[:, :, :1], x=[1, CHANNELS, "time"]), x, x - x[:, :, :1])


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_signal_that_ends_within_the_delay(length):
    graph, x = stack(0, ["residual", "residual"]), random(1, CHANNELS, length)
    check_stream(graph, x, interpret(graph, {"x": x})["y0"])


def node(op, *inputs, **attrs):
    return helper.make_node(op, inputs, ["y"], "layer", **attrs)


ONNX_LAYERS = {  # A node, its constants, the input's shape, and the time axes of the input and the output.
    "lstm": (
        node("LSTM", "x", "w", "r", hidden_size=3),
        {"w": random(1, 12, 4), "r": random(1, 12, 3)},
        [40, 2, 4],
        0,
        0,
    ),
    "gru": (node("GRU", "x", "w", "r", hidden_size=3), {"w": random(1, 9, 4), "r": random(1, 9, 3)}, [40, 2, 4], 0, 0),
    "nearest": (node("Resize", "x", "", "s"), {"s": np.float32([1, 1, 3])}, [1, 2, 40], 2, 2),
    "linear": (node("Resize", "x", "", "s", mode="linear"), {"s": np.float32([1, 1, 2])}, [1, 2, 40], 2, 2),
    "stft": (node("STFT", "x", "hop", "w"), {"hop": 4, "w": np.hanning(16).astype("f")}, [1, 90, 1], 1, 1),
}


@pytest.mark.parametrize("name", ONNX_LAYERS)
def test_onnx_ops(name):
    layer, constants, shape, axis, out_axis = ONNX_LAYERS[name]
    declared = ["time" if each == axis else length for each, length in enumerate(shape)]
    model, x = onnx_model([layer], {"x": ("float32", declared)}, ["y"], constants), random(*shape)
    check_stream(model, x, interpret(import_model(model), {"x": x})["y"], axis, out_axis)


def test_the_delay_is_reported_and_output_comes_as_soon_as_it_can():
    model = gk.compile(stack(0, ["residual", "joined"]), stream={"x": -1})
    runner = model.runner()
    assert model.delay == 4
    assert [runner.run({"x": random(1, CHANNELS, n)})["y0"].shape[2] for n in (3, 2, 0, 5)] == [0, 1, 0, 5]
    assert runner.flush()["y0"].shape[2] == 4


def test_a_window_bounds_the_cache():
    runner = gk.compile(stack(0, ["attention"]), stream={"x": 2}).runner()
    for _ in range(300):
        runner.run({"x": random(1, CHANNELS, 3)})
    assert max(max(value.shape, default=0) for value in runner.state().values() if value.size) <= 64


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(2, keepdims=True), "reduces over time"),
        (lambda x: x[:, :, ::-1], "reverses time"),
        (lambda x: ops.pad(x, [2], mode="wrap"), "read the end"),
        (lambda x: ops.softmax(x.transpose(0, 2, 1) @ x, -1) @ x.transpose(0, 2, 1), "causal mask"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(function, reason):
    def named(x):
        with x.builder.scope("culprit"):
            return function(x)

    with pytest.raises(gk.GraphkilnError, match="culprit") as refusal:
        gk.compile(graph_of(named, x=[1, CHANNELS, "time"]), stream={"x": 2})
    assert reason in str(refusal.value)


@pytest.mark.parametrize(
    ("stream", "message"),
    [({"y": 2}, "no input or output named 'y'"), ({"x": 3}, "no axis 3"), ({"x": 1}, "fixed at 4"), ("x", "must map")],
)
def test_a_wrong_argument(stream, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.compile(stack(0, ["conv"]), stream=stream)


def test_a_stream_goes_on_in_a_fork_a_pickle_and_under_a_scope(tmp_path):
    graph, x = stack(0, ["residual", "attention"]), random(1, CHANNELS, 30)
    whole = interpret(graph, {"x": x})["y0"]
    gk.compile(graph, stream={"x": 2}).save(tmp_path / "m.kiln")
    model = gk.load(tmp_path / "m.kiln")
    start, runner = model(x[..., :12]), model.runner()
    runner.run({"x": x[..., :12]})
    others = pickle.loads(pickle.dumps(model)), runner.fork(), runner, model
    assert model.profile({"x": x[..., 12:]}).total_ms > 0
    with model.scope():
        for each in others:
            assert_close(np.concatenate([start, each.run({"x": x[..., 12:]})["y0"]], 2), whole[..., :-2], atol=1e-4)


def voice():
    """A norm over time, which needs the whole input, and then convs."""
    rng = np.random.default_rng(0)

    def apply(x):
        x = x - x.mean(2, keepdims=True)
        return residual(ops.conv_transpose(residual(x, rng), weights(rng, 4, 4, 8), stride=4, padding=2), rng)

    return graph_of(apply, x=[1, CHANNELS, "time"])


@every_backend
def test_an_output_comes_in_pieces(device):
    model, feeds = compile_for(device, voice(), stream={"y0": -1}), {"x": random(1, CHANNELS, 50)}
    for size in (32, 1000):
        pieces = [piece["y0"] for piece in model.iterate(feeds, size)]
        assert_close(np.concatenate(pieces, -1), interpret(voice(), feeds)["y0"], atol=1e-4)
        assert len(pieces) == 1 if size > 200 else all(16 <= piece.shape[-1] <= 48 for piece in pieces)


def test_iterate_needs_a_streamed_output():
    with pytest.raises(gk.GraphkilnError, match="`stream` on an output"):
        gk.compile(voice()).iterate({"x": random(1, CHANNELS, 5)})


@pytest.mark.models
def test_piper_in_pieces_has_the_noise_of_a_whole_run():
    model, feeds = gk.compile(model_path("piper"), stream={"output": -1}), Workload("piper", 1, 60).feeds()
    feeds["scales"] = np.float32([0.667, 1, 0.8])
    pieces = [piece["output"] for piece in model.iterate(feeds, seed=3)]
    assert len(pieces) > 2
    assert relative_error(np.concatenate(pieces, -1), model.runner(seed=3).run(feeds)["output"]) < 1e-3
