"""Reads a request's body, up to a limit."""

from http import HTTPStatus

from starlette.requests import Request

from graphkiln.llm.server.errors import ApiError


async def read_body(request: Request, limit: int) -> bytes:
    """One that is too large is refused as soon as its header or its bytes show that."""
    body, declared = bytearray(), int(request.headers.get("Content-Length", 0))
    if declared <= limit:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise ApiError(f"the request is larger than {limit} bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
