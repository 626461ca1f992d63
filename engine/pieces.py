"""Gives a model's output in pieces. The head, which needs the whole input, runs once, and the tail as a stream."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphkiln.engine.cases import Case
from graphkiln.engine.runner import Runner
from graphkiln.ir.plan.options import Part
from graphkiln.ir.wiring import LENGTH, PACE, SIZE, as_length

_GROWTH, _MOST_PIECES = 2, 16  # Each run computes more pieces than the last, to share the reading of the weights.


def in_pieces(runner: Runner, head: Case, values: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """`values` are the outputs of the head."""
    case = head._replace(part=Part.TAIL, plain=False)
    axes = dict(runner.programs.recipe.options.stream or ())
    steps = int(np.asarray(values.pop(PACE)))
    totals = [int(np.asarray(values.pop(f"{SIZE}{name}"))) for name in axes]
    fed = {name: as_length(int(np.asarray(x))) if name.startswith(LENGTH) else x for name, x in values.items()}
    pace = max(round(size * steps / max(*totals, 1)), 1)

    def run(count: int, ends: bool) -> Iterator[dict[str, Any]]:
        with runner.lock:
            outputs = runner.serve(runner.programs.program(case), {**fed, PACE: as_length(count)}, ends)[1]
        return _split(outputs, axes, size)

    count, ahead = pace, runner.programs.program(case).executable.plan.wiring.delay
    while steps > count + ahead + pace:
        yield from run(count + ahead, ends=False)
        steps, count, ahead = steps - count - ahead, min(count * _GROWTH, pace * _MOST_PIECES), 0
    yield from run(steps, ends=True)


def _split(outputs: dict[str, Any], axes: Mapping[str, int], size: int) -> Iterator[dict[str, Any]]:
    """A value with no time axis is in every piece."""
    longest = max(outputs[name].shape[axis] for name, axis in axes.items())
    count = max(round(longest / size), min(longest, 1))
    parts = {name: np.array_split(np.asarray(outputs[name]), count or 1, axis) for name, axis in axes.items()}
    return (outputs | {name: each[number] for name, each in parts.items()} for number in range(count))
