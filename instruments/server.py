"""Serves a model's scope on loopback: its frames as server-sent events, and the viewer that draws them."""

import json
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import parse_qsl

from graphkiln.base.errors import GraphkilnError, ScopeTakenError
from graphkiln.engine.session import Handle
from graphkiln.instruments.scoping import Views, open_scope

_log = logging.getLogger(__name__)

_POLL_S = 0.1  # How long a departed reader, or a closed server, can go unnoticed.
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_SCRIPTS = ("colour", "dagre.min", "dom", "drawing", "graph", "layout", "main", "panel", "runs", "stream", "viewport")
_FILES = {"/": "index.html", "/viewer.css": "viewer.css"} | {f"/{name}.js": f"{name}.js" for name in _SCRIPTS}
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class ScopeServer:
    """A running server. The model's scope is open only while someone reads the stream."""

    def __init__(self, model: Handle, port: int) -> None:
        try:
            self._listener = _Listener(model, port)
        except (OSError, OverflowError, TypeError) as error:
            raise GraphkilnError(f"cannot serve the scope on port {port}: {error}") from None
        self.url = f"http://127.0.0.1:{self._listener.server_port}/"
        threading.Thread(target=self._listener.serve_forever, args=(_POLL_S,), name="scope server", daemon=True).start()

    def close(self) -> None:
        """Stop serving. The scope is free again when this returns."""
        self._listener.shutdown()
        self._listener.server_close()
        self._listener.end_streams()
        self._listener.views.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve_scope(model: object, port: int = 0) -> ScopeServer:
    """Show the runs of `model` at the returned server's `url`, from a background thread. Port 0 takes any free one."""
    if not isinstance(model := getattr(model, "_model", model), Handle):  # A language model has one inside.
        raise GraphkilnError(f"serve_scope takes a compiled model or a language model, not a {type(model).__name__}")
    if model._session.closed:
        raise GraphkilnError("the model is closed")
    return ScopeServer(model, port)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 32  # A browser asks for all the viewer's files at once.

    def __init__(self, model: Handle, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.model, self.views = model, Views()
        self._streams: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._ended = False

    @contextmanager
    def streaming(self, connection: socket.socket) -> Iterator[None]:
        with self._changed:
            if self._ended:
                raise ConnectionAbortedError
            self._streams.add(connection)
        try:
            yield
        finally:
            with self._changed:
                self._streams.remove(connection)
                self._changed.notify_all()

    def end_streams(self) -> None:
        """Cutting the sockets also wakes a thread that is blocked on a reader who stopped reading."""
        with self._changed:
            self._ended = True
            for connection in self._streams:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._streams)


class _Handler(BaseHTTPRequestHandler):
    server: _Listener

    def handle(self) -> None:
        with suppress(ConnectionError):  # Hanging up is how a reader ends a stream.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug("%r", format % args)

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if self._is_foreign():
            self._refuse(HTTPStatus.FORBIDDEN, "the scope is served only to its own page on this machine")
        elif path == "/scope/stream":
            self._stream(dict(parse_qsl(query)))
        elif name := _FILES.get(path):
            self._begin(HTTPStatus.OK, _CONTENT_TYPES[PurePath(name).suffix])
            self.wfile.write((files("graphkiln.instruments") / "viewer" / name).read_bytes())
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "no such page")

    def _is_foreign(self) -> bool:
        """Host stops DNS rebinding, and Origin other sites' scripts. Any port will do, for the sake of SSH tunnels."""
        host = self.headers.get("Host", "").lower()
        origin = self.headers.get("Origin", f"http://{host}")
        return host.rsplit(":", 1)[0] not in _LOOPBACK_NAMES or origin != f"http://{host}"

    def _stream(self, query: dict[str, str]) -> None:
        # An <img> on another site sends no Origin. It could not read the frames, but it would take the scope.
        if self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return self._refuse(HTTPStatus.FORBIDDEN, "another site cannot open the scope")
        begun = False

        def progress(done: int, total: int) -> None:
            """Otherwise the answer waits for the scope, so that a client may run the model as soon as it has that."""
            nonlocal begun
            if _has_hung_up(self.connection):
                raise ConnectionAbortedError
            if "progress" in query:
                if not begun:
                    self._begin(HTTPStatus.OK, "text/event-stream")
                begun = True
                self._tell(f"Compiling kernels: {done} of {total}…" if total else "Planning the scope…")

        server, pattern, mode = self.server, query.get("filter"), query.get("mode", "values")
        with server.streaming(self.connection):
            try:
                scope = open_scope(server.model._session, pattern, mode, server.views, progress)
            except GraphkilnError as error:
                status = (
                    HTTPStatus.SERVICE_UNAVAILABLE if isinstance(error, ScopeTakenError) else HTTPStatus.BAD_REQUEST
                )
                return self._tell(f"!{error}") if begun else self._refuse(status, str(error))
            with scope:
                if not begun:
                    self._begin(HTTPStatus.OK, "text/event-stream")
                if "progress" in query:
                    self._tell("Waiting for the model to run…")
                while not (_has_hung_up(self.connection) or scope._closed):
                    if (frame := scope.next_frame(timeout=_POLL_S)) is not None:
                        self.wfile.write(f"data: {json.dumps(frame, separators=(',', ':'))}\n\n".encode())
            if server.model._session.closed:
                server.views.clear()
        return None

    def _tell(self, news: str) -> None:
        """As a comment in the stream. After a "!", it is why there will be no frames."""
        self.wfile.write(f": {' '.join(news.split())}\n\n".encode(errors="replace"))

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._begin(status, "text/plain")
        self.wfile.write(reason.encode(errors="replace"))

    def _begin(self, status: HTTPStatus, content_type: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": f"{content_type}; charset=utf-8", **_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()


def _has_hung_up(connection: socket.socket) -> bool:
    """A failed write would tell too, but an idle model causes no writes."""
    connection.setblocking(False)
    try:
        return not connection.recv(4096)
    except BlockingIOError:
        return False
    finally:
        connection.setblocking(True)
