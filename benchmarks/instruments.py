"""Suites for the instruments: what they cost, and what the tuner gains. Variants take turns in one process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import MINILM, WORKLOADS, among
from graphkiln.engine import tuning_file
from graphkiln.ir.plan.tuning import Tuning

BAD_CHOICES = {
    "vectors": 1,
    "rows": 1,
    "tiles": 1,
    "depth": 16,
    "queries": 16,
    "keys": 64,
    "unroll": 1,
    "grain": 1 << 20,
}


def ratios(baseline, *others, seconds=3.0):
    """The median ratio of each of `others` to `baseline`. A function that returns a float has timed itself."""
    functions, rounds, end = [baseline, *others], [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds) < 9:
        times = {}
        for function in functions[:: -1 if len(rounds) % 2 else 1]:
            function()  # It gets the caches back.
            start = time.perf_counter()
            result = function()
            times[function] = result if isinstance(result, float) else time.perf_counter() - start
        rounds.append([times[function] / times[baseline] for function in others])
    return np.median(rounds, axis=0)


def profiler(threads, rounds, workloads):
    """The cost of taking the times, without making a report."""
    model = gk.compile(model_path("minilm"), threads=threads)
    executor = model.session.executable.executor()
    for workload in among(workloads, *MINILM):
        feeds = workload.feeds()
        cost, total = ratios(
            lambda feeds=feeds: executor.run(feeds),
            lambda feeds=feeds: executor.trace(feeds),
            lambda feeds=feeds: float(np.diff(executor.trace(feeds)[1].steps).sum() / 1e9),
        )
        yield f"{workload}, profiled", f"steps add up to {total:.3f}", "an unprofiled run", f"{cost:.3f}x the time"

    builder = gk.Builder()
    y = gk.ops.softmax(gk.ops.layer_norm(builder.input("x", "float32", [256, 1024])) @ np.ones((1024, 1024), "f"))
    heaviest = gk.compile(builder.build({"y": y}), threads=threads).profile({"x": np.ones((256, 1024), "f")}).by_op[0]
    yield "a product between two row kernels", f"{heaviest.name} gets {heaviest.percent:.0f}%", "", ""


def scope(threads, rounds, workloads):
    """A closed scope leaves the very code that ran before, so its rows show the noise."""
    plain, scoped = (gk.compile(model_path("minilm"), threads=threads) for _ in range(2))
    for workload in among(workloads, *MINILM):
        feeds = workload.feeds()
        with scoped.scope() as opened:
            unread, read = ratios(
                lambda feeds=feeds: plain.run(feeds),
                lambda feeds=feeds: scoped.run(feeds),
                lambda feeds=feeds, opened=opened: (scoped.run(feeds), opened.next_frame()),
            )
        (closed,) = ratios(lambda feeds=feeds: plain.run(feeds), lambda feeds=feeds: scoped.run(feeds), seconds=6)
        yield (
            f"{workload}, unfiltered scope",
            f"{read:.2f}x with reading the frame",
            "a plain run",
            f"{unread:.2f}x the time",
        )
        yield f"{workload}, closed scope", "", "a model that never had one", f"{closed:.3f}x the time"


def probe(threads, rounds, workloads):
    """50 calls with the default options, on MiniLM at 128 tokens."""
    model = gk.compile(model_path("minilm"), threads=threads)
    verdicts = [gk.probe(model, model, [MINILM[1].feeds()]) for _ in range(50)]
    ratio = median(verdict.candidate_ms / verdict.reference_ms for verdict in verdicts)
    yield (
        "probe of a model against itself",
        f"{sum(v.candidate_faster for v in verdicts)} of 50 faster",
        "",
        f"{ratio:.3f}x the time",
    )


def tuner(threads, rounds, workloads):
    """`graphkiln tune` with its default budget. The result is then compiled afresh, and timed against the default.

    The bad schedule has tiles of one row and one vector, in blocks 16 deep.
    """
    bad = [(workload, "a bad schedule") for workload in among(workloads, MINILM[1])]
    for workload, start in [*bad, *((workload, "the default") for workload in among(workloads, *WORKLOADS))]:
        path, feeds = model_path(workload.model), workload.feeds()
        default = gk.compile(path, threads=threads)
        with tempfile.TemporaryDirectory() as folder:
            file, inputs = Path(folder, "tuning.json"), Path(folder, "inputs.npz")
            np.savez(inputs, **feeds)
            keys = [step.about.key for step in default.session.executable.plan.steps] * (start != "the default")
            file.write_bytes(
                tuning_file.updated(file, default.session.recipe.device, "", Tuning(dict.fromkeys(keys, BAD_CHOICES)))
            )
            command = [Path(sys.executable).with_name("graphkiln"), "tune", path, "-i", inputs, "--tuning", file]
            began = time.perf_counter()
            result = json.loads(subprocess.check_output([*command, "--threads", str(threads), "--json"]))
            took, tuned = time.perf_counter() - began, gk.compile(path, threads=threads, tuning=file)
        (ratio,) = ratios(lambda: default.run(feeds), lambda: tuned.run(feeds))  # noqa: B023
        outcome = f"{result['before_ms']:.2f} to {result['after_ms']:.2f} ms" if result["path"] else "nothing kept"
        yield f"{workload}, tuned from {start}", f"{outcome}, in {took:.0f} s", "the default", f"{ratio:.3f}x the time"
        if result["path"]:
            print(
                *(f"  {kernel['name']}: {kernel['choices']}" for kernel in result["kernels"]), sep="\n", file=sys.stderr
            )


SUITES = {suite.__name__: suite for suite in (profiler, scope, probe, tuner)}
