"""Tells when two nodes are the same computation."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Generic, TypeVar

from graphkiln.base.digest import digest_array
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.ops import LEAVES, Op

T = TypeVar("T")
_SAMPLES = 61


class _Content:
    """An array's bytes as a key. A few elements tell most weights apart, so few are ever read whole."""

    def __init__(self, array: Array) -> None:
        self.array, self.sample = array, array.flat[:: array.size // _SAMPLES + 1].tobytes()

    def __hash__(self) -> int:
        return hash(self.sample)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Content) or self.sample != other.sample:
            return False
        return self.array.size < _SAMPLES or self.digest == other.digest

    @cached_property
    def digest(self) -> str:
        return digest_array(self.array)


def identity(node: Node, operands: Hashable) -> Hashable:
    """A key that equal nodes share, given such a key for their operands."""
    if node.op is Op.CONSTANT:
        return node.dtype, node.shape, _Content(node.attrs["value"])
    return node if node.op in LEAVES else (node.op, operands, frozenset(node.attrs.items()))


class ValueNumbers(Generic[T]):
    """Remembers one result for each distinct computation, in a graph whose duplicates are not merged yet."""

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self._by_identity: dict[Hashable, int] = {}
        self._results: dict[int, T] = {}

    def memo(self, root: Node, compute: Callable[[], T]) -> T:
        numbers = self._numbers
        for node in post_order([root], lambda node: () if node in numbers else node.args):
            if node not in numbers:
                key = identity(node, tuple(numbers[arg] for arg in node.args))
                numbers[node] = self._by_identity.setdefault(key, len(self._by_identity))
        if numbers[root] not in self._results:
            self._results[numbers[root]] = compute()
        return self._results[numbers[root]]
