"""How integer weights lie in memory, for the instructions that multiply four pairs of bytes in each 32-bit lane.

A panel is a run of blocks. A block has a *header*, with its `d` and `dmin` and any scales and minima, and *steps* of 32
codes. Everything has one entry for each column, so each column has a lane to itself, and no sum ever crosses lanes. A
word holds one byte for each of four neighbours. Words of narrower numbers share *planes*, so that a panel is no larger
than the file's blocks, unless those have a grid.

The steps of all the panels are dealt in turn to a few *streams*, and the headers follow those. A core that reads
several distant runs at once keeps more requests in flight, and on a Zen 3 gets a third more from memory.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphkiln.backends.cpu.micro_kernels import MicroKernel
from graphkiln.ir.dims import Dim, ceil_div, fixed
from graphkiln.ir.dtypes import INT8, INT16, UINT8, Array, DType, as_dtype
from graphkiln.ir.quantized import ACTIVATION_BLOCK, BlockFormat, unpack

STEP = ACTIVATION_BLOCK
WORDS = STEP // 4  # Of whole bytes, in a step.
STREAMS = 4
_BATCH = 1 << 19  # Values that are packed at a time.

# The words of a step that a paired row takes in pairs. Scaling needs the multipliers too, so half of them is enough.
PAIRS = (0, 1), (4, 5)
# What is added to each weight of a pair. Plus an activation, the first then fits an unsigned byte, the second a signed.
PAIR_SHIFTS = 120, -8


def largest_activation(micro: MicroKernel) -> int:
    """The greatest code that a row's values are rounded to."""
    return PAIR_SHIFTS[0] if micro.paired else 127


def can_pair(form: BlockFormat) -> bool:
    return form.bits == 4 and not form.levels and form.group == STEP


class Part(NamedTuple):
    """Some bits of each of a word's four numbers."""

    plane: int
    bit: int  # In the plane's bytes.
    width: int
    place: int  # In the number.


