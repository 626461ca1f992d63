"""Runs a plan that has optional inputs. A caller who leaves them out sees a model without them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol, Variable
from graphkiln.ir.signature import default_feeds
from graphkiln.runtime.runner import Executable, Executor, Forwarding, Trace


class DefaultingExecutable(Executable):
    def __init__(self, inner: Executable) -> None:
        super().__init__(inner.plan)
        self.inner, self.defaults = inner, default_feeds(inner.plan.defaults)
        self.inputs = tuple(spec for spec in inner.inputs if spec.name not in self.defaults)
        lengths: dict[Variable, Dim] = {
            symbol: len(self.defaults[spec.name])
            for spec in inner.inputs
            if spec.name in self.defaults and isinstance(symbol := dims.as_atom(spec.shape[0]), Symbol)
        }
        self.outputs = tuple(
            replace(spec, shape=tuple(dims.substitute(dim, lengths) for dim in spec.shape)) for spec in inner.outputs
        )

    def executor(self) -> Executor:
        return _DefaultingExecutor(self.inner.executor(), self.defaults)


class _DefaultingExecutor(Forwarding):
    def __init__(self, inner: Executor, defaults: dict[str, Any]) -> None:
        super().__init__(inner)
        self._defaults = defaults

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._inner.run(self._filled(feeds))

    def trace(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Trace]:
        return self._inner.trace(self._filled(feeds))

    def completed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._inner.completed(self._filled(feeds))

    def _filled(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**self._defaults, **feeds} if isinstance(feeds, Mapping) else feeds
