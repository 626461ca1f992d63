"""Concats whose parts are written in place."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.fusion.fuse import fuse
from graphkiln.engine.kernels import build_kernels
from graphkiln.engine.recipe import make_recipe
from graphkiln.frontends.ops.arrays import count_true, narrow, nonzero
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.instruments.isolate import isolate
from graphkiln.ir.plan import Launch, Program
from graphkiln.ir.plan.backend import Capabilities
from graphkiln.ir.plan.options import Options
from graphkiln.runtime.storage.cache import Cache
from tests.support import SIMULATOR, assert_close, check, graph_of, onnx_model, parsed, plan_of, random


def conv(x, filters, taps=1, seed=0):
    weights = random(filters, x.shape[1], taps, taps, seed=seed) / np.float32(taps * x.shape[1] ** 0.5)
    return ops.conv(x, weights, padding=taps // 2)


def linear(x, columns, seed=0):
    return x @ (random(x.shape[-1], columns, seed=seed) / np.float32(x.shape[-1] ** 0.5))


def channels_last(network):
    return lambda x: network(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)


def steps(graph, **options):
    return [step.about.op for step in plan_of(graph, **options).steps if isinstance(step, Launch)]


def inception(x):
    return conv(ops.concat([conv(x, 9), ops.maximum(conv(x, 16, 3), 0), conv(x, 11, seed=1)], axis=1), 8)


def dense_block(x):
    features = [conv(x, 12)]
    for layer in range(3):
        features.append(conv(ops.concat(features, axis=1), 8, 1 + layer % 2 * 2))
    return ops.concat(features, axis=1)


def split_and_join(x):
    y = conv(x, 20)
    parts = [y[:, :10], y[:, 10:]]
    return conv(ops.concat([*parts, parts[1] + conv(parts[1], 10, 3)], axis=1), 8)


@pytest.mark.parametrize(("network", "products"), [(inception, 4), (dense_block, 4), (split_and_join, 3)])
def test_a_convnet_has_steps_only_for_its_products(network, products):
    graph = graph_of(channels_last(network), x=["n", "h", "w", 6])
    assert len(steps(graph)) == products
    check(graph, *({"x": random(*shape, 6)} for shape in [(2, 5, 7), (0, 3, 3), (1, 1, 13)]))


def test_concats_of_concats_are_views_too(monkeypatch):
    monkeypatch.setattr("graphkiln.frontends.ops.basic._MAX_CONCAT", 3)

    def dense(x):
        features = [linear(x, 8)]
        for _ in range(6):
            features.append(linear(ops.concat(features, axis=1), 8))
        return ops.concat(features, axis=1)

    graph = graph_of(dense, x=[5, 8])
    assert steps(graph) == ["matmul"] * 7
    check(graph, {"x": random(5, 8)})


def test_a_concat_that_grows_by_a_part_at_a_time_is_one_buffer():
    def growing(x):
        joined = linear(x, 8)
        for _ in range(40):
            joined = ops.concat([joined, linear(x := linear(x, 8), 8)], axis=1)
        return joined

    fused = fuse(graph_of(growing, x=[2, 8]), capabilities=Capabilities(writes_views=True))
    assert len(fused.concats) == 40


def test_a_gpu_copies_the_parts():
    graph = graph_of(lambda x: ops.concat([linear(x, 16), linear(x, 9)], axis=1), x=[5, 8])
    assert (len(steps(graph)), len(steps(graph, device=SIMULATOR))) == (2, 3)


def test_inputs_results_and_repeated_parts_are_copied():
    def joined(x):
        a, b, c, d = (linear(x, 8, seed) for seed in range(4))
        return linear(ops.concat([a, x, b, a, c, d], axis=1), 5), b

    graph = graph_of(joined, x=["n", 8])
    assert (steps(graph).count("matmul"), len(steps(graph))) == (5, 8)
    check(graph, {"x": random(7, 8)})


def test_a_part_can_be_gathered_flattened_and_reduced():
    def joined(x, at):
        a = linear(x, 8)
        both = ops.concat([linear(x, 10), a], axis=1)
        return both, ops.take(a, at), linear(a.reshape(1, 48), 3), a.transpose(1, 0) @ x, a.sum(0)

    check(graph_of(joined, x=[6, 8], at=("int64", [3])), {"x": random(6, 8), "at": [5, 0, -2]})


def test_a_buffer_is_not_taken_over_while_a_part_of_it_is_needed():
    def joined(x):
        a, b = linear(x, 8), linear(x, 8, seed=1)
        both = ops.concat([a, b], axis=1)
        return linear(ops.exp(both), 8) + a

    def crossed(x):
        a, b = linear(x, 8), linear(x, 8, seed=1)
        return linear(ops.concat([a, b], axis=1) * a[:, :1], 8)

    for function in (joined, crossed):
        check(graph_of(function, x=[9, 8]), {"x": random(9, 8)})


def test_parts_in_a_loop_and_from_before_it():
    def recurrence(x):
        before = linear(x, 8, seed=2)

        def step(_, values):
            both = ops.concat([ops.tanh(linear(values[0], 8)), linear(values[0], 9)], axis=1)
            return [ops.tanh(linear(ops.concat([linear(both, 8), before], axis=1), 8))]

        return x.builder.loop(x.shape[0], [x], step)

    check(graph_of(recurrence, x=["n", 8]), *({"x": random(n, 8)} for n in (3, 0, 1)))


def test_parts_in_a_branch_and_from_outside_it():
    proto = parsed("""test (float[n, 8] x, bool flag) => (float[n, 8] y, float[n, 8] z) {
        z = MatMul(x, w0)
        outside = MatMul(x, w1)
        also = Neg(outside)
        y = If(flag) <
            then_branch = taken () => (float[n, 8] t) {
                a = MatMul(x, w2)  b = MatMul(z, w2)
                both = Concat<axis = 1>(a, b)
                c = MatMul(both, w3)
                mixed = Concat<axis = 1>(c, outside)
                t = MatMul(mixed, w3)
            },
            else_branch = other () => (float[n, 8] e) { e = Identity(also) }
        >
    }""")
    weights = [random(8, 8, seed=seed) / 3 for seed in range(3)] + [random(16, 8) / 4]
    proto.graph.initializer.extend(numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
    graph = make_recipe(proto, Options(), 1).graph()
    check(graph, *({"x": random(4, 8), "flag": flag} for flag in (True, False, True)))


def test_a_part_is_not_written_before_its_concat_has_a_length():
    def joined(x):
        early = linear(x, 8)
        (rows,) = nonzero(early[:, 0] > 0)
        late = ops.take(x, rows)
        return ops.concat([early, linear(late, 8)]), ops.concat([linear(late, 9), linear(late, 10)], axis=1)

    check(graph_of(joined, x=["n", 8]), *({"x": random(n, 8)} for n in (9, 30, 0)))


def test_a_part_is_not_written_before_it_has_a_place():
    """The concat's length is known from the start, but not those of its parts."""

    def inserted(x):
        middle = linear(x, 8, seed=1)
        cut = count_true(middle[:, 0] > 0)
        return ops.concat([linear(narrow(x, 0, 0, cut), 8), middle, linear(narrow(x, 0, cut, x.shape[0] - cut), 8)])

    check(graph_of(inserted, x=["n", 8]), *({"x": random(n, 8)} for n in (9, 30)))


