"""Serves a model's scope on loopback: its frames as server-sent events, and the viewer that draws them."""

import json
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import parse_qsl

from graphkiln.base.errors import GraphkilnError, ScopeTakenError
from graphkiln.engine.session import Handle
from graphkiln.instruments.scoping import open_scope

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve_scope(model: Handle, port: int = 0) -> ScopeServer:
    """Show the runs of `model` at the returned server's `url`, from a background thread. Port 0 takes any free one."""
    return ScopeServer(model, port)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 32  # A browser asks for all the viewer's files at once.

    def __init__(self, model: Handle, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.model = model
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
        with self.server.streaming(self.connection), ExitStack() as stack:
            try:
                scope = open_scope(self.server.model._session, query.get("filter"), query.get("mode", "values"))
            except ScopeTakenError as error:
                return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
            except GraphkilnError as error:
                return self._refuse(HTTPStatus.BAD_REQUEST, str(error))
            stack.enter_context(scope)
            self._begin(HTTPStatus.OK, "text/event-stream")
            while not _has_hung_up(self.connection):
                if (frame := scope.next_frame(timeout=_POLL_S)) is not None:
                    self.wfile.write(f"data: {json.dumps(frame, separators=(',', ':'))}\n\n".encode())
        return None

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
