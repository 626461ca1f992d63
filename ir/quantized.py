"""Block formats: how files store weights. A value is `d * scale * (level - zero) - dmin * minimum`.

A code is its own level, unless the format has a table of them.

Each format says where value `j` of a block has its fields, through a function that reads bits. Given NumPy arrays,
that unpacks a tensor; given a kernel's index arithmetic, it writes the kernel's load.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, UINT8, Array, DType, as_dtype

ACTIVATION_BLOCK = 32  # On the CPU, a product rounds this many activations to int8 under one scale.
_SAMPLED_DEPTH, _RARE = 512, 0.014

Bits = Callable[[Any, Any, int], Any]  # From a byte of the block and a bit in it, this many bits as an integer.


class Fields(NamedTuple):
    code: Any
    scale: Any = None
    minimum: Any = None


@dataclass(frozen=True)
class BlockFormat:
    values: int
    nbytes: int
    bits: int  # Of a code.
    fields: Callable[[Bits, Any], Fields] | None = None  # None: the block is one plain number,
    dtype: str = ""  # of this type.
    zero: int = 0
    group: int = 32  # Values that share a scale and a minimum.
    d: int = 0  # The byte at which this factor is,
    dmin: int | None = None  # and this one.
    factor: DType = FLOAT16  # The type of both. A uint8 stands for 2 to the power of 128 less than it.
    adds_minimum: bool = False  # The file has `dmin` negated.
    levels: tuple[int, ...] = ()  # For codes of four bits. None is negative.

    @property
    def level_bits(self) -> int:
        return max(self.levels).bit_length() if self.levels else self.bits


def _q8_0(bits: Bits, j: Any) -> Fields:
    return Fields(bits(2 + j, 0, 7) + 128 - bits(2 + j, 7, 1) * 128)


def _q4_0(bits: Bits, j: Any) -> Fields:
    return Fields(bits(2 + j % 16, j // 16 * 4, 4))


def _q5_0(bits: Bits, j: Any) -> Fields:
    return Fields(bits(6 + j % 16, j // 16 * 4, 4) + bits(2 + j // 8, j % 8, 1) * 16)


def _after(skipped: int, fields: Callable[[Bits, Any], Fields]) -> Callable[[Bits, Any], Fields]:
    """The same fields, some bytes further on."""
    return lambda bits, j: fields(lambda byte, bit, count: bits(byte + skipped, bit, count), j)


def _two_bits(bits: Bits, start: int, j: Any) -> Any:
    return bits(start + j // 128 * 32 + j % 32, j // 32 % 4 * 2, 2)


def _q2_k(bits: Bits, j: Any) -> Fields:
    return Fields(_two_bits(bits, 16, j), bits(j // 16, 0, 4), bits(j // 16, 4, 4))


def _q3_k(bits: Bits, j: Any) -> Fields:
    scale = bits(96 + j // 16 % 8, j // 128 * 4, 4) + bits(104 + j // 16 % 4, j // 64 * 2, 2) * 16
    return Fields(_two_bits(bits, 32, j) + bits(j % 32, j // 32, 1) * 4, scale - 32)


def _iq4_xs(bits: Bits, j: Any) -> Fields:
    scale = bits(4 + j // 64, j // 32 % 2 * 4, 4) + bits(2 + j // 128, j // 32 % 4 * 2, 2) * 16
    return Fields(bits(8 + j // 32 * 16 + j % 16, j // 16 % 2 * 4, 4), scale - 32)


def _k_quant(bits: Bits, j: Any, code: Any) -> Fields:
    """Eight scales and minima of 6 bits. The last four of each keep their top bits above the first four."""
    place, late = j // 32 % 4, j // 128

    def six_bits(which: int) -> Any:
        early = bits(4 + 4 * which + place, 0, 6)
        return early + (bits(12 + place, 4 * which, 4) + bits(4 + 4 * which + place, 6, 2) * 16 - early) * late

    return Fields(code, six_bits(0), six_bits(1))


def _q4_k(bits: Bits, j: Any) -> Fields:
    return _k_quant(bits, j, bits(16 + j // 64 * 32 + j % 32, j // 32 % 2 * 4, 4))


def _q5_k(bits: Bits, j: Any) -> Fields:
    low = bits(48 + j // 64 * 32 + j % 32, j // 32 % 2 * 4, 4)
    return _k_quant(bits, j, low + bits(16 + j % 32, j // 32, 1) * 16)


def _q6_k(bits: Bits, j: Any) -> Fields:
    low = bits(j // 128 * 64 + j % 64, j // 64 % 2 * 4, 4)
    return Fields(low + _two_bits(bits, 128, j) * 16, bits(192 + j // 16, 0, 7) - bits(192 + j // 16, 7, 1) * 128)


def _plain(width: int, zero_points: bool) -> BlockFormat:
    """A float32 scale, and then the codes in order, as in ONNX's MatMulNBits. `dmin` is the zero point's value."""
    start = 8 if zero_points else 4

    def fields(bits: Bits, j: Any) -> Fields:
        return Fields(bits(start + j, 0, 8) if width == 8 else bits(start + j // 2, j % 2 * 4, 4))

    offset: dict[str, Any] = {"dmin": 4} if zero_points else {"zero": 1 << width - 1}
    return BlockFormat(32, start + 4 * width, width, fields, factor=FLOAT32, **offset)


def _table(*values: int) -> dict[str, Any]:
    return {"levels": tuple(value - min(values) for value in values), "zero": -min(values)}


_IQ4 = _table(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = _table(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Twice the values of E2M1.
GGUF_FORMATS = {
    "f32": BlockFormat(1, 4, 32, dtype="float32"),
    "f16": BlockFormat(1, 2, 16, dtype="float16"),
    "bf16": BlockFormat(1, 2, 16, dtype="bfloat16"),
    "q8_0": BlockFormat(32, 34, 8, _q8_0, zero=128),
    "q4_0": BlockFormat(32, 18, 4, _q4_0, zero=8),
    "q5_0": BlockFormat(32, 22, 5, _q5_0, zero=16),
    "q4_1": BlockFormat(32, 20, 4, _after(2, _q4_0), dmin=2, adds_minimum=True),
    "q5_1": BlockFormat(32, 24, 5, _after(2, _q5_0), dmin=2, adds_minimum=True),
    "q2_k": BlockFormat(256, 84, 2, _q2_k, group=16, d=80, dmin=82),
    "q3_k": BlockFormat(256, 110, 3, _q3_k, zero=4, group=16, d=108),
    "q4_k": BlockFormat(256, 144, 4, _q4_k, dmin=2),
    "q5_k": BlockFormat(256, 176, 5, _q5_k, dmin=2),
    "q6_k": BlockFormat(256, 210, 6, _q6_k, zero=32, group=16, d=208),
    "iq4_nl": BlockFormat(32, 18, 4, _q4_0, **_IQ4),
    "iq4_xs": BlockFormat(256, 136, 4, _iq4_xs, **_IQ4),
    "mxfp4": BlockFormat(32, 17, 4, _after(-1, _q4_0), factor=UINT8, **_FP4),
}
FORMATS = {
    **GGUF_FORMATS,
    "i8": BlockFormat(1, 1, 8, dtype="int8"),
    "n4": _plain(4, zero_points=False),
    "n4_z": _plain(4, zero_points=True),
    "n8": _plain(8, zero_points=False),
    "n8_z": _plain(8, zero_points=True),
}


def block_format(name: str) -> BlockFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise GraphkilnError(f"has no format {name!r:.40}; use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def unpack(data: Array, form: BlockFormat) -> tuple[Fields, Array, Array | None]:
    """Rows of an integer format: the fields as [..., blocks, values], and `d` and `dmin` as [..., blocks, 1]."""
    assert form.fields
    blocks = data.reshape(*data.shape[:-1], data.shape[-1] // form.nbytes, form.nbytes)

    def bits(byte: Array, bit: Any, count: int) -> Any:
        return (blocks.take(byte, -1) >> np.uint8(bit) & (1 << count) - 1).astype(np.int16)

    def factor(byte: int) -> Array:
        stored = np.ascontiguousarray(blocks[..., byte : byte + form.factor.itemsize]).view(form.factor)
        return np.ldexp(np.float32(1), stored.astype(int) - 128) if form.factor == UINT8 else stored

    fields = form.fields(bits, np.arange(form.values, dtype=np.int16))
    dmin = None if form.dmin is None else -factor(form.dmin) if form.adds_minimum else factor(form.dmin)
    return fields, factor(form.d), dmin


def dequantize(data: Array, form: BlockFormat) -> Array:
    if form.fields is None:
        return np.ascontiguousarray(data).view(as_dtype(form.dtype)).astype(FLOAT32)
    (code, scale, minimum), d, dmin = unpack(data, form)
    level = np.array(form.levels, np.int16)[code] if form.levels else code
    values: Array = d.astype(FLOAT32) * (1 if scale is None else scale) * (level - form.zero)
    values = values if dmin is None else values - dmin.astype(FLOAT32) * (1 if minimum is None else minimum)
    return values.reshape(*data.shape[:-1], values.shape[-2] * form.values)


def quantize_q8_0(rows: Array) -> Array:
    """The nearest codes under the scale as it is stored."""
    blocks = rows.reshape(*rows.shape[:-1], -1, 32)
    d = (abs(blocks).max(-1, keepdims=True) / 127).astype("<f2")
    codes = np.rint(np.divide(blocks, d, np.zeros_like(blocks), where=d != 0)).clip(-127, 127).astype(np.int8)
    return np.concatenate([d.view(np.uint8), codes.view(np.uint8)], -1).reshape(*rows.shape[:-1], -1)


def round_activations(x: Array, largest: int = 127) -> Array:
    """The left operand of a product with integer weights, as the CPU sees it. `largest` is its greatest code."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // ACTIVATION_BLOCK, ACTIVATION_BLOCK)
    with np.errstate(all="ignore"):
        scale = abs(blocks).max(-1, keepdims=True) / np.float32(largest)
        rounded: Array = np.where(scale > 0, np.rint(blocks * (1 / scale)), 0) * scale
    return rounded.reshape(x.shape)


def overflows_16_bits(weights: Array) -> Array:
    """Whether the products of int8 weights with some uint8 could add up to more than that, along the last axis."""
    terms = np.moveaxis(weights, -1, 0).astype(np.int16, order="C")
    overflows: Array = (np.maximum(terms, 0).sum(0, np.int16) > 128) | (np.minimum(terms, 0).sum(0, np.int16) < -128)
    return overflows


def short_sums(weights: Array) -> int:
    """For int8 [..., depth, columns]: how many neighbours along the depth nearly always sum within 16 bits."""
    sample = weights.reshape(-1, weights.shape[-1])[:_SAMPLED_DEPTH, :: max(weights.shape[-1] // 256, 1)]
    for count in (4, 2):
        runs = sample[: len(sample) // count * count].reshape(-1, count, sample.shape[1]).swapaxes(1, 2)
        if runs.size and overflows_16_bits(runs).mean() < _RARE:
            return count
    return 1
