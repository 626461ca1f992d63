"""The measurements. Each suite yields rows of (what, our figure, what it is compared with, ratio)."""

import math
import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import numpy as np
from onnx import TensorProto, helper, save

import graphkiln as gk
from benchmarks.harness import OURS, Engine, alternating, race, race_row
from benchmarks.instruments import ratios
from benchmarks.models import SPECTRUM, kokoro_halves, model_path
from benchmarks.workloads import DAC, KOKORO, MINILM, PIPER, SMALL_NETWORKS, WORKLOADS, Workload, among, relative_error
from graphkiln.engine.devices import open_device
from graphkiln.instruments.roofline import roofline_of
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan import arena_layout, peak_live_bytes

PEERS = ["onnxruntime", "openvino"]


def speed(threads, rounds, workloads):
    """Turns of about 0.4 s. OpenVINO is held to float32, which is not its default on every CPU."""
    speedups = {}
    for workload in among(workloads, *WORKLOADS, *SMALL_NETWORKS):
        peers = PEERS[:1] if workload.model == "effnet" else PEERS  # OpenVINO refuses its last pool.
        result = race(model_path(workload.model), workload.feeds(), peers, threads, rounds, workload.tolerance)
        speedups[workload] = result["speedup"]
        yield race_row(f"{workload}, error {result['error']:.1e}", result)
    for name, group in (
        ("minilm", MINILM),
        ("the eight dense workloads", WORKLOADS),
        ("the small networks", SMALL_NETWORKS),
    ):
        if speedups.keys() >= set(group):
            mean = geometric_mean(speedups[workload] for workload in group)
            yield f"{name}, geometric mean", "", "the faster peer", f"{mean:.2f}x faster"


def floors(threads, rounds, workloads):
    """How far each workload is from doing its direct multiplies at the machine's peak, and where its time goes.

    It takes the median of 9 profiled runs. The peak is the roofline of `graphkiln doctor`. Winograd's method needs
    fewer multiplies, so convs can go under the floor.

    ResNet's later 3 x 3 convs have too few positions for a large Winograd transform to repay the reading of its
    weights. Deeper slices of weights gain nothing overall, and cost short inputs up to 18%. Weights in huge pages would
    gain 1 to 6%, but processes could not share them.
    """
    peak = roofline_of(open_device("cpu"), threads, again=True).gflops
    for workload in among(workloads, *WORKLOADS):
        profile = gk.compile(model_path(workload.model), threads=threads).profile(workload.feeds(), iterations=rounds)
        floor = sum(step.gflops * step.ms for step in profile.steps) / peak
        shares = ", ".join(f"{row.name} {row.percent:.0f}%" for row in profile.by_op if row.percent >= 5)
        yield (
            f"{workload}: {shares}",
            f"{profile.total_ms:.2f} ms",
            f"{floor:.2f} ms at {peak:.0f} GFLOP/s",
            f"{profile.total_ms / floor:.2f}x the floor",
        )


def kokoro_errors(workload, threads):
    """The phase of its STFT jumps by a whole turn when a sign rounds the other way, so it is checked in halves."""
    feeds = workload.feeds()
    for name, half in zip(("up to its STFT", "after its STFT"), kokoro_halves(workload.model), strict=True):
        with Engine(OURS, half, threads) as ours, Engine(PEERS[0], half, threads) as peer:
            actual, expected = ours.run(feeds).output, peer.run(feeds).output
        if actual.shape != expected.shape:  # The peer's spectrum would not fit our durations in the second half.
            yield f"{workload} {name}, shape", str(actual.shape), f"{PEERS[0]} {expected.shape}", ""
            return
        yield f"{workload} {name}, relative L2 error", f"{relative_error(actual, expected):.1e}", PEERS[0], ""
        feeds |= {SPECTRUM: expected}


def kokoro(threads, rounds, workloads):
    """It is timed whole, and checked in halves: both engines get the same spectrum for the second.

    The first half ends in a sine whose phase adds up over the whole utterance. There, onnxruntime differs from itself
    by 3e-3 when its optimiser is turned off.
    """
    yield from kokoro_errors(KOKORO, threads)
    yield race_row(str(KOKORO), race(model_path("kokoro"), KOKORO.feeds(), PEERS[:1], threads, rounds, math.inf))


def winograd(threads, rounds, workloads):
    """Against our own `winograd=False`."""
    for workload in among(workloads, DAC, PIPER):
        path = model_path(workload.model)
        result = race(path, workload.feeds(), ["no_winograd"], threads, rounds, workload.tolerance)
        yield race_row(f"{workload}, with Winograd, which differs by {result['error']:.1e}", result)


def scaling(threads, rounds, workloads):
    """Ten times the input. A voice chooses how long its audio is, so that ratio is given too."""
    for short in among(workloads, DAC, PIPER):
        long, model = replace(short, length=10 * short.length), gk.compile(model_path(short.model), threads=threads)
        runs, samples, arenas = [], [], []
        for feeds in (short.feeds(), long.feeds()):
            executor = model.session.executable.executor()
            outputs, trace = executor.trace(feeds)
            runs.append(partial(executor.run, feeds))
            samples.append(next(iter(outputs.values())).size)
            arenas.append(arena_layout(trace.plan, trace.sizes)[1])
        title, (time_ratio,) = f"{long}, {samples[1] / samples[0]:.2f}x the audio", ratios(*runs)
        yield f"{title}, time", "", str(short), f"{time_ratio:.2f}x the time"
        yield f"{title}, arena", f"{arenas[1]} B", f"{short} {arenas[0]} B", f"{arenas[1] / arenas[0]:.2f}x the size"


