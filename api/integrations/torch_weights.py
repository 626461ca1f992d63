"""Keeps models whose constants are PyTorch's parameters, for as long as those stay as they were."""

import ctypes
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from graphkiln.base.forks import fork_safe
from graphkiln.base.log import log
from graphkiln.frontends.torch.tensors import extent

T = TypeVar("T")
_SAMPLE_BYTES = 64
_MAX_CHANGES = 2  # A weight that changes more often is no constant.
_MAX_BUILDS = 64  # Enough for one block's graph to serve every layer of a model.
_version = operator.attrgetter("_version")


class _Frozen(Generic[T]):
    """A model, and the marks of the tensors that it was built from. It does not keep them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor], build: Callable[[], T]) -> None:
        self.key = _key(tensors)
        self._addresses, self._versions = list(map(torch.Tensor.data_ptr, tensors)), list(map(_version, tensors))
        self._windows = [_windows(extent(x)) if x.is_cpu else [] for x in tensors]
        self._samples = [b"".join(windows) for windows in self._windows]
        self._all_windows = [window for windows in self._windows for window in windows]
        self._all_samples = b"".join(self._samples)
        self.model: T | None = build()
        self.reused = False
        self._storages = [weakref.ref(x.untyped_storage(), self._release) for x in tensors]

    def _release(self, storage: object) -> None:
        self.model = None

    def holds_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        """The addresses come first: they make it safe to read the windows."""
        return (
            list(map(torch.Tensor.data_ptr, tensors)) == self._addresses
            and list(map(_version, tensors)) == self._versions
            and b"".join(self._all_windows) == self._all_samples
        )

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Which of its tensors are gone, or are among these and have been written."""
        gone = [storage() is None for storage in self._storages]
        if self.reused and all(gone) and self.key != _key(tensors):
            return []  # Their module was deleted.
        return [n for n, x in enumerate(tensors) if gone[n] or (id(x) == self.key[n] and self._differs(n, x))]

    def _differs(self, n: int, x: torch.Tensor) -> bool:
        marks = self._addresses[n], self._versions[n]
        return (x.data_ptr(), x._version) != marks or b"".join(self._windows[n]) != self._samples[n]


def _key(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(id, tensors))


def _windows(memory: range) -> list[Any]:
    """A write through `.data`, or by a fused optimizer, leaves the version as it was. Most show in these bytes.

    The memory must be the host's.
    """
    size = min(len(memory), _SAMPLE_BYTES)
    starts = {memory.start + (len(memory) - size) * part // 2 for part in range(3)} if size else ()
    return [(ctypes.c_char * size).from_address(start) for start in starts]


class Specialisations(Generic[T]):
    """One model for each set of weights that a graph is called with. Dynamo shares a graph among a class's modules."""

    def __init__(self, positions: Sequence[int], build: Callable[[Mapping[int, torch.Tensor]], T]) -> None:
        self._build = build
        self._known: tuple[Sequence[int], dict[tuple[int, ...], _Frozen[T]]] = positions, {}
        self._changes: Counter[int] = Counter()
        self._builds = 0
        self._lock = fork_safe(threading.RLock())

    def model_for(self, args: Sequence[Any]) -> T:
        if (model := self._find(args)) is None:
            with self._lock:
                model = self._find(args) or self._specialise(args)
        return model

    def _find(self, args: Sequence[Any]) -> T | None:
        positions, models = self._known
        tensors = [args[position] for position in positions]
        frozen = models.get(_key(tensors))
        if frozen is None or (model := frozen.model) is None or not frozen.holds_for(tensors):
            return None
        frozen.reused = True
        return model

    def _specialise(self, args: Sequence[Any]) -> T:
        positions, models = self._known
        tensors = [args[position] for position in positions]
        for key in [key for key, frozen in models.items() if frozen.model is None or key == _key(tensors)]:
            self._changes.update(positions[number] for number in models.pop(key).changed(tensors))
        self._builds += 1
        steady = [p for p in positions if self._changes[p] <= _MAX_CHANGES and self._builds <= _MAX_BUILDS]
        constants = {p: args[p] for p in steady if not args[p].is_inference()}  # Those have no version.
        if len(constants) < len(positions):
            log.debug("%d weights are now inputs, since they may change often", len(positions) - len(constants))
            self._known = _, models = list(constants), {}
        tensors = list(constants.values())
        frozen = models[_key(tensors)] = _Frozen(tensors, lambda: self._build(constants))
        assert frozen.model is not None
        return frozen.model
