"""Plans: all that the runtime needs to run a model, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dims.carried import CarriedLength
from graphkiln.ir.dims.guards import Guard
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.signature import Default, TensorSpec
from graphkiln.ir.skipping import Skipped
from graphkiln.ir.streaming import NO_STREAM, Streaming

ALIGNMENT = 64
RANDOM_STATE = "graphkiln.random"  # The uint64 that random ops draw from. Each run adds 1 to it.
JOURNAL = "graphkiln.journal"  # How the names start of the buffers that can undo a scatter into a state.
SUMMARY = ("n_finite", "n_nan", "n_zero", "min", "max", "sum", "squares")  # A watched value's float64 figures.


class Place(Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    STATE = "state"
    NEXT_STATE = "next state"  # Takes the place of the state of the same name, after a run that succeeds.
    ARENA = "arena"
    CELL = "cell"  # Of a carried value whose shape changes. It has a block of its own, which grows: see `Room`.
    KEPT = "kept"  # In the arena, but never overwritten, so that a scope can read it after the run.
    SUMMARY = "summary"  # Kept too. A device's summaries lie one after another.


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: Shape
    place: Place
    on_gpu: bool

    @cached_property
    def nbytes(self) -> Dim:
        return dims.product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class State:
    """How a state gets from one run to the next. Its buffers have its name; one that no step uses has none."""

    name: str
    dtype: DType
    shape: Shape  # Of what it holds. These lengths give symbols their values, as those of an input do.
    initial: Shape
    following: Shape  # After a run.
    bound: bool = False  # It was an input, starts as zeros, and starts again after a stream's flush.
    replaced: Dim = 1  # This is 0 in a run that leaves its next state unwritten.
    axis: int = -1  # Along this one, its buffer has spare room into which a run appends,
    room: Dim = 0  # and this much will do.
    keep: int = -1  # If it is not negative, only this many of the last positions are ever read.
    journal: tuple[str, ...] = ()  # The buffers with the indices of a scatter into it, and last with what was there.
    journal_axis: int = 0
    table: str = ""  # Of a pool. These three are described in `ir/spans.py`.
    placed_by: tuple[str, ...] = ()
    count: Dim = 0


@dataclass(frozen=True)
class Check:
    """What to report when a kernel meets an index that is out of range."""

    origin: str
    length: Dim


@dataclass(frozen=True)
class Description:
    key: str  # See `kernel.key`.
    op: str  # The anchor, or else what the source model calls the step's main node.
    origins: tuple[str, ...]  # The source model's nodes that were fused into the step.
    shape: Shape
    flops: Dim
    nbytes: Dim  # Read and written, each once.
    origin: str = ""  # Of the node that does most of the work.
    gathers: bool = False  # It loads lanes one by one.
    recomputes: bool = False


@dataclass(frozen=True)
class Launch:
    """One that has no tasks at some shape is skipped, which is how a step chooses between kernels."""

    kernel: str
    on_gpu: bool
    buffers: tuple[int, ...]  # Positions in `Plan.buffers`. The last one is written.
    lengths: Shape
    tasks: Dim
    work: Dim
    scratch_bytes: Dim
    checks: tuple[Check, ...]
    about: Description
    finest_cut: Dim = 1  # Each task may be cut in up to this many, which changes no result. See `abi.CUT`.
    reach: Dim = 0  # A bound on the indices of a GPU kernel whose lengths are 32-bit.


@dataclass(frozen=True)
class Transfer:
    """A copy between the host and the GPU."""

    buffers: tuple[int, ...]  # From, and to.


@dataclass(frozen=True)
class Repeat:
    """The end of a loop. The steps from `first` up to this one run `count` times; for 0, they have no tasks."""

    first: int
    count: Dim
    buffers: tuple[int, ...] = ()  # An int64 flag, if there is one: the loop also ends when that is 0.
    lengths: tuple[CarriedLength, ...] = ()


Step: TypeAlias = Launch | Transfer | Repeat


@dataclass(frozen=True)
class Length:
    """A symbol that is computed from data. Once the steps before `step` have run, `buffer` holds its value."""

    symbol: str
    buffer: int
    step: int
    origin: str


@dataclass(frozen=True)
class Room:
    """A cell must be this large before `step` writes it. When it grows, it keeps what it holds."""

    buffer: int
    step: int
    nbytes: Dim


@dataclass(frozen=True)
class LoopStart:
    """A loop in which lengths change is run by the host, segment by segment."""

    repeat: Repeat
    body: range  # Of segments.
    inner_symbols: tuple[str, ...]


@dataclass(frozen=True)
class LoopEnd:
    repeat: Repeat
    body: range


Boundary: TypeAlias = Length | LoopStart | LoopEnd


def _symbols_from(boundary: Boundary) -> list[str]:
    if isinstance(boundary, Length):
        return [boundary.symbol]
    return [each.symbol if isinstance(boundary, LoopStart) else each.final for each in boundary.repeat.lengths]


@dataclass(frozen=True)
class Slot:
    """A buffer's part of its arena. At any sizes, it starts where the highest of those below it ends."""

    buffer: int
    first_step: int
    last_step: int
    below: tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """The steps from one place where symbols get values to the next, and all that can be sized when they start.

    Each has an arena of its own on each device, so a later length never moves a value that is already computed.
    """

    steps: range
    guards: list[Guard]
    slots: list[Slot]
    outputs: list[int]  # Next states too.
    rooms: list[Room]
    ends_with: Boundary | None


