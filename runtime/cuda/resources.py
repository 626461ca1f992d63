"""Device resources that are released when nothing refers to them."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.plan.driver import Driver


class Owned:
    """A handle, and the driver's call that releases it."""

    def __init__(self, driver: Driver, handle: Any, release: Callable[[Any], None]) -> None:
        self.handle = handle
        weakref.finalize(self, _release, driver, release, handle, os.getpid()).atexit = False


def _release(driver: Driver, release: Callable[[Any], None], handle: Any, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has no context.
        with contextlib.suppress(GraphkilnError), driver.active():  # After a device fault, every call fails.
            release(handle)


class Block(Owned):
    """Device memory. `purpose` says what for, if there is not enough."""

    def __init__(self, driver: Driver, nbytes: int, purpose: str) -> None:
        if nbytes > (free := driver.free_bytes()):
            raise GraphkilnError(
                f"{purpose} would take {nbytes / 2**20:,.0f} MiB of GPU memory, but only {free / 2**20:,.0f} MiB "
                "is free; free some, or use smaller inputs"
            )
        self.address, self.nbytes = driver.allocate(max(nbytes, 1)), nbytes
        super().__init__(driver, self.address, driver.free)