def parts(bits: int, word: int) -> list[Part]:
    """Where a word of numbers of so many bits is. Most lie whole in a plane, and the rest fill the bits left over."""
    planes, words, whole = bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8), 8 // bits
    first, word = word // words * planes, word % words
    if word < planes * whole:
        return [Part(first + word // whole, word % whole * bits, bits, 0)]
    spare, start, found = 8 - whole * bits, (word - planes * whole) * bits, []
    for plane in range(planes):
        low, high = max(start, plane * spare), min(start + bits, (plane + 1) * spare)
        if low < high:
            found.append(Part(first + plane, whole * bits + low - plane * spare, high - low, low - start))
    return found


def _plane_count(bits: int, words: int) -> int:
    return max((part.plane + 1 for word in range(words) for part in parts(bits, word)), default=0)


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
    def short_sums(self) -> bool:
        """Whether products are added up in 16 bits."""
        return self.micro.saturates and not self.widened

    @property
    def integer_scales(self) -> bool:
        """Short sums are widened by a multiplication, which applies a group's scale for free. `d` then comes last."""
        return self.short_sums and self.steps > 1

    @property
    def run(self) -> int:
        """The words whose products are added up as integers.

        Short sums start from the correction for the weights' zero, and may wrap around on their way to the result.
        """
        words, largest = self.form.group // 4, max(self.zero, self.form.top_level - self.zero)
        while self.short_sums and 2 * words * largest * 127 >= 2**15:
            words //= 2
        return words

    @property
    def corrections(self) -> int:
        """Of a step of a row: a sum for each group's minimum, or what each run starts from to take off the zero."""
        if self.has_minima:
            return self.groups
        return WORDS // self.run if self.zero else 0

    @property
    def code_words(self) -> int:
        """Of a step of a row."""
        return WORDS * self.activations.itemsize

    @property
    def row_words(self) -> int:
        """Of a step of a row: its codes, its scale, its corrections and, for a paired product, its own term."""
        return self.code_words + 1 + self.corrections + (1 if self.micro.paired else 0)

    @property
    def zero(self) -> int:
        return 0 if self.signed else self.form.zero

    @property
    def groups(self) -> int:
        """In a step."""
        return STEP // self.form.group

    @property
    def steps(self) -> int:
        """In a block."""
        return self.form.values // STEP

    @property
    def has_minima(self) -> bool:
        return self.form.dmin is not None

    @property
    def factors(self) -> int:
        """1 for a scale, or 2 with a minimum."""
        return 2 if self.has_minima else 1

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
    def scale_words(self) -> int:
        """Of a block's scales, and then its minima."""
        return self.factors * self.steps * self.groups // 4 if self.steps > 1 else 0

    @property
    def header_bytes(self) -> int:
        return self.factor_bytes + 4 * _plane_count(self.form.scale_bits, self.scale_words)

    @property
    def step_bytes(self) -> int:
        return 4 * self.form.bits

    @property
    def two_by_two(self) -> bool:
        """Whether an instruction takes two rows and two columns. `tile.couples` has its operands."""
        return self.micro.shape[0] == 2

    @property
    def unpacks(self) -> bool:
        """Whether the rows that share a panel should read a copy in one piece, with a byte for each code."""
        return self.form.bits < 8 or self.two_by_two or self.widened

    @property
    def entries(self) -> int:
        """A block's header is decoded to a word for each scale, then each minimum, and with integer scales for `d`."""
        return self.factors * self.steps * self.groups + (1 if self.integer_scales else 0)

    @property
    def unpacked_words(self) -> int:
        """Of a step with a byte for each code and, if it is paired, its own term."""
        return WORDS + (1 if self.micro.paired else 0)

    @property
    def unpacked_bytes(self) -> int:
        """Of a block. In a couple each factor is there twice."""
        return 4 * (self.entries * (2 if self.two_by_two else 1) + self.steps * self.unpacked_words)

    def stream_bytes(self, blocks: Dim) -> Dim:
        """Of a matrix whose panels have so many blocks in all."""
        return ceil_div(blocks * self.steps, STREAMS) * self.step_bytes

    def matrix_bytes(self, blocks: Dim) -> Dim:
        return STREAMS * self.stream_bytes(blocks) + blocks * self.header_bytes


def pack_blocks(rows: Array, layout: BlockLayout, columns: int) -> Array:
    """Takes [n, bytes] some panels at a time, to bound the memory that unpacking needs."""
    panels, blocks = -(-len(rows) // columns), rows.shape[1] // layout.form.nbytes
    packed = np.zeros(fixed(layout.matrix_bytes(panels * blocks)) * columns, UINT8)
    streams, headers = np.split(packed, [STREAMS * fixed(layout.stream_bytes(panels * blocks)) * columns])
    streams = streams.reshape(STREAMS, -1, layout.step_bytes * columns)
    headers = headers.reshape(panels, blocks * layout.header_bytes * columns)
    batch = max(_BATCH // (blocks * layout.form.values * columns), 1)
    for first in range(0, panels, batch):
        some = rows[first * columns : (first + batch) * columns]
        padded = np.pad(some, [(0, -len(some) % columns), (0, 0)])
        headers[first : first + batch], steps = _pack_panels(padded.reshape(-1, columns, rows.shape[1]), layout)
        numbers = np.arange(len(steps)) + first * blocks * layout.steps
        streams[numbers % STREAMS, numbers // STREAMS] = steps
    return packed


def _pack_panels(rows: Array, layout: BlockLayout) -> tuple[Array, Array]:
    """[panel, column, bytes] becomes the headers of each panel, and the steps."""
    form = layout.form
    codes, scales, minima, d, dmin = unpack(rows, form)
    if layout.signed and dmin is not None:  # The codes have no zero to be centred on, so the minimum moves.
        codes, dmin = codes - 128, dmin - 128 * d
    if layout.integer_scales and scales is not None and minima is not None:  # The minima will be divided by `d`.
        scales, d = np.where(d == 0, 0, scales), np.where(d == 0, 1, d)
    header = [factor.astype(layout.factor) for factor in (d, dmin) if factor is not None]
    if scales is not None:
        both = scales if minima is None else np.concatenate([scales, minima], -1)
        header.append(_planes(both + form.scale_zero, form.scale_bits))
    codes = codes if layout.levels else codes + (layout.zero - form.zero)
    steps = _by_column(_planes(codes.reshape(*rows.shape[:2], -1, STEP), form.bits))
    headers = np.concatenate([_by_column(part) for part in header], -1)
    return headers.reshape(len(rows), -1), steps.reshape(-1, steps.shape[-1])


def _by_column(entries: Array) -> Array:
    """[panel, column, n, entry] becomes [panel, n, bytes], in which the columns vary fastest."""
    moved = np.ascontiguousarray(entries.transpose(0, 2, 3, 1)).view(UINT8)
    return moved.reshape(*moved.shape[:2], -1)


def _planes(numbers: Array, bits: int) -> Array:
    """The last axis becomes planes, in uint32."""
    words = np.ascontiguousarray(numbers, UINT8).view(np.uint32)
    planes = np.zeros((*words.shape[:-1], _plane_count(bits, words.shape[-1])), np.uint32)
    for word in range(words.shape[-1]):
        for plane, bit, width, place in parts(bits, word):
            planes[..., plane] |= (words[..., word] >> place & ((1 << width) - 1) * 0x01010101) << bit
    return planes
