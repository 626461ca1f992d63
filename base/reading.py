"""Reading a user's file: its text, its name in errors, and the files that belong with it."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphkiln.base.digest import digest_file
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


def read_json(path: Path, kind: type = dict) -> Any:
    with reading(path):
        return parse_json(decode_text(path.read_bytes()), kind)


def parse_json(text: str, kind: type = dict) -> Any:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GraphkilnError(f"it is not JSON: {error}") from None
    if not isinstance(content, kind):
        raise GraphkilnError(f"it must hold a JSON {'object' if kind is dict else 'list'}")
    return content


def stamp_of(file: int | Path) -> tuple[int, ...]:
    """What every write changes. A writer can put the time of modification back, but not that of the change."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Folder:
    """A model's file and those that it names. Each must stay as it was when it was first asked for."""

    def __init__(self, model: Path, digest: str) -> None:
        self.path, self._digests = model.parent, {model.name: digest}
        self._stamps: dict[str, tuple[int, ...]] = {}
        # A hub's cache links a model and its data into one other folder.
        self._homes = model.parent.resolve(), model.resolve().parent

    def digest_of(self, name: str) -> str:
        """Ask again after reading the file, since it may have changed meanwhile."""
        target = Path(os.path.realpath(self.path / name))
        if not any(target.is_relative_to(home) for home in self._homes):
            raise GraphkilnError(f"{name!r} links out of the model's folder; if you trust it, copy it there")
        if (stamp := stamp_of(target)) != self._stamps.get(name):
            with target.open("rb", buffering=0) as file:
                found = digest_file(file)
            if found != self._digests.setdefault(name, found):
                raise GraphkilnError(f"{name!r} has changed since the model was opened; compile it again")
            self._stamps[name] = stamp
        return self._digests[name]
