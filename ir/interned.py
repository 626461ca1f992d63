"""Hash-consing: equal values are one object, so comparing or hashing an expression DAG takes constant time."""

import os
import threading
from dataclasses import fields
from typing import Any
from weakref import WeakValueDictionary

from graphkiln.ir.memo import memo

_table: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Interning(type):
    @memo  # It keeps recent values alive, and with them their cached properties.
    def __call__(cls, *values: object) -> Any:
        with _lock:
            if (found := _table.get(key := (cls, *values))) is None:
                found = _table[key] = super().__call__(*values)
            return found


class Interned(metaclass=_Interning):
    """Base for `@dataclass(frozen=True, eq=False)` classes that are built from positional arguments only."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
