"""The table of micro-kernels: each way in which a CPU can multiply, and how the operands lie in memory for it.

A *word* is the neighbours along the depth that lie together in a column of the right operand. In most rows it fills a
32-bit lane, which holds one column's sum, and a word of the left operand is broadcast. docs/products.md has the rest.
"""

import re
from dataclasses import dataclass, replace

from graphkiln.ir.dims import Dim, ceil_div
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, DType, as_dtype, kind
from graphkiln.ir.plan.target import CACHE_LINE, Target
from graphkiln.ir.quantized import BlockFormat

TILE_SIDE = 16  # The rows of a tile register, and the words in each.


@dataclass(frozen=True)
class MicroKernel:
    name: str  # In kernel source. Other than for a generic twin, it is the instruction's.
    types: tuple[str, str]  # Of its operands. They are names, since the dtype bfloat16 takes 0.7 s to import.
    shape: tuple[int, int, int]  # The rows, columns and depth of one instruction, or of one lane of it.
    rate: float  # Of multiply-adds, over that of float32. At 0 it is never chosen.
    family: str = ""  # Whose instructions it uses, as LLVM's intrinsics spell it. A generic twin has none.
    needs: tuple[tuple[int, str], ...] = ()  # A width of vectors in bytes, and a feature that has it at that width.
    twin: str = ""  # The row that computes the same from the same layouts, in plain vector code.
    cores: str = ".*"  # The names of the CPUs on which it is worth using.
    least: tuple[int, int, int] = (0, 0, 0)  # The rows, columns and depth of the smallest product that gains from it.
    saturates: bool = False  # Two products are added in 16 bits, so whole bytes on both sides can be too much.
    spread: int = 1  # The registers over which it spreads one vector of the right operand.
    paired: bool = False  # Two words of every three take one multiply, by Winograd's inner product.
    pieces: int = 1  # A float32 is the sum of this many values of its types.

    @property
    def left(self) -> DType:
        return as_dtype(self.types[0])

    @property
    def right(self) -> DType:
        """In a register. Weights may be stored narrower."""
        return as_dtype(self.types[1])

    @property
    def sums(self) -> DType:
        return INT32 if kind(self.left) in "iu" else FLOAT32

    @property
    def on_tiles(self) -> bool:
        """Whether it works on tile registers, which a thread must set up."""
        return self.shape[0] == TILE_SIDE

    @property
    def word(self) -> int:
        """How many values one holds."""
        return self.shape[2] // TILE_SIDE if self.on_tiles else self.shape[2]

    @property
    def general(self) -> bool:
        """Whether it serves any product, with operands that need no more than rounding."""
        return self.shape[0] == 1 and not self.paired

    @property
    def stands_in_for_float32(self) -> bool:
        """Whether it is as accurate as the plain product, if the weights are dense."""
        return self.left == FLOAT32 if self.paired else self.pieces == 3

    @property
    def gives_way(self) -> bool:
        """An infinity cannot be cut in pieces, and under float32 it must not become a NaN."""
        return self.stands_in_for_float32 and not self.paired

    @property
    def by_lane(self) -> bool:
        """Whether it reads its left word from one lane of a register, so that nothing has to be broadcast."""
        return self.family == "aarch64"

    def runs_on(self, target: Target) -> bool:
        features = target.features.split(",")
        if self.name in target.faulty.split(",") or not re.fullmatch(self.cores, target.cpu):
            return False
        return not self.needs or any(width == target.vector_bytes and f"+{f}" in features for width, f in self.needs)


def _with_twin(row: MicroKernel) -> tuple[MicroKernel, MicroKernel]:
    return row, replace(row, name=row.twin, rate=0, family="", needs=(), twin="", cores=".*")


_VNNI = (64, "avx512vnni"), (32, "avx512vnni"), (32, "avxvnni"), (16, "avx512vnni"), (16, "avxvnni")
_MADD = (64, "avx512bw"), (32, "avx2"), (16, "ssse3")
_ZEN = r"znver([4-9]|\d\d)"  # Their adders are not their multipliers, and they have 32 registers.
_NOT_APPLE = r"(?!apple).*"  # Its cores issue `smmla` at half the rate of `sdot`, so they gain nothing.

