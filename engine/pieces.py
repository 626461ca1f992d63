"""Gives a model's output in pieces. The part that needs the whole input runs once, and the rest as a stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.engine.loading import open_session
from graphkiln.engine.recipe import Recipe
from graphkiln.engine.session import Feeds
from graphkiln.ir.wiring import LENGTH, PACE, SIZE, as_length
from graphkiln.runtime.runner import Observer, Runner

_GROWTH, _MOST_PIECES = 2, 16  # Each run computes more pieces than the last, to share the reading of the weights.


class Pieces:
    def __init__(self, recipe: Recipe, observers: Sequence[Observer]) -> None:
        self._axes = dict(recipe.options.stream or ())
        self._first, self._rest = (open_session(replace(recipe, part=part), observers) for part in (0, 1))
        self._idle: list[Runner] = []

    def iterate(self, feeds: Feeds, size: int, seed: int | None) -> Iterator[dict[str, Any]]:
        """The first part has run when this returns, so bad feeds are refused at once."""
        values = (self._first if seed is None else self._first.runner(seed)).run(feeds)
        steps = int(np.asarray(values.pop(PACE)))
        totals = {name: int(np.asarray(values.pop(f"{SIZE}{name}"))) for name in self._axes}
        fed = {name: as_length(int(np.asarray(x))) if name.startswith(LENGTH) else x for name, x in values.items()}
        pace = max(round(size * steps / max(*totals.values(), 1)), 1)
        return (piece for outputs in self._runs(fed, steps, pace) for piece in self._split(outputs, size))

    def _runs(self, fed: dict[str, Any], steps: int, pace: int) -> Iterator[dict[str, Any]]:
        """A runner is used again, since its memory takes longer to get from the system than to fill."""
        runner, count, ahead = self._runner(), pace, self._rest.executable.plan.wiring.delay
        while steps > count + ahead + pace:
            yield runner.run({**fed, PACE: as_length(count + ahead)})
            steps, count, ahead = steps - count - ahead, min(count * _GROWTH, pace * _MOST_PIECES), 0
        last = runner._run_last({**fed, PACE: as_length(steps)})
        self._idle.append(runner)
        yield last

    def _runner(self) -> Runner:
        try:
            return self._idle.pop()
        except IndexError:
            return self._rest.runner()

    def _split(self, outputs: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
        """A value with no time axis is in every piece."""
        longest = max(outputs[name].shape[axis] for name, axis in self._axes.items())
        timed = {each.input: each.axis for each in self._rest.executable.plan.wiring.output_axes}
        if not any(outputs[name].shape[axis] for name, axis in timed.items()):
            return iter(())
        count = max(round(longest / size), 1)
        parts = {name: np.array_split(np.asarray(outputs[name]), count, axis) for name, axis in timed.items()}
        return (outputs | {name: each[number] for name, each in parts.items()} for number in range(count))

    def close(self) -> None:
        self._first.close()
        self._rest.close()
