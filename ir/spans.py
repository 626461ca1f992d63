"""State that many sequences share, such as a KV cache. It takes memory for what they hold, and not for what they may.

A *pool* is a state of the shape [bands, rows, ...], in which each sequence has a *span* of rows. A *table* is a state
with the `Span` of each slot, and it serves any number of pools. A graph only reads the table, so the runtime is free to
move spans and to resize pools between runs. The values that the graph starts them with give every slot all the room
that it could need.

| attribute | of | says |
|---|---|---|
| `table` | a pool | the name of its table |
| `placed_by` | a table | the input with a run's slots, and then those that add up to the first position in each |
| `size` | a table | how many positions a run writes in each slot |
| `keep` | a table | how many positions a run reads, up to and including each that it writes; by default, all |

If there are positions, a run reads every span through a window of one length. The state named by `longest_of` has that
length, and each pool ends with a spare band, which holds nothing and keeps the last window inside it.
"""

from typing import NamedTuple


class Span(NamedTuple):
    row: int = 0  # Its first, which holds the position `first`.
    first: int = 0
    room: int = 0

    @property
    def end(self) -> int:
        """The position after its last."""
        return self.first + self.room

    @property
    def stop(self) -> int:
        """The row after its last."""
        return self.row + self.room


def longest_of(table: str) -> str:
    """It has the shape [length, 0], and starts with the most positions that a sequence may have."""
    return f"{table}.longest"
