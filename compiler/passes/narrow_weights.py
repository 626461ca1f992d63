"""Finds the float32 weights that 16 bits hold exactly, as they do those of a checkpoint that was trained in halves.

A product of a few rows takes as long as its weights take to arrive, so with those it takes half the time.
"""

import numpy as np

from graphkiln.ir import dims
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import FLOAT32, Array
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import VIEWS, Op
from graphkiln.ir.plan import RANDOM_STATE

_LEAST_SIZE = 1 << 15  # A smaller matrix stays in the cache as it is.
_FEW_ROWS = 16
_ROWS_AT_ONCE = 64  # Most weights fail within the first few.
_EXTENDING = frozenset({Op.CONCAT, Op.SCATTER})


def narrow_weights(graph: Graph, stepwise: bool) -> dict[Node, str]:
    """With the name of the type that holds each. If it runs `stepwise`, rows that only a run can count are few."""

    def has_few_rows(product: Node) -> bool:
        rows = dims.product(product.shape[:-1])
        return (stepwise or isinstance(rows, int)) and typical(rows, 1) <= _FEW_ROWS

    products = (node for node in graph.nodes if node.op is Op.MATMUL and not node.attrs.get("rounding"))
    weights = {node.args[1] for node in products if node.args[1].op is Op.CONSTANT and has_few_rows(node)}
    found = {node: narrowest(node.attrs["value"]) for node in weights if node.dtype == FLOAT32}
    return {node: name for node, name in found.items() if name}


def runs_stepwise(graph: Graph) -> bool:
    """Whether it keeps a state, or returns an input with more added, as a decoder does with its past."""
    if any(state.attrs["name"] != RANDOM_STATE for state in graph.states):
        return True
    extended = (node for node in post_order(graph.outputs.values(), _passed_on) if node.op in _EXTENDING)
    return any(node.op is Op.INPUT and len(node.shape) > 2 for node in post_order(extended, _passed_on))


def _passed_on(node: Node) -> tuple[Node, ...]:
    if node.op is Op.EITHER:
        return node.args
    return node.args[:1] if node.op in VIEWS or node.op in _EXTENDING or node.op is Op.CAST else ()


@np.errstate(all="ignore")
def narrowest(weights: Array) -> str:
    """The name of a type of 16 bits that holds each of a large matrix's values, or else nothing."""
    if weights.ndim != 2 or weights.size < _LEAST_SIZE:
        return ""
    lines = weights.T if weights.flags.f_contiguous else weights
    parts = [lines[start : start + _ROWS_AT_ONCE] for start in range(0, len(lines), _ROWS_AT_ONCE)]
    if not any((part.view(np.uint32) << 16).any() for part in parts):
        return "bfloat16"
    return "float16" if all((part.astype(np.float16) == part).all() for part in parts) else ""
