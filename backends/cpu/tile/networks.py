"""Pieces of Batcher's bitonic sorting network, each on eight vectors in registers. `native/keys.py` joins them.

Every comparison leaves the lesser key at the lower place. A stage is a mask, and compares each `place` with
`place ^ mask`. A merge starts with a *flip*, whose mask is all ones, and goes on with single bits, downward.
"""

from graphkiln.backends.cpu.tile.memory import load, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Vec, on_x86, select
from graphkiln.ir.dtypes import extremes, kind

VECTORS = 8  # With room to exchange them, they fit 16 registers.
_SEGMENT = 16  # Bytes of a register, within which shuffles are cheapest.

Places = tuple[int, ...]  # Of the keys in a vector's lanes.


class _Network:
    """Keys go to whichever lane is cheapest to reach. Only their places are followed, until they are stored."""

    def __init__(self, pointers: list[Pointer], lanes: int) -> None:
        self.pointers, self.lanes = pointers, lanes
        self.tiles = {self._places(number): load(pointer, lanes) for number, pointer in enumerate(pointers)}

    def _places(self, number: int) -> Places:
        return tuple(range(number * self.lanes, (number + 1) * self.lanes))

    def merge(self, size: int, least: int = 1, flips: bool = True) -> None:
        """The stages of a merge into runs of `size`, down to the one that compares keys `least` apart."""
        self._compare(size - 1 if flips else size // 2)
        while (size := size // 2) > least:
            self._compare(size // 2)

    def _compare(self, mask: int) -> None:
        holders = {place: places for places in self.tiles for place in places}
        tiles: dict[Places, Vec] = {}
        while self.tiles:
            own = min(self.tiles, key=min)
            other = holders[own[0] ^ mask]
            if other == own:  # It takes a second vector to fill the lanes of a comparison.
                other = min(self.tiles.keys() - {own}, key=min)
                left = self._lower_of(own, other, mask)
            else:
                left = own
            right = tuple(place ^ mask for place in left)
            x, y = self.tiles.pop(own), self.tiles.pop(other)
            sides = [x.shuffle([(*own, *other).index(place) for place in side], y) for side in (left, right)]
            tiles[tuple(map(min, left, right))], tiles[tuple(map(max, left, right))] = _in_order(*sides)
        self.tiles = tiles

    def _lower_of(self, own: Places, other: Places, mask: int) -> Places:
        """One of each pair of keys that two vectors have. If it can, each stays in its segment."""
        width = max(_SEGMENT // self.pointers[0].dtype.itemsize, 1)
        if own[0] ^ mask not in own[:width]:
            width = self.lanes
        segments = (places[start : start + width] for start in range(0, self.lanes, width) for places in (own, other))
        return tuple(place for part in segments for lane, place in enumerate(part) if place ^ mask in part[lane:])

    def store(self) -> None:
        for number, pointer in enumerate(self.pointers):
            wanted = self._places(number)
            sources = [places for places in self.tiles if not set(places).isdisjoint(wanted)]
            first, second = sources if len(sources) > 1 else sources * 2
            store(
                pointer, self.tiles[first].shuffle([(*first, *second).index(at) for at in wanted], self.tiles[second])
            )

    def store_in_any_lanes(self) -> None:
        for pointer, places in zip(self.pointers, sorted(self.tiles, key=min), strict=True):
            store(pointer, self.tiles[places])


def _in_order(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """No key is NaN, and either zero may come out for both."""
    if kind(x.dtype) == "f" and not on_x86(x.b):
        return x.intrinsic("minnum", y), x.intrinsic("maxnum", y)
    if kind(x.dtype) == "f":
        return select(x < y, x, y), select(x > y, x, y)
    return x.intrinsic("smin", y), x.intrinsic("smax", y)


def fill_with_greatest(keys: Pointer, lanes: int) -> None:
    store(keys, zeros(keys, lanes).full(extremes(keys.dtype)[1]))


def sort_block(keys: Pointer, lanes: int) -> None:
    network, size = _Network([keys + number * lanes for number in range(VECTORS)], lanes), 1
    while (size := 2 * size) <= VECTORS * lanes:
        network.merge(size)
    network.store()


def finish_block(keys: Pointer, lanes: int) -> None:
    """The last stages of a longer merge."""
    network = _Network([keys + number * lanes for number in range(VECTORS)], lanes)
    network.merge(VECTORS * lanes, flips=False)
    network.store()


def split_in_eighths(keys: Pointer, at: Vec, eighth: Vec, end: Vec, lanes: int, flips: int) -> None:
    """Three stages of a merge, on the vector that is `at` in each eighth of a run.

    The vector at `end` holds the greatest key, and stands for all that are past it. A flip leaves the lanes of the
    upper half reversed. That does no harm, since the reverse of a bitonic sequence is bitonic.
    """
    upper = eighth - lanes - at if flips else at
    starts = [eighth * number + (at if number < VECTORS // 2 else upper) for number in range(VECTORS)]
    network = _Network([keys + select(start < end, start, end) for start in starts], lanes)
    network.merge(VECTORS * lanes, least=lanes, flips=bool(flips))
    network.store_in_any_lanes()
