"""The threads that help with a run, and the calls into the step walker."""

import ctypes
import os
import queue
import threading
from functools import cache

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


def new_board(lanes: int) -> Array:
    board = allocate_words(abi.RANGES + lanes * abi.LINE)
    board[abi.LANES] = lanes
    return board


class Pool:
    """`threads - 1` helpers, shared by all models. Whoever holds `lock` leads them; other callers work alone.

    A helper spins in native code while there is work about, and otherwise sleeps in Python.
    """

    def __init__(self, walker: Walker, threads: int) -> None:
        self.lock = threading.Lock()
        self._walker, self._board = walker, new_board(threads)
        self.board = address(self._board)
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        _keep_forever(self)  # A helper may still be spinning while the interpreter shuts down.
        for lane in range(1, threads):
            threading.Thread(target=self._serve, args=(lane,), name=f"graphkiln-{lane}", daemon=True).start()

    def wake(self, sleepers: int) -> None:
        for _ in range(sleepers):
            self._alarms.put(None)

    def _serve(self, lane: int) -> None:
        while True:
            self._walker.serve(self.board, lane)
            self._alarms.get()


@cache
def pool_of(walker: Walker, threads: int) -> Pool:
    return Pool(walker, threads)


os.register_at_fork(after_in_child=pool_of.cache_clear)  # Threads do not survive a fork.
