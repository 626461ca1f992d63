"""Constant folding and exact algebra. Each rule gives the same value, even for NaN, infinity and signed zero."""

import math
from itertools import pairwise

import numpy as np

from graphkiln.compiler.passes.fold import fold
from graphkiln.compiler.passes.rewrite import Rules, reshaped, rewrite, scalar, stretched, zero
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import BOOL, Scalar, kind
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import CONTROL, LEAVES, Op

rules = Rules()
rules.on(*Op)(fold)


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, rules)


@rules.on(*(set(Op) - LEAVES - CONTROL - {Op.SCATTER}))
def cut_loose_empty_tensor(node: Node) -> Node | None:
    if 0 not in node.shape or (node.op is Op.BROADCAST and scalar(node.args[0]) is not None):
        return None
    return stretched(zero(node.dtype), node)


@rules.on(Op.CAST)
def drop_cast_to_same_type(node: Node) -> Node | None:
    (source,) = node.args
    return source if source.dtype == node.dtype else None


@rules.on(Op.RESHAPE, Op.BROADCAST, Op.REDUCE, Op.CONCAT)
def drop_op_that_keeps_the_shape(node: Node) -> Node | None:
    return node.args[0] if len(node.args) == 1 and node.args[0].shape == node.shape else None


@rules.on(Op.WHEN)
def share_weights_between_branches(node: Node) -> Node | None:
    (source,) = node.args
    weights = source.args[0] if source.op is Op.DEQUANTIZE else source
    return source if weights.op is Op.CONSTANT and source.size != 1 else None


@rules.on(Op.RESHAPE)
def merge_reshapes(node: Node) -> Node | None:
    (source,) = node.args
    return reshaped(source, node.shape, node.origin) if source.op is Op.RESHAPE else None


@rules.on(Op.PERMUTE)
def merge_permutes(node: Node) -> Node | None:
    (source,) = node.args
    if source.op is not Op.PERMUTE:
        return None
    axes = tuple(source.attrs["axes"][axis] for axis in node.attrs["axes"])
    return make(Op.PERMUTE, *source.args, axes=axes, origin=node.origin)


@rules.on(Op.PERMUTE)
def reshape_if_only_unit_axes_move(node: Node) -> Node | None:
    (source,) = node.args
    moved = [axis for axis in node.attrs["axes"] if source.shape[axis] != 1]
    return reshaped(source, node.shape, node.origin) if moved == sorted(moved) else None


@rules.on(Op.SLICE)
def drop_whole_slice(node: Node) -> Node | None:
    (source,) = node.args
    whole = source.shape == node.shape and not any(node.attrs["starts"]) and set(node.attrs["steps"]) <= {1}
    return source if whole else None


@rules.on(Op.SLICE)
def slice_one_part_of_a_concat(node: Node) -> Node | None:
    (source,) = node.args
    if source.op is not Op.CONCAT or node.attrs["steps"][source.attrs["axis"]] != 1:
        return None
    starts, axis = list(node.attrs["starts"]), source.attrs["axis"]
    for part in source.args:
        if dims.at_most(0, starts[axis]) and dims.at_most(starts[axis] + node.shape[axis], part.shape[axis]):
            return make(Op.SLICE, part, **{**node.attrs, "starts": tuple(starts)}, origin=node.origin)
        starts[axis] -= part.shape[axis]
    return None


@rules.on(Op.CONCAT)
def rejoin_neighbouring_slices(node: Node) -> Node | None:
    """A value that is split and put together again can then be written in place, whole."""
    axis = node.attrs["axis"]
    for number, (a, b) in enumerate(pairwise(node.args)):
        if a.op is not Op.SLICE or b.op is not Op.SLICE or a.args != b.args:
            continue
        following = tuple(start + a.shape[n] if n == axis else start for n, start in enumerate(a.attrs["starts"]))
        shape = tuple(length + b.shape[n] if n == axis else length for n, length in enumerate(a.shape))
        alike = all(length == b.shape[n] for n, length in enumerate(a.shape) if n != axis)
        if alike and b.attrs["starts"] == following and {*a.attrs["steps"], *b.attrs["steps"]} == {1}:
            both = rules(make(Op.SLICE, *a.args, **{**a.attrs, "shape": shape}, origin=a.origin))
            return node.with_args((*node.args[:number], both, *node.args[number + 2 :]))
    return None


