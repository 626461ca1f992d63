"""Devices: what a name such as "cuda:1" compiles for, and how it loads the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.mapping import check_files
from graphkiln.engine.host import host, permitted
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.options import GPU_PRECISIONS
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import MULTIPROCESSORS, SHARED_KB, GpuTarget, Target
from graphkiln.runtime.executor import Executable
from graphkiln.runtime.held import Memory
from graphkiln.runtime.memory import HOST_MEMORY, require_executable_memory

if TYPE_CHECKING:
    from graphkiln.ir.plan.driver import Driver

OLDEST_ARCH = 80  # Earlier GPUs have no tensor cores for float32.


@dataclass(frozen=True)
class Device:
    cpu: Target
    gpu: GpuTarget | None = None
    driver: "Driver | None" = None  # There is none if the GPU is only being compiled for.

    @property
    def kind(self) -> str:
        """Its name, less which GPU it is."""
        return "cpu" if self.gpu is None else "cuda-sim" if self.gpu.simulated else "cuda"

    @property
    def memory(self) -> Memory:
        if self.driver is None:
            return HOST_MEMORY
        from graphkiln.runtime.cuda.arrays import DeviceMemory

        return DeviceMemory(self.driver)

    def load(self, program: Program, threads: int) -> Executable:
        executable = self._load(program, threads)
        check_files(program.data.values())  # The device may have copied them.
        return executable

    def _load(self, program: Program, threads: int) -> Executable:
        if self.gpu is None:
            from graphkiln.runtime.cpu.executor import CpuExecutable

            return CpuExecutable(program, threads)
        from graphkiln.runtime.cuda.executor import CudaExecutable

        assert self.driver
        return CudaExecutable(program, self.driver, threads, partial(_compile, self.gpu))


def _compile(target: GpuTarget, sources: Sequence[Source]) -> dict[str, bytes]:
    from graphkiln.engine.kernels import build_for_gpu

    return build_for_gpu(target, sources)


def open_device(name: str, precision: str = "float32", arch: str | None = None, cpu: Target | None = None) -> Device:
    """With an `arch` such as "sm_90", a GPU is only compiled for, and need not be there. `cpu` spares asking LLVM."""
    if not (match := re.fullmatch(r"cpu|cuda-sim|cuda(?::([0-9]{1,4}))?", str(name))):
        raise GraphkilnError(f"device {name!r} is unknown; use 'cpu', 'cuda', 'cuda:N' or 'cuda-sim'")
    if name == "cpu":
        require_executable_memory()  # Now, or Numba would be the first to fail.
        return Device(permitted(cpu or host()))
    from graphkiln.base.versions import require_version  # Slow to import, for a warm start on the CPU.

    _require(name, "triton")
    require_version("triton")
    driver = None if arch else _simulator() if name == "cuda-sim" else _gpu(int(match[1] or 0))
    number = driver.arch if driver else _parse_arch(arch or "")
    if number < OLDEST_ARCH:
        raise GraphkilnError(f"sm_{number} is too old; graphkiln needs sm_{OLDEST_ARCH} (Ampere) or later")
    if number not in SHARED_KB:
        raise GraphkilnError(f"sm_{number} is unknown; graphkiln has {', '.join(f'sm_{n}' for n in SHARED_KB)}")
    multiprocessors = driver.multiprocessors if driver else MULTIPROCESSORS[number]
    everywhere = precision if precision in GPU_PRECISIONS else "float32"  # Any other is chosen product by product.
    return Device(
        permitted(cpu or host()), GpuTarget(number, multiprocessors, everywhere, simulated=name == "cuda-sim"), driver
    )


def _parse_arch(arch: str) -> int:
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})a?", arch)):
        raise GraphkilnError(f"{arch!r} is not a GPU architecture; write it as sm_80 or sm_90")
    return int(match[1])


def _require(device: str, package: str) -> None:
    try:
        found = find_spec(package)
    except ModuleNotFoundError:  # Its parent is missing.
        found = None
    if found is None:
        raise GraphkilnError(
            f"device {device!r} needs graphkiln's gpu extra, but {package} is not installed; run `pip install '.[gpu]'`"
            " in graphkiln's folder"
        )


@cache
def _simulator() -> "Driver":
    from graphkiln.backends.gpu.simulator import Simulator

    return Simulator()


@cache
def _gpu(ordinal: int) -> "Driver":
    _require("cuda", "cuda.bindings")
    from graphkiln.runtime.cuda.driver import CudaDriver

    return CudaDriver(ordinal)