FMA = MicroKernel("FMA", ("float32", "float32"), (1, 1, 1), 1)  # It also serves any other dtype that is its own sum's.
_VPDPBUSD = MicroKernel("VPDPBUSD", ("uint8", "int8"), (1, 1, 4), 3.8, "x86", _VNNI, "GENERIC_U8")
_VPDPWSSD = MicroKernel("VPDPWSSD", ("int16", "int16"), (1, 1, 2), 2, "x86", _VNNI, "GENERIC_I16")
_SMMLA = MicroKernel("SMMLA", ("int8", "int8"), (2, 2, 8), 5.5, "aarch64", ((16, "i8mm"),), "GENERIC_MMLA", _NOT_APPLE)
_TDPBUSD = MicroKernel("TDPBUSD", ("uint8", "int8"), (16, 16, 64), 9, "x86", ((64, "amx-int8"),), "GENERIC_TILES_U8")
_TDPBF16PS = MicroKernel("TDPBF16PS", ("bfloat16", "bfloat16"), (16, 16, 32), 0, "x86", ((64, "amx-bf16"),))


def _paired(row: MicroKernel, feature: str, twin: str) -> MicroKernel:
    row = replace(row, name=f"PAIRED_{row.name}", rate=1.41 * row.rate, twin=f"PAIRED_{twin}", paired=True)
    return replace(row, family="x86", needs=((64, feature),), cores=_ZEN, least=(24, 256, 192))


def _in_pieces(pieces: int, rate: float, least: tuple[int, int, int]) -> MicroKernel:
    name, twin = f"TDPBF16PS_X{pieces}", f"GENERIC_TILES_BF16_X{pieces}"
    return replace(_TDPBF16PS, name=name, twin=twin, rate=rate, least=least, pieces=pieces)


TABLE = (
    FMA,
    _VPDPBUSD,
    MicroKernel("SDOT", ("int8", "int8"), (1, 1, 4), 3.8, "aarch64", ((16, "dotprod"),), "GENERIC_I8"),
    MicroKernel("VPMADDUBSW", ("uint8", "int8"), (1, 1, 4), 1.8, "x86", _MADD, "GENERIC_U8", saturates=True),
    _VPDPWSSD,
    MicroKernel("VPMADDWD", ("int16", "int16"), (1, 1, 2), 1.5, "x86", _MADD, "GENERIC_I16"),
    MicroKernel("SMLAL", ("int16", "int16"), (1, 1, 2), 0.6, "aarch64", ((16, "neon"),), "GENERIC_I16", spread=2),
    # These twins also serve a CPU that has no row of its own.
    MicroKernel("GENERIC_I16", ("int16", "int16"), (1, 1, 2), 0.5),
    MicroKernel("GENERIC_I8", ("int8", "int8"), (1, 1, 4), 0.4),
    MicroKernel("GENERIC_U8", ("uint8", "int8"), (1, 1, 4), 0.4),
    *_with_twin(_paired(FMA, "avx512f", "GENERIC_F32")),
    *_with_twin(_paired(_VPDPWSSD, "avx512vnni", "GENERIC_I16")),
    *_with_twin(_paired(_VPDPBUSD, "avx512vnni", "GENERIC_U8")),  # Only codes of 4 bits leave room for the adds.
    *_with_twin(replace(_SMMLA, least=(4, 8, 16))),
    *_with_twin(replace(_TDPBUSD, least=(16, 32, 128))),
    *_with_twin(_in_pieces(1, 5, least=(16, 32, 64))),
    *_with_twin(_in_pieces(2, 2.4, least=(96, 128, 128))),
    *_with_twin(_in_pieces(3, 1.3, least=(192, 768, 768))),
)


def usable(target: Target) -> list[MicroKernel]:
    return [row for row in TABLE if row.rate and row.runs_on(target)]


def fastest(target: Target, least_bytes: int = 1, most_bytes: int = 2, may_saturate: bool = False) -> MicroKernel:
    """Of the general rows on integers of such a size."""
    fitting = (row for row in TABLE if row.general and least_bytes <= row.left.itemsize <= most_bytes)
    allowed = (row for row in fitting if row.runs_on(target) and (may_saturate or not row.saturates))
    return max(allowed, key=lambda row: row.rate)


_HEADER = 32  # Bytes, of which a few words are used. The rest keeps what follows aligned.
_RUN_GAIN = 1.25  # Two words take five instructions, and not six.


