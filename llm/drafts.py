"""Guesses the next tokens from what followed the latest ones earlier in the sequence."""

from itertools import cycle, islice

_GRAM = 3  # How many of the latest tokens must have occurred before.
_FIRST, _LONGEST = 2, 15  # Lengths of a draft.
_LONGEST_PAUSE = 16  # Tokens.


class Drafter:
    """A drafted token costs a fraction of a step, so drafts grow while they hit, and pause when they miss."""

    def __init__(self, ids: list[int]) -> None:
        """`ids` is the sequence, which its owner appends to."""
        self._ids = ids
        self._after: dict[tuple[int, ...], int] = {}  # The position that follows each n-gram's latest occurrence.
        self._indexed = _GRAM
        self._distance = 0  # How far back the last draft was found.
        self._length, self._pause, self._resume = _FIRST, 0, 0

    def propose(self, most: int) -> list[int]:
        ids, end = self._ids, len(self._ids)
        if end < self._resume:
            return []
        for position in range(self._indexed, end):
            self._after[tuple(ids[position - _GRAM : position])] = position
        self._indexed = max(end, _GRAM)
        # A passage that is being copied is followed, even where a few of its words have occurred since.
        source, latest = end - self._distance, ids[-_GRAM:]
        if source == end or ids[source - _GRAM : source] != latest:
            source = self._after.get(tuple(latest), end)
        self._distance, length = end - source, min(most, self._length)
        return list(islice(cycle(ids[source : source + length]), length))

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length, self._pause = min(max(2 * drafted + 1, self._length), _LONGEST), 0
        elif accepted:
            self._length = max(accepted, self._length // 2)
        else:
            self._length, self._pause = max(1, self._length // 4), min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._resume = len(self._ids) + self._pause
