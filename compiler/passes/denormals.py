"""A denormal scalar, as in `log(p + 1e-38)`, is there on purpose. A plan with one keeps denormals while it runs."""

import numpy as np

from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import ANCHORS, Op


def needs_denormals(graph: Graph) -> bool:
    return any(_is_float_constant(node) and node.size == 1 and _denormal(node).any() for node in graph.nodes)


def flush_weights(graph: Graph) -> Graph:
    """The CPU will not do it for such a plan, and denormal weights would slow each product that they are in."""

    def flushed(x: Node) -> Node:
        if not (_is_float_constant(x) and x.size != 1 and (denormal := _denormal(x)).any()):
            return x
        return make(Op.CONSTANT, value=x.attrs["value"] * ~denormal, origin=x.origin)

    def rule(node: Node) -> Node | None:
        return node.with_args(tuple(map(flushed, node.args))) if node.op in ANCHORS else None

    return rewrite(graph, rule) if needs_denormals(graph) else graph


def _is_float_constant(node: Node) -> bool:
    return node.op is Op.CONSTANT and kind(node.dtype) == "f"


def _denormal(constant: Node) -> Array:
    value: Array = constant.attrs["value"]
    return np.asarray((value != 0) & (abs(value) < np.finfo(value.dtype).tiny))
