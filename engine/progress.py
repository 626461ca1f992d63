"""Shows on a terminal how far a long compile has come."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Progress = Callable[[int, int], None]  # Called with the kernels compiled so far, and their total.

_QUIET_SECONDS = 2.0
_terminal = threading.Lock()  # Only one compile at a time draws on it.


@contextmanager
def shown_if_slow() -> Iterator[Progress]:
    """A compile that ends soon prints nothing, and does not pay for importing what draws the bar."""
    status: dict[str, Any] = {"description": "Reading the model", "total": None}
    over = threading.Event()
    drawer = threading.Thread(target=_draw, args=(status, over), name="graphkiln progress", daemon=True)
    if shown := _is_terminal():
        drawer.start()
    try:
        yield lambda done, total: status.update(description="Compiling kernels", completed=done, total=total)
    finally:
        over.set()
        if shown:
            drawer.join()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None, or closed.
        return False


def _draw(status: dict[str, Any], over: threading.Event) -> None:
    if over.wait(_QUIET_SECONDS) or not _terminal.acquire(blocking=False):
        return
    try:
        from rich import console, progress

        columns = progress.SpinnerColumn(), "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
        undisturbed = {"redirect_stdout": False, "redirect_stderr": False}  # The streams are the calling program's.
        bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, **undisturbed)  # type: ignore[arg-type]
        task = bar.add_task(**status)
        with bar:
            while not over.wait(0.1):
                bar.update(task, **status)
    finally:
        _terminal.release()
