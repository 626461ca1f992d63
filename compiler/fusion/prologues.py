"""Prologues: cheap ops on a product's left operand, which each task applies to its own rows as it stages them."""

from collections.abc import Callable

from graphkiln.compiler.fusion.views import unreshaped
from graphkiln.compiler.passes.rewrite import behind
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import POINTWISE, VIEWS, Op

_MAX_OPS = 4  # Each thread that has some of a block's tasks does them again.


def has_prologue(graph: Graph, matmul: Node, is_stored: Callable[[Node], bool]) -> bool:
    """Whether the left operand is a few ops on values that are in memory anyway, such as a gate or a batch norm."""
    left, weights = matmul.args[:2]
    if (
        weights.op is not Op.CONSTANT
        or len(weights.shape) != 2
        or len(left.shape) != 2
        or 0 in (left.size, weights.size)
    ):
        return False
    if (left.dtype, weights.dtype) != (FLOAT32, FLOAT32) or not graph.run_together(unreshaped(left), matmul):
        return False

    def is_inside(node: Node) -> bool:
        cheap = node.op is Op.RESHAPE or (node.op in POINTWISE and not POINTWISE[node.op].costly)
        return cheap and node.size == left.size and node in graph.read_once and not is_stored(node)

    nodes = post_order([left], lambda node: node.args if is_inside(node) else ())
    ops = [node for node in nodes if is_inside(node) and node.op is not Op.RESHAPE]
    operands = [node for node in nodes if not is_inside(node)]
    if not 0 < len(ops) <= _MAX_OPS or any(node.dtype != FLOAT32 for node in nodes):
        return False
    large = [unreshaped(node) for node in operands if node.size == left.size]
    small = [behind(node, lambda x: x.op in VIEWS) for node in operands if node.size != left.size]
    return bool(large) and all(map(is_stored, (*large, *small)))
