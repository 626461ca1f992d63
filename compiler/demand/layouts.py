"""Where a value has its positions, and which ops treat each position by itself.

A *factor* is a length such as the batch. It is an axis, or a part of one after a reshape has merged it with others.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import POINTWISE, Op


class Factor(NamedTuple):
    axis: int
    extent: Dim
    inner: Dim = 1  # The product of the lengths that follow it within its axis.


Layout = tuple[Factor | None, ...]  # None stands for a factor along which the value does not vary.
_Rule = Callable[[Node, Factor], Sequence[Factor | None] | None]
PRODUCTS = (Op.MATMUL, Op.ATTENTION)


def operand_layouts(node: Node, layout: Layout) -> list[Layout] | None:
    """Where each operand has the node's factors, if a position of the node reads only that position of them."""
    rule = _pointwise if node.op in POINTWISE else _RULES.get(node.op)
    if rule is None:
        return None
    rows = []
    for factor in layout:
        row = rule(node, factor) if factor else [None] * len(node.args)
        if row is None:
            return None
        rows.append(row)
    return list(zip(*rows, strict=True))


def rowwise_layouts(node: Node, layout: Layout) -> list[Layout] | None:
    """`operand_layouts`, if the node can be computed at any list of its positions.

    Only a pointwise op may have an operand with some of the factors. For a product, that would be a copy of a matrix
    for each row.
    """
    layouts = operand_layouts(node, layout)
    if layouts is None or not any(map(any, layouts)):
        return None
    partial = any(any(own) and not has_all(own, layout) for own in layouts)
    return None if partial and node.op not in POINTWISE else layouts


def own_positions_read(gather: Node, layout: Layout) -> Layout:
    """Where a gather's data has its factors, also those along which an index only counts, as in PyTorch's `gather`."""
    (data, *indices), picked = gather.args, _picked(gather)

    def in_data(factor: Factor) -> Factor | None:
        if factor.axis not in picked:
            return _beside_indices(gather, factor)
        length = gather.shape[factor.axis]
        for axis, index in enumerate(indices, picked.start):
            source = index.args[0] if index.op is Op.RESHAPE else index
            lies_along = index.shape[::-1][picked.stop - 1 - factor.axis :][:1] == (length,)
            if source.op is Op.IOTA and lies_along and source.size == length == data.shape[axis]:
                return factor._replace(axis=axis)
        return None

    return tuple(factor and in_data(factor) for factor in layout)


def has_all(own: Layout, layout: Layout) -> bool:
    return [factor and factor.extent for factor in own] == [factor and factor.extent for factor in layout]


def result_layout(node: Node, position: int, layout: Layout) -> Layout | None:
    """The inverse of `rowwise_layouts`, from the layout of one operand."""
    guess = tuple(factor and _in_result(node, position, factor) for factor in layout)
    layouts = rowwise_layouts(node, guess) if has_all(guess, layout) else None
    return guess if layouts and layouts[position] == layout else None


def resized(shape: Shape, layout: Layout, extents: Shape) -> Shape:
    """The shape in which the factors have other lengths."""
    lengths = list(shape)
    for factor, extent in zip(layout, extents, strict=True):
        if factor:
            lengths[factor.axis] = lengths[factor.axis] // factor.extent * extent
    return tuple(lengths)


def resized_layout(layout: Layout, extents: Shape) -> Layout:
    def moved(factor: Factor, extent: Dim) -> Factor:
        inside = tuple(other and _if_inside(other, factor) for other in layout)
        return Factor(factor.axis, extent, resized((factor.inner,), inside, extents)[0])

    return tuple(factor and moved(factor, extent) for factor, extent in zip(layout, extents, strict=True))


def outermost_first(factor: Factor) -> tuple[int, int, int]:
    return factor.axis, -typical(factor.extent * factor.inner), -typical(factor.inner)


def _if_inside(other: Factor, factor: Factor) -> Factor | None:
    is_inside = other.axis == factor.axis and outermost_first(other) > outermost_first(factor)
    return other._replace(axis=0) if is_inside else None


def _in_result(node: Node, position: int, factor: Factor) -> Factor | None:
    arg, axis = node.args[position], factor.axis
    if node.op is Op.RESHAPE:
        return _through_reshape(factor, arg.shape, node.shape)
    if node.op is Op.PERMUTE:
        axis = node.attrs["axes"].index(axis)
    elif node.op is Op.GATHER and position > 0:
        axis += _picked(node).stop - len(arg.shape)
    elif node.op not in (Op.GATHER, Op.WINDOWS) or axis > node.attrs["axis"]:
        axis += len(node.shape) - len(arg.shape)
    fits = 0 <= axis < len(node.shape) and node.shape[axis] == arg.shape[factor.axis]
    return factor._replace(axis=axis) if fits else None


