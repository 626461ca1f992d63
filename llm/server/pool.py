"""Lends a model's sequences to requests. Each has a thread while it generates, and the model batches their steps."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http import HTTPStatus
from itertools import takewhile
from operator import eq
from threading import Event
from typing import Any, NamedTuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.sequence import Sequence
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.requests import CompletionRequest
from graphkiln.llm.server.waiting import in_thread
from graphkiln.llm.usage import Logprob, Usage

_log = logging.getLogger(__name__)

# All chats start alike. If so little of a prompt counted as a match, they would take turns at overwriting one sequence.
_LEAST_MATCH = 0.1


class Piece(NamedTuple):
    text: str
    logprobs: list[Logprob]  # Of the tokens since the piece before.
    usage: Usage | None = None  # Only the last piece has it.


class SequencePool:
    """Only the event loop's thread uses it, so it needs no lock."""

    def __init__(self, llm: LanguageModel, queue: int) -> None:
        self._llm, self._queue, self._admitted = llm, queue, 0
        self._free = [llm, *(llm.sequence() for _ in range(llm.sequences - 1))]  # The longest unused is first.
        self._turns = asyncio.Semaphore(llm.sequences)
        self._threads = ThreadPoolExecutor(llm.sequences, "graphkiln sequence")

    async def pieces(self, request: CompletionRequest) -> AsyncGenerator[Piece, None]:
        """The first is empty, and comes when the request is accepted. Closing the generator withdraws the request.

        Generation does not wait for the consumer, so a client that stops reading cannot keep a sequence.
        """
        made: asyncio.Queue[Piece | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        task = loop.create_task(self._fill(request, lambda piece: loop.call_soon_threadsafe(made.put_nowait, piece)))
        task.add_done_callback(lambda _: made.put_nowait(None))
        try:
            while piece := await made.get():
                yield piece
                await asyncio.sleep(0)  # With a backlog, nothing else would let the loop notice that a client has left.
            yield task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        self._threads.shutdown()

    async def _fill(self, request: CompletionRequest, emit: Callable[[Piece], object]) -> Piece:
        if self._admitted == self._llm.sequences + self._queue:
            why = f"the server is busy: every sequence is in use, and the queue of {self._queue} is full"
            raise ApiError(why, HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._admitted += 1
        try:
            ids = await in_thread(lambda _: self._prompt_ids(request))
            arguments = request.arguments(room=self._llm.context - len(ids))
            emit(Piece("", []))
            async with self._turns:
                sequence = max(self._free, key=lambda each: _match(each.tokens, ids))
                self._free.remove(sequence)
                try:
                    return await in_thread(partial(_generate, sequence, ids, arguments, emit), self._threads)
                finally:
                    self._free.append(sequence)
        finally:
            self._admitted -= 1

    def _prompt_ids(self, request: CompletionRequest) -> list[int]:
        param, context = "messages" if request.chat else "prompt", self._llm.context
        try:
            ids = request.prompt_ids(self._llm)
        except GraphkilnError as error:
            raise ApiError(str(error), param=param) from None
        if len(ids) >= context:
            why = f"the prompt has {len(ids)} tokens, and must leave room for an answer in the context of {context}"
            raise ApiError(why, param=param, code="context_length_exceeded")
        return ids


def _match(held: list[int], prompt: list[int]) -> int:
    shared = len(list(takewhile(bool, map(eq, held, prompt))))
    return shared if shared > _LEAST_MATCH * len(prompt) else 0


def _generate(
    sequence: Sequence, ids: list[int], arguments: dict[str, Any], emit: Callable[[Piece], object], cancelled: Event
) -> Piece:
    """Returns the last piece, which is thus sent only once the sequence is free for its client's next request."""
    sent = 0
    try:
        with closing(sequence.generate(ids, **arguments)) as texts:
            while not cancelled.is_set() and (text := next(texts, None)) is not None:
                logprobs = sequence.usage.logprobs[sent:]
                emit(Piece(text, logprobs))
                sent += len(logprobs)
    except GraphkilnError as error:
        _log.error("a request has failed: %s", error)
        raise ApiError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from None
    return Piece("", sequence.usage.logprobs[sent:], sequence.usage)
