"""Constant folding, which is the first of the rules of `simplify`."""

import numpy as np

from graphkiln.compiler.passes.rewrite import known
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.graph import Node, make
from graphkiln.ir.interpreter import evaluate
from graphkiln.ir.ops import CONTROL, LEAVES, Op

_NEVER = LEAVES | CONTROL | {Op.DEQUANTIZE}


def fold(node: Node) -> Node | None:
    """Computes a node of constants now, unless the result has more elements than its operands together.

    In a branch too, where only a scalar must stay in the branch. Quantized matrices stay as small as they are.
    """
    if node.op in _NEVER or any(known(arg) is None for arg in node.args):
        return None
    if node.symbolic or not dims.at_most(node.size, sum((arg.size for arg in node.args), 0) or 1):
        return None
    if node.op is Op.DEQUANTIZE_LINEAR and sum(length != 1 for length in node.shape) > 1:
        return None
    conditions = dict.fromkeys(condition for arg in node.args for condition in _conditions(arg))
    if conditions and node.op in (Op.GATHER, Op.SCATTER):
        return None  # A bad index is a fault only if the branch is taken.
    value = evaluate(node, [value for arg in node.args if (value := known(arg)) is not None], Sizes({}))
    result = make(Op.CONSTANT, value=_stored(node, value), origin=node.origin)
    if node.size == 1:
        for condition in conditions:
            result = make(Op.WHEN, result, condition=condition, origin=node.origin)
    return result


def _conditions(node: Node) -> list[Dim]:
    return [*_conditions(node.args[0]), node.attrs["condition"]] if node.op is Op.WHEN else []


def _stored(node: Node, value: Array) -> Array:
    """Transposed weights stay a view, since packing is about to copy them anyway."""
    return value if node.op is Op.PERMUTE and kind(node.dtype) == "f" else np.require(value, requirements="C")
