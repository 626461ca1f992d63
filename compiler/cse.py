"""Common subexpression elimination."""

from collections.abc import Hashable

from graphkiln.compiler.rewrite import rewrite
from graphkiln.ir.digest import digest_array
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import LEAVES, Op


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    return rewrite(graph, lambda node: first.setdefault(_key(node), node))


def _key(node: Node) -> Hashable:
    if node.op is Op.CONSTANT:
        return node.dtype, node.shape, digest_array(node.attrs["value"])
    return node if node.op in LEAVES else (node.op, node.args, frozenset(node.attrs.items()))
