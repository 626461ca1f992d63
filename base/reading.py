"""Reading a user's file: its text, and its name in errors."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.base.errors import GraphkilnError, out_of_memory


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except OSError as error:
        raise GraphkilnError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except MemoryError as error:
        raise out_of_memory(f"read {path}", error) from error
    except RecursionError as error:
        raise GraphkilnError(f"reading {path} went past Python's limit on recursion") from error
    except GraphkilnError as error:
        error.args = (f"{path}: {error}",)
        raise


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 as Windows shells write it."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise GraphkilnError(f"byte {error.start} is not UTF-8 text") from None
