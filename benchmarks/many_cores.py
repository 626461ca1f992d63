"""Many cores, simulated: a run's tasks are timed one by one, and then replayed on any number of workers.

The replay follows the dispatcher's rules for teams, ranges and stealing. It ignores memory bandwidth, and what it costs
one core to read another's results.
"""

import ctypes
import heapq
import math
import time
from statistics import median
from typing import NamedTuple
from unittest import mock

import numpy as np

import graphkiln as gk
from benchmarks.models import model_path
from benchmarks.workloads import DAC, MINILM, PIPER, RESNET, WORKLOADS, among
from graphkiln.ir.plan import abi
from graphkiln.runtime.cpu.frame import Frame

WORKERS = (4, 8, 16, 32, 64)
_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Step(NamedTuple):
    kernel: str
    team: int
    warm: np.ndarray  # Each task's nanoseconds after the one before it, whose scratch it may reuse,
    cold: np.ndarray  # and after any other.

    def cost(self, task, last):
        if last == task - 1:
            return self.warm[task]
        saved = self.cold[last] - self.warm[last] if last == task + 1 else 0
        return max(self.cold[task] - max(saved, 0), self.cold[task] / 2)


def timed_tasks(models, feeds, rounds):
    """For each model, the steps of one run, as they are shared out for its threads. All their tasks run on this one.

    The models take turns, so that a slow spell of the machine falls on all of them.
    """
    runners = [model.runner() for model in models]
    runs = {(runner, warm): [] for runner in runners for warm in (True, False)}

    def one_by_one(frame, start, stop):
        words, scratch = frame.words, ctypes.c_int64.from_address(frame.words[abi.SCRATCH])
        for number, row in enumerate(frame._steps[start:stop].tolist(), start):
            kernel, times = _KERNEL(row[abi.ENTRY]), np.empty(row[abi.TASKS])
            words[abi.CUT], place = row[abi.CUTS], ctypes.addressof(scratch)
            for task in range(len(times)):
                if not (warm and task):
                    scratch.value = -1
                began = time.perf_counter_ns()
                kernel(frame._address, row[abi.SLOTS], task, place)
                times[task] = time.perf_counter_ns() - began
            steps.append((frame.code.launches[number].kernel, row[abi.TEAM], times))

    with mock.patch.object(Frame, "run", one_by_one):
        for runner, warm in [*runs] * rounds:
            runs[runner, warm].append(steps := [])
            runner.run(feeds)
    call = _call_cost()

    def least(runner, number):
        times = (np.min([steps[number][2] for steps in runs[runner, warm]], 0) for warm in (True, False))
        return (np.maximum(each - call, 0) for each in times)

    return [
        [Step(kernel, team, *least(runner, n)) for n, (kernel, team, _) in enumerate(runs[runner, True][0])]
        for runner in runners
    ]


def _call_cost():
    function, times = _KERNEL(ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value), []
    for _ in range(1000):
        began = time.perf_counter_ns()
        function(0, 0, 0, 0)
        times.append(time.perf_counter_ns() - began)
    return min(times)


def replay(step):
    """The nanoseconds until the last task ends."""
    team, tasks = step.team, len(step.warm)
    ranges = [[-(-worker * tasks // team), -(-(worker + 1) * tasks // team)] for worker in range(team)]
    turns = [range(team), [0, *(2**n for n in range(team.bit_length()) if 2**n < team)]]
    idle, end = [(0, worker, -2) for worker in range(team)], 0
    while idle:
        now, worker, last = heapq.heappop(idle)
        end, victims = max(end, now), ((worker + turn) % team for turn in turns[worker > 0])
        if (victim := next((each for each in victims if ranges[each][0] < ranges[each][1]), None)) is not None:
            stolen = victim != worker
            task = ranges[victim][stolen] - stolen
            ranges[victim][stolen] += -1 if stolen else 1
            heapq.heappush(idle, (now + step.cost(task, last), worker, task))
    return end


def step_cost(steps=200):
    """The nanoseconds that two threads take over a shared step besides its tasks: posting, claiming and waiting.

    The steps are far too small to be worth sharing, so that the noise in their tasks' time does not hide that cost.
    """
    builder = gk.Builder()
    x = builder.input("x", "float32", [2, 128])
    weight = builder.constant(np.eye(128, dtype=np.float32))
    for _ in range(steps):
        x = gk.ops.relu(x @ weight)
    graph, feeds = builder.build({"y": x}), {"x": np.ones((2, 128), np.float32)}
    with mock.patch("graphkiln.runtime.cpu.sizing._WORKER_SHARE", 1):
        one, two = (gk.compile(graph, threads=count).benchmark(feeds, 20, 200).median_ms for count in (1, 2))
    return (two - one / 2) * 1e6 / steps


def simulated_ns(steps, each_step):
    """A team's step is taken to cost that of two threads for each doubling."""
    return sum(replay(step) + each_step * math.log2(step.team) for step in steps)


def many_cores(threads, rounds, workloads):
    """Each task counts by the least of 7 times. The gain on two real cores checks the simulation."""
    each_step = median(step_cost() for _ in range(3))
    yield "a shared step of two threads, besides its tasks", f"{each_step / 1e3:.1f} µs", "", ""
    for workload in among(workloads, MINILM[1], WORKLOADS[4], RESNET, DAC, PIPER):
        path, feeds = model_path(workload.model), workload.feeds()
        models = [gk.compile(path, threads=count) for count in (1, 2, *WORKERS)]
        one, two, *many = (simulated_ns(steps, each_step) for steps in timed_tasks(models, feeds, rounds))
        turns = ([model.benchmark(feeds, 2, 5).median_ms for model in models[:2]] for _ in range(rounds))
        check = f"2 workers {one / two:.2f}x, and measured {median(alone / pair for alone, pair in turns):.2f}x"
        gains = ", ".join(f"{one / each:.1f}x" for each in many)
        yield f"{workload}, SIMULATED on {', '.join(map(str, WORKERS))} workers", gains, "one worker", check


SUITES = {"many_cores": many_cores}
