"""The part of every cache key that says which code made the entry."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import numpy as np

from graphkiln.ir.digest import digest
from graphkiln.ir.target import GpuTarget, Target

_PACKAGES = ("graphkiln", *(f"graphkiln.{name}" for name in ("ir", "frontends", "compiler", "backends", "runtime")))
_VERSION_FILES = {"numba": "_version.py", "onnx": "__init__.py"}  # Read as text: a warm start imports neither.


@cache
def fingerprint(target: Target | GpuTarget) -> str:
    triton = (_folder("triton") / "__init__.py").read_bytes() if isinstance(target, GpuTarget) else b""
    return digest(repr(target), code_fingerprint(), triton)


@cache
def code_fingerprint() -> str:
    return digest(sys.version, np.__version__, llvmlite.__version__, *(path.read_bytes() for path in _files()))


def _files() -> Iterator[Path]:
    for package in _PACKAGES:
        yield from sorted(_folder(package).glob("*.py" if package == "graphkiln" else "**/*.py"))
    for package, name in _VERSION_FILES.items():
        yield _folder(package) / name


def _folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return Path(spec.origin).parent
