"""The values of a model's state, and the memory that a device keeps them in."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from graphkiln.ir.dtypes import Array, DType

Lengths = tuple[int, ...]


class Memory(Protocol):
    """Where a device keeps state."""

    def zeros(self, name: str, shape: Lengths, dtype: DType) -> Any: ...

    def pool(self, name: str, shape: Lengths, dtype: DType, bands: int) -> Any:
        """Zeros, of which this many entries along the first axis will be used."""

    def check_room(self, nbytes: int) -> None:
        """Raises `NoMemoryError` if so much more could be allocated, but not used."""

    def copy_of(self, name: str, array: Array) -> Any: ...

    def copy_rows(self, target: Any, to: int, source: Any, start: int, bands: int, count: int) -> None:
        """`target[:bands, to : to + count] = source[:bands, start : start + count]`, which must not overlap."""

    def on_host(self, array: Any) -> Array:
        """It may be the array itself."""

    def editing(self, array: Any) -> AbstractContextManager[Array]:
        """The array on the host, with any changes to that made to the array itself."""


class Held(NamedTuple):
    array: Any  # On the device. It may have spare room.
    shape: Lengths  # Of the part that is in use.

    def on_host(self, memory: Memory) -> Array:
        return memory.on_host(self.array)[tuple(map(slice, self.shape)) or ...].reshape(self.shape)


Values = dict[str, Held]  # By name. One that is missing is at its start. A run makes a new dict.


def held_in(memory: Memory, arrays: Mapping[str, Array]) -> Values:
    return {name: Held(memory.copy_of(name, array), array.shape) for name, array in arrays.items()}
