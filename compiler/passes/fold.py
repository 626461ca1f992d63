"""Constant folding."""

import numpy as np

from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir import dims
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import CONTROL, LEAVES, Op

_NEVER = LEAVES | CONTROL | {Op.DEQUANTIZE}


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, fold)


def fold(node: Node) -> Node | None:
    """Computes a node of constants now, unless the result has more elements than its operands together."""
    if node.op in _NEVER or any(arg.op is not Op.CONSTANT for arg in node.args):
        return None
    if node.symbolic or not dims.at_most(node.size, sum((arg.size for arg in node.args), 0) or 1):
        return None
    value = evaluate(node, [arg.attrs["value"] for arg in node.args], Sizes({}))
    return make(Op.CONSTANT, value=_stored(node, value), origin=node.origin)


def _stored(node: Node, value: Array) -> Array:
    """Transposed weights stay a view, since packing is about to copy them anyway."""
    return value if node.op is Op.PERMUTE and kind(node.dtype) == "f" else np.require(value, requirements="C")
