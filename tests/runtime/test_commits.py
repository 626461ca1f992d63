"""A run that fails commits nothing, however its state is kept, and a runner holds nothing of its caller's."""

import gc
import pickle
import weakref
from random import Random

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.engine.programs import View
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan import Place
from tests.support import assert_close, compile_for, every_backend, graph_of, python, random

TABLE = random(10, 4, seed=7)


def stateful_graph(rng):
    """Some states of each kind in a chain, and at the end a look-up that fails if `pick` is out of range."""
    builder, pairs, outputs = gk.Builder(), {}, {}
    x, rows = builder.input("x", "float32", ["n", 4]), builder.input("rows", "int64", ["n"])
    for number in range(rng.randint(2, 4)):
        name, kind = f"s{number}", rng.choice(["replaced", "scattered", "added", "appended", "trimmed"])
        if kind in ("appended", "trimmed"):
            following = ops.concat([builder.input(name, "float32", [f"past{number}", 4]), x])
            x = x + following.sum(0) / 8
            pairs[name] = f"{name}_next"
            outputs[pairs[name]] = following[-3:] if kind == "trimmed" else following
        else:
            state = builder.state(name, random(6, 4, seed=number) * rng.randint(0, 1))
            if kind == "replaced":
                following = state * 0.5 + x.sum(0)
            else:
                following = ops.scatter(state, x, rows, combine="add" if kind == "added" else None)
            builder.update(state, following)
            x = x + following.sum(0) / 8
        x = ops.tanh(x)
    last = (x.sum() * 0).astype("int64") + builder.input("pick", "int64", [])
    return builder.build({"y": x + ops.take(builder.constant(TABLE), last), **outputs}), pairs


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_random_states_survive_failures_forks_and_pickles(device, seed):
    rng = Random(seed)
    graph, pairs = stateful_graph(rng)
    model = compile_for(device, graph, state=pairs or None)
    own, fed = {}, dict.fromkeys(pairs, np.zeros((0, 4), "f"))
    for step in range(12 if device.gpu else 60):
        count = rng.randint(0, 5)
        feeds = {"x": random(count, 4, seed=step), "rows": np.array(rng.sample(range(6), count), int), "pick": 3}
        fault = rng.choice([{"pick": 10}, {"rows": np.append(feeds["rows"][1:], 6)[:count], "pick": 10}, None, None])
        if fault and count:
            with pytest.raises(gk.GraphkilnError, match="out of range"):
                model.run(feeds | {"x": feeds["x"] + 9} | fault)
        if step == 7 and not device.gpu:
            model = pickle.loads(pickle.dumps(model))
        if step == 9:
            model.benchmark(feeds, 1, 2)
        expected = interpret(graph, feeds | fed, own)
        fed = {name: expected[output] for name, output in pairs.items()}
        assert_close(model.run(feeds)["y"], expected["y"], atol=1e-4)


def cache(x, rows):
    state = x.builder.state("cache", np.broadcast_to(np.float32(0), (1 << 20, 256)))
    x.builder.update(state, filled := ops.scatter(state, x, rows))
    return ops.take(filled, rows - 1)


def test_a_failure_after_the_last_step_is_undone_too():
    model = gk.compile(graph_of(cache, x=["n", 256], rows=("int64", ["n"])))
    assert not model.session.executable.plan.placed(Place.NEXT_STATE)
    model(x := random(1, 256), [5])

    def interrupt(runner, trace):
        raise KeyboardInterrupt

    model.session.programs.view = View(observers=(interrupt,))
    with pytest.raises(KeyboardInterrupt):
        model(x + 1, [5])
    model.session.programs.view = View()
    assert_close(model(x, [6]), x)


def test_a_state_takes_memory_only_where_it_is_written():
    """Its rows would touch 128 huge pages."""
    script = """
    import resource, numpy as np, graphkiln as gk
    builder = gk.Builder()
    x, rows = builder.input("x", "float32", ["n", 256]), builder.input("rows", "int64", ["n"])
    state = builder.state("cache", np.broadcast_to(np.float32(0), (1 << 18, 256)))
    builder.update(state, filled := gk.ops.scatter(state, x, rows))
    runner = gk.compile(builder.build({"y": gk.ops.take(filled, rows)})).runner()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    runner.run({"x": np.ones((128, 256), "f"), "rows": np.arange(128) << 11})
    other = runner.fork()
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """
    assert int(python(script)) < 32


@every_backend
def test_a_stream_keeps_nothing_of_its_callers(device):
    weight = random(2, 2, 5)
    graph = graph_of(lambda x, gain: ops.conv(x, weight, padding=2) * gain, x=[1, 2, "t"], gain=[1])
    runner, x, gain = compile_for(device, graph, stream={"x": 2}).runner(), random(1, 2, 9), np.full(1, 2, "f")
    expected = interpret(graph, {"x": x, "gain": gain})["y0"]
    first = runner.run({"x": x, "gain": gain})["y0"]
    x[:], gain[:] = 0, 0
    alive = weakref.ref(x), weakref.ref(gain)
    del x, gain
    gc.collect()
    assert [each() for each in alive] == [None, None]
    assert_close(np.concatenate([first, runner.flush()["y0"]], 2), expected)


def test_a_reset_frees_the_buffers_of_the_state():
    graph = graph_of(lambda x, past: (x * 2, ops.concat([x, past])), x=["n"], past=["m"])
    runner, buffers = gk.compile(graph, state={"past": "y1"}).runner(), []
    for _ in range(3):
        runner.run({"x": random(5)})
        buffers.append(weakref.ref(runner._state["past"].array))
    runner.reset()
    assert not any(buffer() is not None for buffer in buffers)
