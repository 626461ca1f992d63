"""Looks for cliffs: each ONNX op family beside onnxruntime, and each function of `gk.jit` beside NumPy.

There are too many cases for a process each, so the two engines take turns in this one. `CASES=word,word` picks some.
"""

import os
import time
from functools import partial
from statistics import geometric_mean, median

import numpy as np

import graphkiln as gk
from benchmarks.workloads import relative_error

_TURN, _PAUSE = 0.03, 0.06  # Seconds. In the pause, idle threads stop spinning.
_BLAS_PAUSE = 0.25  # Those of NumPy's BLAS spin longer, and would take a core from the next turn.


def _turn(call, pause=_PAUSE):
    times, end = [], time.perf_counter() + _TURN
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(pause)
    return median(times)


def chosen(cases):
    words = os.environ.get("CASES", "").split(",")
    return {name: make for name, make in cases.items() if any(word in name for word in words)}


def _sweep(calls, peer, limit, rounds, pause=_PAUSE):
    """Each of `calls` is a name, and our call and the peer's, which give an array or several."""
    ratios = {}
    for name, ours, theirs in calls:
        actual, expected = (np.nan_to_num(np.array(call(), np.float64)) for call in (ours, theirs))
        if not (np.array_equal(actual, expected) or relative_error(actual, expected) <= 1e-4):
            raise SystemExit(f"the engines disagree on {name}")
        time.sleep(_BLAS_PAUSE)
        own, other = np.array([(_turn(ours), _turn(theirs, pause)) for _ in range(min(rounds, 5))]).T
        ratios[name] = median(own / other)
        yield (
            name,
            f"{median(own) * 1e3:.3f} ms",
            f"{peer} {median(other) * 1e3:.3f} ms",
            f"{ratios[name]:.2f}x the time",
        )
    slow = ", ".join(f"{name} ({ratio:.1f}x)" for name, ratio in ratios.items() if ratio > limit) or "none"
    yield f"all {len(ratios)}, geometric mean", "", peer, f"{geometric_mean(ratios.values()):.2f}x the time"
    yield f"over {limit}x the time", slow, peer, ""


def ops(threads, rounds, workloads):
    import onnxruntime as ort

    from benchmarks.op_cases import CASES

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4

    def calls(name, make):
        proto, feeds = make()
        model, peer = gk.compile(proto, threads=threads), ort.InferenceSession(proto.SerializeToString(), options)
        return name, lambda: model.run(feeds)["y"], lambda: peer.run(None, feeds)[0]

    yield from _sweep((calls(*case) for case in chosen(CASES).items()), "onnxruntime", 1.25, rounds)


def numpy(threads, rounds, workloads):
    from benchmarks.numpy_cases import CASES

    def calls(name, make):
        function, *args = make()
        return name, partial(gk.jit(lambda *x: function(*x), threads=threads), *args), partial(function, *args)

    yield from _sweep((calls(*case) for case in chosen(CASES).items()), "NumPy", 1.5, rounds, _BLAS_PAUSE)


SUITES = {suite.__name__: suite for suite in (ops, numpy)}
