"""The meeting point of the passes and a back end: schedules, generated source, and the protocol between them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import Kernel
from graphkiln.ir.target import GpuTarget, Target
from graphkiln.ir.tuning import Knobs


@dataclass(frozen=True)
class LoopSchedule:
    """How a map-reduce or a scan runs."""

    vector: Axis | None  # The axis that is laid across the lanes of a tile.
    lanes: int
    grain: int  # Elements in a task, roughly.


@dataclass(frozen=True)
class Tile:
    """The block of a matrix product that is held in registers."""

    rows: int
    columns: int
    lanes: int  # Of one register. It divides `columns`.


@dataclass(frozen=True)
class MatmulSchedule:
    """A task is `block_rows` rows of one panel of `tile.columns` columns, taken `block_depth` at a time."""

    tile: Tile
    block_rows: int
    block_depth: int


@dataclass(frozen=True)
class IntegerSchedule:
    """A product with integer weights. A task is `block_rows` rows of one panel, at the whole depth."""

    tile: Tile
    block_rows: int
    method: int  # Which instructions multiply bytes.


@dataclass(frozen=True)
class Cut:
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


def line_of(cuts: Sequence[Cut]) -> Cut:
    """The cut that is dense in a staged block: the first of the last axis."""
    return max(cuts, key=lambda cut: cut.axis)


@dataclass(frozen=True)
class ConvSchedule:
    """A task is one block of positions, for `panels` panels of `tile.columns` filters."""

    tile: Tile
    cuts: tuple[Cut, ...]
    panels: int
    block_depth: int
    points: int  # Of Winograd's transform along each axis that has taps, or 0 for the direct method,
    run: int  # which takes this many neighbouring taps in one product.


@dataclass(frozen=True)
class AttentionSchedule:
    """A task is `block_queries` queries of one head, which meet `block_keys` keys at a time."""

    tile: Tile
    block_queries: int
    block_keys: int


@dataclass(frozen=True)
class BlockSchedule:
    """How a kernel runs on a GPU: each program takes a block of `rows` by `columns`."""

    rows: int  # Parallel points, rows of a product, or queries.
    columns: int  # Positions of the row, columns of a product, or keys.
    depth: int = 0  # Of a product, in one step.
    warps: int = 4
    stages: int = 1  # Of the pipeline that loads ahead.
    channels: int = 0  # Of attention's values. Wider ones take several programs, which each compute the scores.


@dataclass(frozen=True)
class GpuMatmulSchedule:
    """A product of up to `thin_rows` rows has few blocks, so it takes smaller ones, and cuts its depth in `splits`."""

    tall: BlockSchedule
    thin: BlockSchedule
    thin_rows: int
    splits: int
    group: int  # Blocks are numbered down this many rows first, so that those running together share their operands.


Schedule = (
    LoopSchedule
    | MatmulSchedule
    | IntegerSchedule
    | ConvSchedule
    | AttentionSchedule
    | BlockSchedule
    | GpuMatmulSchedule
)


@dataclass(frozen=True)
class Source:
    """One generated function. Its name ends in a hash of the rest."""

    name: str
    text: str
    params: tuple[str, ...]  # A dtype's name for each buffer, then "length" for each symbol.
    warps: int = 0
    stages: int = 0


@dataclass(frozen=True)
class Lowered:
    """One launch of a kernel under a schedule. The dims are over the kernel's own symbols."""

    source: Source
    tasks: Dim
    work: Dim  # In multiply-adds or their equal. It decides whether other threads are worth calling.
    scratch_bytes: Dim  # For each CPU thread. On a GPU, for the launch, and it lasts until the kernel's next one.


class Backend(Hashable, Protocol):
    @property
    def target(self) -> Target | GpuTarget: ...

    def refusal(self, node: Node) -> str | None:
        """Why this back end cannot compute a node, if it cannot."""

    def schedule(self, kernel: Kernel, knobs: Knobs) -> Schedule:
        """The heuristic's choice, but for what `knobs` overrides."""

    def lower(self, kernel: Kernel, schedule: Schedule) -> list[Lowered]: ...

    def pack(self, kernel: Kernel, schedule: Schedule, weight: Array) -> Array:
        """A packable parameter, in the layout that the lowered kernel reads."""

    def build(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        """Compiles to binaries, and yields them as they finish."""

    def disassemble(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        """Like `build`, but yields listings."""
