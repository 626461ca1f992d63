"""A reduction has a task for each result, or for each vector of them. With few, it goes through partial ones."""

from collections.abc import Callable

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import Op, identity
from graphkiln.ir.plan.backend import Capabilities

_LONG, _PARTS = 1 << 16, 64
_NARROW, _TALL = 1024, 2048
_BANDS, _LOWEST_BAND = 32, 128
_WIDE_BAND, _FEW = 64, 16  # Rows.


def split_long_reductions(graph: Graph, capabilities: Capabilities) -> Graph:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not Op.REDUCE or node.args[0].op is Op.REDUCE:
            return None
        if node.size == 1:
            return None if dims.as_atom(node.args[0].size) and _goes_back(graph, original) else _in_parts(node)
        return _in_bands(node, lambda: _goes_back(graph, original))

    return graph if capabilities.splits_reductions else rewrite_knowing(graph, rule)


def _goes_back(graph: Graph, reduction: Node) -> bool:
    """Whether its result meets each element again. A softmax over a row of unknown length must stay one kernel."""
    derived = post_order([reduction], lambda node: graph.users[node] if node.size == reduction.size else ())
    return any(node.size == reduction.args[0].size for node in derived)


def _in_parts(node: Node) -> Node | None:
    (x,), new = node.args, Maker(node)
    if dims.at_most(x.size + 1, _LONG):
        return None
    parts = dims.minimum(x.size * 8 // _LONG + 1, _PARTS) if isinstance(x.size, dims.Poly) else _PARTS
    partial = _fold_pieces(node, new.reshape(x, x.size), 0, parts, dims.ceil_div(x.size, parts))
    return new.reshape(new(Op.REDUCE, partial, combine=node.attrs["combine"], axes=(0,)), *node.shape)


def _in_bands(node: Node, goes_back: Callable[[], bool]) -> Node | None:
    """For the columns of a tall matrix. If it is narrow, bands make more tasks. If it is wide, they let each thread
    read whole rows, which the hardware sees as streams."""
    (x,), axes, new = node.args, node.attrs["axes"], Maker(node)
    first = next((axis for axis in axes if x.shape[axis] != 1), 0)
    end = next((axis for axis in range(first, len(x.shape)) if axis not in axes and x.shape[axis] != 1), first)
    outer, rows, columns = x.shape[:first], dims.product(x.shape[first:end]), dims.product(x.shape[end:])
    if typical(rows) <= _FEW:
        return None
    if dims.at_most(columns, _NARROW):
        if dims.at_most(columns, 15) or dims.at_most(rows, _TALL):
            return None
        bands = dims.minimum(rows // _LOWEST_BAND + 1, _BANDS)
        height = dims.ceil_div(rows, bands)
    elif dims.at_most(rows, _LOWEST_BAND) or max(axes) >= end or goes_back():
        return None
    else:
        bands, height = dims.ceil_div(rows, _WIDE_BAND), _WIDE_BAND
    sums = _fold_pieces(node, new.reshape(x, *outer, rows, columns), first, bands, height)
    return new(Op.REDUCE, new.reshape(sums, *outer, bands, *[1] * (end - first - 1), *x.shape[end:]), **node.attrs)


def _fold_pieces(node: Node, x: Node, axis: int, count: Dim, length: Dim) -> Node:
    """Cuts an axis in `count` pieces of one length, with padding at its end, and folds each."""
    new, combine, head, tail = Maker(node), node.attrs["combine"], x.shape[:axis], x.shape[axis + 1 :]
    if (missing := length * count - x.shape[axis]) != 0:
        padding = new(Op.BROADCAST, new.constant(identity(combine, x.dtype), x.dtype), shape=(*head, missing, *tail))
        x = new(Op.CONCAT, x, padding, axis=axis)
    return new(Op.REDUCE, new.reshape(x, *head, count, length, *tail), combine=combine, axes=(axis + 1,))
