"""The micro-kernel that every anchor shares, and the transposition that feeds it.

A matrix is a tuple: a pointer, the stride between rows and, if it may not be 1, the stride between columns.
The left operand of `dot` may have a table of the rows' offsets in place of their stride.
"""

import operator
from collections.abc import Callable, Iterator

from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.tile.amx import dot_on_tiles
from graphkiln.backends.cpu.tile.arithmetic import cast
from graphkiln.backends.cpu.tile.memory import element, first, load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.sums import Ahead, BlockSums, PairedSums, Rows, Strided, Sums, row_of
from graphkiln.backends.cpu.tile.vec import I64, Pointer, Variable, Vec, fma, repeat, select
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.plan.target import CACHE_LINE

STREAMED_COLUMNS = 4  # Of a tile of `dot_transposed`.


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
    asymmetric: int = 0,
    run: int = 1,
    ahead: Ahead | None = None,
    shifts: tuple[Pointer, Vec, Vec] | None = None,
) -> None:
    """`c[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns]`, on top of what `c` holds if `add` is true.

    `micro` is a row of the table. The depth counts runs of its words, and `a` and `b` are one block; see `Arithmetic`.
    Meanwhile `depth` rows of `ahead` are prefetched. Each row count has its own loop, so a short tile wastes nothing.
    `shifts` are a table, its length and a step. It then sums a product for each entry: of `a` moved by the entry, and
    of `b` moved down by another step.
    """
    row = TABLE[micro]
    if row.on_tiles:
        dot_on_tiles(row, c, a, b, rows, depth, lanes, add, bool(scaled), bool(asymmetric), ahead)
        return
    vectors = range(0, columns, lanes)

    def multiply(tile: Sums, sums: Rows, count: int) -> None:
        tile.start(sums[0], bool(scaled), bool(asymmetric))
        if shifts is None:
            tile.multiply(depth, run, ahead, unroll=count >= max_rows - 1 > 2)
        else:
            with repeat(shifts[1]) as piece:
                tile.multiply(depth, run, None, count == max_rows, element(shifts[0], piece), piece * shifts[2])
        if tile.micro.saturates:
            tile.add_outliers()
        tile.finish(sums, add, bool(scaled), bool(asymmetric))

    if row.paired and row.sums == FLOAT32:
        # Pairing would make a NaN of an infinity. A row that has one is multiplied plainly, from the same operands.
        finite = _own_terms_are_finite(a, rows)
        with repeat(select(finite, 0, rows)) as number:
            alone = (row_of(a, number), number.full(0), a[2])
            with rows.b.if_else(_own_terms_are_finite(alone, number.full(1)).scalar) as sides:
                for side, way in zip(sides, (PairedSums, Sums), strict=True):
                    with side:
                        multiply(way(row, alone, b, 1, vectors), (c[0] + c[1] * number, c[1]), 1)
        rows = select(finite, rows, 0)
    kind = PairedSums if row.paired else BlockSums if row.shape[0] == 2 else Sums
    for count in for_each_height(rows, max_rows):
        multiply(kind(row, a, b, count, vectors), c, count)


def _own_terms_are_finite(a: Strided, rows: Vec) -> Vec:
    total = Variable(zeros(a[0], 1))
    with repeat(rows) as row:
        total.set(total.get() + load(row_of(a, row) + -2, 1))
    return abs(total.get()) < float("inf")


def for_each_height(rows: Vec, most: int) -> Iterator[int]:
    """A switch on `rows`. The code that is emitted while a count is current is that case's."""
    builder = rows.b
    done = builder.append_basic_block("done")
    switch = builder.switch(rows.scalar, done)
    for count in range(1, most + 1):
        block = builder.append_basic_block(f"rows{count}")
        switch.add_case(I64(count), block)
        builder.position_at_end(block)
        yield count
        builder.branch(done)
    builder.position_at_end(done)


def transpose(target: Rows, source: Rows, rows: Vec, columns: Vec, lanes: int, whole: int = 0) -> None:
    """By squares of `lanes`. It reads only `rows` by `columns`, but fills whole squares of `target`.

    With `whole`, the columns are a multiple of the lanes. A source of a storage type is widened.
    """
    with repeat((rows + (lanes - 1)) / lanes) as down, repeat((columns + (lanes - 1)) / lanes) as across:
        row0, column0 = down * lanes, across * lanes
        starts = [source[0] + source[1] * select(row0 + row < rows, row0 + row, row0) for row in range(lanes)]
        mask, half = None if whole else first(columns - column0, lanes), rows.b.module.native_half
        tiles = [cast(load(start + column0, lanes, mask), target[0].dtype, half) for start in starts]
        for row, tile in enumerate(transposed(tiles)):
            store(target[0] + (target[1] * (column0 + row) + row0), tile)


