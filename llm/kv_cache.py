"""Runs a model on the sequences in its KV cache, and knows which tokens each slot of that holds."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.forks import fork_safe
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Place
from graphkiln.model import Model


class Run(NamedTuple):
    """One sequence's part of a step."""

    slot: int
    held: list[int]  # What `KvCache.keep` gave. The tokens follow these.
    tokens: list[int]


class _Step(dict[str, Array]):
    """Feeds whose effect on the cache is accounted for."""


class _SharedModel(Model):
    """Its user may run it too, and so write anywhere in the cache."""

    def __init__(self, model: Model, lock: "threading.RLock", held: dict[int, list[int]]) -> None:
        super().__init__(model.session)
        self._lock, self._held = lock, held

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            if not isinstance(feeds, _Step):
                self._held.clear()
            return super().run(feeds)


class KvCache:
    """A slot's record never claims more than the slot holds, wherever a step is interrupted."""

    def __init__(self, model: Model, context: int, vocabulary: int) -> None:
        executable = model.session.executable
        self.context, self._vocabulary = context, vocabulary
        self._recurrent = bool(executable.plan.placed(Place.NEXT_STATE))  # That can only be extended, or started again.
        self.gives_rows = bool(executable.plan.defaults)  # An older `.kiln` gives only the last token's logits.
        self.takes_drafts = self.gives_rows and not self._recurrent
        self.lock = fork_safe(threading.RLock())  # To be held from `keep` until `step` has returned.
        self._held: dict[int, list[int]] = {}
        self.model: Model = _SharedModel(model, self.lock, self._held)

    def forget(self, slot: int) -> None:
        """Needs no lock: a step in progress adds its tokens to a list that is no longer the record."""
        self._held.pop(slot, None)

    def keep(self, slot: int, ids: list[int], most: int, agreed: bool) -> list[int]:
        """Cuts the slot's record down to a prefix of `ids` that has `most` tokens or fewer, and returns it.

        With `agreed`, the two are known not to differ before that.
        """
        held = self._held.setdefault(slot, [])
        count = min(len(held), most)
        if not agreed and held[:count] != ids[:count]:
            count = next(place for place in range(count) if held[place] != ids[place])
        if count < len(held):
            del held[0 if self._recurrent else count :]
        return held

    def step(self, runs: list[Run], rows: int) -> Array:
        """Reads runs of one length, and returns the logits after their last tokens: [runs, rows, vocabulary]."""
        feeds = _feeds(runs, rows)
        additions = [run.held + run.tokens if self._recurrent else run.tokens for run in runs]
        if self._recurrent:  # After an interrupt, there is no telling whether the state has moved on.
            for run in runs:
                run.held.clear()
        logits: Array = self.model.run(feeds)["logits"]
        for run, added in zip(runs, additions, strict=True):
            run.held.extend(added)
        return logits.reshape(len(runs), -1, self._vocabulary)


def _feeds(runs: list[Run], rows: int) -> _Step:
    """The first sequence by itself needs none of the optional inputs, which an older `.kiln` lacks."""
    first, length = runs[0], len(runs[0].tokens)
    feeds: dict[str, Any] = {"tokens": first.tokens, "start": len(first.held)}
    if len(runs) > 1 or first.slot or rows > 1:
        feeds = {
            "tokens": [token for run in runs for token in run.tokens],
            "start": 0,
            "slots": [run.slot for run in runs],
            "offsets": [len(run.held) for run in runs],
            "wanted": [(number + 1) * length - rows + row for number in range(len(runs)) for row in range(rows)],
        }
    return _Step({name: np.array(values, np.int64) for name, values in feeds.items()})
