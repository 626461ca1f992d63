"""Binary search, for many values at once."""

from collections.abc import Callable

from graphkiln.frontends.ops.arrays import take_along
from graphkiln.frontends.ops.basic import take, where
from graphkiln.frontends.ops.windows import pad
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import INT64

_HALVINGS = 40  # Enough for any length that fits in memory.


def searchsorted(table: Tensor, x: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each value, how many entries of a sorted table come before it.

    The table is one vector, or has a row for each row of `x`. `precedes(entry, value)` is the order, and so settles
    ties and NaNs, on which NumPy and PyTorch differ.
    """
    builder, size = x._builder, table.shape[-1]
    table = pad(table, [(0, 1)])  # A search that has ended reads on, perhaps past the last entry.

    def halve(_: Tensor, ends: list[Tensor]) -> list[Tensor]:
        low, high = ends
        middle = (low + high) >> 1
        entry = take(table, middle) if table.ndim == 1 else take_along(table, middle, -1)
        is_after = precedes(entry, x) & (low < high)
        return [where(is_after, middle + 1, low), where(is_after, high, middle)]

    ends = [builder._literal(end, INT64).broadcast_to(x.shape) for end in (0, size)]
    halvings = size.bit_length() if isinstance(size, int) else dims.minimum(size, _HALVINGS)
    return builder._loop(halvings, ends, halve)[0]
