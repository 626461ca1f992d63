"""Multiplies by the float16 keys and values of a cache, as int16.

Each key has a scale of its own for its row of either, so its codes do not depend on which other keys there are. Sums
of codes are exact. So a query gets the same bits from panels, which many queries share, as from the rows in place.

A word holds two values that are one vector apart along the depth. Otherwise the layouts are those of `Arithmetic`.
Each pass over a block prefetches `pace` elements of the next keys and values for each key of its own.
"""

import operator
from collections.abc import Callable, Iterator, Sequence

from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.schedules import MOST_THIN_ROWS
from graphkiln.backends.cpu.tile.arithmetic import cast, fold, larger, minimum
from graphkiln.backends.cpu.tile.instructions import add_products, split
from graphkiln.backends.cpu.tile.matrix import fold_lanes, for_each_height, transposed
from graphkiln.backends.cpu.tile.memory import load, prefetch, store, zeros
from graphkiln.backends.cpu.tile.rounding import codes_of
from graphkiln.backends.cpu.tile.sums import Rows
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, repeat
from graphkiln.ir.dtypes import FLOAT32, INT16, INT32

_LARGEST_CODE = 10_000  # Of a key or a value. It leaves the other operand about as many steps.
_SUM_OF_CODES = 210_000  # Of the magnitudes in a row of that operand, so that no product passes 2**31.

Scales = tuple[Pointer, Pointer]  # Each key's scale, and its inverse.
Ahead = tuple[Pointer, Pointer]  # The next keys and values. Memory gives more from two places at once than from one.


def find_scales(scales: Scales, source: Rows, keys: Vec, ahead: Ahead, pace: int, depth: int, lanes: int) -> None:
    """From the greatest magnitude in each row. As bits, a NaN is beyond any number."""

    def larger_halves(x: Vec, y: Vec) -> Vec:
        return split(larger(split(x, INT16), split(y, INT16)), INT32)

    with repeat(_words(keys, lanes) * 2 / lanes) as group:
        key0 = group * lanes
        rows = _rows(source, [key0 + n for n in range(lanes)], keys)
        peaks = [Variable(zeros(scales[0].retyped(INT32), lanes)) for _ in rows]
        for k, whole in _steps(keys, depth, lanes):
            for peak, row in zip(peaks, rows, strict=True):
                halves = load(row + k, 2 * lanes) if whole else load(row + k, lanes).shuffle([*range(lanes)] * 2)
                peak.set(larger_halves(peak.get(), split(halves, INT32) & 0x7FFF7FFF))
        both = fold_lanes([peak.get() for peak in peaks], larger_halves)
        greatest = larger(both & 0xFFFF, both >> 16).convert(INT16).bits_as(source[0].dtype)
        scale = cast(greatest, FLOAT32, keys.b.module.native_half) * (1 / _LARGEST_CODE)
        store(scales[0] + key0, scale)
        store(scales[1] + key0, scale.full(1) / scale)
        _prefetch(ahead, key0 * pace, lanes * pace)


def round_queries(target: Rows, source: Rows, rows: Vec, depth: int, lanes: int) -> None:
    def tiles(row: Vec) -> Iterator[tuple[Vec, Vec, Vec]]:
        start = source[0] + source[1] * row
        for k, whole in _steps(rows, depth, lanes):
            yield k, load(start + k, lanes), load(start + k + lanes, lanes) if whole else zeros(start, lanes)

    _round_left(target, rows, lanes, lambda row: ((k, abs(x), abs(y)) for k, x, y in tiles(row)), tiles)


def round_weights(target: Rows, source: Rows, scales: Pointer, rows: Vec, keys: Vec, lanes: int) -> None:
    """Each is first multiplied by the scale of its key's values, in place. Zeros must fill up a row's last step."""

    def tiles(row: Vec) -> Iterator[tuple[Vec, Vec, Vec]]:
        with repeat(_words(keys, lanes) / lanes) as step:
            k = step * (2 * lanes)
            start = source[0] + (source[1] * row + k)
            yield k, load(start, lanes), load(start + lanes, lanes)

    def scaled(row: Vec) -> Iterator[tuple[Vec, Vec, Vec]]:
        for k, x, y in tiles(row):
            low, high = x * load(scales + k, lanes), y * load(scales + (k + lanes), lanes)
            store(source[0] + (source[1] * row + k), low)
            store(source[0] + (source[1] * row + k + lanes), high)
            yield k, low, high

    _round_left(target, rows, lanes, scaled, tiles)


_Tiles = Callable[[Vec], Iterator[tuple[Vec, Vec, Vec]]]  # A loop along a row: a place, and the two vectors there.


