"""Where each block format has the fields of value `j` of a block, or of its group `g`.

A field is a function of another, which reads bits. Given NumPy arrays, that unpacks a tensor; given a kernel's index
arithmetic, it writes the kernel's load.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

Bits = Callable[[Any, Any, int], Any]  # From a byte of the block and a bit in it, this many bits as an integer.
Field = Callable[[Bits, Any], Any]


class Fields(NamedTuple):
    code: Field  # Of a value. In a format with a grid, it is the value's place in that.
    scale: Field | None = None  # Of a group.
    minimum: Field | None = None  # Of a group.
    sign: Field | None = None  # Of a value from a grid.


def _nibble(start: int, bits: Bits, n: Any) -> Any:
    return bits(start + n // 2, n % 2 * 4, 4)


def _bit(start: int, bits: Bits, n: Any) -> Any:
    return bits(start + n // 8, n % 8, 1)


def _signed_byte(start: int, bits: Bits, n: Any) -> Any:
    return (bits(start + n, 0, 8) ^ 128) - 128


def _half_word(bits: Bits, byte: Any) -> Any:
    """All but the top bit, so that it fits an int16."""
    return bits(byte, 0, 8) + bits(byte + 1, 0, 7) * 256


def consecutive(start: int, width: int) -> Fields:
    """Codes of 4 or 8 bits, as in ONNX's MatMulNBits."""
    return Fields(partial(_nibble, start) if width == 4 else lambda bits, j: bits(start + j, 0, 8))


def nibbles(start: int) -> Fields:
    """Of 32 codes, the first half are in the low bits of 16 bytes."""
    return Fields(lambda bits, j: bits(start + j // 32 * 16 + j % 16, j // 16 % 2 * 4, 4))


def five_bits(start: int) -> Fields:
    return Fields(lambda bits, j: nibbles(start + 4).code(bits, j) + _bit(start, bits, j) * 16)


Q8_0 = Fields(lambda bits, j: bits(2 + j, 0, 8) ^ 128)


# The K formats


def _two_bits(start: int, bits: Bits, j: Any) -> Any:
    return bits(start + j // 128 * 32 + j % 32, j // 32 % 4 * 2, 2)


def _four_bits(start: int, bits: Bits, j: Any) -> Any:
    return bits(start + j // 64 * 32 + j % 32, j // 32 % 2 * 4, 4)


def _six_bits(which: int, bits: Bits, g: Any) -> Any:
    """Eight scales and eight minima. The last four of each keep their top bits above the first four."""
    own = 4 + 4 * which + g % 4
    early, late = bits(own, 0, 6), bits(12 + g % 4, 4 * which, 4) + bits(own, 6, 2) * 16
    return early + (late - early) * (g // 4)


def _q3_k_scale(bits: Bits, g: Any) -> Any:
    return bits(96 + g % 8, g // 8 * 4, 4) + bits(104 + g % 4, g // 4 * 2, 2) * 16 - 32


def _q6_k_code(bits: Bits, j: Any) -> Any:
    return bits(j // 128 * 64 + j % 64, j // 64 % 2 * 4, 4) + _two_bits(128, bits, j) * 16


Q2_K = Fields(partial(_two_bits, 16), lambda bits, g: bits(g, 0, 4), lambda bits, g: bits(g, 4, 4))
Q3_K = Fields(lambda bits, j: _two_bits(32, bits, j) + bits(j % 32, j // 32, 1) * 4, _q3_k_scale)
Q4_K = Fields(partial(_four_bits, 16), partial(_six_bits, 0), partial(_six_bits, 1))
Q5_K = Q4_K._replace(code=lambda bits, j: _four_bits(48, bits, j) + bits(16 + j % 32, j // 32, 1) * 16)
Q6_K = Fields(_q6_k_code, partial(_signed_byte, 192))
IQ4_XS = Fields(nibbles(8).code, lambda bits, g: _nibble(4, bits, g) + bits(2 + g // 4, g % 4 * 2, 2) * 16 - 32)


# The formats with a grid. Each row of that has the magnitudes of 8 or 4 neighbours.


def _from_grid(width: int, row: Field, scale: Field, sign: Field) -> Fields:
    """`row` takes the number of a run of `width` values. The scales are odd, and `scale` reads half of each."""
    return Fields(
        code=lambda bits, j: row(bits, j // width) * width + j % width,
        scale=lambda bits, g: scale(bits, g) * 2 + 1,
        sign=sign,
    )


def _with_parity(seven: Any, place: Any) -> Any:
    """One of eight signs. The last is not stored, since an even number of them are set."""
    folded = seven ^ seven >> 4
    folded ^= folded >> 2
    return (seven + ((folded ^ folded >> 1) & 1) * 128) >> place & 1


def _sign_in_word(start: int, pitch: int, bits: Bits, j: Any) -> Any:
    """Each 32 values have a word with four times seven signs."""
    first = j // 8 % 4 * 7
    return _with_parity(_half_word(bits, start + j // 32 * pitch + first // 8) >> first % 8 & 127, j % 8)


def _iq1_m_scale(bits: Bits, g: Any) -> Any:
    return _half_word(bits, 48 + g // 4 * 2) >> g % 4 * 3 & 7


IQ1_S = _from_grid(
    8,
    row=lambda bits, n: bits(2 + n, 0, 8) + (_half_word(bits, 34 + n // 4 * 2) >> n % 4 * 3 & 7) * 256,
    scale=lambda bits, g: bits(35 + 2 * g, 4, 3),
    sign=lambda bits, j: bits(35 + j // 32 * 2, 7, 1),
)
IQ1_M = _from_grid(
    8,
    row=lambda bits, n: bits(n, 0, 8) + (_nibble(32, bits, n) & 7) * 256,
    scale=_iq1_m_scale,
    sign=lambda bits, j: _nibble(32, bits, j // 8) >> 3,
)
IQ2_XXS = _from_grid(
    8,
    row=lambda bits, n: bits(2 + n // 4 * 8 + n % 4, 0, 8),
    scale=lambda bits, g: bits(9 + 8 * g, 4, 4),
    sign=partial(_sign_in_word, 6, 8),
)
IQ2_XS = _from_grid(
    8,
    row=lambda bits, n: _half_word(bits, 2 + 2 * n) & 511,
    scale=partial(_nibble, 66),
    sign=lambda bits, j: _with_parity(bits(3 + j // 8 * 2, 1, 7), j % 8),
)
IQ2_S = _from_grid(
    8,
    row=lambda bits, n: bits(2 + n, 0, 8) + bits(66 + n // 4, n % 4 * 2, 2) * 256,
    scale=partial(_nibble, 74),
    sign=partial(_bit, 34),
)
IQ3_XXS = _from_grid(
    4,
    row=lambda bits, n: bits(2 + n, 0, 8),
    scale=lambda bits, g: bits(69 + 4 * g, 4, 4),
    sign=partial(_sign_in_word, 66, 4),
)
IQ3_S = _from_grid(
    4,
    row=lambda bits, n: bits(2 + n, 0, 8) + _bit(66, bits, n) * 256,
    scale=partial(_nibble, 106),
    sign=partial(_bit, 74),
)
