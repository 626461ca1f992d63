"""onnxruntime's `InferenceSession` and `IOBinding`, as applications see them."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.integrations.ort import peer
from graphkiln.integrations.ort.description import ModelMetadata, NodeArg
from graphkiln.integrations.ort.options import SessionOptions, as_real
from graphkiln.integrations.ort.reports import report
from graphkiln.integrations.ort.routing import Router
from graphkiln.integrations.ort.values import Bindings, as_value

Names = Sequence[str] | None

# The attributes that only a session of onnxruntime's has. `_sess` is its native one.
_THEIRS = (
    "_sess", "_enable_fallback", "_fallback_providers", "_input_epdevices", "_input_meminfos", "_output_meminfos",
    "_profiling_start_time_ns", "_read_config_from_model", "_sess_options_initial",
)  # fmt: skip


class InferenceSession:
    """Runs an ONNX model on graphkiln, or else on onnxruntime. Any number of threads may call it at once.

    Its private attributes are those of onnxruntime's that libraries read. Its own is mangled, for subclasses' sake.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_path = model if isinstance(model, str) else None
        self._model_bytes = model if isinstance(model, bytes) else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self.__arguments = model, kwargs
        self.__open(providers, provider_options)

    def __open(self, providers: Any, provider_options: Any) -> None:
        model, kwargs = self.__arguments
        self.__router = Router(model, self._sess_options, providers, kwargs | {"provider_options": provider_options})
        described = self.__router.description
        self._inputs_meta: list[NodeArg] = list(described.inputs)
        self._outputs_meta: list[NodeArg] = list(described.outputs)
        self._overridable_initializers: list[NodeArg] = list(described.initializers)
        self._model_meta: ModelMetadata = described.metadata
        self._providers: list[str] = self.__router.providers
        self._provider_options = self.__if_theirs("get_provider_options") or {name: {} for name in self._providers}

    # Running

    def run(self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        """The named outputs, or all of them for None. A feed is an array, a list or an `OrtValue`."""
        return self.__router.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> Any:
        router = self.__router
        if router.shared and router.shared.session:
            return list(map(as_value, router.run(output_names, input_dict_ort_values, run_options)))
        feeds = {name: as_real(value) for name, value in input_dict_ort_values.items()}
        return router.peer().run_with_ort_values(output_names, feeds, as_real(run_options))

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. The error is empty if there is none."""
        names, feeds = copy(output_names), dict(input_feed)  # The caller may reuse both for its next call.

        def run() -> None:
            try:
                outputs, message = self.__router.run(names, feeds, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=run, name="graphkiln run_async").start()

    def io_binding(self) -> Any:
        return IOBinding(self)

    def onnxruntime_session(self) -> Any:
        """The one that this stands for, if graphkiln has no part in it. Otherwise None."""
        return None if self.__router.shared else self.__router.peer()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            if self.__router.shared:
                report(self.__router.name, "they use onnxruntime's own IOBinding", "some calls of ")
            self.__router.lend_peer().run_with_iobinding(iobinding, as_real(run_options))
        elif iobinding.session is not self:
            raise ValueError("IOBinding must be used with the session that created it.")
        elif not iobinding.targets:
            raise GraphkilnError("no output is bound; call bind_output first")
        else:
            iobinding.receive(self.__router.run(list(iobinding.targets), iobinding.feeds, run_options))

    # The model

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta._replace(custom_metadata_map=dict(self._model_meta.custom_metadata_map))

    # Providers and options

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> Any:
        return self._provider_options

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        self.__open(providers, provider_options)

    def disable_fallback(self) -> None:
        """This is about onnxruntime's fallback from one provider to another."""
        self.__if_theirs("disable_fallback")

    def enable_fallback(self) -> None:
        self.__if_theirs("enable_fallback")

    def end_profiling(self) -> str:
        return self.__if_theirs("end_profiling") or ""

    def __if_theirs(self, method: str) -> Any:
        theirs = self.onnxruntime_session()
        return theirs and getattr(theirs, method)()

    def __getattr__(self, name: str) -> Any:
        """The rest of the interface is onnxruntime's."""
        real = None if name.startswith("__") else peer.real()
        if real and (name in _THEIRS or hasattr(real.InferenceSession, name)):
            try:
                return getattr(self.__router.lend_peer(), name)
            except GraphkilnError as error:
                raise AttributeError(f"{name}: {error}") from None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class IOBinding(Bindings):
    def __new__(cls, session: Any) -> Any:
        """A session that is onnxruntime's gets onnxruntime's, which can bind a device's memory."""
        theirs = session.onnxruntime_session() if isinstance(session, InferenceSession) else session
        return theirs.io_binding() if theirs else super().__new__(cls)

    def __init__(self, session: InferenceSession) -> None:
        super().__init__()
        self.session = session
