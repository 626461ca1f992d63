"""Content hashes, for cache keys and checksums."""

from collections.abc import Iterable
from functools import partial
from io import RawIOBase
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def as_bytes(array: NDArray[Any]) -> memoryview:
    """The bytes of an array in C order, without a copy if it already has that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest(*parts: str | bytes | memoryview) -> str:
    """Each part is hashed with its length, so ("ab", "c") and ("a", "bc") differ."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def digest_bytes(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_array(array: NDArray[Any]) -> str:
    return digest_bytes(as_bytes(array))


def digest_chunks(chunks: Iterable[bytes]) -> str:
    """`digest_bytes` of them all, joined."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def digest_file(file: RawIOBase) -> str:
    """`digest_bytes` of the rest of a file. It goes through a small buffer, so its pages do not become our memory."""
    return digest_chunks(iter(partial(file.read, 1 << 18), b""))
