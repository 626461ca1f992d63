"""Lets sequences share steps. It has no thread: a consumer that needs a result leads a step for everyone."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from graphkiln.base.errors import GraphkilnError, NoMemoryError
from graphkiln.base.forks import after_fork, fork_safe
from graphkiln.llm.jobs import Evaluation, Job
from graphkiln.llm.kv_cache import KvCache, Run

_LINGER = 0.25  # The share of a step's time for which the next waits, so that its callers of `eval` can return.


@dataclass(eq=False)
class CacheSlot:
    """A sequence's place in the batch. Closing it takes no lock, since the garbage collector may do that anywhere."""

    number: int
    job: Job | None = None
    served: int = 0  # The last step that it was part of.
    closed: str | None = None  # What to tell whoever still uses it.

    def close(self, why: str = "the sequence is closed") -> None:
        self.closed, self.job = self.closed or why, None

    def check_open(self) -> None:
        if self.closed:
            raise GraphkilnError(self.closed)

    def runnable_job(self) -> Job | None:
        job = self.job  # Another thread may take it away.
        return job if job and job.runnable else None

    def leave(self, job: Job) -> None:
        if self.job is job:
            self.job = None
        job.error = None  # Its traceback would keep the sequence alive.


class _Turn(NamedTuple):
    slot: CacheSlot
    job: Job
    held: list[int]

    @property
    def unread(self) -> int:
        return len(self.job.ids) - len(self.held)


class _Leader(NamedTuple):
    thread: int
    busy: "threading.Lock"  # Held until its step has ended.


