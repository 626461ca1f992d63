"""Writes files whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from graphkiln.base.errors import GraphkilnError
from graphkiln.runtime.storage.privacy import open_private

Chunks = Iterable[bytes | memoryview]


def replace_file(path: Path, chunks: Chunks, *, expendable: bool = False) -> None:
    """The path has the old content or the new, and whoever has the old file open keeps it.

    An `expendable` file is the cache's: only this user can read it, and a crash of the system may leave it torn.
    """
    partial = path.with_name(f"{path.name if expendable else '.graphkiln'}.{os.urandom(8).hex()}.part")
    try:
        with open(partial, "xb", opener=open_private if expendable else None) as file:
            if not expendable and path.exists():
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            file.writelines(chunks)
            if not expendable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, data: bytes) -> None:
    """To a path that a user has named."""
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_bytes(data)
        else:
            replace_file(path, [data])
    except OSError as error:
        raise GraphkilnError(f"cannot write {path}: {error.strerror}") from None
