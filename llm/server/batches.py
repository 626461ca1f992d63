"""Runs the texts of all waiting requests together, in batches, on an encoder's own thread."""

import logging
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from graphkiln.ir.dtypes import Array
from graphkiln.llm.encoders.encoder import Encoder, Row

_log = logging.getLogger(__name__)

_TOKENS = 2048  # Of a batch. More would be no faster, and would keep new requests waiting longer.
_POSITIONS = 8 * _TOKENS  # With its padding, which takes some memory even if it is not computed.


class _Job:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.future: Future[list[Array]] = Future()
        # Texts of like length go together, for the sake of a model whose padding cannot be skipped.
        self.left = sorted(range(len(rows)), key=lambda number: len(rows[number].tokens.ids))
        self._results: dict[int, Array] = {}

    def deliver(self, number: int, result: Array) -> None:
        self._results[number] = result
        if len(self._results) == len(self.rows):
            with suppress(InvalidStateError):  # Its client has left.
                self.future.set_result([self._results[number] for number in range(len(self.rows))])

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class BatchQueue:
    """Requests take turns at adding a text to the batch, so a large one does not hold up a small one."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._closed = encoder, False
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="graphkiln encoder", daemon=True)
        self._thread.start()

    def submit(self, rows: list[Row]) -> Future[list[Array]]:
        """A result for each row. Cancelling the future withdraws the rows that have not begun."""
        job = _Job(rows)
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                batch = self._next_batch()
            if batch:
                self._run(batch)

    def _next_batch(self) -> list[tuple[_Job, int]]:
        batch: list[tuple[_Job, int]] = []
        tokens = longest = 0
        while self._jobs:
            job = self._jobs[0]
            if job.future.done():
                self._jobs.popleft()
                continue
            length = len(job.rows[job.left[-1]].tokens.ids)
            tokens, longest = tokens + length, max(longest, length)
            fits = self._encoder.shares and tokens <= _TOKENS and longest * (len(batch) + 1) <= _POSITIONS
            if batch and not fits:
                break
            batch.append((self._jobs.popleft(), job.left.pop()))
            if job.left:
                self._jobs.append(job)
        return batch

    def _run(self, batch: list[tuple[_Job, int]]) -> None:
        """A text that makes the model fail takes only its own request with it."""
        try:
            results = self._encoder.run([job.rows[number] for job, number in batch])
        except Exception as error:
            jobs = dict.fromkeys(job for job, _ in batch)
            for job in jobs:
                if len(jobs) > 1:
                    self._run([each for each in batch if each[0] is job])
                else:
                    _log.error("a request has failed: %s", error)
                    job.fail(error)
            return
        for (job, number), result in zip(batch, results, strict=True):
            job.deliver(number, result)
