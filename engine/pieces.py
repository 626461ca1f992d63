"""Gives a model's output in pieces. The head, which needs the whole input, runs once, and the tail as a stream."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.engine.cases import Case
from graphkiln.engine.programs import Programs
from graphkiln.engine.runner import Runner
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Part
from graphkiln.ir.streaming import LENGTH, PACE, SIZE, as_length

_GROWTH, _MOST_PIECES = 2, 16  # Each run computes more pieces than the last, to share the reading of the weights.


def in_pieces(runner: Runner, head: Case, values: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """`values` are the outputs of the head."""
    case = head._replace(part=Part.TAIL, plain=False)
    named = dict(runner.programs.recipe.options.stream or ())
    streaming = runner.programs.program(case).executable.plan.streaming
    axes = {each.name: each.axis for each in streaming.outputs}
    steps = int(np.asarray(values.pop(PACE)))
    totals = [int(np.asarray(values.pop(f"{SIZE}{name}"))) for name in named]
    fed = {name: as_length(int(np.asarray(x))) if name.startswith(LENGTH) else x for name, x in values.items()}
    pace = max(round(size * steps / max(*totals, 1)), 1)

    def run(count: int, ends: bool) -> Iterator[dict[str, Any]]:
        with runner.lock:
            outputs = runner.serve(runner.programs.program(case), {**fed, PACE: as_length(count)}, ends)[1]
        longest = max(outputs[name].shape[axes[name]] for name in named)
        return _split(outputs, axes, max(round(longest / size), 1))

    count, ahead = pace, streaming.delay
    while steps > count + ahead + pace:
        yield from run(count + ahead, ends=False)
        steps, count, ahead = steps - count - ahead, min(count * _GROWTH, pace * _MOST_PIECES), 0
    yield from run(steps, ends=True)


def _split(outputs: dict[str, Any], axes: Mapping[str, int], count: int) -> Iterator[dict[str, Any]]:
    """A value with no time axis is in every piece."""
    if any(outputs[name].shape[axis] for name, axis in axes.items()):
        parts = {name: np.array_split(np.asarray(outputs[name]), count, axis) for name, axis in axes.items()}
        yield from (outputs | {name: each[number] for name, each in parts.items()} for number in range(count))


def time_axes(programs: Programs) -> dict[str, int]:
    """Of the outputs of a model that streams."""
    program = programs.program(Case(part=Part.TAIL)) if programs.streams_outputs else programs.latest()
    return {each.name: each.axis for each in program.executable.plan.streaming.outputs}


def joined(pieces: Sequence[Mapping[str, Any]], programs: Programs) -> dict[str, Array]:
    """The outputs of a whole run, from those of its chunks or its pieces."""
    axes = time_axes(programs)
    return {
        name: np.concatenate([piece[name] for piece in pieces], axes[name]) if name in axes else np.asarray(value)
        for name, value in pieces[-1].items()
    }
