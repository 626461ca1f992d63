"""The scope's viewer as a route of the server."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from threading import Event

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from graphkiln.instruments.server import Viewer
from graphkiln.llm.server.waiting import in_thread, while_connected


@dataclass
class Viewing:
    viewer: Viewer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, site = asyncio.get_running_loop(), Headers(scope=scope).get("Sec-Fetch-Site")

        def answer(left: Event) -> None:
            browser = _Browser(send, loop, left)
            with suppress(ConnectionError):
                self.viewer.answer(browser, scope["path"], scope["query_string"].decode("latin-1"), site)
                browser.end()

        await while_connected(receive, in_thread(answer))


@dataclass
class _Browser:
    """Its thread waits for each write, so a slow browser skips frames, and none pile up."""

    send: Send
    loop: asyncio.AbstractEventLoop
    left: Event

    def has_left(self) -> bool:
        return self.left.is_set()

    def begin(self, status: HTTPStatus, headers: Mapping[str, str]) -> None:
        self._post({"type": "http.response.start", "status": status.value, "headers": Headers(headers).raw})

    def write(self, data: bytes) -> None:
        self._post({"type": "http.response.body", "body": data, "more_body": True})

    def end(self) -> None:
        self._post({"type": "http.response.body"})

    def _post(self, message: Message) -> None:
        async def post() -> None:
            await self.send(message)

        asyncio.run_coroutine_threadsafe(post(), self.loop).result()
