"""Reads a safetensors file as views of a mapping. The `safetensors` package would copy each tensor."""

import json
import math
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.mapping import MappedFile
from graphkiln.ir.dtypes import Array

_MAX_HEADER = 100_000_000  # The format's own limit.
_ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1}  # Of the types that are read.


class Stored(NamedTuple):
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    data: Array  # Its bytes.


def map_tensors(path: Path) -> dict[str, Stored]:
    with FileIO(path) as file:
        start = file.read(9)
        if start.startswith(b"version h"):
            raise GraphkilnError("this is a Git LFS pointer, and not the weights; fetch those with `git lfs pull`")
        if start[8:] != b"{":
            raise GraphkilnError(f"this is not a safetensors file: it starts with {start!r}")
        whole = np.asarray(MappedFile(file, path.absolute()))
    length = int.from_bytes(start[:8], "little")
    if length > min(len(whole) - 8, _MAX_HEADER):
        raise GraphkilnError(f"the file is truncated or damaged: it has {len(whole)} bytes, and a header of {length}")
    header, data = parse_object(whole[8 : 8 + length].tobytes()), whole[8 + length :]
    header.pop("__metadata__", None)
    tensors = {name: _view(name, entry, data) for name, entry in header.items()}
    _check_layout([entry["data_offsets"] for entry in header.values()], len(data))
    return tensors


def _check_layout(spans: list[list[int]], size: int) -> None:
    """The format has no checksum. All that shows a shift of the data is that the tensors must fill it exactly."""
    filled = 0
    for start, end in [*sorted(spans), [size, size]]:
        if start < filled:
            raise GraphkilnError("the file is damaged: its tensors overlap")
        if start > filled:
            raise GraphkilnError(f"the file is damaged: {start - filled} of its bytes belong to no tensor")
        filled = end


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise GraphkilnError(f"its JSON cannot be parsed: {error}") from None
    if not isinstance(parsed, dict):
        raise GraphkilnError(f"its JSON must be an object, not {parsed!r:.60}")
    return parsed


def _view(name: str, entry: object, data: Array) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            is_shape = len(shape) <= 32 and all(type(length) is int and 0 <= length < 2**48 for length in shape)
            if is_shape and 0 <= start <= end:
                if end > len(data):
                    raise GraphkilnError(f"the file is truncated or damaged: tensor {name!r:.200} ends past it")
                if dtype not in _ITEM_SIZES or math.prod(shape) * _ITEM_SIZES[dtype] == end - start:
                    return Stored(dtype, tuple(shape), data[start:end])
    raise GraphkilnError(f"the file is damaged: it describes tensor {name!r:.200} as {entry!r:.120}")
