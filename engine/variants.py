"""A length's name in an ONNX file is only a hint. A call that breaks it runs a variant with those axes apart."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.forks import fork_safe
from graphkiln.ir.signature import Apart, SharedLengthError
from graphkiln.runtime.runner import Executor, Runner


class _Variant(Protocol):
    def runner(self, seed: int = 0) -> Runner: ...

    def close(self) -> None: ...


V = TypeVar("V", bound=_Variant)


class Variants(Generic[V]):
    def __init__(self, compile: Callable[[Apart], V]) -> None:
        self._compile = compile
        self._found: dict[Apart, V] = {}
        self._idle: dict[Apart, list[Runner]] = {}
        self._lock = fork_safe(threading.RLock())

    @contextmanager
    def after(self, mismatch: SharedLengthError) -> Iterator[V]:
        """If the variant fails too, the error gives both causes."""
        try:
            with self._lock:
                if mismatch.apart not in self._found:
                    self._found[mismatch.apart] = self._compile(mismatch.apart)
            yield self._found[mismatch.apart]
        except GraphkilnError as error:
            raise GraphkilnError(f"{mismatch}, and {error}") from None

    def detour(self, mismatch: SharedLengthError, executor: Executor, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self.after(mismatch) as variant:
            with self._lock:
                runner = idle.pop() if (idle := self._idle.setdefault(mismatch.apart, [])) else variant.runner()
            runner._set_state(executor.state())
            outputs = runner.run(feeds)
            executor.set_state(runner._state())
            idle.append(runner)
            return outputs

    def close(self) -> None:
        with self._lock:
            for variant in self._found.values():
                variant.close()
