"""Products with weights in a block format: finding them, and making them of a model's large matrices."""

import math
from functools import cache

import numpy as np

from graphkiln.base.log import log
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, UINT8, Array
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import Op
from graphkiln.ir.quantized import FORMATS, dequantize, quantize_q8_0

_VALUES_AT_ONCE = 1 << 18  # The temporaries of so many stay in the cache.
_FLOATS = "f32", "f16", "bf16"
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
    """Of products with a constant matrix, or with rows in a format of floats, as a checkpoint has them.

    A gather from the same matrix, as of a tied embedding, still reads the original. It touches only the rows it takes.
    """
    if format != "q8_0":
        return graph
    routers = _routers(graph)

    @cache
    def quantized(weights: Node, stored_as: str | None) -> Node | None:
        blocks = _in_q8_0(weights, stored_as)
        return None if blocks is None else make(Op.CONSTANT, value=blocks, origin=weights.origin)

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not Op.MATMUL or original in routers:
            return None
        a, b = node.args
        if b.op is Op.CONSTANT and b.dtype == FLOAT32 and len(b.shape) == 2:
            blocks, axes = quantized(b, None), (1, 0)
        elif (rows := block_weights(node)) and rows.attrs["format"] in _FLOATS:
            blocks, axes = requantized(rows.args[0], rows.attrs["format"]), b.attrs["axes"]
        else:
            return None
        if blocks is None:
            return None
        right = make(Op.PERMUTE, make(Op.DEQUANTIZE, blocks, format="q8_0"), axes=axes)
        return make(Op.MATMUL, a, right, origin=node.origin)

    def requantized(blocks: Node, stored_as: str) -> Node | None:
        if blocks.op is Op.CONSTANT:
            return quantized(blocks, stored_as)
        stack, *picks = blocks.args
        inner = requantized(stack, stored_as)
        return inner and make(blocks.op, inner, *picks, origin=blocks.origin, **blocks.attrs)

    return rewrite_knowing(graph, rule)


def _routers(graph: Graph) -> set[Node]:
    """The products that choose among the matrices of a stack. A small error in one would pick another expert."""
    weights = (block_weights(node) for node in graph.nodes)
    picks = [rows.args[0].args[1] for rows in weights if rows and rows.args[0].op is Op.GATHER]
    behind = post_order(picks, lambda node: () if node.op is Op.MATMUL else node.args)
    return {node for node in behind if node.op is Op.MATMUL}


def _in_q8_0(weights: Node, stored_as: str | None) -> Array | None:
    """Weights are left alone if they are few, their depth is not whole blocks, or no float16 scale reaches them."""
    stored = weights.attrs["value"] if stored_as else weights.attrs["value"].T
    rows = stored.reshape(math.prod(stored.shape[:-1]), stored.shape[-1])

    def floats(some: Array) -> Array:
        return dequantize(some, FORMATS[stored_as]) if stored_as else some

    depth, form = floats(rows[:1]).shape[-1], FORMATS["q8_0"]
    if len(rows) * depth < _LARGE or depth % form.values:
        return None
    step = max(_VALUES_AT_ONCE // depth, 1)
    blocks, peak = np.empty((len(rows), depth // form.values * form.nbytes), UINT8), 0.0
    for start in range(0, len(rows), step):
        part = floats(rows[start : start + step])
        peak = np.maximum(peak, abs(part).max())  # It keeps a NaN.
        if peak <= _MAX_WEIGHT:
            blocks[start : start + step] = quantize_q8_0(part)
    if not 127 * np.finfo(np.float16).tiny <= peak <= _MAX_WEIGHT:
        log.info("the weights of %r stay as they are: no float16 scale suits their values", weights.label)
        return None
    return blocks.reshape(*stored.shape[:-1], -1)
