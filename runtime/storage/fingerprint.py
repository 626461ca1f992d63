"""The part of every cache key that says which code made the entry."""

import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from graphkiln.base.digest import digest
from graphkiln.ir.plan.target import GpuTarget, Target

_PACKAGES = ("base", "ir", "frontends", "compiler", "backends", "runtime", "engine")  # Those that shape a program.
_VERSION_FILES = {"numba": "_version.py", "onnx": "__init__.py"}  # Read as text: a warm start imports neither.


@cache
def fingerprint(target: Target | GpuTarget) -> str:
    triton = (_folder("triton") / "__init__.py").read_bytes() if isinstance(target, GpuTarget) else b""
    return digest(repr(target), code_fingerprint(), triton)


@cache
def code_fingerprint() -> str:
    import llvmlite

    libraries = ((_folder(package) / name).read_bytes() for package, name in _VERSION_FILES.items())
    return digest(sys.version, np.__version__, llvmlite.__version__, own_fingerprint(), *libraries)


@cache
def own_fingerprint() -> str:
    """Of graphkiln's source alone, wherever it is installed."""
    found = (sorted(_folder(f"graphkiln.{package}").rglob("*.py")) for package in _PACKAGES)
    return digest(*(path.read_bytes() for paths in found for path in paths))


def _folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return Path(spec.origin).parent
