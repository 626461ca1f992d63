"""The machine that code is made for."""

from dataclasses import dataclass

from graphkiln.ir.dtypes import DType

CACHE_LINE = 64  # Bytes.


@dataclass(frozen=True)
class Target:
    """A CPU. The first three fields shape the tiles and the rest pick the instructions, so they mix freely."""

    name: str
    vector_bytes: int
    registers: int
    triple: str = ""
    cpu: str = ""
    features: str = ""
    faulty: str = ""  # The names of micro-kernels that have failed their check, with commas between.

    @property
    def native_half(self) -> bool:
        """Whether it converts float16 in one instruction."""
        return "+f16c" in self.features or not self.triple.startswith("x86_64")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


@dataclass(frozen=True)
class GpuTarget:
    arch: int  # The compute capability: 90 is sm_90.
    multiprocessors: int  # A launch needs this many programs to occupy it.
    precision: str = "float32"  # Of the operands of float32 products.
    simulated: bool = False  # Its binaries are source, for Triton's interpreter.


# The GPUs that we compile for, and the kilobytes of shared memory that a program may have on each.
SHARED_KB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}

# The multiprocessors of a well-known GPU of each kind, which stands in for one that is only compiled for.
MULTIPROCESSORS = {80: 108, 86: 84, 87: 16, 89: 128, 90: 132, 100: 148, 103: 148, 120: 170, 121: 48}
