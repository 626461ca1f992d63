"""Serves a model's scope on loopback: its frames as server-sent events, and the viewer that draws them."""

import json
import logging
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from ipaddress import ip_address
from pathlib import PurePath
from typing import Any, Protocol, Self
from urllib.parse import parse_qsl

from graphkiln.base.errors import GraphkilnError, ScopeTakenError
from graphkiln.engine.session import Handle
from graphkiln.instruments.scoping import Views, open_scope
from graphkiln.instruments.tokens import Tokens
from graphkiln.instruments.turns import Turns

_log = logging.getLogger(__name__)

_POLL_S = 0.1  # How long a departed client, or a closed server, can go unnoticed.
_SCRIPTS = ("colour", "dagre.min", "dom", "drawing", "graph", "layout", "main", "panel", "runs", "stream", "viewport")
_FILES = {"/": "index.html", "/viewer.css": "viewer.css"} | {f"/{name}.js": f"{name}.js" for name in _SCRIPTS}
_STREAM, _PASS, _PROOF = "/scope/stream", "/scope/pass", "/scope/proof"
NEEDS_TOKEN = "the token is missing or wrong; open the whole URL that the server printed"
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ScopeServer:
    """A running server. The model's scope is open only while someone reads the stream."""

    def __init__(self, model: Handle, port: int) -> None:
        try:
            self._listener = _Listener(model, port)
        except (OSError, OverflowError, TypeError) as error:
            raise GraphkilnError(f"cannot serve the scope on port {port}: {error}") from None
        self.url = f"http://127.0.0.1:{self._listener.server_port}/?token={self._listener.viewer.tokens.current}"
        threading.Thread(target=self._listener.serve_forever, args=(_POLL_S,), name="scope server", daemon=True).start()

    def close(self) -> None:
        """Stop serving. The scope is free again when this returns."""
        self._listener.shutdown()
        self._listener.server_close()
        self._listener.end_streams()
        self._listener.viewer.views.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve_scope(model: object, port: int = 0) -> ScopeServer:
    """Show the runs of `model` at the returned server's `url`, from a background thread. Port 0 takes any free one."""
    if not isinstance(model := getattr(model, "model", model), Handle):  # A language model has one inside.
        raise GraphkilnError(f"serve_scope takes a compiled model or a language model, not a {type(model).__name__}")
    if model.session.programs.closed:
        raise GraphkilnError("the model is closed")
    return ScopeServer(model, port)


def is_foreign(host: str, origin: str | None) -> bool:
    """Host stops DNS rebinding, and Origin other sites' scripts. Any port will do, for the sake of SSH tunnels."""
    host = host.lower()
    name = re.sub(r":\d*$", "", host).removeprefix("[").removesuffix("]")
    try:
        return origin not in (None, f"http://{host}") or not (name == "localhost" or ip_address(name).is_loopback)
    except ValueError:
        return True


class Client(Protocol):
    """The client of one request. Any method may raise `ConnectionError` once it has left."""

    def has_left(self) -> bool: ...
    def begin(self, status: HTTPStatus, headers: Mapping[str, str]) -> None: ...
    def write(self, data: bytes) -> None: ...