@dataclass(frozen=True)
class Plan:
    name: str
    n_nodes: int
    n_leafs: int
    guards: tuple[Guard, ...]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    slots: tuple[Slot, ...]  # Each comes after those below it.
    lengths: tuple[Length, ...] = ()
    states: tuple[State, ...] = ()
    streaming: Streaming = NO_STREAM
    defaults: tuple[Default, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    padding_is_read: str = ""  # Why no batch is packed, if none is.
    rooms: tuple[Room, ...] = ()

    def segment_of(self, *sizes: Dim) -> int:
        """The first segment in which these are known."""
        return max((self._known_from.get(v.name, 0) for dim in sizes for v in dims.variables(dim)), default=0)

    @property
    def computed_symbols(self) -> list[str]:
        return list(self._known_from)

    @cached_property
    def _known_from(self) -> dict[str, int]:
        return {name: number for number, (_, end) in enumerate(self._boundaries, 1) for name in _symbols_from(end)}

    @cached_property
    def _boundaries(self) -> list[tuple[int, Boundary]]:
        """In order, each with the step that it comes before."""
        loops = {
            number: step
            for number, step in enumerate(self.steps)
            if isinstance(step, Repeat) and (step.lengths or any(step.first < n.step <= number for n in self.lengths))
        }
        edges = [step for number, repeat in loops.items() for step in (repeat.first, number)]
        # At one step, a length comes before the edge of a loop.
        order = sorted([*((n.step, 0, place) for place, n in enumerate(self.lengths)), *((n, 1, 0) for n in edges)])
        found: dict[int, Boundary] = {at: self.lengths[place] for at, (_, edge, place) in enumerate(order) if not edge}
        for number, repeat in loops.items():  # Inner loops come first.
            start, end = order.index((repeat.first, 1, 0)), order.index((number, 1, 0))
            body = range(start + 1, end + 1)
            inner = (name for at in range(start + 1, end) for name in _symbols_from(found[at]))
            found[start] = LoopStart(repeat, body, (*(length.symbol for length in repeat.lengths), *inner))
            found[end] = LoopEnd(repeat, body)
        return [(step, found[at]) for at, (step, _, _) in enumerate(order)]

    @cached_property
    def segments(self) -> list[Segment]:
        found: list[Segment] = []
        start = 0
        for stop, end in (*self._boundaries, (len(self.steps), None)):
            rooms = [room for room in self.rooms if start <= room.step < stop]
            found.append(Segment(range(start, stop), [], [], [], rooms, end))
            start = stop + 1 if isinstance(end, LoopEnd) else stop
        for guard in self.guards:
            found[self.segment_of(guard.left, guard.right)].guards.append(guard)
        for slot in self.slots:
            found[self.segment_of(self.buffers[slot.buffer].nbytes)].slots.append(slot)
        for number, buffer in (self.placed(Place.OUTPUT) | self.placed(Place.NEXT_STATE)).items():
            found[self.segment_of(*buffer.shape)].outputs.append(number)
        return found

    def unrolled(self, steps: range, sizes: Sizes) -> list[int]:
        """The launches and transfers among `steps`, in the order in which they run.

        Only the run can tell when a loop with a flag ends, so its `Repeat` stands for its body.
        """
        order: list[int] = []
        reached: dict[int, int] = {}
        for number in steps:
            reached[number] = len(order)
            if not isinstance(step := self.steps[number], Repeat):
                order.append(number)
            elif step.buffers:
                order[reached[step.first] :] = [number]
            else:
                order[reached[step.first] :] *= sizes(step.count)
        return order

    def placed(self, place: Place) -> dict[int, Buffer]:
        return {number: buffer for number, buffer in enumerate(self.buffers) if buffer.place is place}

    def specs(self, place: Place) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(buffer.name, buffer.dtype, buffer.shape) for buffer in self.placed(place).values())

    @property
    def on_gpu(self) -> bool:
        """Whether the model's own device is a GPU. The first buffer is always on that device."""
        return self.buffers[0].on_gpu

    def launches(self, on_gpu: bool | None = None) -> dict[int, Launch]:
        """By step. By default, those of both devices."""
        steps = enumerate(self.steps)
        return {n: step for n, step in steps if isinstance(step, Launch) and on_gpu in (None, step.on_gpu)}

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.kernel for step in self.launches().values()))

    @property
    def kernel_keys(self) -> list[str]:
        """What a tuning file calls its kernels."""
        return list(dict.fromkeys(step.about.key for step in self.launches().values()))

    def arena(self, on_gpu: bool) -> list[Slot]:
        return [slot for slot in self.slots if self.buffers[slot.buffer].on_gpu == on_gpu]


