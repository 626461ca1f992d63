"""Keeps quantized values as codes for as long as it can: whatever only moves or selects elements works on the codes.

A dequantize then lies right before the arithmetic that needs it, where a product can take its codes. All is exact.
"""

import numpy as np

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import Rules, behind, known, rewrite
from graphkiln.compiler.passes.selections import select_again, sources
from graphkiln.ir import dims
from graphkiln.ir.dims import Shape
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import INT32, Array
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.interpreter import rearrange
from graphkiln.ir.ops import Op

_VIEWS = (Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.WHEN)  # Those that repeat no element.
_ORDINARY_SCALES = 1e-30, 1e30  # Under these, a dequantized code neither vanishes nor overflows.

rules = Rules()


def keep_codes(graph: Graph) -> Graph:
    return rewrite(graph, rules) if has_codes(graph) else graph


def has_codes(graph: Graph) -> bool:
    return any(node.op in (Op.QUANTIZE, Op.DEQUANTIZE_LINEAR) for node in graph.nodes)


def is_dequantized(node: Node) -> bool:
    """With a code for each element."""
    return node.op is Op.DEQUANTIZE_LINEAR and node.args[0].shape == node.shape


def aligned(parameter: Node, x: Node) -> Shape:
    """The shape of a scale or a zero point, with an axis for each of `x`."""
    return (*[1] * (len(x.shape) - len(parameter.shape)), *parameter.shape)


def _again(node: Node, source: Node, **attrs: object) -> Node:
    """The same movement, of another operand."""
    return rules(Maker(node)(node.op, source, *node.args[1:], **{**node.attrs, **attrs}))


@rules.on(Op.QUANTIZE, Op.DEQUANTIZE_LINEAR)
def one_parameter_for_all(node: Node) -> Node | None:
    new, args = Maker(node), list(node.args)
    for position in (1, 2) if args[0].shape == node.shape else ():
        if (value := known(args[position])) is not None and value.size and (value == value.flat[0]).all():
            args[position] = new.constant(value.flat[0]) if value.ndim else args[position]
        elif args[position].size == 1:
            args[position] = new.reshape(args[position])
    return None if tuple(args) == node.args else new(node.op, *args)


@rules.on(Op.QUANTIZE)
def select_codes_instead_of_values(node: Node) -> Node | None:
    """Quantizing undoes dequantizing by the same parameters, also across a max pool, a pad or a concat."""
    (x, scale, zero), new = node.args, Maker(node)
    step, point = known(scale), known(zero)
    if step is None or point is None or step.ndim or point.ndim or not _ORDINARY_SCALES[0] < step < _ORDINARY_SCALES[1]:
        return None

    def codes_of(source: Node) -> Node | None:
        if source.op is Op.CONSTANT:
            return new(Op.QUANTIZE, source, new.constant(step), new.constant(point))
        same = is_dequantized(source) and _is(source.args[1], step) and _is(source.args[2], point)
        return source.args[0] if same else None

    return select_again(x, codes_of) if any(map(is_dequantized, sources(x))) else None


def _is(node: Node, value: Array) -> bool:
    return (own := known(node)) is not None and own.dtype == value.dtype and np.array_equal(own, value)


# A dequantize sinks


@rules.on(*_VIEWS)
def view_before_casting(node: Node) -> Node | None:
    """Codes less their zero point, the operands of an integer product, are a dequantize that is cast to int32."""
    (x,) = node.args
    if x.op is not Op.CAST or x.dtype != INT32 or not is_dequantized(x.args[0]):
        return None
    return Maker(x).cast(_again(node, x.args[0]), INT32)


@rules.on(*_VIEWS, Op.GATHER)
def move_codes_of_one_scale(node: Node) -> Node | None:
    x = node.args[0]
    if not is_dequantized(x) or x.args[1].shape or x.args[2].shape:
        return None
    return Maker(x)(x.op, _again(node, x.args[0]), *x.args[1:])


@rules.on(Op.WHEN)
def share_quantized_weights_between_branches(node: Node) -> Node | None:
    """`pack_codes` puts what is left to be decoded at run time back into the branch that needs it."""
    (x,) = node.args
    base = behind(x, lambda each: each.op in _VIEWS)
    return x if is_dequantized(base) and base.size != 1 and all(a.op is Op.CONSTANT for a in base.args) else None


