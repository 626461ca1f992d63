"""How each kind of kernel runs on a CPU."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from graphkiln.backends.cpu.micro_kernels import Arithmetic, MicroKernel
from graphkiln.ir.dims import Axis, Dim

MAX_ADDRESSED_ROWS = 8  # Of a tile whose rows each need a register for their address.
MOST_THIN_ROWS = 4  # Up to this many queries round a cache's rows as they read them, and pack no panels.


@dataclass(frozen=True)
class LoopSchedule:
    """How a map-reduce, a scan, a scatter or a sort runs."""

    vector: Axis | None  # The axis that is laid across the lanes of a tile.
    lanes: int
    grain: int  # Elements in a task, roughly.


@dataclass(frozen=True)
class SortSchedule:
    lanes: int  # Of a pass over the row.
    register_lanes: int  # The keys that one register holds.
    grain: int


@dataclass(frozen=True)
class TransposedSchedule:
    """A map that reads along another axis than it writes. It goes by blocks of `rows` of that, and `columns`."""

    across: Axis
    rows: int
    columns: int
    lanes: int
    grain: int


@dataclass(frozen=True)
class InterleavedSchedule:
    """A map whose last axis is too short for the lanes."""

    lanes: int
    grain: int


@dataclass(frozen=True)
class SlidingSchedule:
    """A reduction over a window that slides along the last axis."""

    lanes: int
    grain: int


@dataclass(frozen=True)
class ColumnSchedule:
    """A reduction down long rows of memory. A task takes so many `columns`, and reads so many `rows` at a time."""

    rows: int
    columns: int
    lanes: int
    grain: int


@dataclass(frozen=True)
class Tile:
    """The block of a matrix product that is held in registers."""

    rows: int
    columns: int
    lanes: int  # Of one register. It divides `columns`.


@dataclass(frozen=True)
class MatmulSchedule:
    """A task is `block_rows` rows of `panels` panels of `tile.columns` columns."""

    tile: Tile
    block_rows: int
    arithmetic: Arithmetic
    streamed_rows: int = 0  # Up to this many rows read a right operand that is not packed where it lies.
    streamed_tile_rows: int = 0
    widened_rows: int = 0  # If given, a task with this many rows widens its weights of 16 bits once for all.
    panels: int = 1  # More only if the weights are packed, and a task's stay in the first-level cache.

    @property
    def width(self) -> int:
        return self.panels * self.tile.columns


@dataclass(frozen=True)
class TiledAxis:
    """Positions of one of a conv's axes, `step` apart, taken `outputs` to a tile and `tiles` to a block."""

    axis: int
    length: Dim
    step: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    outputs: int = 1  # More than 1 under Winograd's transform,
    segments: int = 1  # which takes the taps in this many parts.
    tiles: int = 1

    @property
    def segment_taps(self) -> int:
        return -(-self.taps // self.segments)

    def span(self, tiles: Dim) -> Dim:
        """How many input positions this many tiles read."""
        return (tiles * self.outputs - 1) * self.stride + (self.segments * self.segment_taps - 1) * self.dilation + 1


def line_of(tiling: Sequence[TiledAxis]) -> TiledAxis:
    """The tiled axis that is dense in a staged block: the first of the last axis."""
    return max(tiling, key=lambda tiled: tiled.axis)


@dataclass(frozen=True)
class ConvSchedule:
    """A task is one block of positions, for `panels` panels of `tile.columns` filters."""

    tile: Tile
    tiling: tuple[TiledAxis, ...]
    panels: int
    arithmetic: Arithmetic
    points: int  # Of Winograd's transform along each axis that has taps, or 0 for the direct method,
    run: int  # which takes this many neighbouring taps in one product.
    thin: bool = False  # A task's weights fit the first-level cache, so the sums stay in registers for all taps.


@dataclass(frozen=True)
class DepthwiseSchedule:
    """A task is one block of positions, for `width` channels."""

    tiling: tuple[TiledAxis, ...]
    width: int
    lanes: int
    outputs: int  # Neighbours along the line, whose sums are in registers at once.
    run: int  # Neighbouring taps, whose weights are.
    in_place: bool  # The input is read where it lies, and not staged.
    micro: MicroKernel  # One on integers multiplies a word of bytes, each from another run of taps.


@dataclass(frozen=True)
class PlaneSchedule:
    """For a conv with a channels-first result. A block is some rows and columns, for some filters of one group."""

    tiling: tuple[TiledAxis, TiledAxis]
    lanes: int
    filters: int  # Of a tile.
    slots: int  # The vectors that a tile has for each filter: one above another, or in a signal side by side.
    run: int  # Taps, one above another, whose weights are in registers.


@dataclass(frozen=True)
class AttentionSchedule:
    """A task is `block_queries` queries of one head, which meet `block_keys` keys at a time."""

    tile: Tile
    block_queries: int
    block_keys: int
    micro: MicroKernel
    parts: int = 0  # For a cache: how many parts its blocks are dealt to. See `emit.cached_attention`.


@dataclass(frozen=True)
class ChainSchedule:
    """A task is one of an image's `bands`."""

    bands: int
    lanes: int
    stages: tuple[Hashable, ...]


def micro_kernels_of(schedule: object) -> list[MicroKernel]:
    match schedule:
        case MatmulSchedule() | ConvSchedule():
            return [row for row in (schedule.arithmetic.micro, schedule.arithmetic.streaming) if row]
        case AttentionSchedule() | DepthwiseSchedule():
            return [schedule.micro]
    return []
