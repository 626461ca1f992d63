"""The container of a `.kiln` file and of a cached program: a JSON manifest, and parts named by their checksums.

docs/deploy.md has the layout. It knows nothing of graphs or plans, so it outlives both.
"""

import json
import os
import stat
import struct
import weakref
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, cast

import numpy as np

from graphkiln.base.digest import as_bytes, digest_array, digest_bytes, digest_chunks
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.mapping import MappedFile, check_files
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan import ALIGNMENT
from graphkiln.runtime.memory import address, aligned_copy

MAGIC, VERSION = b"\x89KILN\r\n\x1a", 3  # A transfer as text would change the first byte or the line end.
_HEADER = struct.Struct("<8sQQ16s")  # The magic, the version, and the index's length and checksum.
_PART_ALIGNMENT = 128
_MAX_INDEX = 64 << 20  # Bytes. That is room for a million parts.
_CHUNK = 1 << 18
_MAX_COPIED = 1 << 20  # Bytes. So small a file is read whole, and its model's quick runs have nothing to check.


class Packer:
    """Gathers the parts of an archive."""

    def __init__(self) -> None:
        self.parts: dict[str, Array] = {}

    def add(self, data: Array | bytes) -> str:
        """Returns the part's name. Equal bytes have one name, and are stored once."""
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        name = digest_array(array)
        self.parts.setdefault(name, array)
        return name

    def add_json(self, value: object) -> str:
        return self.add(_json(value))

    def chunks(self, manifest: object, version: int = 1) -> Iterator[bytes | memoryview]:
        """`version` is the earliest that has all that the manifest uses."""
        index = _json({"manifest": manifest, "parts": {name: array.nbytes for name, array in self.parts.items()}})
        yield _HEADER.pack(MAGIC, version, len(index), bytes.fromhex(digest_bytes(index))) + index
        end = _HEADER.size + len(index)
        for array in self.parts.values():
            padding = -end % _PART_ALIGNMENT
            yield bytes(padding)
            yield as_bytes(array)
            end += padding + array.nbytes
        check_files(self.parts.values())


class Archive:
    """Each part is checked when it is asked for. The file stays open, so it may be deleted or renamed over."""

    def __init__(self, data: Array, file: MappedFile | None = None) -> None:
        self._data, self._file = data, file
        header = self._read(0, _HEADER.size)
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            raise GraphkilnError("this is not a .kiln file; make one with `graphkiln compile`")
        if len(header) < _HEADER.size:
            raise damaged("it stops inside its header")
        _, version, length, checksum = _HEADER.unpack(header)
        if version > VERSION:
            raise GraphkilnError(f"this is .kiln format {version}, not {VERSION}; upgrade graphkiln")
        if not version or length > _MAX_INDEX:
            raise damaged("its header is impossible")
        if len(index := self._read(_HEADER.size, length)) < length:
            raise damaged("it stops inside its index")
        self._check(checksum.hex(), slice(_HEADER.size, _HEADER.size + length), [index], "its index")
        self._spans: dict[str, slice] = {}
        end = _HEADER.size + length
        content = parse_json(index, {"parts": dict}, "index")
        self.manifest: Any = content.get("manifest")
        for name, nbytes in content["parts"].items():  # They have no offsets, so they cannot overlap.
            if type(nbytes) is not int or not 0 <= nbytes < 1 << 63:
                raise damaged("its index is malformed")
            start = end + -end % _PART_ALIGNMENT
            end = start + nbytes
            self._spans[name] = slice(start, end)
        if end != len(data):
            raise damaged(f"it has {len(data)} bytes, not {end}")

    @staticmethod
    def open(path: Path) -> "Archive":
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait.
            raise GraphkilnError("this is not a regular file")
        if path.stat().st_size <= _MAX_COPIED:
            return Archive.in_memory(np.frombuffer(path.read_bytes(), np.uint8))
        file = FileIO(path)
        mapped = MappedFile(file, file.fileno())
        weakref.finalize(mapped, file.close)
        return Archive(np.asarray(mapped), mapped)

    @staticmethod
    def in_memory(data: Array) -> "Archive":
        """Bytes that are aligned, as in Ray's object store, are used where they lie."""
        return Archive(data if address(data) % ALIGNMENT == 0 else aligned_copy(data))

    def __contains__(self, name: str) -> bool:
        return name in self._spans

    def view(self, name: str) -> Array:
        """A part in place. A file's is checked through a small buffer, so none of it becomes our memory."""
        span = self._span(name)
        chunks = (self._read(at, min(_CHUNK, span.stop - at)) for at in range(span.start, span.stop, _CHUNK))
        self._check(name, span, chunks, f"the part at byte {span.start}")
        return self._data[span]

    def read(self, name: str) -> bytes:
        span = self._span(name)
        data = self._read(span.start, span.stop - span.start)
        self._check(name, span, [data], f"the part at byte {span.start}")
        return data

    def _span(self, name: str) -> slice:
        if name not in self._spans:
            raise damaged(f"it has no part {name!r:.40}")
        return self._spans[name]

    def _check(self, checksum: str, span: slice, chunks: Iterable[bytes], what: str) -> None:
        if digest_chunks(chunks) != checksum:
            check_files([self._data])
            raise damaged(f"{what} fails its checksum")
        if self._file:
            self._file.in_use[checksum] = span

    def _read(self, start: int, nbytes: int) -> bytes:
        """`pread` has no position for threads or forked processes to share."""
        if self._file is None:
            return self._data[start : start + nbytes].tobytes()
        return os.pread(cast(int, self._file.place), nbytes, start)


def damaged(why: str) -> GraphkilnError:
    return GraphkilnError(f"the file is damaged ({why}); copy it or save it again")


def well_formed(value: Any, form: Any, what: str) -> Any:
    """Returns JSON that has the form: a type, or a dict with the form of each key. A missing key counts as None.

    A checksum shows only that a part is as its writer meant it. Whatever passes this can be used without a `try`, so
    a fault of ours is never taken for the file's.
    """
    if not isinstance(value, dict if isinstance(form, dict) else form):
        raise damaged(f"its {what} is malformed")
    for key, inner in form.items() if isinstance(form, dict) else ():
        well_formed(value.get(key), inner, what)
    return value


def parse_json(data: bytes, form: Any, what: str) -> Any:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(f"its {what} is malformed") from None
    return well_formed(value, form, what)


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
