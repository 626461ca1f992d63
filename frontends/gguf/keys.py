"""The metadata that describes a model, checked as it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.gguf.file import GgufFile

Layers: TypeAlias = Callable[[int], bool]  # A set of layers, as a test of their numbers.


def all_but_every(period: int) -> Layers:
    """Leaves out the last layer of each period. With a period of 0 that is none, and with 1 it is all."""
    return lambda layer: period == 0 or (layer + 1) % period != 0


@dataclass(frozen=True)
class Keys:
    """Those that start with `prefix`, which is the name of the architecture."""

    file: GgufFile
    prefix: str

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.get(f"{self.prefix}.{key}", default)

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.file.positive(f"{self.prefix}.{key}", int, default))

    def real(self, key: str, default: float | None = None) -> float:
        return float(self.file.positive(f"{self.prefix}.{key}", float, default))

    def count(self, key: str, default: int = 0) -> int:
        """A size that may be 0."""
        return 0 if self.get(key, default) == 0 else self.size(key, default)

    def amount(self, key: str) -> float | None:
        """A real number for which 0 means that there is none."""
        return self.real(key) if self.get(key) else None

    def flags(self, key: str) -> Layers:
        flags, count = self.get(key), self.size("block_count")
        if not isinstance(flags, list) or len(flags) != count or not set(flags) <= {False, True}:
            raise GraphkilnError(
                f"metadata key '{self.prefix}.{key}' must have a flag for each of {count} layers, not {flags!r:.60}"
            )
        return lambda layer: bool(flags[layer])

    def pattern(self, key: str, period: int) -> Layers:
        """From a flag for each layer, or from a period for `all_but_every`."""
        return self.flags(key) if isinstance(self.get(key), list) else all_but_every(self.count(key, period))

    def require(self, key: str, feature: str, *accepted: object) -> None:
        """A key that is absent has the first of the values."""
        if (value := self.get(key, accepted[0])) not in accepted:
            raise GraphkilnError(f"{feature} is not supported, and {self.prefix}.{key} is {value!r:.60}")
