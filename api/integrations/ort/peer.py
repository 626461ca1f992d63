"""The real onnxruntime, if it is installed: its classes from before the patch, and what its options were told."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

NAME = "onnxruntime"
SUBSTITUTE = "graphkiln.ort"  # The origin of the module that `install` supplies where there is no onnxruntime.

# The methods of the options that leave no trace that Python could read. Each has what it asks for, in words, if only
# onnxruntime can do that.
METHODS: dict[str, dict[str, str | None]] = {
    "SessionOptions": {
        "register_custom_ops_library": "custom ops",
        "add_initializer": "weights from its options",
        "add_external_initializers": "weights from its options",
        "add_external_initializers_from_files_in_memory": "weights from its options",
        "add_provider": "another provider",
        "add_provider_for_devices": "another provider",
        "set_provider_selection_policy": "another provider",
        "set_provider_selection_policy_delegate": "another provider",
        "add_free_dimension_override_by_name": None,
        "add_free_dimension_override_by_denotation": None,
    },
    "RunOptions": {"add_active_adapter": "a LoRA adapter"},
}


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    asks_for: str | None


calls: WeakKeyDictionary[object, list[Call]] = WeakKeyDictionary()  # For its options, and for ours.
_names: SimpleNamespace | None = None


def real() -> Any:
    """onnxruntime's names as they were before the patch, or None. This imports it."""
    if _names is None:
        with suppress(ImportError):
            if not is_substitute(module := import_module(NAME)):
                adopt(module)
    return _names


def is_substitute(module: ModuleType) -> bool:
    return getattr(module.__spec__, "origin", None) == SUBSTITUTE


def adopt(module: ModuleType) -> None:
    """Only the first time: a module that is imported again would get the patched classes from its submodules."""
    global _names
    if _names is not None:
        return
    _names = SimpleNamespace(**vars(module))
    for kind, methods in METHODS.items():
        owner = getattr(module, kind)
        for name in methods.keys() & vars(owner).keys():
            setattr(owner, name, recording(kind, name, getattr(owner, name)))


def recording(kind: str, name: str, method: Callable[..., Any] = lambda *_, **__: None) -> Callable[..., Any]:
    @wraps(method)
    def record(options: object, *args: Any, **kwargs: Any) -> Any:
        result = method(options, *args, **kwargs)
        calls.setdefault(options, []).append(Call(name, args, kwargs, METHODS[kind][name]))
        return result

    return record
