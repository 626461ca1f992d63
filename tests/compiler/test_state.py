"""`state=`: a runner that feeds outputs back gives what a caller would get by doing so."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import relative_error
from graphkiln import ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan import Place
from tests.support import assert_close, compile_for, every_backend, onnx_model, random

WIDTH = 16


def decoder():
    builder = gk.Builder()
    ids, table = builder.input("ids", "int64", ["batch", "new"]), random(20, WIDTH)
    past = [builder.input(f"past_key_values.0.{n}", "float32", ["batch", "past", WIDTH]) for n in ("key", "value")]
    x = ops.take(builder.constant(table), ids)
    k, v = (ops.concat([old, x @ random(WIDTH, WIDTH, seed=n)], 1) for n, old in enumerate(past))
    y = ops.softmax(x @ k.transpose(0, 2, 1) * 0.1, -1) @ v
    return builder.build({"y": y, "present.0.key": k, "present.0.value": v})


def copied(model):
    """The states that each run writes anew."""
    return [buffer.name for buffer in model.session.executable.plan.placed(Place.NEXT_STATE).values()]


def by_hand(graph, steps):
    past = {f"past_key_values.0.{n}": np.zeros((len(steps[0]), 0, WIDTH), "f") for n in ("key", "value")}
    for ids in steps:
        y, *present = interpret(graph, {"ids": ids, **past}).values()
        past = dict(zip(past, present, strict=True))
        yield y


def tokens(*counts):
    return [abs(random(2, count, dtype="int64", seed=n)) for n, count in enumerate(counts)]


@every_backend
def test_a_cache_grows_past_its_capacity(device):
    model, steps = compile_for(device, decoder(), state="auto"), tokens(5, 1, 1, 70, 1, 3, 90, 1)
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["ids", "y"]
    assert not copied(model)
    runner = model.runner()
    for _ in range(2):
        for ids, expected in zip(steps, by_hand(decoder(), steps), strict=True):
            assert_close(runner.run({"ids": ids})["y"], expected, rtol=1e-4, atol=1e-4)
        runner.reset()


def test_a_fork_goes_its_own_way_and_a_failed_run_changes_nothing():
    runner, (start, left, right, last) = gk.compile(decoder(), state="auto").runner(), tokens(4, 1, 2, 1)
    runner.run({"ids": start})
    with pytest.raises(gk.GraphkilnError, match="out of range"):
        runner.run({"ids": left + 100})
    other = runner.fork()
    runner.run({"ids": left}), other.run({"ids": right})
    for each, middle in (runner, left), (other, right):
        assert_close(each.run({"ids": last})["y"], [*by_hand(decoder(), [start, middle, last])][-1], atol=1e-4)


def accumulator(state, following, rows="n"):
    nodes = [helper.make_node("Add", ["x", state], [following]), helper.make_node("Neg", [following], ["y"])]
    return onnx_model(nodes, {"x": ("float32", [rows, 3]), state: ("float32", [rows, 3])}, ["y", following])


@pytest.mark.parametrize("names", [("h", "h_out"), ("state", "stateN"), ("h0", "hn"), ("cache_in", "cache_out")])
def test_the_usual_names(names):
    model, x = gk.compile(accumulator(*names), state="auto"), random(2, 3)
    assert_close(np.stack([model(x), model(x)]), np.stack([-x, -2 * x]))


def test_other_names_must_be_given():
    with pytest.raises(gk.GraphkilnError, match="finds no pair"):
        gk.compile(accumulator("a", "b"), state="auto")
    with pytest.raises(gk.GraphkilnError, match="no output named 'c'"):
        gk.compile(accumulator("a", "b"), state={"a": "c"})
    model, x = gk.compile(accumulator("a", "b"), state={"a": "b"}), random(2, 3)
    assert_close([model(x), model(x)][1], -2 * x)


def test_a_past_that_shares_the_name_of_its_length_starts_empty():
    nodes = [
        helper.make_node("Concat", ["past", "x"], ["present"], axis=0),
        helper.make_node("Neg", ["present"], ["y"]),
    ]
    source = onnx_model(nodes, dict.fromkeys(("x", "past"), ("float32", ["length"])), ["y", "present"])
    model = gk.compile(source, state="auto")
    assert [model([1.0, 2.0]).tolist(), model([3.0]).tolist()] == [[-1, -2], [-1, -2, -3]]


def test_group_query_attention_appends_in_place():
    names = ["q", "k", "v", "past_key", "past_value", "lengths", "total"]
    outputs = ["y", "present_key", "present_value"]
    node = helper.make_node("GroupQueryAttention", names, outputs, domain="com.microsoft", num_heads=4, kv_num_heads=2)
    shapes = [[1, "new", 64], *[[1, "new", 32]] * 2, *[[1, 2, "past", 16]] * 2]
    inputs = {name: ("float32", shape) for name, shape in zip(names, shapes, strict=False)}
    source = onnx_model([node], inputs | {"lengths": ("int32", [1]), "total": ("int32", [])}, outputs)
    source.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model, session = gk.compile(source, state="auto"), onnxruntime.InferenceSession(source.SerializeToString())
    assert not copied(model)
    past, total = [np.zeros((1, 2, 0, 16), "f")] * 2, 0
    for count in [62, 1, 1, 1, 1]:
        total += count
        feeds = {name: random(1, count, shapes[n][2], seed=total + n) for n, name in enumerate("qkv")}
        feeds |= {"lengths": np.int32([total - 1]), "total": np.array(total, np.int32)}
        y, *past = session.run(None, feeds | dict(zip(names[3:5], past, strict=True)))
        assert_close(model.run(feeds)["y"], y, atol=1e-4)


def test_index_copy_into_a_buffer_is_in_place():
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(8, 4))

        def forward(self, x, at):
            return self.cache.index_copy_(0, at, x).sum(0)

    program, x = torch.export.export(Cached(), (torch.ones(1, 4), torch.tensor([0]))), random(3, 1, 4)
    model = gk.compile(program, state="auto")
    assert not copied(model)
    assert_close([model(row, [at]) for row, at in zip(x, (2, 5, 2), strict=True)][-1], x[1:].sum((0, 1)))


@pytest.mark.models
def test_silero_keeps_its_state_at_either_rate():
    path = model_path("silero")
    session, plain, stateful = onnxruntime.InferenceSession(path), gk.compile(path), gk.compile(path, state="auto")
    for rate, size in (16_000, 576), (8_000, 288):
        runner, state, rows = stateful.runner(), np.zeros((2, 1, 128), "f"), []
        for chunk in random(100, 1, size) * 0.2:
            feeds = {"input": chunk, "sr": np.array(rate)}
            by_us = plain.run(feeds | {"state": state})["output"]
            expected, state = session.run(None, feeds | {"state": state})
            rows.append((expected, by_us, runner.run(feeds)["output"]))
        expected, *ours = np.array(rows).swapaxes(0, 1)
        assert max(relative_error(each, expected) for each in ours) < 1e-4
