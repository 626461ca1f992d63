"""Gives each sequence a span of a pool's rows, and grows and shrinks the pools with them. See `ir/spans.py`.

These changes keep what the state means, so they are made in place, and each is committed by itself. A pool thus never
needs the memory of two, and an interrupt may come anywhere.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError, NoMemoryError
from graphkiln.ir.dims import fixed
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import State
from graphkiln.ir.spans import Span, longest_of
from graphkiln.runtime.held import Held, Memory, Values

# Attention cuts its keys at multiples of this from a span's start, so a result does not depend on when a window slid.
_BLOCK = 256
_GRANULE = 8  # Rows.
_IDLE_BYTES = 64 << 20  # Pools of this size are not worth shrinking.


class Saved(NamedTuple):
    """A copy of what a slot holds."""

    first: int
    rows: int
    arrays: list[Any]  # One for each pool, on the device.


class SpanTable:
    """One table and its pools. All the runners of a program share this, and each passes its own `values`."""

    def __init__(self, table: State, states: Sequence[State], memory: Memory) -> None:
        self.state, self._memory = table, memory
        self._pools = [state for state in states if state.table == table.name]
        self._longest = next((state for state in states if state.name == longest_of(table.name)), None)
        self._limit = fixed(self._longest.initial[0]) if self._longest else 1
        self._row_bytes = sum(self._bands(p) * math.prod(_shape(p, 1)[2:]) * p.dtype.itemsize for p in self._pools)
        self._empty = np.zeros((fixed(table.shape[0]), len(Span._fields)), np.int64)
        self._seen: tuple[object, Array] = None, self._empty  # The table that was read last, and its copy on the host.

    @property
    def keeps_all(self) -> bool:
        """Whether a sequence can always go back to an earlier position."""
        return self._longest is not None and self.state.keep < 0

    def make_room(self, values: Values, inputs: Mapping[str, Array], count: int) -> None:
        """For a run on these inputs that writes `count` positions of each of its slots."""
        slots, *terms = (inputs[name] for name in self.state.placed_by)
        ranges: dict[int, tuple[int, int]] = {}
        for slot, *parts in np.broadcast(slots, 0, *terms):
            slot, start = self._checked(int(slot), sum(map(int, parts)), count)
            low, high = ranges.get(slot, (start, start + 1))
            ranges[slot] = min(low, start), max(high, start + count)
        if self.state.name not in values:  # The graph's own start would claim rows that the pools lack.
            self._put(values, 0, Span())
        self._resize(values, self._rows(values))  # An interrupt may have left the pools unequal.
        spans = {slot: self.reserve(values, slot, *positions) for slot, positions in ranges.items()}
        if self._longest:
            lengths = (min(_round_up(ranges[slot][1] - span.first, _BLOCK), span.room) for slot, span in spans.items())
            name, shape = self._longest.name, (max(lengths, default=0), 0)
            if name not in values or values[name].shape != shape:
                values[name] = Held(self._memory.zeros(name, shape, self._longest.dtype), shape)

    def reserve(self, values: Values, slot: int, start: int, end: int) -> Span:
        """Makes room for the positions from `start` to `end`. Those that they do not read may be dropped."""
        old, first = self._span(values, slot), self._first_kept(start)
        if start and (first < old.first or (start > old.end > 0 and self.state.keep >= 0)):
            raise GraphkilnError(
                f"slot {slot} cannot go on at position {start}, since its KV cache lacks those just before it;"
                " read the sequence again from position 0"
            )
        if old.first <= first and end <= old.end:
            return old
        try:
            new = self._place(values, slot, first, min(self._roomy(end - first), self._limit - first), spare=True)
        except NoMemoryError:
            self.trim(values, fully=True)
            new = self._place(values, slot, first, end - first, spare=False)
        self._move(values, slot, new)
        return new

    def can_go_on(self, values: Values, slot: int, start: int) -> bool:
        """Whether a slot has all that a token at `start` reads. Recurrent state has one row for every position."""
        span = self._span(values, slot)
        return span.first <= self._first_kept(start) and min(start, self._limit) <= span.end

    def cut(self, values: Values, slot: int, end: int) -> None:
        """Gives up the room of the positions from `end` on, but for some to grow into."""
        span = self._span(values, slot)
        kept = span._replace(room=min(span.room, self._roomy(end - span.first))) if end > span.first else Span()
        if kept != span:
            self._put(values, slot, kept)

    def trim(self, values: Values, fully: bool = False) -> None:
        """Frees the rows that no slot has: if there are many, or else `fully`."""
        spans, rows = self._spans(values), self._rows(values)
        used = sum(span.room for span in spans.values())
        if fully or not self._longest or (rows > 2 * used and rows * self._row_bytes > _IDLE_BYTES):
            row = 0
            for slot, span in spans.items():
                self._move(values, slot, span._replace(row=row))
                row += span.room
            self._resize(values, used)

    def save(self, values: Values, slot: int, end: int) -> Saved:
        """All that a slot needs to go on from position `end`."""
        span, first = self._span(values, slot), self._first_kept(end)
        count = end - first if self._longest else 1
        self._memory.check_room(count * self._row_bytes)
        arrays = [self._new_pool(pool, count) for pool in self._pools]
        for pool, array in zip(self._pools, arrays, strict=True):
            self._copy(pool, array, 0, values[pool.name].array, span.row + first - span.first, count)
        return Saved(first, count, arrays)

    def restore(self, values: Values, slot: int, saved: Saved) -> None:
        self._put(values, slot, Span())
        span = self._place(values, slot, saved.first, self._roomy(saved.rows), spare=True)
        for pool, array in zip(self._pools, saved.arrays, strict=True):
            self._copy(pool, values[pool.name].array, span.row, array, 0, saved.rows)
        self._put(values, slot, span)

    def _checked(self, slot: int, start: int, count: int) -> tuple[int, int]:
        slots = len(self._empty)
        if not -slots <= slot < slots:
            raise GraphkilnError(f"slot {slot} is out of range for a KV cache of {slots} sequences")
        if not 0 <= start <= self._limit - max(count, 1):
            position = start if start < 0 else max(start, self._limit)
            raise GraphkilnError(f"position {position} is out of range for a context of {self._limit}")
        return slot % slots, start

    def _first_kept(self, start: int) -> int:
        """For a run that begins at this position."""
        oldest = max(start - self.state.keep + 1, 0) if self.state.keep >= 0 else 0
        return oldest - oldest % _BLOCK

    def _roomy(self, rows: int) -> int:
        """Few rows double, and many grow by a quarter. Recurrent state is copied in each run, so it has none spare."""
        return _round_up(rows + min(rows, max(rows // 4, _BLOCK)), _GRANULE) if self._longest else rows

    def _place(self, values: Values, slot: int, first: int, room: int, spare: bool) -> Span:
        """A span that no other slot overlaps: where this one is if that needs no copy, or else in the first gap."""
        others, rows = self._spans(values), self._rows(values)
        own = others.pop(slot, None)
        starts = [0, *(span.stop for span in others.values())]
        gaps = zip(starts, [*(span.row for span in others.values()), math.inf], strict=True)
        fitting = [(start, stop) for start, stop in gaps if start + room <= stop]
        stays = own and any(start <= own.row and own.row + room <= min(stop, rows) for start, stop in fitting)
        new = Span(own.row if own and stays else fitting[0][0], first, room)
        if new.stop > rows:
            self._resize(values, max(new.stop, self._roomy(rows) if spare and others else 0))
        return new

    def _move(self, values: Values, slot: int, new: Span) -> None:
        """Copies the positions that both spans have. No piece overlaps its target, so the last can be repeated."""
        old = self._span(values, slot)
        first, end = max(old.first, new.first), min(old.end, new.end)
        source, target = old.row + first - old.first, new.row + first - new.first
        actions: deque[Callable[[], None]] = deque()
        if shift := abs(target - source):
            if new.row < old.stop and old.row < new.stop:  # Should the move fail, the slot must not seem to be whole.
                actions.append(partial(self._put, values, slot, old._replace(first=self._limit)))
            offsets = range(0, end - first, shift)
            for offset in offsets if target < source else reversed(offsets):
                piece = target + offset, source + offset, min(shift, end - first - offset)
                actions += [partial(self._shift, values, pool, *piece) for pool in self._pools]
        actions.append(partial(self._put, values, slot, new))
        try:
            _perform(actions)
        finally:
            _perform(actions)  # An interrupt waits until the move has ended.

    def _shift(self, values: Values, pool: State, target: int, source: int, count: int) -> None:
        array = values[pool.name].array
        self._copy(pool, array, target, array, source, count)

    def _resize(self, values: Values, rows: int) -> None:
        """Every span keeps its rows."""
        unequal = [pool for pool in self._pools if pool.name not in values or values[pool.name].shape[1] != rows]
        if not unequal:
            return
        spans, before = self._spans(values), self._rows(values)
        try:
            if rows > before:
                self._memory.check_room((rows - before) * self._row_bytes + before * self._row_bytes // len(unequal))
            for pool in unequal:
                array = self._new_pool(pool, rows)
                for span in spans.values():
                    self._copy(pool, array, span.row, values[pool.name].array, span.row, span.room)
                values[pool.name] = Held(array, array.shape)
        except NoMemoryError as error:
            size = f"{rows * self._row_bytes / 2**20:,.0f} MiB"
            raise NoMemoryError(f"there is not enough memory for the KV cache to grow to {size}: {error}") from None

    def _new_pool(self, pool: State, rows: int) -> Any:
        return self._memory.pool(pool.name, _shape(pool, rows), pool.dtype, self._bands(pool))

    def _copy(self, pool: State, target: Any, to: int, source: Any, start: int, count: int) -> None:
        self._memory.copy_rows(target, to, source, start, self._bands(pool), count)

    def _bands(self, pool: State) -> int:
        return fixed(pool.shape[0]) - (1 if self._longest else 0)

    def _rows(self, values: Values) -> int:
        return min(values[pool.name].shape[1] if pool.name in values else 0 for pool in self._pools)

    def _table(self, values: Values) -> Array:
        if (held := values.get(self.state.name)) is None:
            return self._empty
        seen = self._seen
        if seen[0] is not held.array:
            seen = self._seen = held.array, held.on_host(self._memory)
        return seen[1]

    def _span(self, values: Values, slot: int) -> Span:
        return Span(*self._table(values)[slot].tolist())

    def _spans(self, values: Values) -> dict[int, Span]:
        """Those that have room, by slot, in the order of their rows."""
        spans: Iterable[tuple[int, Span]] = enumerate(map(Span._make, self._table(values).tolist()))
        return dict(sorted(((slot, span) for slot, span in spans if span.room), key=lambda pair: pair[1].row))

    def _put(self, values: Values, slot: int, span: Span) -> None:
        table = self._table(values).copy()
        table[slot] = span
        values[self.state.name] = Held(self._memory.copy_of(self.state.name, table), table.shape)


def _perform(actions: deque[Callable[[], None]]) -> None:
    while actions:
        actions[0]()
        actions.popleft()


def _shape(pool: State, rows: int) -> tuple[int, ...]:
    return fixed(pool.shape[0]), rows, *map(fixed, pool.shape[2:])


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