@dataclass(frozen=True)
class Program:
    """A plan with the bytes that it refers to."""

    plan: Plan
    data: Mapping[int, Array]  # Weights, and initial states that are not all zero, by buffer. Only their bytes matter.
    binaries: Mapping[str, bytes]  # By kernel name.
    snapshot: Array | None = None  # Of its graph, if it may give way and the model's source may go.


@dataclass(frozen=True)
class Watched:
    """Where an instrumented plan leaves a value."""

    value: int  # A buffer.
    summary: int
    steps: range  # Those that compute it.


def align(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def arena_layout(
    plan: Plan, sizes: Sizes, on_gpu: bool = False, segment: Segment | None = None
) -> tuple[dict[int, int], int]:
    """Each buffer's offset in a segment's arena, and the arena's length. By default, of all arenas end to end."""
    starts: dict[int, int] = {}
    ends: dict[int, int] = {}
    total = 0
    for each in [segment] if segment else plan.segments:
        for slot in each.slots:
            if (buffer := plan.buffers[slot.buffer]).on_gpu == on_gpu:
                starts[slot.buffer] = max((ends[below] for below in slot.below), default=total)
                # In a branch that is not taken, a length may be negative.
                ends[slot.buffer] = starts[slot.buffer] + align(max(sizes(buffer.nbytes), 0))
        total = max(ends.values(), default=0)
    return starts, total


def peak_live_bytes(plan: Plan, sizes: Sizes, on_gpu: bool = False) -> int:
    """The least that any arena could be."""
    change = [0] * (len(plan.steps) + 1)
    for slot in plan.arena(on_gpu):
        nbytes = sizes(plan.buffers[slot.buffer].nbytes)
        change[slot.first_step] += nbytes
        change[slot.last_step + 1] -= nbytes
    return max(accumulate(change))
