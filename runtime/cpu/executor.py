"""Runs a plan that is all on the CPU."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.plan import Place, Program, abi
from graphkiln.ir.signature import check_feeds, symbol_binder
from graphkiln.runtime.cpu.frame import Code, Frame
from graphkiln.runtime.executor import Executable, Executor, Trace
from graphkiln.runtime.held import Lengths, Values
from graphkiln.runtime.memory import HOST_MEMORY, address, new_output, new_state
from graphkiln.runtime.segments import explained, run_later_segments

_READY = 0x101  # NumPy's flags for C order and alignment.


Port = tuple[str, int, DType]  # An input's or output's name, frame slot and dtype.


class CpuExecutable(Executable):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program, HOST_MEMORY)
        self.code, self.sizes_of = Code(program, threads), symbol_binder(self.specs)
        self.input_ports, self.state_ports = (self._ports(self.plan.placed(p)) for p in (Place.INPUT, Place.STATE))
        self.output_ports = [self._ports(segment.outputs) for segment in self.plan.segments]
        self.appends = any(state.axis >= 0 for state in self.plan.states)  # Then each run has new lengths.
        self.next_states = {abi.VALUES + number for number in self.plan.placed(Place.NEXT_STATE)}

    def _ports(self, numbers: Iterable[int]) -> list[Port]:
        return [(self.plan.buffers[n].name, abi.VALUES + n, self.plan.buffers[n].dtype) for n in numbers]

    def executor(self) -> "CpuExecutor":
        return CpuExecutor(self, Frame(self.code))


class _Binding(NamedTuple):
    """What a segment is set up for."""

    values: list[int]  # Of the symbols that it depends on.
    outputs: list[tuple[Port, Lengths]]
    next_states: list[tuple[Port, Lengths]]
    start: int
    stop: int


class CpuExecutor(Executor):
    executable: CpuExecutable

    def __init__(self, executable: CpuExecutable, frame: Frame) -> None:
        super().__init__(executable)
        self._frame, self._words = frame, frame.words
        self._no_outputs: dict[str, Any] = dict.fromkeys(spec.name for spec in executable.outputs)
        self._shapes: object = None  # Of the inputs and the state for which the first segment is bound.
        self._first_sizes = Sizes({})  # What those give the symbols.
        self._bindings: dict[int, _Binding] = {}  # By segment.
        self._inputs: list[Array] = []  # Kept while native code may read them.

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if self.executable.defaults:
            feeds = self.executable.with_defaults(feeds)
        try:
            shapes = self._take_ready(feeds) or self._take_any(feeds)
            if self.plan.states:
                return self._run_with_state(shapes)
            if shapes != self._shapes:
                self._shapes = None
                self._bind_first(self.executable.sizes_of(shapes))
                self._shapes = shapes
            return self._run_segments({})
        finally:
            self._inputs.clear()

    def _run_with_state(self, shapes: list[Lengths]) -> dict[str, Any]:
        keeper, state, words = self.executable.keeper, self.state, self._words
        self._before, words[abi.STEP] = None, 0
        keeper.make_room(state, shapes, self._inputs.__getitem__)
        if self._shapes is None or (shapes, self._shapes_of(state)) != self._shapes:
            self._shapes = None
            state, sizes = keeper.prepare(state, shapes)
            self._bind_first(sizes)
            if not self.executable.appends:
                self._shapes = shapes, self._shapes_of(state)
        for name, slot, _ in self.executable.state_ports:
            words[slot] = address(state[name].array)
        self._written, self._before = state, self.state
        next_states: dict[str, Array] = {}
        outputs = self._run_segments(next_states)
        self.state = keeper.advance(state, next_states, self._frame.sizes)
        return outputs

    def _shapes_of(self, state: Values) -> list[object]:
        return [(held := state.get(each.name)) and (held.shape, held.array.shape) for each in self.plan.states]

    def _run_segments(self, next_states: dict[str, Array]) -> dict[str, Any]:
        outputs = self._no_outputs.copy()
        self._frame.sizes = self._first_sizes
        self._run_segment(self._bindings[0], outputs, next_states)
        if len(self.plan.segments) > 1:

            def run(number: int, symbols: dict[str, int]) -> None:
                self._run_segment(self._bind(number, symbols), outputs, next_states)

            self._frame.sizes = run_later_segments(self.plan, self._first_sizes, run, self._frame.integer)
        return outputs

    def _run_segment(self, binding: _Binding, outputs: dict[str, Any], next_states: dict[str, Array]) -> None:
        for (name, slot, dtype), shape in binding.outputs:
            outputs[name] = output = new_output(name, shape, dtype)
            self._words[slot] = address(output)
        for (name, slot, dtype), shape in binding.next_states:
            next_states[name] = spare = self._spare(name, shape, dtype)
            self._words[slot] = address(spare)
        self._frame.run(binding.start, binding.stop)

    def _spare(self, name: str, shape: Lengths, dtype: DType) -> Array:
        """A buffer for a state's next value. Its last two take turns, as memory takes longer to get than to fill."""
        present = self._written[name].array
        for array in self._spares.get(name, ()):
            if array is not present and array.shape == shape:
                return array
        array = new_state(name, shape, dtype)
        self._spares[name] = [array, present]
        return array

    def trace(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        self._frame.trace(times := np.zeros((1 + self._frame.code.threads, len(self.plan.steps), 2), np.int64))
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

    def _sizes(self) -> Sizes:
        return self._frame.sizes

    def _steps_begun(self) -> int:
        return self._words[abi.STEP] + self._words[abi.POSTED]

    def _take_ready(self, feeds: Mapping[str, Any]) -> list[Lengths] | None:
        """The fast path, for arrays that kernels can read as they are. Returns their shapes."""
        ports, shapes = self.executable.input_ports, []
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

    def _take_any(self, feeds: Mapping[str, Any]) -> list[Lengths]:
        self._inputs = check_feeds(self.executable.specs, feeds)[0]
        for (_, slot, _), array in zip(self.executable.input_ports, self._inputs, strict=True):
            self._words[slot] = address(array)
        return [array.shape for array in self._inputs]

    def _bind_first(self, sizes: Sizes) -> None:
        self._first_sizes = sizes
        self._bind(0, sizes.symbols)

    def _bind(self, number: int, symbols: Mapping[str, int]) -> _Binding:
        """A segment stays bound for as long as the symbols that it depends on keep their values."""
        self._frame.sizes = sizes = Sizes(symbols)
        values = [symbols[name] for name in self._frame.code.sizing(number).symbols]
        if (binding := self._bindings.get(number)) and binding.values == values:
            return binding
        self._bindings.pop(number, None)  # First, since binding may stop half way.
        try:
            shapes = self._frame.bind(number, sizes)
        except GraphkilnError as error:
            raise explained(error, self.plan, symbols) from None
        steps = self.plan.segments[number].steps
        binding = _Binding(values, [], [], steps.start, steps.stop)
        for port, shape in zip(self.executable.output_ports[number], shapes, strict=True):
            (binding.next_states if port[1] in self.executable.next_states else binding.outputs).append((port, shape))
        self._bindings[number] = binding
        return binding
