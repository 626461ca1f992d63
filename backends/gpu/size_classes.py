"""Shares an anchor's work out among enough programs to occupy a GPU, at whatever size a run turns out to have.

Each size class is a compiled kernel, so there are few. What else depends on the size is a formula that the host
evaluates: which class runs, and in how many parts it cuts each sum.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import typical

_MIN_STEPS_TO_CUT = 4  # A shorter sum is not worth the launch that joins its parts.
_ROWS_FOR_A_STEP = 32  # A part takes a step for each so many rows, or storing its sums would be most of its work.


@dataclass(frozen=True)
class Tile:
    """What one program takes."""

    rows: int  # Of a product, or queries, or parallel points.
    columns: int  # Of a product, or channels, or positions of a row.
    depth: int = 1  # Of a product's sum, in one step. In attention that is keys.
    warps: int = 4
    stages: int = 1  # Of the pipeline that loads ahead.


@dataclass(frozen=True)
class SizeClass:
    name: str
    tile: Tile
    applies: Dim  # 1 at the sizes at which it runs, and 0 at the others.
    parts: Dim  # Of each sum. Each part has programs of its own, and a further launch joins them.


@dataclass(frozen=True)
class TiledSchedule:
    classes: tuple[SizeClass, ...]  # At any size, exactly one applies.

    @property
    def parts(self) -> Dim:
        return sum((each.applies * each.parts for each in self.classes), 0)

    @property
    def tiles(self) -> list[Tile]:
        return [each.tile for each in self.classes]


@dataclass(frozen=True)
class Work:
    """A batch of matrices, each of whose elements is a sum over `taps` runs of `depth` terms."""

    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    multiprocessors: int
    most_parts: int
    taps: int = 1

    def tiles(self, tile: Tile) -> Dim:
        return self.batch * dims.ceil_div(self.rows, tile.rows) * dims.ceil_div(self.columns, tile.columns)

    def parts(self, tile: Tile) -> Dim:
        """The fewest that give each multiprocessor a program, as far as the sum is long enough."""
        tiles = self.tiles(tile)
        if tiles == 0 or _when_shortest(tiles) >= self.multiprocessors:
            return 1
        return dims.minimum((self.multiprocessors - 1) // tiles + 1, self._longest_cut(tile))

    def suits(self, tile: Tile) -> Dim:
        """1 where there are rows for more than half of the tile, and it can occupy the GPU."""
        programs = self.tiles(tile) * self._longest_cut(tile)
        suits = dims.is_at_least(self.rows, tile.rows // 2 + 1) * dims.is_at_least(programs, self.multiprocessors)
        return 1 if _when_shortest(suits) else suits

    def _longest_cut(self, tile: Tile) -> Dim:
        steps = self.taps * dims.ceil_div(self.depth, tile.depth)
        parts = steps // max(tile.rows // _ROWS_FOR_A_STEP, 1) * dims.is_at_least(steps, _MIN_STEPS_TO_CUT)
        return dims.minimum(dims.maximum(parts, 1), self.most_parts)

    def choices(self, ladder: list[Tile], tuned: Callable[[Tile, str], Tile]) -> dict[str, tuple[Tile, Dim]]:
        """Of tiles that get ever smaller: the first that suits, if that is known now, or else the two ends.

        `tuned` gets each with a prefix for its knobs. Each comes back by its name, with where it suits.
        """
        *larger, least = ladder
        for tile in (tile for tile in larger if self.suits(tile) != 0):
            tile, suits = tuned(tile, ""), self.suits(tile)
            return {"": (tile, 1)} if suits == 1 else {"": (tile, suits), "small": (tuned(least, "small_"), 1)}
        return {"": (tuned(least, ""), 1)}

    def schedule(self, choices: Mapping[str, tuple[Tile, Dim]]) -> TiledSchedule:
        """Each choice applies where it suits, and none before it does. The last must suit everywhere."""
        classes: list[SizeClass] = []
        left: Dim = 1
        for name, (tile, suits) in choices.items():
            if left * suits != 0:
                classes.append(SizeClass(name, tile, left * suits, self.parts(tile)))
            left *= 1 - suits
        return TiledSchedule(tuple(classes))


def _when_shortest(formula: Dim) -> int:
    """Work grows with the lengths, so what is not needed when they are all 1 is not compiled."""
    return typical(formula, 1)