@rules.on(Op.WINDOWS)
def slice_for_windows_of_one_tap(node: Node) -> Node | None:
    (source,), axis = node.args, node.attrs["axis"]
    if node.shape[axis + 1] != 1:
        return None
    shape = (*node.shape[: axis + 1], *node.shape[axis + 2 :])
    steps = tuple(node.attrs["stride"] if a == axis else 1 for a in range(len(shape)))
    picked = make(Op.SLICE, source, starts=(0,) * len(shape), steps=steps, shape=shape, origin=node.origin)
    return reshaped(rules(picked), node.shape, node.origin)


@rules.on(Op.GATHER)
def slice_for_one_constant_index(node: Node) -> Node | None:
    data, axis, index = node.args[0], node.attrs["axis"], scalar(node.args[1])
    if len(node.args) > 2 or not isinstance(index, int):
        return None
    start: Dim = index if index >= 0 else data.shape[axis] + index
    if not (dims.at_most(0, start) and dims.at_most(start + 1, data.shape[axis])):
        return None  # The gather reports an index that is out of range.
    starts = tuple(start if a == axis else 0 for a in range(len(data.shape)))
    shape = tuple(1 if a == axis else dim for a, dim in enumerate(data.shape))
    row = make(Op.SLICE, data, starts=starts, steps=(1,) * len(shape), shape=shape, origin=node.origin)
    return reshaped(rules(row), node.shape, node.origin)


@rules.on(Op.GATHER)
def gather_before_dequantizing(node: Node) -> Node | None:
    data, *indices = node.args
    if data.op is not Op.DEQUANTIZE or node.attrs["axis"] + len(indices) == len(data.shape):
        return None
    rows = make(Op.GATHER, data.args[0], *indices, **node.attrs, origin=node.origin)
    return make(Op.DEQUANTIZE, rules(rows), **data.attrs, origin=node.origin)


def _is_neutral(op: Op, operand: Node) -> bool:
    value = scalar(operand)
    if value is None or op in (Op.MUL, Op.DIV):
        return value == 1
    if op in (Op.AND, Op.OR):
        return operand.dtype == BOOL and value == (op is Op.AND)
    negative = math.copysign(1, value) < 0  # -0.0 + 0.0 is 0.0, so only -0.0 can be added and only 0.0 subtracted.
    return value == 0 and (kind(operand.dtype) != "f" or negative == (op is Op.ADD))


@rules.on(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.AND, Op.OR)
def drop_neutral_operand(node: Node) -> Node | None:
    left, right = node.args
    if _is_neutral(node.op, right):
        return stretched(left, node)
    return stretched(right, node) if node.op not in (Op.SUB, Op.DIV) and _is_neutral(node.op, left) else None


@rules.on(Op.AND, Op.OR)
def drop_repeated_operand(node: Node) -> Node | None:
    left, right = node.args
    return left if left is right else None


@rules.on(Op.POW)
def expand_small_power(node: Node) -> Node | None:
    """The cube rounds twice. It is what PyTorch and onnxruntime compute, and within the error of `pow`."""
    x, exponent = node.args

    def apply(op: Op, *args: Node | Scalar) -> Node:
        nodes = (a if isinstance(a, Node) else make(Op.CONSTANT, value=np.array(a, x.dtype)) for a in args)
        return make(op, *nodes, origin=node.origin)

    match scalar(exponent):
        case 1:
            power = x
        case 2:
            power = apply(Op.MUL, x, x)
        case 3:
            power = apply(Op.MUL, apply(Op.MUL, x, x), x)
        case -1:
            power = apply(Op.DIV, 1, x)
        case 0.5:
            power = apply(Op.WHERE, apply(Op.EQ, x, -math.inf), math.inf, apply(Op.ABS, apply(Op.SQRT, x)))
        case _:
            return None
    return stretched(power, node)
