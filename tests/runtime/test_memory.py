"""Memory stays flat. Objects, bytes and mappings are counted, since the resident size is noisy."""

import gc
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln.backends import workers
from graphkiln.ir import interned, memo
from graphkiln.runtime.cpu.pool import load_dispatcher
from graphkiln.runtime.storage.cache import Cache
from tests.support import assert_close, dense_model, executor_of, graph_of, plan_of, random

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
W = random(200, 100) / 10


class Held(NamedTuple):
    blocks: int  # Of Python's allocator: about one for each object.
    mappings: int
    files: int
    threads: int


def mappings():
    return Path("/proc/self/maps").read_text().splitlines()


def held():
    sys._clear_type_cache()  # It keeps up to 4,096 names that were looked up.
    gc.collect()
    files = len(list(Path("/dev/fd").iterdir())) - 2 * len(workers._pool.idle)  # Compile processes come and go.
    helpers = sum(thread.name.startswith("graphkiln") for thread in threading.enumerate())
    return Held(sys.getallocatedblocks(), len(mappings()), files, helpers)


def assert_flat(before, after):
    assert all(np.subtract(after, before) <= Held(blocks=300, mappings=20, files=0, threads=0)), (before, after)


def traced_growth(action):
    """The bytes, NumPy's among them, that a second call leaves on top of the first's."""
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):
            action()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[1] - sizes[0]
    finally:
        tracemalloc.stop()


def test_100_000_runs_over_1_000_shapes():
    model = gk.compile(graph_of(lambda x: gk.ops.softmax(x.cumsum(0)), x=["rows", "columns"]), threads=2)
    inputs = [np.zeros((1 + number // 25, 1 + number % 25), "f") for number in range(1000)]

    def run(cases, times):
        for x in cases:
            for _ in range(times):
                y = model(x)
            assert y[-1, -1] == pytest.approx(1 / x.shape[1])

    run(inputs[-10:], 1)
    before, arenas = held(), list(executor_of(model.session._idle[0])._frame._arenas)
    for _ in range(4):
        run(inputs, 25)
    assert_flat(before, held())
    assert all(
        now is then for now, then in zip(executor_of(model.session._idle[0])._frame._arenas, arenas, strict=True)
    )
    assert traced_growth(lambda: run(inputs[::5], 2)) < 2000


def test_200_rounds_of_compile_and_close():
    """Each model has its own weights and names. Every 50th has its own kernel too."""
    numbers, x = iter(range(10**6)), random(300, 200)

    def rounds(count):
        for _ in range(count):
            number = next(numbers)
            weight, floor = W + number / 1000, number // 50
            graph = graph_of(
                lambda x, w=weight, f=floor: gk.ops.maximum(x @ w, f), **{f"x{number}": [f"n{number}", 200]}
            )
            model = gk.compile(graph, threads=2)
            assert_close(model(x)[:2], np.maximum(x[:2] @ weight, floor), atol=1e-3)
            model.close()
        collect()

    rounds(5)
    before, dispatchers = held(), load_dispatcher.cache_info().currsize
    rounds(200)
    assert_flat(before, held())
    assert load_dispatcher.cache_info().currsize == dispatchers
    assert traced_growth(lambda: rounds(5)) < W.nbytes / 2


def collect():
    while gc.collect():  # An interned value holds its parts until it has gone.
        pass


def test_interned_values_go_with_their_plan():
    memo.forget()
    collect()
    before = len(interned._table)
    plan_of(graph_of(lambda q: gk.ops.attention(q, q[::3], q[::3]).cumsum(0)[1::7], q=["never_seen", 24]))
    memo.forget()
    collect()
    assert len(interned._table) <= before


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_close_frees_the_arena_the_weights_and_the_code_at_once(tmp_path, start):
    weight = random(200, 5400, seed=ord(start[0]))  # A smaller one would be copied, and not mapped.
    onnx.save(dense_model(weight), path := tmp_path / "m.onnx")
    if start == "warm":
        gk.compile(path).close()
    gc.collect()
    gc.disable()  # A server may never run the collector.
    try:
        before = set(mappings())
        model = gk.compile(path)
        runner = model.runner()
        model(x := random(9, 200)), runner.run({"x": x})
        code, frames = (
            model.session.executable.code,
            [executor_of(each)._frame for each in (runner, *model.session._idle)],
        )
        parts = [code._library, *code.data.values(), *(part for f in frames for part in (*f._arenas, f._scratch))]
        alive = list(map(weakref.ref, parts))
        del code, frames, parts

        def mapped():
            return [line for line in set(mappings()) - before if str(Cache().root) in line]

        assert len(mapped()) == 1
        model.close()
        assert (mapped(), [part() for part in alive if part() is not None]) == ([], [])
    finally:
        gc.enable()


def test_close_lets_go_of_the_graph():
    graph = graph_of(lambda x: gk.ops.relu(x @ (W * 3)), x=["n", 200])
    (weight,) = (weakref.ref(node.attrs["value"]) for node in graph.nodes if node.shape == W.shape)
    gc.disable()
    try:
        model = gk.compile(graph)
        del graph
        model.close()
        assert weight() is None
    finally:
        gc.enable()
