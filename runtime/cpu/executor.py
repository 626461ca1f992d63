"""Runs a plan that is all on the CPU."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import abi
from graphkiln.ir.dims import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.guards import check_guards
from graphkiln.ir.log import phase
from graphkiln.ir.plan import Place, Program
from graphkiln.ir.signature import check_feeds
from graphkiln.runtime.cpu.frame import Code, Frame
from graphkiln.runtime.memory import address, aligned_copy, new_output
from graphkiln.runtime.runner import Executable, Executor, Trace

_READY = 0x101  # NumPy's flags for C order and alignment.


class CpuExecutable(Executable):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program.plan)
        self.code = Code(program, threads)

    def executor(self) -> "CpuExecutor":
        return CpuExecutor(self, Frame(self.code))


@dataclass(frozen=True)
class _Binding:
    """What the frame is set up for. Each input and output has a name, a frame slot, a shape and a dtype."""

    inputs: list[tuple[str, int, tuple[int, ...], DType]]
    outputs: list[tuple[str, int, tuple[int, ...], DType]]


class CpuExecutor(Executor):
    def __init__(self, executable: CpuExecutable, frame: Frame) -> None:
        self._executable, self._frame, self._words = executable, frame, frame.words
        self.plan, self._steps = executable.plan, len(executable.plan.steps)
        self._binding: _Binding | None = None
        self._inputs: list[Array] = []  # Kept while native code may read them.
        self._state: dict[int, Array] = {}
        self.reset()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            binding = self._binding
            if binding is None or not self._take_ready(binding, feeds):
                binding = self._take_any(feeds)
            outputs = {}
            for name, slot, shape, dtype in binding.outputs:
                outputs[name] = output = new_output(name, shape, dtype)
                self._words[slot] = address(output)
            self._frame.run(0, self._steps)
        finally:
            self._inputs.clear()
        for current, following in self._executable.updates:
            self._keep({current: self._state[following], following: self._state[current]})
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
        return self._frame.read(first, last)

    def write(self, state: int, data: Array) -> None:
        self._keep({state: aligned_copy(data)})

    def reset(self) -> None:
        executable = self._executable
        initial = {number: executable.code.data[number] for number in executable.plan.placed(Place.STATE)}
        initial |= {following: initial[current] for current, following in executable.updates}
        self._keep({number: aligned_copy(array) for number, array in initial.items()})

    def _keep(self, state: dict[int, Array]) -> None:
        self._state |= state
        for number, array in state.items():
            self._words[abi.VALUES + number] = address(array)

    def _take_ready(self, binding: _Binding, feeds: Mapping[str, Any]) -> bool:
        """The fast path: the same shapes as last time, in arrays that kernels can read as they are."""
        if type(feeds) is not dict or len(feeds) != len(binding.inputs):
            return False
        for name, slot, shape, dtype in binding.inputs:
            x = feeds.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & _READY != _READY:
                return False
            self._words[slot] = address(x)
            self._inputs.append(x)
        return True

    def _take_any(self, feeds: Mapping[str, Any]) -> _Binding:
        self._inputs, sizes = check_feeds(self._executable.inputs, feeds)
        if self._binding is None or self._frame.sizes.symbols != sizes.symbols:
            self._binding = None  # If binding stops half way, the frame fits no shape.
            with phase("bind"):
                self._binding = self._bind(sizes)
        for (_, slot, _, _), array in zip(self._binding.inputs, self._inputs, strict=True):
            self._words[slot] = address(array)
        return self._binding

    def _bind(self, sizes: Sizes) -> _Binding:
        plan = self._executable.plan
        check_guards(plan.guards, sizes)
        self._frame.bind(sizes)
        inputs, outputs = (
            [(b.name, abi.VALUES + number, sizes.shape(b.shape), b.dtype) for number, b in plan.placed(place).items()]
            for place in (Place.INPUT, Place.OUTPUT)
        )
        return _Binding(inputs, outputs)
