"""Lends a model's sequences to requests. Each has a thread while it generates, and the model batches their steps."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from itertools import takewhile
from operator import eq

from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.sequence import Sequence
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.requests import CompletionRequest
from graphkiln.llm.server.tasks import Piece, Task
from graphkiln.llm.server.waiting import in_thread

# All chats start alike. If so little of a prompt counted as a match, they would take turns at overwriting one sequence.
_LEAST_MATCH = 0.1
_BLOCK = 64  # Tokens.

_Emit = Callable[[Piece], object]


class SequencePool:
    """Only the event loop's thread uses it, so it needs no lock."""

    def __init__(self, llm: LanguageModel, queue: int) -> None:
        self._llm, self._queue, self._admitted = llm, queue, 0
        self._free = [llm, *(llm.sequence() for _ in range(llm.sequences - 1))]  # The longest unused is first.
        self._salts: dict[Sequence, str | None] = dict.fromkeys(self._free)  # Of the request that each served last.
        self._turns = asyncio.Semaphore(llm.sequences)
        self._threads = ThreadPoolExecutor(llm.sequences, "graphkiln sequence")

    async def pieces(self, request: CompletionRequest) -> AsyncGenerator[Piece, None]:
        """The first is empty, and comes when the request is accepted. Closing the generator withdraws the request.

        Generation does not wait for the consumer, so a client that stops reading cannot keep a sequence.
        """
        made: asyncio.Queue[Piece | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        emit = partial(loop.call_soon_threadsafe, made.put_nowait)
        filling = loop.create_task(self._fill(request, emit))
        filling.add_done_callback(lambda _: made.put_nowait(None))
        try:
            while piece := await made.get():
                yield piece
                await asyncio.sleep(0)  # With a backlog, nothing else would let the loop notice that a client has left.
            filling.result()
        finally:
            filling.cancel()

    def close(self) -> None:
        self._threads.shutdown()

    async def _fill(self, request: CompletionRequest, emit: _Emit) -> None:
        if self._admitted == self._llm.sequences + self._queue:
            why = f"the server is busy: every sequence is in use, and the queue of {self._queue} is full"
            raise ApiError(why, HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._admitted += 1
        try:
            tasks = await in_thread(lambda _: request.tasks(self._llm))
            emit(Piece(0, [], []))
            waiting = iter(tasks)
            async with asyncio.TaskGroup() as group:
                for _ in tasks[: self._llm.sequences]:
                    group.create_task(self._work(waiting, request.cache_salt, emit))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._admitted -= 1

    async def _work(self, waiting: Iterator[Task], salt: str | None, emit: _Emit) -> None:
        """Each choice waits for its own turn, so a request with many does not keep the others out."""
        for task in waiting:
            async with self._turns:
                sequence, reuse = self._take(task, salt)
                try:
                    last = await in_thread(partial(task.run, sequence, reuse, emit), self._threads)
                finally:
                    self._free.append(sequence)
            emit(last)

    def _take(self, task: Task, salt: str | None) -> tuple[Sequence, int]:
        """A free sequence, and how many of its tokens the task may reuse."""
        reuse = {
            each: _reusable(each.tokens, task.ids, task.tokenizer.ends) if self._salts[each] == salt else 0
            for each in self._free
        }
        sequence = max(self._free, key=lambda each: reuse[each] if reuse[each] > _LEAST_MATCH * len(task.ids) else 0)
        self._free.remove(sequence)
        if self._salts[sequence] != salt:
            sequence.reset()
            self._salts[sequence] = salt
        return sequence, reuse[sequence]


def _reusable(held: list[int], prompt: list[int], ends: Container[int]) -> int:
    """Only whole messages and whole blocks count, so a guess at another client's text cannot be improved by steps."""
    shared = len(list(takewhile(bool, map(eq, held, prompt[:-1]))))
    if shared == len(held) and prompt[shared] in ends:  # The token that ended an answer is never read.
        return shared
    blocks = shared - shared % _BLOCK
    return next((end for end in range(shared, blocks, -1) if prompt[end - 1] in ends), blocks)
