"""Runs a plan that is all on the CPU."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.log import phase
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.plan import Length, Place, Program, abi
from graphkiln.ir.signature import check_feeds, symbol_binder
from graphkiln.runtime.cpu.frame import Code, Frame
from graphkiln.runtime.memory import address, aligned_copy, allocate, new_output
from graphkiln.runtime.runner import Executable, Executor, Trace

_READY = 0x101  # NumPy's flags for C order and alignment.


Port = tuple[str, int, DType]  # An input's or output's name, frame slot and dtype.


class CpuExecutable(Executable):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program.plan)
        self.code, self.sizes_of = Code(program, threads), symbol_binder(self.inputs)
        self.input_ports = self._ports(self.plan.placed(Place.INPUT))
        self.output_ports = [self._ports(segment.outputs) for segment in self.plan.segments]

    def _ports(self, numbers: Iterable[int]) -> list[Port]:
        return [(self.plan.buffers[n].name, abi.VALUES + n, self.plan.buffers[n].dtype) for n in numbers]

    def executor(self) -> "CpuExecutor":
        return CpuExecutor(self, Frame(self.code))


class _Binding(NamedTuple):
    """What a segment is set up for."""

    sizes: Sizes
    outputs: list[tuple[Port, tuple[int, ...]]]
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
        self._shapes: list[tuple[int, ...]] | None = None  # Of the inputs for which the first segment is bound.
        self._bindings: list[_Binding] = []  # Of the leading segments. Each holds for as long as its sizes do.
        self._inputs: list[Array] = []  # Kept while native code may read them.
        self._state_moved = True  # Since the frame was last given its addresses.

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if self._state_moved:
            self._locate_state()
        try:
            shapes = self._take_ready(feeds) or self._take_any(feeds)
            if shapes != self._shapes or not self._bindings:
                self._shapes = None
                self._bind(0, self._executable.sizes_of(shapes))
                self._shapes = shapes
            outputs = self._no_outputs.copy()
            for number, (sizes, ports, start, stop, length) in enumerate(self._bindings):  # It grows as lengths arrive.
                for (name, slot, dtype), shape in ports:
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

    def _take_ready(self, feeds: Mapping[str, Any]) -> list[tuple[int, ...]] | None:
        """The fast path, for arrays that kernels can read as they are. Returns their shapes."""
        ports, shapes = self._executable.input_ports, []
        if type(feeds) is not dict or len(feeds) != len(ports):
            return None
        for name, slot, dtype in ports:
            x = feeds.get(name)
            if type(x) is not np.ndarray or x.dtype != dtype or x.flags.num & _READY != _READY:
                return None
            self._words[slot] = address(x)
            self._inputs.append(x)
            shapes.append(x.shape)
        return shapes

    def _take_any(self, feeds: Mapping[str, Any]) -> list[tuple[int, ...]]:
        self._inputs = check_feeds(self._executable.inputs, feeds)[0]
        for (_, slot, _), array in zip(self._executable.input_ports, self._inputs, strict=True):
            self._words[slot] = address(array)
        return [array.shape for array in self._inputs]

    def _bind(self, number: int, sizes: Sizes) -> None:
        if number < len(self._bindings) and self._bindings[number].sizes.symbols == sizes.symbols:
            return
        del self._bindings[number:]  # First, since binding may stop half way.
        with phase("bind"):
            shapes = self._frame.bind(number, sizes)
        segment, outputs = self.plan.segments[number], zip(self._executable.output_ports[number], shapes, strict=True)
        self._bindings.append(
            _Binding(sizes, list(outputs), segment.steps.start, segment.steps.stop, segment.ends_with)
        )
