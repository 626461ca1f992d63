"""The routes of the server."""

import time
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
from graphkiln.llm.server.chats import ChatRequest
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.guard import AccessGuard
from graphkiln.llm.server.pool import SequencePool
from graphkiln.llm.server.replies import ChatReply, Reply, TextReply
from graphkiln.llm.server.requests import CompletionRequest, TextRequest
from graphkiln.llm.server.responses import ResponseReply, ResponseRequest
from graphkiln.llm.server.viewing import Viewing
from graphkiln.llm.server.waiting import while_connected

_ENDPOINTS: dict[str, tuple[type[CompletionRequest], type[Reply]]] = {
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/responses": (ResponseRequest, ResponseReply),
    "/v1/completions": (TextRequest, TextReply),
}
_BODY_BYTES, _BYTES_A_TOKEN = 1 << 20, 32  # A body may have the first, and the second for each token of the context.


def application(llm: LanguageModel, pool: SequencePool, name: str, key: str | None, scope: bool) -> Starlette:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "graphkiln"}

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise ApiError(f"the server has only the model {name!r}", HTTPStatus.NOT_FOUND, "model", "model_not_found")
        return JSONResponse(card)

    limit = _BODY_BYTES + _BYTES_A_TOKEN * llm.context
    routes = [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    routes += [Route(at, _Completing(*forms, pool, name, limit), methods=["POST"]) for at, forms in _ENDPOINTS.items()]
    if scope:
        viewing = Viewing(Viewer(llm.model))
        routes += [Route(path, viewing, methods=["GET"]) for path in Viewer.PATHS]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
    return Starlette(routes=routes, middleware=[Middleware(AccessGuard, key)], exception_handlers=handlers)


@dataclass
class _Completing:
    request_type: type[CompletionRequest]
    reply_type: type[Reply]
    pool: SequencePool
    model: str
    limit: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            request = self.request_type.parse(await self._body(Request(scope, receive)))
            await while_connected(receive, self._answer(request, scope, receive, send))

    async def _body(self, request: Request) -> bytes:
        """One that is too large is refused as soon as its header or its bytes show that."""
        body, declared = bytearray(), int(request.headers.get("Content-Length", 0))
        if declared <= self.limit:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self.limit:
                    break
            else:
                return bytes(body)
        raise ApiError(f"the request is larger than {self.limit} bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _answer(self, request: CompletionRequest, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self.reply_type(request, self.model)
        async with aclosing(self.pool.pieces(request)) as pieces:
            await anext(pieces)  # Until the request is accepted, an error can still have its own status.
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
