"""Runners: the arena and the state for one run at a time."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import abi
from graphkiln.ir.dims import Sizes
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.guards import check_guards
from graphkiln.ir.plan import Place, align, arena_layout
from graphkiln.ir.signature import check_feeds, index_error
from graphkiln.ir.syntax import format_type
from graphkiln.runtime.executable import Executable
from graphkiln.runtime.memory import address, aligned_copy, allocate, allocate_words
from graphkiln.runtime.pool import Pool, new_board, pool_of

_SHARED_WORK = 150_000  # Multiply-adds. Below about this, passing work and its data to another core costs more.
_READY = 0x101  # NumPy's flags for C order and alignment.


@dataclass(frozen=True)
class _Binding:
    """What the frame is set up for. Each input and output has a name, a frame slot, a shape and a dtype."""

    sizes: Sizes
    inputs: list[tuple[str, int, tuple[int, ...], DType]]
    outputs: list[tuple[str, int, tuple[int, ...], DType]]
    shares_work: bool


class Runner:
    """Runs a model with state and working memory of its own. Get one from `Model.runner`."""

    def __init__(self, executable: Executable) -> None:
        self._executable: Executable | None = executable
        self._lock = threading.Lock()
        self._binding: _Binding | None = None
        self._arena = allocate(0)
        self._steps, self._board = executable.step_table.copy(), new_board(1)
        words = allocate_words(executable.frame_words)
        self._frame, self._address, self._own_board = (
            words.data.cast("B").cast("q"),
            address(words),
            address(self._board),
        )
        self._frame[abi.STEPS], self._frame[abi.N_STEPS] = address(self._steps), len(self._steps)
        self._frame[abi.OWN_BOARD] = self._own_board

        plan = executable.plan
        for number in plan.placed(Place.WEIGHT):
            self._point(number, executable.data[number])
        self._state: dict[int, Array] = {}
        current = {buffer.name: number for number, buffer in plan.placed(Place.STATE).items()}
        self._updates = {current[buffer.name]: number for number, buffer in plan.placed(Place.NEXT_STATE).items()}
        self.reset()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """New arrays, in the order of the model's outputs. A run that fails leaves the state as it was."""
        with self._lock:
            executable, frame = self._open(), self._frame
            binding = self._binding
            if binding is None or (inputs := self._take_ready(binding, feeds)) is None:
                binding, inputs = self._take_any(executable, feeds)
            outputs = {}
            for name, slot, shape, dtype in binding.outputs:
                try:
                    outputs[name] = output = np.empty(shape, dtype)
                except (MemoryError, ValueError):
                    raise GraphkilnError(f"cannot allocate output {name!r}, a {format_type(dtype, shape)}") from None
                frame[slot] = address(output)
            self._launch(executable, binding)
            del inputs  # Only now may they be freed.
            if frame[abi.STATUS]:
                raise self._fault(executable, binding)
            for current, following in self._updates.items():
                self._keep({current: self._state[following], following: self._state[current]})
            return outputs

    def reset(self) -> None:
        """Puts the state back to its initial value."""
        with self._lock:
            executable = self._open()
            initial = {number: executable.data[number] for number in executable.plan.placed(Place.STATE)}
            initial |= {following: initial[current] for current, following in self._updates.items()}
            self._keep({number: aligned_copy(array) for number, array in initial.items()})

    def _close(self) -> None:
        with self._lock:
            self._executable, self._binding, self._arena, self._state = None, None, allocate(0), {}

    def _open(self) -> Executable:
        if self._executable is None:
            raise GraphkilnError("the model is closed")
        return self._executable

    def _point(self, buffer: int, array: Array) -> None:
        self._frame[abi.VALUES + buffer] = address(array)

    def _keep(self, state: dict[int, Array]) -> None:
        self._state |= state
        for number, array in state.items():
            self._point(number, array)

    def _take_ready(self, binding: _Binding, feeds: Mapping[str, Any]) -> list[Array] | None:
        """The fast path: the same shapes as last time, in arrays that kernels can read as they are."""
        if type(feeds) is not dict or len(feeds) != len(binding.inputs):
            return None
        arrays = []
        for name, slot, shape, dtype in binding.inputs:
            x = feeds.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & _READY != _READY:
                return None
            self._frame[slot] = address(x)
            arrays.append(x)
        return arrays

    def _take_any(self, executable: Executable, feeds: Mapping[str, Any]) -> tuple[_Binding, list[Array]]:
        arrays, sizes = check_feeds(executable.inputs, feeds)
        if self._binding is None or self._binding.sizes.symbols != sizes.symbols:
            self._binding = None  # If binding stops half way, the frame fits no shape.
            self._binding = self._bind(executable, sizes)
        for (_, slot, _, _), array in zip(self._binding.inputs, arrays, strict=True):
            self._frame[slot] = address(array)
        return self._binding, arrays

    def _bind(self, executable: Executable, sizes: Sizes) -> _Binding:
        plan, frame = executable.plan, self._frame
        check_guards(plan.guards, sizes)
        tasks = [sizes(step.tasks) for step in plan.steps]
        if max(tasks) > abi.MAX_TASKS:
            raise GraphkilnError(f"the inputs are too large to run: they have {dict(sizes.symbols)}")
        self._steps[:, abi.TASKS] = tasks
        self._steps[:, abi.SHARED] = shared = [
            executable.threads > 1 and count > 1 and sizes(step.work) >= _SHARED_WORK
            for count, step in zip(tasks, plan.steps, strict=True)
        ]

        offsets, arena_bytes = arena_layout(plan, sizes)
        scratch_bytes = align(max(sizes(step.scratch_bytes) for step in plan.steps))
        if (needed := arena_bytes + scratch_bytes * executable.threads) > len(self._arena):
            self._arena = allocate(needed)
        base = address(self._arena)
        for number, offset in offsets.items():
            frame[abi.VALUES + number] = base + offset
        frame[abi.SCRATCH], frame[abi.SCRATCH_STRIDE] = base + arena_bytes, scratch_bytes
        for length, slot in executable.length_slots.items():
            frame[slot] = sizes(length)

        inputs, outputs = (
            [(b.name, abi.VALUES + number, sizes.shape(b.shape), b.dtype) for number, b in plan.placed(place).items()]
            for place in (Place.INPUT, Place.OUTPUT)
        )
        return _Binding(sizes, inputs, outputs, any(shared))

    def _launch(self, executable: Executable, binding: _Binding) -> None:
        pool = pool_of(executable.walker, executable.threads) if binding.shares_work else None
        if pool is None or not pool.lock.acquire(blocking=False):
            return self._walk(executable, None)
        try:
            return self._walk(executable, pool)
        finally:
            pool.lock.release()

    def _walk(self, executable: Executable, pool: Pool | None) -> None:
        frame, walk = self._frame, executable.walker.walk
        frame[abi.STATUS] = frame[abi.STEP] = 0
        frame[abi.POOL_BOARD] = pool.board if pool else self._own_board
        try:
            while (result := walk(self._address)) != abi.DONE:
                if pool:
                    pool.wake(result)
        except BaseException:  # Ctrl-C. Helpers may be writing to the outputs, so wait for their tasks to end.
            frame[abi.STATUS] = abi.CANCELLED
            while walk(self._address) != abi.DONE:
                pass
            if pool:
                pool.wake(executable.threads - 1)  # The interrupt may have swallowed a request to wake them.
            raise

    def _fault(self, executable: Executable, binding: _Binding) -> GraphkilnError:
        check = executable.plan.steps[self._frame[abi.STEP] - 1].checks[self._frame[abi.STATUS] - 1]
        return index_error(check.origin, self._frame[abi.BAD_INDEX], binding.sizes(check.length))
