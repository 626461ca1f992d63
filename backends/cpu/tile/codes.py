"""Quantizing to bytes, and looking bytes up in a table.

To quantize is `round(x) + zero`, saturated, with a NaN as the code 0. `zero` has the type of the codes.
"""

import functools

from llvmlite import ir

from graphkiln.backends.cpu.tile.arithmetic import cast, larger
from graphkiln.backends.cpu.tile.instructions import shuffle_bytes
from graphkiln.backends.cpu.tile.memory import gather, load
from graphkiln.backends.cpu.tile.vec import I32, Pointer, Vec, call, on_x86, select
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType, extremes

_ROUNDER = 1.5 * 2**23  # Beside this, the last place of a float32 is 1.
_PAST_EVERY_CODE = 512.0
_CURRENT_ROUNDING = 4
_SHUFFLED = 16  # The bytes among which a shuffle chooses.
_CONVERT = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}
_PACK = {128: "sse2.{}.128", 256: "avx2.{}", 512: "avx512.{}.512"}
_PACK_NAMES = {INT16: "packssdw", INT8: "packsswb", UINT8: "packuswb"}


def to_codes(x: Vec, zero: Vec) -> Vec:
    """x86 rounds as it converts, and saturates as it packs. So four vectors take 14 instructions."""
    lanes = min(x.lanes, x.b.module.register_of_bytes // FLOAT32.itemsize) if on_x86(x.b) else 0
    if lanes not in _CONVERT or x.lanes // lanes not in (1, 2, 4) or x.lanes % lanes or zero.lanes > 1:
        return cast(x.intrinsic("rint") + zero.convert(FLOAT32), zero.dtype, native_half=False)
    if zero.dtype == INT8:
        x = select(x == x, x, -zero.convert(FLOAT32))
    # Whatever does not fit becomes the least int32. That is right for a NaN and for a negative number.
    x = select(x > _PAST_EVERY_CODE, _PAST_EVERY_CODE, x)
    words = [_nearest_integers(x.shuffle(range(start, start + lanes))) for start in range(0, x.lanes, lanes)]
    halves = [half.intrinsic("sadd.sat", zero.convert(INT16)) for half in _packed(words, INT16)]
    (codes,) = _packed(halves, zero.dtype)
    # A pack works within each 128 bits, so each of those has four codes of every vector in turn.
    return codes.shuffle([n % lanes // 4 * 16 + n // lanes * 4 + n % 4 for n in range(x.lanes)])


def nearest_step(x: Vec, zero: Vec) -> Vec:
    """`to_codes(x, zero) - zero`, as floats throughout."""
    point = zero.convert(FLOAT32)
    low, high = (end - point for end in extremes(zero.dtype))
    if zero.dtype == INT8:
        x = select(x == x, x, -point)
    x = larger(x, low)
    return select(x < high, x, high) + _ROUNDER - _ROUNDER


def look_up_codes(table: Pointer, codes: Vec) -> Vec:
    """In a table of 256 bytes. A shuffle reads 16 of them, and each higher bit of a code chooses between two halves."""
    index, register = codes.bits_as(UINT8), codes.b.module.register_of_bytes
    if not 1 < index.lanes <= register:
        return gather(table, index.convert(INT64))
    lanes = max(1 << (index.lanes - 1).bit_length(), _SHUFFLED)
    index = index.shuffle([min(lane, index.lanes - 1) for lane in range(lanes)])

    def among(start: int, count: int) -> Vec:
        if count == _SHUFFLED:
            part = load(table + start, count).shuffle([lane % count for lane in range(lanes)])
            return shuffle_bytes(part, index & (count - 1))
        half = count // 2
        return select(index & half == 0, among(start, half), among(start + half, half))

    return among(0, 256).shuffle(range(codes.lanes))


def _nearest_integers(x: Vec) -> Vec:
    result = x.type_as(INT32)
    unmasked = [result(None), ir.IntType(16)(-1), I32(_CURRENT_ROUNDING)] if x.lanes == 16 else []
    return Vec(x.b, call(x.b, f"llvm.x86.{_CONVERT[x.lanes]}", result, x.value, *unmasked), INT32)


def _packed(tiles: list[Vec], dtype: DType) -> list[Vec]:
    """Each two tiles become one of half as wide a type. A single one is taken twice."""
    b, lanes = tiles[0].b, 2 * tiles[0].lanes
    name = _PACK[8 * dtype.itemsize * lanes].format(_PACK_NAMES[dtype])
    pack = functools.partial(call, b, f"llvm.x86.{name}", ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes))
    return [Vec(b, pack(x.value, y.value), dtype) for x, y in zip(tiles[::2], tiles[1::2] or tiles, strict=True)]
