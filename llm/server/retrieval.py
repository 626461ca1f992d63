"""The routes for embeddings and for reranking."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import numpy as np
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array
from graphkiln.llm.encoders.encoder import Embedder, Encoder, Row
from graphkiln.llm.server.batches import BatchQueue
from graphkiln.llm.server.bodies import read_body
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.retrieval_requests import EmbeddingRequest, EncoderRequest, RerankRequest
from graphkiln.llm.server.waiting import in_thread, while_connected

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
_BODY_BYTES = 16 << 20
_LARGE_BYTES = 1 << 18
_AT_ONCE = 64  # The requests that count as running, since about so many short texts fill a batch.


class Encoding:
    """The endpoint of one encoder. Only the event loop's thread calls it."""

    def __init__(self, encoder: Encoder, queue: int) -> None:
        self.encoder, self._queue, self._admitted = encoder, queue, 0
        self.path = EMBEDDINGS if isinstance(encoder, Embedder) else RERANK
        self._form: type[EncoderRequest[Any]] = EmbeddingRequest if self.path == EMBEDDINGS else RerankRequest
        self._batches = BatchQueue(encoder)
        # Large bodies wait for each other. Otherwise a few would take all the threads that other requests need.
        self._large = ThreadPoolExecutor(1, "graphkiln tokenizer")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            body = await read_body(Request(scope, receive), _BODY_BYTES)
            await while_connected(receive, self._answer(body, scope, receive, send))

    def close(self) -> None:
        self._batches.close()
        self._large.shutdown(cancel_futures=True)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admitted == _AT_ONCE + self._queue:
            why = f"the server is busy: {_AT_ONCE} requests are running, and the queue of {self._queue} is full"
            raise ApiError(why, HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._admitted += 1
        try:
            threads = self._large if len(body) > _LARGE_BYTES else None
            request, rows = await asyncio.get_running_loop().run_in_executor(threads, self._read, body)
            results = await asyncio.wrap_future(self._batches.submit(rows))
            response = await in_thread(lambda _: self._response(request, rows, results))
        except GraphkilnError as error:
            raise ApiError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from None
        finally:
            self._admitted -= 1
        await response(scope, receive, send)

    def _read(self, body: bytes) -> tuple[EncoderRequest[Any], list[Row]]:
        request = self._form.parse(body)
        return request, request.rows(self.encoder)

    def _response(self, request: EncoderRequest[Any], rows: list[Row], results: list[Array]) -> Response:
        if not np.isfinite(results).all():
            raise GraphkilnError("the model's result holds a NaN or an infinity; `graphkiln check` can find its cause")
        tokens = sum(len(row.tokens.ids) for row in rows)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = request.reply(results) | {"model": self.encoder.name, "usage": usage}
        # With `json`, a million floats would hold the interpreter's lock, and so every other client, far longer.
        return Response(to_json(reply), media_type="application/json")
