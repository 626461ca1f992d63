"""A reduction has a task for each result, or for each vector of them. With few, it goes through partial ones."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import Op, identity

_LONG, _PARTS = 1 << 16, 64
_LONG_COLUMN, _BANDS = 2048, 32
_SHORTEST_BAND = 64


def split_long_reductions(graph: Graph) -> Graph:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not Op.REDUCE or node.args[0].op is Op.REDUCE:
            return None
        if node.size != 1:
            return _in_bands(node)
        return None if _is_a_row(graph, original) else _in_parts(node)

    return rewrite_knowing(graph, rule)


def _is_a_row(graph: Graph, reduction: Node) -> bool:
    """Whether it is over one run-time length, and goes back to each element. A softmax must stay one kernel."""
    (x,) = reduction.args
    if dims.as_atom(x.size) is None:
        return False
    derived = post_order([reduction], lambda node: graph.users[node] if node.size == 1 else ())
    return any(node.size == x.size for node in derived)


def _in_parts(node: Node) -> Node | None:
    (x,), new = node.args, Maker(node)
    if dims.at_most(x.size + 1, _LONG):
        return None
    parts = dims.minimum(x.size * 8 // _LONG + 1, _PARTS) if isinstance(x.size, dims.Poly) else _PARTS
    partial = _fold_pieces(node, new.reshape(x, x.size), 0, parts)
    return new.reshape(new(Op.REDUCE, partial, combine=node.attrs["combine"], axes=(0,)), *node.shape)


def _in_bands(node: Node) -> Node | None:
    """For the columns of a tall matrix, as in a norm over the positions of a channels-last tensor."""
    (x,), axes, new = node.args, node.attrs["axes"], Maker(node)
    first = next((axis for axis in axes if x.shape[axis] != 1), 0)
    end = next((axis for axis in range(first, len(x.shape)) if axis not in axes and x.shape[axis] != 1), first)
    outer, rows, columns = x.shape[:first], dims.product(x.shape[first:end]), dims.product(x.shape[end:])
    few = isinstance(columns, int) and 16 <= columns <= _LONG_COLUMN
    if node.attrs["combine"] is not Op.ADD or not few or dims.at_most(rows, _LONG_COLUMN):
        return None
    bands = dims.minimum(rows // _SHORTEST_BAND + 1, _BANDS)
    sums = _fold_pieces(node, new.reshape(x, *outer, rows, columns), first, bands)
    return new(Op.REDUCE, new.reshape(sums, *outer, bands, *[1] * (end - first - 1), *x.shape[end:]), **node.attrs)


def _fold_pieces(node: Node, x: Node, axis: int, count: Dim) -> Node:
    """Cuts an axis in `count` equal pieces, with padding at its end, and folds each."""
    new, combine, (head, tail) = Maker(node), node.attrs["combine"], (x.shape[:axis], x.shape[axis + 1 :])
    length = dims.ceil_div(x.shape[axis], count)
    if (missing := length * count - x.shape[axis]) != 0:
        padding = new(Op.BROADCAST, new.constant(identity(combine, x.dtype), x.dtype), shape=(*head, missing, *tail))
        x = new(Op.CONCAT, x, padding, axis=axis)
    return new(Op.REDUCE, new.reshape(x, *head, count, length, *tail), combine=combine, axes=(axis + 1,))
