"""Block formats: how files store weights. A value is `d * unit * scale * (level - zero) - dmin * minimum`.

A code is its own level, unless the format has a table of them. ir/fields.py says where the bits of each field are.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import fields
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, UINT8, Array, DType, as_dtype
from graphkiln.ir.fields import Field, Fields

ACTIVATION_BLOCK = 32  # On the CPU, a product rounds this many activations to int8 under one scale.
SMALL_SUM = 2**25 - 1  # It leaves six bits of an int32 free.
_SAMPLED_DEPTH, _RARE = 512, 0.014


@dataclass(frozen=True)
class BlockFormat:
    values: int
    nbytes: int
    bits: int  # Of a code.
    fields: Fields | None = None  # None: the block is one plain number,
    dtype: str = ""  # of this type.
    zero: int = 0
    group: int = 32  # Values that share a scale and a minimum.
    scale_bits: int = 8  # Of those. Fewer than 8 have no sign,
    scale_zero: int = 0  # once this is added.
    d: int | tuple[int, ...] = 0  # The byte at which this factor is, or the bytes whose upper halves make it up.
    dmin: int | None = None
    factor: DType = FLOAT16  # The type of both. A uint8 stands for 2 to the power of 128 less than it.
    unit: float = 1  # A power of two.
    adds_minimum: bool = False  # The file has `dmin` negated.
    levels: tuple[int, ...] = ()  # Sixteen, for codes of up to four bits. None is negative.
    grid: str = ""  # Its name in the `gguf` package. A code is then a value's rank in the grid, below a bit of sign.

    @property
    def top_level(self) -> int:
        return max(self.levels, default=(1 << self.bits) - 1)

    @property
    def level_bits(self) -> int:
        return self.top_level.bit_length()


def _plain(width: int, zero_points: bool) -> BlockFormat:
    """A float32 scale, and then the codes in order, as in ONNX's MatMulNBits. `dmin` is the zero point's value."""
    start = 8 if zero_points else 4
    offset: dict[str, Any] = {"dmin": 4} if zero_points else {"zero": 1 << width - 1}
    return BlockFormat(32, start + 4 * width, width, fields.consecutive(start, width), factor=FLOAT32, **offset)


def _table(*values: int, **others: Any) -> dict[str, Any]:
    filled = [*values, *[0] * (16 - len(values))]
    return {"levels": tuple(value - min(values) for value in filled), "zero": -min(values), **others}


def _signed(*magnitudes: int, **others: Any) -> dict[str, Any]:
    return _table(*magnitudes, *(-magnitude for magnitude in magnitudes), **others)


_IQ1 = _table(-7, 1, 9, 0, -9, -1, 7, 0, unit=1 / 8, grid="IQ1_S", scale_bits=4)  # An eighth off -1, 0, 1.
_IQ2 = _signed(8, 25, 43, 0, unit=1 / 8)
_IQ3_XXS = _signed(4, 12, 20, 28, 36, 44, 52, 62, unit=1 / 4)
_IQ4 = _table(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = _signed(0, 1, 2, 3, 4, 6, 8, 12)  # Twice the values of E2M1.
GGUF_FORMATS = {
    "f32": BlockFormat(1, 4, 32, dtype="float32"),
    "f16": BlockFormat(1, 2, 16, dtype="float16"),
    "bf16": BlockFormat(1, 2, 16, dtype="bfloat16"),
    "q8_0": BlockFormat(32, 34, 8, fields.Q8_0, zero=128),
    "q4_0": BlockFormat(32, 18, 4, fields.nibbles(2), zero=8),
    "q5_0": BlockFormat(32, 22, 5, fields.five_bits(2), zero=16),
    "q4_1": BlockFormat(32, 20, 4, fields.nibbles(4), dmin=2, adds_minimum=True),
    "q5_1": BlockFormat(32, 24, 5, fields.five_bits(4), dmin=2, adds_minimum=True),
    "q2_k": BlockFormat(256, 84, 2, fields.Q2_K, group=16, scale_bits=4, d=80, dmin=82),
    "q3_k": BlockFormat(256, 110, 3, fields.Q3_K, zero=4, group=16, scale_bits=6, scale_zero=32, d=108),
    "q4_k": BlockFormat(256, 144, 4, fields.Q4_K, scale_bits=6, dmin=2),
    "q5_k": BlockFormat(256, 176, 5, fields.Q5_K, scale_bits=6, dmin=2),
    "q6_k": BlockFormat(256, 210, 6, fields.Q6_K, zero=32, group=16, d=208),
    "iq1_s": BlockFormat(256, 50, 3, fields.IQ1_S, **_IQ1),
    "iq1_m": BlockFormat(256, 56, 3, fields.IQ1_M, group=16, d=(49, 51, 53, 55), **_IQ1),
    "iq2_xxs": BlockFormat(256, 66, 3, fields.IQ2_XXS, scale_bits=5, grid="IQ2_XXS", **_IQ2),
    "iq2_xs": BlockFormat(256, 74, 3, fields.IQ2_XS, group=16, scale_bits=5, grid="IQ2_XS", **_IQ2),
    "iq2_s": BlockFormat(256, 82, 3, fields.IQ2_S, group=16, scale_bits=5, grid="IQ2_S", **_IQ2),
    "iq3_xxs": BlockFormat(256, 98, 4, fields.IQ3_XXS, scale_bits=5, grid="IQ3_XXS", **_IQ3_XXS),
    "iq3_s": BlockFormat(256, 110, 4, fields.IQ3_S, scale_bits=5, grid="IQ3_S", **_signed(*range(1, 16, 2))),
    "iq4_nl": BlockFormat(32, 18, 4, fields.nibbles(2), **_IQ4),
    "iq4_xs": BlockFormat(256, 136, 4, fields.IQ4_XS, **_IQ4),
    "mxfp4": BlockFormat(32, 17, 4, fields.nibbles(1), factor=UINT8, **_FP4),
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


@cache
def grid_ranks(name: str) -> Array:
    """A grid, row after row, with each value replaced by its rank among the distinct ones."""
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    ranks: Array = np.unique(kind.grid.ravel(), return_inverse=True)[1].astype(UINT8)
    return ranks


class Unpacked(NamedTuple):
    codes: Array  # [..., blocks, values]
    scales: Array | None  # [..., blocks, groups]
    minima: Array | None
    d: Array  # [..., blocks, 1]
    dmin: Array | None


def unpack(data: Array, form: BlockFormat) -> Unpacked:
    """Rows of an integer format."""
    assert form.fields
    blocks = data.reshape(*data.shape[:-1], data.shape[-1] // form.nbytes, form.nbytes)

    def bits(byte: Array, bit: Any, count: int) -> Any:
        return (blocks.take(byte, -1) >> np.uint8(bit) & (1 << count) - 1).astype(np.int16)

    def read(field: Field, count: int) -> Array:
        values: Array = field(bits, np.arange(count, dtype=np.int16))
        return values

    def factor(byte: int | tuple[int, ...]) -> Array:
        if isinstance(byte, tuple):
            halves = bits(np.array(byte), 4, 4).astype(np.uint16) << np.arange(0, 16, 4, dtype=np.uint16)
            joined: Array = halves.sum(-1, np.uint16, keepdims=True).view(form.factor)
            return joined
        stored = np.ascontiguousarray(blocks[..., byte : byte + form.factor.itemsize]).view(form.factor)
        return np.ldexp(np.float32(1), stored.astype(int) - 128) if form.factor == UINT8 else stored

    code, scale, minimum, sign = form.fields
    codes = read(code, form.values)
    if sign:
        codes = grid_ranks(form.grid).take(codes) + (read(sign, form.values) << form.bits - 1)
    scales, minima = (read(field, form.values // form.group) if field else None for field in (scale, minimum))
    dmin = None if form.dmin is None else -factor(form.dmin) if form.adds_minimum else factor(form.dmin)
    return Unpacked(codes, scales, minima, factor(form.d), dmin)


def dequantize(data: Array, form: BlockFormat) -> Array:
    if form.fields is None:
        return np.ascontiguousarray(data).view(as_dtype(form.dtype)).astype(FLOAT32)
    codes, scales, minima, d, dmin = unpack(data, form)

    def of_each_value(factor: Array, multiples: Array | None) -> Array:
        return factor if multiples is None else np.repeat(factor * multiples, form.group, -1)

    levels = np.array(form.levels, np.int16)[codes] if form.levels else codes
    values: Array = of_each_value(d.astype(FLOAT32) * form.unit, scales) * (levels - form.zero)
    if dmin is not None:
        values -= of_each_value(dmin.astype(FLOAT32), minima)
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


def has_small_sums(weights: Array) -> bool:
    """For int8 [..., columns]: whether no uint8 could take the size of a column's sum past `SMALL_SUM`."""
    columns = weights.reshape(-1, weights.shape[-1])
    above, below = (side(columns, 0).sum(0, np.int64) for side in (np.maximum, np.minimum))
    return bool((255 * np.maximum(above, -below) <= SMALL_SUM).all())
