"""Calls a compiled function of integers, without a plan."""

import ctypes

from graphkiln.runtime.cpu.loader import Library


def call_native(binary, name, cases):
    """Its result for each tuple of arguments."""
    library = Library([binary])
    return [ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(args)))(library.address(name))(*args) for args in cases]
