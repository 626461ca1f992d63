"""Triton source to cubins. It needs neither a GPU nor a C compiler."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from graphkiln.backends.gpu.loading import define, signature
from graphkiln.ir.backend import Source
from graphkiln.ir.driver import ALIGNMENT, Image
from graphkiln.ir.target import GpuTarget

WARP = 32


def object_code(source: Source, target: GpuTarget) -> bytes:
    compiled = _compile(source, target)
    return Image(
        source.name, source.params, source.warps * WARP, compiled.metadata.shared, compiled.asm["cubin"]
    ).to_bytes()


def assembly(source: Source, target: GpuTarget) -> bytes:
    """The PTX, under a line with what the kernel takes of a multiprocessor."""
    compiled = _compile(source, target)
    ptx = compiled.asm["ptx"]
    registers, spilled = _assemble(ptx, target)
    usage = f"// {registers} registers, {spilled} bytes spilled, {compiled.metadata.shared} bytes of shared memory"
    return f"{usage}, {source.warps} warps\n{ptx}".encode()


def _compile(source: Source, target: GpuTarget) -> Any:
    function = triton.jit(define(source.name, source.text))
    types = signature(source.params)
    aligned = {(number,): [["tt.divisibility", ALIGNMENT]] for number, name in enumerate(types) if name.startswith("*")}
    # Contracting `x * c - peak` would make it differ from the value that the peak was taken over. Products use tl.dot.
    options = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": False}
    with tempfile.TemporaryDirectory() as folder:  # Our cache keeps the result; Triton's would be a second copy.
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1")
        tree = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), {}, aligned)
        compiled = triton.compile(tree, GPUTarget("cuda", target.arch, WARP), options)
        ptx, _ = compiled.asm["ptx"], compiled.asm["cubin"]

    # We launch the kernel ourselves, so it must be what `Arguments.words` and the driver take it for.
    metadata, declared = compiled.metadata, re.findall(r"\.param \.(\w+)", ptx.partition(".entry")[2].partition(")")[0])
    assert declared == ["u64"] * (len(types) + 2), f"Triton {triton.__version__} gave the kernel parameters {declared}"
    assert (metadata.num_ctas, metadata.num_warps) == (1, source.warps), "Triton changed the launch's shape"
    assert not metadata.global_scratch_size and not metadata.profile_scratch_size, "Triton wants scratch memory"
    return compiled


def _assemble(ptx: str, target: GpuTarget) -> tuple[int, int]:
    """Registers and spilled bytes. A cubin's stack size would also count the tables of `sin` and `cos`."""
    (gpu,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(target.arch).path, "-v", "--fmad=false"]
        report = subprocess.run(
            [*command, f"-arch={gpu}", "kernel.ptx"], cwd=folder, capture_output=True, text=True, check=True
        )
    registers, spills = (
        re.findall(pattern, report.stderr) for pattern in (r"Used (\d+) reg", r"(\d+) bytes spill stores")
    )
    return int(registers[0]), sum(map(int, spills))
