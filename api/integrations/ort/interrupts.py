"""Tells an application's own exceptions from graphkiln's failures. A signal handler may raise one at any line."""

import inspect
import traceback
from types import FrameType


def pass_on_interrupt(error: BaseException | None) -> None:
    """Raises what a signal handler has raised, such as a task's timeout, if this error is that or has come of it."""
    while error is not None and error.__traceback__:
        catcher, *deeper = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if not catcher.f_globals.get("__name__", "").startswith("graphkiln."):
            return  # The application was handling this one when it called.
        if any(map(_is_handler, deeper)):
            raise error
        error = error.__context__


def _is_handler(frame: FrameType) -> bool:
    """A handler is passed the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and type(values.get(rest)) is tuple:
        arguments += values[rest]
    return any(argument is frame.f_back for argument in arguments if type(argument) is FrameType)
