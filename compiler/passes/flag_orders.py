"""For a back end that has no quick way to put the true flags first, a running sum finds the place of each."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.backend import Capabilities


def order_flags_by_counting(graph: Graph, capabilities: Capabilities) -> Graph:
    if capabilities.compresses or not any(map(_orders_flags, graph.nodes)):
        return graph
    return rewrite(graph, lambda node: _by_counting(node) if _orders_flags(node) else None)


def _orders_flags(node: Node) -> bool:
    if node.op is not Op.ARGSORT or node.args[0].dtype != BOOL:
        return False
    return bool(node.attrs.get("descending")) and node.attrs.get("start", 0) == 0


def _by_counting(node: Node) -> Node:
    """The ranks that are not wanted all go to a spare slot."""
    (flags,), axis, new = node.args, node.attrs["axis"], Maker(node)
    rank, size = len(flags.shape), node.shape[axis]

    def along(shape: Shape, each: int, length: Dim) -> Shape:
        return (*shape[:each], length, *shape[each + 1 :])

    def positions(each: int) -> Node:
        return new.reshape(new(Op.IOTA, size=flags.shape[each]), *along((1,) * rank, each, flags.shape[each]))

    ones, at = new.cast(flags, INT64), positions(axis)
    count, total = new(Op.SCAN, ones, combine=Op.ADD, axis=axis), new(Op.REDUCE, ones, combine=Op.ADD, axes=(axis,))
    if_true, if_false = new(Op.SUB, count, new.constant(1, INT64)), new(Op.ADD, total, new(Op.SUB, at, count))
    slots = new(Op.MIN, new(Op.WHERE, flags, if_true, if_false), new(Op.DIM, size=size))
    blank = new(Op.BROADCAST, new.constant(0, INT64), shape=along(flags.shape, axis, size + 1))
    indices = [slots if each == axis else positions(each) for each in range(rank)]
    order = new(Op.SCATTER, blank, new(Op.BROADCAST, at, shape=flags.shape), *indices, axis=0)
    return new(Op.SLICE, order, starts=(0,) * rank, steps=(1,) * rank, shape=node.shape)
