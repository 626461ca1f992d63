"""Generated source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """One generated function. Its name ends in a hash of the rest."""

    name: str
    text: str
    params: tuple[str, ...]  # A dtype's name for each buffer, then "length" for each symbol.
    warps: int = 0
    stages: int = 0
