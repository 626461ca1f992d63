"""A model beside onnxruntime. Each engine has its own process, the same inputs and threads, and they take turns."""

import math
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import IO, Any, cast

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.locations import locate
from graphkiln.engine.model_files import open_file
from graphkiln.engine.opening import is_saved
from graphkiln.instruments.checking import relative_error
from graphkiln.instruments.contestant import OURS, PEER, UNOPTIMIZED, Turn
from graphkiln.ir.dtypes import Array
from graphkiln.ir.signature import TensorSpec, as_input

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from graphkiln.instruments.contestant import main; main()"
_PAUSE = 0.2  # Seconds before a turn, for the other engine's threads to stop spinning.
_TURN = 0.3  # Seconds of runs.


@dataclass(frozen=True)
class Costs:
    median_ms: float
    peak_bytes: int  # Of the whole process.
    first_result_s: float  # From the start of the process.


@dataclass(frozen=True)
class Difference:
    relative: float  # The L2 norm, over that of the reference. Both figures are infinite if the shapes differ.
    largest: float
    shape: tuple[int, ...]
    reference_shape: tuple[int, ...]

    def __str__(self) -> str:
        if self.shape != self.reference_shape:
            return f"has shape {list(self.shape)}, not {list(self.reference_shape)}"
        return f"{self.relative:.1e}, {self.largest:.1e}"


@dataclass(frozen=True)
class Output:
    """Both are differences from onnxruntime as it runs by default."""

    name: str
    graphkiln: Difference
    unoptimized: Difference | None  # Some files run only after onnxruntime's optimiser.


@dataclass(frozen=True)
class Comparison:
    graphkiln: Costs
    onnxruntime: Costs
    speedup: float  # The median over the rounds.
    outputs: list[Output]


def onnx_path(source: str) -> Path:
    """The file on this machine, if there is something to compare it with."""
    if find_spec(PEER) is None:
        raise GraphkilnError("compare needs onnxruntime; run `pip install onnxruntime`")
    if not is_saved(source):
        location = locate(source)
        if not (location.is_folder or open_file(location).is_gguf or location.path.suffix.lower() == ".gkir"):
            return location.path
    raise GraphkilnError(f"{source} is not an ONNX file, so onnxruntime cannot run it")


def compare_engines(
    path: Path,
    specs: Sequence[TensorSpec],
    feeds: Mapping[str, Any],
    threads: int,
    options: Mapping[str, Any],
    rounds: int,
) -> Comparison:
    arrays = {**feeds, **{spec.name: as_input(spec, feeds[spec.name]) for spec in specs}}
    task = str(path), arrays, threads, dict(options)
    with ExitStack() as stack:
        theirs, ours = (stack.enter_context(_Process(engine)).start(task) for engine in (PEER, OURS))
        for number in range(rounds):
            for process in (theirs, ours) if number % 2 else (ours, theirs):
                process.take_turn()
    unoptimized: dict[str, Array] = {}
    with suppress(GraphkilnError), _Process(UNOPTIMIZED) as process:
        unoptimized = process.start(task).outputs
    outputs = [
        Output(name, _difference(ours.outputs[name], y), _difference(unoptimized[name], y) if unoptimized else None)
        for name, y in theirs.outputs.items()
    ]
    speedup = median(a.seconds / b.seconds for a, b in zip(theirs.turns, ours.turns, strict=True))
    return Comparison(ours.costs(), theirs.costs(), speedup, outputs)


def _difference(actual: Array, expected: Array) -> Difference:
    if actual.shape != expected.shape:
        return Difference(math.inf, math.inf, actual.shape, expected.shape)
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return Difference(relative_error(a, b), float(gaps.max(initial=0)), actual.shape, expected.shape)


class _Process(ExitStack):
    def __init__(self, engine: str) -> None:
        super().__init__()
        self._engine = engine
        self.turns: list[Turn] = []

    def start(self, task: tuple[Any, ...]) -> "_Process":
        time.sleep(_PAUSE)
        start = time.perf_counter()
        command = [sys.executable, "-P", "-c", _MAIN, *map(str, sys.path)]
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        environment.pop("GRAPHKILN_EXEC", None)  # Under the drop-in, both engines would be ours.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0
        )
        self.enter_context(suppress(BrokenPipeError))
        self.enter_context(self._process)
        self.callback(self._process.kill)
        self.outputs: dict[str, Array] = self._ask((self._engine, *task))
        self._first_result_s = time.perf_counter() - start
        return self

    def take_turn(self) -> None:
        time.sleep(_PAUSE)
        self.turns.append(self._ask(_TURN))

    def costs(self) -> Costs:
        return Costs(median(turn.seconds for turn in self.turns) * 1e3, self.turns[-1].peak_bytes, self._first_result_s)

    def _ask(self, request: object) -> Any:
        requests, replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        try:
            pickle.dump(request, requests)
            requests.flush()
            reply = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            reply = f"its process ended with status {self._process.wait()}"
        if isinstance(reply, str):
            raise GraphkilnError(f"{self._engine} could not run the model: {reply}")
        return reply
