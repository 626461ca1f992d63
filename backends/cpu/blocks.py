"""How integer weights lie in memory, for the instructions that multiply four pairs of bytes in each 32-bit lane.

A panel is a run of blocks, and each block is its factors and then its *steps* of 32 values. A step is its
scales and minima, if the format has them, and then planes of words. Everything has one entry for each column, so each
column has a lane to itself, and no sum ever crosses lanes. A word holds one byte for each of four neighbouring values.
Codes narrower than a byte share it: a code is cut into parts of four, two and one bits, each with planes of its own.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from graphkiln.backends.cpu.micro_kernels import MicroKernel
from graphkiln.ir.dtypes import INT8, INT16, UINT8, Array, DType, as_dtype
from graphkiln.ir.quantized import ACTIVATION_BLOCK, BlockFormat, unpack

STEP = ACTIVATION_BLOCK
WORDS = STEP // 4  # Of whole bytes, in a step.

# The words of a step that a paired row takes in pairs. Scaling needs the multipliers too, so half of them is enough.
PAIRS = (0, 1), (4, 5)
# What is added to each weight of a pair. Plus an activation, the first then fits an unsigned byte, the second a signed.
PAIR_SHIFTS = 120, -8


def largest_activation(micro: MicroKernel) -> int:
    """The greatest code that a row's values are rounded to."""
    return PAIR_SHIFTS[0] if micro.paired else 127


def can_pair(form: BlockFormat) -> bool:
    return form.bits == 4 and not form.levels and form.group == STEP


@dataclass(frozen=True)
class BlockLayout:
    """All sizes are in bytes, for one column."""

    form: BlockFormat
    micro: MicroKernel  # The weights take its left side, which may be unsigned.

    @property
    def signed(self) -> bool:
        """Whether a whole byte is stored with a sign. Narrower codes are the same either way."""
        return self.form.level_bits == 8 and (self.micro.saturates or self.micro.left == INT8)

    @property
    def widened(self) -> bool:
        """Pairs of products of whole bytes could saturate, so they are multiplied as int16."""
        return self.signed and self.micro.saturates

    @property
    def activations(self) -> DType:
        return INT16 if self.widened else INT8

    @property
    def row_words(self) -> int:
        """For each group of a row: its scale, a correction and, for a paired product, its own term."""
        return 3 if self.micro.paired else 2

    @property
    def zero(self) -> int:
        return 0 if self.signed else self.form.zero

    @property
    def groups(self) -> int:
        """In a step."""
        return STEP // self.form.group

    @property
    def factors(self) -> int:
        """1 for a scale, or 2 with a minimum."""
        return 1 if self.form.dmin is None else 2

    @property
    def factor(self) -> DType:
        """A power of two takes two bytes, which keeps the planes aligned."""
        return as_dtype("bfloat16") if self.form.factor == UINT8 else self.form.factor

    @property
    def levels(self) -> tuple[int, ...]:
        """The bytes that codes stand for."""
        return tuple((level - self.form.zero + self.zero) % 256 for level in self.form.levels)

    @property
    def factor_bytes(self) -> int:
        return self.factors * self.factor.itemsize

    @property
    def scale_bytes(self) -> int:
        return self.groups * self.factors if self.form.values > STEP else 0

    @property
    def step_bytes(self) -> int:
        return self.scale_bytes + 4 * self.form.bits

    @property
    def block_bytes(self) -> int:
        return self.factor_bytes + self.form.values // STEP * self.step_bytes

    @property
    def two_by_two(self) -> bool:
        """Whether an instruction takes two rows and two columns. `tile.blocks._Couple` has its operands."""
        return self.micro.shape[0] == 2

    @property
    def unpacks(self) -> bool:
        """Whether the rows that share a panel should read a copy with a byte for each code."""
        return self.form.bits < 8 or self.two_by_two

    @property
    def unpacked_bytes(self) -> int:
        """Of a step with float32 factors for each group, a byte for each code and, if it is paired, its own term."""
        factors = 4 * self.groups * self.factors * (2 if self.two_by_two else 1)
        return factors + STEP + (4 if self.micro.paired else 0)

    def mean_step_bytes(self, columns: int) -> int:
        """Of a panel, with the step's share of its block's factors."""
        return self.block_bytes * columns * STEP // self.form.values

    def parts(self, word: int) -> list[tuple[int, int, int, int]]:
        """Where a word's codes are: for each part the plane, the bit in its bytes, the width, and the bit in a code."""
        widths = [width for width in (8, 4, 2, 1) if self.form.bits & width]
        places = zip(widths, accumulate(widths, initial=0), strict=False)
        return [(place + word * width // 8, word * width % 8, width, place) for width, place in places]


def pack_blocks(rows: Array, layout: BlockLayout, columns: int) -> Array:
    """[n, bytes] becomes [panel, block, bytes], some panels at a time to bound the memory that unpacking takes."""
    form, panels = layout.form, -(-len(rows) // columns)
    packed = np.empty((panels, rows.shape[1] // form.nbytes, layout.block_bytes * columns), np.uint8)
    batch = max((1 << 20) // (rows.shape[1] * columns), 1)
    for first in range(0, panels, batch):
        some = rows[first * columns : (first + batch) * columns]
        padded = np.pad(some, [(0, -len(some) % columns), (0, 0)])
        packed[first : first + batch] = _pack_panels(padded.reshape(-1, columns, rows.shape[1]), layout)
    return packed


def _pack_panels(rows: Array, layout: BlockLayout) -> Array:
    (code, scale, minimum), d, dmin = unpack(rows, layout.form)
    panels, columns, blocks, _ = code.shape
    if layout.signed and dmin is not None:  # The codes have no zero to be centred on, so the minimum moves.
        code, dmin = code - 128, dmin - 128 * d
    code = code if layout.levels else code - layout.form.zero + layout.zero
    words = code.astype(np.uint8).reshape(panels, columns, blocks, -1, WORDS, 4)
    planes = np.zeros((*words.shape[:4], layout.form.bits, 4), np.uint8)
    for word in range(WORDS):
        for plane, bit, width, place in layout.parts(word):
            planes[..., plane, :] |= (words[..., word, :] >> place & (1 << width) - 1) << bit

    def by_column(array: Array, outer: int) -> Array:
        """Moves the columns to just before the last axis, and joins all axes after the first `outer`."""
        moved = np.ascontiguousarray(np.moveaxis(array, 1, -2)).view(np.uint8)
        return moved.reshape(*moved.shape[:outer], -1)

    small = (field[..., :: layout.form.group].astype(np.uint8) for field in (scale, minimum) if field is not None)
    steps = [by_column(part, 3) for part in (*(s.reshape(*words.shape[:4], -1, 1) for s in small), planes)]
    factors = [by_column(factor.astype(layout.factor), 2) for factor in (d, dmin) if factor is not None]
    return np.concatenate([*factors, np.concatenate(steps, -1).reshape(panels, blocks, -1)], -1)
