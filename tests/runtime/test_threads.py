import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.ir import abi
from graphkiln.runtime.cpu.pool import pool_of
from graphkiln.runtime.threads import resolve_threads, usable_cores
from tests.support import assert_close, dense_model, python, random

W = random(128, 192) / 10

PRELUDE = """
    import os, signal, threading, time, numpy as np, graphkiln as gk
    builder = gk.Builder()
    x = builder.input("x", "float32", ["n", "n"])
    model = gk.compile(builder.build({"y": x @ x @ x @ x}), threads=3)
    def works():
        return bool((model(np.ones((200, 200), "f")) == 200**3).all())
"""


def test_many_callers_share_models():
    models = [gk.compile(dense_model(W * sign), threads=4) for sign in (1, -1)]

    def call(seed):
        x = random(1 + seed * 7 % 300, 128, seed=seed)
        assert_close(models[seed % 2](x), np.maximum(x @ W * (-1) ** seed, 0))

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(400)))


def test_idle_helpers_sleep_and_are_woken():
    model, x = gk.compile(dense_model(W), threads=5), random(500, 128)
    for _ in range(3):
        assert_close(model(x), np.maximum(x @ W, 0))
        board, deadline = pool_of(model._executable.code.walker, 5)._board, time.monotonic() + 30
        time.sleep(0.05)
        while board[abi.ASLEEP] != 4:
            assert time.monotonic() < deadline


def test_a_forked_child_runs():
    script = """
    assert works()
    if (child := os.fork()) == 0:
        os._exit(0 if works() and any(t.name.startswith("graphkiln") for t in threading.enumerate()) else 1)
    print(os.waitpid(child, 0)[1], works())
    """
    assert python(PRELUDE + script) == "0 True"


def test_ctrl_c_stops_a_run_and_the_model_carries_on():
    script = """
    runner, big = model.runner(), np.zeros((6000, 6000), "f")
    def interrupt():
        while not runner._executor._words[gk.ir.abi.POSTED]:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        runner.run({"x": big})
    except KeyboardInterrupt:
        step = runner._executor._words[gk.ir.abi.STEP]
        print("stopped after step", step, runner.run({"x": np.ones((2, 2), "f")})["y"][0, 0], works())
    """
    assert python(PRELUDE + script) == "stopped after step 1 8.0 True"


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
