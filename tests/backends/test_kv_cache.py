"""State that changes in place, and attention that stops at a length from data."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.plan import Place
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import check, every_backend, every_target, f32, graph_of, plan_of, random, run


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
    b = x._builder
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
    assert not model._session.executable.code.data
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
        cache = x._builder.state("cache", np.zeros(4, "f"), in_place=True)
        x._builder.update(cache, ops.scatter(cache, x, 0))
        return cache + 1

    with pytest.raises(gk.GraphkilnError, match="nothing else may read it"):
        graph_of(reads_old, x=[])


def test_check_does_not_blame_attention_for_a_nan_in_its_values():
    q, v = random(40, 8), random(40, 8, seed=1)
    v[30] = np.nan
    graph = graph_of(lambda q, v: ops.attention(q, q, v, lengths=np.arange(40) + 1), q=q, v=v)
    assert not list(divergences(capture(gk.compile(graph)._session, {"q": q, "v": v}), 1e-4))
