"""Finds the products that a model has in float16 or bfloat16, which front ends write as casts around float32.

Tensor cores multiply such operands exactly and sum in float32, so a back end that has them need never make the casts.
"""

from collections.abc import Iterable

import numpy as np

from graphkiln.compiler.passes.rewrite import behind
from graphkiln.ir.dtypes import FLOAT32, DType, kind
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import VIEWS, Op


def widens(node: Node) -> bool:
    return node.op is Op.CAST and node.dtype == FLOAT32 and kind(node.args[0].dtype) == "s"


def unrounded(node: Node) -> Node:
    """The value that is only cast to and from storage types, to give `node`."""
    while widens(node) or (node.op is Op.CAST and kind(node.dtype) == "s" and node.args[0].dtype == FLOAT32):
        (node,) = node.args
    return node


def common_half(operands: Iterable[Node]) -> DType | None:
    """The storage type that holds each exactly, if there is one. A constant's own cast has been folded by now."""
    sources = [behind(operand, lambda x: x.op in VIEWS or widens(x)) for operand in operands]
    match list({source.dtype for source in sources if source.op is not Op.CONSTANT}):
        case [half] if kind(half) == "s" and all(_fits(source, half) for source in sources if source.op is Op.CONSTANT):
            return half
    return None


def attention_half(graph: Graph, result: Node, operands: Iterable[Node]) -> DType | None:
    """The softmax's weights would be rounded to it, which is in order only if the result is rounded to it anyway."""

    def is_rounded(node: Node) -> bool:
        readers = (is_rounded(x) if x.op in VIEWS else x.op is Op.CAST and x.dtype == half for x in graph.users[node])
        return node not in graph.results and all(readers)

    half = common_half(operands)
    return half if half is not None and is_rounded(result) else None


def _fits(constant: Node, half: DType) -> bool:
    value = constant.attrs["value"]
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.array_equal(value.astype(half).astype(FLOAT32), value.astype(FLOAT32), equal_nan=True))