class Batcher:
    def __init__(self, cache: KvCache, sequences: int) -> None:
        self.cache, self.sequences = cache, sequences
        self._slots: dict[int, CacheSlot] = {}
        self._lock = fork_safe(threading.RLock())  # Over the slots, and who leads. It is not held through a step.
        self._leader: _Leader | None = None
        self._joins: SimpleQueue[None] = SimpleQueue()  # Wakes a leader that lingers.
        self._steps = 0
        self._expected: list[tuple[CacheSlot, int]] = []  # The last step's evaluations, with their threads.
        self._expected_until = 0.0
        after_fork(self, Batcher._recover)

    def take_slot(self) -> CacheSlot:
        with self._lock:
            free = (n for n in range(self.sequences) if n not in self._slots or self._slots[n].closed)
            if (number := next(free, None)) is None:
                raise GraphkilnError(
                    f"the model has room for {self.sequences} sequence{'s' if self.sequences > 1 else ''}, counting"
                    " itself, and none is free; close one, or load the model with more `sequences`"
                )
            self.cache.forget(number)
            slot = CacheSlot(number)
            self._slots = {**self._slots, number: slot}  # A leader may be going through the old one.
            return slot

    def close(self) -> None:
        for slot in self._slots.values():
            slot.close("the model is closed")
        self.cache.model.close()

    def empty(self, slot: CacheSlot) -> None:
        """Its memory is freed now, or else by the next step."""
        slot.job = None
        if slot.closed:  # Its number may be another's by now.
            return
        self.cache.forget(slot.number)
        if self._leader is None and self.cache.lock.acquire(blocking=False):
            try:
                with suppress(GraphkilnError):  # Such as that the model is closed.
                    self.cache.trim()
            finally:
                self.cache.lock.release()

    def check_room(self, start: int, count: int) -> None:
        if start + count > self.cache.context:
            raise GraphkilnError(
                f"the context is full: it holds {start} of {self.cache.context} tokens, and {count} more do not fit;"
                " reset it, or load the model with a larger context"
            )

    def join(self, slot: CacheSlot, job: Job) -> None:
        """The job takes the place of any that the sequence had."""
        slot.check_open()
        self._check_not_leading()
        slot.job = job
        if self._joins.empty():
            self._joins.put(None)

    def wait(self, slot: CacheSlot, job: Job) -> None:
        """Returns once the job has a result. Its error, if it fails, comes after the results that it has."""
        while True:
            slot.check_open()
            if slot.job is not job:
                raise GraphkilnError("the sequence was changed while text was being generated from it")
            if job.error and not job.ready:  # In this order, since a step may add results and then fail.
                raise job.error
            if job.ready:
                return
            self._lead_or_follow(job)

    def _lead_or_follow(self, job: Job) -> None:
        """An interrupt can break a `Condition` in the middle of its `wait`, so this has only plain locks."""
        self._check_not_leading()
        me = _Leader(threading.get_ident(), threading.Lock())
        with me.busy:
            try:
                with self._lock:
                    if job.ready or job.error:
                        return
                    leader = self._leader = self._leader or me
                if leader is me:
                    self._linger(me.thread)
                    with self.cache.lock:
                        self._lead(job)
            finally:
                if self._leader is me:
                    self._leader = None
        with leader.busy:
            pass

    def _linger(self, own_thread: int) -> None:
        """Without this, the first thread back from a shared `eval` would take the next step alone."""
        for slot, thread in self._expected:
            while thread != own_thread and not slot.closed and not slot.runnable_job():
                try:
                    self._joins.get(timeout=max(self._expected_until - time.perf_counter(), 0))
                except Empty:
                    return

    def _lead(self, own: Job) -> None:
        """The sequence that has waited longest goes next: alone if it reads a prompt, else with all that decode."""
        turns = list(filter(None, map(self._turn, self._slots.values())))
        if not turns:
            return
        oldest = min(turns, key=lambda turn: turn.slot.served)
        turns = [oldest] if oldest.unread > 1 else [turn for turn in turns if turn.unread == 1]
        try:
            self._step(turns, drafting=self.cache.takes_drafts and oldest.unread == 1)
        except Exception as error:
            if isinstance(error, NoMemoryError) and self._free_memory():
                return
            if [turn.job for turn in turns] == [own]:
                own.error = error
            # A foreign error that no sequence repeats came from a signal's handler, and is meant for this thread.
            elif not self._isolate(turns) and not isinstance(error, GraphkilnError | MemoryError):
                raise

    def _free_memory(self) -> bool:
        """Drops the prefix that has been idle longest, or else the checkpoints. It says whether there were any."""
        idle = sorted((slot for slot in self._slots.values() if slot.job is None), key=lambda slot: slot.served)
        if not (any(self.cache.forget(slot.number) for slot in idle) or self._give_up_checkpoints()):
            return False
        with suppress(NoMemoryError):
            self.cache.trim(fully=True)
        return True

    def _give_up_checkpoints(self) -> bool:
        """The present jobs make no more of them, or a step that is tried again would take the same memory again."""
        for slot in self._slots.values():
            if job := slot.job:
                job.marks = []
        return self.cache.forget_checkpoints()

    def _turn(self, slot: CacheSlot) -> _Turn | None:
        if slot.closed:
            self.cache.forget(slot.number)
        job = slot.runnable_job()
        if job is None or job.error:
            return None
        try:
            self.check_room(len(job.ids) - 1, 1)
        except GraphkilnError as error:
            job.error = error
            return None
        held = self.cache.keep(slot.number, job.ids, job.reusable, agreed=job.reused is not None)
        if job.reused is None:
            job.marks, job.reused = self.cache.marks_among(job.message_ends), len(held)
        return _Turn(slot, job, held)

    def _step(self, turns: list[_Turn], drafting: bool) -> None:
        began, unread = time.perf_counter(), turns[0].unread
        drafts = self._drafts(turns) if drafting else [[]] * len(turns)
        runs = [
            Run(slot.number, held, job.upcoming(len(held)) + draft, len(job.ids), job.marks)
            for (slot, job, held), draft in zip(turns, drafts, strict=True)
        ]
        count = len(runs[0].tokens) if turns[0].job.wants_every_row else 1 + len(drafts[0])
        starts = [len(run.held) + len(run.tokens) - count for run in runs]
        logits = self.cache.step(runs, count)
        self._steps, seconds = self._steps + 1, time.perf_counter() - began
        for (slot, job, _), rows, draft, start in zip(turns, logits, drafts, starts, strict=True):
            slot.served, job.seconds = self._steps, job.seconds + seconds
            try:
                if unread <= len(runs[0].tokens) or job.wants_every_row:
                    job.accept(rows, draft, start)
            except GraphkilnError as error:
                job.error = error
        self._expected = [(slot, job.thread) for slot, job, _ in turns if unread == 1 and isinstance(job, Evaluation)]
        self._expected_until = time.perf_counter() + _LINGER * seconds

    def _drafts(self, turns: list[_Turn]) -> list[list[int]]:
        """They are cut to the shortest. Padding the others would cost them more than a longer draft gains."""
        drafts = []
        for _, job, _ in turns:
            if not (draft := job.draft(self.cache.room_after(len(job.ids)))):
                return [[]] * len(turns)
            drafts.append(draft)
        return [draft[: min(map(len, drafts))] for draft in drafts]

    def _isolate(self, failed: list[_Turn]) -> bool:
        """Tries each sequence of a failed step by itself, and says whether any of them is at fault."""
        at_fault = False
        for slot, _, _ in failed:
            if turn := self._turn(slot):
                try:
                    self._step([turn], drafting=False)
                except Exception as error:
                    turn.job.error, at_fault = error, True
        return at_fault

    def _check_not_leading(self) -> None:
        if (leader := self._leader) and leader.thread == threading.get_ident():
            raise GraphkilnError("a signal's handler has interrupted a run, so it can only close the model, or raise")

    def _recover(self) -> None:
        """In a forked child, which lacks the thread that may have been leading."""
        if self._leader and self._leader.thread != threading.get_ident():
            self._leader, self._joins = None, SimpleQueue()
