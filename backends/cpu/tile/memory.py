"""Loads and stores. A lane that is masked off touches no memory, and reads as 0.

A mask is a tile of bools, or a plain integer that counts the leading lanes that are on.
"""

from llvmlite import ir

from graphkiln.backends.cpu.tile.vec import (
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
from graphkiln.ir.dtypes import BOOL, INT32, INT64
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.target import CACHE_LINE


def arange(start: Vec, lanes: int) -> Vec:
    return Vec(start.b, ir.VectorType(I64, lanes)(list(range(lanes))), INT64) + start


def first(count: Vec, lanes: int) -> Vec:
    """The mask of the leading `count` lanes."""
    positions = Vec(count.b, ir.VectorType(I32, lanes)(list(range(lanes))), INT32)
    return positions < select(count < lanes, count, lanes)


def keep(x: Vec, count: Vec, otherwise: Vec) -> Vec:
    """The leading `count` lanes of `x`, and `otherwise` in the rest."""
    return branch(count >= x.lanes, lambda: x, lambda: select(first(count, x.lanes), x, otherwise))


def zeros(pointer: Pointer, lanes: int) -> Vec:
    return Vec(pointer.b, ir.VectorType(element_type(pointer.dtype), lanes)(None), pointer.dtype)


def load(pointer: Pointer, lanes: int, mask: Vec | None = None) -> Vec:
    b, vector = pointer.b, ir.VectorType(memory_type(pointer.dtype), lanes)
    if mask is None:
        value = b.load(pointer.to(vector), align=1)
    elif mask.weak:
        return branch(mask >= lanes, lambda: load(pointer, lanes), lambda: load(pointer, lanes, first(mask, lanes)))
    elif mask.lanes == 1:
        return branch(mask, lambda: load(pointer, lanes), lambda: zeros(pointer, lanes))
    else:
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        value = call(b, name, vector, pointer.to(vector), I32(1), mask.value, vector(None))
    return Vec(b, b.icmp_unsigned("!=", value, vector(None)) if pointer.dtype == BOOL else value, pointer.dtype)


def store(pointer: Pointer, x: Vec, count: Vec | None = None) -> None:
    assert x.dtype == pointer.dtype, f"a tile of {x.dtype} is stored to {pointer.dtype}"
    b, vector = pointer.b, ir.VectorType(memory_type(pointer.dtype), x.lanes)
    value = b.zext(x.value, vector) if x.dtype == BOOL else x.value
    if count is None:
        b.store(value, pointer.to(vector), align=1)
        return
    with b.if_else((count >= x.lanes).scalar, likely=True) as (whole, part):
        with whole:
            b.store(value, pointer.to(vector), align=1)
        with part:
            name, mask = f"llvm.masked.store.{suffix(vector)}.p0", first(count, x.lanes)
            call(b, name, ir.VoidType(), value, pointer.to(vector), I32(1), mask.value)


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
    b, result = pointer.b, Variable(zeros(pointer, offsets.lanes))
    on = _as_tile(mask, offsets)
    for lane in range(offsets.lanes):
        with b.if_then(on.shuffle([lane]).scalar):
            element = load(pointer + offsets.shuffle([lane]), 1)
            result.set(element.like(b.insert_element(result.get().value, element.scalar, I32(lane))))
    return result.get()


def load_strided(pointer: Pointer, stride: Vec, lanes: int, mask: Vec | None = None) -> Vec:
    """The stride may be known only at run time, where it is usually 1."""
    offsets = arange(integer(pointer.b, 0), lanes) * stride
    return branch(stride == 1, lambda: load(pointer, lanes, mask), lambda: gather(pointer, offsets, mask))


def scatter(pointer: Pointer, offsets: Vec, x: Vec, count: Vec | None = None) -> None:
    b, lanes = pointer.b, integer(pointer.b, x.lanes)
    with repeat(lanes if count is None else select(count < lanes, count, lanes)) as lane:
        offset, element = (Vec.of(b, b.extract_element(v.value, lane.scalar), v.dtype) for v in (offsets, x))
        store(pointer + offset, element)


def checked(index: Vec, length: Vec, status: Pointer, check: Vec, mask: Vec | None = None) -> Vec:
    """See `expr.Checked`. The first thread to find a fault reports it."""
    b = index.b
    position = select(index < 0, index + length, index)
    outside = (position < 0) | (position >= length)
    if mask is not None and not mask.weak:
        index, outside = (x.splat(max(x.lanes, mask.lanes)) for x in (index, outside))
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
