"""Runs a plan on a GPU: one stream, one arena, and a CUDA graph for each run of launches once it repeats."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.ir.dims.guards import check_guards
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dims.wording import input_lengths
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import Launch, Place, Program, Repeat, Segment, Transfer, abi, align, arena_layout
from graphkiln.ir.plan.driver import ALIGNMENT, CHECK_WORDS, Arguments, Driver, Span
from graphkiln.ir.signature import as_input, check_names, index_error
from graphkiln.runtime.cuda.arrays import Borrowed, DeviceMemory, borrow
from graphkiln.runtime.cuda.kernels import Compile, Kernels
from graphkiln.runtime.cuda.outputs import OutputPool
from graphkiln.runtime.cuda.resources import Block, Owned
from graphkiln.runtime.executor import Executable, Executor, Trace
from graphkiln.runtime.memory import address, new_output
from graphkiln.runtime.segments import explained, run_later_segments
from graphkiln.runtime.state import journal_steps

_MAX_GRAPHS = 32  # For each runner. A graph is for one shape, and one set of input, output and state addresses.


def _pack(sizes: Mapping[int, int], start: int = 0) -> tuple[dict[int, int], int]:
    """Offsets for buffers that lie one after another, and where they end."""
    *offsets, end = accumulate(map(align, sizes.values()), initial=start)
    return dict(zip(sizes, offsets, strict=True)), end


class CudaExecutable(Executable):
    def __init__(self, program: Program, driver: Driver, threads: int, compile: Compile) -> None:
        super().__init__(program, DeviceMemory(driver))
        plan = program.plan
        self.driver, self.launches, self.journals = driver, plan.launches(on_gpu=True), journal_steps(plan)
        self.host = None
        if plan.launches(on_gpu=False):
            from graphkiln.runtime.cpu.frame import Code

            self.host = Code(program, threads)

        self.checks = [check for launch in self.launches.values() for check in launch.checks]
        first_checks = accumulate((len(launch.checks) for launch in self.launches.values()), initial=0)
        self.first_check = dict(zip(self.launches, first_checks, strict=False))

        weights = (number for number, buffer in plan.placed(Place.WEIGHT).items() if buffer.on_gpu)
        data = {number: np.ascontiguousarray(program.data[number]) for number in weights}
        offsets, total = _pack({number: array.nbytes for number, array in data.items()})
        with driver.active():
            self._weights = Block(driver, total, "the model's weights")
            self.data = {number: self._weights.address + offset for number, offset in offsets.items()}
            for number, array in data.items():
                driver.upload(self.data[number], address(array), array.nbytes, 0)
            driver.synchronize(0)
            binaries = {launch.kernel: program.binaries[launch.kernel] for launch in self.launches.values()}
            self.kernels = Kernels(driver, binaries, compile)

    def executor(self) -> "CudaExecutor":
        with self.driver.active():
            return CudaExecutor(self)


@dataclass
class _Binding:
    """The device's memory for one segment, at one shape."""

    segment: Segment
    sizes: Sizes
    nbytes: dict[int, int]  # Of the buffers whose size is known by now.
    scratch: Span
    runs: list[list[int]]  # Of steps of one kind: launches on a device, journals, transfers, or loops with a flag.


