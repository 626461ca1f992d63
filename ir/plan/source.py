"""Generated source."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """One generated function. Its name ends in a hash of the rest."""

    name: str
    text: str
    params: tuple[str, ...]  # A dtype's name for each buffer, then "length" or "length32" for each symbol.
    warps: int = 0
    stages: int = 0
    calls: tuple["Source", ...] = ()  # Micro-kernels, which are compiled once for all the kernels that call them.
    gives_way: bool = False  # Whether it may have the plain program run instead.


def with_micro_kernels(sources: Sequence[Source]) -> list[Source]:
    return [*sources, *dict.fromkeys(called for source in sources for called in source.calls)]
