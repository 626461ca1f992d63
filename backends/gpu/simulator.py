"""`cuda-sim`: a Driver whose memory is the host's, and whose launches run at once, in Triton's interpreter."""

import ctypes
import itertools
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from graphkiln.backends.gpu.interpreter import Interpreted
from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.driver import ALIGNMENT, Arguments, Image

Launches = Sequence[tuple[Interpreted, int, Arguments]]
_BLOCK_ALIGNMENT = 256


class Simulator:
    arch = 90
    multiprocessors = 8  # Programs run one after another here, so cutting work finer would only take longer.
    dlpack_device = 1, 0  # The CPU's, so that NumPy and PyTorch can really take its arrays.

    def __init__(self, capacity: int = 16 << 30) -> None:
        self._capacity = capacity
        self._blocks: dict[int, Array] = {}
        self._streams = itertools.count(16)

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_bytes(self) -> int:
        return self._capacity - self._used()

    def allocate(self, nbytes: int) -> int | None:
        if self._used() + nbytes > self._capacity:
            return None
        room = np.full(nbytes + _BLOCK_ALIGNMENT, 0xFF, np.uint8)  # NaN, so that reading it unwritten shows.
        block = room[-room.ctypes.data % _BLOCK_ALIGNMENT :][:nbytes]
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self._blocks[address]

    def owns(self, address: int, nbytes: int = 1) -> bool:
        return any(start <= address <= start + block.nbytes - nbytes for start, block in self._blocks.copy().items())

    def create_stream(self) -> int:
        return next(self._streams)

    def destroy_stream(self, stream: int) -> None:
        pass

    def synchronize(self, stream: int | None) -> None:
        pass

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(self._checked(target, nbytes), source, nbytes)

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, self._checked(source, nbytes), nbytes)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.upload(target, self._checked(source, nbytes), nbytes, stream)

    def clear(self, target: int, nbytes: int, stream: int) -> None:
        ctypes.memset(self._checked(target, nbytes), 0, nbytes)

    def load(self, image: Image) -> Interpreted:
        return Interpreted(image)

    def unload(self, function: Interpreted) -> None:
        pass

    def launch(self, function: Interpreted, programs: int, arguments: Arguments, stream: int) -> None:
        for address, nbytes in (*arguments.inputs, arguments.out, arguments.scratch, arguments.status):
            if self._checked(address, nbytes) % ALIGNMENT:
                raise GraphkilnError(f"a kernel was given the unaligned address {address:#x}; please report this")
        function.run(programs, arguments)

    def capture(self, launches: Launches) -> Launches:
        return tuple(launches)

    def replay(self, graph: Launches, stream: int) -> None:
        for launch in graph:
            self.launch(*launch, stream)

    def destroy_graph(self, graph: Launches) -> None:
        pass

    def record(self, stream: int) -> float:
        return time.perf_counter()

    def elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1e3

    def _used(self) -> int:
        return sum(block.nbytes for block in self._blocks.copy().values())

    def _checked(self, address: int, nbytes: int) -> int:
        if nbytes and not self.owns(address, nbytes):
            raise GraphkilnError(f"{nbytes} bytes at {address:#x} are not allocated device memory; please report this")
        return address