class Viewer:
    """Answers requests for the viewer's files and for a model's frames, under any HTTP server."""

    PATHS = (*_FILES, _STREAM, _PASS, _PROOF)

    def __init__(self, model: Handle, tokens: Tokens, idle: str = "Waiting for the model to run…") -> None:
        """`idle` is what a page says until the first frame."""
        self._model, self.tokens, self._idle = model, tokens, idle
        self.views, self._turns = Views(), Turns()

    def admits(self, path: str, query: str) -> bool:
        """The server must ask this before `answer`. The scripts and the styles are no secret."""
        return path not in ("/", _STREAM, _PASS) or self.tokens.accepts(dict(parse_qsl(query)).get("token", ""))

    def answer(self, client: Client, path: str, query: str, fetch_site: str | None) -> None:
        """`fetch_site` is the header Sec-Fetch-Site. A stream lasts until its client leaves, or the model closes."""
        asked = dict(parse_qsl(query))
        if name := _FILES.get(path):
            _begin(client, HTTPStatus.OK, _CONTENT_TYPES[PurePath(name).suffix])
            client.write((files("graphkiln.instruments") / "viewer" / name).read_bytes())
        elif path == _PASS:
            _begin(client, HTTPStatus.OK, "text/plain")
            client.write(self.tokens.new_pass().encode())
        elif path == _PROOF:
            _begin(client, HTTPStatus.OK, "text/plain")
            client.write(self.tokens.proof(asked.get("nonce", ""), asked.get("challenge", "")).encode())
        elif path != _STREAM:
            _refuse(client, HTTPStatus.NOT_FOUND, "no such page")
        elif fetch_site not in (None, "none", "same-origin"):
            # An <img> on another site sends no Origin. It could not read the frames, but it would take the scope.
            _refuse(client, HTTPStatus.FORBIDDEN, "another site cannot open the scope")
        else:
            try:
                with self._turns.of(asked["tab"]) if "tab" in asked else nullcontext():
                    self._stream(client, asked)
            except ScopeTakenError as error:
                _refuse(client, HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def _stream(self, client: Client, query: dict[str, str]) -> None:
        begun = False

        def progress(done: int, total: int) -> None:
            """Otherwise the answer waits for the scope, so that a client may run the model as soon as it has that."""
            nonlocal begun
            if client.has_left():
                raise ConnectionAbortedError
            if "progress" in query:
                if not begun:
                    _begin(client, HTTPStatus.OK, "text/event-stream")
                begun = True
                _tell(client, f"Compiling kernels: {done} of {total}…" if total else "Planning the scope…")

        programs = self._model.session.programs
        try:
            scope = open_scope(programs, query.get("filter"), query.get("mode", "values"), self.views, progress)
        except GraphkilnError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE if isinstance(error, ScopeTakenError) else HTTPStatus.BAD_REQUEST
            return _tell(client, f"!{error}") if begun else _refuse(client, status, str(error))
        with scope:
            if not begun:
                _begin(client, HTTPStatus.OK, "text/event-stream")
            if "progress" in query:
                _tell(client, self._idle)
            while not (client.has_left() or scope.closed):
                if (frame := scope.next_frame(timeout=_POLL_S)) is not None:
                    client.write(f"data: {json.dumps(frame, separators=(',', ':'))}\n\n".encode())
        if programs.closed:
            self.views.clear()
        return None


def _tell(client: Client, news: str) -> None:
    """As a comment in the stream. After a "!", it is why there will be no frames."""
    client.write(f": {' '.join(news.split())}\n\n".encode(errors="replace"))


def _refuse(client: Client, status: HTTPStatus, reason: str) -> None:
    _begin(client, status, "text/plain")
    client.write(reason.encode(errors="replace"))


def _begin(client: Client, status: HTTPStatus, content_type: str) -> None:
    client.begin(status, {"Content-Type": f"{content_type}; charset=utf-8", **_HEADERS})


class _Listener(ThreadingHTTPServer):
    request_queue_size = 32  # A browser asks for all the viewer's files at once.

    def __init__(self, model: Handle, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.viewer = Viewer(model, Tokens(self.server_port))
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
        _log.debug("%r", re.sub(r"token=\w+", "token=...", format % args))

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if is_foreign(self.headers.get("Host", ""), self.headers.get("Origin")):
            _refuse(self, HTTPStatus.FORBIDDEN, "the scope is served only to its own page on this machine")
        elif not self.server.viewer.admits(path, query):
            _refuse(self, HTTPStatus.FORBIDDEN, NEEDS_TOKEN)
        else:
            with self.server.streaming(self.connection):
                self.server.viewer.answer(self, path, query, self.headers.get("Sec-Fetch-Site"))

    def has_left(self) -> bool:
        """A failed write would tell too, but an idle model causes no writes."""
        self.connection.setblocking(False)
        try:
            return not self.connection.recv(4096)
        except BlockingIOError:
            return False
        finally:
            self.connection.setblocking(True)

    def begin(self, status: HTTPStatus, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def write(self, data: bytes) -> None:
        self.wfile.write(data)
