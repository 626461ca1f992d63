"""The cache folder: entries that are checksummed and renamed into place. Any fault in it is only a miss."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from io import FileIO
from pathlib import Path

import numpy as np

from graphkiln.base.digest import as_bytes, digest, digest_array, digest_file
from graphkiln.base.log import log
from graphkiln.base.mapping import MappedFile
from graphkiln.ir.dtypes import Array
from graphkiln.runtime.storage.atomic import replacing
from graphkiln.runtime.storage.eviction import Evictor, entries_in
from graphkiln.runtime.storage.privacy import exposure

SECTIONS = ("models", "kernels", "weights")
_CHECKSUM = 32  # Hex digits, as in a key.


class Cache:
    """It holds native code, so it is neither read nor written if another user could have changed it."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or _default_root()
        self.evictor = Evictor(self.root, SECTIONS)
        self.trusted = all(map(_is_private, (self.root, *(self.root / section for section in SECTIONS))))

    def get(self, section: str, key: str) -> bytes | None:
        try:
            with self._open(section, key) as file:
                entry = file.readall()
        except OSError:
            return None
        payload = entry[_CHECKSUM:]
        return payload if entry[:_CHECKSUM] == digest(key, payload).encode() else None

    def put(self, section: str, key: str, payload: bytes) -> None:
        self._write(section, key, digest(key, payload).encode() + payload)

    def get_weight(self, key: str) -> Array | None:
        """The bytes whose digest is `key`, mapped."""
        try:
            with self._open("weights", key) as file:
                mapped = MappedFile(file, Path(file.name).absolute())
                mapped.in_use[key] = slice(None)
                return np.asarray(mapped) if digest_file(file) == key else None
        except OSError:
            return None

    def put_weight(self, array: Array) -> tuple[str, Array | None]:
        """Weights are stored by content, so models that pack one the same way share it, on disk and in memory."""
        key = digest_array(array)
        if (mapped := self.get_weight(key)) is None:
            self._write("weights", key, as_bytes(array))
            mapped = self.get_weight(key)
        return key, mapped

    def entries(self, section: str) -> Iterator[Path]:
        return entries_in(self.root / section)

    @contextlib.contextmanager
    def _open(self, section: str, key: str) -> Iterator[FileIO]:
        if not self.trusted:
            raise PermissionError
        path = self.root / section / key
        with FileIO(path) as file:
            if exposure(status := os.fstat(file.fileno())):  # The folder may have been swapped since it was checked.
                raise PermissionError
            self.evictor.note_use(path, status.st_size)
            yield file

    def _write(self, section: str, key: str, data: bytes | memoryview) -> None:
        if not self.trusted:
            return
        entry = self.root / section / key
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.parent.mkdir(mode=0o700, exist_ok=True)
            self.evictor.make_room(entry, len(data))
            with replacing(entry, expendable=True) as file:
                file.write(data)
        except OSError as error:
            log.info("not cached: %s", error)


def _is_private(folder: Path) -> bool:
    try:
        problem = exposure(folder.stat())
    except OSError:
        return True  # We will make it, or else it holds nothing for us.
    if problem:
        _warn_once(folder, problem)
    return not problem


@cache
def _warn_once(folder: Path, problem: str) -> None:
    log.warning(
        "the cache folder %s %s, so it is not used; point GRAPHKILN_CACHE_DIR at a folder that only you can write",
        folder,
        problem,
    )


def _default_root() -> Path:
    if setting := os.environ.get("GRAPHKILN_CACHE_DIR"):
        return Path(setting).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("graphkiln")
