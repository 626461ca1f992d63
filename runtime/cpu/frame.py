"""A plan's CPU steps: their linked code, and the frame through which the dispatcher runs them."""

import contextlib
import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate, compress
from operator import ne

import numpy as np

from graphkiln.base.errors import GraphkilnError, NonFiniteError
from graphkiln.base.log import log, phase
from graphkiln.base.mapping import file_checker
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.formulas import Evaluator
from graphkiln.ir.dims.guards import check_guards
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dims.wording import input_lengths
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import ALIGNMENT, Place, Program, Repeat, abi, align
from graphkiln.ir.signature import index_error
from graphkiln.runtime.cpu.loader import Library
from graphkiln.runtime.cpu.pool import ThreadPool, load_dispatcher, new_queue, pool_of
from graphkiln.runtime.cpu.sizing import Sized, Sizing
from graphkiln.runtime.memory import address, aligned_copy, allocate, allocate_words

_HEADROOM = 64 << 20  # Bytes. Untouched pages cost nothing, and a longer input then keeps those that are touched.
_MAX_COPIED = 4 << 20  # Bytes of weights. With copies of so few, a quick run has no file to check.


def _is_aligned(array: Array) -> bool:
    return array.flags.c_contiguous and address(array) % ALIGNMENT == 0


def _with_headroom(nbytes: int) -> Array:
    return allocate(nbytes + min(nbytes, _HEADROOM))


class Code:
    """The kernels and weights that all frames of one model share."""

    def __init__(self, program: Program, threads: int) -> None:
        self.plan = plan = program.plan
        self.threads, self.launches = threads, plan.launches(on_gpu=False)
        large = sum(array.nbytes for array in program.data.values()) > _MAX_COPIED
        self.data = {
            number: array if large and _is_aligned(array) else aligned_copy(array)
            for number, array in program.data.items()
            if not plan.buffers[number].on_gpu and plan.buffers[number].place is Place.WEIGHT
        }
        self.check_weights = file_checker(self.data.values())
        self.dispatcher = load_dispatcher(program.binaries[abi.DISPATCHER])
        self.repeats = {number: step for number, step in enumerate(plan.steps) if isinstance(step, Repeat)}
        rows, steps = list(self.launches), self.launches.values()
        kernels = dict.fromkeys(step.kernel for step in steps)
        micro_kernels = (name for name in program.binaries if name.startswith(abi.MICRO_KERNEL))
        self._library = Library(program.binaries[name] for name in (*kernels, *micro_kernels))

        # A frame holds each buffer's address and then each segment's lengths. A step's slots are positions in it.
        self.frame_words = abi.VALUES + len(plan.buffers)
        self._length_slots: list[dict[Dim, int]] = []
        slots = []
        for segment in plan.segments:
            own = [self.launches[row] for row in segment.steps if row in self.launches]
            lengths = dict.fromkeys(length for step in own for length in step.lengths)
            places = {length: self.frame_words + n for n, length in enumerate(lengths)}
            slots += [[*(abi.VALUES + n for n in step.buffers), *map(places.get, step.lengths)] for step in own]
            self._length_slots.append(places)
            self.frame_words += len(places)
        self._slots = np.array([slot for step in slots for slot in step], np.int64)

        self.step_table = np.zeros((len(plan.steps), abi.STEP_WORDS), np.int64)  # A frame's copy adds the tasks.
        entries = {name: self._library.address(name) for name in kernels}
        self.step_table[rows, abi.ENTRY] = [entries[step.kernel] for step in steps]
        self.step_table[rows, abi.SLOTS] = [*accumulate((8 * len(s) for s in slots), initial=address(self._slots))][:-1]
        for row, repeat in self.repeats.items():
            self.step_table[row, [abi.FIRST, abi.FLAG]] = repeat.first, sum(abi.VALUES + n for n in repeat.buffers)
        self._sizings: dict[int, Sizing] = {}

    def sizing(self, segment: int) -> Sizing:
        if segment not in self._sizings:
            slots = self._length_slots[segment]
            with phase("bind"):
                self._sizings[segment] = Sizing(self.plan, self.plan.segments[segment], slots, self.threads)
        return self._sizings[segment]


