"""Tuning to a tolerance, judged on inputs that the tuner did not see; and the scope's times against the profiler's."""

import time
from collections import Counter
from functools import partial
from statistics import geometric_mean

import numpy as np

import graphkiln as gk
from benchmarks.gguf_files import gguf_path
from benchmarks.harness import race_in_process
from benchmarks.models import model_path
from benchmarks.workloads import Workload, relative_error

_DENSE = Workload("minilm", 1, 128), Workload("whisper", 1, 3000), Workload("resnet50", 1, 224)
_AUDIO = Workload("piper", 1, 100), Workload("mimi_dec", 1, 50)


def _tuned(workload, tolerance, threads, rounds):
    plain, model = (gk.compile(model_path(workload.model), threads=threads) for _ in range(2))
    *cases, unseen = (workload.feeds(seed=seed) for seed in range(4))
    start = time.perf_counter()
    result = gk.tune(model, cases, 120, tolerance=tolerance)
    took, choices = time.perf_counter() - start, Counter(layer.arithmetic for layer in result.layers)
    error = max(map(relative_error, model.run(unseen).values(), plain.run(unseen).values()))
    seconds, ratio = race_in_process({"tuned": partial(model.run, unseen), "plain": partial(plain.run, unseen)}, rounds)
    return ratio("plain", "tuned"), (
        f"{workload} within {tolerance:.0e}, error {error:.1e}, tuned in {took:.0f} s",
        f"{seconds['tuned'] * 1e3:.1f} ms: {', '.join(f'{n} {how}' for how, n in choices.most_common())}",
        f"float32 {seconds['plain'] * 1e3:.1f} ms",
        f"{ratio('plain', 'tuned'):.2f}x faster",
    )


def tolerances(threads, rounds, workloads):
    """Each model is tuned on three seeded cases with a budget of 120 s, and then timed and compared on a fourth."""
    for tolerance in 1e-3, 1e-2, 5e-2:
        gains, rows = zip(*(_tuned(workload, tolerance, threads, rounds) for workload in _DENSE), strict=True)
        yield from rows
        yield f"within {tolerance:.0e}, geometric mean", "", "float32", f"{geometric_mean(gains):.2f}x faster"
    yield from (_tuned(workload, 1e-2, threads, rounds)[1] for workload in _AUDIO)


def scope_times(threads, rounds, workloads):
    """Each one's slowest layer, and the greatest difference in an op's share of the time."""
    language = gk.LanguageModel(gguf_path("F16"), threads=threads)._model
    for name, model, feeds in (
        ("piper-100", gk.compile(model_path("piper"), threads=threads), _AUDIO[0].feeds()),
        ("SmolLM2, one token", language, {"tokens": np.array([5]), "start": np.array(0)}),
    ):
        profile, shares = model.profile(feeds, iterations=rounds), Counter()
        with model.scope(mode="kernels") as scope:
            frames = [(model.run(feeds), scope.next_frame()["nodes"])[1] for _ in range(rounds + 2)][2:]
        seen = Counter()
        for nodes in zip(*frames, strict=True):
            seen[nodes[0].get("node", "")] += np.median([node.get("ms", 0) for node in nodes])
        layers, ops = Counter(), {step.name: step.op for step in profile.steps}
        for step in profile.steps:
            layers[step.name] += step.ms
        for layer in layers.keys() | seen.keys():
            shares[ops.get(layer)] += seen[layer] / seen.total() - layers[layer] / layers.total()
        slowest = [each.most_common(1)[0][0] for each in (seen, layers)]
        worst = max(map(abs, shares.values()))
        yield (
            f"{name}, the slowest layer",
            slowest[0],
            f"the profiler: {slowest[1]}",
            f"shares within {100 * worst:.1f} points",
        )


SUITES = {suite.__name__: suite for suite in (tolerances, scope_times)}
