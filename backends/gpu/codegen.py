"""Triton source to cubins. It needs neither a GPU nor a C compiler."""

import io
import os
import re
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from graphkiln.backends.gpu.footprint import WARP, Footprint
from graphkiln.backends.gpu.loading import define, signature
from graphkiln.ir.plan.driver import ALIGNMENT, Image
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import SHARED_KB, GpuTarget

_MAX_WARPS = 8  # The most that leave each thread all its registers.
_MAX_REGISTERS = 255
_ALWAYS = {
    # Contracted, `x * c - peak` would not be 0 where `x * c` is the peak. Products use tl.dot, and lose nothing.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,  # Otherwise libdevice's functions would count denormals as zero.
    "sanitize_overflow": False,  # Integers are meant to wrap.
}


@dataclass(frozen=True)
class _Attempt:
    cubin: bytes
    ptx: str
    footprint: Footprint


def object_code(source: Source, target: GpuTarget) -> bytes:
    kernel = _fitting(source, target)
    threads, shared_bytes = kernel.footprint.warps * WARP, kernel.footprint.shared_bytes
    return Image.of(source, threads, shared_bytes, kernel.cubin).to_bytes()


def assembly(source: Source, target: GpuTarget) -> bytes:
    """The PTX, under a line with what the kernel takes of a multiprocessor."""
    kernel = _fitting(source, target)
    return f"// {kernel.footprint}\n{kernel.ptx}".encode()


def _fitting(source: Source, target: GpuTarget) -> _Attempt:
    """A fused kernel's need for registers and shared memory shows only now. No remedy changes source or grid."""
    options = {"num_warps": source.warps, "num_stages": source.stages}
    attempts: list[_Attempt] = []

    def excess(attempt: _Attempt) -> tuple[int, int]:
        taken = attempt.footprint
        return max(taken.shared_bytes - 1024 * SHARED_KB[target.arch], 0), taken.spilled_bytes

    for remedy in ({}, {"maxnreg": _MAX_REGISTERS}, {"num_warps": _MAX_WARPS}, {"num_stages": 1}):
        if not attempts or (any(excess(attempts[-1])) and options | remedy != options):
            options |= remedy
            attempts.append(_compile(source, target, options))
    return min(attempts, key=excess)


def _compile(source: Source, target: GpuTarget, options: dict[str, int]) -> _Attempt:
    function = triton.jit(define(source.name, source.text))
    types = signature(source.params)
    aligned = {(number,): [["tt.divisibility", ALIGNMENT]] for number, name in enumerate(types) if name.startswith("*")}
    tree = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), {}, aligned)
    # Our cache keeps the result, so Triton's is a throwaway.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as log:
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1", TRITON_DUMP_PTXAS_LOG="1")
        compiled = triton.compile(tree, GPUTarget("cuda", target.arch, WARP), options | _ALWAYS)
        cubin, ptx, metadata = compiled.asm["cubin"], compiled.asm["ptx"], compiled.metadata
    _check_launch(ptx, metadata, types)
    registers = int(re.findall(r"Used (\d+) reg", log.getvalue())[0])
    spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes spill st", log.getvalue())))
    return _Attempt(cubin, ptx, Footprint(registers, spilled_bytes, metadata.shared, metadata.num_warps))


def _check_launch(ptx: str, metadata: Any, types: list[str]) -> None:
    """We launch a kernel ourselves, so it must be what `Arguments.words` and the driver take it for."""
    declared = re.findall(r"\.param \.(\w+)", ptx.partition(".entry")[2].partition(")")[0])
    expected = [*("u32" if name == "i32" else "u64" for name in types), "u64", "u64"]
    assert declared == expected, f"Triton {triton.__version__} gave the kernel the parameters {declared}"
    assert metadata.num_ctas == 1, "Triton wants a cluster launch"
    assert not metadata.global_scratch_size and not metadata.profile_scratch_size, "Triton wants scratch memory"
