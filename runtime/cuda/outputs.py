"""Memory for the outputs that stay on the device. Freeing any would wait for the whole GPU, so it is recycled."""

import math
import weakref
from collections import defaultdict

from graphkiln.ir.plan import Buffer
from graphkiln.ir.plan.driver import Driver
from graphkiln.runtime.cuda.arrays import DeviceArray, Lease
from graphkiln.runtime.cuda.resources import Block

_MAX_SPARE = 4  # For each output: two sizes, in a loop that still holds its last result while it asks for the next.
_MAX_WASTE, _SMALL = 8, 1 << 20  # Unless it is small, a block is not given to a result that would fill little of it.

_Spare = dict[int, Lease]  # By address, oldest first. An array may be dropped in any thread, and at any moment.


class OutputPool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._spare: dict[str, _Spare] = defaultdict(dict)

    def new(self, buffer: Buffer, shape: tuple[int, ...]) -> tuple[DeviceArray, int]:
        """An array and its address. The same needs get the same block, so that a CUDA graph can be replayed."""
        spare, nbytes = self._spare[buffer.name], math.prod(shape) * buffer.dtype.itemsize
        lease = _take(spare, nbytes) or Lease(Block(self._driver, nbytes, f"output {buffer.name!r}", self.empty))
        if lease.on_other_stream:
            self._driver.synchronize(None)
            lease.on_other_stream = False
        array = DeviceArray(self._driver, lease, shape, buffer.dtype)
        weakref.finalize(array, _give_back, spare, lease).atexit = False
        return array, lease.block.address

    def empty(self) -> None:
        for spare in self._spare.values():
            spare.clear()


def _take(spare: _Spare, nbytes: int) -> Lease | None:
    sizes = ((lease.block.nbytes, address) for address, lease in spare.copy().items())
    fitting = [(size, address) for size, address in sizes if nbytes <= size <= max(nbytes * _MAX_WASTE, _SMALL)]
    return spare.pop(min(fitting)[1], None) if fitting else None


def _give_back(spare: _Spare, lease: Lease) -> None:
    spare[lease.block.address] = lease
    for address in list(spare)[:-_MAX_SPARE]:
        spare.pop(address, None)