class CudaExecutor(Executor):
    executable: CudaExecutable

    def __init__(self, executable: CudaExecutable) -> None:
        super().__init__(executable)
        self._driver = driver = executable.driver
        self._stream = Owned(driver, driver.create_stream(), driver.destroy_stream)
        self._bindings: dict[int, _Binding] = {}  # By segment.
        self._known = Sizes({})  # All that the present or the last run has come to know.
        # Of the weights, the cells, the arenas' buffers, and the places where host inputs and outputs are staged.
        self._addresses = dict(executable.data)
        self._cells: dict[int, Block] = {}
        self._arenas: dict[int, Block] = {}
        self._outputs = OutputPool(driver)
        self._graphs: OrderedDict[Hashable, Owned | None] = OrderedDict()  # None: seen once.
        self._timed: list[tuple[int, int, tuple[Any, Any]]] | None = None  # While tracing: step, time queued, events.
        self._frame = None
        if executable.host:
            from graphkiln.runtime.cpu.frame import Frame

            self._frame = Frame(executable.host)

        self._status = np.zeros((len(executable.checks), CHECK_WORDS), np.int64)
        self._status_words = Block(driver, self._status.nbytes, "the status of a run")
        self._begun = 0  # Steps, of the present run. A journal is whole before any later step counts.

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs stay on the device if any input came from there."""
        executable, driver, stream = self.executable, self._driver, self._stream.handle
        self._before, self._begun = None, 0
        feeds = executable.with_defaults(feeds)
        check_names(executable.specs, feeds)
        with driver.active():
            inputs = [borrow(driver, s, feeds[s.name], stream) for s in executable.specs]
            arrays = [x or as_input(s, feeds[s.name]) for s, x in zip(executable.specs, inputs, strict=True)]
            shapes = [array.shape for array in arrays]
            executable.keeper.make_room(self.state, shapes, partial(self._input_on_host, feeds))
            state, sizes = executable.keeper.prepare(self.state, shapes)
            first = self._bind(0, sizes.symbols)
            # The addresses that may differ from the last run's.
            moving = {number: state[name].array.address for name, number in executable.keeper.buffers.items()}
            outputs: dict[int, Any] = dict.fromkeys(self.plan.placed(Place.OUTPUT))
            self._written, self._before = state, self.state

            def run_segment(number: int, symbols: Mapping[str, int]) -> None:
                binding = self._bind(number, symbols) if number else first
                outputs.update(self._make_outputs(binding, moving, on_device=any(inputs)))
                self._run_steps(binding, moving, binding.runs)
                if binding.segment.ends_with:
                    self._raise_fault()

            try:
                self._take_inputs(first, moving, arrays)
                if self._status.size:
                    driver.clear(self._status_words.address, self._status.nbytes, stream)
                run_segment(0, sizes.symbols)
                self._known = run_later_segments(self.plan, sizes, run_segment, self._integer)
                for number, output in outputs.items():
                    if isinstance(output, np.ndarray):
                        driver.download(address(output), self._addresses[number], output.nbytes, stream)
                self._raise_fault()
            except BaseException:
                driver.synchronize(stream)  # What is queued may still use the inputs and the outputs.
                raise
        next_states = {buffer.name: outputs.pop(n) for n, buffer in self.plan.placed(Place.NEXT_STATE).items()}
        self.state = executable.keeper.advance(state, next_states, self._known)
        return {self.plan.buffers[number].name: output for number, output in outputs.items()}

    def trace(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        """Launches are made one by one, each between two events."""
        times = np.zeros((2 + (self._frame.code.threads if self._frame else 0), len(self.plan.steps), 2), np.int64)
        timed: list[tuple[int, int, tuple[Any, Any]]] = []
        try:
            self._timed = timed
            if self._frame:
                self._frame.trace(times)
            outputs = self.run(feeds)
        finally:
            self._timed, clock = None, 0
            if self._frame:
                self._frame.trace(None)
            with self._driver.active():
                for step, queued, events in timed:  # A step starts once it is queued and the one before it has ended.
                    start = max(queued, clock)
                    clock = start + round(self._driver.elapsed_ms(*events) * 1e6)
                    times[[0, -1], step] = start - np.diff(times[0, step]).item(), clock  # In a loop, spans add up.
        return outputs, Trace(self.plan, self._known, times)

    def time(self, run: Callable[[], object]) -> float:
        with self._driver.active():
            start = self._driver.record(self._stream.handle)
            try:
                run()
            finally:
                elapsed = self._driver.elapsed_ms(start, self._driver.record(self._stream.handle))
        return elapsed

    def read(self, first: int, last: int) -> Array:
        if self._frame and not self.plan.buffers[first].on_gpu:
            return self._frame.read(first, last)
        addresses, sizes = self._addresses, self._known
        start, end = addresses[first], addresses[last]
        data = np.empty(end - start + sizes(self.plan.buffers[last].nbytes), np.uint8)
        with self._driver.active():
            self._driver.download(address(data), start, len(data), self._stream.handle)
            self._driver.synchronize(self._stream.handle)
        return data

    def _input_on_host(self, feeds: Mapping[str, Any], number: int) -> Array:
        spec, driver, stream = self.executable.specs[number], self._driver, self._stream.handle
        with driver.active():
            if not (borrowed := borrow(driver, spec, feeds[spec.name], stream)):
                return super()._input_on_host(feeds, number)
            array = np.empty(borrowed.shape, spec.dtype)
            driver.download(address(array), borrowed.address, array.nbytes, stream)
            driver.synchronize(stream)
        return array

    def _integer(self, number: int) -> int:
        return int(self.read(number, number).view(np.int64)[0])

    def _sizes(self) -> Sizes:
        return self._known

    def _steps_begun(self) -> int:
        return self._begun

    @contextmanager
    def _timing(self, step: int) -> Iterator[None]:
        if self._timed is None:
            yield
            return
        queued, start = time.monotonic_ns(), self._driver.record(self._stream.handle)
        try:
            yield
        finally:
            self._timed.append((step, queued, (start, self._driver.record(self._stream.handle))))

    def _bind(self, number: int, symbols: Mapping[str, int]) -> _Binding:
        if number not in self._bindings or self._bindings[number].sizes.symbols != symbols:
            if not number:
                self._bindings.clear()
            self._bindings.pop(number, None)  # First, since binding may stop half way.
            try:
                self._bindings[number] = self._new_binding(number, Sizes(dict(symbols)))
            except GraphkilnError as error:
                raise explained(error, self.plan, symbols) from None
        self._known = self._bindings[number].sizes
        if self._frame:
            self._frame.sizes = self._known
        return self._bindings[number]

    def _new_binding(self, number: int, sizes: Sizes) -> _Binding:
        plan, segment, on_gpu = self.plan, self.plan.segments[number], self.executable.launches
        launches = [on_gpu[step] for step in segment.steps if step in on_gpu]
        check_guards(segment.guards, sizes)
        if any(sizes(launch.tasks) > abi.MAX_TASKS for launch in launches):
            raise GraphkilnError(f"the tensors are too large to run{input_lengths(sizes.symbols, sizes.symbols)}")
        self.executable.kernels.prepare(launches, sizes)
        if self._frame:
            self._frame.bind(number, sizes)
        for room in segment.rooms:
            self._make_room(room.buffer, sizes(room.nbytes))
        nbytes = {n: max(sizes(b.nbytes), 0) for n, b in enumerate(plan.buffers) if plan.segment_of(b.nbytes) <= number}
        offsets, end = arena_layout(plan, sizes, on_gpu=True, segment=segment)
        ports = [n for n in segment.outputs if plan.buffers[n].place is Place.OUTPUT]
        ports += () if number else plan.placed(Place.INPUT)
        staged, end = _pack({n: nbytes[n] for n in ports}, end)
        scratch_bytes = max((sizes(launch.scratch_bytes) for launch in launches), default=0)
        if number not in self._arenas or self._arenas[number].nbytes < end + scratch_bytes:
            self._arenas.pop(number, None)  # Free the old one first.
            self._graphs.clear()
            purpose = f"a run with {dict(sizes.symbols)}"
            self._arenas[number] = Block(self._driver, end + scratch_bytes, purpose, self._outputs.empty)
        log.debug("at %s, the GPU arena takes %d bytes", dict(sizes.symbols), end + scratch_bytes)
        base = self._arenas[number].address
        self._addresses |= {n: base + offset for n, offset in (offsets | staged).items()}
        return _Binding(segment, sizes, nbytes, Span(base + end, scratch_bytes), self._runs(segment.steps, sizes))

    def _make_room(self, number: int, nbytes: int) -> None:
        buffer, old = self.plan.buffers[number], self._cells.get(number)
        if not buffer.on_gpu:
            return
        if old is None or nbytes > old.nbytes:
            new = Block(self._driver, max(nbytes, 0), f"carried value {buffer.name!r}", self._outputs.empty)
            if old:
                self._driver.copy(new.address, old.address, old.nbytes, self._stream.handle)
                self._driver.synchronize(self._stream.handle)
            self._graphs.clear()
            self._cells[number] = new
        self._addresses[number] = self._cells[number].address

    def _runs(self, steps: range, sizes: Sizes) -> list[list[int]]:
        def kind(step: int) -> tuple[type, bool, bool]:
            return type(self.plan.steps[step]), step in self.executable.launches, step in self.executable.journals

        return [list(run) for _, run in groupby(self.plan.unrolled(steps, sizes), kind)]

    def _take_inputs(self, binding: _Binding, moving: dict[int, int], arrays: Sequence[Array | Borrowed]) -> None:
        for number, array in zip(self.plan.placed(Place.INPUT), arrays, strict=True):
            staging, nbytes = self._addresses[number], binding.nbytes[number]
            if not isinstance(array, Borrowed):
                self._driver.upload(staging, address(array), nbytes, self._stream.handle)
            elif array.address % ALIGNMENT:
                self._driver.copy(staging, array.address, nbytes, self._stream.handle)
            else:
                moving[number] = array.address

    def _make_outputs(self, binding: _Binding, moving: dict[int, int], on_device: bool) -> dict[int, Any]:
        outputs: dict[int, Any] = {}
        for number in binding.segment.outputs:
            buffer = self.plan.buffers[number]
            shape = binding.sizes.shape(buffer.shape)
            if on_device or buffer.place is Place.NEXT_STATE:
                outputs[number], moving[number] = self._outputs.new(buffer, shape)
            else:
                outputs[number] = new_output(buffer.name, shape, buffer.dtype)
        return outputs

    def _run_steps(self, binding: _Binding, moving: dict[int, int], runs: list[list[int]]) -> None:
        for steps in runs:
            self._begun = max(self._begun, steps[-1] + 1)
            on_gpu = steps[0] in self.executable.launches
            if isinstance(self.plan.steps[steps[0]], Transfer):
                for step in steps:
                    with self._timing(step):
                        self._transfer(binding, moving, *self.plan.steps[step].buffers)
            elif isinstance(self.plan.steps[steps[0]], Repeat):
                for step in steps:
                    self._repeat(binding, moving, step)
            elif on_gpu and self._timed is not None:
                for step in steps:
                    if (launch := self._prepare(binding, moving, step, self.executable.launches[step]))[1]:
                        with self._timing(step):
                            self._driver.launch(*launch, self._stream.handle)
            elif on_gpu:
                self._launch(binding, moving, steps)
            elif self._frame:
                self._raise_fault()  # Now, or a fault of the CPU's could hide its cause.
                for step in steps:
                    self._frame.run(step, step + 1)

    def _repeat(self, binding: _Binding, moving: dict[int, int], step: int) -> None:
        """A loop with a flag, which the host reads after each iteration."""
        repeat = self.plan.steps[step]
        assert isinstance(repeat, Repeat)
        (flag,), body = repeat.buffers, self._runs(range(repeat.first, step), binding.sizes)
        for _ in range(binding.sizes(repeat.count)):
            self._run_steps(binding, moving, body)
            self._raise_fault()
            if not self.read(flag, flag).any():
                break

    def _transfer(self, binding: _Binding, moving: dict[int, int], source: int, target: int) -> None:
        assert self._frame
        to_gpu = self.plan.buffers[target].on_gpu
        there, here = (target, source) if to_gpu else (source, target)
        device, host = moving.get(there) or self._addresses[there], self._frame.words[abi.VALUES + here]
        cell = self._cells.get(there)
        nbytes = min(cell.nbytes, len(self._frame.cells[here])) if cell else binding.nbytes[there]
        if to_gpu:
            self._driver.upload(device, host, nbytes, self._stream.handle)
        else:
            self._driver.download(host, device, nbytes, self._stream.handle)

    def _launch(self, binding: _Binding, moving: dict[int, int], steps: list[int]) -> None:
        """Launches one by one the first time, captures a graph the second, and replays that from then on."""
        driver, key = self._driver, (steps[0], len(steps), *binding.sizes.symbols.values(), *moving.items())
        if (graph := self._graphs.get(key)) is None:
            launches = [self._prepare(binding, moving, step, self.executable.launches[step]) for step in steps]
            launches = [launch for launch in launches if launch[1]]
            if key in self._graphs and launches:
                with suppress(GraphkilnError):  # Another library's thread may spoil it. The next run tries again.
                    graph = Owned(driver, driver.capture(launches), driver.destroy_graph)
            if graph is None:
                for launch in launches:
                    driver.launch(*launch, self._stream.handle)
        if graph:
            driver.replay(graph.handle, self._stream.handle)
        self._graphs[key] = graph
        self._graphs.move_to_end(key)
        if len(self._graphs) > _MAX_GRAPHS * sum(len(each.runs) for each in self._bindings.values()):
            self._graphs.popitem(last=False)

    def _prepare(
        self, binding: _Binding, moving: dict[int, int], step: int, launch: Launch
    ) -> tuple[Any, int, Arguments]:
        *inputs, out = (
            Span(moving.get(n) or self._addresses[n], self._cells[n].nbytes if n in self._cells else binding.nbytes[n])
            for n in launch.buffers
        )
        check_bytes = 8 * CHECK_WORDS
        status = Span(
            self._status_words.address + self.executable.first_check[step] * check_bytes,
            len(launch.checks) * check_bytes,
        )
        arguments = Arguments(inputs, out, binding.sizes.shape(launch.lengths), binding.scratch, status)
        return self.executable.kernels.function(launch, binding.sizes), binding.sizes(launch.tasks), arguments

    def _raise_fault(self) -> None:
        """Waits for the stream, and reports the first index that was out of range."""
        if self._status.size:
            self._driver.download(
                address(self._status), self._status_words.address, self._status.nbytes, self._stream.handle
            )
        self._driver.synchronize(self._stream.handle)
        for number in np.flatnonzero(self._status[:, 0]):
            check = self.executable.checks[number]
            raise index_error(check.origin, int(self._status[number, 1]), self._known(check.length))
