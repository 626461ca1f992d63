"""Seeded graphs with a stream: each, fed in random chunks, equals the whole run or is refused at the compile.

Most run on the interpreter, which compiles nothing. `STREAMS=2000 pytest ...` tries more of them.
"""

import os

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.stateful.streams import stream_inputs
from graphkiln.frontends.ops.recurrent import RnnCell, recur
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.streaming import FINAL
from graphkiln.ir.verify import verify
from tests.compiler.test_streaming import CHANNELS, LAYERS, weights
from tests.support import assert_close, random

LEAST = float(np.finfo("f").min)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def positions(x):
    return x.builder.arange(x.shape[2])


def wide_pool(x, rng):
    size = pick(rng, 2, 5, 17, 24)
    options = {"stride": pick(rng, 1, 3, size), "padding": pick(rng, 0, size // 2), "ceil_mode": rng.random() < 0.3}
    if rng.random() < 0.5:
        return ops.max_pool(x, size, **options)
    return ops.avg_pool(x, size, count_include_pad=rng.random() < 0.5, **options)


def resized(x, rng):
    coordinates = pick(rng, "half_pixel", "half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
    mode = pick(rng, "nearest", "linear", "cubic")
    return ops.resize(x, scale=pick(rng, 0.5, 1.5, 2.0, 3.0), mode=mode, coordinates=coordinates)


def wide_pad(x, rng):
    after = pick(rng, 0, 3, 12, -x.shape[2] % 5)
    return ops.pad(x, [(pick(rng, 0, 2, 11), after)], mode=pick(rng, "constant", "edge", "reflect"))


def cropped(x, rng):
    return x[:, :, pick(rng, 0, 1, 9) : pick(rng, None, -1, -6, 30, 9000) : pick(rng, 1, 1, 2, 5)]


def table(x, rng):
    rows = x.builder.constant(weights(rng, CHANNELS, pick(rng, 700, 20_000)))
    return x + (rows[:, : x.shape[2]] if rng.random() < 0.7 else ops.take(rows, positions(x), axis=1))


def reads_length(x, rng):
    at, length = positions(x), x.shape[2]
    return pick(
        rng,
        lambda: x / length,
        lambda: x * (at < length - 2).astype("float32"),
        lambda: x * (at < length // 2).astype("float32"),
        lambda: x + ops.minimum(length - at, 4).astype("float32"),
        lambda: x + ops.minimum(at * 0 + length, 9).astype("float32"),
        lambda: x + (at + length - length).astype("float32") / 100,
        lambda: x + ((at + length) % 2).astype("float32"),
    )()


def picked(x, rng):
    at, last = positions(x), x.shape[2] - 1
    scale = pick(rng, 2, 3, 5, 7)
    in_floats = x.builder.arange(x.shape[2] * scale).astype("float32")
    places = pick(
        rng,
        lambda: at // 2,
        lambda: at // 4 * 4,
        lambda: ops.minimum(at + 3, last),
        lambda: ops.maximum(at - 40, 0),
        lambda: ops.where(at == 70, 0, at),
        lambda: at - 1,
        lambda: ops.maximum((in_floats + 0.5) * (1 / scale) - 0.5, 0).astype("int64"),
        lambda: ops.floor(in_floats * (1 / scale)).astype("int64"),
    )()
    return ops.take(x, places, axis=2)


def masked(x, rng):
    rows, at, n = x.transpose(0, 2, 1), positions(x), x.shape[2]
    query, key = at[:, None], at[None]
    back, keeps = query - key, x[:, :1] > -0.5
    triangle = np.tri(700, dtype=bool)
    seen = pick(
        rng,
        lambda: back >= 0,
        lambda: back > 0,
        lambda: (back >= -2) & (back < pick(rng, 3, 5000)),
        lambda: (back >= 0) & ((back < 4) | (back == 50)),
        lambda: (back >= 0) & (back % 3 == 0),
        lambda: (back >= 0) & ((back < 4) | (key < 2)),
        lambda: (back >= 0) | (key < 6),
        lambda: (back >= 0) | (query == 60),
        lambda: key // 8 == query // 8,
        lambda: (back >= 0) & keeps,
        lambda: (back >= 0) & ((back < 3) | keeps),
        lambda: (back >= 0) & (key < n - 1),
        lambda: x.builder.constant(triangle)[:n, :n],
        lambda: x.builder.constant(triangle & ~np.tri(700, k=-9, dtype=bool))[:n, :n],
    )()
    if rng.random() < 0.4:
        return ops.attention(rows, rows, rows, mask=seen).transpose(0, 2, 1)
    fill = pick(rng, -np.inf, LEAST, LEAST, -1e4)
    scores = ops.tanh(rows) @ ops.tanh(x) if rng.random() < 0.7 else (rows * 3e3) @ x
    scores = ops.where(seen, scores, fill) if rng.random() < 0.5 else scores + ops.where(seen, 0.0, fill)
    result = (ops.softmax(scores, -1) @ rows).transpose(0, 2, 1)
    return ops.where(result == result, result, 0)


def limited(x, rng):
    rows, at = x.transpose(0, 2, 1), positions(x)
    of_data = (abs(x[:, 0]) * 30).astype("int64")
    lengths = pick(rng, at + 1, at + 3, at // 4 * 4 + 4, ops.minimum(at + 1, of_data), of_data)
    return ops.attention(rows, rows, rows, lengths=lengths, window=pick(rng, None, 4)).transpose(0, 2, 1)


def summarised(x, rng):
    """The keys come at half the queries' rate."""
    keys = ops.avg_pool(ops.pad(x, [(1, 0)]), 2)
    seen = positions(keys) * 2 <= positions(x)[:, None]
    rows = keys.transpose(0, 2, 1)
    return ops.attention(x.transpose(0, 2, 1), rows, rows, mask=seen).transpose(0, 2, 1)


def recurrent(x, rng):
    builder = x.builder
    cell = RnnCell(["hidden"], [ops.tanh], builder.constant(weights(rng, CHANNELS, CHANNELS)))
    initial = builder.constant(0.5, "float32").broadcast_to(x.shape[:2])
    return recur(cell, x.transpose(2, 0, 1), [initial], backward=False)[0].transpose(1, 2, 0)


def skip(x, rng):
    """Down and up again. The whole run takes only lengths that are even, or 1."""
    down = ops.conv(x, weights(rng, CHANNELS, CHANNELS, 3), stride=2, padding=1)
    return x + ops.conv_transpose(down, weights(rng, CHANNELS, CHANNELS, 2), stride=2)


def framed(x, rng):
    return ops.concat([x[:, :, :1], x[:, :, : pick(rng, 1, 4)], x], 2)


def flattened(x, rng):
    rows = x.transpose(0, 2, 1)
    return (rows.reshape(-1, CHANNELS) @ weights(rng, CHANNELS, CHANNELS)).reshape(rows.shape).transpose(0, 2, 1)


KINDS = [
    *LAYERS.values(),
    *(wide_pool, wide_pool, resized, wide_pad, cropped, table, reads_length, picked),
    *(masked, masked, masked, limited, summarised, recurrent, skip, framed, flattened),
]


def random_graph(seed):
    rng, builder = np.random.default_rng(seed), gk.Builder("m")
    x = builder.input("x", "float32", ["batch", CHANNELS, "time"])
    for _ in range(rng.integers(1, 4)):
        x = pick(rng, *KINDS)(x, rng)
    return builder.build({"y": x})


def interpreted(streamed, chunks):
    """Does a runner's work. The last chunk ends the stream."""
    state = {}
    for number, chunk in enumerate(chunks, 1):
        yield interpret(streamed, {"x": chunk, FINAL: np.zeros(int(number == len(chunks)), np.int64)}, state)["y"]


def signals(graph, seed):
    """Chunks of a long and of two short signals, each with its whole run's result, unless that run fails."""
    rng = np.random.default_rng(seed)
    for length in rng.integers([80, 5, 1], [110, 25, 5]):
        x = rng.standard_normal((pick(rng, 1, 2, 3), CHANNELS, length), np.float32)
        cuts = np.cumsum(rng.choice([0, 1, 1, 2, 3, 7, 20, 30], length))
        try:
            whole = interpret(graph, {"x": x})["y"]
        except gk.GraphkilnError:
            continue
        yield [*np.split(x, cuts[cuts <= length], 2), x[..., :0]], whole


def check(seed):
    """Returns whether the graph streams."""
    graph = random_graph(seed)
    try:
        streamed = stream_inputs(graph, {"x": 2})
    except gk.GraphkilnError as refusal:
        assert "cannot stream" in str(refusal)
        return False
    verify(streamed)
    for chunks, whole in signals(graph, seed):
        assert_close(np.concatenate(list(interpreted(streamed, chunks)), 2), whole, rtol=1e-3, atol=1e-3)
    return True


@pytest.mark.parametrize("start", range(0, int(os.environ.get("STREAMS", 160)), 40))
def test_on_the_interpreter(start):
    assert sum(map(check, range(start, start + 40))) >= 26


@pytest.mark.parametrize("seed", range(2000, 2003))
def test_an_output_in_pieces(seed):
    graph, feeds = random_graph(seed), {"x": random(2, CHANNELS, 96)}
    pieces = [piece["y"] for piece in gk.compile(graph, stream={"y": 2}).iterate(feeds, size=7)]
    assert_close(np.concatenate(pieces, 2), interpret(graph, feeds)["y"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_on_kernels(seed):
    graph = next(random_graph(each) for each in range(seed, seed + 1000, 10) if check(each))
    runner = gk.compile(graph, stream={"x": 2}).runner()
    for chunks, whole in signals(graph, seed):
        pieces = [*(runner.run({"x": chunk}) for chunk in chunks), runner.flush()]
        assert_close(np.concatenate([piece["y"] for piece in pieces], 2), whole, rtol=1e-3, atol=1e-3)
