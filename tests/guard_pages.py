"""A runner that puts every buffer against a page that cannot be touched, so that a stray access ends the process."""

import copy
import ctypes
import mmap
from functools import cache, partial, singledispatch

from graphkiln.engine.programs import View
from graphkiln.engine.runner import Runner
from graphkiln.ir.plan import Place, abi
from graphkiln.runtime.cpu.executor import CpuExecutor
from graphkiln.runtime.cpu.frame import Frame

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_READ_ONLY = (Place.INPUT, Place.WEIGHT, Place.STATE)


class Fenced:
    """`nbytes` between two forbidden pages, flush against one of them. It starts as 0xFF bytes, which are NaN."""

    def __init__(self, nbytes, at_end):
        self.room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self.block = mmap.mmap(-1, self.room + 2 * mmap.PAGESIZE)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.block)) + mmap.PAGESIZE
        self.address = self.start + (self.room - nbytes if at_end else 0)
        ctypes.memset(self.start, 0xFF, self.room)
        for fence in (self.start - mmap.PAGESIZE, self.start + self.room):
            assert _libc.mprotect(fence, mmap.PAGESIZE, 0) == 0

    def freeze(self):
        assert not self.room or _libc.mprotect(self.start, self.room, mmap.PROT_READ) == 0


def guarded_runner(model, at_end):
    @cache
    def guarded(program):
        executable = copy.copy(program.executable)
        executable.executor = partial(guarded_executor, executable, at_end)
        return executable

    return Runner(model.session.programs, view=View(guarded))


@singledispatch
def guarded_executor(executable, at_end):
    return CpuExecutor(executable, GuardedFrame(executable.code, at_end))


class GuardedFrame(Frame):
    def __init__(self, code, at_end):
        super().__init__(code)
        self.at_end = at_end

    def nbytes(self, number):
        buffer = self.code.plan.buffers[number]
        return len(self.cells[number]) if buffer.place is Place.CELL else max(self.sizes(buffer.nbytes), 0)

    def run(self, start, stop):
        frame, plan = self.words, self.code.plan
        used = {number for step in plan.steps[start:stop] for number in step.buffers}
        buffers = [(abi.VALUES + number, self.nbytes(number), plan.buffers[number].place) for number in used]
        buffers.append((abi.SCRATCH, frame[abi.SCRATCH_STRIDE] * self.code.threads, Place.ARENA))
        written = {step.buffers[-1] for step in self.code.launches.values()}  # A state may be, in place.
        moved = [(slot, frame[slot], n, place, Fenced(n, self.at_end)) for slot, n, place in buffers]
        for slot, home, nbytes, place, fenced in moved:
            frame[slot] = fenced.address
            if place in _READ_ONLY or start:
                ctypes.memmove(fenced.address, home, nbytes)
            if place in _READ_ONLY and slot - abi.VALUES not in written:
                fenced.freeze()
        super().run(start, stop)
        # A buffer that a later segment does not read may share its home with one that it does.
        dead = {abi.VALUES + s.buffer for s in plan.slots if not s.first_step < stop <= s.last_step}
        for slot, home, nbytes, _, fenced in moved:
            frame[slot] = home
            if slot - abi.VALUES in written and (slot not in dead or stop == len(plan.steps)):
                ctypes.memmove(home, fenced.address, nbytes)
