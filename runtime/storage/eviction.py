"""Keeps the cache under its size cap, by removing the entries that were used longest ago.

Listing a full cache takes too long for each write. So writers add to a tally, and the folder is swept only when that
passes the cap, or is a day old.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.runtime.storage.privacy import open_private

_DEFAULT_CAP = "20GiB"
_ENTRY = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]+\.part)?")
_BLOCK = 4096  # Sizes are counted in these, as a disk does.
_STAMP = 8  # Bytes.
_KEPT = 0.8  # The share of the cap that a sweep leaves, so that the next is far off.
_HOUR = 3600
_LARGE = 1 << 20


def read_cap() -> int:
    setting = os.environ.get("GRAPHKILN_CACHE_SIZE", "").strip() or _DEFAULT_CAP
    if not (match := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", setting.lower())):
        raise GraphkilnError(f"GRAPHKILN_CACHE_SIZE must be a size such as 500MB or 20GiB, not {setting!r:.40}")
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return round(float(match[1]) * unit)


def entries_in(folder: Path) -> Iterator[Path]:
    """Only what the cache itself could have written: the folder may be one that holds other things too."""
    with contextlib.suppress(OSError):
        yield from (path for path in folder.iterdir() if _ENTRY.fullmatch(path.name))


def remove(entry: Path) -> None:
    """A model that has mapped the entry keeps its bytes."""
    entry.unlink(missing_ok=True)
    _marker(entry).unlink(missing_ok=True)


class Evictor:
    """Serves one compile, and spares the entries that it uses: a model larger than the cap still starts warm."""

    def __init__(self, root: Path, sections: Sequence[str]) -> None:
        self.cap = read_cap()
        # The time of the last sweep, and then a byte for each block in use. Appending needs no lock among processes.
        self.tally = root / ".graphkiln-tally"
        self._folders = [root / section for section in sections]
        self._spared: set[Path] = set()
        self._sweep_at = self.cap

    def note_use(self, entry: Path, nbytes: int) -> None:
        """A large entry's time is kept beside it, since to touch a file of a container's image is to copy it."""
        self._spared.add(entry)
        with contextlib.suppress(OSError):
            if nbytes < _LARGE:
                os.utime(entry)
            else:
                _marker(entry).touch(0o600)

    def make_room(self, entry: Path, nbytes: int) -> None:
        self._spared.add(entry)
        with contextlib.suppress(OSError), open(self.tally, "a+b", buffering=0, opener=open_private) as tally:
            swept = int.from_bytes(os.pread(tally.fileno(), _STAMP, 0))
            before = tally.seek(0, os.SEEK_END)
            if abs(time.time() - swept) > 24 * _HOUR or (before - _STAMP) * _BLOCK + nbytes > self._sweep_at:
                left = self._sweep(nbytes)
                meanwhile = max(tally.seek(0, os.SEEK_END) - before, 0)
                tally.truncate(0)
                tally.write(int(time.time()).to_bytes(_STAMP))
                tally.truncate(_STAMP + _blocks(left) + meanwhile)
                if left + nbytes > self.cap:  # All that is left is spared, so another sweep would find little.
                    self._sweep_at = int((left + nbytes) / _KEPT)
            tally.write(bytes(_blocks(nbytes)))

    def _sweep(self, incoming: int) -> int:
        """Returns the bytes that are left."""
        found = sorted(self._survey())
        total = sum(nbytes for _, nbytes, _ in found)
        goal = self.cap * _KEPT - incoming if total + incoming > self.cap else total
        for used, nbytes, entry in found:
            # A file that is still being written is another process's, unless that was killed long ago.
            if time.time() - used > _HOUR if entry.suffix else total > goal and entry not in self._spared:
                with contextlib.suppress(OSError):
                    remove(entry)
                    total -= nbytes
                    log.debug("evicted %s", entry)
        return total

    def _survey(self) -> Iterator[tuple[float, int, Path]]:
        """Each entry, after the time of its last use and its size."""
        for entry in (entry for folder in self._folders for entry in entries_in(folder)):
            with contextlib.suppress(OSError):  # Another process may be sweeping too.
                status = entry.lstat()
                marked = status.st_size >= _LARGE and _marker(entry).exists()
                used = max(status.st_mtime, _marker(entry).stat().st_mtime if marked else 0)
                yield used, _blocks(status.st_size) * _BLOCK, entry


def _marker(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.used")


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK)
