"""Mutable arrays over immutable tensors: a write gives the memory a new value, and each view reads that anew."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.numpy.recorder import MismatchError, recorder
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import Array, as_dtype

NOT_LOCAL = (
    "only an array that was computed from the arguments can be written, or one from np.zeros, np.empty and the like in "
    "this function or in one that it calls by name; write `a = a + b` for `a += b`, or write to `a.copy()`"
)


class Strides(IntEnum):
    """What is certain of the strides that NumPy would give an array. It decides whether a reshape is a view."""

    ANY = 0
    ORDERED = 1  # They fall from axis to axis, so what is computed from it is contiguous.
    CONTIGUOUS = 2

    @staticmethod
    def of(array: Array) -> Strides:
        return Strides.CONTIGUOUS if array.flags.c_contiguous else Strides.ANY


class View(NamedTuple):
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor] | None  # From the whole and a new value of the part, the new whole.


class Memory:
    """It holds a real array until a traced value is written to it."""

    def __init__(self, content: Tensor | Array, *, local: bool = True) -> None:
        self.content: Tensor | Array | None = content
        self.local, self.reshaped = local, False
        self._kin = [self]

    def perhaps_shared(self, content: Tensor | Array) -> Memory:
        """The memory of what may be a view or a copy. After a write to one of the two, the other cannot be read."""
        if isinstance(content, Tensor):
            self.content = self.read()  # So that no write goes past `write`.
        other = Memory(content, local=self.local)
        other._kin = self._kin
        self._kin.append(other)
        return other

    def read(self) -> Tensor:
        if self.content is None:
            raise GraphkilnError(
                "this array perhaps shares memory with one that was changed in place, depending on their strides; "
                "copy it before the change"
            )
        return self.content if isinstance(self.content, Tensor) else constant(self.content)

    def write(self, views: Sequence[View], value: Tensor) -> None:
        if not self.local:
            raise GraphkilnError(NOT_LOCAL)
        wholes = [self.read()]
        for view in views[:-1]:
            wholes.append(view.read(wholes[-1]))
        for view, whole in zip(views[::-1], wholes[::-1], strict=False):
            if view.write is None:
                raise MismatchError("assignment destination is read-only")
            value = view.write(whole, value)
        for each in self._kin:
            each.content = None
        self.content = value
        recorder().relies_on_layout |= self.reshaped or len(self._kin) > 1


def constant(array: Array) -> Tensor:
    """An array of one value throughout, such as that of np.zeros, takes no memory."""
    bits = array.view(f"u{as_dtype(array.dtype).itemsize}")
    if array.size > 1 and bits.flat[0] == bits.flat[-1] and np.all(bits == bits.flat[0]):
        return recorder().constant(array.flat[0]).broadcast_to(array.shape)
    return recorder().array(array)
