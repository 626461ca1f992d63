"""An ONNX file's `metadata_props`. A warm start does not import onnx, so they are picked out of the file's bytes."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from graphkiln.base.errors import GraphkilnError

MAX_FIELDS = 200_000  # Outside the graph. Each entry of the metadata is three.
_METADATA_PROPS, _KEY, _VALUE = 14, 1, 2  # Field numbers, in a ModelProto and in an entry.
_VARINT, _DELIMITED = 0, 2  # Protobuf's wire types.
_FIXED_BYTES = {1: 8, 5: 4}


def read_metadata(file: BinaryIO) -> dict[str, str]:
    """It skips over the graph. What is no ONNX file has none, and the import will say what is wrong with that."""
    reader, metadata = _WireReader(file), {}
    try:
        for number, start, end in reader.fields(0, file.seek(0, os.SEEK_END)):
            if number == _METADATA_PROPS:
                entry = {inner: reader.text(*span) for inner, *span in reader.fields(start, end)}
                metadata[entry.get(_KEY, "")] = entry.get(_VALUE, "")
    except ValueError:
        return {}
    return metadata


class _WireReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._count = file, 0

    def fields(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The number, the start and the end of each string or message in a message."""
        while start < end:
            self._count += 1
            if self._count > MAX_FIELDS:
                raise GraphkilnError(f"it has more than {MAX_FIELDS:,} fields outside its graph")
            self._file.seek(start)
            number, wire_type = divmod(self._varint(), 8)
            if number == 0 or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise ValueError("this is no field")
            value = _FIXED_BYTES.get(wire_type) or self._varint()
            content = self._file.tell()
            start = content if wire_type == _VARINT else content + value
            if start > end:
                raise ValueError("the field is truncated")
            if wire_type == _DELIMITED:
                yield number, content, start

    def text(self, start: int, end: int) -> str:
        self._file.seek(start)
        return self._file.read(end - start).decode(errors="replace")

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            (byte,) = self._file.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("the number is too long")
