"""The micro-kernel that every anchor shares, and the transposition that feeds it.

A matrix is a tuple: a pointer, the stride between rows and, if it may not be 1, the stride between columns.
The left operand of `dot` may have a table of the rows' offsets in place of their stride.
"""

from collections.abc import Iterator

from graphkiln.backends.cpu.tile.arithmetic import cast
from graphkiln.backends.cpu.tile.memory import first, load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.vec import (
    I64,
    Pointer,
    Variable,
    Vec,
    fma,
    integer,
    repeat,
    select,
)
from graphkiln.ir.dtypes import kind
from graphkiln.ir.plan.target import CACHE_LINE

Rows = tuple[Pointer, Vec]
Strided = tuple[Pointer, Vec | Pointer, Vec]


def dot(
    c: Rows,
    a: Strided,
    b: Rows,
    rows: Vec,
    depth: Vec,
    max_rows: int,
    columns: int,
    lanes: int,
    add: Vec | None = None,
    ahead: Rows | None = None,
) -> None:
    """`c[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns]`, on top of what `c` holds if `add` is true.

    Meanwhile `depth` rows of `ahead` are prefetched. Each row count has its own loop, so a short tile wastes nothing.
    """
    for count in for_each_height(rows, max_rows):
        _dot(c, a, b, depth, count, range(0, columns, lanes), add, ahead, unroll=count >= max_rows - 1 > 2)


def for_each_height(rows: Vec, most: int) -> Iterator[int]:
    """A switch on `rows`. The code that is emitted while a count is current is that case's."""
    builder = rows.b
    done = builder.append_basic_block("done")
    switch = builder.switch(rows.scalar, done)
    for count in range(1, most + 1):
        switch.add_case(I64(count), block := builder.append_basic_block(f"rows{count}"))
        builder.position_at_end(block)
        yield count
        builder.branch(done)
    builder.position_at_end(done)


def _dot(
    c: Rows,
    a: Strided,
    b: Rows,
    depth: Vec,
    rows: int,
    columns: range,
    add: Vec | None,
    ahead: Rows | None,
    unroll: bool,
) -> None:
    lanes = columns.step
    places = {(row, column): c[0] + c[1] * row + column for row in range(rows) for column in columns}
    sums = {place: Variable(zeros(c[0], lanes)) for place in places}
    starts = [a[0] + (load(a[1] + row, 1) if isinstance(a[1], Pointer) else a[1] * row) for row in range(rows)]
    lines = -(-columns.stop * b[0].dtype.itemsize // CACHE_LINE)

    def step(k: Vec, prefetches: int) -> None:
        along, panel = k * a[2], b[0] + k * b[1]
        right = {column: cast(load(panel + column, lanes), c[0].dtype, k.b.module.native_half) for column in columns}
        if ahead is not None:
            for line in range(prefetches):
                prefetch(ahead[0] + ahead[1] * line / lines + k * ahead[1])
        for row, start in enumerate(starts):
            left = load(start + along, 1).splat(lanes)
            for column in columns:
                total = sums[row, column]
                total.set(_multiply_add(left, right[column], total.get()))

    # The usual case takes fewer instructions. That counts when a core's other thread has half of the issue slots.
    pairs = integer(depth.b, 0)
    if unroll:
        pairs = depth >> 1 if ahead is None else select(ahead[1] * 2 * b[0].dtype.itemsize <= CACHE_LINE, depth >> 1, 0)
        with repeat(pairs) as pair:
            step(pair * 2, prefetches=1)
            step(pair * 2 + 1, prefetches=0)
    with repeat(depth - pairs * 2) as k:
        step(pairs * 2 + k, prefetches=lines)
    if add is not None:  # Last, so that a deep product is a sum of short sums, which drifts far less.
        with depth.b.if_then(add.scalar):
            for place, pointer in places.items():
                sums[place].set(sums[place].get() + load(pointer, lanes))
    for place, pointer in places.items():
        store(pointer, sums[place].get())


def _multiply_add(a: Vec, b: Vec, c: Vec) -> Vec:
    return fma(a, b, c) if kind(a.dtype) == "f" else a * b + c


def transpose(target: Rows, source: Rows, rows: Vec, columns: Vec, lanes: int) -> None:
    """Transposes a square of `lanes`. Only `rows` by `columns` of it is read; the rest of `target` gets junk."""
    mask = first(columns, lanes)
    tiles = [load(source[0] + source[1] * select(rows > row, row, rows - 1), lanes, mask) for row in range(lanes)]
    half = lanes // 2
    zips = [[start + lane + side * lanes for lane in range(half) for side in (0, 1)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):  # Each perfect shuffle moves one bit of the row number into the column's.
        tiles = [tiles[row].shuffle(order, tiles[row + half]) for row in range(half) for order in zips]
    for row, tile in enumerate(tiles):
        store(target[0] + target[1] * row, tile)
