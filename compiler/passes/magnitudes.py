"""How large a value can be, whatever the model's inputs. That decides whether a finite mask hides a key."""

import math

import numpy as np

from graphkiln.compiler.passes.rewrite import scalar
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.ops import VIEWS, Op

_SELECTING = VIEWS | {Op.CONCAT, Op.NEG, Op.ABS, Op.MIN, Op.MAX}  # No result is larger than every operand.


def magnitude(root: Node) -> float:
    """A bound on the absolute value of every element, but for rounding. It is inf if none is known."""
    bounds: dict[Node, float] = {}
    for node in post_order([root], _bounding_operands):
        operands = [bounds[arg] for arg in _bounding_operands(node)]
        bound = _bound(node, operands) if node.dtype in (FLOAT32, FLOAT64) else math.inf
        bounds[node] = math.inf if math.isnan(bound) else bound
    return bounds[root]


def _bounding_operands(node: Node) -> tuple[Node, ...]:
    if node.op in _SELECTING or node.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MATMUL):
        return () if normalised_count(node) else node.args
    return {Op.WHERE: node.args[1:], Op.GATHER: node.args[:1], Op.ATTENTION: node.args[1:2]}.get(node.op, ())


def _bound(node: Node, operands: list[float]) -> float:
    if count := normalised_count(node):
        return math.sqrt(count)
    match node:
        case Node(Op.CONSTANT):
            return float(np.abs(node.attrs["value"]).max(initial=0))
        case Node(Op.TANH | Op.ERF | Op.SIN | Op.COS):
            return 1
        case Node(Op.ADD | Op.SUB):
            return sum(operands)
        case Node(Op.MUL):
            return math.prod(operands)
        case Node(Op.DIV, (_, divisor)):
            return operands[0] / operands[1] if scalar(divisor) else math.inf
        case Node(Op.MATMUL, (_, Node(Op.CONSTANT) as weights)):
            return operands[0] * float(np.abs(weights.attrs["value"]).sum(-2).max(initial=0))
        case Node(Op.MATMUL, (left, _)):
            return math.prod(operands) * left.shape[-1] if isinstance(left.shape[-1], int) else math.inf
    return max(operands, default=math.inf)


def normalised_count(node: Node) -> float | None:
    """For `x / sqrt(sum(x * x) / n + eps)`, which is the heart of a layer norm, this is `n`."""
    match node:
        case Node(Op.MUL, (x, Node(Op.DIV, (one, root)))) if scalar(one) == 1:
            pass
        case Node(Op.DIV, (x, root)):
            pass
        case _:
            return None
    match root:
        case Node(Op.SQRT, (Node(Op.ADD, (Node(Op.DIV, (Node(Op.REDUCE, (squares,)) as total, count)), eps)),)):
            sums_squares = (squares.op, squares.args, total.attrs["combine"]) == (Op.MUL, (x, x), Op.ADD)
            return max(scalar(count) or 0, 0) if sums_squares and (scalar(eps) or 0) > 0 else None
    return None
