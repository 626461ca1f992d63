"""Reads and writes files of arrays: .npy, .npz, .safetensors, JSON and .wav."""

import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import decode_text
from graphkiln.cli.audio import SAMPLE_RATE, decode_wav, encode_wav
from graphkiln.ir.dtypes import KINDS, Array, as_dtype, compute_type, kind
from graphkiln.runtime.storage.atomic import write_file

_SAFETENSORS_TYPES = {
    name.upper().replace("LOAT", "").replace("UINT", "U").replace("INT", "I"): name for name in KINDS
}  # "F32", "BF16", "U8", "BOOL", ...
_FREE_BYTES, _MAX_RATIO = 1 << 30, 100  # An archive may unpack to the greater of a size and a multiple of its own.
_DAMAGE = (
    ValueError,
    OverflowError,
    EOFError,
    RuntimeError,
    TokenError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def read_arrays(path: Path) -> Any:
    """A dict of named values, one unnamed value, or a `Sound`. JSON's values stay lists, which have no dtype yet."""
    read = _by_extension(_READERS, path)
    try:
        return read(path.read_bytes())
    except OSError as error:
        raise GraphkilnError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise GraphkilnError(f"what {path} says that it holds does not fit in memory") from None
    except GraphkilnError as error:  # A sound file may have a type that we lack.
        raise GraphkilnError(f"cannot read {path}: {error!s:.200}") from None
    except _DAMAGE as error:
        raise GraphkilnError(f"{path} is truncated, or is not a valid {path.suffix} file: {error!s:.200}") from None


def check_output(path: Path, names: list[str]) -> None:
    """Finds before a run what would stop its results from being written."""
    if _by_extension(_WRITERS, path) in (_npy, _wav) and len(names) > 1:
        raise GraphkilnError(
            f"{path} can hold one array, but the outputs are {names}; choose with --value, or use .npz"
        )


def write_arrays(path: Path, arrays: Mapping[str, Array], sample_rate: int = SAMPLE_RATE) -> None:
    write = _by_extension(_WRITERS, path)
    write_file(path, _wav(arrays, sample_rate) if write is _wav else write(arrays))


def _by_extension(table: Mapping[str, Callable[[Any], Any]], path: Path) -> Callable[[Any], Any]:
    if path.suffix.lower() not in table:
        raise GraphkilnError(f"{path} is not a file of arrays; use one of {', '.join(table)}")
    return table[path.suffix.lower()]


def _read_numpy(data: bytes) -> Any:
    if not data.startswith((b"\x93NUMPY", b"PK")):
        raise ValueError("it does not start as one")
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    members = loaded.zip.infolist()
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("it is not compressed as NumPy does it")  # The other methods unpack without a bound.
    if (unpacked := sum(member.file_size for member in members)) > max(_FREE_BYTES, _MAX_RATIO * len(data)):
        raise GraphkilnError(f"it unpacks to {unpacked} bytes, over {_MAX_RATIO} times its size; save it with np.savez")
    return dict(loaded)


def _read_safetensors(data: bytes) -> dict[str, Array]:
    """`safetensors.numpy` knows no bfloat16."""
    return {
        name: np.frombuffer(entry["data"], as_dtype(_SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"]))).reshape(
            entry["shape"]
        )
        for name, entry in safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    }


def _read_json(data: bytes) -> Any:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(pairs)) < len(pairs):
            raise ValueError("it gives one name twice")
        return named

    def finite(text: str) -> float:
        if math.isinf(number := float(text)):
            raise ValueError(f"{text} is too large for a float")
        return number

    return json.loads(decode_text(data), object_pairs_hook=no_repeats, parse_float=finite)


def _plain(array: Array) -> Array:
    """NumPy's formats have no bfloat16, and float32 holds it exactly."""
    return array.astype(compute_type(array.dtype)) if kind(array.dtype) == "s" and array.dtype != "float16" else array


def _npy(arrays: Mapping[str, Array]) -> bytes:
    (array,) = arrays.values()
    np.save(file := io.BytesIO(), _plain(array))
    return file.getvalue()


def _npz(arrays: Mapping[str, Array]) -> bytes:
    """Not through `np.savez`, which would take an output named "file" for its own argument."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", _npy({name: array}))
    return file.getvalue()


def _wav(arrays: Mapping[str, Array], sample_rate: int = SAMPLE_RATE) -> bytes:
    ((name, array),) = arrays.items()
    return encode_wav(name, _plain(array), sample_rate)


_READERS = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".safetensors": _read_safetensors,
    ".json": _read_json,
    ".wav": decode_wav,
}
_WRITERS: dict[str, Callable[[Mapping[str, Array]], bytes]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": lambda arrays: safetensors.numpy.save(dict(arrays)),
    ".json": lambda arrays: json.dumps({name: _plain(array).tolist() for name, array in arrays.items()}).encode(),
    ".wav": _wav,
}
