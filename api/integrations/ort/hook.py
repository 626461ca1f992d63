"""Patches onnxruntime when it is imported. The real module stays, since libraries import its submodules."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from graphkiln.integrations.ort import peer, settings


def install(strict: bool = False, *, threads: int | None = None, tuning: Any = None, **compile_options: Any) -> None:
    """From here on, `onnxruntime.InferenceSession` is graphkiln's, in this process and in those that it starts.

    onnxruntime answers while a model compiles, and runs what graphkiln refuses. With `strict`, a session waits for
    the compile, and a refusal is an error. The other arguments are those of `gk.compile`, for every session.
    """
    settings.current = settings.checked(strict, threads, tuning, compile_options)
    settings.current.export()
    watch()


def install_inherited() -> None:
    if found := settings.inherited():
        settings.current = found
        watch()


def watch() -> None:
    """Has onnxruntime patched, now if it has been imported, and else when it is."""
    if module := sys.modules.get(peer.NAME):
        _patch(module)
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _patch(module: ModuleType) -> None:
    if peer.is_substitute(module):
        return
    peer.adopt(module)
    if settings.current.installed:
        from graphkiln.integrations.ort.session import InferenceSession, IOBinding

        vars(module).update(InferenceSession=InferenceSession, IOBinding=IOBinding)
        vars(module.capi.onnxruntime_inference_collection).update(InferenceSession=InferenceSession)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != peer.NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec and spec.loader:  # An uninstall may leave an empty folder, which has no loader.
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return ModuleSpec(name, _Loader(None), origin=peer.SUBSTITUTE) if settings.current.installed else None  # type: ignore[arg-type]


class _Loader:
    """The real loader, and then the patch. Where there is none, the module gets the names of `graphkiln.ort`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._real and self._real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        if self._real:
            self._real.exec_module(module)
            _patch(module)
        else:
            own = import_module("graphkiln.ort")
            vars(module).update({name: getattr(own, name) for name in (*own.__all__, "__version__")})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