class Frame:
    """Working memory, and the dispatcher's words. Buffer `n` is at the address in `words[abi.VALUES + n]`."""

    def __init__(self, code: Code) -> None:
        self.code, self.sizes = code, Sizes({})
        self._arenas, self._scratch = [allocate(0)] * len(code.plan.segments), allocate(0)
        self._teams = [0] * len(code.plan.segments)  # The widest of each.
        self._bound: dict[int, tuple[Evaluator, Sequence[int | None]]] = {}  # By segment, with its numbers in place.
        self.cells: dict[int, Array] = {}
        self._steps, self._queue = code.step_table.copy(), new_queue(1)
        self._words = allocate_words(code.frame_words)
        self.words, self._address = self._words.data.cast("B").cast("q"), address(self._words)
        self._step_words = self._steps.reshape(-1).data
        self.words[abi.STEPS], self.words[abi.OWN_QUEUE] = address(self._steps), address(self._queue)
        for number, array in code.data.items():
            self.words[abi.VALUES + number] = address(array)

    def bind(self, number: int, sizes: Sizes) -> tuple[tuple[int, ...], ...]:
        """Sets up a segment, and returns the shapes of its outputs. Only what has changed is computed and written."""
        words, sizing, segment = self.words, self.code.sizing(number), self.code.plan.segments[number]
        unknown: Sequence[int | None] = (None,) * len(sizing.places)
        bound = self._bound.pop(number, None)  # First, since binding may stop half way.
        evaluate, written = bound or (sizing.new_evaluator(), unknown)
        sized = Sized._make(evaluate(sizes.symbols))
        if not sized.guards_hold:
            check_guards(segment.guards, sizes)
        if sized.most_tasks > abi.MAX_TASKS:
            raise GraphkilnError(f"the tensors are too large to run{input_lengths(sizes.symbols, sizes.symbols)}")
        self.sizes, self._teams[number] = sizes, sized.widest_team
        words[abi.WIDEST] = max(self._teams)
        if sized.arena_bytes > len(self._arenas[number]):
            self._arenas[number], written = _with_headroom(sized.arena_bytes), unknown
        if written is unknown:
            log.debug("at %s, the arena takes %d bytes", sizes.symbols, sized.arena_bytes)
        if (stride := align(sized.scratch_bytes or 1)) > words[abi.SCRATCH_STRIDE]:
            self._widen_scratch(stride)
        for room, nbytes in zip(segment.rooms, sized.rooms, strict=True):
            self._make_room(room.buffer, nbytes)
        steps, arena = self._step_words, address(self._arenas[number])
        changed = compress(zip(sized.numbers, sizing.places, strict=True), map(ne, sized.numbers, written))
        for value, places in changed:
            for at in places.steps:
                steps[at] = value
            for at in places.lengths:
                words[at] = value
            for at in places.addresses:
                words[at] = arena + value
        self._bound[number] = evaluate, sized.numbers
        return sized.output_shapes

    def _widen_scratch(self, stride: int) -> None:
        """It takes effect in one statement, so that Ctrl-C cannot leave the address of freed memory."""
        nbytes, words = stride * self.code.threads, self.words
        scratch = self._scratch if nbytes <= len(self._scratch) else _with_headroom(nbytes)
        self._scratch, words[abi.SCRATCH], words[abi.SCRATCH_STRIDE] = scratch, address(scratch), stride

    def _make_room(self, number: int, nbytes: int) -> None:
        if self.code.plan.buffers[number].on_gpu:
            return
        if (old := self.cells.get(number)) is None or nbytes > len(old):
            new = allocate(max(2 * nbytes, 0))
            if old is not None:
                new[: len(old)] = old
            self.cells[number] = new
        self.words[abi.VALUES + number] = address(self.cells[number])

    def integer(self, number: int) -> int:
        return ctypes.c_int64.from_address(self.words[abi.VALUES + number]).value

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
        words, check_weights = self.words, self.code.check_weights
        if check_weights:
            check_weights()
        if words[abi.STATUS]:  # The last run may have stopped inside a loop.
            self._steps[list(self.code.repeats), abi.ITERATION] = 0
        words[abi.STATUS], words[abi.STEP], words[abi.N_STEPS] = 0, start, stop
        if words[abi.WIDEST] > 1:
            pool = pool_of(self.code.dispatcher, self.code.threads)
            running = threading.Lock()
            with running:
                self._walk(pool if pool.follows(running) else None)
        else:
            self._walk(None)
        if check_weights:  # Their file may have been overwritten during the run.
            check_weights()
        if words[abi.STATUS] == abi.NON_FINITE:
            raise NonFiniteError("a fast path met a NaN, an infinity or a huge value; use winograd=False")
        if words[abi.STATUS]:
            check = self.code.launches[words[abi.STEP] - 1].checks[words[abi.STATUS] - 1]
            raise index_error(check.origin, words[abi.BAD_INDEX], self.sizes(check.length))

    def _walk(self, pool: ThreadPool | None) -> None:
        words, walk = self.words, self.code.dispatcher.walk
        words[abi.POOL_QUEUE] = pool.queue if pool else words[abi.OWN_QUEUE]
        try:
            while walk(self._address) == abi.PAUSED:
                pass
        except BaseException:  # Ctrl-C. Helpers may be writing to the outputs, so wait for their tasks to end.
            words[abi.STATUS] = abi.CANCELLED
            while words[abi.POSTED]:
                with contextlib.suppress(KeyboardInterrupt):  # People press it twice.
                    walk(self._address)
            raise
