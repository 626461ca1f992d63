"""Runners, and what they need of a device."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from graphkiln.ir.errors import GraphkilnError
from graphkiln.ir.plan import Place, Plan


class Executor(ABC):
    """The state and the working memory for one run at a time."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def time(self, feeds: Mapping[str, Any]) -> float:
        """Runs once, and returns the milliseconds that it took."""

    @abstractmethod
    def reset(self) -> None: ...


class Executable(ABC):
    """A program that is loaded on a device: what all the runners of one model share."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.inputs, self.outputs = plan.specs(Place.INPUT), plan.specs(Place.OUTPUT)
        current = {buffer.name: number for number, buffer in plan.placed(Place.STATE).items()}
        # The pairs of buffers that trade places after a run.
        self.updates = [(current[buffer.name], number) for number, buffer in plan.placed(Place.NEXT_STATE).items()]

    @abstractmethod
    def executor(self) -> Executor: ...


class Runner:
    """Runs a model with state and working memory of its own. Get one from `Model.runner`."""

    def __init__(self, executor: Executor) -> None:
        self._executor: Executor | None = executor
        self._lock = threading.Lock()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays, in the order of the model's outputs. A run that fails leaves the state as it was."""
        with self._lock:
            return self._open().run(feeds)

    def reset(self) -> None:
        """Puts the state back to its initial value."""
        with self._lock:
            self._open().reset()

    def _time(self, feeds: Mapping[str, Any]) -> float:
        with self._lock:
            return self._open().time(feeds)

    def _close(self) -> None:
        with self._lock:
            self._executor = None

    def _open(self) -> Executor:
        if self._executor is None:
            raise GraphkilnError("the model is closed")
        return self._executor