# Each rule finds one factor of a node in its operands.


def _broadcast(factor: Factor, shape: Shape, operands: Sequence[Shape]) -> list[Factor | None] | None:
    found: list[Factor | None] = []
    for own in operands:
        axis = factor.axis - len(shape) + len(own)
        if axis < 0 or own[axis] == 1:
            found.append(None)
        elif own[axis] == shape[factor.axis]:
            found.append(factor._replace(axis=axis))
        elif factor.extent == shape[factor.axis] and dims.ones_together(own[axis], factor.extent):
            found.append(Factor(axis, own[axis]))
        else:  # Only a run can tell whether it is stretched.
            return None
    return found


def _pointwise(node: Node, factor: Factor) -> list[Factor | None] | None:
    return _broadcast(factor, node.shape, [arg.shape for arg in node.args])


def _product(node: Node, factor: Factor) -> list[Factor | None] | None:
    left, right, *lengths = (arg.shape for arg in node.args)
    operands = [(*left[:-1], 1), (*right[:-2], 1, right[-1]), *((*shape, 1) for shape in lengths)]
    return _broadcast(factor, node.shape, operands)


def _reshape(node: Node, factor: Factor) -> list[Factor] | None:
    found = _through_reshape(factor, node.shape, node.args[0].shape)
    return [found] if found else None


def _through_reshape(factor: Factor, shape: Shape, other: Shape) -> Factor | None:
    """A reshape keeps the distance in memory between one position and the next."""
    stride = factor.inner * dims.product(shape[factor.axis + 1 :])
    for axis, length in enumerate(other):
        inner, rest = dims.divide(stride, dims.product(other[axis + 1 :]))
        if rest == 0 and inner != 0 and length != 0 and length % (inner * factor.extent) == 0:
            return Factor(axis, factor.extent, inner)
    return None


def _permute(node: Node, factor: Factor) -> list[Factor]:
    return [factor._replace(axis=node.attrs["axes"][factor.axis])]


def _along_other_axes(node: Node, factor: Factor) -> list[Factor] | None:
    axis, attrs = factor.axis, node.attrs
    if node.op is Op.SLICE:
        is_worked_on = (attrs["starts"][axis], attrs["steps"][axis]) != (0, 1)
    else:
        is_worked_on = axis in attrs.get("axes", [attrs.get("axis", len(node.shape) - 1)])
    if is_worked_on or any(arg.shape[axis] != node.shape[axis] for arg in node.args):
        return None
    return [factor] * len(node.args)


def _picked(gather: Node) -> range:
    """The axes of a gather that come from its indices."""
    start = gather.attrs["axis"]
    return range(start, start + len(gather.shape) - len(gather.args[0].shape) + len(gather.args) - 1)


def _gather(node: Node, factor: Factor) -> list[Factor | None] | None:
    indices, picked = node.args[1:], _picked(node)
    if factor.axis not in picked:
        return [_beside_indices(node, factor), *[None] * len(indices)]
    found = _broadcast(factor, node.shape[: picked.stop], [index.shape for index in indices])
    return found and [None, *found]


def _beside_indices(gather: Node, factor: Factor) -> Factor:
    shift = 0 if factor.axis < gather.attrs["axis"] else len(gather.args[0].shape) - len(gather.shape)
    return factor._replace(axis=factor.axis + shift)


def _windows(node: Node, factor: Factor) -> list[Factor] | None:
    if factor.axis < node.attrs["axis"]:
        return [factor]
    return [factor._replace(axis=factor.axis - 1)] if factor.axis > node.attrs["axis"] + 1 else None


def _conv(node: Node, factor: Factor) -> list[Factor | None] | None:
    (x, weights, *_), spatial = node.args, factor.axis - 1
    if factor.axis == len(node.shape) - 1 or x.shape[factor.axis] != node.shape[factor.axis]:
        return None
    if spatial >= 0 and (weights.shape[spatial], node.attrs["strides"][spatial], node.attrs["pads"][spatial]) != (
        1,
        1,
        0,
    ):
        return None
    return [factor, *[None] * (len(node.args) - 1)]


_RULES: dict[Op, _Rule] = {
    Op.BROADCAST: _pointwise,
    Op.RESHAPE: _reshape,
    Op.PERMUTE: _permute,
    Op.GATHER: _gather,
    Op.WINDOWS: _windows,
    Op.CONV: _conv,
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys((Op.SLICE, Op.CONCAT, Op.REDUCE, Op.SCAN, Op.ARGSORT, Op.SORT, Op.DEQUANTIZE), _along_other_axes),
}
