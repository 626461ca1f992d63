"""`SessionOptions`, `RunOptions` and the providers: ours, and what in them or in onnxruntime's we cannot serve."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.integrations.ort import peer

CPU = "CPUExecutionProvider"
_AZURE = "AzureExecutionProvider"  # Every build lists it, and it runs only ops of its own.


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]

    def _copy_into(self, real: Any, add_entry: Any) -> Any:
        for name, value in vars(self).items():
            if isinstance(value, IntEnum):
                setattr(real, name, getattr(type(getattr(real, name)), value.name))
            elif hasattr(real, name):
                setattr(real, name, value)
        for entry in self._entries.items():
            add_entry(real, *entry)
        for call in peer.calls.get(self, ()):
            getattr(real, call.method)(*map(as_real, call.args), **call.kwargs)
        return real


class SessionOptions(_Options):
    """graphkiln heeds `intra_op_num_threads`. The rest is for onnxruntime, if that has to run the model."""

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""
    use_deterministic_compute = False
    use_per_session_threads = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._get_entry(key)

    def for_onnxruntime(self) -> Any:
        real = peer.real().SessionOptions
        return self._copy_into(real(), real.add_session_config_entry)


class RunOptions(_Options):
    """graphkiln heeds `terminate`, at the start of a run."""

    terminate = False
    only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._get_entry(key)

    def for_onnxruntime(self) -> Any:
        real = peer.real().RunOptions
        return self._copy_into(real(), real.add_run_config_entry)


for _owner in (SessionOptions, RunOptions):
    for _name in peer.METHODS[_owner.__name__]:
        setattr(_owner, _name, peer.recording(_owner.__name__, _name))


def as_real(value: Any) -> Any:
    """One of our objects as onnxruntime's. Anything else stays as it is."""
    if type(value) is list and value and hasattr(value[0], "for_onnxruntime"):
        return list(map(as_real, value))
    return value.for_onnxruntime() if hasattr(value, "for_onnxruntime") else value


def check_session_options(options: Any) -> None:
    if options.enable_profiling:
        raise GraphkilnError("the session asks for onnxruntime's profiler")
    if options.optimized_model_filepath:
        raise GraphkilnError("the session asks for onnxruntime's optimized model to be saved")
    _check_calls(options, "session")


def check_run_options(options: Any) -> None:
    if options.terminate:
        raise GraphkilnError("the run's options say to terminate")
    _check_calls(options, "run")


def _check_calls(options: object, whose: str) -> None:
    for call in peer.calls.get(options, ()):
        if call.asks_for:
            raise GraphkilnError(f"the {whose} asks for {call.asks_for}")


def fixed_lengths(options: object) -> dict[str, int]:
    """The lengths that the options give to the names of axes."""
    calls = peer.calls.get(options, ())
    return dict(call.args for call in calls if call.method == "add_free_dimension_override_by_name")


def cpu_providers(providers: Sequence[Any] | None) -> list[str]:
    """What `get_providers` says. It raises unless onnxruntime would run the model on its CPU provider, as asked."""
    if not isinstance(providers, Sequence | None) or isinstance(providers, str):
        raise GraphkilnError(f"providers must be a list, not {providers!r:.60}")
    asked = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
    others = [name for name in asked if name not in (CPU, _AZURE)]
    if others and CPU not in asked:
        raise GraphkilnError(f"the session asks for {others[0]}")
    real = peer.real() if set(asked) - {CPU} else None
    available = real.get_available_providers() if real else [CPU]
    names = [name for name in dict.fromkeys([*asked, CPU]) if name in available]
    for name in names[: names.index(CPU)]:
        if name in others:
            raise GraphkilnError(f"the session asks for {name}")
    return names
