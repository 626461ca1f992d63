"""The keys that describe a model, checked as they are read."""

import math
from abc import ABC, abstractmethod
from typing import Any

from graphkiln.base.errors import GraphkilnError


class Config(ABC):
    """A key goes by its name in transformers. One that only GGUF has goes by its name there."""

    noun: str  # What errors call a key.

    @abstractmethod
    def get(self, key: str, default: Any = None) -> Any: ...

    @abstractmethod
    def spelled(self, key: str) -> str:
        """What the file calls a key."""

    def section(self, key: str) -> "JsonConfig":
        """An object inside this one, which is empty if it is absent. Only a folder's config has any."""
        if not isinstance(values := self.get(key, {}), dict):
            raise self.invalid(key, "be an object")
        return JsonConfig(values, f"{self.spelled(key)}.")

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, int, default))

    def real(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, float, default))

    def count(self, key: str, default: int = 0) -> int:
        """A size that may be 0."""
        return 0 if self.get(key, default) == 0 else self.size(key, default)

    def amount(self, key: str, default: float = 0) -> float | None:
        """A real number for which 0 means that there is none."""
        return self.real(key, default) if self.get(key, default) else None

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise self.invalid(key, "be true or false")
        return bool(value)

    def reals(self, key: str, count: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != count or not all(_is_positive(x, float) for x in values):
            raise self.invalid(key, f"be a list of {count} positive numbers")
        return tuple(values)

    def numbers(self, key: str) -> list[int]:
        """A list of integers, which is empty if it is absent."""
        values = self.get(key, [])
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.invalid(key, "be a list of integers")
        return values

    def in_layer(self, key: str, layer: int, default: Any = None) -> Any:
        """Of a key that has either one value for all the layers, or a list with a value for each."""
        if not isinstance(values := self.get(key, default), list):
            return values
        if len(values) != (count := self.size("num_hidden_layers")):
            raise self.invalid(key, f"have a value for each of {count} layers")
        return values[layer]

    def size_in_layer(self, key: str, layer: int, default: int) -> int:
        if not _is_positive(value := self.in_layer(key, layer, default), int):
            raise self.invalid(key, f"have a positive int for layer {layer}")
        return int(value)

    def for_each_layer(self, key: str, *accepted: object) -> list[Any]:
        """A list with one of the accepted values for each layer."""
        values, count = self.get(key), self.size("num_hidden_layers")
        if not isinstance(values, list) or len(values) != count or any(value not in accepted for value in values):
            wanted = "a flag" if accepted == (False, True) else " or ".join(map(repr, accepted))
            raise self.invalid(key, f"have {wanted} for each of {count} layers")
        return values

    def require(self, key: str, feature: str, *accepted: object) -> None:
        """A key that is absent has the first of the values."""
        if (value := self.get(key, accepted[0])) not in accepted:
            raise GraphkilnError(f"{feature} is not supported, and {self.spelled(key)} is {value!r:.60}")

    def invalid(self, key: str, need: str) -> GraphkilnError:
        return GraphkilnError(f"{self.noun} {self.spelled(key)!r} must {need}, not {self.get(key)!r:.60}")

    def _positive(self, key: str, kind: type, default: float | None) -> Any:
        if (value := self.get(key, default)) is None:
            raise GraphkilnError(f"{self.noun} {self.spelled(key)!r} is missing")
        if not _is_positive(value, kind):
            raise self.invalid(key, f"be one positive {kind.__name__}")
        return value


class JsonConfig(Config):
    """An object of `config.json`. A null counts as absent."""

    noun = "config key"

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def spelled(self, key: str) -> str:
        return self.prefix + key


def _is_positive(value: Any, kind: type) -> bool:
    return type(value) in (int, kind) and 0 < value < (2**63 if type(value) is int else math.inf)
