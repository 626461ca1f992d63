"""The standard `onnx.backend` interface: this module, like `Backend`, has `prepare`, `run_model` and `run_node`."""

from graphkiln.integrations.onnx_backend import Backend, BackendRep

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
