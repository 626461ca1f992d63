"""The line on stderr that says which model runs on onnxruntime, and why."""

import logging
import sys
from contextlib import suppress

from graphkiln.base.log import log
from graphkiln.integrations.ort import settings

_MAX_LINE = 600
_reported: set[str] = set()
_warned: set[str] = set()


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


def _is_news(record: logging.LogRecord) -> bool:
    """An application gets each of the compiler's warnings once, however often its models and programs are loaded."""
    if record.levelno != logging.WARNING or not settings.current.installed:
        return True
    is_new = record.getMessage() not in _warned
    _warned.add(record.getMessage())
    return is_new


log.addFilter(_is_news)
