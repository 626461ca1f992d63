"""Builds the nodes that move a value's positions, wherever its layout has them.

A *table* has one axis for each factor of a layout, in the layout's order.
"""

from collections.abc import Collection, Sequence
from functools import cache

from graphkiln.compiler.demand.layouts import Layout, has_all, operand_layouts, outermost_first, resized
from graphkiln.compiler.passes.parts import Maker
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.graph import Node
from graphkiln.ir.infer import broadcast_shapes
from graphkiln.ir.ops import POINTWISE, Op

DEEPEST = 64  # Of the recursions through a mask's ops.


def split(shape: Shape, layout: Layout) -> tuple[Shape, dict[int, int]]:
    """The shape in which each factor is a whole axis, and those axes by their places in the layout."""
    lengths: list[Dim] = []
    axes: dict[int, int] = {}
    factors = sorted((outermost_first(factor), place, factor) for place, factor in enumerate(layout) if factor)
    for axis, rest in enumerate(shape):
        for _, place, factor in factors:
            if factor.axis == axis:
                outer = rest // (factor.extent * factor.inner)
                lengths += [factor.extent] if outer == 1 else [outer, factor.extent]
                axes[place], rest = len(lengths) - 1, factor.inner
        if rest != 1:
            lengths.append(rest)
    return tuple(lengths), axes


def rebuilt(node: Node, layout: Layout, extents: Shape, args: Sequence[Node]) -> Node:
    """The same op, on operands whose factors have other lengths."""
    shape = {"shape": resized(node.shape, layout, extents)} if "shape" in node.attrs else {}
    return Maker(node)(node.op, *args, **{**node.attrs, **shape})


def gathered(x: Node, layout: Layout, indices: Sequence[Node]) -> Node:
    """`x` at the positions that a table for each factor gives. The factors take the lengths of those tables."""
    new, (shape, axes) = Maker(indices[-1]), split(x.shape, layout)
    first, last = min(axes.values()), max(axes.values())
    within = {place: axis - first for place, axis in axes.items()}
    by_axis = {axis: _arranged(indices[place], within, last + 1 - first) for place, axis in axes.items()}
    for axis in set(range(first, last)) - by_axis.keys():
        by_axis[axis] = new.reshape(new(Op.IOTA, size=shape[axis]), shape[axis], *[1] * (last - axis))
    picked = new(Op.GATHER, new.reshape(x, *shape), *(by_axis[axis] for axis in sorted(by_axis)), axis=first)
    extents, _ = broadcast_shapes(indices[place].shape for place in axes)
    return new.reshape(picked, *resized(x.shape, layout, extents))


def spread(table: Node, shape: Shape, layout: Layout) -> Node:
    """A table, as a value that broadcasts to a shape with this layout."""
    new, with_factors = Maker(table), {factor.axis for factor in layout if factor}
    shape = tuple(length if axis in with_factors else 1 for axis, length in enumerate(shape))
    parts, axes = split(shape, layout)
    return new.reshape(new(Op.BROADCAST, _arranged(table, axes, len(parts)), shape=parts), *shape)


def _arranged(table: Node, axes: dict[int, int], rank: int) -> Node:
    """Moves a table's axes to these among `rank`. Its others have the length 1."""
    new, shape = Maker(table), dict.fromkeys(range(rank), dims.product([]))
    shape |= {axis: table.shape[place] for place, axis in axes.items()}
    order = sorted(range(len(table.shape)), key=lambda place: axes.get(place, rank))
    return new.reshape(new.permute(table, *order), *shape.values())


def tabled(x: Node, layout: Layout) -> Node:
    """`x` as a table with one more axis, for all its other elements. It has the length 1 wherever `x` only repeats."""

    @cache
    def table_of(node: Node, layout: Layout, depth: int) -> Node:
        transparent = node.op in POINTWISE or node.op in (Op.BROADCAST, Op.RESHAPE)
        layouts = operand_layouts(node, layout) if transparent and depth < DEEPEST else None
        if layouts:
            tables = [table_of(arg, own, depth + 1) for arg, own in zip(node.args, layouts, strict=True)]
            if all(table.shape[-1] == 1 for table in tables):
                return Maker(node)(node.op, *tables, **node.attrs) if node.op in POINTWISE else tables[0]
        return _factors_first(node, layout)

    return table_of(x, layout, 0)


def _factors_first(x: Node, layout: Layout) -> Node:
    new, (shape, axes) = Maker(x), split(x.shape, layout)
    others = [axis for axis in range(len(shape)) if axis not in axes.values()]
    moved = new.permute(new.reshape(x, *shape), *(axes[place] for place in sorted(axes)), *others)
    extents = (factor.extent if factor else 1 for factor in layout)
    return new.reshape(moved, *extents, dims.product(shape[axis] for axis in others))


def folded(table: Node, combine: Op) -> Node:
    """Takes the last axis off what `tabled` gives."""
    new = Maker(table)
    return new.reshape(new(Op.REDUCE, table, combine=combine, axes=(len(table.shape) - 1,)), *table.shape[:-1])


def stretched_along(x: Node, own: Layout, reader: Node, layout: Layout, places: Collection[int]) -> tuple[Node, Layout]:
    """An operand that has some of its reader's factors, broadcast along those of the others that are at `places`."""
    missing = [factor for place, factor in enumerate(layout) if factor and place in places and not own[place]]
    if not missing or has_all(own, layout):
        return x, own
    shift = len(reader.shape) - len(x.shape)
    shape = [*[1] * shift, *x.shape]
    for factor in missing:
        shape[factor.axis] = reader.shape[factor.axis]
    shifted = (mine._replace(axis=mine.axis + shift) if mine else None for mine in own)
    full = tuple(factor if factor in missing else mine for factor, mine in zip(layout, shifted, strict=True))
    return Maker(reader)(Op.BROADCAST, x, shape=tuple(shape)), full
