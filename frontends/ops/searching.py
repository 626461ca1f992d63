"""Binary search, for many values at once."""

from collections.abc import Callable

from graphkiln.frontends.ops.arrays import take_along
from graphkiln.frontends.ops.basic import minimum, take, where
from graphkiln.frontends.ops.windows import pad
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import INT64

_MOST_HALVINGS = 40  # Enough for any length that fits in memory.
_AT_ONCE = 5  # Halvings in one pass over the values.


def searchsorted(table: Tensor, x: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each value, how many entries of a sorted table come before it.

    The table is one vector, or has a row for each row of `x`. `precedes(entry, value)` is the order, and so settles
    ties and NaNs, on which NumPy and PyTorch differ.
    """
    builder, size = x.builder, table.shape[-1]
    table = pad(table, [(0, 1)])  # So that an empty one has an entry to read.

    def advance(count: Tensor, first_step: Tensor, halvings: int) -> Tensor:
        for halving in range(halvings):
            further = count + (first_step >> halving)
            place = minimum(further - 1, size)
            entry = take(table, place) if table.ndim == 1 else take_along(table, place, -1)
            count = where((further <= size) & precedes(entry, x), further, count)
        return count

    none, one = builder.literal(0, INT64).broadcast_to(x.shape), builder.literal(1, INT64)
    if isinstance(size, int):
        return advance(none, one << size.bit_length() >> 1, size.bit_length())
    rounds = sum((dims.minimum(size // 2**bits, 1) for bits in range(0, _MOST_HALVINGS, _AT_ONCE)), 0)

    def round_of_steps(number: Tensor, counts: list[Tensor]) -> list[Tensor]:
        return [advance(counts[0], one << (rounds - number) * _AT_ONCE - 1, _AT_ONCE)]

    return builder.loop(rounds, [none], round_of_steps)[0]


def bisect(table: Tensor, x: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`searchsorted` by the textbook's path, which is slower. They differ only if the table is not in that order."""
    builder, size = x.builder, table.shape[-1]
    table = pad(table, [(0, 1)])  # A search that has ended reads on, perhaps past the last entry.

    def halve(_: Tensor, ends: list[Tensor]) -> list[Tensor]:
        low, high = ends
        middle = (low + high) >> 1
        entry = take(table, middle) if table.ndim == 1 else take_along(table, middle, -1)
        is_after = precedes(entry, x) & (low < high)
        return [where(is_after, middle + 1, low), where(is_after, high, middle)]

    ends = [builder.literal(end, INT64).broadcast_to(x.shape) for end in (0, size)]
    halvings = size.bit_length() if isinstance(size, int) else dims.minimum(size, _MOST_HALVINGS)
    return builder.loop(halvings, ends, halve)[0]
