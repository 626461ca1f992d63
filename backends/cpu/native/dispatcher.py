"""The dispatcher: the native code that runs a plan's steps on several threads. ir/plan/abi.py lays out its memory.

The calling thread leads. It posts a step's tasks as one range in the worker queue of each thread of its team, and
takes its own. A thread takes tasks from the front of its range, and then from the back of others', so that neighbouring
tasks stay on one core and nobody waits for a thread that is late. A helper looks only at the ranges 1, 2, 4 and so on
after its own, and the leader at all. A step ends when its tasks are done, not when threads arrive.

A step cannot end while one of its tasks is claimed. So a thread that reads the job only after claiming always reads the
right one, however long it slept before.
"""

import time
from typing import Any

from graphkiln.backends.cpu.native.primitives import Primitive
from graphkiln.backends.cpu.tile import system
from graphkiln.backends.cpu.tile.vec import Pointer, Vec
from graphkiln.ir.plan import abi

address_of = Primitive(system.address_of)
compare_exchange = Primitive(system.compare_exchange)
exchange = Primitive(system.exchange)
exchange_mode = Primitive(system.exchange_mode)
fetch_add = Primitive(system.fetch_add)
invoke = Primitive(system.invoke)
lock = Primitive(system.lock)
make_waitable = Primitive(system.make_waitable)
nanoseconds = Primitive(system.nanoseconds)
relax = Primitive(system.relax)
set_mode = Primitive(system.set_mode)
signal = Primitive(system.signal)
unlock = Primitive(system.unlock)
wait = Primitive(system.wait)
words = Primitive(system.words)

CLOCK = time.CLOCK_MONOTONIC
SLICE_NS = 50_000_000  # The leader returns to Python this often, so that signals are handled.
SPIN_NS = 800_000  # A helper goes to sleep when for this long it has had no work, nor been on call for any.
POLITE_NS = 20_000  # A thread that has waited this long starts to yield its core.
FOREVER = 2**63 - 1
LOW = 2**32 - 1
START, END = 0, 1  # Of a step, in a trace.


def stamp(frame: Any, row: int, which: int) -> None:
    """If the run is traced, notes the `START` or the `END` of the step in progress. In a loop, its spans add up."""
    if frame[abi.TRACE]:
        times = words(frame[abi.TRACE]) + row * frame[abi.TRACE_STRIDE] + 2 * frame[abi.STEP]
        times[which] = nanoseconds(CLOCK) - (0 if which == END else times[END] - times[START])


@Primitive
def worker_queue(queue: Pointer, worker: Vec) -> Pointer:
    return queue + (worker * abi.WORKER_QUEUE_WORDS + abi.WORKER_QUEUES)


