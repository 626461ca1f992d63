"""The step walker: the native code that runs a plan's steps on several threads. ir/plan/abi.py lays out its memory.

The calling thread leads. It posts a step's tasks in a task queue, as one range for each worker, and takes its own.
A thread takes tasks from the front of its range, and then from the back of the others', so that neighbouring tasks stay
on one core and nobody waits for a thread that is late. A step ends when its tasks are done, not when threads arrive.

A step cannot end while one of its tasks is claimed. So a thread that reads the job only after claiming always reads the
right one, however long it slept before.
"""

import time
from typing import Any

from graphkiln.backends.cpu.native.primitives import Primitive
from graphkiln.backends.cpu.tile import system
from graphkiln.ir.plan import abi

address_of = Primitive(system.address_of)
compare_exchange = Primitive(system.compare_exchange)
exchange = Primitive(system.exchange)
fetch_add = Primitive(system.fetch_add)
flush_denormals = Primitive(system.flush_denormals)
invoke = Primitive(system.invoke)
nanoseconds = Primitive(system.nanoseconds)
relax = Primitive(system.relax)
restore_mode = Primitive(system.restore_mode)
words = Primitive(system.words)

CLOCK = time.CLOCK_MONOTONIC
SLICE_NS = 50_000_000  # The leader returns to Python this often, so that signals are handled.
SPIN_NS = 800_000  # A pool thread that finds no work for this long goes to sleep.
POLITE_NS = 20_000  # A thread that has waited this long starts to yield its core.
FOREVER = 2**63 - 1
LOW = 2**32 - 1


def stamp(frame: Any, row: int, ends: int) -> None:
    """If the run is traced, notes a start or an end of the step in progress. Its spans add up, as in a loop."""
    if frame[abi.TRACE]:
        times = words(frame[abi.TRACE]) + row * frame[abi.TRACE_STRIDE] + 2 * frame[abi.STEP]
        times[ends] = nanoseconds(CLOCK) - (0 if ends else times[1] - times[0])


def work(queue: Any, worker: int, deadline: int) -> None:
    """Runs tasks until none is unclaimed, or the deadline has passed."""
    workers = queue[abi.WORKERS]
    finished = turn = 0
    while turn < workers:
        cell = queue + abi.RANGES + (worker + turn) % workers * abi.LINE
        span = cell[0]
        first, end = span & LOW, span >> 32
        if first >= end:
            turn += 1
        elif compare_exchange(cell, span, span + 1 if turn == 0 else span - LOW - 1) == span:
            frame, step = words(queue[abi.JOB_FRAME]), words(queue[abi.JOB_STEP])
            scratch = frame[abi.SCRATCH] + worker * frame[abi.SCRATCH_STRIDE]
            if not finished:
                stamp(frame, worker + 1, 0)
                words(scratch)[0] = -1
                if worker:
                    flush_denormals(1 - frame[abi.KEEPS_DENORMALS])
            if frame[abi.STATUS] == 0:
                invoke(step[abi.ENTRY], frame, step[abi.SLOTS], first if turn == 0 else end - 1, scratch)
            finished += 1
            if deadline != FOREVER and finished % 4 == 0 and nanoseconds(CLOCK) > deadline:
                break
    if finished:  # The step is still open, since these tasks are not counted yet.
        stamp(words(queue[abi.JOB_FRAME]), worker + 1, 1)
        fetch_add(queue + abi.PENDING, -finished)


def walk(frame: Any) -> int:
    """Carries a run on from where it is. See `abi.DONE` for the result."""
    mode = flush_denormals(1 - frame[abi.KEEPS_DENORMALS])
    deadline = nanoseconds(CLOCK) + SLICE_NS
    result = abi.DONE
    while frame[abi.STEP] < frame[abi.N_STEPS] and (frame[abi.STATUS] == 0 or frame[abi.POSTED]):
        step = words(frame[abi.STEPS]) + frame[abi.STEP] * abi.STEP_WORDS
        if not step[abi.ENTRY]:
            again = step[abi.ITERATION] + 1 < step[abi.COUNT]
            if step[abi.FLAG] and not words(frame[step[abi.FLAG]])[0]:
                again = False
            step[abi.ITERATION] = step[abi.ITERATION] + 1 if again else 0
            frame[abi.STEP] = step[abi.FIRST] if again else frame[abi.STEP] + 1
            continue
        queue = words(frame[abi.POOL_QUEUE if step[abi.SHARED] else abi.OWN_QUEUE])
        if not frame[abi.POSTED]:
            frame[abi.POSTED] = 1
            stamp(frame, 0, 0)
            tasks, workers = step[abi.TASKS], queue[abi.WORKERS]
            queue[abi.JOB_FRAME], queue[abi.JOB_STEP], queue[abi.PENDING] = address_of(frame), address_of(step), tasks
            for worker in range(workers):
                first, end = -(-worker * tasks // workers), -(-(worker + 1) * tasks // workers)
                queue[abi.RANGES + worker * abi.LINE] = end << 32 | first
        if queue[abi.ASLEEP]:
            result = exchange(queue + abi.ASLEEP, 0)
            break
        work(queue, 0, deadline)
        now = since = nanoseconds(CLOCK)
        while queue[abi.PENDING] and now <= deadline:
            relax(now - since > POLITE_NS)
            now = nanoseconds(CLOCK)
        if now > deadline:
            result = abi.PAUSED
            break
        stamp(frame, 0, 1)
        frame[abi.STEP] += 1
        frame[abi.POSTED] = 0
    restore_mode(mode)
    return result


def serve(queue: Any, worker: int) -> int:
    """Helps with whatever is posted. Returns, counted as asleep, when nothing has been for a while."""
    now = since = nanoseconds(CLOCK)
    while now - since < SPIN_NS:
        span = queue[abi.RANGES + worker * abi.LINE]
        if span & LOW < span >> 32:
            work(queue, worker, FOREVER)
            since = nanoseconds(CLOCK)
        relax(now - since > POLITE_NS)
        now = nanoseconds(CLOCK)
    fetch_add(queue + abi.ASLEEP, 1)
    return 0
