"""Rewrites the convs that another kind of kernel does better. Those that remain have constant weights, to be packed."""

from typing import Any

import numpy as np

from graphkiln.compiler.rewrite import Rules, rewrite
from graphkiln.compiler.simplify import rules as simplified
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op

rules = Rules()


def rewrite_convs(graph: Graph) -> Graph:
    return rewrite(graph, rules)


@rules.on(Op.CONV)
def depthwise_conv_is_a_reduction(node: Node) -> Node | None:
    """With one channel in a group there is no product to tile. The lanes go across the groups instead."""
    (_, w), groups = node.args, node.attrs["groups"]
    *taps, depth, filters = w.shape
    if depth != 1 or groups <= max(filters // groups, 1):
        return None
    new, rank, each = _Maker(node), len(taps), filters // groups
    weights = new.permute(new.reshape(w, *taps, groups, each), *range(rank), rank + 1, rank)
    patches = _patches(node)
    terms = new(Op.MUL, new.reshape(patches, *patches.shape[:-1], 1, groups), weights)
    total = new(Op.REDUCE, terms, combine=Op.ADD, axes=tuple(range(rank + 1, 2 * rank + 1)))
    total = new.permute(new.reshape(total, *node.shape[:-1], each, groups), *range(rank + 1), rank + 2, rank + 1)
    return new.reshape(total, *node.shape)


@rules.on(Op.CONV)
def conv_is_a_matmul(node: Node) -> Node | None:
    """With one tap, it is one already. With weights that cannot be packed ahead, the patches are written out."""
    (_, w), groups = node.args, node.attrs["groups"]
    *taps, depth, filters = w.shape
    if w.op is Op.CONSTANT and depth and (dims.product(taps) != 1 or groups > 1):
        return None
    new, points, count = _Maker(node), dims.product(node.shape[:-1]), dims.product(taps)
    if groups == 1:
        rows, columns = new.reshape(_patches(node), points, count * depth), new.reshape(w, count * depth, filters)
        return new.reshape(new(Op.MATMUL, rows, columns), *node.shape)
    rows = new.permute(new.reshape(_patches(node), points, count, groups, depth), 2, 0, 1, 3)
    columns = new.permute(new.reshape(w, count * depth, groups, filters // groups), 1, 0, 2)
    product = new(Op.MATMUL, new.reshape(rows, groups, points, count * depth), columns)
    return new.reshape(new.permute(product, 1, 0, 2), *node.shape)


class _Maker:
    """Makes simplified nodes that stand for parts of one."""

    def __init__(self, whole: Node) -> None:
        self.origin = whole.origin

    def __call__(self, op: Op, *args: Node, **attrs: Any) -> Node:
        return simplified(make(op, *args, origin=self.origin, **attrs))

    def reshape(self, x: Node, *shape: Dim) -> Node:
        return self(Op.RESHAPE, x, shape=shape)

    def permute(self, x: Node, *axes: int) -> Node:
        return self(Op.PERMUTE, x, axes=axes)


def _patches(conv: Node) -> Node:
    """What a conv reads, as [batch, *positions, *taps, channels]."""
    (x, w), new, rank = conv.args, _Maker(conv), len(conv.shape) - 2
    zero = make(Op.CONSTANT, value=np.zeros((), x.dtype))
    for a in reversed(range(rank)):
        stride, dilation, pad = (conv.attrs[name][a] for name in ("strides", "dilations", "pads"))
        axis, count = a + 1, conv.shape[a + 1]
        head, length, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        reach = (count - 1) * stride + (w.shape[a] - 1) * dilation + 1
        skipped, amounts = dims.maximum(-pad, 0), (pad, reach - pad - length)
        before, after = (new(Op.BROADCAST, zero, shape=(*head, dims.maximum(n, 0), *tail)) for n in amounts)
        x = new(Op.CONCAT, *(part for part in (before, x, after) if part is x or part.shape[axis] != 0), axis=axis)
        if skipped != 0:
            starts = (*[0] * axis, skipped, *[0] * len(tail))
            x = new(Op.SLICE, x, starts=starts, steps=(1,) * len(starts), shape=(*head, dims.maximum(reach, 0), *tail))
        x = new(Op.WINDOWS, x, axis=axis, stride=stride, dilation=dilation, shape=(*head, count, w.shape[a], *tail))
    patches = new.permute(x, 0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
    return new.reshape(patches, *patches.shape[:-1], w.shape[-2] * conv.attrs["groups"])
