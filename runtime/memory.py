"""Aligned and executable memory, and the addresses of arrays."""

import contextlib
import ctypes
import errno
import math
import mmap
import os

import numpy as np

from graphkiln.base.errors import GraphkilnError, NoMemoryError
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.text.syntax import format_type
from graphkiln.runtime.limits import free_bytes

_ALIGNMENT = 128  # Two cache lines, which some CPUs fetch together.
_HUGE_PAGE = 2 << 20
_COPIED = 1 << 15  # Bytes. A copy of a state skips each run of this many that are all zero.
_BUFFERED = 1 << 19  # Bytes that a move within a state may take besides.
_HEADROOM = 128 << 20  # Bytes that a growing state leaves to the rest of a run.
_DATA_FIELD = object.__basicsize__  # An ndarray's first field is its data pointer; that is part of NumPy's ABI.
_read_word = ctypes.c_int64.from_address

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def address(array: Array) -> int:
    """`array.ctypes.data`, which would take several times longer than a small model's whole run."""
    return _read_word(id(array) + _DATA_FIELD).value


def allocate(nbytes: int, sparse: bool = False) -> Array:
    """Zeroed bytes. A large block has its own mapping, which the system gets back when it is dropped.

    That is in huge pages, unless it is `sparse`: then it takes memory only where it is written.
    """
    try:
        if nbytes < _HUGE_PAGE // 2:
            return _aligned(np.zeros(nbytes + _ALIGNMENT, np.uint8), _ALIGNMENT, nbytes)
        block = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (MemoryError, OSError, OverflowError):
        raise NoMemoryError(f"cannot allocate {nbytes / 2**20:,.1f} MiB; free memory, or use smaller inputs") from None
    whole = np.frombuffer(block, np.uint8)
    with contextlib.suppress(AttributeError, OSError):
        if sparse:
            block.madvise(mmap.MADV_NOHUGEPAGE)
        else:  # Not for the last part of one, which would take it all.
            block.madvise(mmap.MADV_HUGEPAGE, -address(whole) % _HUGE_PAGE, nbytes - nbytes % _HUGE_PAGE)
    return _aligned(whole, _HUGE_PAGE, nbytes)


def new_output(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise NoMemoryError(f"cannot allocate output {name!r}, a {format_type(dtype, shape)}") from None


def new_state(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """Aligned, and to be overwritten."""
    nbytes = math.prod(shape) * dtype.itemsize
    block = new_output(name, (nbytes + _ALIGNMENT,), np.dtype(np.uint8))
    return _aligned(block, _ALIGNMENT, nbytes).view(dtype).reshape(shape)


def allocate_words(count: int) -> Array:
    return allocate(8 * count).view(np.int64)


def aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class HostMemory:
    """State on the CPU. It takes memory in proportion to what it holds, however much room it has."""

    def zeros(self, name: str, shape: tuple[int, ...], dtype: DType, sparse: bool = True) -> Array:
        try:
            return allocate(math.prod(shape) * dtype.itemsize, sparse).view(dtype).reshape(shape)
        except (GraphkilnError, ValueError):
            raise NoMemoryError(f"cannot allocate state {name!r}, a {format_type(dtype, shape)}") from None

    def pool(self, name: str, shape: tuple[int, ...], dtype: DType, bands: int) -> Array:
        """Its pages are touched now, so that the next `check_room` counts them."""
        array = self.zeros(name, shape, dtype, sparse=False)
        array[:bands].reshape(-1)[:: mmap.PAGESIZE // dtype.itemsize] = 0
        return array

    def check_room(self, nbytes: int) -> None:
        if nbytes >= _HUGE_PAGE and nbytes > (free := max(free_bytes() - _HEADROOM, 0)):
            raise NoMemoryError(f"it takes {nbytes / 2**20:,.0f} MiB more, and {free / 2**20:,.0f} MiB is free")

    def copy_rows(self, target: Array, to: int, source: Array, start: int, bands: int, count: int) -> None:
        """Within one array, NumPy copies through a buffer if the bands interleave. So large pieces go one by one."""
        into, out_of = target[:bands, to : to + count], source[:bands, start : start + count]
        if target is source and out_of.nbytes > _BUFFERED:
            for band in range(bands):
                into[band] = out_of[band]
        else:
            into[...] = out_of

    def copy_of(self, name: str, array: Array) -> Array:
        copy = self.zeros(name, array.shape, array.dtype)
        source, target = (each.reshape(-1).view(np.uint8) for each in (np.ascontiguousarray(array), copy))
        for start in range(0, len(source), _COPIED):
            if (part := source[start : start + _COPIED]).any():
                target[start : start + _COPIED] = part
        return copy

    def on_host(self, array: Array) -> Array:
        return array

    def editing(self, array: Array) -> contextlib.AbstractContextManager[Array]:
        return contextlib.nullcontext(array)


HOST_MEMORY = HostMemory()


def make_executable(block: mmap.mmap) -> None:
    """It is read-only from then on."""
    if _libc.mprotect(address(np.frombuffer(block, np.uint8)), len(block), mmap.PROT_READ | mmap.PROT_EXEC):
        if (code := ctypes.get_errno()) == errno.ENOMEM:
            raise MemoryError
        raise GraphkilnError(
            f"the system forbids this process to make memory executable (mprotect: {os.strerror(code)}), which CPU"
            " kernels need; look for systemd's MemoryDenyWriteExecute, SELinux's execmem or a seccomp filter"
        )


def require_executable_memory() -> None:
    """For before LLVM links anything. It ignores a refusal, and the first call of a kernel then kills the process."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        make_executable(page)


def _aligned(block: Array, alignment: int, nbytes: int) -> Array:
    skip = -address(block) % alignment
    return block[skip : skip + nbytes]
