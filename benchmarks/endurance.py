"""A server's life: too many threads, a busy neighbour, idling, and memory over a long time. It reads Linux's /proc."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median

import numpy as np

import graphkiln as gk
from benchmarks.harness import OURS, TURN, Engine, alternating
from benchmarks.models import model_path
from benchmarks.workloads import MINILM, Workload, among

PEER = "onnxruntime"
CROWDED = (MINILM[1], Workload("resnet50", 1, 224))
IDLE_SECONDS = 5
RUNS, SHAPES, MODELS = 100_000, 1_000, 200


def oversubscribed(threads, rounds, workloads):
    """Each engine's slow-down is against its own plain run."""
    many = 4 * len(os.sched_getaffinity(0))
    for workload in among(workloads, *CROWDED):
        yield _slow_down(f"{workload}, {many} threads in place of {threads}", workload, threads, rounds, many)


def neighbour(threads, rounds, workloads):
    """The neighbour is a loop that keeps one core busy."""
    for workload in among(workloads, *CROWDED):
        yield _slow_down(f"{workload}, beside a busy process", workload, threads, rounds, threads, _busy_process)


def _slow_down(title, workload, threads, rounds, crowded_threads, crowd=nullcontext):
    """Means, not medians: a descheduled thread stalls a few runs for long, and a median would hide those."""
    model, feeds = model_path(workload.model), workload.feeds()
    with ExitStack() as stack:
        engines = {
            (name, crowded): stack.enter_context(Engine(name, model, crowded_threads if crowded else threads))
            for name in (OURS, PEER)
            for crowded in (False, True)
        }
        runs = max(int(TURN / min(min(engine.run(feeds, 5).times) for engine in engines.values())), 3)
        turns = {case: [] for case in engines}
        for name, crowded in alternating(list(engines), rounds):
            with crowd() if crowded else nullcontext():
                turns[name, crowded].append(mean(engines[name, crowded].run(feeds, runs).times))
    ours, peer = (median(np.divide(turns[name, True], turns[name, False])) for name in (OURS, PEER))
    our_ms, peer_ms = (median(turns[name, True]) * 1e3 for name in (OURS, PEER))
    return (
        title,
        f"{ours:.2f}x the time, {our_ms:.1f} ms",
        f"{PEER} {peer:.2f}x, {peer_ms:.1f} ms",
        f"{ours / peer:.2f}x the slow-down",
    )


@contextmanager
def _busy_process():
    with subprocess.Popen([sys.executable, "-uc", "print()\nwhile True: pass"], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def idle(threads, rounds, workloads):
    """From the end of a run, so whatever an engine spins before it sleeps is counted."""
    used = {}
    for name in (OURS, PEER):
        with Engine(name, model_path("minilm"), threads) as engine:
            engine.run(MINILM[1].feeds(), 20)
            start = _cpu_ms(engine.process.pid)
            time.sleep(IDLE_SECONDS)
            used[name] = _cpu_ms(engine.process.pid) - start
    yield f"CPU time in the {IDLE_SECONDS} s after a run", f"{used[OURS]:.0f} ms", f"{PEER} {used[PEER]:.0f} ms", ""


def _cpu_ms(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) * 1e3 / os.sysconf("SC_CLK_TCK")


def memory(threads, rounds, workloads):
    """The resident size after each tenth of the work, in a new process with an empty cache."""
    for title, work, count in (
        (f"{RUNS:,} runs over {SHAPES:,} shapes", _many_runs, RUNS),
        (f"{MODELS} rounds of compile and close, each with new kernels", _many_models, MODELS),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            first, *_, last = process.submit(_resident_sizes, work, count, threads).result()
        yield (
            f"{title}, resident size",
            f"{last:.1f} MB",
            f"after a tenth {first:.1f} MB",
            f"{last / first:.2f}x the size",
        )


def _resident_sizes(work, count, threads):
    with tempfile.TemporaryDirectory() as os.environ["GRAPHKILN_CACHE_DIR"]:
        return [resident_mb() for done, _ in enumerate(work(count, threads), 1) if done % (count // 10) == 0]


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def _block(width, hidden):
    """Attention and a feed-forward layer, at any batch size and length."""
    builder, rng = gk.Builder(), np.random.default_rng(hidden)
    x = builder.input("x", "float32", ["batch", "length", width])
    up, down = (rng.standard_normal(shape, np.float32) / 16 for shape in ((width, hidden), (hidden, width)))
    x = gk.ops.layer_norm(x + gk.ops.attention(x, x, x))
    return builder.build({"y": x + gk.ops.gelu(x @ up) @ down})


def _many_runs(count, threads):
    model, rng = gk.compile(_block(32, 64), threads=threads), np.random.default_rng(0)
    for number in range(count):
        length, batch = divmod(number * 7 % SHAPES, 8)
        yield model(rng.random((batch + 1, length + 1, 32), np.float32))


def _many_models(count, threads):
    for number in range(count):
        model = gk.compile(_block(256, 1024 + number), threads=threads)
        assert model.stats.kernels_compiled
        model(np.ones((4, 256, 256), np.float32))
        model.close()
        yield


SUITES = {suite.__name__: suite for suite in (oversubscribed, neighbour, idle, memory)}
