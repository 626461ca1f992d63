import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.engine.programs import View
from graphkiln.ir.plan import Place, abi
from graphkiln.ir.quantized import quantize_q8_0
from graphkiln.runtime.cpu.pool import ThreadPool, pool_of
from graphkiln.runtime.cpu.sizing import best_cut
from graphkiln.runtime.limits import usable_cores
from graphkiln.runtime.threads import resolve_threads
from tests.support import assert_close, dense_model, executor_of, graph_of, random

W = random(128, 192) / 10
Q8 = quantize_q8_0(random(40, 512))


def test_many_callers_share_models():
    models = [gk.compile(dense_model(W * sign), threads=4) for sign in (1, -1)]

    def call(seed):
        x = random(1 + seed * 7 % 300, 128, seed=seed)
        assert_close(models[seed % 2](x), np.maximum(x @ W * (-1) ** seed, 0))

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(400)))


def test_callers_share_weights_and_not_arenas():
    model = gk.compile(graph_of(lambda x: gk.ops.relu(x @ W) @ W.T, x=["n", 128]), threads=2)
    together, frames = threading.Barrier(8), []

    def meet(runner, trace):  # So that all eight calls are in progress at once.
        frames.append(executor_of(runner)._frame)
        together.wait(60)

    model.session.programs.view = View(observers=(meet,))
    inputs = [random(50, 128, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as callers:
        for x, y in zip(inputs, callers.map(model, inputs), strict=True):
            assert_close(y, np.maximum(x @ W, 0) @ W.T, atol=1e-4)
    for place, copies in ((Place.WEIGHT, 1), (Place.ARENA, 8)):
        buffers = model.session.executable.plan.placed(place)
        assert {len({frame.words[abi.VALUES + number] for frame in frames}) for number in buffers} == {copies}


def test_runners_keep_their_own_state_and_callers_of_run_take_turns():
    builder = gk.Builder()
    total = builder.state("total", np.int64(0))
    builder.update(total, after := total + builder.input("step", "int64", []))
    model = gk.compile(builder.build({"total": after}))

    def count(step):
        runner = model.runner()
        return [(runner.run({"step": step})["total"], model(1)) for _ in range(200)]

    with ThreadPoolExecutor(8) as callers:
        own, shared = np.transpose(list(callers.map(count, range(8))), (2, 0, 1))
    assert_close(own, np.outer(np.arange(8), np.arange(1, 201)))
    assert sorted(shared.flat) == list(range(1, 1601))


def test_threads_compile_at_once():
    def compile_and_run(seed):
        weight, x = random(128, 192, seed=seed % 5) / 10, random(3, 128)
        assert_close(gk.compile(dense_model(weight))(x), np.maximum(x @ weight, 0))

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(compile_and_run, range(24)))


def test_closing_waits_for_the_runs_in_progress():
    model, x = gk.compile(dense_model(W), threads=2), random(500, 128)
    expected, running = np.maximum(x @ W, 0), threading.Barrier(5)

    def call_until_closed():
        running.wait(60)
        with pytest.raises(gk.GraphkilnError, match="closed"):
            while True:
                assert abs(model(x) - expected).max() < 1e-4

    with ThreadPoolExecutor(4) as callers:
        calls = [callers.submit(call_until_closed) for _ in range(4)]
        running.wait(60)
        time.sleep(0.02)
        model.close()
    assert [call.result() for call in calls] == [None] * 4


def test_idle_helpers_sleep_and_are_woken():
    model, x = gk.compile(dense_model(W), threads=5), random(500, 128)
    for _ in range(3):
        assert_close(model(x), np.maximum(x @ W, 0))
        queue, deadline = pool_of(model.session.executable.code.dispatcher, 5)._queue, time.monotonic() + 30
        time.sleep(0.05)
        while queue[abi.WORKER_QUEUES + abi.ASLEEP :: abi.WORKER_QUEUE_WORDS].sum() != 4:
            assert time.monotonic() < deadline


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="threads have no clocks here")
def test_an_idle_model_uses_no_cpu():
    model = gk.compile(dense_model(W), threads=5)
    model(random(500, 128))
    clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name.startswith("graphkiln")]

    def used():
        time.sleep(0.2)
        return sum(map(time.clock_gettime_ns, clocks))

    assert len(clocks) >= 4
    assert any(used() == used() for _ in range(30))


