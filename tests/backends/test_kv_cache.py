"""State that changes in place, and attention that stops at a length from data."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan import Place
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import (
    check,
    compile_for,
    every_backend,
    every_cpu,
    every_target,
    f32,
    graph_of,
    plan_of,
    random,
    run,
)


@every_target
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (3, 20), (200, 270)])
def test_each_query_sees_its_own_keys(device, queries, keys):
    q, k, v = random(2, queries, 24), random(2, keys, 24, seed=1), random(2, keys, 40)
    lengths = np.random.default_rng(0).integers(-2, keys + 9, (2, queries))
    lengths[1] = np.arange(queries) + 1
    k[1, queries:] = v[1, queries:] = np.nan
    y = run(lambda q, k, v, n: ops.attention(q, k, v, lengths=n), q, k, v, lengths, device=device)
    np.testing.assert_allclose(y[1, 0], v[1, 0], atol=1e-6)
    assert np.isfinite(y).all()


@every_backend
def test_nan_in_unused_slots(device):
    ones = np.ones((2, 1), "f")
    assert (
        run(
            lambda q, k, v, n: ops.attention(q, k, v, lengths=n),
            ones[:1],
            ones,
            f32([5], [np.nan]),
            np.array([1]),
            device=device,
        )
        == 5
    )


def decoder(x, start):
    b = x.builder
    positions = b.arange(x.shape[0]) + start
    cache = b.state("cache", np.broadcast_to(np.float32(0), (150, 8)), in_place=True)
    b.update(cache, filled := ops.scatter(cache, x, positions))
    return ops.attention(x, filled, filled, lengths=positions + 1)


@every_backend
def test_decoding_in_any_pieces_matches_the_whole(device):
    graph, x = graph_of(decoder, x=["n", 8], start=("int64", [])), random(135, 8)
    (whole,) = check(graph, {"x": x, "start": 0}, device=device)
    cuts = [(0, 127), (127, 128), (128, 129), (129, 135)]
    (last,) = check(graph, *({"x": x[a:b], "start": a} for a, b in cuts), device=device)
    np.testing.assert_allclose(last, whole[129:], atol=1e-5)
    plan = plan_of(graph, device)
    assert [step.about.op for step in plan.steps if "150" in str(step.about.shape)] == ["scatter"]
    assert not plan.placed(Place.NEXT_STATE)


def test_a_cache_is_not_stored_and_survives_text_scope_and_reset():
    graph = from_text(to_text(graph_of(decoder, x=["n", 8], start=("int64", []))))
    model, x = gk.compile(graph), random(3, 8)
    assert not model.session.executable.code.data
    runner, expected = model.runner(), model(x, 0)
    runner.run({"x": x[:2], "start": 0})
    with model.scope():
        np.testing.assert_allclose(runner.run({"x": x[2:], "start": 2})["y0"], expected[2:], atol=1e-6)
    runner.reset()
    assert not np.allclose(runner.run({"x": x[2:], "start": 2})["y0"], expected[2:])
    with pytest.raises(gk.GraphkilnError, match="index 150 is out of range"):
        model(x[:1], 150)


def test_state_in_place_cannot_be_read_before_its_update():
    def reads_old(x):
        cache = x.builder.state("cache", np.zeros(4, "f"), in_place=True)
        x.builder.update(cache, ops.scatter(cache, x, 0))
        return cache + 1

    with pytest.raises(gk.GraphkilnError, match="nothing else may read it"):
        graph_of(reads_old, x=[])


def test_check_does_not_blame_attention_for_a_nan_in_its_values():
    q, v = random(40, 8), random(40, 8, seed=1)
    v[30] = np.nan
    graph = graph_of(lambda q, v: ops.attention(q, q, v, lengths=np.arange(40) + 1), q=q, v=v)
    assert not list(divergences(capture(call_of(gk.compile(graph).session, {"q": q, "v": v})), 1e-4))


def slotted(window=None, dtype="float32", size=32, context=700):
    """Queries of several sequences, each over its own slot of a cache."""

    def attend(q, k, v, slots, lengths):
        keys, values = (ops.take(x, slots, axis=1).astype("float32") for x in (k, v))
        return ops.attention(q, keys, values, lengths=lengths, window=window)

    cache, ints = random(2, 3, context, size, dtype=dtype), "int64"
    graph = graph_of(attend, q=[2, "b", "n", size], k=cache, v=cache, slots=(ints, ["b"]), lengths=(ints, ["b", "n"]))
    return graph, {"k": cache, "v": random(*cache.shape, dtype=dtype, seed=1)}


@every_target
@pytest.mark.parametrize(
    ("window", "dtype", "size"),
    [(None, "float32", 64), (150, "float16", 32), (None, "bfloat16", 20), (1, "float32", 8)],
)
def test_slots_of_a_cache_are_read_in_place(device, window, dtype, size):
    graph, cache = slotted(window, dtype, size)
    ragged = np.array([[0, 1, 255, 256, 257], [700, 999, -4, 513, 300]])
    cases = [([2, 0], ragged), ([-1], np.arange(420, 640)[None] if device.gpu is None else np.array([[640]]))]
    feeds = [cache | {"q": random(2, *n.shape, size), "slots": np.array(slots), "lengths": n} for slots, n in cases]
    check(graph, *feeds, device=device)
    assert {step.about.op for step in plan_of(graph, device).steps} == {"attention"}


@every_cpu
@pytest.mark.parametrize("window", [None, 150])
def test_a_query_gets_the_same_bits_whichever_others_come_with_it(device, window):
    graph, cache = slotted(window)
    model, q, lengths = (
        compile_for(device, graph),
        3 * random(2, 2, 400, 32),
        np.arange(1, 801).reshape(2, 400) * 7 // 8,
    )
    whole = model(q, **cache, slots=[1, 2], lengths=lengths)
    for sequence, start, stop in (0, 0, 1), (0, 290, 297), (1, 399, 400), (1, 3, 6), (1, 100, 250):
        own = np.s_[:, sequence : sequence + 1, start:stop]
        alone = model(q[own], **cache, slots=[1 + sequence], lengths=lengths[own[1:]])
        np.testing.assert_array_equal(alone, whole[own])


@every_backend
def test_a_slot_that_does_not_exist_is_an_error(device):
    graph, cache = slotted()
    with pytest.raises(gk.GraphkilnError, match="index 3 is out of range for an axis of length 3"):
        compile_for(device, graph)(random(2, 1, 1, 32), **cache, slots=[3], lengths=[[5]])


def test_the_keys_of_one_query_are_shared_out_among_tasks():
    graph, _ = slotted(context=2048)
    parts, join = plan_of(graph).steps
    assert [Sizes({"b": 1, "n": 1})(step.tasks) for step in (parts, join)] == [2 * 16, 2]


@every_backend
@pytest.mark.parametrize("lengths", [None, [0, 3, 300, 600, 600]])
def test_sinks_take_a_share_of_capped_scores(device, lengths):
    q, k, v = 3 * random(2, 5, 16), random(2, 600, 16, seed=1), random(2, 600, 16, seed=2)
    sinks = f32([[-np.inf, -3, 4, 200, -200], [1, 2, 3, 4, -np.inf]])
    graph = graph_of(
        lambda q, k, v, sinks: ops.attention(q, k, v, lengths=lengths and np.array(lengths), cap=5, sinks=sinks),
        q=q,
        k=k,
        v=v,
        sinks=sinks,
    )
    (y,) = check(graph, {"q": q, "k": k, "v": v, "sinks": sinks}, device=device)
    weights = np.exp(np.tanh(q.astype(float) @ k.mT / 4 / 5) * 5) * (np.arange(600) < np.c_[lengths or [600]])
    totals = weights.sum(-1) + np.exp(sinks.astype(float))
    np.testing.assert_allclose(y, weights @ v / np.maximum(totals, 1e-300)[..., None], atol=1e-5)
