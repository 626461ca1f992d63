"""The server's socket, and uvicorn on it."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from ipaddress import ip_address
from threading import Event

import uvicorn

from graphkiln.base.errors import GraphkilnError
from graphkiln.instruments.server import Viewer
from graphkiln.instruments.tokens import Tokens
from graphkiln.llm.encoders.encoder import Encoder
from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.server.app import application
from graphkiln.llm.server.front import with_front
from graphkiln.llm.server.pool import SequencePool
from graphkiln.llm.server.retrieval import Encoding

_IDLE = "Waiting for the model to run. Send the server a request."


class Server:
    """It takes its address at once, so that a mistake there shows before a model is loaded."""

    def __init__(self, host: str, port: int, key: str | None = None) -> None:
        if key is not None and (not key or key != key.strip()):
            raise GraphkilnError("an API key cannot be empty, nor start or end with a space")
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if key is None and not ip_address(address[0]).is_loopback:
                raise GraphkilnError(
                    f"{host} is not a loopback address, so it needs an API key; pass --api-key or set GRAPHKILN_API_KEY"
                )
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise GraphkilnError(f"cannot listen on {host!r:.60}, port {port}: {error}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Or a token would wait for an ACK.
        name, port, *_ = self._socket.getsockname()
        self.url = f"http://[{name}]:{port}" if family == socket.AF_INET6 else f"http://{name}:{port}"
        self._key, self._stopped = key, Event()

    @cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self._socket.getsockname()[1], self._key)

    @property
    def viewer_url(self) -> str:
        return f"{self.url}/?token={self._tokens.current}"

    def run(
        self, llm: LanguageModel | None, name: str, queue: int, scope: bool = False, encoders: Sequence[Encoder] = ()
    ) -> None:
        """Serves `llm` under `name`, and the encoders, until `stop` or a signal. It takes all of the model's sequences.

        With `scope`, the viewer shows the first of those models.
        """
        with ExitStack() as stack:
            pool = stack.enter_context(closing(SequencePool(llm, queue))) if llm else None
            encodings = [stack.enter_context(closing(Encoding(encoder, queue))) for encoder in encoders]
            viewer = Viewer((llm or encoders[0]).model, self._tokens, _IDLE) if scope else None
            app = application(llm, pool, name, self._key, viewer, encodings)
            front = with_front(app, has_key=self._key is not None)
            config = uvicorn.Config(front, ws="none", lifespan="off", log_config=None, access_log=False)
            _Uvicorn(config, self._stopped).run([self._socket])

    def stop(self) -> None:
        """From any thread."""
        self._stopped.set()

    def close(self) -> None:
        self._socket.close()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopped: Event) -> None:
        super().__init__(config)
        self._stopped = stopped

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stopped.is_set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A stream may never end. Once its connection is cut, a request winds up as if its client had left."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)
