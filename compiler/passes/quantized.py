"""Products with weights in a block format: finding them, and making them of a model's large matrices."""

import numpy as np

from graphkiln.base.log import log
from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op
from graphkiln.ir.quantized import FORMATS, quantize_q8_0

_LARGE = 1 << 15  # Elements. A smaller matrix stays in the cache as it is.
_MAX_WEIGHT = 127 * float(np.finfo(np.float16).max)


def block_weights(matmul: Node) -> Node | None:
    """The `dequantize` that a matmul absorbs, if its right operand is the transpose of that.

    Its rows are a constant matrix, or matrices that are picked from a constant stack, as a mixture's experts are.
    """
    match matmul.args[1] if matmul.op is Op.MATMUL else None:
        case Node(Op.PERMUTE, (Node(Op.DEQUANTIZE, (blocks,)) as rows,), {"axes": axes}):
            rank = len(axes)
            if axes == (*range(rank - 2), rank - 1, rank - 2) and _are_weights(blocks):
                return rows
    return None


def _are_weights(blocks: Node) -> bool:
    match blocks:
        case Node(Op.GATHER, (Node(Op.CONSTANT) as stack, _), {"axis": 0}):
            return len(stack.shape) == 3 and stack.size != 0
    return blocks.op is Op.CONSTANT and len(blocks.shape) == 2


def depth_of(anchor: Node) -> Dim:
    """How many terms each of its sums has."""
    right = anchor.args[1]
    return dims.product(right.shape[:-1]) if anchor.op is Op.CONV else right.shape[-2]


def has_integer_weights(matmul: Node) -> bool:
    """Such a product has a kernel of its own, whatever its shape."""
    return "sums" in matmul.attrs or block_weights(matmul) is not None


def quantize_weights(graph: Graph, format: str | None) -> Graph:
    """A matrix is left alone if its depth is not whole blocks, or a float16 scale cannot reach its values."""
    done: dict[Node, Node] = {}

    def rule(node: Node) -> Node | None:
        if node.op is not Op.MATMUL or node.args[1].op is not Op.CONSTANT or node.args[1].dtype != FLOAT32:
            return None
        a, b = node.args
        if b not in done:
            weight = b.attrs["value"]
            if weight.ndim != 2 or weight.size < _LARGE or len(weight) % FORMATS["q8_0"].values:
                return None
            if not 127 * np.finfo(np.float16).tiny <= abs(weight).max() <= _MAX_WEIGHT:
                log.info("the weights of %r stay float32: no float16 scale suits their values", node.label)
                return None
            blocks = make(Op.CONSTANT, value=quantize_q8_0(weight.T), origin=b.origin)
            done[b] = make(Op.PERMUTE, make(Op.DEQUANTIZE, blocks, format="q8_0"), axes=(1, 0))
        return make(Op.MATMUL, a, done[b], origin=node.origin)

    return rewrite(graph, rule) if format == "q8_0" else graph
