"""What a runner needs of a device: a program that is loaded, and the working memory for a run of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol, Variable
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Place, Plan, Program
from graphkiln.ir.signature import as_input, default_feeds, shape_of
from graphkiln.runtime.held import Memory, Values
from graphkiln.runtime.state import StateKeeper

Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class Trace:
    """When each step of one run started and ended, in nanoseconds. Both are 0 where nothing ran."""

    plan: Plan
    sizes: Sizes
    times: Array  # [track, step, 2]. Track 0 is for whole steps; each CPU thread's share follows, and then the GPU's.

    @property
    def steps(self) -> Array:
        return self.times[0]  # type: ignore[no-any-return]

    @property
    def tracks(self) -> dict[str, Array]:
        threads = self.times[1:-1] if self.plan.on_gpu else self.times[1:]
        gpu = {"gpu": self.times[-1]} if self.plan.on_gpu else {}
        return gpu | {f"thread {worker}": spans for worker, spans in enumerate(threads)}


class Executable(ABC):
    """A program that is loaded on a device: what all the runners of one model share.

    `inputs` and `outputs` are as a caller sees them who leaves the optional inputs out. `specs` has those too.
    """

    def __init__(self, program: Program, memory: Memory) -> None:
        self.plan = plan = program.plan
        self.specs, self.defaults = plan.specs(Place.INPUT), default_feeds(plan.defaults)
        self.keeper = StateKeeper(program, memory)
        self.inputs = tuple(spec for spec in self.specs if spec.name not in self.defaults)
        lengths: dict[Variable, Dim] = {
            symbol: len(self.defaults[spec.name])
            for spec in self.specs
            if spec.name in self.defaults and isinstance(symbol := dims.as_atom(spec.shape[0]), Symbol)
        }
        self.outputs = tuple(
            replace(spec, shape=tuple(dims.substitute(dim, lengths) for dim in spec.shape))
            for spec in plan.specs(Place.OUTPUT)
        )

    @abstractmethod
    def executor(self) -> "Executor": ...

    def with_defaults(self, feeds: Feeds) -> Feeds:
        return {**self.defaults, **feeds} if self.defaults and isinstance(feeds, Mapping) else feeds


class Executor(ABC):
    """The working memory for one run at a time.

    A run replaces `state`. Until the next one, or a `commit`, it can be rolled back, however it has ended.
    """

    def __init__(self, executable: Executable) -> None:
        self.executable, self.plan = executable, executable.plan
        self.state: Values = {}
        self._before: Values | None = None  # The state before the run that is not committed,
        self._written: Values = {}  # and the buffers that it was given.
        self._spares: dict[str, list[Array]] = {}  # Buffers on the host that a state has had, and may have again.

    @abstractmethod
    def run(self, feeds: Feeds) -> dict[str, Any]: ...

    @abstractmethod
    def trace(self, feeds: Feeds) -> tuple[dict[str, Any], Trace]:
        """`run`, with each step timed."""

    @abstractmethod
    def time(self, run: Callable[[], object]) -> float:
        """The milliseconds that a call takes, by the device's clock."""

    @abstractmethod
    def read(self, first: int, last: int) -> Array:
        """A copy of the bytes from the start of one arena buffer to the end of another, on the same device."""

    @abstractmethod
    def _sizes(self) -> Sizes:
        """All that the last run came to know."""

    @abstractmethod
    def _steps_begun(self) -> int: ...

    def value(self, number: int) -> Array:
        """A copy of an arena buffer, in its type and shape."""
        buffer = self.plan.buffers[number]
        return self.read(number, number).view(buffer.dtype).reshape(self._sizes().shape(buffer.shape))

    def restart(self, state: Values) -> None:
        """Takes another state, and frees the memory that served the last."""
        self.state = state
        self._spares.clear()

    def commit(self) -> None:
        self._before, self._written = None, {}

    def roll_back(self) -> None:
        while self._before is not None:
            with suppress(KeyboardInterrupt):  # People press it twice.
                self.executable.keeper.undo(self._written, self._steps_begun(), self.value)
                self.state = self._before
                self.commit()

    def repeats(self, count: int) -> Iterator[int]:
        """For a loop of runs that each start from the present state."""
        for number in range(count):
            yield number
            self.roll_back()

    def start_from(self, state: Values, feeds: Feeds) -> None:
        """Takes a state, with all the memory that a run on these feeds would otherwise add to it."""
        feeds = self.executable.with_defaults(feeds)
        shapes = [shape_of(spec, feeds[spec.name]) for spec in self.executable.specs]
        self.executable.keeper.make_room(state, shapes, partial(self._input_on_host, feeds))
        self.state = self.executable.keeper.prepare(state, shapes)[0]

    def _input_on_host(self, feeds: Feeds, number: int) -> Array:
        spec = self.executable.specs[number]
        return as_input(spec, feeds[spec.name])
