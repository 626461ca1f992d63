"""What a forked child must put right: of its parent's threads, it has only the one that forked."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def after_fork(owner: T, repair: Callable[[T], None]) -> None:
    """Has each child call `repair(owner)`, for as long as `owner` lives."""
    _repairs[owner] = repair


def fork_safe(lock: T) -> T:
    """An `RLock` or a `Condition` that is free in a child, even if another thread held it at the fork."""
    after_fork(lock, _free)
    return lock


def _free(lock: Any) -> None:
    if not lock._is_owned():
        lock._at_fork_reinit()


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


def _free_cached_properties() -> None:
    """Before Python 3.12, each has one lock for all instances."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("graphkiln.")]
    for owner in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(owner).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(after_in_child=_repair_all)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_free_cached_properties)