def transposed(tiles: list[Vec]) -> list[Vec]:
    """Zips transpose the small squares within each 128 bits, which then trade places. Each is one instruction."""
    lanes = len(tiles)
    side = min(lanes, 16 // tiles[0].dtype.itemsize)
    half = side // 2
    zips = [[n // side * side + n % side // 2 + part + n % 2 * lanes for n in range(lanes)] for part in (0, half)]
    upper = [row for row in range(lanes) if row % side < half]
    for _ in range(side.bit_length() - 1):
        tiles = [tiles[row].shuffle(order, tiles[row + half]) for row in upper for order in zips]
    while side < lanes:
        even, odd = _traded(lanes, side)
        tiles = [tiles[row & ~side].shuffle(odd if row & side else even, tiles[row | side]) for row in range(lanes)]
        side *= 2
    return tiles


def _traded(lanes: int, side: int) -> tuple[list[int], list[int]]:
    """Of two tiles in runs of `side` lanes: the even runs of both in turn, and the odd ones."""
    even = [n - side + lanes if n & side else n for n in range(lanes)]
    odd = [n + lanes if n & side else n + side for n in range(lanes)]
    return even, odd


# For a few rows, the right operand is read where it lies: to pack it would take longer than to use it.


def thin_dot(
    c: Rows, a: tuple[Pointer, Vec, Vec], b: Rows, rows: Vec, depth: Vec, columns: Vec, width: int, add: int
) -> None:
    """`c[:rows, :columns] = a @ b`, or with `add` on top of it, by tiles of `width`. `c` needs room for whole ones."""
    with repeat((columns + (width - 1)) / width) as tile, repeat(rows) as row:
        total, start = Variable(zeros(c[0], width)), tile * width
        with repeat(depth) as k:
            right = load(b[0] + (b[1] * k + start), width, columns - start)
            total.set(fma(right, load(a[0] + (a[1] * row + a[2] * k), 1), total.get()))
        place = c[0] + (c[1] * row + start)
        store(place, total.get() + load(place, width) if add else total.get())


def thin_dot_transposed(c: Rows, a: Rows, b: Rows, rows: Vec, depth: Vec, columns: Vec, lanes: int) -> None:
    """`c[:rows, :columns] = a @ b.T`, where `lanes` divides the depth. `c` needs room for whole tiles."""
    with repeat((columns + (lanes - 1)) / lanes) as tile, repeat(rows) as row:
        start, totals = tile * lanes, [Variable(zeros(c[0], lanes)) for _ in range(lanes)]
        lines = [b[0] + b[1] * select(start + n < columns, start + n, start) for n in range(lanes)]
        with repeat(depth / lanes) as k:
            left = load(a[0] + (a[1] * row + k * lanes), lanes)
            for line, total in zip(lines, totals, strict=True):
                total.set(fma(load(line + k * lanes, lanes), left, total.get()))
        store(c[0] + (c[1] * row + start), fold_lanes([total.get() for total in totals], operator.add))


def dot_transposed(c: Rows, a: Rows, b: Rows, rows: Vec, depth: Vec, columns: Vec, max_rows: int, lanes: int) -> None:
    """`c[:rows, :columns] = a @ b.T`, with the lanes along the depth. `c` needs room for whole tiles.

    A few rows of `b` stay in the cache while all of `a` passes by, and the rows after them are prefetched.
    """
    width = STREAMED_COLUMNS
    tiles = (rows + (max_rows - 1)) / max_rows
    height, steps = rows / tiles, depth / lanes
    taller, share = rows - height * tiles, (tiles + (width * lanes - 1)) / tiles
    with repeat((columns + (width - 1)) / width) as group, repeat(tiles) as tile:
        column0, row0 = group * width, tile * height + select(tile < taller, tile, taller)
        right = [b[0] + b[1] * select(column0 + n < columns, column0 + n, column0) for n in range(width)]
        ahead = b[0] + (b[1] * (column0 + 2 * width) + tile * steps * share)
        for count in for_each_height(select(tile < taller, height + 1, height), max_rows):
            left = [a[0] + a[1] * (row0 + row) for row in range(count)]
            totals = [Variable(zeros(c[0], lanes)) for _ in range(count * width)]
            with repeat(steps) as step:
                lines = -(-width * lanes * b[0].dtype.itemsize // CACHE_LINE)
                for line in range(lines):
                    prefetch(ahead + (step * share + share * line / lines))
                _add_outer_products(totals, left, right, step * lanes, lanes)
            with rows.b.if_then((steps * lanes < depth).scalar):
                _add_outer_products(totals, left, right, steps * lanes, lanes, first(depth - steps * lanes, lanes))
            _store_lane_sums((c[0] + (c[1] * row0 + column0), c[1]), [total.get() for total in totals], width)


def _add_outer_products(
    totals: list[Variable], left: list[Pointer], right: list[Pointer], k: Vec, lanes: int, mask: Vec | None = None
) -> None:
    rows = [load(start + k, lanes, mask) for start in left]
    for column, start in enumerate(right):
        weights = load(start + k, lanes, mask)
        for row, total in zip(rows, totals[column :: len(right)], strict=True):
            total.set(fma(row, weights, total.get()))


def _store_lane_sums(c: Rows, tiles: list[Vec], width: int) -> None:
    """Stores the sum of each tile's lanes. The tiles are those of a matrix of `width` columns, in C order."""
    lanes = tiles[0].lanes
    run = min(width, lanes)
    for start in range(0, len(tiles), lanes):
        some = tiles[start : start + lanes]
        sums = fold_lanes(some + [zeros(c[0], lanes)] * (lanes - len(some)), operator.add)
        for lane in range(0, len(some), run):
            row, column = divmod(start + lane, width)
            store(c[0] + (c[1] * row + column), sums.shuffle(range(lane, lane + run)))


def fold_lanes(tiles: list[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Lane `n` of the result combines the lanes of tile `n`. There are as many tiles as lanes."""
    lanes = len(tiles)
    while len(tiles) > 1:
        side = len(tiles) // 2
        even, odd = _traded(lanes, side)
        pairs = zip(tiles[:side], tiles[side:], strict=True)
        tiles = [combine(x.shuffle(even, y), x.shuffle(odd, y)) for x, y in pairs]
    return tiles[0]
