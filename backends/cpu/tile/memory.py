"""Loads and stores. A lane that is masked off touches no memory, and reads as 0.

A mask is a tile of bools, or a plain integer that counts the leading lanes that are on.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llvmlite import ir

from graphkiln.backends.cpu.tile.vec import (
    I1,
    I8,
    I32,
    I64,
    Pointer,
    Variable,
    Vec,
    branch,
    call,
    element_type,
    integer,
    memory_type,
    repeat,
    select,
    suffix,
)
from graphkiln.ir.dtypes import BOOL, INT32, INT64, UINT8
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.target import CACHE_LINE


def arange(start: Vec, lanes: int) -> Vec:
    return Vec(start.b, ir.VectorType(I64, lanes)(list(range(lanes))), INT64) + start


def first(count: Vec, lanes: int) -> Vec:
    """The mask of the leading `count` lanes."""
    return _lane_numbers(count.b, lanes) < select(count < lanes, count, lanes)


def _lane_numbers(b: Any, lanes: int) -> Vec:
    return Vec(b, ir.VectorType(I32, lanes)(list(range(lanes))), INT32)


def not_negative(start: Vec, step: int, lanes: int) -> Vec:
    """The mask of `0 <= start + step * lane`, compared in 32 bits."""
    steps = Vec(start.b, ir.VectorType(I32, lanes)([-step * lane for lane in range(lanes)]), INT32)
    reach = abs(step) * lanes
    return steps <= select(start < -reach, -reach, select(start > reach, reach, start))


def keep(x: Vec, count: Vec, otherwise: Vec) -> Vec:
    """The leading `count` lanes of `x`, and `otherwise` in the rest."""
    return branch(count >= x.lanes, lambda: x, lambda: select(first(count, x.lanes), x, otherwise))


def zeros(pointer: Pointer, lanes: int) -> Vec:
    return Vec(pointer.b, ir.VectorType(element_type(pointer.dtype), lanes)(None), pointer.dtype)


def load(pointer: Pointer, lanes: int, mask: Vec | None = None) -> Vec:
    b, vector = pointer.b, ir.VectorType(memory_type(pointer.dtype), lanes)
    if mask is None:
        value = b.load(pointer.to(vector), align=1)
    elif mask.weak and pointer.dtype.itemsize < 4 and lanes.bit_count() == 1 and not b.module.has_zmm:
        count = select(mask < 0, 0, mask)
        return branch(count >= lanes, lambda: load(pointer, lanes), lambda: _load_by_halves(pointer, lanes, count))
    elif mask.weak:
        return _leading(mask, pointer, lanes, functools.partial(load, pointer, lanes))
    elif mask.lanes == 1:
        return branch(mask, lambda: load(pointer, lanes), lambda: zeros(pointer, lanes))
    else:
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        value = call(b, name, vector, pointer.to(vector), I32(1), mask.value, vector(None))
    return Vec(b, b.icmp_unsigned("!=", value, vector(None)) if pointer.dtype == BOOL else value, pointer.dtype)


def _load_by_halves(pointer: Pointer, lanes: int, count: Vec) -> Vec:
    """One plain load for each bit of the count. Before AVX-512, a masked load of a narrow type goes lane by lane."""
    if lanes == 1:
        return zeros(pointer, 1)
    half, nothing = lanes // 2, zeros(pointer, lanes // 2)
    rest = branch(
        (count & (half - 1)) == 0, lambda: nothing, lambda: _load_by_halves(pointer + (count & half), half, count)
    )
    return branch(
        (count & half) != 0,
        lambda: load(pointer, half).shuffle(range(lanes), rest),
        lambda: rest.shuffle(range(lanes), nothing),
    )


def _leading(count: Vec, pointer: Pointer, lanes: int, read: Callable[[Vec | None], Vec]) -> Vec:
    """A count of 0 is a branch of its own. Given a mask that is a constant or nothing by a scalar's choice, LLVM 22
    loads without a mask each register's worth that the constant leaves out."""

    def some() -> Vec:
        return branch(count > 0, lambda: read(first(count, lanes)), lambda: zeros(pointer, lanes))

    return branch(count >= lanes, lambda: read(None), some)


def store(pointer: Pointer, x: Vec, count: Vec | None = None) -> None:
    assert x.dtype == pointer.dtype, f"a tile of {x.dtype} is stored to {pointer.dtype}"
    b, vector = pointer.b, ir.VectorType(memory_type(pointer.dtype), x.lanes)
    value, stored = (b.zext(x.value, vector), UINT8) if x.dtype == BOOL else (x.value, x.dtype)
    if count is None:
        b.store(value, pointer.to(vector), align=1)
        return
    with b.if_else((count >= x.lanes).scalar, likely=True) as (whole, part):
        with whole:
            b.store(value, pointer.to(vector), align=1)
        with part:
            if b.module.has_zmm:
                name, mask = f"llvm.masked.store.{suffix(vector)}.p0", first(count, x.lanes)
                call(b, name, ir.VoidType(), value, pointer.to(vector), I32(1), mask.value)
            else:
                _store_by_halves(pointer.retyped(stored), Vec(b, value, stored), select(count < 0, 0, count))


