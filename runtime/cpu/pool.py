"""The threads that help with a run, and the calls into the step walker."""

import ctypes
import os
import threading
from functools import cache

from graphkiln.base.errors import needs_memory
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import abi
from graphkiln.runtime.cpu.loader import Library
from graphkiln.runtime.memory import address, allocate_words

_WORD = ctypes.c_int64
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class Walker:
    """The native entry points. Both release the GIL."""

    def __init__(self, binary: bytes) -> None:
        self._library = Library([binary])
        self.walk = ctypes.CFUNCTYPE(_WORD, _WORD)(self._library.address("walk"))
        self.serve = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(self._library.address("serve"))


@cache
def load_walker(binary: bytes) -> Walker:
    return Walker(binary)


def new_queue(workers: int) -> Array:
    queue = allocate_words(abi.DESKS + workers * abi.DESK_WORDS)
    queue[abi.WORKERS] = workers
    return queue


class Pool:
    """`threads - 1` helpers, shared by all models. Whoever holds `lock` leads them; other callers work alone.

    A helper never leaves native code. It spins while there is work about, and otherwise sleeps.
    """

    def __init__(self, walker: Walker, threads: int) -> None:
        self.lock = threading.Lock()
        self._walker, self._queue = walker, new_queue(threads)
        self.queue = address(self._queue)
        _keep_forever(self)  # A helper may still be spinning while the interpreter shuts down.
        for worker in range(1, threads):
            name = f"graphkiln-{worker}"
            threading.Thread(target=walker.serve, args=(self.queue, worker), name=name, daemon=True).start()


@cache
@needs_memory("start the model's threads")
def pool_of(walker: Walker, threads: int) -> Pool:
    return Pool(walker, threads)


os.register_at_fork(after_in_child=pool_of.cache_clear)  # Threads do not survive a fork.
