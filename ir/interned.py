"""Hash-consing: equal values are one object, so comparing or hashing an expression DAG takes constant time."""

import os
import threading
from dataclasses import fields
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

_table: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

# How many results each memo of the algebra keeps. That covers the work on a few layers, which later ones repeat,
# and stays small in a server that compiles model after model.
MEMO_SIZE = 4096


class _Interning(type):
    @lru_cache(maxsize=MEMO_SIZE)  # noqa: B019  It keeps recent values alive, and with them their cached properties.
    def __call__(cls, *values: object) -> Any:
        with _lock:
            if (found := _table.get(key := (cls, *values))) is None:
                found = _table[key] = super().__call__(*values)
            return found


class Interned(metaclass=_Interning):
    """Base for `@dataclass(frozen=True, eq=False)` classes that are built from positional arguments only."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
