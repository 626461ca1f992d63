"""A module's weights under `torch.compile`: read where they lie in each call, or frozen into a model."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Generic, TypeVar

import numpy as np
import torch

from graphkiln.base.forks import fork_safe
from graphkiln.frontends.torch.captured import Feed
from graphkiln.frontends.torch.tensors import as_array
from graphkiln.ir.dtypes import Array

T = TypeVar("T")
_MAX_SETS = 256  # Of weights. Dynamo shares one graph among the modules of a class.


class HostWeights:
    """Arrays over the memory of dense CPU tensors. To make them anew would take longer than a small model's run.

    Dynamo guards each tensor's dtype, shape and strides, so its address says all. An array does not own its memory, and
    is used only while a tensor of the call lies there.
    """

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = feeds
        self._arrays: dict[tuple[int, ...], dict[str, Array]] = {}

    def arrays(self, args: Sequence[torch.Tensor]) -> dict[str, Array]:
        addresses = tuple([args[feed.position].data_ptr() for feed in self._feeds])
        arrays = self._arrays.get(addresses)
        if arrays is None:
            if len(self._arrays) >= _MAX_SETS:
                self._arrays.clear()
            arrays = {feed.name: _unowned(as_array(feed.tensor(args))) for feed in self._feeds}
            self._arrays[addresses] = arrays
        return arrays


def _unowned(array: Array) -> Array:
    interface = array.view(f"u{array.itemsize}").__array_interface__
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype)


class FrozenModels(Generic[T]):
    """One model for each set of weights, for as long as they all live."""

    def __init__(self, positions: Sequence[int], build: Callable[[Mapping[int, torch.Tensor]], T]) -> None:
        self._positions, self._build = positions, build
        self._models: dict[tuple[int, ...], tuple[list[tuple[int, int]], T, object]] = {}
        self._lock = fork_safe(threading.RLock())

    def model_for(self, args: Sequence[torch.Tensor]) -> T:
        """Frozen weights must not change. Where PyTorch has noted that one did, they are packed again all the same."""
        tensors = [args[position] for position in self._positions]
        key = tuple(map(id, tensors))
        marks = [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]
        with self._lock:
            entry = self._models.get(key)
            if entry is None or entry[0] != marks:
                model = self._build(dict(zip(self._positions, tensors, strict=True)))
                watchers = [weakref.ref(x, lambda _: self._models.pop(key, None)) for x in tensors]
                entry = self._models[key] = marks, model, watchers
            return entry[1]
