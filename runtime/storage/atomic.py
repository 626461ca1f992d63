"""Writes files whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from graphkiln.base.errors import GraphkilnError
from graphkiln.runtime.storage.privacy import open_private


@contextlib.contextmanager
def replacing(path: Path, *, expendable: bool = False) -> Iterator[BinaryIO]:
    """The path has the old content until the block has ended well, and whoever has the old file open keeps it.

    An `expendable` file is the cache's: only this user can read it, and a crash of the system may leave it torn.
    """
    partial = path.with_name(f"{path.name if expendable else '.graphkiln'}.{os.urandom(8).hex()}.part")
    try:
        with open(partial, "xb", opener=open_private if expendable else None) as file:
            if not expendable and path.exists():
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
            if not expendable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """To a path that a user has named. A link stays a link, and a pipe or a device is written as it is."""
    target = Path(os.path.realpath(path))
    try:
        with path.open("wb") if path.exists() and not target.is_file() else replacing(target) as file:
            yield file
    except OSError as error:
        raise GraphkilnError(f"cannot write {path}: {error.strerror}") from None


def write_file(path: Path, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)
