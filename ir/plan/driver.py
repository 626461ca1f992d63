"""What the runtime needs of a GPU. NVIDIA's driver and the simulator both provide it."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

from graphkiln.ir.plan.source import Source

ALIGNMENT = 16  # Kernels are compiled for pointers that are multiples of this.
CHECK_WORDS = 2  # A kernel's `status` has these int64s for each check: whether it failed, and a bad index.
NARROW_REACH = 1 << 30  # 32 bits serve indices below this, with room for the lanes past an axis's end.


@dataclass(frozen=True)
class Image:
    """A kernel's binary."""

    name: str
    params: Sequence[str]  # As in `Source`.
    threads: int
    shared_bytes: int
    code: bytes  # A cubin, or source for the simulator.
    wide: Source | None = None  # If its lengths are 32-bit: the same kernel with 64, for shapes beyond their reach.

    @classmethod
    def of(cls, source: Source, threads: int, shared_bytes: int, code: bytes) -> "Image":
        wide = replace(source, params=tuple("length" if name == "length32" else name for name in source.params))
        return cls(source.name, source.params, threads, shared_bytes, code, None if wide == source else wide)

    def to_bytes(self) -> bytes:
        return json.dumps({**asdict(self), "code": None}).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> "Image":
        header, _, code = data.partition(b"\n")
        fields = json.loads(header)
        if wide := fields["wide"]:
            wide = Source(**{**wide, "params": tuple(wide["params"]), "calls": ()})
        return cls(**{**fields, "code": code, "wide": wide})


class Span(NamedTuple):
    address: int
    nbytes: int


@dataclass(frozen=True)
class Arguments:
    """A launch's arguments. Only the simulator, which checks every access, looks at the spans' lengths."""

    inputs: Sequence[Span]
    out: Span
    lengths: Sequence[int]
    scratch: Span
    status: Span

    def words(self) -> list[int]:
        """The kernel's parameters. A 32-bit one is read from the start of its word, which is the low half.

        Triton adds two pointers, to scratch memory that we never need.
        """
        buffers = (span.address for span in (*self.inputs, self.out))
        return [*buffers, *self.lengths, self.scratch.address, self.status.address, 0, 0]


class Driver(Protocol):
    """One device. Handles are opaque, and every call is made inside `active()`. Work on a stream happens in order."""

    arch: int
    multiprocessors: int
    dlpack_device: tuple[int, int]

    def active(self) -> AbstractContextManager[None]: ...

    def free_bytes(self) -> int:
        """An estimate. Where the GPU shares the host's memory, far more can often be allocated."""

    def allocate(self, nbytes: int) -> int | None:
        """None if there is not enough memory."""

    def free(self, address: int) -> None: ...
    def owns(self, address: int) -> bool:
        """Whether kernels on this device can use an address."""

    def create_stream(self) -> int: ...
    def destroy_stream(self, stream: int) -> None: ...
    def synchronize(self, stream: int | None) -> None:
        """Waits for a stream, or for all of them."""

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """The host's memory may change as soon as this returns."""

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """The host's memory is ready once the stream has been synchronised."""

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None: ...
    def clear(self, target: int, nbytes: int, stream: int) -> None: ...

    def load(self, image: Image) -> Any: ...
    def unload(self, function: Any) -> None: ...
    def launch(self, function: Any, programs: int, arguments: Arguments, stream: int) -> None: ...

    def capture(self, launches: Sequence[tuple[Any, int, Arguments]]) -> Any:
        """Records launches as a graph, without running them."""

    def replay(self, graph: Any, stream: int) -> None: ...
    def destroy_graph(self, graph: Any) -> None: ...

    def record(self, stream: int) -> Any:
        """An event at this point of the stream."""

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """Waits for the second event. Both are used up."""
