"""Attention over a long cache: its parts, and the products in int16 that a quantized model's float16 cache gets."""

from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.cpu import micro_kernels, targets
from graphkiln.compiler.pipeline import optimize
from graphkiln.engine.devices import Device
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.backend import PLAIN, Capabilities
from graphkiln.ir.quantized import quantize_q8_0
from tests.guard_pages import guarded_runner
from tests.support import CPUS, HOST, SIMULATOR, compile_for, graph_of, plan_of, random, sources_of

HEADS = 2


def cached(depth=64, channels=64, dtype="float16", keys="keys", after=lambda y: y, **options):
    def attend(q, k, v, slots, lengths):
        return after(
            ops.attention(q, *(ops.take(x, slots, axis=1).astype("f") for x in (k, v)), lengths=lengths, **options)
        )

    k, v = ((dtype, [HEADS, 2, keys, size]) for size in (depth, channels))
    return graph_of(attend, q=[HEADS, "b", "n", depth], k=k, v=v, slots=("int64", ["b"]), lengths=("int64", ["b", "n"]))


def feeds_of(lengths, depth=64, channels=64, keys=700):
    k, v = (random(HEADS, 2, keys, size, dtype="float16", seed=n) for n, size in enumerate((depth, channels)))
    slots = np.arange(len(lengths))[::-1].copy()
    return {"q": 2 * random(HEADS, *lengths.shape, depth), "k": k, "v": v, "slots": slots, "lengths": lengths}


@pytest.fixture
def rounded(monkeypatch):
    """Compiles with the host's own instruction if a shape of tiles has one, and otherwise with the twin."""
    table = tuple(replace(row, rate=1.01) if row.name == "GENERIC_I16" else row for row in micro_kernels.TABLE)
    monkeypatch.setattr(micro_kernels, "TABLE", table)

    def compiled(graph, device=HOST):
        called = {each.name for source in sources_of(graph, device, precision="fast")[1] for each in source.calls}
        assert any("thin_scores" in name for name in called)
        return compile_for(device, graph, threads=2, precision="fast")

    return compiled


def errors(actual, graph, feeds):
    """Of each query, relative to its own result."""
    expected = interpret(graph, feeds)["y0"]
    return np.linalg.norm(actual - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)


@pytest.mark.parametrize(
    ("device", "depth", "channels", "options"),
    [
        (HOST, 64, 64, {}),
        (CPUS[0], 80, 48, {"window": 150}),
        (CPUS[1], 256, 40, {"cap": 4.0, "sinks": 1.5}),
        (CPUS[2], 36, 32, {}),
    ],
)
def test_a_query_gets_the_same_close_result_in_any_step(rounded, device, depth, channels, options):
    graph = cached(depth, channels, **options)
    model, feeds = rounded(graph, device), feeds_of(np.arange(600).reshape(2, 300) * 699 // 598, depth, channels)
    whole = model(**feeds)
    assert errors(whole, graph, feeds).max() < 2e-3
    runners = [guarded_runner(model, at_end) for at_end in (True, False)]
    for sequence, start, count in (
        (0, 0, 1),
        (0, 109, 2),
        (1, 27, 3),
        (1, 296, 4),
        (0, 217, 5),
        (1, 20, 90),
        (1, 299, 1),
    ):
        own = np.s_[:, sequence : sequence + 1, start : start + count]
        alone = feeds | {"q": feeds["q"][own], "slots": np.array([1 - sequence]), "lengths": feeds["lengths"][own[1:]]}
        for runner in runners:
            np.testing.assert_array_equal(runner.run(alone)["y0"], whole[own])


@pytest.mark.parametrize("queries", [1, 3, 40, 300])
def test_what_a_query_does_not_see_does_not_reach_it(rounded, queries):
    graph = cached(window=150)
    model, feeds = rounded(graph), feeds_of(330 - np.arange(queries)[None] % 7 * 10)
    clean = model(**feeds)
    feeds["k"][:, :, [110, 325]] = feeds["v"][:, :, [111, 326]] = np.array([60000, -60000], "float16")[:, None]
    unharmed = feeds["lengths"][0] < 325
    np.testing.assert_array_equal(model(**feeds)[:, :, unharmed], clean[:, :, unharmed])

    feeds["k"][:, :, 110], feeds["v"][:, :, 111, 5], feeds["v"][:, :, 326, 3] = np.nan, np.inf, np.nan
    feeds["k"][:, :, 325], feeds["k"][:, :, 330:], feeds["v"][:, :, 330:] = 0, np.inf, np.nan
    actual, expected = model(**feeds), interpret(graph, feeds)["y0"]
    assert np.isnan(actual[:, :, ~unharmed, 3]).all()
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)


