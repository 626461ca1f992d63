"""One engine's process in a comparison. It imports nothing of the other engine, whose memory would count."""

import os
import pickle
import resource
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

OURS, PEER, UNOPTIMIZED = "graphkiln", "onnxruntime", "onnxruntime with its optimiser off"

Run = Callable[[dict[str, Any]], dict[str, Any]]


class Turn(NamedTuple):
    seconds: float  # The median run.
    peak_bytes: int


def main() -> None:
    """Replies to a task with its outputs, and to each number of seconds with a `Turn`. A string is an error."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may get among the replies.

    def reply(content: object) -> None:
        pickle.dump(content, replies)
        replies.flush()

    engine, path, feeds, threads, options = pickle.load(sys.stdin.buffer)
    try:
        run = _graphkiln(path, threads, options) if engine == OURS else _onnxruntime(path, threads, engine == PEER)
        reply(run(feeds))
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr, attr-defined, unused-ignore]
            reply(_turn(run, feeds, pickle.load(sys.stdin.buffer)))
    except Exception as error:
        reply(str(error).strip())


def _graphkiln(path: str, threads: int, options: dict[str, Any]) -> Run:
    run: Run = import_module("graphkiln").compile(path, threads=threads, **options).run
    return run


def _onnxruntime(path: str, threads: int, optimized: bool) -> Run:
    ort = import_module(PEER)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def _turn(run: Run, feeds: dict[str, Any], seconds: float) -> Turn:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run(feeds)
        times.append(time.perf_counter() - start)
    return Turn(sorted(times)[len(times) // 2], peak_bytes())


def peak_bytes() -> int:
    """On Linux, `ru_maxrss` would include the parent's size at the fork."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
