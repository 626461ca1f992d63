"""The range of a whole tensor, as dynamic quantization needs it, is found from the ranges of its rows.

Threads can share the rows at any length, and fusion finds both ends of each row in one kernel.
"""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir import dims
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op

_SHORT_ROW, _SMALL = 15, 4096  # Elements.
_OPPOSITES = {Op.MIN: Op.MAX, Op.MAX: Op.MIN}


def opposite_extreme(graph: Graph, node: Node) -> Node | None:
    """The max that goes with a min, or the min that goes with a max."""
    if node.op is not Op.REDUCE or node.attrs["combine"] not in _OPPOSITES:
        return None
    wanted = {**node.attrs, "combine": _OPPOSITES[node.attrs["combine"]]}
    return next((user for user in graph.users[node.args[0]] if user.op is Op.REDUCE and user.attrs == wanted), None)


def find_ranges_by_rows(graph: Graph) -> Graph:
    whole = {node for node in graph.nodes if node.op is Op.REDUCE and node.size == 1 and opposite_extreme(graph, node)}
    return rewrite_knowing(graph, lambda node, old: _by_rows(node) if old in whole else None) if whole else graph


def _by_rows(node: Node) -> Node | None:
    (x,), new, rank = node.args, Maker(node), len(node.shape)
    first = next((a for a in reversed(range(rank)) if not dims.at_most(dims.product(x.shape[a:]), _SHORT_ROW)), 0)
    if dims.at_most(x.size, _SMALL) or dims.product(x.shape[:first]) == 1:
        return None
    rows = new(Op.REDUCE, x, combine=node.attrs["combine"], axes=tuple(range(first, rank)))
    return new(Op.REDUCE, rows, **node.attrs)
