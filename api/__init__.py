"""graphkiln compiles a tensor graph into fused native kernels, and runs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphkiln.compiling import compile, load
    from graphkiln.frontends import ops
    from graphkiln.frontends.builder import Builder
    from graphkiln.frontends.tensor import Tensor
    from graphkiln.ir.errors import GraphkilnError, ScopeTakenError
    from graphkiln.ir.graph import Graph
    from graphkiln.jitting import jit
    from graphkiln.llm.language_model import LanguageModel
    from graphkiln.model import Model
    from graphkiln.predictor import Predictor
    from graphkiln.runtime.runner import Runner
    from graphkiln.tools.probing import probe
    from graphkiln.tools.server import serve_scope
    from graphkiln.tools.tuner import tune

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
    "probe",
    "serve_scope",
    "tune",
]
__version__ = "0.2.0"

_HOMES = {
    "Builder": "frontends.builder",
    "Graph": "ir.graph",
    "GraphkilnError": "ir.errors",
    "LanguageModel": "llm.language_model",
    "Model": "model",
    "Predictor": "predictor",
    "Runner": "runtime.runner",
    "ScopeTakenError": "ir.errors",
    "Tensor": "frontends.tensor",
    "compile": "compiling",
    "jit": "jitting",
    "load": "compiling",
    "probe": "tools.probing",
    "serve_scope": "tools.server",
    "tune": "tools.tuner",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        value = import_module("graphkiln.frontends.ops")
    elif name in _HOMES:
        value = getattr(import_module(f"graphkiln.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
