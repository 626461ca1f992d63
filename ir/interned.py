"""Hash-consing: equal values are one object, so comparing or hashing an expression DAG takes constant time."""

import os
import threading
from dataclasses import fields
from typing import Any
from weakref import WeakValueDictionary

_table: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Interning(type):
    def __call__(cls, *values: object) -> Any:
        key = (cls, *values)
        if (found := _table.get(key)) is not None:
            return found
        with _lock:
            return _table.setdefault(key, super().__call__(*values))


class Interned(metaclass=_Interning):
    """Base for `@dataclass(frozen=True, eq=False)` classes that are built from positional arguments only."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