def test_extreme_codes_do_not_overflow_and_small_ones_keep_their_digits(rounded):
    graph, feeds = cached(), feeds_of(np.full((1, 6), 700))
    model = rounded(graph)
    same = feeds | {"q": np.ones_like(feeds["q"]), "k": np.ones_like(feeds["k"]), "v": np.full_like(feeds["v"], 65504)}
    same["k"][:, :, 300:] = 0.9
    tiny = feeds | {"q": feeds["q"] * 1e5, "k": feeds["k"] * np.float16(1e-5), "v": feeds["v"] * np.float16(1e-6)}
    sink = feeds | {"k": feeds["k"].copy(), "v": feeds["v"].copy()}  # The first key has most weight, and no value.
    sink["k"][:, :, 0], sink["v"][:, :, 0] = np.sign(feeds["q"][:, :, 0]), 0
    for each in (same, tiny, sink, feeds | {"q": 0 * feeds["q"]}):
        assert errors(model(**each), graph, each).max() < 2e-3


@pytest.mark.parametrize("queries", [1, 300])
def test_a_window_may_move_by_whole_blocks(rounded, queries):
    model, feeds = rounded(cached(window=300)), feeds_of(np.arange(queries)[None] + 2500, keys=2800)
    expected = model(**feeds)
    for by in 128, 2048:
        moved = {"k": feeds["k"][:, :, by:], "v": feeds["v"][:, :, by:], "lengths": feeds["lengths"] - by}
        np.testing.assert_array_equal(model(**feeds | moved), expected)


@pytest.mark.parametrize("device", [HOST, SIMULATOR])
@pytest.mark.parametrize("queries", [1, 512])
def test_nothing_is_sized_by_the_limit_of_the_context(device, queries):
    def costs(plan, keys):
        sizes = Sizes({"b": 1, "n": queries, "keys": keys})
        shared = [sizes(plan.buffers[slot.buffer].nbytes) for segment in plan.segments for slot in segment.slots]
        return [(sizes(step.tasks), sizes(step.scratch_bytes)) for step in plan.steps], shared

    short, long = (costs(plan_of(cached(keys=keys), device), keys) for keys in (1 << 14, 1 << 20))
    assert short == long == costs(plan_of(cached(), device), 1 << 20)


def projection(format):
    weights = random(32, 64)
    blocks = quantize_q8_0(weights) if format == "q8_0" else weights.astype("float16").view("uint8")
    return lambda y: y @ ops.dequantize(y.builder.constant(blocks), format).transpose()


@pytest.mark.parametrize(
    ("dtype", "after", "capabilities", "expected"),
    [
        ("float16", projection("q8_0"), Capabilities(rounds_activations=True), "int16"),
        ("float16", lambda y: projection("q8_0")(y * ops.sigmoid(y)), Capabilities(rounds_activations=True), "int16"),
        ("float16", lambda y: (projection("q8_0")(y), y + 1), Capabilities(rounds_activations=True), None),
        ("float16", projection("f16"), Capabilities(rounds_activations=True), None),
        ("float32", projection("q8_0"), Capabilities(rounds_activations=True), None),
        ("float16", projection("q8_0"), PLAIN, None),
    ],
)
def test_attention_rounds_only_if_its_result_is_rounded_anyway(dtype, after, capabilities, expected):
    graph = optimize(cached(dtype=dtype, after=after), capabilities=capabilities)
    assert [node.attrs.get("rounding") for node in graph.nodes if node.op is Op.ATTENTION] == [expected]


def test_check_allows_for_the_rounding():
    model = gk.compile(cached(after=projection("q8_0")))
    assert not list(divergences(capture(call_of(model.session, feeds_of(np.array([[700, 90]])))), 1e-5))


def test_vnni_compiles_without_spilling_its_sums():
    features = "+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni,+avx2,+fma,+f16c"
    target = replace(targets.AVX512, triple="x86_64-linux-gnu", cpu="sapphirerapids", features=features)
    backend, sources = sources_of(cached(128, 128), Device(target), precision="fast")
    thin = list({each for source in sources for each in source.calls if "thin" in each.name})
    listings = [text.decode() for _, text in backend.disassemble(thin)]
    assert len(listings) == 2
    for listing in listings:
        products = [line for line in listing.splitlines() if "vpdpwssd" in line]
        assert products
        assert not any("rsp" in line for line in products)
