"""Decides who may use the server: whoever has the key, or without one, this machine's programs but no web site."""

import os
from base64 import b64decode
from dataclasses import dataclass
from http import HTTPStatus
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from graphkiln.instruments.server import NEEDS_TOKEN, Viewer, is_foreign
from graphkiln.llm.server.errors import ApiError


@dataclass
class AccessGuard:
    app: ASGIApp
    key: str | None
    viewer: Viewer | None  # Its token serves as the key, for its own paths.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        viewer = self.viewer if scope["path"] in Viewer.PATHS else None
        is_admitted = viewer is not None and viewer.admits(scope["path"], scope["query_string"].decode("latin-1"))
        error = self._objection(Headers(scope=scope), viewer is not None, is_admitted)
        await (error.response() if error else self.app)(scope, receive, send)

    def _objection(self, headers: Headers, is_page: bool, is_admitted: bool) -> ApiError | None:
        if self.key is None:
            if is_foreign(headers.get("Host", ""), headers.get("Origin")):
                why = "without an API key, the server answers only under a loopback name, and not to other web sites"
                return ApiError(why, HTTPStatus.FORBIDDEN)
            if is_page and not is_admitted:
                return ApiError(NEEDS_TOKEN, HTTPStatus.FORBIDDEN)
        elif is_admitted:
            return None
        elif not compare_digest(_offered_key(headers.get("Authorization", ""), is_page), os.fsencode(self.key)):
            why = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            challenge = {"WWW-Authenticate": 'Basic realm="graphkiln", charset="UTF-8"' if is_page else "Bearer"}
            return ApiError(why, HTTPStatus.UNAUTHORIZED, code="invalid_api_key", headers=challenge)
        return None


def _offered_key(authorization: str, is_page: bool) -> bytes:
    """A browser sends the key as a password. It would add that to other sites' requests too, so the API takes none."""
    scheme, _, credentials = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic" and is_page:
        try:
            return b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.strip() if scheme.lower() == b"bearer" else b""
