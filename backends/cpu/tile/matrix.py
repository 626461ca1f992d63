"""The micro-kernel that every anchor shares, and the transposition that feeds it.

A matrix is a tuple: a pointer, the stride between rows and, if it may not be 1, the stride between columns.
The left operand of `dot` may have a table of the rows' offsets in place of their stride.
"""

from collections.abc import Iterator

from graphkiln.backends.cpu.micro_kernels import FMA, TABLE, MicroKernel
from graphkiln.backends.cpu.tile.arithmetic import cast
from graphkiln.backends.cpu.tile.instructions import add_products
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
from graphkiln.ir.dtypes import FLOAT32, INT32, DType, kind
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
    add: Vec,
    micro: int = 0,
    scaled: int = 0,
    shifted: int = 0,
    ahead: Rows | None = None,
) -> None:
    """`c[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns]`, on top of what `c` holds if `add` is true.

    `micro` is a row of the table. The depth counts its words, and `a` and `b` are one block; see `Arithmetic`.
    Meanwhile `depth` rows of `ahead` are prefetched. Each row count has its own loop, so a short tile wastes nothing.
    """
    for count in for_each_height(rows, max_rows):
        tile = _Tile(TABLE[micro], a, b, count, range(0, columns, lanes))
        tile.start(c[0], bool(scaled), bool(shifted))
        tile.multiply(depth, ahead, unroll=count >= max_rows - 1 > 2)
        tile.finish(c, add, bool(scaled))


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


class _Tile:
    """The sums that are held in registers."""

    def __init__(self, micro: MicroKernel, a: Strided, b: Rows, rows: int, columns: range) -> None:
        self.micro, self.a, self.b, self.columns, self.lanes = micro, a, b, columns, columns.step
        self.rows = [a[0] + (load(a[1] + row, 1) if isinstance(a[1], Pointer) else a[1] * row) for row in range(rows)]
        self.sums: dict[tuple[int, int], Variable] = {}

    def _header(self, dtype: DType, back: int, column: int) -> Vec:
        return load(self.b[0].retyped(dtype) + (column - back * self.columns.stop), self.lanes)

    def start(self, c: Pointer, scaled: bool, shifted: bool) -> None:
        for column in self.columns:
            zero = zeros(c.retyped(INT32) if scaled else c, self.lanes)
            first = self._header(INT32, 1 + scaled, column) if shifted else zero
            self.sums |= {(row, column): Variable(first) for row in range(len(self.rows))}

    def multiply(self, depth: Vec, ahead: Rows | None, unroll: bool) -> None:
        itemsize = self.b[0].dtype.itemsize
        lines = -(-self.columns.stop * self.micro.word * itemsize // CACHE_LINE)

        def step(k: Vec, prefetches: int) -> None:
            if ahead is not None:
                for line in range(prefetches):
                    prefetch(ahead[0] + ahead[1] * line / lines + k * ahead[1])
            self._step(k * self.a[2], self.b[0] + k * self.b[1])

        # The usual case takes fewer instructions. That counts when a core's other thread has half of the issue slots.
        pairs = integer(depth.b, 0)
        if unroll:
            pairs = depth >> 1 if ahead is None else select(ahead[1] * 2 * itemsize <= CACHE_LINE, depth >> 1, 0)
            with repeat(pairs) as pair:
                step(pair * 2, prefetches=1)
                step(pair * 2 + 1, prefetches=0)
        with repeat(depth - pairs * 2) as k:
            step(pairs * 2 + k, prefetches=lines)

    def _step(self, along: Vec, panel: Pointer) -> None:
        micro, lanes, word = self.micro, self.lanes, self.micro.word
        dtype = self.a[0].dtype if micro is FMA else micro.right
        stored = {column: load(panel + column * word, lanes * word) for column in self.columns}
        right = {column: cast(tile, dtype, along.b.module.native_half) for column, tile in stored.items()}
        for row, start in enumerate(self.rows):
            left = load(start + along if micro is FMA else (start + along).retyped(INT32), 1).splat(lanes)
            for column in self.columns:
                total = self.sums[row, column]
                if micro is FMA:
                    total.set(_multiply_add(left, right[column], total.get()))
                else:
                    total.set(add_products(micro, total.get(), [left], [right[column]]))

    def finish(self, c: Rows, add: Vec, scaled: bool) -> None:
        """What `c` holds is added last, so that a deep product is a sum of short sums, which drifts far less."""
        with add.b.if_else(add.scalar) as sides:
            for side, adding in zip(sides, (True, False), strict=True):
                with side:
                    for (row, column), total in sorted(self.sums.items()):
                        place, value = c[0] + c[1] * row + column, total.get()
                        if scaled:
                            value = value.convert(FLOAT32) * self._header(FLOAT32, 1, column)
                            scale = load(self.rows[row].retyped(FLOAT32) + -1, 1)
                            store(place, fma(value, scale, load(place, self.lanes)) if adding else value * scale)
                        else:
                            store(place, value + load(place, self.lanes) if adding else value)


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
