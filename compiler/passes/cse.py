"""Common subexpression elimination."""

from collections.abc import Hashable

from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.numbering import identity


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    return rewrite(graph, lambda node: first.setdefault(identity(node, node.args), node))
