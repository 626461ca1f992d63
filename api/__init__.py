"""graphkiln compiles a tensor graph into fused native kernels, and runs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphkiln.base.release import VERSION

if TYPE_CHECKING:
    from graphkiln import ort
    from graphkiln.base.errors import GraphkilnError, ScopeTakenError
    from graphkiln.compiling import compile, load
    from graphkiln.engine.runner import Runner
    from graphkiln.frontends import ops
    from graphkiln.frontends.builder import Builder
    from graphkiln.frontends.tensor import Tensor
    from graphkiln.instruments.probing import probe
    from graphkiln.instruments.server import serve_scope
    from graphkiln.instruments.tuner import tune
    from graphkiln.integrations.ray import Predictor
    from graphkiln.ir.graph import Graph
    from graphkiln.jitting import jit
    from graphkiln.llm.language_model import LanguageModel
    from graphkiln.model import Model

__all__ = [
    "Builder",
    "Graph",
    "GraphkilnError",
    "LanguageModel",
    "Model",
    "Predictor",
    "Runner",
    "ScopeTakenError",
    "Tensor",
    "compile",
    "jit",
    "load",
    "ops",
    "ort",
    "probe",
    "serve_scope",
    "tune",
]
__version__ = VERSION

_MODULES = {"ops": "frontends.ops", "ort": "ort"}
_HOMES = {
    "Builder": "frontends.builder",
    "Graph": "ir.graph",
    "GraphkilnError": "base.errors",
    "LanguageModel": "llm.language_model",
    "Model": "model",
    "Predictor": "integrations.ray",
    "Runner": "engine.runner",
    "ScopeTakenError": "base.errors",
    "Tensor": "frontends.tensor",
    "compile": "compiling",
    "jit": "jitting",
    "load": "compiling",
    "probe": "instruments.probing",
    "serve_scope": "instruments.server",
    "tune": "instruments.tuner",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = import_module(f"graphkiln.{_MODULES[name]}")
    elif name in _HOMES:
        value = getattr(import_module(f"graphkiln.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
