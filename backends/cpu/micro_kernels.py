"""The table of micro-kernels: each way in which a CPU can multiply, and how the operands lie in memory for it.

In all of them a 32-bit lane holds one column's sum. It takes a *word* of each operand at a time: as many neighbours
along the depth as fit the lane. A word of the left operand is broadcast, so no sum ever crosses lanes.
"""

from dataclasses import dataclass

from graphkiln.ir.dims import Dim, ceil_div
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from graphkiln.ir.plan.target import Target


@dataclass(frozen=True)
class MicroKernel:
    name: str  # In kernel source. Other than for a generic twin, it is the instruction's.
    left: DType
    right: DType  # In a register. Weights may be stored narrower.
    rate: float  # Of multiply-adds, over that of float32.
    family: str = ""  # Whose instructions it uses, as LLVM's intrinsics spell it. A generic twin has none.
    needs: tuple[tuple[int, str], ...] = ()  # A width of vectors in bytes, and a feature that has it at that width.
    saturates: bool = False  # Two products are added in 16 bits, so whole bytes on both sides can be too much.
    pieces: int = 1  # The registers over which it spreads one vector of the right operand.

    @property
    def word(self) -> int:
        """How many values one holds."""
        return max(4 // self.left.itemsize, 1)

    @property
    def by_lane(self) -> bool:
        """Whether it reads its left word from one lane of a register, so that nothing has to be broadcast."""
        return self.family == "aarch64"

    def runs_on(self, target: Target) -> bool:
        features = target.features.split(",")
        return not self.needs or any(width == target.vector_bytes and f"+{f}" in features for width, f in self.needs)


_VNNI = (64, "avx512vnni"), (32, "avx512vnni"), (32, "avxvnni"), (16, "avx512vnni"), (16, "avxvnni")
_MADD = (64, "avx512bw"), (32, "avx2"), (16, "ssse3")

FMA = MicroKernel("FMA", FLOAT32, FLOAT32, 1)  # It also serves any other dtype that is its own sum's.
TABLE = (
    FMA,
    MicroKernel("VPDPBUSD", UINT8, INT8, 3.8, "x86", _VNNI),
    MicroKernel("SDOT", INT8, INT8, 3.8, "aarch64", ((16, "dotprod"),)),
    MicroKernel("VPMADDUBSW", UINT8, INT8, 1.8, "x86", _MADD, saturates=True),
    MicroKernel("VPDPWSSD", INT16, INT16, 2, "x86", _VNNI),
    MicroKernel("VPMADDWD", INT16, INT16, 1.5, "x86", _MADD),
    MicroKernel("SMLAL", INT16, INT16, 0.6, "aarch64", ((16, "neon"),), pieces=2),
    # The twins run anywhere, on the same layouts.
    MicroKernel("GENERIC_I16", INT16, INT16, 0.5),
    MicroKernel("GENERIC_I8", INT8, INT8, 0.4),
    MicroKernel("GENERIC_U8", UINT8, INT8, 0.4),
)


def fastest(target: Target, least_bytes: int = 1, most_bytes: int = 2, may_saturate: bool = False) -> MicroKernel:
    """Of those on integers of such a size."""
    fitting = (row for row in TABLE if least_bytes <= row.left.itemsize <= most_bytes and row.runs_on(target))
    return max((row for row in fitting if may_saturate or not row.saturates), key=lambda row: row.rate)


_HEADER = 32  # Bytes, of which a word or two are used. The rest keeps what follows aligned.
_PAIRED_GAIN = 1.25  # Two words take five instructions, and not six.


@dataclass(frozen=True)
class Arithmetic:
    """How a product is computed, a *block* of its depth at a time.

    A block of a panel is its words. Before them come a float32 scale for each column if it is `scaled`, and before
    those each column's sum if the left operand is `asymmetric`. A block of a row has its scale just before it, and its
    zero point before that.

    Under a micro-kernel that saturates, the few weights that could make it do so are taken out of their words, and
    kept as *outliers* after all the panels. Two int32 before a block's words find its outliers.
    """

    micro: MicroKernel
    weights: DType  # As they are stored.
    block: int  # Values in all but the last.
    scaled: bool = False  # The operands are floats that have been rounded, each block under a scale of its own.
    run: int = 1  # Words whose products are added in 16 bits, if the micro-kernel saturates.

    @property
    def on_integers(self) -> bool:
        return self.micro is not FMA

    @property
    def step(self) -> int:
        """The values of the depth that one turn of the loop takes."""
        return self.micro.word * self.run

    @property
    def rate(self) -> float:
        return self.micro.rate * (_PAIRED_GAIN if self.run > 1 else 1)

    def most_rows(self, registers: int, vectors: int) -> int:
        """Of a tile, beside a run of each operand and, for products in 16 bits, two of those and a vector of ones."""
        operands = self.run * (vectors * self.micro.pieces + 1)
        temporaries = 1 + self.run if self.micro.saturates else 0
        return (registers - operands - temporaries) // vectors

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.scaled else INT32

    @property
    def asymmetric(self) -> bool:
        """Whether 0 is some other code in the left operand, so that a multiple of each column's sum must be taken off.

        Floats that are rounded to bytes have a zero point, which spends the codes on the side where the values are.
        Bytes that were given are moved down by 128 if the instruction takes signed ones.
        """
        return self.micro.left.itemsize == 1 if self.scaled else self.micro.left == INT8

    @property
    def row_header(self) -> int:
        return _HEADER // self.micro.left.itemsize if self.scaled else 0

    def panel_header(self, columns: int) -> int:
        if self.micro.saturates:
            return _HEADER
        words_each = [self.scaled, self.asymmetric].count(True)
        return words_each * 4 * columns // self.weights.itemsize

    def row_length(self, depth: Dim) -> Dim:
        return depth + ceil_div(depth, self.block) * self.row_header

    def panel_length(self, depth: Dim, columns: int) -> Dim:
        words = ceil_div(depth, self.step) * self.step * columns
        return words + ceil_div(depth, self.block) * self.panel_header(columns)

    def in_row(self, k0: Dim) -> Dim:
        """Where the codes are of the block that starts at `k0`."""
        return k0 + (k0 // self.block + 1) * self.row_header

    def in_panel(self, k0: Dim, columns: int) -> Dim:
        return k0 * columns + (k0 // self.block + 1) * self.panel_header(columns)
