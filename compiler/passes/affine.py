"""Folds a constant scale and shift of each channel, such as a batch norm, into the conv before it."""

from dataclasses import replace

import numpy as np

from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir.dtypes import kind
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op


def fold_batch_norm(graph: Graph) -> Graph:
    private: dict[Node, tuple[Node, Node | None]] = {}  # A conv with its bias, if only one node reads it.

    def rule(node: Node, original: Node) -> Node:
        found: tuple[Node, Node | None] | None = None
        if node.op is Op.CONV and node.args[1].op is Op.CONSTANT and kind(node.dtype) == "f":
            found = node, None
        elif node.op in (Op.ADD, Op.MUL):
            x, constant = sorted(node.args, key=lambda arg: arg.op is Op.CONSTANT)
            if x in private and _is_per_channel(constant, x) and (found := _folded(node.op, *private[x], constant)):
                node = found[0] if found[1] is None else replace(node, op=Op.ADD, args=(found[0], found[1]))
        if found and original in graph.read_once:
            private[node] = found
        return node

    return rewrite_knowing(graph, rule)


def _is_per_channel(constant: Node, x: Node) -> bool:
    fits = len(constant.shape) <= len(x.shape) and constant.size in (1, x.shape[-1])
    return constant.op is Op.CONSTANT and fits and all(length == 1 for length in constant.shape[:-1])


def _folded(op: Op, conv: Node, bias: Node | None, constant: Node) -> tuple[Node, Node | None] | None:
    def combined(old: Node) -> Node:
        with np.errstate(all="ignore"):
            value = (np.add if op is Op.ADD else np.multiply)(old.attrs["value"], constant.attrs["value"].ravel())
        return make(Op.CONSTANT, value=value, origin=old.origin)

    x, weights = conv.args
    if op is Op.ADD:
        bias = combined(bias) if bias else constant
    else:
        weights, bias = combined(weights), bias and combined(bias)
    finite = all(np.isfinite(node.attrs["value"]).all() for node in (weights, bias) if node)
    return (replace(conv, args=(x, weights)), bias) if finite else None