def test_a_result_is_not_written_before_it_has_a_shape():
    def reshaped(x):
        part, alone = linear(x, 8), linear(x, 8, seed=1)
        rows = count_true(part[:3, 0] + alone[:3, 0] > -100)
        return ops.concat([part, linear(x, 8, seed=2)], axis=1).reshape(rows, -1), alone.reshape(rows, -1)

    check(graph_of(reshaped, x=[6, 8]), {"x": random(6, 8)})


def test_parts_are_written_into_the_next_state():
    builder = gk.Builder()
    x, state = builder.input("x", "float32", [3, 16]), builder.state("h", np.ones((3, 16), "f"))
    a = ops.tanh(linear(state, 8))
    builder.update(state, ops.concat([a, linear(x, 8)], axis=1))
    graph = builder.build({"y": linear(a, 4)})
    assert len(steps(graph)) == 3
    check(graph, *({"x": random(3, 16, seed=seed)} for seed in range(3)))


def test_the_instruments_see_each_part_by_itself():
    feeds = {"x": random(2, 5, 7, 6)}
    model = gk.compile(graph_of(channels_last(dense_block), **feeds))
    captured = capture(call_of(model.session, feeds))
    assert len(captured.scheduled.joins) == 3 and not list(divergences(captured, 1e-5))
    placed = list(captured.scheduled.steps.values())[2]
    plan, data, sources = isolate(placed, {}, captured.sizes, captured)
    recipe = call_of(model.session, feeds).program.recipe
    binaries, _ = build_kernels({placed.backend: sources}, Cache())
    executor = recipe.device.load(Program(plan, data, binaries), 1).executor()
    executor.run({})
    written = executor.state[plan.states[-1].name].on_host(recipe.device.memory).reshape(2, 5, 7, 36)
    assert_close(written[..., 20:28], model.run(feeds)["y0"][..., 20:28])
    assert np.isnan(written[..., :20]).all()


@pytest.mark.parametrize("mode", ["values", "kernels"])
def test_a_scope_shows_parts_and_concats(mode):
    nodes = [helper.make_node("MatMul", ["x", f"w{name}"], [name]) for name in "ab"]
    nodes += [
        helper.make_node("Concat", ["a", "b"], ["both"], axis=1),
        helper.make_node("MatMul", ["both", "w"], ["y"]),
    ]
    x, weights = random(5, 8), {"wa": random(8, 9), "wb": random(8, 10), "w": random(19, 4)}
    model = gk.compile(onnx_model(nodes, {"x": x}, ["y"], weights))
    name, expected = (
        ("both", x @ np.hstack([weights["wa"], weights["wb"]])) if mode == "values" else ("b", x @ weights["wb"])
    )
    with model.scope(f"^{name}$", mode=mode) as scope:
        model(x)
        (stats,) = (node["stats"] for node in scope.next_frame()["nodes"] if node["name"] == name)
    assert [stats["min"], stats["mean"]] == pytest.approx([expected.min(), expected.mean()], abs=1e-5)
