"""Loops, and lengths that are computed from data."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.cli import stages
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import behind_failure, divergences
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import check, compile_for, every_backend, f32, graph_of, plan_of, random


def recurrence(x):
    """h = tanh(h @ w + x[t] @ u), for each t."""
    b, (w, u) = x.builder, random(2, 5, 5)
    driven = x @ u

    def step(t, values):
        h, history = values
        h = ops.tanh(h @ w + ops.take(driven, t))
        return h, ops.scatter(history, h, t)

    return b.loop(x.shape[0], [b.constant(np.ones((2, 5), "f")), b.constant(f32(0)).broadcast_to(x.shape)], step)


@every_backend
def test_a_recurrence_at_any_length(device):
    graph, x = graph_of(recurrence, x=["time", 2, 5]), random(4, 2, 5)
    last, history = check(graph, *({"x": x[:n]} for n in (3, 0, 1, 4, 4, 4)), device=device)
    h, (w, u) = np.ones((2, 5)), random(2, 5, 5)
    np.testing.assert_allclose(history, [h := np.tanh(h @ w + row @ u) for row in x], atol=1e-5)
    np.testing.assert_array_equal(last, history[-1])


def test_a_loop_does_once_what_does_not_vary_and_collects_in_place():
    plan = plan_of(graph_of(recurrence, x=["time", 2, 5]))
    (repeat,) = (step for step in plan.steps if not step.buffers)
    body = plan.steps[repeat.first : plan.steps.index(repeat)]
    assert [step.about.op for step in body].count("matmul") == 1
    assert [step.about.op for step in body if "time" in str(step.about.shape)] == ["scatter"]


@every_backend
def test_carried_values_may_trade_places_or_stay(device):
    def fibonacci(a, b):
        return a.builder.loop(a.shape[0], [a, b, a, a], lambda _, v: [v[1], v[0] + v[1], v[2], b * 2])

    a, b, same, constant = check(graph_of(fibonacci, a=["n"], b=["n"]), {"a": [0] * 6, "b": [1] * 6}, device=device)
    assert (a[0], b[0], same[0], constant[0]) == (8, 13, 0, 2)


@every_backend
def test_nested_loops(device):
    def triangle(x):
        b = x.builder

        def outer(i, values):
            (inner,) = b.loop(x.shape[0], [b.constant(f32(1))], lambda j, v: [v[0] + (j <= i).astype("f") * x.sum()])
            return [values[0] + inner]

        return b.loop(3, [b.constant(f32(0))], outer)

    assert check(graph_of(triangle, x=["n"]), {"x": []}, {"x": [1, 1, 0, 0]}, device=device) == [3 + 2 * (1 + 2 + 3)]


@every_backend
def test_a_loop_may_span_the_cpu_and_the_gpu(device):
    def powers(x):
        def step(i, values):
            return (values[0] + 1) @ x, ops.scatter(values[1], values[0].sum(), i % 2, combine="mul")

        return x.builder.loop(3, [x, x[0]], step)

    check(
        graph_of(powers, x=("float64", [2, 2])),
        *({"x": random(2, 2, dtype="d", seed=n)} for n in range(3)),
        device=device,
    )


@every_backend
def test_a_fault_in_a_loop_leaves_the_model_usable(device):
    def total(x, picks):
        return x.builder.loop(3, [x[0]], lambda i, v: [v[0] + ops.take(x, ops.take(picks, i))])

    model = compile_for(device, graph_of(total, x=[2], picks=("int64", [3])))
    with pytest.raises(gk.GraphkilnError, match="index 7 is out of range"):
        model([1, 10], [0, 7, 0])
    assert model([1, 10], [1, 1, 0]) == 22


def stretched(x, counts):
    b = x.builder
    first = b.arange(b.measure(counts.sum())).astype("f") * x.sum()
    second = b.arange(b.measure(counts.max() + first.shape[0]))
    return second.astype("f")[:, None] + first + x[0], x * 2, first.sum()


@every_backend
def test_lengths_from_data(device):
    graph = graph_of(stretched, x=["n"], counts=("int64", [2]))
    cases = [{"x": random(n), "counts": counts} for n, counts in ((2, [1, 2]), (2, [0, 0]), (2, [300, 1]), (3, [1, 2]))]
    assert check(graph, *cases, *cases[-1:] * 2, device=device, rtol=1e-4)[0].shape == (5, 3)
    assert len(plan_of(graph, device).segments) == 3


@every_backend
def test_a_bad_length_is_refused_and_the_model_carries_on(device):
    model = compile_for(device, graph_of(stretched, x=["n"], counts=("int64", [2])))
    for counts, complaint in (([-5, 1], "gives the length -4"), ([2**50, 0], "too large|cannot allocate|GPU memory")):
        with pytest.raises(gk.GraphkilnError, match=complaint):
            model([1], counts)
    assert model([1], [1, 1])[0].tolist() == [[1, 2], [2, 3], [3, 4]]


def test_one_length_computed_twice_is_one_symbol():
    graph = graph_of(lambda n: [n.builder.arange(n.builder.measure(n + 1)) for _ in "ab"], n=("int64", []))
    assert len(graph.lengths) == 1


@pytest.mark.parametrize(
    ("graph", "feeds"),
    [
        (graph_of(recurrence, x=["time", 2, 5]), {"x": random(3, 2, 5)}),
        (graph_of(stretched, x=["n"], counts=("int64", [2])), {"x": random(3), "counts": [2, 3]}),
    ],
    ids=["loop", "lengths"],
)
def test_text_and_instruments(graph, feeds):
    assert to_text(from_text(to_text(graph))) == to_text(graph)
    model = gk.compile(graph)
    expected = model.run(feeds)
    assert not list(divergences(capture(call_of(model.session, feeds)), 1e-5))
    assert all(step.ms > 0 for step in model.profile(feeds).steps)
    for mode in ("values", "kernels"):
        with model.scope(mode=mode):
            np.testing.assert_allclose(model.run(feeds)["y0"], expected["y0"], atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("loop=0, slot=1", "loop=0, slot=0", "list each of its carried values once"),
        ("loop=0, slot=1", "loop=1, slot=1", "inside a loop is read outside"),
    ],
)
def test_a_malformed_loop_is_refused(old, new, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        from_text(to_text(graph_of(recurrence, x=["time", 2, 5])).replace(old, new))


def test_errors_name_the_node_behind_a_length_and_check_finds_its_nan():
    def durations(x):
        with x.builder.scope("log"):
            logs = x.builder.name("logs", ops.log(x))
        with x.builder.scope("total"):
            frames = x.builder.arange(x.builder.measure(ops.exp(logs).sum() + 0.5)).astype("f")
        return ops.conv(frames[None, None], random(8, 1, 3))

    graph = graph_of(durations, x=[2])
    with pytest.raises(gk.GraphkilnError, match=r"would be -2 \(node 'total' has computed a length of 0 from"):
        gk.compile(graph)([5, -1])
    assert behind_failure(call_of(gk.compile(graph).session, {"x": [5, -1]})).node == "log"
    assert behind_failure(call_of(gk.compile(graph).session, {"x": [0.1, 0.1]})) is None
    with pytest.raises(gk.GraphkilnError, match="--dim gives length0 too"):
        stages.memory(plan_of(graph), [])
    assert stages.memory(plan_of(graph), ["length0=9"]).data["lengths"] == {"length0": 9}
