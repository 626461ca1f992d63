"""Files that are mapped into memory, and the checks that they still hold what they held.

A mapping shows whatever is written into its file, as `cp` does. So whoever reads one checks it afterwards, and only
then uses the result.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import struct
import sys
import termios
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.digest import digest_array
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import stamp_of

# These are Linux's.
_MAP_FIXED, _SA_SIGINFO, _IN_MODIFY, _IN_CLOSE_WRITE = 0x10, 0x4, 0x2, 0x8
_ZEROS_IN_PLACE = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
_SIGACTION = struct.Struct("P128xiP")  # The handler, an empty mask, the flags and a restorer.
_SI_ADDR = 2  # The word of a `siginfo_t` that has the address of a fault.
_NO_EVENTS = bytes(4)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_live: set["weakref.ref[MappedFile]"] = set()  # A WeakSet cannot be walked while another thread adds to it.


class MappedFile:
    """A whole file, read-only, which `np.asarray` turns into bytes.

    It is checked through `place`: a descriptor that stays open, or else its path. Python's own mmap would hold a
    descriptor for each of a model's weights.
    """

    def __init__(self, file: FileIO, place: int | Path) -> None:
        self.name, self.place, self.lost = file.name, place, False
        self._stamp, self.nbytes = stamp_of(file.fileno()), os.fstat(file.fileno()).st_size
        self.in_use: dict[str, slice] = {}  # By their digests. With none, any change to the file counts.
        self.start = _libc.mmap(None, self.nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.start == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"data": (self.start, True), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, self.start, self.nbytes).atexit = False
        _live.add(weakref.ref(self, _live.discard))
        if sys.platform == "linux":
            _survive_truncation()

    def check(self) -> None:
        """A rename or a `touch` changes the stamp too, so then the bytes decide."""
        if not self.lost and (stamp := stamp_of(self.place)) != self._stamp:
            whole, parts = np.asarray(self), self.in_use.copy()
            if not parts or any(digest_array(whole[span]) != name for name, span in parts.items()):
                self.lost = True
            self._stamp = stamp
        if self.lost:
            raise GraphkilnError(f"{self.name} was overwritten while it was in use; load or compile the model again")


def owner_of(memory: object) -> object:
    """What an array is a view of, in the end."""
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    return memory


def _files_under(arrays: Iterable[object]) -> set[MappedFile]:
    return {owner for owner in map(owner_of, arrays) if isinstance(owner, MappedFile)}


def check_files(arrays: Iterable[object]) -> None:
    """Raises if any of the arrays views a file that has been overwritten."""
    for file in _files_under(arrays):
        file.check()


def file_checker(arrays: Iterable[object]) -> Callable[[], None] | None:
    """`check_files` for every run, in one system call however many files there are. It is None if there are none."""
    files, checked_at = _files_under(arrays), None
    if len(files) <= 1 and all(isinstance(file.place, int) for file in files):
        return files.pop().check if files else None

    def check() -> None:
        nonlocal checked_at
        moment = _writes().latest()
        if moment is not checked_at:
            watched = all(map(_writes().watch, files))
            for file in files:
                file.check()
            checked_at = moment if watched else None

    return check


class _Writes:
    """Notices writes into the folders of mapped files, where the system has inotify."""

    def __init__(self) -> None:
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        self.moment = object()  # It is replaced whenever a file may have changed.

    def watch(self, file: MappedFile) -> bool:
        if self._events < 0 or isinstance(file.place, int):
            return False
        return bool(_libc.inotify_add_watch(self._events, bytes(file.place.parent), _IN_MODIFY | _IN_CLOSE_WRITE) >= 0)

    def latest(self) -> object:
        if self._events >= 0 and fcntl.ioctl(self._events, termios.FIONREAD, _NO_EVENTS) != _NO_EVENTS:
            self.moment = object()  # Before the events are gone, since other threads then find none.
            with contextlib.suppress(BlockingIOError):
                os.read(self._events, 1 << 16)
            self.moment = object()
        return self.moment


_writes = cache(_Writes)
os.register_at_fork(after_in_child=_writes.cache_clear)  # A child must not take its parent's events.


@cache
def _survive_truncation() -> object:
    """A read past the end of a file raises SIGBUS. The handler puts zeros there, and the next check fails."""
    former = ctypes.create_string_buffer(_SIGACTION.size)

    def handle(number: int, info: Any, context: object) -> None:
        for file in (reference() for reference in _live.copy()):
            if file and file.start <= info[_SI_ADDR] < file.start + file.nbytes:
                file.lost = True
                _writes().moment = object()
                _libc.mmap(file.start, file.nbytes, mmap.PROT_READ, _ZEROS_IN_PLACE, -1, 0)
                return
        _libc.sigaction(number, former, None)  # The fault is someone else's.
        signal.raise_signal(number)

    native = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)(handle)
    _libc.sigaction(signal.SIGBUS, _SIGACTION.pack(ctypes.cast(native, ctypes.c_void_p).value, _SA_SIGINFO, 0), former)
    return native  # The cache keeps it alive.
