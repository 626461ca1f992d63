"""What each row of backends/cpu/micro_kernels.py does to one register of sums.

`left` and `right` are tiles of words, in any dtype.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from graphkiln.backends.cpu.micro_kernels import MicroKernel
from graphkiln.backends.cpu.tile.memory import load
from graphkiln.backends.cpu.tile.vec import Pointer, Vec, call, element_type, fma, on_x86, opaque, select
from graphkiln.ir.dtypes import INT8, INT16, INT32, UINT8, DType, as_dtype, kind

_MADDUBS = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
_MADD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_LOOK_UP = {
    "x86": {128: "ssse3.pshuf.b.128", 256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"},
    "aarch64": {128: "neon.tbl1.v16i8"},
}


def split(words: Vec, dtype: DType) -> Vec:
    """The values in the words."""
    count = words.lanes * words.dtype.itemsize // dtype.itemsize
    return Vec(words.b, words.b.bitcast(words.value, ir.VectorType(element_type(dtype), count)), dtype)


def _fills_a_neon_register(x: Vec | Pointer, lanes: int) -> bool:
    return not on_x86(x.b) and lanes * x.dtype.itemsize == 16 and x.dtype.itemsize >= 4


def in_order(x: Vec, *spared: Vec) -> Vec:
    """Keeps later loads after `x`. With 32 registers, LLVM would start them early, and spill a tile's sums for them."""
    fills_a_zmm_register = x.b.module.has_zmm and x.lanes * x.dtype.itemsize == 64 and x.dtype.itemsize >= 4
    return opaque(x, *spared) if fills_a_zmm_register or _fills_a_neon_register(x, x.lanes) else x


def broadcast_words(words: Pointer, count: int, lanes: int) -> list[Vec]:
    """A tile for each of `count` neighbouring words.

    Arm multiplies by a lane for free, but its load that broadcasts takes a vector pipe's turn. So there the words are
    held as they were loaded, and loaded as floats, which never pass through a general register.
    """
    if not _fills_a_neon_register(words, lanes):
        return [load(words + n, 1).splat(lanes) for n in range(count)]
    loaded = load(words.retyped(as_dtype(f"float{8 * words.dtype.itemsize}")), count)
    undefined = loaded.like(loaded.value.type(ir.Undefined))
    held = opaque(loaded.shuffle([min(n, count) for n in range(lanes)], undefined))
    return [held.bits_as(words.dtype).shuffle([n] * lanes) for n in range(count)]


def _intrinsic(name: str, like: Vec, *args: Vec) -> Vec:
    return like.like(call(like.b, f"llvm.{name}", like.value.type, *(arg.value for arg in args)))


def _accumulating(name: str) -> Callable[[Vec, Vec, Vec], Vec]:
    return lambda total, left, right: in_order(_intrinsic(name.format(32 * total.lanes), total, total, left, right))


def _vpmaddwd(total: Vec, left: Vec, right: Vec) -> Vec:
    return opaque(total + _intrinsic(f"x86.{_MADD[32 * total.lanes]}", total, left, right))


def _sdot(total: Vec, left: Vec, right: Vec) -> Vec:
    """Only its last operand can be a lane."""
    return in_order(_intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, total, right, left))


def _smlal(total: Vec, left: Vec, right: Vec) -> Vec:
    """One for each half of a word. The halves of `right` are parted once for all the rows of a tile."""
    for half in (range(0, left.lanes, 2), range(1, left.lanes, 2)):
        total = in_order(total + _intrinsic("aarch64.neon.smull.v4i32", total, right.shuffle(half), left.shuffle(half)))
    return total


def _generic(total: Vec, left: Vec, right: Vec) -> Vec:
    products, word = left.convert(INT32) * right.convert(INT32), left.lanes // total.lanes
    return total + functools.reduce(operator.add, (products.shuffle(range(n, left.lanes, word)) for n in range(word)))


_INSTRUCTIONS: dict[str, Callable[[Vec, Vec, Vec], Vec]] = {
    "VPDPBUSD": _accumulating("x86.avx512.vpdpbusd.{}"),
    "VPDPWSSD": _accumulating("x86.avx512.vpdpwssd.{}"),
    "SDOT": _sdot,
    "SMLAL": _smlal,
    "VPMADDWD": _vpmaddwd,
}


def add_products(micro: MicroKernel, total: Vec, left: Sequence[Vec], right: Sequence[Vec]) -> Vec:
    """Adds to each lane the products of its words. If the row saturates, they must add up within 16 bits."""
    if micro.word == 1:
        return in_order(fma(left[0], right[0], total)) if kind(total.dtype) == "f" else left[0] * right[0] + total
    pairs: list[Any] = [(split(x, micro.left), split(y, micro.right)) for x, y in zip(left, right, strict=True)]
    if micro.saturates:
        return add_halves(total, functools.reduce(operator.add, (pair_sums(*pair) for pair in pairs)))
    instruction = _INSTRUCTIONS.get(micro.name.removeprefix("PAIRED_"), _generic)
    return functools.reduce(lambda sums, pair: instruction(sums, *pair), pairs, total)


def add_pair(micro: MicroKernel, total: Vec, a: Sequence[Vec], b: Sequence[Vec]) -> Vec:
    """Adds `(a[0] + b[1]) * (a[1] + b[0])`, in the order add, add, multiply. Any other spills, or is slower."""
    p, q = (
        in_order(split(split(x, micro.left) + split(y, micro.left), micro.sums))
        for x, y in zip(a, b[::-1], strict=True)
    )
    if micro.sums == INT32:
        return add_products(micro, total, [p], [q])
    return in_order(fma(p, q, total), p, q)  # Or the sum would move to a factor's register, and back through memory.


def add_block(micro: MicroKernel, total: Vec, left: Vec, right: Vec) -> Vec:
    """Adds the products of two rows' words and two columns' words to their four sums, which are in C order."""
    if micro.family:
        return in_order(_intrinsic("aarch64.neon.smmla.v4i32.v16i8", total, total, left, right))
    first, second = range(micro.word), range(micro.word, 2 * micro.word)
    return _generic(total, left.shuffle([*first, *first, *second, *second]), right.shuffle([*first, *second] * 2))


def pair_sums(left: Vec, right: Vec) -> Vec:
    """The first step of a row that saturates: in each half of a word, the sum of two products of bytes."""
    halves = split(left, INT16)
    return _intrinsic(f"x86.{_MADDUBS[16 * halves.lanes]}", halves, split(left, UINT8), split(right, INT8))


def add_halves(total: Vec, halves: Vec) -> Vec:
    return _vpmaddwd(total, halves, halves.full(1))


def look_up(micro: MicroKernel, table: Sequence[int], words: Vec) -> Vec:
    """Replaces each byte by that entry of a table of 16. Every CPU with a row of its own can do that in one step."""
    codes = split(words, UINT8)
    if micro.family:
        found = shuffle_bytes(codes.like(codes.value.type([*table] * (codes.lanes // 16))), codes)
    else:
        found = functools.reduce(lambda x, n: select(codes == n, table[n], x), range(16), codes)
    return split(found, words.dtype)


def shuffle_bytes(tables: Vec, codes: Vec) -> Vec:
    """Each code, which is under 16, picks a byte from the same 128 bits of `tables`."""
    family = "x86" if on_x86(codes.b) else "aarch64"
    return _intrinsic(f"{family}.{_LOOK_UP[family][8 * codes.lanes]}", tables, tables, codes)
