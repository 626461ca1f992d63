"""Profiles: a run's trace, in the model's own names."""

import json
import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from graphkiln.base.forks import fork_safe
from graphkiln.base.log import log
from graphkiln.engine.programs import Observer
from graphkiln.engine.runner import Runner
from graphkiln.ir.plan import Launch, Transfer
from graphkiln.ir.skipping import Skipped
from graphkiln.ir.text.syntax import format_shape
from graphkiln.runtime.executor import Trace
from graphkiln.runtime.storage.atomic import write_file

_TOP_SHAPES = 40
_NEAR, _BRIEF_MS = 0.6, 0.005


@dataclass(frozen=True)
class Roofline:
    """The most that the machine was measured to do."""

    gflops: float
    gbps: float  # From main memory.


@dataclass(frozen=True)
class Step:
    index: int
    name: str  # The node of the model that does most of its work, or else its kernel.
    op: str  # Its anchor, or else that node's op.
    kernel: str
    nodes: tuple[str, ...]
    shape: tuple[int, ...]
    ms: float
    gflops: float
    gbps: float
    roofline: float | None  # The greater of its shares of the machine's arithmetic and bandwidth.
    limit: str | None = None  # What keeps it from the peak of arithmetic, as far as can be told.


@dataclass(frozen=True)
class Row:
    name: str
    ms: float
    calls: int
    percent: float


@dataclass(frozen=True)
class Profile:
    name: str
    steps: tuple[Step, ...]  # In the order in which they ran.
    _trace: Trace = field(repr=False, compare=False)

    @cached_property
    def total_ms(self) -> float:
        return sum(step.ms for step in self.steps)

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """The positions that this run did not compute, since nothing reads them."""
        return tuple(each.at(self._trace.sizes) for each in self._trace.plan.skipped)

    @property
    def by_op(self) -> tuple[Row, ...]:
        return self._group(lambda step: step.op)

    @property
    def by_shape(self) -> tuple[Row, ...]:
        return self._group(lambda step: f"{step.op} {format_shape(step.shape)}")

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that Perfetto opens, with a track for each thread."""
        trace, events = self._trace, []
        origin = min((trace.steps[step.index, 0] for step in self.steps), default=0)
        for thread, (track, spans) in enumerate(trace.tracks.items()):
            events.append({"ph": "M", "name": "thread_name", "pid": 0, "tid": thread, "args": {"name": track}})
            for step in (step for step in self.steps if spans[step.index, 1]):
                start, end = (spans[step.index] - origin) / 1e3
                args = {"kernel": step.kernel, "shape": step.shape, "nodes": step.nodes}
                event = {"ph": "X", "name": step.name, "cat": step.op, "ts": start, "dur": end - start, "args": args}
                events.append({**event, "pid": 0, "tid": thread})
        write_file(Path(path), json.dumps({"traceEvents": events}).encode())

    def __str__(self) -> str:
        lines = [f"graph {self.name!r}: {len(self.steps)} steps, {self.total_ms:.3f} ms"]
        lines += [f"skipped: {each}" for each in self.skipped]
        for title, rows in (("by op", self.by_op), ("by op and output shape", self.by_shape[:_TOP_SHAPES])):
            lines += ["", f"{'ms':>10} {'calls':>6} {'%':>6}  {title}"]
            lines += [f"{row.ms:10.3f} {row.calls:6} {row.percent:6.1f}  {row.name}" for row in rows]
        return "\n".join(lines) + "\n"

    def _group(self, key: Callable[[Step], str]) -> tuple[Row, ...]:
        times = defaultdict(list)
        for step in self.steps:
            times[key(step)].append(step.ms)
        rows = (Row(name, sum(ms), len(ms), 100 * sum(ms) / (self.total_ms or 1)) for name, ms in times.items())
        return tuple(sorted(rows, key=lambda row: -row.ms))


def make_profile(trace: Trace, roofline: Roofline | None = None) -> Profile:
    plan, sizes, steps = trace.plan, trace.sizes, []
    runs = Counter(plan.unrolled(range(len(plan.steps)), sizes))
    for index, (step, (start, end)) in enumerate(zip(plan.steps, trace.steps.tolist(), strict=True)):
        nanoseconds = max(end - start, 1)
        if isinstance(step, Transfer):
            buffer = plan.buffers[step.buffers[0]]
            rate = sizes(buffer.nbytes) / nanoseconds
            steps.append(
                Step(
                    index, buffer.name, "transfer", "", (), sizes.shape(buffer.shape), nanoseconds / 1e6, 0, rate, None
                )
            )
        elif isinstance(step, Launch) and sizes(step.tasks):
            about = step.about
            gflops, gbps = (runs[index] * sizes(amount) / nanoseconds for amount in (about.flops, about.nbytes))
            share = max(gflops / roofline.gflops, gbps / roofline.gbps) if roofline else None
            name, shape = about.origin or step.kernel, sizes.shape(about.shape)
            found = Step(
                index, name, about.op, step.kernel, about.origins, shape, nanoseconds / 1e6, gflops, gbps, share
            )
            steps.append(replace(found, limit=_limit(found, step, trace, roofline)) if roofline else found)
    return Profile(plan.name, tuple(steps), trace)


def _limit(step: Step, launch: Launch, trace: Trace, roofline: Roofline) -> str | None:
    threads = 1 if launch.on_gpu else len(trace.tracks.keys() - {"gpu"})
    causes = {
        None: step.gflops >= _NEAR * roofline.gflops,
        "bandwidth": step.gbps >= _NEAR * roofline.gbps,
        "overhead": step.ms < _BRIEF_MS,
        "too few tasks": trace.sizes(launch.tasks) < threads,
        "scalar loads": launch.about.gathers,
        "recomputation": launch.about.recomputes,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


class Reporter:
    """The observer behind `GRAPHKILN_PROFILE`: appends a report to a file after every run."""

    def __init__(self, path: str) -> None:
        self._path, self._lock, self._warned = Path(path).absolute(), fork_safe(threading.RLock()), False

    def __call__(self, runner: Runner, trace: Trace) -> None:
        report = f"{make_profile(trace)}\n"
        with self._lock:
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(report)
            except OSError as error:
                if not self._warned:
                    log.warning("GRAPHKILN_PROFILE: cannot write %s: %s", self._path, error.strerror)
                self._warned = True


def log_compute(runner: Runner, trace: Trace) -> None:
    log.debug("compute took %.3f ms", (trace.steps[:, 1] - trace.steps[:, 0]).sum() / 1e6)


@cache
def _reporters() -> tuple[Observer, ...]:
    return (Reporter(path),) if (path := os.environ.get("GRAPHKILN_PROFILE")) else ()


def standing_observers() -> tuple[Observer, ...]:
    """Those that the environment asks for, on every model."""
    return (*_reporters(), log_compute) if log.isEnabledFor(logging.DEBUG) else _reporters()


def median_trace(traces: Sequence[Trace]) -> Trace:
    """The one whose total is the median."""
    return sorted(traces, key=lambda trace: int((trace.steps[:, 1] - trace.steps[:, 0]).sum()))[len(traces) // 2]
