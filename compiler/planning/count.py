"""Counts a graph."""

from graphkiln.ir.graph import Graph
from graphkiln.ir.ops import LEAVES


def count(graph: Graph) -> tuple[int, int]:
    """How many nodes compute, and how many are inputs, constants or state. Each counts once, however it is read."""
    leafs = sum(node.op in LEAVES for node in graph.nodes)
    return len(graph.nodes) - leafs, leafs
