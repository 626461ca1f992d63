"""A scope's frames: taken from the arena after each run, queued, and turned into dicts for whoever reads them."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.forks import fork_safe
from graphkiln.engine.programs import Compiled
from graphkiln.engine.runner import Runner
from graphkiln.ir.dims import Shape
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.plan import ALIGNMENT, SUMMARY, Place, Watched
from graphkiln.ir.signature import suggest
from graphkiln.runtime.executor import Executable, Trace

MAX_WAITING = 32


@dataclass(frozen=True)
class Entry:
    """What is the same about a node in every frame."""

    name: str
    op: str
    dtype: DType
    shape: Shape
    on_gpu: bool
    src: tuple[int, ...] = ()
    plumbing: bool = False
    leaf: str | None = None
    watched: Watched | None = None
    view: Callable[[Array, Sizes], Array] | None = None  # Set if it only rearranges the watched value's elements.
    steps: tuple[int, ...] = ()  # Those whose time is shown here. No step is in two entries.
    origin: str = ""  # The model's node that made it.
    fused: tuple[str, ...] = ()  # Of a kernel's result: all the model's nodes in that kernel.
    maker: str = ""  # Of a kernel's result: the node whose value it is. `origin` is then the kernel's main node.
    weight: Callable[[], Sequence[float]] | None = None  # Gives the figures of `SUMMARY`.


class Instrumented:
    """What a scope runs in the place of one program."""

    def __init__(self, executable: Executable, entries: Sequence[Entry]) -> None:
        self.executable, self.entries, plan = executable, entries, executable.plan
        self.types = [str(entry.dtype) for entry in entries]
        # On each device, the summaries lie one after another.
        sides = (
            [slot.buffer for slot in plan.arena(on_gpu) if plan.buffers[slot.buffer].place is Place.SUMMARY]
            for on_gpu in (False, True)
        )
        self.sides = [side for side in sides if side]
        self.rows = {buffer: row for row, buffer in enumerate(buffer for side in self.sides for buffer in side)}
        self.watching = [number for number, step in plan.launches().items() if step.about.op == "watch"]


@dataclass(frozen=True)
class _Capture:
    seq: int
    of: Instrumented
    trace: Trace
    summaries: list[Array]  # For each device.
    taken_ms: float


class Scope:
    """Live statistics of a model's values. Get one from `Model.scope`, and close it."""

    def __init__(self, instrument: Callable[[Compiled], Instrumented], on_close: Callable[[], None]) -> None:
        self._instrument: Callable[[Compiled], Instrumented] | None = instrument
        self._on_close = on_close
        self._built: dict[Executable, Instrumented] = {}
        self._changed = fork_safe(threading.Condition())
        self._waiting: deque[_Capture] = deque(maxlen=MAX_WAITING)
        self._seq, self.closed = 0, False
        self._latest: Runner | None = None

    def next_frame(self, timeout: float | None = None) -> dict[str, Any] | None:
        """The oldest frame that is waiting, as a JSON-ready dict. None after `timeout` seconds, or once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.closed, None if timeout == math.inf else timeout)
            capture = self._waiting.popleft() if self._waiting else None
        return self._frame(capture) if capture else None

    def tensor(self, name: str) -> Array:
        """A copy of a captured value, from the latest run."""
        names = {entry.name for each in list(self._built.values()) for entry in _captured(each)}
        if name not in names and not self.closed:
            raise GraphkilnError(f"the scope does not capture {name!r}{suggest(name, names)}")
        runner = self._latest
        with runner.lock if runner else nullcontext():
            executor, trace = (runner and runner.observed) or (None, None)
            if executor and trace and executor.executable in self._built:
                for entry in _captured(self._built[executor.executable]):
                    if entry.name == name and entry.watched:
                        flat = executor.read(entry.watched.value, entry.watched.value).view(entry.dtype)
                        return (
                            entry.view(flat, trace.sizes)
                            if entry.view
                            else flat.reshape(trace.sizes.shape(entry.shape))
                        )
        raise GraphkilnError(
            f"the scope has no {name!r}: it is closed, or its latest run, if any, failed or did not compute that"
        )

    def close(self) -> None:
        """Switches the model back to its own plan, and frees the captured values."""
        with self._changed:
            closing, self.closed, self._latest = not self.closed, True, None
            self._instrument, self._built = None, {}
            self._waiting.clear()
            self._changed.notify_all()
        if closing:
            self._on_close()

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest serves the model.

    def executable_for(self, program: Compiled) -> Executable:
        instrument = self._instrument
        if instrument is None:
            return program.executable
        instrumented = instrument(program)
        self._built[instrumented.executable] = instrumented
        return instrumented.executable

    def observe(self, runner: Runner, trace: Trace) -> None:
        """On the model's thread, so it does no more than copy the figures."""
        assert runner.observed
        start, executor = time.perf_counter(), runner.observed[0]
        if (instrumented := self._built.get(executor.executable)) is None:
            return
        summaries = [executor.read(side[0], side[-1]) for side in instrumented.sides]
        with self._changed:
            if not self.closed:
                taken_ms = (time.perf_counter() - start) * 1e3
                self._waiting.append(_Capture(self._seq, instrumented, trace, summaries, taken_ms))
                self._seq, self._latest = self._seq + 1, runner
                self._changed.notify()

    def _frame(self, capture: _Capture) -> dict[str, Any]:
        sizes, times = capture.trace.sizes, (np.diff(capture.trace.steps)[:, 0] / 1e6).tolist()
        figures = [side.view(np.float64).tolist() for side in capture.summaries]
        stride = ALIGNMENT // 8
        rows = [side[at : at + len(SUMMARY)] for side in figures for at in range(0, len(side), stride)]
        shapes = {shape: sizes.shape(shape) for shape in {entry.shape for entry in capture.of.entries}}
        nodes = []
        for entry, dtype in zip(capture.of.entries, capture.of.types, strict=True):
            shape = shapes[entry.shape]
            node: dict[str, Any] = {
                "name": entry.name,
                "op": entry.op,
                "type": dtype,
                "shape": list(shape),
                "buffer": "gpu" if entry.on_gpu else "cpu",
                "src": list(entry.src),
            }
            summary = rows[capture.of.rows[entry.watched.summary]] if entry.watched else entry.weight and entry.weight()
            stats = _stats(math.prod(shape), *summary) if summary else None
            if entry.leaf:
                node |= {"leaf": entry.leaf} | ({"leaf_stats": stats} if stats else {})
            else:
                node |= {
                    "plumbing": entry.plumbing,
                    "ms": sum((times[step] for step in entry.steps), 0.0),
                    "stats": stats,
                }
            made_by = {"node": entry.origin, "fused": list(entry.fused), "maker": entry.maker}
            node |= {key: value for key, value in made_by.items() if value}
            nodes.append(node)
        return {
            "seq": capture.seq,
            "n_nodes": len(nodes),
            "n_leafs": sum("leaf" in node for node in nodes),
            "t_capture_ms": capture.taken_ms + sum(times[step] for step in capture.of.watching),
            "nodes": nodes,
        }


def _captured(instrumented: Instrumented) -> list[Entry]:
    return [entry for entry in instrumented.entries if entry.watched and not entry.leaf]


def _stats(
    n: int, finite: float, nan: float, zero: float, low: float, high: float, total: float, squares: float
) -> dict[str, Any]:
    """The arguments after `n` are those of `SUMMARY`."""
    stats: dict[str, Any] = {"n": n, "n_nan": int(nan), "n_inf": n - int(finite + nan), "n_zero": int(zero)}
    if finite:
        stats["min"], stats["max"] = low, high
        stats["mean"] = total / finite if math.isfinite(total) else None  # Sums of float64 values can overflow.
        stats["rms"] = math.sqrt(squares / finite) if math.isfinite(squares) else None
    return stats