@dataclass(frozen=True)
class Arithmetic:
    """How a product is computed, a *block* of its depth at a time.

    A block of a panel is its words. Before them come a float32 scale for each column if it is `scaled`, and before
    those each column's sum if the left operand is `asymmetric`. A block of a row has its scale just before it, and its
    zero point before that. Under a paired micro-kernel, the place of the sums and the zero point has each operand's
    *own term*: minus the sum of the products within its pairs.

    Floats in pieces have no scale. Each step of the depth is there once for each piece, the largest first.

    Under a micro-kernel that saturates, the few weights that could make it do so are taken out of their words, and
    kept as *outliers* after all the panels. Two int32 in a block's header find those of each vector of columns.
    """

    micro: MicroKernel
    weights: DType  # As they are stored.
    block: int  # Values in all but the last.
    scaled: bool = False  # The operands are floats that have been rounded, each block under a scale of its own.
    run: int = 1  # Words whose products are added in 16 bits, if the micro-kernel saturates.
    lanes: int = 1  # The columns that an outlier has.
    form: BlockFormat | None = None  # Of weights that stay in a block format. `blocks.BlockLayout` then has the layout.
    streaming: MicroKernel | None = None  # For a few rows by a block format, if `micro` needs its panels decoded.

    @property
    def staged(self) -> bool:
        """Whether the left operand is first copied to scratch, in the micro-kernel's form."""
        return self.micro is not FMA

    @property
    def converts(self) -> bool:
        """Whether the operands are made of floats, by `round_rows` and when weights are packed."""
        return self.scaled or kind(self.micro.left) == "s"

    @property
    def step(self) -> int:
        """The values of the depth that one turn of the loop takes."""
        return self.micro.shape[2] * self.run

    @property
    def rate(self) -> float:
        return self.micro.rate * (_RUN_GAIN if self.run > 1 else 1)

    def most_rows(self, registers: int, vectors: int) -> int:
        """Of a tile, beside a run of each operand and, for products in 16 bits, two of those and a vector of ones."""
        if self.micro.paired:  # Two words of each operand, and the two sums that are multiplied.
            return (registers - 2 * vectors - 4) // vectors
        if self.micro.shape[0] == 2:  # A register for each two rows, and two for the right operand in turn.
            return 2 * ((registers - 2) // (2 * vectors + 1))
        operands = self.run * (vectors * self.micro.spread + 1)
        temporaries = 1 + self.run if self.micro.saturates else 0
        if self.micro.name == "VPMADDWD":  # It does not add its products to the sums.
            temporaries = 1
        return (registers - operands - temporaries) // vectors

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.converts else INT32

    @property
    def asymmetric(self) -> bool:
        """Whether 0 is some other code in the left operand, so that a multiple of each column's sum must be taken off.

        Floats that are rounded to bytes have a zero point, which spends the codes on the side where the values are.
        Bytes that were given are moved down by 128 if the instruction takes signed ones.
        """
        return self.micro.left.itemsize == 1 if self.scaled else self.micro.left == INT8

    @property
    def row_header(self) -> int:
        size = CACHE_LINE if self.micro.on_tiles else _HEADER
        return size // self.micro.left.itemsize if self.scaled else 0

    def panel_header(self, columns: int) -> int:
        if self.micro.saturates:
            return _HEADER
        words_each = [self.scaled, self.asymmetric, self.micro.paired].count(True)
        return words_each * 4 * columns // self.weights.itemsize

    def row_length(self, depth: Dim) -> Dim:
        values = ceil_div(depth, self.step) * self.step * self.micro.pieces if self.micro.on_tiles else depth
        return values + ceil_div(depth, self.block) * self.row_header

    def pitch(self, columns: int) -> int:
        """The elements of a panel for each value of the depth."""
        return columns * self.micro.pieces

    def panel_length(self, depth: Dim, columns: int) -> Dim:
        words = ceil_div(depth, self.step) * self.step * self.pitch(columns)
        return words + ceil_div(depth, self.block) * self.panel_header(columns)

    def in_row(self, k0: Dim) -> Dim:
        """Where the codes are of the block that starts at `k0`."""
        return k0 * self.micro.pieces + (k0 // self.block + 1) * self.row_header

    def in_panel(self, k0: Dim, columns: int) -> Dim:
        return k0 * self.pitch(columns) + (k0 // self.block + 1) * self.panel_header(columns)
