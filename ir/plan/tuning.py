"""Tuning: the choices that override a back end's heuristics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

Choices = Mapping[str, int]


@dataclass(frozen=True)
class Tuning:
    kernels: Mapping[str, Choices] = field(default_factory=dict)  # By `kernel.key`.
    plain_attention: bool = False  # Leave attention as two products and a softmax.
    stored: Mapping[str, bool] = field(default_factory=dict)  # By a node's origin: against what fusion's costs say.
    arithmetic: Mapping[str, str] = field(default_factory=dict)  # By layer: "float32" or a rounding, so it is lossy.
    unchained: bool = False  # Give each layer a step of its own, so that it can be timed. No file holds this.

    def only(self, keys: Iterable[str]) -> "Tuning":
        """Without the choices for any other kernels."""
        return replace(self, kernels={key: self.kernels[key] for key in keys if key in self.kernels})

    def outside_size_classes(self) -> "Tuning":
        return replace(self, kernels={key: own for key, own in self.kernels.items() if not size_class(own)})


def size_class(choices: Choices) -> tuple[int, int] | None:
    """The least and the most elements of a kernel's result for which the choices hold, unless they hold for all."""
    return (choices["least_size"], choices["most_size"]) if {"least_size", "most_size"} <= choices.keys() else None


def around(size: int) -> Choices:
    return {"least_size": size // 4, "most_size": size * 4}


class Knobs:
    """What a heuristic decides through. Each decision thereby declares the options that the tuner may try instead."""

    def __init__(self, chosen: Choices | None = None) -> None:
        self._chosen = chosen or {}
        self.values: dict[str, int] = {}
        self.options: dict[str, list[int]] = {}

    def pick(self, name: str, default: int, options: Iterable[int]) -> int:
        """A choice that is no option counts as the nearest one, so no tuning file can make a kernel unsafe."""
        self.options[name] = sorted({default, *options})
        wanted = self._chosen.get(name, default)
        self.values[name] = min(self.options[name], key=lambda option: abs(option - wanted))
        return self.values[name]


def powers_of_two(least: int, most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length()) if 1 << power >= least]
