"""The line on stderr that says which model runs on onnxruntime, and why."""

import sys
from contextlib import suppress

_MAX_LINE = 600
_reported: set[str] = set()


def report(name: str, reason: str, what: str = "") -> None:
    """Once for each model, however many sessions and calls it has."""
    if name not in _reported:
        _reported.add(name)
        say(f"onnxruntime runs {what}{name}: {reason}")


def say(text: str) -> None:
    """Not through `logging`, which is the application's to configure."""
    line = "".join(char if char.isprintable() else " " for char in text[:_MAX_LINE])
    with suppress(AttributeError, OSError, ValueError):  # It is None, or closed.
        sys.stderr.write(f"graphkiln: {line}\n")
