"""A first compile's time and memory."""

import tempfile
import time
from statistics import median

from benchmarks.harness import OURS, Engine
from benchmarks.models import model_path
from benchmarks.workloads import MINILM, PIPER, QUANTIZED, RESNET, SMALL_NETWORKS, WORKLOADS, among

COLD = MINILM[0], RESNET, PIPER, *(workload for workload in SMALL_NETWORKS if workload.model != "effnet")


def _from_an_empty_cache(workload, threads):
    """The seconds from starting a process to its first result, and its peak memory."""
    path, feeds = model_path(workload.model), workload.feeds()
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        with Engine(OURS, path, threads, GRAPHKILN_CACHE_DIR=cache) as engine:
            peak = engine.run(feeds).peak_bytes
            return time.perf_counter() - start, peak


def first_compile(threads, rounds, workloads):
    """From starting a process with an empty cache to its first result; the median of up to 3."""
    for workload in among(workloads, *COLD):
        seconds = median(_from_an_empty_cache(workload, threads)[0] for _ in range(min(rounds, 3)))
        yield f"{workload}, empty cache to first result", f"{seconds:.2f} s", "", ""


def compile_memory(threads, rounds, workloads):
    """Of the calling process. The limit is twice the file, and 400 MB."""
    for workload in {each.model: each for each in reversed(among(workloads, *WORKLOADS, *COLD, *QUANTIZED))}.values():
        peak, size = _from_an_empty_cache(workload, threads)[1], model_path(workload.model).stat().st_size
        share = peak / (2 * size + 400e6)
        yield (
            f"{workload}, cold compile",
            f"{peak / 1e6:.0f} MB",
            f"the file {size / 1e6:.0f} MB",
            f"{share:.2f}x the limit",
        )


SUITES = {suite.__name__: suite for suite in (first_compile, compile_memory)}
