"""Starting from a `.kiln` file."""

import tempfile
import time
from pathlib import Path

import numpy as np

import graphkiln as gk
from benchmarks.harness import Engine, alternating
from benchmarks.models import model_path
from benchmarks.workloads import MINILM, PIPER, among, relative_error

PEER = "onnxruntime"


def deploy(threads, rounds, workloads):
    """From starting a process to its first result, with an empty cache."""
    for workload in among(workloads, MINILM[0], PIPER):
        with tempfile.TemporaryDirectory() as folder:
            yield from _deploy(workload, threads, rounds, Path(folder))


def _deploy(workload, threads, rounds, folder):
    files, feeds = {"kiln": folder / "model.kiln", PEER: model_path(workload.model)}, workload.feeds()
    gk.compile(files[PEER]).save(files["kiln"])

    def first_result(name):
        cache, start = tempfile.mkdtemp(dir=folder), time.perf_counter()
        with Engine(name, files[name], threads, GRAPHKILN_CACHE_DIR=cache) as engine:
            reply = engine.run(feeds)
            return reply.output, time.perf_counter() - start, reply.peak_bytes

    if not (error := relative_error(*(first_result(name)[0] for name in files))) <= workload.tolerance:
        raise SystemExit(f"the engines disagree on {workload} by {error}")
    samples = {name: [] for name in files}
    for name in alternating(list(files), rounds):
        samples[name].append(first_result(name)[1:])
    ours, peer = ((*np.median(samples[name], axis=0), files[name].stat().st_size) for name in files)
    for number, (what, show, unit) in enumerate(_FIGURES):
        a, b = ours[number], peer[number]
        yield f"{workload}, .kiln{what}", show(a), f"{PEER} {show(b)}", f"{a / b:.2f}x the {unit}"


def _megabytes(nbytes):
    return f"{nbytes / 1e6:.0f} MB"


_FIGURES = (
    (" to first result", "{:.2f} s".format, "time"),
    (", peak memory", _megabytes, "size"),
    (", file", _megabytes, "size"),
)
SUITES = {"deploy": deploy}
