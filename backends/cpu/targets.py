"""The CPU families that tiles are shaped for, and the host."""

import ctypes
import re
import sys
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from graphkiln.ir.plan.target import Target

AVX512 = Target("avx512", vector_bytes=64, registers=32)
AVX2 = Target("avx2", vector_bytes=32, registers=16)
NEON = Target("neon", vector_bytes=16, registers=32)
BASELINE = Target("baseline", vector_bytes=16, registers=16)

# LLVM reports no features on macOS, and leaves `dotprod` out on Linux. Each row has the bit by which Linux reports a
# feature, and the names of Apple's cores that have it.
_ARM_FEATURES = {"neon": (1, r"apple-.*"), "dotprod": (20, r"apple-(m\d+|a1[3-9]|a[2-9]\d)")}
_ARM_FEATURES["i8mm"] = 64 + 13, r"apple-(m[2-9]|m\d\d|a1[5-9]|a[2-9]\d)"  # The second word follows the first.
_AT_HWCAP, _AT_HWCAP2 = 16, 26


def on_host(shape: Target) -> Target:
    """The tile shapes of `shape`, in the host's instructions."""
    return replace(host_target(), name=shape.name, vector_bytes=shape.vector_bytes, registers=shape.registers)


@cache
def host_target() -> Target:
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):
        shape = NEON
        features.update(dict.fromkeys(arm_features(cpu, _hardware_capabilities()), True))
    else:
        shape = AVX512 if features.get("avx512bw") else AVX2 if features.get("avx2") else BASELINE
    return replace(shape, triple=triple, cpu=cpu, features=features.flatten())


def arm_features(cpu: str, capabilities: int = 0) -> list[str]:
    return [name for name, (bit, cores) in _ARM_FEATURES.items() if capabilities >> bit & 1 or re.fullmatch(cores, cpu)]


def _hardware_capabilities() -> int:
    if sys.platform != "linux":
        return 0
    read = ctypes.CDLL(None).getauxval
    read.restype = ctypes.c_ulong
    return int(read(_AT_HWCAP) | read(_AT_HWCAP2) << 64)
