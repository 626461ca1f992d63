"""Small pieces of graph that state bindings and streams are built of."""

from collections.abc import Callable

from graphkiln.compiler.passes.parts import Maker
from graphkiln.ir.dims import Dim, Poly, Shape
from graphkiln.ir.dtypes import UINT8
from graphkiln.ir.graph import Node, make
from graphkiln.ir.ops import Op


def with_length(shape: Shape, axis: int, length: Dim) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def with_dims(node: Node, changed: Callable[[Dim], Dim]) -> dict[str, object]:
    """A node's attributes, with each formula in them changed."""

    def visit(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        return changed(value) if isinstance(value, Poly) else value

    return {name: visit(value) for name, value in node.attrs.items()}


def narrowed(x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
    rank = len(x.shape)
    starts, steps = with_length((0,) * rank, axis, start), with_length((1,) * rank, axis, step)
    return Maker(x)(Op.SLICE, x, starts=starts, steps=steps, shape=with_length(x.shape, axis, length))


def length_input(name: str, length: Dim) -> Node:
    """It holds nothing, and is there to give a symbol its value."""
    return make(Op.INPUT, name=name, dtype=UINT8, shape=(length, 0))


def length_value(length: Dim) -> Node:
    return make(Op.DIM, size=length)


def unwrapped(node: Node) -> Node:
    """The value that is passed into a branch."""
    while node.op is Op.WHEN:
        (node,) = node.args
    return node
