"""Computes a trace's other inputs in each call: the arrays from outside, and what Python made of float arguments."""

from collections.abc import Callable, Sequence
from typing import Any


class Tape:
    """A row of slots. The float arguments come first. Each later slot is fixed, or is computed from earlier ones."""

    def __init__(self, floats: Sequence[float]) -> None:
        self.values: list[Any] = list(floats)  # As they are in the traced call.
        self.inputs: dict[str, int] = {}  # The slot that feeds each input.
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._pinned: dict[int, str] = {}  # The repr tells 0.0 from -0.0, and matches a NaN.

    def fixed(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def computed(self, function: Callable[..., Any], *operands: int) -> int:
        try:
            slot = self.fixed(function(*(self.values[each] for each in operands)))
        except (ArithmeticError, ValueError):  # The function may catch it, and take another path.
            for each in operands:
                self.pin(each)
            raise
        self._steps.append((slot, function, operands))
        return slot

    def pin(self, slot: int) -> Any:
        """Returns a slot's value, which later calls then have to share."""
        self._pinned[slot] = repr(self.values[slot])
        return self.values[slot]

    def replay(self, floats: Sequence[float]) -> dict[str, Any] | None:
        """Returns the feeds, or None if the trace does not serve these floats. A new trace then raises any error."""
        values = [*floats, *self.values[len(floats) :]]
        try:
            for slot, function, operands in self._steps:
                values[slot] = function(*[values[each] for each in operands])
                if type(values[slot]) is not type(self.values[slot]):  # A power may be complex.
                    return None
        except (ArithmeticError, ValueError):
            return None
        for slot, expected in self._pinned.items():
            if repr(values[slot]) != expected:
                return None
        return {name: values[slot] for name, slot in self.inputs.items()}
