"""Linux lets a process use Intel's tile registers (AMX) only once it has asked."""

import ctypes
import sys
from functools import cache

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def may_use_tiles() -> bool:
    """Only for x86-64. The permission holds for every thread, and a forked child inherits it."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and int(ctypes.CDLL(None).syscall(*words)) == 0
