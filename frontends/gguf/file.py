"""Reads a GGUF file: its metadata, and its tensors as views of a mapping."""

import os
from io import FileIO
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.mapping import MappedFile
from graphkiln.frontends.checkpoints.checkpoint import Matrix, squeezed
from graphkiln.ir.dtypes import Array
from graphkiln.ir.quantized import GGUF_FORMATS

_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 21  # The largest vocabularies, with their merges, take about 900,000.
_Type = gguf.GGUFValueType


class _LimitedReader(gguf.GGUFReader):
    """The package's reader, which trusts every count in a file, with limits."""

    _items = 0

    def __setattr__(self, name: str, value: Any) -> None:
        """The package's own mapping of the file gives way to one that notices an overwrite."""
        if name == "data":
            with FileIO(value.filename) as file:
                value = np.asarray(MappedFile(file, Path(value.filename)))
        super().__setattr__(name, value)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, _MAX_ENTRIES, "metadata keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(count, _MAX_ENTRIES, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Array], list[int], list[_Type]]:
        """An array of numbers is one part. The package would make an ndarray of each."""
        if int(raw_type) != _Type.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item, length = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
        kind, count = _Type(item[0]), int(length[0])
        if kind is _Type.ARRAY:
            raise GraphkilnError("the file's metadata has an array of arrays, which no model needs")
        least = self._get(orig_offs + 12, self.gguf_scalar_to_np.get(kind, np.uint64), count)  # A string has a length.
        self._items = _at_most(self._items + count, _MAX_ITEMS, "items in the arrays of its metadata")
        if kind is _Type.STRING:
            return super()._get_field_parts(orig_offs, raw_type)
        return 12 + least.nbytes, [item, length, least], [2], [_Type.ARRAY, kind]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        """The package's own reads past the end without a word, and takes several times as long."""
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise GraphkilnError(f"the file is truncated or damaged: its header points past its {len(self.data)} bytes")
        return np.ndarray(int(count), dtype, self.data, int(offset))


def _at_most(count: int, limit: int, things: str) -> int:
    if count > limit:
        raise GraphkilnError(f"the file is damaged or too large: it claims {count} {things}, and the limit is {limit}")
    return count


def _open(path: Path) -> _LimitedReader:
    with path.open("rb") as file:
        magic, version = file.read(4), file.read(4)
    if magic != b"GGUF":
        raise GraphkilnError(f"this is not a GGUF file: it starts with {magic!r}")
    if version.startswith(b"\0\0"):
        raise GraphkilnError("the file is big-endian; use a little-endian one")
    try:
        with np.errstate(over="raise"):  # An offset could wrap around.
            reader = _LimitedReader(os.fspath(path))
    except (ValueError, LookupError, ArithmeticError) as error:
        unknown = "GGMLQuantizationType" in str(error)
        problem = "has an unknown tensor type" if unknown else "cannot be parsed by the gguf package"
        raise GraphkilnError(f"the file {problem}: {error}") from error
    if sum(tensor.n_bytes for tensor in reader.tensors) > len(reader.data):
        raise GraphkilnError("the file is damaged: its tensors overlap")
    return reader


class GgufFile:
    def __init__(self, path: Path) -> None:
        reader = _open(path)
        self._fields = reader.fields
        self.unread = {tensor.name: tensor for tensor in reader.tensors}

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self._fields[key].contents() if key in self._fields else default
        except (ValueError, LookupError) as error:
            raise GraphkilnError(f"metadata key {key!r} cannot be read: {error}") from error

    def section(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): self.get(key) for key in self._fields if key.startswith(prefix)}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._find(name).shape.tolist()[::-1])

    def matrix(self, name: str, *shape: int) -> Matrix:
        tensor = self._take(name, list(shape))
        return Matrix(tensor.data.view(np.uint8), tensor.tensor_type.name.lower())

    def values(self, name: str, *shape: int) -> Array:
        """A small tensor, as float32. Writers differ on whether they keep axes of length 1."""
        found = self.shape(name)
        tensor = self._take(name, list(found if squeezed(found) == squeezed(shape) else shape))
        return gguf.dequantize(tensor.data, tensor.tensor_type).reshape(shape)

    def _find(self, name: str) -> gguf.ReaderTensor:
        if name not in self.unread:
            raise GraphkilnError(f"tensor {name!r} is missing")
        return self.unread[name]

    def _take(self, name: str, shape: list[int]) -> gguf.ReaderTensor:
        tensor = self._find(name)
        if (found := tensor.shape.tolist()[::-1]) != shape:
            raise GraphkilnError(f"tensor {name!r} has shape {found}, but the metadata makes it {shape}")
        if tensor.tensor_type.name.lower() not in GGUF_FORMATS:
            raise GraphkilnError(
                f"tensor {name!r} has type {tensor.tensor_type.name}, which is not supported; use a file with only"
                f" {', '.join(GGUF_FORMATS).upper()}"
            )
        return self.unread.pop(name)
