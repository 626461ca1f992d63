"""Runners, and what they need of a device."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory, out_of_memory
from graphkiln.base.forks import after_fork, fork_safe
from graphkiln.ir.dims.guards import check_length
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import INT64, Array
from graphkiln.ir.plan import RANDOM_STATE, Length, Place, Plan
from graphkiln.ir.signature import SharedLengthError

_SEED_SPACING = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples lie far apart.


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


class Executor(ABC):
    """The state and the working memory for one run at a time."""

    plan: Plan
    ending = False  # Whether the next run is the last of a stream.

    @abstractmethod
    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def trace(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        """`run`, with each step timed."""

    @abstractmethod
    def time(self, run: Callable[[], object]) -> float:
        """The milliseconds that a call takes, by the device's clock."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def read(self, first: int, last: int) -> Array:
        """A copy of the bytes from the start of one state or arena buffer to the end of another, on the same device."""

    @abstractmethod
    def write(self, state: int, data: Array) -> None: ...

    def completed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """With the inputs that the next run would feed by itself."""
        return feeds

    def last_feeds(self) -> Mapping[str, Any]:
        """For the run that ends a stream."""
        raise GraphkilnError("only a model that was compiled with `stream` on an input has anything to flush")

    def recover(self) -> None:  # noqa: B027 (a GPU's context does not survive a fork at all)
        """Forgets a run that will never end, and keeps the state from before it."""

    def measure(self, length: Length, sizes: Sizes, bind: Callable[[Sizes], object]) -> None:
        """Binds the next segment, with the length that the last one has computed."""
        value = check_length(length.origin, int(self.read(length.buffer, length.buffer).view(INT64)[0]))
        try:
            bind(Sizes({**sizes.symbols, length.symbol: value}))
        except GraphkilnError as error:
            raise GraphkilnError(
                f"{error} ({length.symbol} is computed from them, by node {length.origin!r})"
            ) from None

    def state(self) -> dict[str, Array]:
        return {b.name: self.read(number, number) for number, b in self.plan.placed(Place.STATE).items()}

    def repeats(self, count: int) -> Iterator[int]:
        """For a loop of runs that each start from the present state."""
        state = self.state()
        for number in range(count):
            if state:
                self.set_state(state)
            yield number

    def set_state(self, state: Mapping[str, Array]) -> None:
        for number, buffer in self.plan.placed(Place.STATE).items():
            if buffer.name in state:
                self.write(number, state[buffer.name])


class Forwarding(Executor):
    """An executor that changes what goes into the runs of another, which has the memory."""

    def __init__(self, inner: Executor) -> None:
        self._inner, self.plan = inner, inner.plan

    def time(self, run: Callable[[], object]) -> float:
        return self._inner.time(run)

    def reset(self) -> None:
        self._inner.reset()

    def read(self, first: int, last: int) -> Array:
        return self._inner.read(first, last)

    def write(self, state: int, data: Array) -> None:
        self._inner.write(state, data)

    def recover(self) -> None:
        self._inner.recover()


class Executable(ABC):
    """A program that is loaded on a device: what all the runners of one model share."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.inputs, self.outputs = plan.specs(Place.INPUT), plan.specs(Place.OUTPUT)
        current = {buffer.name: number for number, buffer in plan.placed(Place.STATE).items()}
        # The pairs of buffers that trade places after a run.
        self.updates = [(current[buffer.name], number) for number, buffer in plan.placed(Place.NEXT_STATE).items()]

    @abstractmethod
    def executor(self) -> Executor: ...


# Runs feeds that do not fit an executor's plan on another, from that executor's state, and leaves the new state there.
Detour = Callable[[SharedLengthError, Executor, Mapping[str, Any]], dict[str, Any]]
Observer = Callable[["Runner", Trace], None]  # Called after each run, while the runner is still locked.


class Runner:
    """Runs a model with state and working memory of its own. Get one from `Model.runner`."""

    def __init__(
        self,
        executor: Executor,
        observers: Sequence[Observer] = (),
        seed: int = 0,
        sibling: "Callable[[], Runner] | None" = None,
    ) -> None:
        self._sibling = sibling  # Makes another of the same model and seed.
        self._detour: Detour | None = None
        self._executor: Executor | None = executor
        self._seeded = {RANDOM_STATE: np.array([seed * _SEED_SPACING % 2**64], np.uint64)} if seed else {}
        executor.set_state(self._seeded)
        self._observers = observers
        self._trace: Trace | None = None  # Of the last run, if it was observed and the arena still holds its values.
        self._lock = fork_safe(threading.RLock())  # A signal's handler runs on the thread that may hold it.
        self._running = False
        after_fork(self, Runner._recover)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays, in the order of the model's outputs. A run that fails leaves the state as it was."""
        with self._lock:
            executor = self._open()
            try:
                self._running, self._trace = True, None
                if not self._observers:
                    return executor.run(feeds)
                outputs, self._trace = executor.trace(feeds)
            except MemoryError as error:  # `needs_memory` would double the time of a small run.
                raise out_of_memory("run the model", error) from error
            except SharedLengthError as error:
                if self._detour is None:
                    raise
                return self._detour(error, executor, feeds)
            finally:
                self._running = False
            with needs_memory("observe a run"):
                for observer in self._observers:
                    observer(self, self._trace)
            return outputs

    def flush(self) -> dict[str, Any]:
        """Ends a stream, and returns the rest of its output. The next chunk starts a new one."""
        with self._lock:
            return self._run_last(self._open().last_feeds())

    def _run_last(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            executor = self._open()
            try:
                executor.ending = True
                return self.run(feeds)
            finally:
                executor.ending = False

    @needs_memory("fork the runner")
    def fork(self) -> "Runner":
        """Another runner, with a copy of this one's state."""
        state = self._state()
        assert self._sibling
        (other := self._sibling())._set_state(state)
        return other

    @needs_memory("reset the model's state")
    def reset(self) -> None:
        """Puts the state back to its initial value, and starts the random numbers again."""
        with self._lock:
            self._open().reset()
            self._open().set_state(self._seeded)

    def __reduce__(self) -> NoReturn:
        raise GraphkilnError("a Runner cannot be pickled or copied; use `fork()`, or do that to its model")

    def _switch(self, executable: Executable | None, observers: Sequence[Observer] = ()) -> None:
        """Carries on with another plan of the same model, once any run in progress has ended. None closes it."""
        with self._lock:
            executor = executable.executor() if executable else None
            if executor:
                executor.set_state(self._open().state())
            self._executor, self._observers, self._trace = executor, observers, None
            if not executor:  # They hold weights.
                self._sibling = self._detour = None

    def _recover(self) -> None:
        """In a forked child, which lacks the thread that may have been using this runner."""
        if self._running:
            self._running = False
            if self._executor:
                self._executor.recover()

    def _state(self) -> dict[str, Array]:
        with self._lock:
            return self._open().state()

    def _set_state(self, state: Mapping[str, Array]) -> None:
        with self._lock:
            self._open().set_state(state)

    def _open(self) -> Executor:
        if self._executor is None:
            raise GraphkilnError("the model is closed")
        if self._running:
            raise GraphkilnError("a signal's handler has interrupted a run, so it can only close the model, or raise")
        return self._executor
