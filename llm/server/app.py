"""The routes of the server."""

import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from graphkiln.instruments.server import Viewer
from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.server.bodies import read_body
from graphkiln.llm.server.chats import ChatRequest
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.guard import AccessGuard
from graphkiln.llm.server.pool import SequencePool
from graphkiln.llm.server.replies import ChatReply, Reply, TextReply
from graphkiln.llm.server.requests import CompletionRequest, TextRequest
from graphkiln.llm.server.responses import ResponseReply, ResponseRequest
from graphkiln.llm.server.retrieval import EMBEDDINGS, RERANK, Encoding
from graphkiln.llm.server.viewing import Viewing
from graphkiln.llm.server.waiting import while_connected

_ENDPOINTS: dict[str, tuple[type[CompletionRequest], type[Reply]]] = {
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/responses": (ResponseRequest, ResponseReply),
    "/v1/completions": (TextRequest, TextReply),
}
_STARTED_WITH = {EMBEDDINGS: "--embeddings", RERANK: "--reranker"} | dict.fromkeys(_ENDPOINTS, "a language model")
_BODY_BYTES, _BYTES_A_TOKEN = 1 << 20, 32  # A body may have the first, and the second for each token of the context.


def application(
    llm: LanguageModel | None,
    pool: SequencePool | None,
    name: str,
    key: str | None,
    viewer: Viewer | None,
    encodings: Sequence[Encoding],
) -> Starlette:
    names = ([name] if llm else []) + [each.encoder.name for each in encodings]
    card = {"object": "model", "created": int(time.time()), "owned_by": "graphkiln"}

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [{"id": each, **card} for each in names]})

    async def model(request: Request) -> Response:
        if (asked := request.path_params["name"]) not in names:
            why = f"the server has only the model {' and the model '.join(map(repr, names))}"
            raise ApiError(why, HTTPStatus.NOT_FOUND, "model", "model_not_found")
        return JSONResponse({"id": asked, **card})

    routes = [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    if llm and pool:
        limit = _BODY_BYTES + _BYTES_A_TOKEN * llm.context
        for at, forms in _ENDPOINTS.items():
            routes.append(Route(at, _Completing(*forms, llm, pool, name, limit), methods=["POST"]))
    routes += [Route(each.path, each, methods=["POST"]) for each in encodings]
    served = {route.path for route in routes}
    routes += [Route(path, _not_served, methods=["GET", "POST"]) for path in _STARTED_WITH if path not in served]
    if viewer:
        routes += [Route(path, Viewing(viewer), methods=["GET"]) for path in Viewer.PATHS]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
    return Starlette(routes=routes, middleware=[Middleware(AccessGuard, key, viewer)], exception_handlers=handlers)


async def _not_served(request: Request) -> Response:
    path = request.scope["path"]
    raise ApiError(f"for {path}, the server must be started with {_STARTED_WITH[path]}", HTTPStatus.NOT_FOUND)


@dataclass
class _Completing:
    request_type: type[CompletionRequest]
    reply_type: type[Reply]
    llm: LanguageModel
    pool: SequencePool
    model: str
    limit: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            request = self.request_type.parse(await read_body(Request(scope, receive), self.limit))
            await while_connected(receive, self._answer(request, scope, receive, send))

    async def _answer(self, request: CompletionRequest, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.pool.pieces(request)) as pieces:
            await anext(pieces)  # Until the request is accepted, an error can still have its own status.
            warnings = request.warnings(self.llm)
            reply = self.reply_type(request, {"model": self.model} | ({"warnings": warnings} if warnings else {}))
            if request.stream:
                headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
                await StreamingResponse(reply.events(pieces), headers=headers).stream_response(send)
            else:
                await JSONResponse(await reply.whole(pieces))(scope, receive, send)


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            why = f"{request.method} {request.scope['path']!r:.100}: {error.detail.lower()}"
            return ApiError(why, HTTPStatus(error.status_code), headers=dict(error.headers or {})).response()
    return ApiError("the server has failed; its log says why", HTTPStatus.INTERNAL_SERVER_ERROR).response()
