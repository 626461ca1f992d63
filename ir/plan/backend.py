"""The meeting point of the passes and a back end: the protocol between them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import Kernel
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import GpuTarget, Target
from graphkiln.ir.plan.tuning import Knobs

Schedule: TypeAlias = Hashable  # How a kernel runs. Only the back end that chose it can read it.


@dataclass(frozen=True)
class Emitted:
    """One launch of a kernel under a schedule. The dims are over the kernel's own symbols."""

    source: Source
    tasks: Dim
    work: Dim  # In multiply-adds or their equal. It decides whether other threads are worth calling.
    scratch_bytes: Dim  # For each CPU thread. On a GPU, for the launch, and it lasts until the kernel's next one.
    shared_bytes: Dim = 0  # Of a buffer that all the kernel's launches are passed, after its params.
    finest_cut: Dim = 1  # See `Launch`.
    reach: Dim = 0  # See `Launch`.
    arguments: Shape = ()  # Passed after the lengths, so that one source can serve several launches.


@dataclass(frozen=True)
class Capabilities:
    """What a back end can do. The passes ask this, and never which back end they work for."""

    has_device_memory: bool = False  # Its kernels read and write memory that is not the host's.
    multiplies_halves: bool = False  # Its anchors read float16 and bfloat16 as they are, and sum in float32.
    splits_reductions: bool = False  # Its kernels cut a long reduction into parts by themselves.
    shares_kernels: bool = False  # A kernel is no slower when its offsets, sizes and scalars are arguments.
    writes_views: bool = False  # It runs every kernel, so all the parts of a concat can be written into one buffer.
    stages_rows: bool = False  # Its matmuls can have a prologue.
    runs_chains: bool = False  # It has a cache in which the values inside a `Chain` can stay.
    convolves_planes: bool = False  # Its convs of few channels are as fast if their results are channels-first.
    favours_dense_weights: bool = False  # It has a faster product of float32 for those. See `Param.dense`.
    compresses: bool = False  # It finds where flags are true in one pass, which takes no sort.
    narrows_weights: bool = False  # It can pack weights of float32 in 16 bits. See `Param.narrow`.
    rounds_activations: bool = False  # It rounds to bytes what it multiplies by weights in a block format of integers.


PLAIN = Capabilities()


class Backend(Hashable, Protocol):
    codegen: ClassVar[str]  # The module that turns its sources into binaries.
    runtime_sources: ClassVar[tuple[Source, ...]]  # What the runtime needs of it besides a plan's kernels.

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def target(self) -> Target | GpuTarget: ...

    def refusal(self, node: Node) -> str | None:
        """Why this back end cannot compute a node, if it cannot."""

    def schedule(self, kernel: Kernel, knobs: Knobs) -> Schedule:
        """The heuristic's choice, but for what `knobs` overrides."""

    def emit(self, kernel: Kernel, schedule: Schedule) -> list[Emitted]: ...

    def pack(self, kernel: Kernel, schedule: Schedule, param: int, weight: Array) -> Array:
        """A packable parameter, in the layout that the emitted kernel reads."""

    def build(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        """Compiles to binaries, and yields them as they finish."""

    def disassemble(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        """Like `build`, but yields listings."""
