"""A model's bytes, for as long as a session may need them. Applications delete a file once they have its session."""

import os
import stat
import time
import weakref
from functools import lru_cache
from io import FileIO
from pathlib import Path

from graphkiln.base.digest import digest_bytes, digest_file
from graphkiln.base.errors import GraphkilnError

_MAX_HELD = 1 << 20  # Bytes. A smaller file is kept in memory, so that many sessions do not use up the descriptors.
_SETTLED_SECONDS = 2  # A file that changed more recently could change again, and keep its times.


class Content:
    """It can be pickled for a process that inherits its `descriptors`."""

    def __init__(self, path_or_bytes: str | bytes) -> None:
        self.path: Path | None = None
        self.descriptors: tuple[int, ...] = ()
        self._data: bytes | None = None
        if isinstance(path_or_bytes, bytes):
            self._data = path_or_bytes
        else:
            self._open(Path(path_or_bytes).absolute())
        if self._data is not None:
            self.digest = digest_bytes(self._data)

    def _open(self, path: Path) -> None:
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # To open a pipe would take its content from onnxruntime.
                raise GraphkilnError("it is not a regular file")
            with FileIO(path) as file:
                status = os.fstat(file.fileno())
                self.path, self._identity = path, _identity(status)
                if status.st_size <= _MAX_HELD:
                    self._data = file.readall()
                    return
                known = _digests_of(self._identity) if time.time() - status.st_ctime > _SETTLED_SECONDS else []
                if not known:
                    known.append(digest_file(file))
                self.digest, self.descriptors = known[0], (os.dup(file.fileno()),)
                weakref.finalize(self, os.close, *self.descriptors).atexit = False
        except OSError as error:
            raise GraphkilnError(f"cannot read it: {error.strerror}") from None

    def read(self) -> bytes:
        if self._data is not None:
            return self._data
        (descriptor,) = self.descriptors
        data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        if digest_bytes(data) != self.digest:
            raise GraphkilnError("the file has been overwritten since the session was made")
        return data

    def path_or_bytes(self) -> str | bytes:
        """The path if it still has this content, since any external data lies beside it."""
        try:
            if self.path and _identity(self.path.stat()) == self._identity:
                return str(self.path)
        except OSError:
            pass
        return self.read()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=64)
def _digests_of(identity: tuple[int, ...]) -> list[str]:
    """The place for a file's digest, so that a second session does not read it again."""
    return []
