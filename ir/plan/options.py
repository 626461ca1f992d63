"""The options of a compile. Passes and back ends read them here, and a `.kiln` holds them by name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from graphkiln.base.errors import GraphkilnError

# Integers of 16 bits are more accurate than bfloat16, which a back end uses in their place only where it is faster.
_ROUNDINGS = {"fast": "int16", "bfloat16": "int16", "int8": "int8"}
GPU_PRECISIONS = ("tf32", "float16")  # These change nothing on a CPU.
PRECISIONS = ("float32", *_ROUNDINGS, *GPU_PRECISIONS)
AUTO_OF_FORMAT_2 = "auto, as in format 2"  # What `state="auto"` means in a `.kiln`. Newer files have the pairs.


class Part(StrEnum):
    """Of a model that streams its outputs. The head needs the whole input, and the tail gives the pieces."""

    WHOLE = "whole"
    HEAD = "head"
    TAIL = "tail"


@dataclass(frozen=True)
class Options:
    """None leaves one open, for a `.kiln` or the defaults to fill in. Files hold the names, so none ever changes."""

    device: str | None = None
    precision: str | None = None
    cpu_fallback: bool | None = None
    winograd: bool | None = None
    quantize: str | None = None
    state: str | tuple[tuple[str, str], ...] | None = None  # "auto", or pairs of an input and an output.
    stream: tuple[tuple[str, int], ...] | None = None  # Pairs of a name and an axis.
    skip_padding: bool | None = None

    @property
    def rounding(self) -> str | None:
        """The narrowest integers that products of float32 may be computed in."""
        return _ROUNDINGS.get(str(self.precision))

    def over(self, others: "Options") -> "Options":
        return Options(**vars(others) | {name: value for name, value in vars(self).items() if value is not None})

    def settled(self) -> "Options":
        """Checked, and with none left open."""
        full = self.over(DEFAULTS)
        if full.precision not in PRECISIONS:
            raise GraphkilnError(f"precision must be one of {', '.join(PRECISIONS)}, not {full.precision!r}")
        if full.quantize not in (None, "q8_0"):
            raise GraphkilnError(f"quantize must be 'q8_0' or None, not {full.quantize!r:.40}")
        state = full.state
        if state not in ("auto", AUTO_OF_FORMAT_2):
            state = _pairs(state, str, "state must be 'auto', or map inputs to outputs")
        stream = _pairs(full.stream, int, "stream must map inputs, or outputs, to their time axes")
        full = replace(full, cpu_fallback=bool(full.cpu_fallback), winograd=bool(full.winograd))
        return replace(full, state=state, stream=stream, skip_padding=bool(full.skip_padding))

    def plain(self) -> "Options":
        """Without the fast paths that may give way, so that the program never raises `NonFiniteError`."""
        return replace(self, winograd=False)

    def on_cpu(self) -> "Options":
        """With those that only a GPU heeds at their defaults."""
        return replace(
            self, precision=self.precision if self.rounding else DEFAULTS.precision, cpu_fallback=DEFAULTS.cpu_fallback
        )


def _pairs(given: object, kind: type, complaint: str) -> Any:
    """From a dict, or from the lists that a file has."""
    if given is None:
        return None
    pairs = tuple(given.items() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ())
    if not pairs or not all(isinstance(p, list | tuple) and list(map(type, p)) == [str, kind] for p in pairs):
        raise GraphkilnError(f"{complaint}, not {given!r:.80}")
    return tuple(map(tuple, pairs))


DEFAULTS = Options("cpu", "float32", cpu_fallback=True, winograd=True, skip_padding=False)
