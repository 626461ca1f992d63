"""A plan's CPU steps: their linked code, and the frame through which the walker runs them."""

import contextlib
import ctypes
from itertools import accumulate

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import ALIGNMENT, Place, Program, Repeat, abi, align, arena_layout
from graphkiln.ir.signature import index_error
from graphkiln.runtime.cpu.loader import Library
from graphkiln.runtime.cpu.pool import Pool, load_walker, new_queue, pool_of
from graphkiln.runtime.memory import address, aligned_copy, allocate, allocate_words

_SHARED_WORK = 150_000  # Multiply-adds. Below about this, passing work and its data to another core costs more.
_HEADROOM = 64 << 20  # Bytes. Untouched pages cost nothing, and a longer input then keeps those that are touched.


class Code:
    """The kernels and weights that all frames of one model share."""

    def __init__(self, program: Program, threads: int) -> None:
        self.plan = plan = program.plan
        self.threads, self.launches = threads, plan.launches(on_gpu=False)
        self.data = {
            number: array if array.flags.c_contiguous and address(array) % ALIGNMENT == 0 else aligned_copy(array)
            for number, array in program.data.items()
            if not plan.buffers[number].on_gpu
        }
        self.walker = load_walker(program.binaries[abi.WALKER])
        self.repeats = {number: step for number, step in enumerate(plan.steps) if isinstance(step, Repeat)}
        rows, steps = list(self.launches), self.launches.values()
        kernels = dict.fromkeys(step.kernel for step in steps)
        routines = (name for name in program.binaries if name.startswith(abi.ROUTINE))
        self._library = Library(program.binaries[name] for name in (*kernels, *routines))

        # A frame holds each buffer's address and then each distinct length. A step's slots are positions in it.
        lengths = dict.fromkeys(length for step in steps for length in step.lengths)
        self.length_slots = {length: abi.VALUES + len(plan.buffers) + n for n, length in enumerate(lengths)}
        self.frame_words = abi.VALUES + len(plan.buffers) + len(lengths)
        slots = [[*(abi.VALUES + n for n in step.buffers), *map(self.length_slots.get, step.lengths)] for step in steps]
        self._slots = np.array([slot for step in slots for slot in step], np.int64)

        self.step_table = np.zeros((len(plan.steps), abi.STEP_WORDS), np.int64)  # A frame's copy adds the tasks.
        entries = {name: self._library.address(name) for name in kernels}
        self.step_table[rows, abi.ENTRY] = [entries[step.kernel] for step in steps]
        self.step_table[rows, abi.SLOTS] = [*accumulate((8 * len(s) for s in slots), initial=address(self._slots))][:-1]
        for row, repeat in self.repeats.items():
            self.step_table[row, [abi.FIRST, abi.FLAG]] = repeat.first, sum(abi.VALUES + n for n in repeat.buffers)


