"""The token in a viewer's URL, which keeps the machine's other users from the tensors.

It ends with its server, since to load a URL gives its token to whoever has the port then. An open page trades it for a
*pass*, which is signed with a secret of the user. So the page may stay through a restart, and it never shows that pass
to another user's server.
"""

import hmac
import os
import secrets
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

from platformdirs import user_state_path

_SECRET_BYTES, _TOKEN_BYTES = 32, 24
_NONCE_DIGITS, _SIGNATURE_DIGITS = 16, 32


class Tokens:
    """Those of one port. A new API `key` ends all passes that were made under the last."""

    def __init__(self, port: int, key: str | None = None) -> None:
        self._secret = hmac.digest(_users_secret(), repr((port, key)).encode(), sha256)
        self.current = secrets.token_hex(_TOKEN_BYTES)

    def new_pass(self) -> str:
        return self._signed(secrets.token_hex(_NONCE_DIGITS // 2))

    def accepts(self, token: str) -> bool:
        """This server's token, or a pass."""
        valid = self.current, self._signed(token[:_NONCE_DIGITS])
        return token.isascii() and any(hmac.compare_digest(token, each) for each in valid)

    def proof(self, nonce: str, challenge: str) -> str:
        """Shows a page that this server knows its pass. Another user's may have taken the port meanwhile."""
        return sha256(f"{self._signed(nonce)} {challenge}".encode()).hexdigest()

    def _signed(self, nonce: str) -> str:
        return nonce + hmac.digest(self._secret, nonce.encode(), sha256).hex()[:_SIGNATURE_DIGITS]


def _users_secret() -> bytes:
    """One that anyone else could read is replaced. If none can be stored, passes end with their server."""
    path = user_state_path("graphkiln") / "viewer-secret"
    with suppress(OSError), path.open("rb") as file:
        status, secret = os.fstat(file.fileno()), file.read()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077 and len(secret) == _SECRET_BYTES:
            return secret
    secret = secrets.token_bytes(_SECRET_BYTES)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, delete=False) as private:
            private.write(secret)
        Path(private.name).replace(path)
    return secret