def _store_by_halves(pointer: Pointer, x: Vec, count: Vec) -> None:
    """One plain store for each bit of the count. Before AVX-512, a masked store is microcode or goes lane by lane."""
    if x.lanes == 1:
        return
    half = 1 << ((x.lanes - 1).bit_length() - 1)
    low, high = x.shuffle(range(half)), x.shuffle(range(half, 2 * half))

    def after_low() -> Vec:
        store(pointer, low)
        return high

    rest = branch((count & half) != 0, after_low, lambda: low)
    _store_by_halves(pointer + (count & half), rest, count)


def prefetch(pointer: Pointer, count: int = 1) -> None:
    """Brings `count` elements to the second-level cache. It cannot fault, so it may point anywhere."""
    _prefetch(pointer, count, write=False)


def prefetch_to_write(pointer: Pointer, count: int) -> None:
    """Also takes the lines from any other core that has them."""
    _prefetch(pointer, count, write=True)


def _prefetch(pointer: Pointer, count: int, write: bool) -> None:
    locality, data = I32(3 if write else 2), I32(1)
    for start in range(0, count, CACHE_LINE // pointer.dtype.itemsize):
        call(pointer.b, "llvm.prefetch.p0", ir.VoidType(), (pointer + start).to(I8), I32(int(write)), locality, data)


def gather(pointer: Pointer, offsets: Vec, mask: Vec | None = None) -> Vec:
    """Offsets are often a run after all, as inside a reflected pad."""
    b, lanes, on = pointer.b, offsets.lanes, _as_tile(mask, offsets)

    def element_at(lane: Any) -> Vec:
        return load(pointer + Vec.of(b, b.extract_element(offsets.value, lane), INT64), 1)

    def by_lanes() -> Vec:
        tile = zeros(pointer, lanes)
        for lane in map(I32, range(lanes)):
            tile = tile.like(b.insert_element(tile.value, element_at(lane).scalar, lane))
        return tile

    def all_lanes() -> Vec:
        start = offsets.shuffle([0])
        return branch((offsets != arange(start, lanes)).any(), by_lanes, lambda: load(pointer + start, lanes))

    def some_lanes() -> Vec:
        """Each is blended in. An insertion at a lane that is no constant would go through memory, and stall."""
        tile = Variable(zeros(pointer, lanes))
        with each_lane(on) as lane:
            tile.set(select(_lane_numbers(b, lanes) == lane, element_at(lane.scalar), tile.get()))
        return tile.get()

    return all_lanes() if mask is None else branch(~(~on).any(), all_lanes, some_lanes)


@contextmanager
def each_lane(mask: Vec) -> Iterator[Vec]:
    """A loop over the lanes that are on, in rising order."""
    b, word = mask.b, ir.IntType(mask.lanes)
    rest = Variable(Vec.of(b, b.bitcast(mask.value, word), INT64))
    with repeat(count_lanes(mask)):
        bits = rest.get().scalar
        yield _as_index(b, call(b, f"llvm.cttz.i{mask.lanes}", word, bits, I1(1)))
        rest.set(Vec.of(b, b.and_(bits, b.sub(bits, word(1))), INT64))


def count_lanes(mask: Vec) -> Vec:
    b, word = mask.b, ir.IntType(mask.lanes)
    return _as_index(b, call(b, f"llvm.ctpop.i{mask.lanes}", word, b.bitcast(mask.value, word)))


def _as_index(b: Any, number: Any) -> Vec:
    return Vec.of(b, (b.zext if number.type.width < 64 else b.trunc)(number, I64), INT64, weak=True)


def load_strided(pointer: Pointer, stride: Vec, lanes: int, mask: Vec | None = None) -> Vec:
    """The stride is known only at run time."""
    offsets = arange(integer(pointer.b, 0), lanes) * stride
    near = (stride == 0) | (stride == 1)
    return branch(near, lambda: load_stretched(pointer, stride, lanes, mask), lambda: gather(pointer, offsets, mask))


def load_stretched(pointer: Pointer, stride: Vec, lanes: int, mask: Vec | None = None) -> Vec:
    """The stride is that of a broadcast: 1, or else 0."""
    return branch(stride == 1, lambda: load(pointer, lanes, mask), lambda: load_spaced(pointer, 0, 1, lanes, mask))


def load_spaced(pointer: Pointer, step: int, times: int, lanes: int, mask: Vec | None = None) -> Vec:
    """Every `step`th element, each in `times` lanes. It loads the run that they lie in, and shuffles that.

    A lane that is masked off may get the element of one that is on.
    """
    if step == 0:
        needed = None if mask is None else (mask > 0 if mask.weak else mask).any()
        return load(pointer, 1, needed).splat(lanes)
    if mask is not None and mask.weak:
        return _leading(mask, pointer, lanes, functools.partial(load_spaced, pointer, step, times, lanes))
    places = [lane // times * step for lane in range(lanes)]
    low, high = min(places), max(places)
    size = min(lanes, 1 << (high - low + 1).bit_length() - 1)
    result = zeros(pointer, lanes)
    for start in (min(start, high + 1 - size) for start in range(low, high + 1, size)):
        within = [place - start if 0 <= place - start < size else None for place in places]
        if within.count(None) == lanes:
            continue
        wanted = mask if mask is None or mask.lanes == 1 else _any_of(mask, within, size)
        piece = load(pointer + start, size, wanted).shuffle([at or 0 for at in within])
        result = result.shuffle([lane if at is None else lane + lanes for lane, at in enumerate(within)], piece)
    return result


def _any_of(mask: Vec, places: Sequence[int | None], size: int) -> Vec:
    """For each of `size` places, whether some lane that has it is on."""
    readers = [[lane for lane, at in enumerate(places) if at == place] for place in range(size)]
    layers = itertools.zip_longest(*readers, fillvalue=mask.lanes)
    return functools.reduce(operator.or_, (mask.shuffle(layer, mask.full(False)) for layer in layers))


def store_interleaved(pointer: Pointer, parts: Pointer, count: int, lanes: int, left: Vec | None = None) -> None:
    """Stores lane 0 of each of `count` tiles in a row at `parts`, then lane 1, and so on, for the leading `left`."""
    tiles = [load(parts + number * lanes, lanes) for number in range(count)]
    for start in range(0, count * lanes, lanes):
        sources = [divmod(start + lane, count) for lane in range(lanes)]
        tile = tiles[0].shuffle([lane for lane, _ in sources])
        for number, other in enumerate(tiles[1:], 1):
            order = [lanes + lane if part == number else place for place, (lane, part) in enumerate(sources)]
            tile = tile.shuffle(order, other)
        store(pointer + start, tile, None if left is None else left * count - start)


def distance(start: Pointer, end: Pointer) -> Vec:
    """In elements."""
    first, last = (Vec.of(start.b, start.b.ptrtoint(each.value, I64), INT64, weak=True) for each in (start, end))
    return (last - first) / start.dtype.itemsize


def element(pointer: Pointer, at: Vec) -> Vec:
    """`pointer[at]`, of integers."""
    return replace(load(pointer + at, 1).convert(INT64), weak=True)


def set_element(pointer: Pointer, at: Vec, value: Vec) -> None:
    store(pointer + at, value.convert(pointer.dtype))


def scatter(pointer: Pointer, offsets: Vec, x: Vec, count: Vec | None = None) -> None:
    b, lanes = pointer.b, integer(pointer.b, x.lanes)
    with repeat(lanes if count is None else select(count < lanes, count, lanes)) as lane:
        offset, element = (Vec.of(b, b.extract_element(v.value, lane.scalar), v.dtype) for v in (offsets, x))
        store(pointer + offset, element)


def checked(index: Vec, length: Vec, status: Pointer, check: Vec, mask: Vec | None = None) -> Vec:
    """See `expr.Checked`. A lane that is masked off gets -1 too. Sign bits tell if all indices are good already."""
    if mask is not None and not mask.weak:
        index = index.splat(max(index.lanes, mask.lanes))
    usual = ~((index | (length - 1 - index)) < 0).any()
    position = branch(usual, lambda: index, lambda: _wrapped_or_reported(index, length, status, check, mask))
    if mask is None:
        return position
    return keep(position, mask, position.full(-1)) if mask.weak else select(mask, position, -1)


def _wrapped_or_reported(index: Vec, length: Vec, status: Pointer, check: Vec, mask: Vec | None) -> Vec:
    """The first thread to find a fault reports it."""
    b = index.b
    position = select(index < 0, index + length, index)
    outside = (position < 0) | (position >= length)
    faults = outside & _as_tile(mask, outside)
    with b.if_then(faults.any().scalar, likely=False):
        won = b.cmpxchg((status + abi.STATUS).value, I64(0), (check + 1).scalar, "monotonic")
        with b.if_then(b.extract_value(won, 1)):
            culprits = select(faults, index, -(2**63))
            culprit = call(b, f"llvm.vector.reduce.smax.{suffix(culprits.value.type)}", I64, culprits.value)
            b.store(culprit, (status + abi.BAD_INDEX).value)
    return select(outside, -1, position)


def _as_tile(mask: Vec | None, like: Vec) -> Vec:
    if mask is None:
        return Vec(like.b, like.type_as(BOOL)([1] * like.lanes), BOOL)
    return first(mask, like.lanes) if mask.weak else mask.splat(like.lanes)
