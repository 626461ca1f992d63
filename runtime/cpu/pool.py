"""The threads that help with a run, and the calls into the dispatcher."""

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


class Dispatcher:
    """The native entry points. Both release the GIL."""

    def __init__(self, binary: bytes) -> None:
        self._library = Library([binary])
        self.walk = ctypes.CFUNCTYPE(_WORD, _WORD)(self._library.address("walk"))
        self.serve = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(self._library.address("serve"))


@cache
def load_dispatcher(binary: bytes) -> Dispatcher:
    return Dispatcher(binary)


def new_queue(workers: int) -> Array:
    queue = allocate_words(abi.WORKER_QUEUES + workers * abi.WORKER_QUEUE_WORDS)
    queue[abi.WORKERS] = workers
    return queue


class ThreadPool:
    """`threads - 1` helpers, shared by all models. One run at a time leads them, and the others work alone.

    A helper never leaves native code. It spins while there is work about, and otherwise sleeps.
    """

    def __init__(self, dispatcher: Dispatcher, threads: int) -> None:
        self._leader, self._choosing = threading.Lock(), threading.RLock()
        self._dispatcher, self._queue = dispatcher, new_queue(threads)
        self.queue = address(self._queue)
        _keep_forever(self)  # A helper may still be spinning while the interpreter shuts down.
        for worker in range(1, threads):
            name = f"graphkiln-{worker}"
            threading.Thread(target=dispatcher.serve, args=(self.queue, worker), name=name, daemon=True).start()

    def follows(self, running: threading.Lock) -> bool:
        """Whether a run may lead, for as long as it holds its lock. There is no release for Ctrl-C to skip."""
        with self._choosing:
            if not self._leader.locked():
                self._leader = running
            return self._leader is running


@cache
@needs_memory("start the model's threads")
def pool_of(dispatcher: Dispatcher, threads: int) -> ThreadPool:
    return ThreadPool(dispatcher, threads)


os.register_at_fork(after_in_child=pool_of.cache_clear)  # Threads do not survive a fork.
