"""Sends each call of a session to graphkiln or to onnxruntime."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from graphkiln.base.digest import digest_bytes
from graphkiln.base.errors import GraphkilnError, NotCompiledError
from graphkiln.base.forks import fork_safe
from graphkiln.integrations.ort import description, options, peer, settings
from graphkiln.integrations.ort.content import Content
from graphkiln.integrations.ort.interrupts import pass_on_interrupt
from graphkiln.integrations.ort.jobs import Job, reason_for
from graphkiln.integrations.ort.reports import report
from graphkiln.integrations.ort.shared import SharedModel, shared_model
from graphkiln.integrations.ort.values import DTYPE_NAMES
from graphkiln.runtime.limits import usable_cores

if TYPE_CHECKING:
    from graphkiln.engine.session import Session

_usable_cores = cache(usable_cores)
os.register_at_fork(after_in_child=_usable_cores.cache_clear)


class MissingInputError(GraphkilnError, ValueError):
    """onnxruntime raises a ValueError for this."""


class Router:
    """`shared` is None if the session is onnxruntime's from the start. `arguments` are for that one's constructor."""

    def __init__(self, model: str | bytes, session_options: Any, providers: Any, arguments: dict[str, Any]) -> None:
        self._given, self._options, self._arguments = model, session_options, arguments | {"providers": providers}
        self._settings = settings.current
        self._lock = fork_safe(threading.RLock())
        self.description: description.Description
        self.providers: list[str]
        self._peer: Any = None
        self._dispensable_in: int | None = None  # The process that drops `_peer`, once graphkiln has run a call.
        self.shared: SharedModel | None = None
        self._content: Content | None = None
        self.name = model if isinstance(model, str) else f"the model of {len(model):,} bytes ({digest_bytes(model):.8})"

        refusal = self._open(providers)
        shared = self.shared
        if shared and shared.session and shared.description:
            self.description = shared.description.with_lengths(options.fixed_lengths(session_options))
        else:
            theirs = self.peer()  # It raises its own error for a bad model.
            self.description, self.providers = description.of_session(theirs), theirs.get_providers()
            self._dispensable_in = os.getpid()
        if refusal:
            report(self.name, refusal)
        elif shared and not shared.session:
            shared.ask_for()

        inputs, outputs, initializers, _ = self.description
        self._outputs = [output.name for output in outputs]
        self._required = {arg.name for arg in inputs}
        self._dtypes = {arg.name: DTYPE_NAMES.get(arg.type) for arg in (*inputs, *initializers)}

    def _open(self, providers: Any) -> str | None:
        """Returns why the session is onnxruntime's, if it is."""
        shared = None
        try:
            self.providers = options.cpu_providers(providers)
            options.check_session_options(self._options)
            content = Content(self._given)
            threads = self._settings.threads or min(max(self._options.intra_op_num_threads, 0), _usable_cores())
            waits = not (self._settings.installed and self._falls_back())
            shared = shared_model(Job(content, self._settings, threads or None), self.name, waits)
            if shared.refusal:
                return shared.refusal
            shared.open()
        except Exception as error:
            pass_on_interrupt(error)
            if self._falls_back():
                if shared:
                    shared.refusal = reason_for(error)
                return reason_for(error)
            if isinstance(error, GraphkilnError):
                error.args = (f"{self.name}: {error}",)
            raise
        self.shared, self._content = shared, shared.job.content
        return None

    def _falls_back(self) -> bool:
        return not self._settings.strict and peer.real() is not None

    def peer(self) -> Any:
        """onnxruntime's session, which is made when it is first needed."""
        if session := self._peer:
            return session
        if not self._falls_back():
            why = "--strict forbids that" if self._settings.strict else "it is not installed"
            raise GraphkilnError(f"{self.name}: only onnxruntime can do this, and {why}")
        with self._lock:
            if self._peer is None:
                model = self._content.path_or_bytes() if self._content else self._given
                self._peer = peer.real().InferenceSession(model, options.as_real(self._options), **self._arguments)
            return self._peer

    def lend_peer(self) -> Any:
        """`peer`, for a caller who may keep parts of it."""
        self._dispensable_in = None
        return self.peer()

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        shared = self.shared
        session = shared.session if shared else None
        if shared is None or session is None:
            if shared:
                shared.ask_for()
            return self._run_on_peer(names, feeds, run_options)

        try:
            if run_options is not None:
                options.check_run_options(run_options)
            wanted = self._checked(names) if names else self._outputs
            results = session.run(self._arrays(feeds))
            outputs = [results[name] for name in wanted]
        except Exception as error:
            pass_on_interrupt(error)
            failure = error
        else:
            shared.refused_calls = 0
            # A forked child lacks the threads of onnxruntime's session, and would wait for them to end.
            if self._dispensable_in and self._dispensable_in == os.getpid():
                self._peer, self._dispensable_in = None, None
            return outputs
        return self._give_way(shared, session, failure, names, feeds, run_options)

    def _give_way(self, shared: SharedModel, session: "Session", failure: Exception, *call: Any) -> list[Any]:
        if not self._has_peer():
            if not isinstance(failure, NotCompiledError):
                raise _catchable(failure)
            session.programs.prepare(cast(Any, failure.case))
            return self.run(*call)
        outputs = self._run_on_peer(*call)  # If the call is wrong, this raises as it always has.
        if isinstance(failure, NotCompiledError):
            shared.ask_for(failure.case)
        else:
            shared.note_refused_call(reason_for(failure))
        return outputs

    def _has_peer(self) -> bool:
        """The file may have been overwritten, or be one that only graphkiln can load."""
        try:
            self.peer()
        except Exception as error:
            pass_on_interrupt(error)
            return False
        return True

    def _run_on_peer(self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        feeds = {name: x if type(x) is np.ndarray else options.as_real(x) for name, x in feeds.items()}
        return self.peer().run(names, feeds, options.as_real(run_options))  # type: ignore[no-any-return]

    def _checked(self, names: Sequence[str]) -> Sequence[str]:
        if isinstance(names, str):
            raise GraphkilnError(f"the output names must be a list, such as [{names!r}]")
        for name in names:
            if name not in self._outputs:
                raise GraphkilnError(f"unknown output {name!r}: the model has {self._outputs}")
        return names

    def _arrays(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """As in onnxruntime, a list is cast to its input's type, and None stands for no value."""
        if not self._required <= feeds.keys():
            raise MissingInputError(f"the inputs {sorted(self._required - feeds.keys())} are missing from the feed")
        arrays = {}
        for name, value in feeds.items():
            if type(value) is np.ndarray:
                arrays[name] = value
            elif isinstance(value, list):
                arrays[name] = self._from_list(name, value)
            elif hasattr(value, "is_sparse_tensor"):  # Either kind of OrtValue.
                arrays[name] = value.numpy()
            elif value is not None:
                arrays[name] = value
        return arrays

    def _from_list(self, name: str, value: list[Any]) -> Any:
        try:
            return np.array(value, self._dtypes.get(name))
        except (TypeError, ValueError, OverflowError) as error:
            raise GraphkilnError(f"input {name!r} is not an array: {error}") from None


def _catchable(error: Exception) -> Exception:
    """An application that expects onnxruntime's error for a bad call catches ours too."""
    if (
        isinstance(error, GraphkilnError)
        and not isinstance(error, ValueError)
        and settings.current.installed
        and peer.real()
    ):
        return _invalid_argument()(*error.args).with_traceback(error.__traceback__)
    return error


@cache
def _invalid_argument() -> type[Exception]:
    theirs = peer.real().capi.onnxruntime_pybind11_state.InvalidArgument
    return type("InvalidArgument", (GraphkilnError, theirs), {"__reduce__": lambda self: (GraphkilnError, self.args)})
