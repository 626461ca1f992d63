"""Which browser tab may have the scope."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.base.errors import ScopeTakenError

_GRACE_S = 3.0


class Turns:
    """A tab keeps its turn for a moment after it has left, since it may only be reloading, or changing its filter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tab: str | None = None
        self._streams, self._until = 0, 0.0

    @contextmanager
    def of(self, tab: str) -> Iterator[None]:
        with self._lock:
            if tab != self._tab and (self._streams or time.monotonic() < self._until):
                raise ScopeTakenError("another tab has the scope")
            self._tab = tab
            self._streams += 1
        try:
            yield
        finally:
            with self._lock:
                self._streams -= 1
                self._until = time.monotonic() + _GRACE_S
