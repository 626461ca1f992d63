"""Memos of the compiler's algebra. They serve one compile, so a server that compiles model after model stays small."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

_SIZE = 4096  # That covers the work on a few layers, which later ones repeat.
_clearers: list[Callable[[], None]] = []


def memo(function: F) -> F:
    remembering = lru_cache(_SIZE)(function)
    _clearers.append(remembering.cache_clear)
    return cast(F, remembering)


def forget() -> None:
    """Safe at any time: a compile on another thread only works some things out again."""
    for clear in _clearers:
        clear()
