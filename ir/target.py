"""The machine that code is made for."""

from dataclasses import dataclass

from graphkiln.ir.dtypes import DType


@dataclass(frozen=True)
class Target:
    """A machine. The first three fields shape the tiles and the rest pick the instructions, so they mix freely."""

    name: str
    vector_bytes: int
    registers: int
    triple: str = ""
    cpu: str = ""
    features: str = ""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)
