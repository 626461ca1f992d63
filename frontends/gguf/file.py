"""Reads a GGUF file: its metadata, and its tensors as views of a mapping."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from graphkiln.ir.dtypes import Array
from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.quantized import FORMATS


class Matrix(NamedTuple):
    blocks: Array  # uint8 [rows, bytes]
    format: str


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        """The package's own reads past the end without a word, and takes several times as long."""
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise GraphkilnError(f"the file is truncated or damaged: its header points past its {len(self.data)} bytes")
        return np.ndarray(int(count), dtype, self.data, int(offset))


class GgufFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            magic, version = file.read(4), file.read(4)
        if magic != b"GGUF":
            raise GraphkilnError(f"this is not a GGUF file: it starts with {magic!r}")
        if version.startswith(b"\0\0"):
            raise GraphkilnError("the file is big-endian; use a little-endian one")
        try:
            reader = _Reader(os.fspath(path))
        except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
            problem = "has an unknown tensor type" if "GGMLQuantizationType" in str(error) else "cannot be parsed"
            raise GraphkilnError(f"the file {problem}: {error}") from None
        self._fields = reader.fields
        self.unread = {tensor.name: tensor for tensor in reader.tensors}

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self._fields[key].contents() if key in self._fields else default
        except (ValueError, LookupError) as error:
            raise GraphkilnError(f"metadata key {key!r} cannot be read: {error}") from None

    def section(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): self.get(key) for key in self._fields if key.startswith(prefix)}

    def positive(self, key: str, kind: type, default: float | None = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise GraphkilnError(f"metadata key {key!r} is missing")
        if type(value) not in (int, kind) or not 0 < value < math.inf:
            raise GraphkilnError(f"metadata key {key!r} must be one positive {kind.__name__}, not {value!r:.60}")
        return value

    def rows(self, name: str) -> int:
        return int(self._find(name).shape[-1:].prod())

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        tensor = self._take(name, [rows, columns])
        return Matrix(tensor.data.view(np.uint8), tensor.tensor_type.name.lower())

    def vector(self, name: str, length: int) -> Array:
        tensor = self._take(name, [length])
        return gguf.dequantize(tensor.data, tensor.tensor_type)

    def _find(self, name: str) -> gguf.ReaderTensor:
        if name not in self.unread:
            raise GraphkilnError(f"tensor {name!r} is missing")
        return self.unread[name]

    def _take(self, name: str, shape: list[int]) -> gguf.ReaderTensor:
        tensor = self._find(name)
        if (found := tensor.shape.tolist()[::-1]) != shape:
            raise GraphkilnError(f"tensor {name!r} has shape {found}, but the metadata makes it {shape}")
        if tensor.tensor_type.name.lower() not in FORMATS:
            raise GraphkilnError(
                f"tensor {name!r} has type {tensor.tensor_type.name}, which is not supported; use a file with only"
                f" {', '.join(FORMATS).upper()}"
            )
        return self.unread.pop(name)