@rules.on(Op.PERMUTE)
def permute_codes_and_parameters(node: Node) -> Node | None:
    (x,), new = node.args, Maker(node.args[0])
    if not is_dequantized(x):
        return None
    return new(x.op, *(_again(node, new.reshape(arg, *aligned(arg, x))) if arg.shape else arg for arg in x.args))


@rules.on(Op.GATHER)
def gather_codes_and_parameters(node: Node) -> Node | None:
    """So an embedding is never dequantized whole."""
    x, axis = node.args[0], node.attrs["axis"]
    if not is_dequantized(x) or len(node.args) > 2:
        return None
    new = Maker(x)

    def gathered(arg: Node) -> Node:
        shape = aligned(arg, x)
        if shape[axis] == x.shape[axis]:
            return _again(node, new.reshape(arg, *shape))
        return new.reshape(arg, *shape[:axis], *[1] * len(node.args[1].shape), *shape[axis + 1 :])

    fits = all(aligned(arg, x)[axis] in (1, x.shape[axis]) for arg in x.args)
    return rules(new(x.op, *map(gathered, x.args))) if fits else None


@rules.on(Op.RESHAPE, Op.SLICE, Op.CONCAT)
def rearrange_weights_with_scales_by_channel(node: Node) -> Node | None:
    """A transposed conv's weights are cut up and joined again. This holds if one axis is left with all the scales."""
    parts = [[known(arg) for arg in x.args] if is_dequantized(x) else [None] for x in node.args]
    arrays = [[array for array in part if array is not None] for part in parts]
    if node.symbolic or not node.size or any(len(part) < 3 for part in arrays):
        return None
    in_blocks = any(_long_axes(parameter) > 1 for part in arrays for parameter in part[1:])
    if len({part[0].dtype for part in arrays}) > 1 or (in_blocks and node.op is not Op.SLICE):
        return None
    codes, scale, zero = (
        rearrange(node, [np.broadcast_to(part[position], part[0].shape) for part in arrays], Sizes({}))
        for position in range(3)
    )
    scale, zero = _without_repeats(scale), _without_repeats(zero)
    if max(_long_axes(scale), _long_axes(zero)) > 1:
        return None
    new = Maker(node.args[0])
    return rules(new(Op.DEQUANTIZE_LINEAR, *map(new.constant, (codes, scale, zero))))


def _long_axes(array: Array) -> int:
    return sum(length != 1 for length in array.shape)


def _without_repeats(array: Array) -> Array:
    for axis in range(array.ndim):
        first = array[(*[slice(None)] * axis, slice(1))]
        array = first if not array.strides[axis] or (array == first).all() else array
    return array


# Blocks. Their dequantize is followed by a reshape that joins them, and by a slice if the last is not whole.


def _joins_blocks(node: Node) -> list[range] | None:
    """For a reshape that only joins axes of a dequantize: those of which each of its own is made."""
    if node.op is not Op.RESHAPE or not is_dequantized(node.args[0]):
        return None
    x, runs, start = node.args[0], [], 0
    for length in node.shape:
        ends = (end for end in range(len(x.shape), start, -1) if dims.product(x.shape[start:end]) == length)
        if (end := next(ends, None)) is None:
            return None
        runs.append(range(start, end))
        start = end
    return runs if start == len(x.shape) else None


@rules.on(Op.PERMUTE, Op.GATHER)
def move_blocks_before_joining(node: Node) -> Node | None:
    x = node.args[0]
    if (runs := _joins_blocks(x)) is None:
        return None
    if node.op is Op.PERMUTE:
        blocks = _again(node, x.args[0], axes=tuple(part for axis in node.attrs["axes"] for part in runs[axis]))
    elif len(node.args) == 2 and len(runs[node.attrs["axis"]]) == 1:
        blocks = _again(node, x.args[0], axis=runs[node.attrs["axis"]].start)
    else:
        return None
    return Maker(x).reshape(blocks, *node.shape)


@rules.on(Op.PERMUTE, Op.GATHER)
def move_blocks_before_cropping(node: Node) -> Node | None:
    x = node.args[0]
    if x.op is not Op.SLICE or any(x.attrs["starts"]) or set(x.attrs["steps"]) != {1} or not _joins_blocks(x.args[0]):
        return None
    cropped = [axis for axis, length in enumerate(x.shape) if length != x.args[0].shape[axis]]
    if node.op is Op.GATHER and (len(node.args) > 2 or node.attrs["axis"] in cropped):
        return None
    rank = len(node.shape)
    return Maker(x)(Op.SLICE, _again(node, x.args[0]), starts=(0,) * rank, steps=(1,) * rank, shape=node.shape)
