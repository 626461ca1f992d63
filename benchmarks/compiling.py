"""A first compile's time and memory, and the speed of its result, against the last release."""

import tempfile
import time
from statistics import geometric_mean, median

from benchmarks.harness import OURS, RELEASED, Engine, alternating, race, race_row
from benchmarks.models import model_path
from benchmarks.workloads import MINILM, PIPER, QUANTIZED, RESNET, SMALL_NETWORKS, WORKLOADS, among

COLD = MINILM[0], RESNET, PIPER, *(workload for workload in SMALL_NETWORKS if workload.model != "effnet")


def _from_an_empty_cache(name, workload, threads):
    """The seconds from starting a process to its first result, and its peak memory."""
    path, feeds = model_path(workload.model), workload.feeds()
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        with Engine(name, path, threads, GRAPHKILN_CACHE_DIR=cache) as engine:
            peak = engine.run(feeds).peak_bytes
            return time.perf_counter() - start, peak


def first_compile(threads, rounds, workloads):
    gains = []
    for workload in among(workloads, *COLD):
        seconds = {OURS: [], RELEASED: []}
        for name in alternating(list(seconds), min(rounds, 3)):
            seconds[name].append(_from_an_empty_cache(name, workload, threads)[0])
        ours, released = map(median, seconds.values())
        gains.append(released / ours)
        yield (
            f"{workload}, empty cache to first result",
            f"{ours:.2f} s",
            f"{RELEASED} {released:.2f} s",
            f"{gains[-1]:.2f}x sooner",
        )
    if len(gains) == len(COLD):
        yield "geometric mean", "", RELEASED, f"{geometric_mean(gains):.2f}x sooner"


def compile_memory(threads, rounds, workloads):
    """Of the calling process. The limit is twice the file, and 400 MB."""
    for workload in {each.model: each for each in reversed(among(workloads, *WORKLOADS, *COLD, *QUANTIZED))}.values():
        peak, size = _from_an_empty_cache(OURS, workload, threads)[1], model_path(workload.model).stat().st_size
        share = peak / (2 * size + 400e6)
        yield (
            f"{workload}, cold compile",
            f"{peak / 1e6:.0f} MB",
            f"the file {size / 1e6:.0f} MB",
            f"{share:.2f}x the limit",
        )


def release(threads, rounds, workloads):
    for workload in among(workloads, *WORKLOADS, *SMALL_NETWORKS):
        path = model_path(workload.model)
        yield race_row(str(workload), race(path, workload.feeds(), [RELEASED], threads, rounds, workload.tolerance))


SUITES = {suite.__name__: suite for suite in (first_compile, compile_memory, release)}
