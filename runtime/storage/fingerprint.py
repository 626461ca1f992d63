"""The part of every cache key that says which code made the entry."""

import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from graphkiln.base.digest import digest
from graphkiln.ir.plan.target import GpuTarget, Target

_PACKAGES = ("base", "ir", "frontends", "compiler", "backends", "runtime", "engine")  # Those that shape a program.
# Read as text: a warm start imports none of them.
_VERSION_FILES = {"numba": "_version.py", "llvmlite": "_version.py", "onnx": "__init__.py", "triton": "__init__.py"}
_IMPORT = re.compile(r"^ *from (graphkiln[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def fingerprint(target: Target | GpuTarget) -> str:
    """For a whole program."""
    triton = _versions("triton") if isinstance(target, GpuTarget) else []
    return digest(repr(target), code_fingerprint(), *triton)


@cache
def kernel_fingerprint(codegen: str, target: Target | GpuTarget) -> str:
    """For what the module `codegen` makes of a kernel's source. No pass or front end bears on that."""
    libraries = ["triton"] if isinstance(target, GpuTarget) else ["numba", "llvmlite"]
    return digest(repr(target), *_versions(*libraries), *imported_by(codegen).values())


def imported_by(module: str) -> dict[str, str]:
    """The text of one of our modules, and of all of ours that it imports, directly or not. None is run."""
    texts: dict[str, str] = {}
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) not in texts and (path := _path(name)):
            texts[name] = path.read_text(encoding="utf-8")
            for package, names in _IMPORT.findall(texts[name]):
                inner = (f"{package}.{each}" for each in re.findall(r"\w+", names))
                waiting += [each if _path(each) else package for each in inner]
    return texts


@cache
def code_fingerprint() -> str:
    return digest(sys.version, np.__version__, own_fingerprint(), *_versions("numba", "llvmlite", "onnx"))


@cache
def own_fingerprint() -> str:
    """Of graphkiln's source alone, wherever it is installed."""
    found = (sorted(_folder(f"graphkiln.{package}").rglob("*.py")) for package in _PACKAGES)
    return digest(*(path.read_bytes() for paths in found for path in paths))


def _versions(*packages: str) -> list[bytes]:
    return [(_folder(package) / _VERSION_FILES[package]).read_bytes() for package in packages]


def _path(module: str) -> Path | None:
    _, top, *rest = module.split(".")
    place = _folder(f"graphkiln.{top}").joinpath(*rest)
    return next((path for path in (place / "__init__.py", place.with_suffix(".py")) if path.is_file()), None)


@cache
def _folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return Path(spec.origin).parent
