"""Runs a plan that is all on the CPU."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.log import phase
from graphkiln.ir.dims.guards import check_guards
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.plan import Length, Place, Program, abi
from graphkiln.ir.signature import check_feeds
from graphkiln.runtime.cpu.frame import Code, Frame
from graphkiln.runtime.memory import address, aligned_copy, allocate, new_output
from graphkiln.runtime.runner import Executable, Executor, Trace

_READY = 0x101  # NumPy's flags for C order and alignment.


class CpuExecutable(Executable):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program.plan)
        self.code = Code(program, threads)

    def executor(self) -> "CpuExecutor":
        return CpuExecutor(self, Frame(self.code))


Port = tuple[str, int, tuple[int, ...], DType]  # An input's or output's name, frame slot, shape and dtype.


class _Binding(NamedTuple):
    """What a segment is set up for."""

    sizes: Sizes
    outputs: list[Port]
    start: int
    stop: int
    ends_with: Length | None


class CpuExecutor(Executor):
    def __init__(self, executable: CpuExecutable, frame: Frame) -> None:
        self._executable = executable
        self.plan, self._steps = executable.plan, len(executable.plan.steps)
        self._no_outputs: dict[str, Any] = dict.fromkeys(spec.name for spec in executable.outputs)
        self._state: dict[int, Array] = {}
        self._start_on(frame)
        self.reset()

    def _start_on(self, frame: Frame) -> None:
        self._frame, self._words = frame, frame.words
        self._ports: list[Port] = []
        self._bindings: list[_Binding] = []  # Of the leading segments. Each holds for as long as its sizes do.
        self._inputs: list[Array] = []  # Kept while native code may read them.
        self._state_moved = True  # Since the frame was last given its addresses.

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if self._state_moved:
            self._locate_state()
        try:
            if not self._bindings or not self._take_ready(feeds):
                self._take_any(feeds)
            outputs = self._no_outputs.copy()
            for number, (sizes, ports, start, stop, length) in enumerate(self._bindings):  # It grows as lengths arrive.
                for name, slot, shape, dtype in ports:
                    outputs[name] = output = new_output(name, shape, dtype)
                    self._words[slot] = address(output)
                self._frame.run(start, stop)
                if length:
                    self.measure(length, sizes, partial(self._bind, number + 1))
        finally:
            self._inputs.clear()
        if updates := self._executable.updates:
            self._keep({a: self._state[b] for pair in updates for a, b in (pair, pair[::-1])})
        return outputs

    def trace(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        self._frame.trace(times := np.zeros((1 + self._frame.code.threads, self._steps, 2), np.int64))
        try:
            return self.run(feeds), Trace(self.plan, self._frame.sizes, times)
        finally:
            self._frame.trace(None)

    def time(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    def read(self, first: int, last: int) -> Array:
        if self._state_moved:
            self._locate_state()
        return self._frame.read(first, last)

    def write(self, state: int, data: Array) -> None:
        self._keep({state: aligned_copy(data)})

    def reset(self) -> None:
        executable = self._executable
        sources = {number: number for number in self.plan.placed(Place.STATE)}
        for number, source in (sources | {following: current for current, following in executable.updates}).items():
            initial, nbytes = executable.code.data.get(source), Sizes({})(self.plan.buffers[number].nbytes)
            self._keep({number: allocate(nbytes) if initial is None else aligned_copy(initial)})

    def recover(self) -> None:
        self._start_on(Frame(self._executable.code))

    def _keep(self, state: dict[int, Array]) -> None:
        """All of it or none, wherever Ctrl-C or a fork falls."""
        self._state_moved = True
        self._state |= state

    def _locate_state(self) -> None:
        for number, array in self._state.items():
            self._words[abi.VALUES + number] = address(array)
        self._state_moved = False

    def _take_ready(self, feeds: Mapping[str, Any]) -> bool:
        """The fast path: the same shapes as last time, in arrays that kernels can read as they are."""
        if type(feeds) is not dict or len(feeds) != len(self._ports):
            return False
        for name, slot, shape, dtype in self._ports:
            x = feeds.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & _READY != _READY:
                return False
            self._words[slot] = address(x)
            self._inputs.append(x)
        return True

    def _take_any(self, feeds: Mapping[str, Any]) -> None:
        self._inputs, sizes = check_feeds(self._executable.inputs, feeds)
        self._ports = self._ports_of(self.plan.placed(Place.INPUT), sizes)
        self._bind(0, sizes)
        for (_, slot, _, _), array in zip(self._ports, self._inputs, strict=True):
            self._words[slot] = address(array)

    def _bind(self, number: int, sizes: Sizes) -> None:
        if number < len(self._bindings) and self._bindings[number].sizes.symbols == sizes.symbols:
            return
        del self._bindings[number:]  # First, since binding may stop half way.
        segment = self.plan.segments[number]
        with phase("bind"):
            check_guards(segment.guards, sizes)
            self._frame.bind(number, sizes)
        outputs, steps = self._ports_of(segment.outputs, sizes), segment.steps
        self._bindings.append(_Binding(sizes, outputs, steps.start, steps.stop, segment.ends_with))

    def _ports_of(self, numbers: Iterable[int], sizes: Sizes) -> list[Port]:
        buffers = ((number, self.plan.buffers[number]) for number in numbers)
        return [(b.name, abi.VALUES + number, sizes.shape(b.shape), b.dtype) for number, b in buffers]
