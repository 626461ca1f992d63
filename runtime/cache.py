"""The cache folder: entries that are checksummed and renamed into place. Any fault in it is only a miss."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from graphkiln.ir.digest import as_bytes, digest, digest_array, digest_file
from graphkiln.ir.dtypes import Array
from graphkiln.ir.log import log
from graphkiln.runtime.memory import map_file

SECTIONS = ("models", "kernels", "weights")
_CHECKSUM = 32  # Hex digits, as in a key.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]+\.part)?")


class Cache:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or _default_root()

    def get(self, section: str, key: str) -> bytes | None:
        try:
            entry = (self.root / section / key).read_bytes()
        except OSError:
            return None
        payload = entry[_CHECKSUM:]
        return payload if entry[:_CHECKSUM] == digest(key, payload).encode() else None

    def put(self, section: str, key: str, payload: bytes) -> None:
        self._write(section, key, digest(key, payload).encode() + payload)

    def get_weight(self, key: str) -> Array | None:
        """The bytes whose digest is `key`, mapped."""
        try:
            with (self.root / "weights" / key).open("rb", buffering=0) as file:
                return map_file(file, file.tell()) if digest_file(file) == key else None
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
        """Only what the cache itself could have written: the folder may be one that holds other things too."""
        with contextlib.suppress(OSError):
            yield from (path for path in (self.root / section).iterdir() if _ENTRY.fullmatch(path.name))

    def _write(self, section: str, key: str, data: bytes | memoryview) -> None:
        partial = self.root / section / f"{key}.{os.urandom(8).hex()}.part"
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.parent.mkdir(mode=0o700, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(partial.parent / key)
        except OSError as error:
            log.info("not cached: %s", error)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _default_root() -> Path:
    if setting := os.environ.get("GRAPHKILN_CACHE_DIR"):
        return Path(setting).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("graphkiln")