def test_the_thread_count(monkeypatch):
    assert resolve_threads(None) == usable_cores()
    monkeypatch.setenv("GRAPHKILN_THREADS", " 3 ")
    assert (resolve_threads(None), resolve_threads(np.int64(5))) == (3, 5)
    monkeypatch.setenv("GRAPHKILN_THREADS", "many")
    for threads, name in [(None, "GRAPHKILN_THREADS"), (0, "threads"), (1.5, "threads")]:
        with pytest.raises(gk.GraphkilnError, match=f"^{name} must be a whole number"):
            resolve_threads(threads)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100",
                "sys/fs/cgroup/a/cpu.max": "350 100",
            },
            3,
        ),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"}, 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x @ random(512, 40), (90, 512)),
        (lambda x: x @ gk.ops.dequantize(x.builder.constant(Q8), "q8_0").transpose(), (90, 512)),
        (lambda x: gk.ops.attention(x, x, x), (2, 90, 64)),
        (lambda x: gk.ops.attention(x, x, x, lengths=np.arange(400), window=200), (1, 400, 64)),
        (lambda x: gk.ops.conv(x, random(32, 64, 3, 3), padding=1), (1, 64, 27, 30)),
        (lambda x: gk.ops.conv(x, random(32, 64, 1, 1), stride=2), (1, 64, 80, 31)),
        (lambda x: gk.ops.conv(x, random(32, 64, 7), dilation=3), (1, 64, 500)),
    ],
)
def test_tasks_are_cut_for_many_threads_and_no_result_changes(function, shape):
    graph, x = graph_of(function, x=list(shape)), random(*shape)
    few, many = (gk.compile(graph, threads=threads).runner() for threads in (1, 24))
    np.testing.assert_array_equal(many.run({"x": x})["y0"], few.run({"x": x})["y0"])
    before, after = (executor_of(runner)._frame._steps for runner in (few, many))
    assert after[:, abi.TASKS].sum() > before[:, abi.TASKS].sum()
    assert (after[:, abi.TEAM] <= after[:, abi.TASKS]).all()


@pytest.mark.parametrize(
    ("tasks", "team", "finest", "cut"),
    [(4, 16, 9, 4), (12, 16, 8, 4), (6, 16, 3, 2), (48, 16, 8, 1), (1000, 16, 8, 1), (0, 16, 8, 1), (5, 0, 8, 1)],
)
def test_a_cut_fills_the_rounds_of_a_team(tasks, team, finest, cut):
    assert best_cut(tasks, team, finest) == cut


def test_a_team_fits_its_work_and_every_member_wakes():
    runner = gk.compile(dense_model(W), threads=7).runner()
    for rows, team in (1, 2), (13, 6), (3000, 7):
        runner.run({"x": random(rows, 128)})
        frame = executor_of(runner)._frame
        assert frame._steps[0, abi.TEAM] == frame.words[abi.WIDEST] == team
    asleep, deadline = (
        pool_of(frame.code.dispatcher, 7)._queue[abi.WORKER_QUEUES + abi.ASLEEP :: abi.WORKER_QUEUE_WORDS],
        time.time() + 60,
    )
    while asleep.sum() != 6:
        assert time.time() < deadline
    helped = np.zeros(7, bool)
    while not helped.all():
        helped |= executor_of(runner).trace({"x": random(3000, 128)})[1].times[1:].any((1, 2))
        assert time.time() < deadline


def test_an_interrupt_right_after_the_pool_is_taken_leaves_it_free(monkeypatch):
    def interrupted(pool, running, follows=ThreadPool.follows):
        led.append(follows(pool, running))
        if len(led) == 1:
            raise KeyboardInterrupt
        return led[-1]

    model, x, led = gk.compile(dense_model(W), threads=3), random(3000, 128), []
    monkeypatch.setattr(ThreadPool, "follows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert_close(model.runner().run({"x": x})["y"], np.maximum(x @ W, 0))
    assert led == [True, True]
