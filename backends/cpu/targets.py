"""The CPU families that tiles are shaped for, and the host."""

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from graphkiln.ir.plan.target import Target

AVX512 = Target("avx512", vector_bytes=64, registers=32)
AVX2 = Target("avx2", vector_bytes=32, registers=16)
NEON = Target("neon", vector_bytes=16, registers=32)
BASELINE = Target("baseline", vector_bytes=16, registers=16)


def on_host(shape: Target) -> Target:
    """The tile shapes of `shape`, in the host's instructions."""
    features = llvm.get_host_cpu_features().flatten()
    return replace(shape, triple=llvm.get_process_triple(), cpu=llvm.get_host_cpu_name(), features=features)


@cache
def host_target() -> Target:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return on_host(NEON)
    features = llvm.get_host_cpu_features()
    return on_host(AVX512 if features.get("avx512bw") else AVX2 if features.get("avx2") else BASELINE)
