"""A loop whose body is being built."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import Op

if TYPE_CHECKING:
    from graphkiln.frontends.builder import Builder


class OpenLoop:
    """`Builder.open_loop` makes one. It may be given more values to carry at any time before it is closed."""

    def __init__(self, builder: Builder, number: int, count: Dim) -> None:
        self.builder, self.number, self.count = builder, number, count
        self._carried: list[Tensor] = []
        self._finals: dict[Dim, Dim] = {}  # For each carried length, its symbol after the loop.
        self.counter = self.carry(builder.constant(0))
        self._successors: dict[Node, Tensor] = {}

    @property
    def resizes(self) -> bool:
        """Whether some length differs between its iterations."""
        symbols = self.builder.nesting.symbols
        return any(self.number in loops and name in self.builder.computed for name, loops in symbols.items())

    def new_length(self) -> Dim:
        """A symbol for axes of carried values that change from one iteration to the next, and all alike."""
        length = self.builder.new_symbol(varies_in=frozenset({self.number}))
        self._finals[length] = self.builder.new_symbol()
        return length

    def carry(self, initial: Tensor, shape: Shape | None = None) -> Tensor:
        """The value in the present iteration. `shape` has a `new_length` for each axis that changes."""
        changes = {} if shape in (None, initial.shape) else {"lengths": shape}
        place = {"loop": self.number, "slot": len(self._carried)}
        self._carried.append(self.builder.make_as_is(Op.CARRIED, self.builder.inside(initial), **place, **changes))
        return self._carried[-1]

    def update(self, carried: Tensor, successor: Tensor) -> None:
        self._successors[carried.node] = successor

    def close(self, flag: Tensor | None = None) -> None:
        """With a `flag`, a carried int64 scalar, the loop also ends after an iteration that leaves 0 in that."""
        builder = self.builder
        self.update(self.counter, self.counter + 1)
        attrs: dict[str, Any] = {}
        if flag is not None:
            attrs["flag"] = flag.node.attrs["slot"]
        if self._finals:
            attrs |= {"lengths": tuple(self._finals), "finals": tuple(self._finals.values())}
        pairs = (x for carried in self._carried for x in (carried, self._successors[carried.node]))
        self._closing = builder.make(Op.LOOP, *pairs, size=self.count, **attrs)
        if self.resizes:
            # A graph keeps all its lengths, so this keeps the loop that gives those in the body their values.
            self.iterations()

    def iterations(self) -> Dim:
        """Once it is closed: how many there were."""
        return self.builder.measure(self.final(self.counter))

    def final(self, carried: Tensor) -> Tensor:
        """Once it is closed: the value after the last iteration."""
        shape = tuple(self._finals.get(length, length) for length in carried.shape)
        changes = {} if shape == carried.shape else {"lengths": shape}
        return self.builder.make(Op.FINAL, self._closing, carried, **changes)