def post(queue: Any, frame: Any, step: Any) -> None:
    tasks, team = step[abi.TASKS], min(step[abi.TEAM], queue[abi.WORKERS])
    frame[abi.CUT] = step[abi.CUTS]
    queue[abi.JOB_FRAME], queue[abi.JOB_STEP], queue[abi.PENDING] = address_of(frame), address_of(step), tasks
    queue[abi.JOB_TEAM], queue[abi.ON_CALL], queue[abi.POSTS] = team, frame[abi.WIDEST], queue[abi.POSTS] + 1
    sleepers = 0
    for worker in range(team):
        first, end = -(-worker * tasks // team), -(-(worker + 1) * tasks // team)
        worker_queue(queue, worker)[abi.RANGE] = end << 32 | first
        sleepers += worker_queue(queue, worker)[abi.ASLEEP]
    if sleepers:
        wake(queue, 1)


def wake(queue: Any, count: int) -> None:
    """Wakes that many of the helpers on call. Each wakes two more, so that no thread makes many system calls."""
    left = count
    for worker in range(1, min(queue[abi.ON_CALL], queue[abi.WORKERS])):
        other = worker_queue(queue, worker)
        if left and other[abi.ASLEEP] and exchange(other + abi.ASLEEP, 0):
            lock(other + abi.MUTEX)  # By now it is waiting, or else it will see the flag.
            unlock(other + abi.MUTEX)
            signal(other + abi.CONDITION)
            left -= 1


def work(queue: Any, worker: int, deadline: int) -> None:
    """Runs tasks until none is unclaimed, or the deadline has passed."""
    team = max(queue[abi.JOB_TEAM], worker + 1)
    finished = turn = 0
    while turn < team:
        cell = worker_queue(queue, (worker + turn) % team) + abi.RANGE
        span = cell[0]
        first, end = span & LOW, span >> 32
        if first >= end:
            turn += max(turn, 1) if worker else 1
        elif compare_exchange(cell, span, span + 1 if turn == 0 else span - LOW - 1) == span:
            frame, step = words(queue[abi.JOB_FRAME]), words(queue[abi.JOB_STEP])
            scratch = frame[abi.SCRATCH] + worker * frame[abi.SCRATCH_STRIDE]
            if not finished:
                stamp(frame, worker + 1, START)
                words(scratch)[0] = -1
            if frame[abi.STATUS] == 0:
                invoke(step[abi.ENTRY], frame, step[abi.SLOTS], first if turn == 0 else end - 1, scratch)
            finished += 1
            if deadline != FOREVER and finished % 4 == 0 and nanoseconds(CLOCK) > deadline:
                break
    if finished:  # The step is still open, since these tasks are not counted yet.
        stamp(words(queue[abi.JOB_FRAME]), worker + 1, END)
        fetch_add(queue + abi.PENDING, -finished)


def walk(frame: Any) -> int:
    """Carries a run on from where it is. See `abi.DONE` for the result."""
    callers_mode = exchange_mode(system.STANDARD_MODE)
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
        queue = words(frame[abi.POOL_QUEUE if step[abi.TEAM] > 1 else abi.OWN_QUEUE])
        if not frame[abi.POSTED]:
            frame[abi.POSTED] = 1
            stamp(frame, 0, START)
            post(queue, frame, step)
        work(queue, 0, deadline)
        now = since = nanoseconds(CLOCK)
        while queue[abi.PENDING] and now <= deadline:
            relax(now - since > POLITE_NS)
            now = nanoseconds(CLOCK)
        if now > deadline:
            result = abi.PAUSED
            break
        stamp(frame, 0, END)
        frame[abi.STEP] += 1
        frame[abi.POSTED] = 0
    set_mode(callers_mode)
    return result


def serve(queue: Any, worker: int) -> int:
    """Helps with whatever is posted, and sleeps while nothing is. It does not return."""
    set_mode(system.STANDARD_MODE)  # A thread starts in the mode of the one that made it.
    own = worker_queue(queue, worker)
    make_waitable(own + abi.MUTEX, own + abi.CONDITION)
    while queue[abi.WORKERS]:
        spin(queue, worker)
        lock(own + abi.MUTEX)
        own[abi.ASLEEP] = 1
        while own[abi.ASLEEP]:
            wait(own + abi.CONDITION, own + abi.MUTEX)
        unlock(own + abi.MUTEX)
        wake(queue, 2)
    return 0


def spin(queue: Any, worker: int) -> None:
    """A helper that is on call stays awake through the steps of smaller teams."""
    now = since = nanoseconds(CLOCK)
    posts = queue[abi.POSTS]
    while now - since < SPIN_NS:
        span = worker_queue(queue, worker)[abi.RANGE]
        if span & LOW < span >> 32:
            work(queue, worker, FOREVER)
            since, posts = nanoseconds(CLOCK), queue[abi.POSTS]
        relax(now - since > POLITE_NS)
        now = nanoseconds(CLOCK)
        if now - since >= SPIN_NS and posts != queue[abi.POSTS] and worker < queue[abi.ON_CALL]:
            since, posts = now - POLITE_NS, queue[abi.POSTS]