def _round_left(target: Rows, rows: Vec, lanes: int, magnitudes: _Tiles, values: _Tiles) -> None:
    with repeat(rows) as row:
        header = (target[0] + target[1] * row).retyped(FLOAT32)
        peak, total = Variable(zeros(header, lanes)), Variable(zeros(header, lanes))
        for _, low, high in magnitudes(row):
            peak.set(larger(larger(low, high), peak.get()))
            total.set(total.get() + (low + high))
        by_peak, by_sum = fold(peak.get(), larger) * (1 / 32760), fold(total.get(), operator.add) * (1 / _SUM_OF_CODES)
        store(header + -1, scale := larger(by_peak, by_sum))  # The second has any NaN.
        store(header + -2, scale.full(1) / scale)
    with repeat(rows) as row:
        codes = target[0] + target[1] * row
        inverse = load(codes.retyped(FLOAT32) + -2, 1)
        for k, low, high in values(row):
            store((codes + k).retyped(INT32), _paired(codes_of(low, inverse), codes_of(high, inverse)))


def pack_keys(
    panels: Rows,
    scales: Scales,
    source: Rows,
    keys: Vec,
    ahead: Ahead,
    pace: int,
    depth: int,
    columns: int,
    lanes: int,
) -> None:
    """Each row of `source` becomes a column of a panel."""
    with repeat((keys + (lanes - 1)) / lanes) as group:
        key0, panel = group * lanes, group / (columns // lanes)
        start = (panels[0] + panels[1] * panel).retyped(INT32) + (key0 - panel * columns)
        store(start.retyped(FLOAT32) + -columns, load(scales[0] + key0, lanes))
        rows = _rows(source, [key0 + n for n in range(lanes)], keys)
        for k, whole in _steps(keys, depth, lanes):
            tiles = [_key_words(row + k, scales[1] + (key0 + n), whole, lanes) for n, row in enumerate(rows)]
            for word, tile in enumerate(transposed(tiles)):
                store(start + (k / 2 + word) * columns, tile)
            _prefetch_share(ahead, key0 * pace, lanes * pace, k, 2 * lanes, depth)


def pack_values(
    panels: Rows,
    scales: Scales,
    source: Rows,
    keys: Vec,
    ahead: Ahead,
    pace: int,
    depth: int,
    columns: int,
    lanes: int,
) -> None:
    """Each panel has some of the channels. Its own scales are 1, since those of the keys go to the weights."""
    places = {
        channel: (panels[0] + panels[1] * (channel // columns)).retyped(INT32) + channel % columns
        for channel in range(0, depth, lanes)
    }
    for place in places.values():
        store(place.retyped(FLOAT32) + -columns, zeros(scales[0], lanes).full(1))
    for word, words_at in _value_words(source, scales[1], keys, lanes):
        for channel, place in places.items():
            store(place + word * columns, words_at(channel))
        _prefetch(ahead, word * (2 * pace), 2 * pace)


def thin_scores(
    scores: Rows,
    queries: Rows,
    rows: Vec,
    scales: Scales,
    source: Rows,
    keys: Vec,
    ahead: Ahead,
    pace: int,
    depth: int,
    lanes: int,
    micro: int,
) -> None:
    """`dot` of a few queries and the keys in place. The lanes lie along the depth, and are added up at the end."""
    for height in for_each_height(rows, MOST_THIN_ROWS):
        count = lanes >> (height - 1).bit_length()  # Keys at a time, so that each sum gets a lane.
        left = [queries[0] + queries[1] * row for row in range(height)]
        with repeat((keys + (count - 1)) / count) as group:
            key0 = group * count
            right = _rows(source, [key0 + n for n in range(count)], keys)
            sums = [[Variable(zeros(scores[0].retyped(INT32), lanes)) for _ in right] for _ in left]
            for k, whole in _steps(keys, depth, lanes):
                codes = [load((start + k).retyped(INT32), lanes) for start in left]
                for n, start in enumerate(right):
                    words = _key_words(start + k, scales[1] + (key0 + n), whole, lanes)
                    for own, of_row in zip(codes, sums, strict=True):
                        of_row[n].set(add_products(TABLE[micro], of_row[n].get(), [own], [words]))
                _prefetch_share(ahead, key0 * pace, count * pace, k, 2 * lanes, depth)
            tiles = [each.get() for of_row in sums for each in of_row]
            totals = fold_lanes(tiles + [tiles[0].full(0)] * (lanes - len(tiles)), operator.add).convert(FLOAT32)
            for row, start in enumerate(left):
                products = totals.shuffle(range(row * count, (row + 1) * count)) * load(scales[0] + key0, count)
                store(scores[0] + (scores[1] * row + key0), products * load(start.retyped(FLOAT32) + -1, 1))


def thin_values(
    sums: Rows,
    weights: Rows,
    rows: Vec,
    scales: Scales,
    source: Rows,
    keys: Vec,
    ahead: Ahead,
    pace: int,
    depth: int,
    lanes: int,
    micro: int,
) -> None:
    """`dot` of a few rows of weights and the values in place, on top of `sums`, by strips of channels."""
    for height in for_each_height(rows, MOST_THIN_ROWS):
        vectors = max(n for n in range(1, lanes // height + 1) if depth // lanes % n == 0)
        strips, channels = depth // (vectors * lanes), range(0, vectors * lanes, lanes)
        left, share = [weights[0] + weights[1] * row for row in range(height)], -(-2 * pace // strips)
        with repeat(keys.full(strips)) as strip:
            first, words = strip * channels.stop, _words(keys, lanes)
            totals = [[Variable(zeros(sums[0].retyped(INT32), lanes)) for _ in channels] for _ in left]
            for word, words_at in _value_words((source[0] + first, source[1]), scales[1], keys, lanes):
                codes = [load(start.retyped(INT32) + word, 1).splat(lanes) for start in left]
                for n, channel in enumerate(channels):
                    right = words_at(channel)
                    for own, of_row in zip(codes, totals, strict=True):
                        of_row[n].set(add_products(TABLE[micro], of_row[n].get(), [own], [right]))
                _prefetch(ahead, (strip * words + word) * share, share)
            for row, (start, of_row) in enumerate(zip(left, totals, strict=True)):
                scale = load(start.retyped(FLOAT32) + -1, 1)
                for channel, total in zip(channels, of_row, strict=True):
                    place = sums[0] + (sums[1] * row + first + channel)
                    store(place, fma(total.get().convert(FLOAT32), scale, load(place, lanes)))


def _words(keys: Vec, lanes: int) -> Vec:
    """How many words hold something of these keys, in whole vectors."""
    return (keys + (2 * lanes - 1)) / (2 * lanes) * lanes


def _rows(source: Rows, numbers: Sequence[Vec], keys: Vec) -> list[Pointer]:
    """The last key stands in for any after it, which may not be there to read."""
    return [source[0] + source[1] * minimum(number, keys - 1) for number in numbers]


def _steps(like: Vec, depth: int, lanes: int) -> Iterator[tuple[Vec, bool]]:
    """A loop along rows, two vectors at a time. It yields a place, and whether the second vector is there."""
    with repeat(like.full(depth // (2 * lanes))) as step:
        yield step * (2 * lanes), True
    if depth % (2 * lanes):
        yield like.full(depth - lanes), False


def _prefetch(ahead: Ahead, start: Vec, count: int) -> None:
    for rows in ahead:
        prefetch(rows + start, count)


def _prefetch_share(ahead: Ahead, start: Vec, count: int, k: Vec, step: int, depth: int) -> None:
    """Of `count` elements, the share of one step along the depth."""
    share = -(-count // -(-depth // step))
    _prefetch(ahead, start + k / step * share, share)


def _codes(start: Pointer, inverse: Vec, lanes: int) -> Vec:
    return codes_of(cast(load(start, lanes), FLOAT32, start.b.module.native_half), inverse)


def _paired(low: Vec, high: Vec) -> Vec:
    count = 2 * low.lanes
    order = [n + n % 2 * count for n in range(count)]
    return split(split(low, INT16).shuffle(order, split(high << 16, INT16)), INT32)


def _key_words(start: Pointer, inverse: Pointer, whole: bool, lanes: int) -> Vec:
    low = _codes(start, load(inverse, 1), lanes)
    return _paired(low, _codes(start + lanes, load(inverse, 1), lanes)) if whole else low & 0xFFFF


def _value_words(source: Rows, inverses: Pointer, keys: Vec, lanes: int) -> Iterator[tuple[Vec, Callable[[int], Vec]]]:
    """A loop over the pairs of keys that share a word. It yields the word's number, and a function of a channel."""
    last = source[1] * (keys - 1)
    with repeat(_words(keys, lanes) / lanes) as step, repeat(minimum(keys - step * 2 * lanes, keys.full(lanes))) as n:
        key = step * 2 * lanes + n
        low, high = source[0] + source[1] * key, source[0] + minimum(source[1] * (key + lanes), last)
        of_low, of_high = load(inverses + key, 1), load(inverses + (key + lanes), 1)
        yield step * lanes + n, lambda at: _paired(_codes(low + at, of_low, lanes), _codes(high + at, of_high, lanes))
