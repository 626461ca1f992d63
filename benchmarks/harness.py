"""Starts engines and makes them take turns.

Each engine has its own process, the same threads and the same inputs, and the outputs are compared first. The order of
the turns alternates. A ratio is the median over the turns, against the faster peer.
"""

import os
import pickle
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import relative_error

OURS = "graphkiln"
PAUSE = 0.25  # Seconds between turns, for the last engine's threads to stop spinning.
TURN = 0.4  # Seconds of runs in one turn.


class Reply(NamedTuple):
    output: np.ndarray
    times: list[float]
    peak_bytes: int


class Engine(ExitStack):
    def __init__(self, name: str, model: Path, threads: int, **environment: str) -> None:
        super().__init__()
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.engine", name, str(model), str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **environment},
        )
        self.process = self.enter_context(process)

    def run(self, feeds: dict[str, np.ndarray] | tuple, runs: int = 1) -> Reply:
        pickle.dump((feeds, runs), self.process.stdin)
        self.process.stdin.flush()
        return Reply(*pickle.load(self.process.stdout))


def alternating(names: list[str], rounds: int):
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE)
            yield name


def _errors(replies: dict[str, Reply], reference: str, tolerance: float, model: Path) -> dict[str, float]:
    if len(set((shapes := {name: reply.output.shape for name, reply in replies.items()}).values())) > 1:
        raise SystemExit(f"the engines disagree on the shape of {model.name}'s output: {shapes}")
    errors = {name: relative_error(reply.output, replies[reference].output) for name, reply in replies.items()}
    if not all(error <= tolerance for error in errors.values()):
        raise SystemExit(f"the engines disagree on {model.name}: {errors}")
    return errors


def race(
    model: Path,
    feeds: dict[str, np.ndarray],
    peers: list[str],
    threads: int,
    rounds: int,
    tolerance=1e-4,
    ours=OURS,
    files=None,
) -> dict:
    """Each engine's median seconds, our error, and the median over the rounds of our speed-up on the fastest peer.

    With a `tolerance` of None, outputs are not compared, and may differ in length. `files` gives an engine its own.
    """
    with ExitStack() as stack:
        engines, first = {}, {}
        for name in (ours, *peers):
            engines[name] = stack.enter_context(Engine(name, (files or {}).get(name, model), threads))
            first[name] = engines[name].run(feeds, 5)
        error = None if tolerance is None else _errors(first, peers[0], tolerance, model)[ours]
        runs = min(max(int(TURN / min(first[ours].times)), 3), 20_000)
        turns = {name: [] for name in engines}
        for name in alternating(list(engines), rounds):
            turns[name].append(median(engines[name].run(feeds, runs).times))
    seconds = {name: median(times) for name, times in turns.items()}
    fastest = min(peers, key=seconds.get)
    speedup = median(theirs / own for theirs, own in zip(turns[fastest], turns[ours], strict=True))
    return {"seconds": seconds, "speedup": speedup, "error": error}


def race_in_process(calls, rounds):
    """Each call's median seconds, and a function for the median over the rounds of one's time over another's."""
    turns = {name: [] for name in calls}
    for call in calls.values():
        call()
    for name in alternating(list(calls), rounds):
        start = time.perf_counter()
        calls[name]()
        turns[name].append(time.perf_counter() - start)
    return {name: median(times) for name, times in turns.items()}, lambda a, b: median(np.divide(turns[a], turns[b]))


def race_row(title: str, result: dict, ours=OURS) -> tuple[str, ...]:
    times = {name: f"{seconds * 1e3:.2f} ms" for name, seconds in result["seconds"].items()}
    own = times.pop(ours)
    return title, own, ", ".join(map(" ".join, times.items())), f"{result['speedup']:.2f}x faster"
