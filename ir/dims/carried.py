"""The lengths that a loop carries from one iteration to the next."""

from collections.abc import Iterable
from dataclasses import dataclass

from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes


@dataclass(frozen=True)
class CarriedLength:
    """In the body, `symbol` is `initial`, and then the last iteration's `following`. After the loop, `final` is."""

    symbol: str
    initial: Dim
    following: Dim
    final: str


def first_values(lengths: Iterable[CarriedLength], sizes: Sizes) -> list[int]:
    """In a branch that is not taken, a length may be negative, but a symbol never is."""
    return [max(sizes(length.initial), 0) for length in lengths]


def next_values(lengths: Iterable[CarriedLength], sizes: Sizes) -> list[int]:
    return [sizes(length.following) for length in lengths]
