"""A scope's frames: taken from the arena after each run, queued, and turned into dicts for whoever reads them."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.forks import fork_safe
from graphkiln.ir.dims import Shape
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.plan import ALIGNMENT, SUMMARY, Launch, Place, Plan, Watched
from graphkiln.ir.signature import suggest
from graphkiln.runtime.runner import Runner, Trace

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
    weight: Callable[[], Sequence[float]] | None = None  # Gives the figures of `SUMMARY`.


@dataclass(frozen=True)
class _Capture:
    seq: int
    trace: Trace
    summaries: list[Array]  # For each device.
    taken_ms: float


class Scope:
    """Live statistics of a model's values. Get one from `Model.scope`, and close it."""

    def __init__(self, plan: Plan, entries: Sequence[Entry], on_close: Callable[[], None]) -> None:
        self._entries, self._on_close = entries, on_close
        self._types = [str(entry.dtype) for entry in entries]
        # On each device, the summaries lie one after another.
        sides = (
            [slot.buffer for slot in plan.arena(on_gpu) if plan.buffers[slot.buffer].place is Place.SUMMARY]
            for on_gpu in (False, True)
        )
        self._sides = [side for side in sides if side]
        self._rows = {buffer: row for row, buffer in enumerate(buffer for side in self._sides for buffer in side)}
        self._watching = [n for n, s in enumerate(plan.steps) if isinstance(s, Launch) and s.about.op == "watch"]
        self._changed = fork_safe(threading.Condition())
        self._waiting: deque[_Capture] = deque(maxlen=MAX_WAITING)
        self._seq, self._closed = 0, False
        self._latest: Runner | None = None

    def next_frame(self, timeout: float | None = None) -> dict[str, Any] | None:
        """The oldest frame that is waiting, as a JSON-ready dict. None after `timeout` seconds, or once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, None if timeout == math.inf else timeout)
            capture = self._waiting.popleft() if self._waiting else None
        return self._frame(capture) if capture else None

    def tensor(self, name: str) -> Array:
        """A copy of a captured value, from the latest run."""
        captured = {entry.name: entry for entry in self._entries if entry.watched and not entry.leaf}
        if name not in captured:
            raise GraphkilnError(f"the scope does not capture {name!r}{suggest(name, captured)}")
        entry, runner = captured[name], self._latest
        assert entry.watched
        if runner:
            with runner._lock:
                if (trace := runner._trace) and not self._closed:
                    flat = runner._open().read(entry.watched.value, entry.watched.value).view(entry.dtype)
                    return entry.view(flat, trace.sizes) if entry.view else flat.reshape(trace.sizes.shape(entry.shape))
        raise GraphkilnError(f"the scope has no {name!r}: it is closed, or its latest run, if any, did not succeed")

    def close(self) -> None:
        """Switches the model back to its own plan, and frees the captured values."""
        with self._changed:
            closing, self._closed, self._latest = not self._closed, True, None
            self._waiting.clear()
            self._changed.notify_all()
        if closing:
            self._on_close()

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _observe(self, runner: Runner, trace: Trace) -> None:
        """On the model's thread, so it does no more than copy the figures."""
        start = time.perf_counter()
        summaries = [runner._open().read(side[0], side[-1]) for side in self._sides]
        with self._changed:
            if not self._closed:
                self._waiting.append(_Capture(self._seq, trace, summaries, (time.perf_counter() - start) * 1e3))
                self._seq, self._latest = self._seq + 1, runner
                self._changed.notify()

    def _frame(self, capture: _Capture) -> dict[str, Any]:
        sizes, times = capture.trace.sizes, (np.diff(capture.trace.steps)[:, 0] / 1e6).tolist()
        figures = [side.view(np.float64).tolist() for side in capture.summaries]
        stride = ALIGNMENT // 8
        rows = [side[at : at + len(SUMMARY)] for side in figures for at in range(0, len(side), stride)]
        shapes = {shape: sizes.shape(shape) for shape in {entry.shape for entry in self._entries}}
        nodes = []
        for entry, dtype in zip(self._entries, self._types, strict=True):
            shape = shapes[entry.shape]
            node: dict[str, Any] = {
                "name": entry.name,
                "op": entry.op,
                "type": dtype,
                "shape": list(shape),
                "buffer": "gpu" if entry.on_gpu else "cpu",
                "src": list(entry.src),
            }
            summary = rows[self._rows[entry.watched.summary]] if entry.watched else entry.weight and entry.weight()
            stats = _stats(math.prod(shape), *summary) if summary else None
            if entry.leaf:
                node |= {"leaf": entry.leaf} | ({"leaf_stats": stats} if stats else {})
            else:
                node |= {
                    "plumbing": entry.plumbing,
                    "ms": sum((times[step] for step in entry.steps), 0.0),
                    "stats": stats,
                }
            node |= {key: value for key, value in (("node", entry.origin), ("fused", list(entry.fused))) if value}
            nodes.append(node)
        return {
            "seq": capture.seq,
            "n_nodes": len(nodes),
            "n_leafs": sum("leaf" in node for node in nodes),
            "t_capture_ms": capture.taken_ms + sum(times[step] for step in self._watching),
            "nodes": nodes,
        }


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
