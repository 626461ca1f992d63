"""Stores the lanes of a tile that are wanted, side by side."""

from collections.abc import Iterator

from llvmlite import ir

from graphkiln.backends.cpu.tile.memory import arange, count_lanes, each_lane, load, store
from graphkiln.backends.cpu.tile.vec import I8, I32, I64, Pointer, Variable, Vec, call, integer, suffix
from graphkiln.ir.dtypes import INT32, INT64, UINT8

_FEW = 1  # Lanes, which are quicker to store one by one.
_WORDS = 8  # Of 32 bits, in a register of AVX2.


def store_wanted(pointer: Pointer, x: Vec, wanted: Vec, lanes: int) -> None:
    """It goes by registers of `lanes`, and may write one too many."""
    for part, done in _compressed(x, wanted, lanes):
        store(pointer + done, part)


def store_pairs(pairs: Pointer, keys: Vec, start: Vec, wanted: Vec, lanes: int) -> None:
    """Each key that is wanted, and then its position. Lane 0 is at `start`. It may write two registers too many."""
    places = arange(start, keys.lanes).convert(keys.dtype)
    for (part, done), (own, _) in zip(
        _compressed(keys, wanted, lanes), _compressed(places, wanted, lanes), strict=True
    ):
        store(pairs + done * 2, part.shuffle([n // 2 + n % 2 * part.lanes for n in range(2 * part.lanes)], own))


def store_positions(pointer: Pointer, start: Vec, wanted: Vec, room: Vec, lanes: int) -> None:
    """Those of the lanes that are wanted, where lane 0 is at `start`. It writes no more than there is `room` for."""
    b = start.b
    many = (room >= wanted.lanes) & (count_lanes(wanted) > _FEW)
    with b.if_else(many.scalar) as (by_registers, by_lanes):
        with by_registers:
            for part, done in _compressed(arange(integer(b, 0), wanted.lanes).convert(INT32), wanted, lanes):
                store(pointer + done, part.convert(INT64) + start)
        with by_lanes:
            count = Variable(integer(b, 0))
            with each_lane(wanted) as lane, b.if_then((count.get() < room).scalar):
                store(pointer + count.get(), (start + lane).convert(INT64))
                count.set(count.get() + 1)


def _compressed(x: Vec, wanted: Vec, lanes: int) -> Iterator[tuple[Vec, Vec]]:
    """Each register of a tile with its wanted lanes first, and how many are wanted in those before it.

    AVX-512 has an instruction for it, and AVX2 a permutation that a table can steer. Elsewhere it goes by lanes.
    """
    b, lanes, done = x.b, min(lanes, x.lanes), integer(x.b, 0)
    bits = Vec.of(b, b.zext(b.bitcast(wanted.value, ir.IntType(x.lanes)), I64), INT64, weak=True)
    for start in range(0, x.lanes, lanes):
        these = range(start, start + lanes)
        part, own = x.shuffle(these), bits >> start & (1 << lanes) - 1
        vector, words = part.value.type, ir.VectorType(I32, _WORDS)
        if b.module.has_avx2 and lanes * x.dtype.itemsize == 4 * _WORDS:
            order = load(_orders(part) + own * _WORDS, _WORDS).convert(INT32)
            moved = b.bitcast(call(b, "llvm.x86.avx2.permd", words, b.bitcast(part.value, words), order.value), vector)
        else:
            name, mask = f"llvm.experimental.vector.compress.{suffix(vector)}", wanted.shuffle(these)
            moved = call(b, name, vector, part.value, mask.value, vector(ir.Undefined)) if lanes > 1 else part.value
        yield part.like(moved), done
        done = done + Vec.of(b, call(b, "llvm.ctpop.i64", I64, own.scalar), INT64, weak=True)


def _orders(x: Vec) -> Pointer:
    """For each mask, the words of the lanes that are on, and then the others."""
    module, name = x.b.module, f"orders{x.lanes}"
    if name not in module.globals:
        table = bytearray()
        for mask in range(1 << x.lanes):
            table += bytes(sorted(range(_WORDS), key=lambda word: not mask >> word * x.lanes // _WORDS & 1))
        constant = ir.GlobalVariable(module, ir.ArrayType(I8, len(table)), name)
        constant.initializer, constant.global_constant, constant.linkage = constant.value_type(table), True, "private"
    return Pointer(x.b, x.b.bitcast(module.globals[name], I8.as_pointer()), UINT8)
