"""A gather reads its data from memory, so two in a row would make two passes."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op


def join_gathers(graph: Graph) -> Graph:
    return rewrite(graph, _pick_rows_and_columns_at_once)


def _pick_rows_and_columns_at_once(node: Node) -> Node | None:
    """As a reflected pad and a nearest resize do. Both are of one origin, so a bad index is still reported there."""
    if not _picks_along(node, -1) or not _picks_along(inner := node.args[0], -2) or inner.origin != node.origin:
        return None
    (data, rows), columns, new = inner.args, node.args[1], Maker(node)
    return new(Op.GATHER, data, new.reshape(rows, rows.size, 1), columns, **inner.attrs)


def _picks_along(node: Node, axis: int) -> bool:
    """Whether it gathers along an axis, counted from the end, by one list of indices."""
    by_list = node.op is Op.GATHER and len(node.args) == 2 and len(node.args[1].shape) == 1
    return by_list and node.attrs["axis"] == len(node.shape) + axis
