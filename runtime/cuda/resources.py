"""Device resources that are released when nothing refers to them."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from graphkiln.base.errors import GraphkilnError, NoMemoryError
from graphkiln.ir.plan.driver import Driver

_MAX_HEADROOM = 64 << 20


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

    def __init__(
        self, driver: Driver, nbytes: int, purpose: str, make_room: Callable[[], object] | None = None
    ) -> None:
        """With `make_room`, it is for lengths that may grow: it is given some bytes to spare, while there are any."""
        roomy = nbytes + min(nbytes // 4, _MAX_HEADROOM) if make_room else nbytes
        address, self.nbytes = driver.allocate(max(roomy, 1)), roomy
        if address is None and make_room:
            make_room()
            address, self.nbytes = driver.allocate(max(nbytes, 1)), nbytes
        if address is None:
            raise NoMemoryError(
                f"{purpose} would take {nbytes / 2**20:,.0f} MiB of GPU memory, but only "
                f"{driver.free_bytes() / 2**20:,.0f} MiB is free; free some, or use smaller inputs"
            )
        self.address = address
        super().__init__(driver, address, driver.free)
