"""Runs a model on the sequences in its KV cache, and knows which tokens each slot of that holds."""

import threading
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import NoMemoryError
from graphkiln.base.forks import fork_safe
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Place
from graphkiln.model import Model
from graphkiln.runtime.held import Values
from graphkiln.runtime.spans import Saved

_CHECKPOINTS = 3  # For each slot: the first, which ends a system message, and the latest.


class Run(NamedTuple):
    """One sequence's part of a step."""

    slot: int
    held: list[int]  # What `KvCache.keep` gave. The tokens follow these.
    tokens: list[int]
    total: int = 0  # How many tokens the slot is known to need room for.
    marks: Container[int] = ()  # The positions to which a later prompt is likely to go back.


@dataclass
class _Record:
    """A checkpoint has what recurrent and sliding layers hold at a position, since they cannot go back to it."""

    tokens: list[int] = field(default_factory=list)
    checkpoints: dict[int, list[Saved]] = field(default_factory=dict)  # In the order of their positions.
    long: bool = False  # Whether it is the start of a sequence past LongRoPE's switch, which changes every key.


class _Step(dict[str, Array]):
    """Feeds whose effect on the cache is accounted for."""


class _SharedModel(Model):
    """Its user may run it too, and so write anywhere in the cache."""

    def __init__(self, model: Model, lock: "threading.RLock", overwritten: Callable[[], None]) -> None:
        super().__init__(model.session)
        self._lock, self._overwritten = lock, overwritten

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            if not isinstance(feeds, _Step):
                self._overwritten()
            return super().run(feeds)


