"""Lets products round their operands, under `precision="fast"` and `"int8"`. The back end decides where that pays."""

from dataclasses import replace

from graphkiln.compiler.passes.quantized import block_weights
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir.dtypes import FLOAT32, kind
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import ANCHORS, Op


def allow_rounding(graph: Graph, rounding: str) -> Graph:
    loops = (node.args for node in graph.nodes if node.op is Op.LOOP)
    successors = {carried: (then,) for args in loops for carried, then in zip(args[::2], args[1::2], strict=True)}
    exact = set(post_order(_decisions(graph), lambda node: node.args + successors.get(node, ())))

    def rule(node: Node, original: Node) -> Node | None:
        if node.op not in ANCHORS or node.dtype != FLOAT32 or original in exact or block_weights(node):
            return None
        return replace(node, attrs={**node.attrs, "rounding": rounding})

    return rewrite_knowing(graph, rule)


def _decisions(graph: Graph) -> list[Node]:
    """The lengths and the indices, in which a small error would become a different shape or element."""
    found = list(graph.lengths.values())
    found += [node for node in graph.results if kind(node.dtype) in "iu" and node.dtype.itemsize >= 4]
    for node in graph.nodes:
        if node.op in (Op.GATHER, Op.SCATTER):
            found += node.args[1 if node.op is Op.GATHER else 2 :]
        elif node.op is Op.LOOP and "flag" in node.attrs:
            found.append(node.args[2 * node.attrs["flag"] + 1])
    return found