class Frame:
    """Working memory, and the words that the walker reads. Buffer `n` is at the address in `words[abi.VALUES + n]`."""

    def __init__(self, code: Code) -> None:
        self.code, self.sizes = code, Sizes({})
        self._arenas, self._scratch = [allocate(0)] * len(code.plan.segments), allocate(0)
        self._shares_work = False
        self._steps, self._queue = code.step_table.copy(), new_queue(1)
        words = allocate_words(code.frame_words)
        self.words, self._address = words.data.cast("B").cast("q"), address(words)
        self.words[abi.STEPS], self.words[abi.OWN_QUEUE] = address(self._steps), address(self._queue)
        for number, array in code.data.items():
            if code.plan.buffers[number].place is Place.WEIGHT:
                self.words[abi.VALUES + number] = address(array)

    def bind(self, number: int, sizes: Sizes) -> None:
        """Sets up a segment. Those before it must be bound already."""
        code, words, segment = self.code, self.words, self.code.plan.segments[number]
        steps = {row: code.launches[row] for row in segment.steps if row in code.launches}
        tasks = [sizes(step.tasks) for step in steps.values()]
        if max(tasks, default=0) > abi.MAX_TASKS:
            raise GraphkilnError(f"the inputs are too large to run: they have {dict(sizes.symbols)}")
        shared = [
            code.threads > 1 and n > 1 and sizes(step.work) >= _SHARED_WORK
            for n, step in zip(tasks, steps.values(), strict=True)
        ]
        self._steps[list(steps), abi.TASKS] = tasks
        self._steps[list(steps), abi.SHARED] = shared
        for row in code.repeats.keys() & segment.steps:
            self._steps[row, abi.COUNT] = sizes(code.repeats[row].count)
        for length in {length for step in steps.values() for length in step.lengths}:
            words[code.length_slots[length]] = sizes(length)
        self.sizes, self._shares_work = sizes, any(shared) or (number > 0 and self._shares_work)

        offsets, needed = arena_layout(code.plan, sizes, segment=segment)
        if needed > len(self._arenas[number]):
            self._arenas[number] = allocate(needed + min(needed, _HEADROOM))
        log.debug("at %s, the arena takes %d bytes", dict(sizes.symbols), needed)
        base = address(self._arenas[number])
        for buffer, offset in offsets.items():
            words[abi.VALUES + buffer] = base + offset
        scratch_bytes = align(max([1, *(sizes(step.scratch_bytes) for step in steps.values())]))
        if scratch_bytes > words[abi.SCRATCH_STRIDE]:
            self._scratch = allocate(scratch_bytes * code.threads)
            words[abi.SCRATCH], words[abi.SCRATCH_STRIDE] = address(self._scratch), scratch_bytes

    def trace(self, times: Array | None) -> None:
        """Has later runs note their times in a zeroed array that the caller keeps, laid out as `Trace.times`."""
        self.words[abi.TRACE] = 0 if times is None else address(times)
        self.words[abi.TRACE_STRIDE] = 2 * len(self._steps)

    def read(self, first: int, last: int) -> Array:
        start, end = (self.words[abi.VALUES + number] for number in (first, last))
        data = np.empty(end - start + self.sizes(self.code.plan.buffers[last].nbytes), np.uint8)
        ctypes.memmove(address(data), start, len(data))
        return data

    def run(self, start: int, stop: int) -> None:
        """Runs the steps from `start` up to `stop`."""
        words = self.words
        if words[abi.STATUS]:  # The last run may have stopped inside a loop.
            self._steps[list(self.code.repeats), abi.ITERATION] = 0
        words[abi.STATUS], words[abi.STEP], words[abi.N_STEPS] = 0, start, stop
        pool = pool_of(self.code.walker, self.code.threads) if self._shares_work else None
        if pool is None or not pool.lock.acquire(blocking=False):
            self._walk(None)
        else:
            try:
                self._walk(pool)
            finally:
                pool.lock.release()
        if words[abi.STATUS]:
            check = self.code.launches[words[abi.STEP] - 1].checks[words[abi.STATUS] - 1]
            raise index_error(check.origin, words[abi.BAD_INDEX], self.sizes(check.length))

    def _walk(self, pool: Pool | None) -> None:
        words, walk = self.words, self.code.walker.walk
        words[abi.POOL_QUEUE] = pool.queue if pool else words[abi.OWN_QUEUE]
        try:
            while (result := walk(self._address)) != abi.DONE:
                if pool:
                    pool.wake(result)
        except BaseException:  # Ctrl-C. Helpers may be writing to the outputs, so wait for their tasks to end.
            words[abi.STATUS] = abi.CANCELLED
            while words[abi.POSTED]:
                with contextlib.suppress(KeyboardInterrupt):  # People press it twice.
                    walk(self._address)
            if pool:
                pool.wake(self.code.threads - 1)  # The interrupt may have swallowed a request to wake them.
            raise