class KvCache:
    """A slot's record never claims more than the slot holds, wherever a step is interrupted."""

    def __init__(self, model: Model, context: int, vocabulary: int) -> None:
        executable, runner = model.session.executable, model.session.shared
        assert runner
        self.context, self._vocabulary, self._runner = context, vocabulary, runner
        self._tables = executable.keeper.tables  # An older `.kiln` has none: its cache has one size.
        self._forgetful = [table for table in self._tables if not table.keeps_all]
        self._recurrent = bool(executable.plan.placed(Place.NEXT_STATE))  # That can only be extended.
        self.gives_rows = bool(executable.plan.defaults)  # An older `.kiln` gives only the last token's logits.
        self.takes_drafts = self.gives_rows and not self._recurrent
        self._switch = int(executable.defaults["switch"][0]) if "switch" in executable.defaults else None
        self.lock = fork_safe(threading.RLock())  # To be held from `keep` until `step` has returned.
        self._records: dict[int, _Record] = {}
        self._shortened: set[int] = set()  # The slots that may have more room than their records need.
        self.model: Model = _SharedModel(model, self.lock, self._records.clear)

    def marks_among(self, candidates: Callable[[], list[int]]) -> list[int]:
        """Those of a prompt's positions at which it is worth ending a step, to make a checkpoint."""
        positions = candidates() if self._forgetful else []
        return sorted({*positions[:1], *positions[1 - _CHECKPOINTS :]})

    def forget(self, slot: int) -> bool:
        """Says whether it had a record. It needs no lock: a step in progress adds to a record that is gone."""
        record = self._records.pop(slot, None)
        if record:
            self._shortened.add(slot)
        return record is not None

    def forget_checkpoints(self) -> bool:
        """Says whether there were any."""
        records = [record for record in self._records.copy().values() if record.checkpoints]
        for record in records:
            record.checkpoints.clear()
        return bool(records)

    def trim(self, fully: bool = False) -> None:
        """Frees the room that no record needs. Unless `fully`, a little is not worth it."""
        with self.lock:
            self._runner.free_spares()
            with self._runner.arranging() as values:
                self._cut(values)
                for table in self._tables:
                    table.trim(values, fully)

    def keep(self, slot: int, ids: list[int], most: int, agreed: bool) -> list[int]:
        """Cuts the slot's record down to a prefix of `ids` that has `most` tokens or fewer, and returns it.

        With `agreed`, the two are known not to differ before that.
        """
        record = self._records.setdefault(slot, _Record())
        if record.long != self._is_long(len(ids)):
            self.forget(slot)
            record = self._records[slot] = _Record(long=not record.long)
        held = record.tokens
        count = min(len(held), most)
        if not agreed and held[:count] != ids[:count]:
            count = next(place for place in range(count) if held[place] != ids[place])
        if not agreed and count < len(held):
            self._shortened.add(slot)
        record.checkpoints = {position: saved for position, saved in record.checkpoints.items() if position <= count}
        with self._runner.arranging() as values:
            dropped = not all(table.can_go_on(values, slot, count) for table in self._tables)
            if dropped or (self._recurrent and count < len(held)):
                self._go_back(values, slot, record)
            else:
                del held[count:]
        return held

    def room_after(self, length: int) -> int:
        """How many tokens can be added to a sequence in a step, without its start being read again."""
        if self._switch is not None and length <= self._switch < self.context:
            return self._switch - length
        return self.context - length

    def step(self, runs: list[Run], rows: int) -> Array:
        """Reads runs of one length, and returns the logits after their last tokens: [runs, rows, vocabulary]."""
        self._prepare(runs)
        feeds = _feeds(runs, rows)
        if self._switch is not None:
            feeds["switch"] = np.array([0 if self._is_long(run.total) else self._switch for run in runs], np.int64)
        additions = [run.held + run.tokens if self._recurrent else run.tokens for run in runs]
        if self._recurrent:  # After an interrupt, there is no telling whether the state has moved on.
            for run in runs:
                run.held.clear()
        try:
            logits: Array = self.model.run(feeds)["logits"]
        except NoMemoryError:  # Then it has not.
            for run, added in zip(runs, additions, strict=True):
                run.held.extend(added[: -len(run.tokens)])
            raise
        for run, added in zip(runs, additions, strict=True):
            run.held.extend(added)
        return logits.reshape(len(runs), -1, self._vocabulary)

    def _is_long(self, length: int) -> bool:
        return self._switch is not None and length > self._switch

    def _go_back(self, values: Values, slot: int, record: _Record) -> None:
        """To the latest checkpoint, or else to the start. A checkpoint is of no use without the other layers' keys."""
        position = max(record.checkpoints, default=0)
        if not all(table.can_go_on(values, slot, position) for table in self._tables if table.keeps_all):
            position = 0
        kept = record.tokens[:position]
        record.tokens.clear()
        self._shortened.add(slot)
        with suppress(NoMemoryError):
            for table, saved in zip(self._forgetful, record.checkpoints.get(position, ()), strict=False):
                table.restore(values, slot, saved)
            record.tokens.extend(kept)

    def _prepare(self, runs: list[Run]) -> None:
        """A whole prompt gets its room at once, so that it is not moved, and is refused before any of it is read."""
        with self._runner.arranging() as values:
            shortened = self._cut(values)
            for run in runs:
                for table in self._tables:
                    if table.keeps_all and run.total > len(run.held) + len(run.tokens):
                        table.reserve(values, run.slot, len(run.held), run.total)
                if len(run.held) in run.marks:
                    self._checkpoint(values, run)
            for table in self._tables if shortened else ():
                table.trim(values)

    def _cut(self, values: Values) -> bool:
        slots = self._shortened.copy()
        for slot in slots:
            self._shortened.discard(slot)
            record = self._records.get(slot)
            for table in self._tables:
                table.cut(values, slot, len(record.tokens) if record else 0)
        return bool(slots)

    def _checkpoint(self, values: Values, run: Run) -> None:
        record, position = self._records.get(run.slot), len(run.held)
        if record and record.tokens is run.held and position not in record.checkpoints:
            for earlier in list(record.checkpoints)[1 : 2 - _CHECKPOINTS]:
                del record.checkpoints[earlier]
            with suppress(NoMemoryError):  # It would only have saved time.
                record.checkpoints[position] = [table.save(values, run.slot, position) for table in self._forgetful]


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