def accuracy(threads, rounds, workloads):
    """Five padded batches, from 1 x 1 to 2 x 301 tokens."""
    for model in ("minilm", "gpt2"):
        with Engine(OURS, model_path(model), threads) as ours, Engine(PEERS[0], model_path(model), threads) as peer:
            cases = [
                Workload(model, *size).feeds(padded=True) for size in ((1, 1), (1, 16), (3, 37), (5, 129), (2, 301))
            ]
            worst = max(relative_error(ours.run(feeds).output, peer.run(feeds).output) for feeds in cases)
        yield f"{model}, worst relative L2 error", f"{worst:.1e}", PEERS[0], ""


def plan(threads, rounds, workloads):
    """The arena holds the tensors between steps. Each thread also has scratch, which is not counted."""
    plan = gk.compile(model_path("minilm")).session.executable.plan
    yield "minilm, steps", str(len(plan.steps)), "", ""
    for workload in among(workloads, *MINILM):
        sizes = Sizes({"batch_size": workload.batch, "sequence_length": workload.length})
        arena, peak = arena_layout(plan, sizes)[1], peak_live_bytes(plan, sizes)
        yield f"{workload}, arena", f"{arena} B", f"peak of live bytes {peak} B", f"{arena / peak:.2f}x the size"


def startup(threads, rounds, workloads):
    """From starting a process to its first result."""
    for workload in among(workloads, MINILM[0], PIPER):
        yield from _startup(workload, threads, rounds)


def _startup(workload, threads, rounds):
    model, feeds = model_path(workload.model), workload.feeds()
    samples = {"cold": [], "warm": [], PEERS[0]: []}
    with tempfile.TemporaryDirectory() as folder:

        def first_result(case):
            cache = f"{folder}/warm" if case == "warm" else tempfile.mkdtemp(dir=folder)
            start = time.perf_counter()
            with Engine(case if case in PEERS else OURS, model, threads, GRAPHKILN_CACHE_DIR=cache) as engine:
                peak = engine.run(feeds).peak_bytes
                return time.perf_counter() - start, peak

        first_result("warm")
        for case in alternating(list(samples), rounds):
            samples[case].append(first_result(case))
    cold, warm, peer = (np.median(values, axis=0) for values in samples.values())
    for name, ours in (("empty cache", cold), ("warm cache", warm)):
        yield (
            f"{workload}, {name} to first result",
            f"{ours[0]:.2f} s",
            f"{PEERS[0]} {peer[0]:.2f} s",
            f"{ours[0] / peer[0]:.2f}x the time",
        )
    yield (
        f"{workload}, warm start, peak memory",
        f"{warm[1] / 1e6:.0f} MB",
        f"{PEERS[0]} {peer[1] / 1e6:.0f} MB",
        f"{warm[1] / peer[1]:.2f}x the size",
    )


def new_length(threads, rounds, workloads):
    """The first run at a length, less the median of the next ones. Lengths rise, so the arena has to grow each time."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Engine(OURS, model_path("minilm"), threads, GRAPHKILN_CACHE_DIR=cache) as engine,
    ):
        engine.run(MINILM[0].feeds(), 10)
        kernels = len(list(Path(cache, "kernels").iterdir()))
        runs = [engine.run(Workload("minilm", 1, length).feeds(), 8).times for length in range(17, 200, 9)]
        compiled = len(list(Path(cache, "kernels").iterdir())) - kernels
    extra = [(times[0] - median(times[1:])) * 1e3 for times in runs]
    yield (
        "a new length, extra time",
        f"{median(extra):.2f} ms, at worst {max(extra):.2f}",
        f"{compiled} kernels compiled",
        "",
    )


def call(threads, rounds, workloads):
    """A ReLU of 16 floats, through `run`."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [16]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "relu.onnx")
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
        result = race(path, {"x": np.linspace(-1, 1, 16, dtype=np.float32)}, PEERS[:1], threads, rounds)
    ours, peer = (f"{seconds * 1e6:.2f} us" for seconds in result["seconds"].values())
    yield "one call of a one-op graph", ours, f"{PEERS[0]} {peer}", f"{1 / result['speedup']:.2f}x the time"


def chain(threads, rounds, workloads):
    """Builds and compiles chains from an empty cache. Each step has a constant of its own."""
    per_node = {}
    for nodes in (7_500, 15_000, 30_000):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRAPHKILN_CACHE_DIR=cache):
            start = time.perf_counter()
            builder = gk.Builder()
            x = builder.input("x", "float32", ["n"])
            for step in range(nodes // 3):
                x = abs(x * 0.5 - (step + 1) / nodes)
            stats = gk.compile(builder.build({"y": x}), threads=threads).stats
            seconds = time.perf_counter() - start
        per_node[nodes] = seconds / stats.n_nodes
        ratio = f"{per_node[nodes] / per_node[7_500]:.2f}x the time a node"
        yield (
            f"a chain of {stats.n_nodes} nodes",
            f"{seconds:.1f} s, {stats.kernels_compiled} kernels",
            "the shortest chain",
            ratio,
        )


SUITES = {
    suite.__name__: suite
    for suite in (accuracy, speed, floors, kokoro, winograd, scaling, plan, startup, new_length, call, chain)
}
