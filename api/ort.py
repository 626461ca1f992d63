"""onnxruntime's interface, on graphkiln's kernels. onnxruntime need not be installed. See docs/onnxruntime.md."""

from graphkiln.integrations.ort import hook, peer
from graphkiln.integrations.ort.description import ModelMetadata, NodeArg
from graphkiln.integrations.ort.hook import install
from graphkiln.integrations.ort.options import (
    CPU,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from graphkiln.integrations.ort.session import InferenceSession, IOBinding
from graphkiln.integrations.ort.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
]
__version__ = "1.32.0"  # The release of onnxruntime whose interface this follows. Applications check for a least one.


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """For onnxruntime, if that is installed. graphkiln has no telemetry."""
    if real := peer.real():
        real.disable_telemetry_events()


def set_default_logger_severity(severity: int) -> None:
    """For onnxruntime, if that is installed. `GRAPHKILN_LOG` sets graphkiln's."""
    if real := peer.real():
        real.set_default_logger_severity(severity)


hook.watch()  # A session may be given onnxruntime's own options, and must know what those were told.
