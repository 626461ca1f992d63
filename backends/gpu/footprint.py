"""What a compiled kernel's program takes of a multiprocessor, and so how many can run on one at a time."""

import re
from dataclasses import dataclass

from graphkiln.backends.common import padded
from graphkiln.ir import dims
from graphkiln.ir.plan.target import SHARED_KB

WARP = 32
_REGISTERS, _QUADRANTS = 1 << 16, 4  # A warp's registers all come from one quarter of the file.
_REGISTER_UNIT, _SHARED_UNIT = 8, 128  # Each is handed out in multiples of this.
_RESERVED_BYTES = 1024  # Of shared memory, which the driver adds to each program's.

# By architecture: the most warps, and the most programs, that a multiprocessor holds.
_SLOTS = {
    **dict.fromkeys((80, 90, 100, 103), (64, 32)),
    **dict.fromkeys((86, 87), (48, 16)),
    **dict.fromkeys((89, 120, 121), (48, 24)),
}


@dataclass(frozen=True)
class Footprint:
    registers: int  # Of each thread.
    spilled_bytes: int
    shared_bytes: int
    warps: int

    def __str__(self) -> str:
        return (
            f"{self.registers} registers, {self.spilled_bytes} bytes spilled, "
            f"{self.shared_bytes} bytes of shared memory, {self.warps} warps"
        )

    @classmethod
    def of(cls, listing: bytes) -> "Footprint":
        """Reads it back from the first line of a kernel's listing."""
        return cls(*map(int, re.findall(rb"\d+", listing.partition(b"\n")[0])))

    def resident(self, arch: int) -> int:
        """The most programs that fit on one multiprocessor together."""
        warps, programs = _SLOTS[arch]
        each = WARP * dims.fixed(padded(self.registers, _REGISTER_UNIT))
        warps = min(warps, _REGISTERS // _QUADRANTS // each * _QUADRANTS)
        shared = dims.fixed(padded(self.shared_bytes, _SHARED_UNIT)) + _RESERVED_BYTES
        return min(programs, warps // self.warps, (1024 * SHARED_KB[arch] + _RESERVED_BYTES) // shared)

    def occupancy(self, arch: int) -> float:
        """The share of a multiprocessor's warps that those fill. A launch with few programs fills less."""
        return self.resident(arch) * self.warps / _SLOTS[arch][0]
