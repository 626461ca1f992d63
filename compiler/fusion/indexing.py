"""Index arithmetic: which elements of its operands a node reads for one element of its own."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Shape
from graphkiln.ir.graph import Node
from graphkiln.ir.memo import memo
from graphkiln.ir.ops import POINTWISE, Op

Index = tuple[Dim, ...]
_MAX_CALLS = 32
_MAX_FACTORS = 8  # A chain of broadcasts gathers strides up to here. Tuning files know kernels by such formulas.


@dataclass(frozen=True)
class Site:
    """A position in a tensor. It exists only where no condition is negative: elsewhere it must not be read."""

    index: Index
    conditions: tuple[Dim, ...] = ()

    @property
    def axes(self) -> set[Axis]:
        return {v for dim in (*self.index, *self.conditions) for v in dims.variables(dim) if isinstance(v, Axis)}


def too_intricate(index: Index) -> bool:
    """Each reshape of a transposition can triple an index's formula, so a chain of them has to stop in memory."""
    return sum(dims.count_calls(position, over=Axis) for position in index) > _MAX_CALLS


def new_axes(prefix: str, shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{number}", length) for number, length in enumerate(shape))


def index_of(axes: Sequence[Axis]) -> Index:
    return tuple(0 if axis.extent == 1 else dims.of(axis) for axis in axes)


def grouped_axes(prefix: str, shape: Shape, channels: Dim, group: Axis) -> tuple[Axis, ...]:
    """Loops over one side of a conv, whose last axis is made of groups of `channels`."""
    return (*new_axes(prefix, shape[:-1]), group, Axis(f"{prefix}channel", channels))


def grouped_index(axes: Sequence[Axis]) -> Index:
    *positions, group, channel = index_of(axes)
    return (*positions, group * axes[-1].extent + channel)


def flatten(index: Index, shape: Shape) -> Dim:
    offset: Dim = 0
    for position, length in zip(index, shape, strict=True):
        offset = offset * length + position
    return dims.recombine(offset)


def unflatten(offset: Dim, shape: Shape) -> Index:
    index: list[Dim] = [0] * len(shape)
    long = [axis for axis, length in enumerate(shape) if length != 1]
    for axis in reversed(long):
        index[axis], offset = (offset, 0) if axis == long[0] else (offset % shape[axis], offset // shape[axis])
    return tuple(index)


def unbroadcast(index: Index, shape: Shape, operand: Shape) -> Index:
    """The position in an operand that was stretched to `shape`."""
    skipped = len(shape) - len(operand)
    return tuple(map(_unstretch, index[skipped:], shape[skipped:], operand))


def _unstretch(position: Dim, length: Dim, own: Dim) -> Dim:
    if own == 1:
        return 0
    if dims.ones_together(own, length):
        return position
    if len(set(dims.atoms(position))) > _MAX_FACTORS:  # Where `length` is stretched, so is `own`: one stride will do.
        position = dims.without_factor(position, _stride(length))
    return position * _stride(own)


def _stride(length: Dim) -> Dim:
    """0 along an axis that is stretched, or else 1. That is settled at run time."""
    return dims.minimum(dims.maximum(length - 1, 0), 1)


def through_view(view: Node, index: Index) -> Index:
    (source,) = view.args
    match view.op:
        case Op.RESHAPE:
            runs = _matching_runs(view.shape, source.shape)
            return tuple(at for a, b in runs for at in unflatten(flatten(index[a], view.shape[a]), source.shape[b]))
        case Op.PERMUTE:
            return tuple(index[view.attrs["axes"].index(axis)] for axis in range(len(index)))
        case Op.BROADCAST | Op.WHEN:
            return unbroadcast(index, view.shape, source.shape)
        case Op.WINDOWS:
            axis, stride, dilation = (view.attrs[name] for name in ("axis", "stride", "dilation"))
            return (*index[:axis], index[axis] * stride + index[axis + 1] * dilation, *index[axis + 2 :])
    slices = zip(view.attrs["starts"], view.attrs["steps"], index, strict=True)
    return tuple(start + step * position for start, step, position in slices)


@memo
def _matching_runs(new: Shape, old: Shape) -> list[tuple[slice, slice]]:
    """Cuts a reshape wherever its two shapes have had the same number of elements, or have as many left.

    That saves divisions that could not be simplified: under a concat's condition, an index has no known bounds.
    """
    heads: dict[Dim, int] = {size: b for b, size in enumerate(accumulate(old, operator.mul, initial=1))}
    tails = {dims.product(old[b:]): b for b in range(len(old) + 1)}
    cuts = [(0, 0)]
    for a in range(1, len(new)):
        b = heads.get(dims.product(new[:a]), tails.get(dims.product(new[a:]), -1))
        if b >= cuts[-1][1] and 0 not in old:
            cuts.append((a, b))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise([*cuts, (len(new), len(old))])]


def reads(node: Node, site: Site, row: Sequence[Axis] = ()) -> list[tuple[Node, Site]]:
    """The operands that can be computed on the spot, with their sites. A reduction runs over the axes of `row`.

    That leaves out the data of a gather, a scatter or a dequantize, which must be in memory, and the parts of a concat
    that `site` cannot be in. A scatter's site is a position in its updates.
    """
    index, conditions = site.index, site.conditions
    if node.op in POINTWISE:
        return [(arg, Site(unbroadcast(index, node.shape, arg.shape), conditions)) for arg in node.args]
    match node.op:
        case Op.IOTA | Op.DIM | Op.DEQUANTIZE:
            return []
        case Op.CONCAT:
            return _parts(node, site)
        case Op.EITHER:
            tests = node.attrs["condition"] - 1, -node.attrs["condition"]
            return [(arg, Site(index, (*conditions, test))) for arg, test in zip(node.args, tests, strict=True)]
        case Op.GATHER | Op.SCATTER:
            shape, indices, picked = picks(node)
            sites = [(a, Site(unbroadcast(index[picked], shape[picked], a.shape), conditions)) for a in indices]
            return sites if node.op is Op.GATHER else [(node.args[1], site), *sites]
        case Op.REDUCE:
            (source,), positions = node.args, iter(index_of(row))
            folded = [axis in node.attrs["axes"] and length != 1 for axis, length in enumerate(source.shape)]
            return [(source, Site(tuple(next(positions) if f else i for f, i in zip(folded, index, strict=True))))]
        case Op.SCAN | Op.ARGSORT | Op.SORT | Op.CARRIED | Op.FINAL:
            return [(node.args[-1], site)]
    return [(node.args[0], Site(through_view(node, index), conditions))]


def picks(node: Node) -> tuple[Shape, tuple[Node, ...], slice]:
    """The shape of what a gather reads or a scatter writes, its indices, and the axes that come from them."""
    shape, indices = (node.shape, node.args[1:]) if node.op is Op.GATHER else (node.args[1].shape, node.args[2:])
    rank = len(shape) - len(node.args[0].shape) + len(indices)
    return shape, indices, slice(node.attrs["axis"], node.attrs["axis"] + rank)


def folded_lengths(reduction: Node) -> Shape:
    shape = reduction.args[0].shape
    return tuple(shape[axis] for axis in reduction.attrs["axes"] if shape[axis] != 1)


def _parts(concat: Node, site: Site) -> list[tuple[Node, Site]]:
    axis = concat.attrs["axis"]
    position, parts = site.index[axis], []
    for number, part in enumerate(concat.args):
        # The site is inside the concat, so the two ends need no test.
        limits = [position] if number > 0 else []
        if number < len(concat.args) - 1:
            limits.append(part.shape[axis] - 1 - position)
        if part.shape[axis] != 0 and not any(dims.at_most(limit, -1) for limit in limits):
            conditions = (*site.conditions, *(limit for limit in limits if not dims.at_most(0, limit)))
            parts.append((part, Site((*site.index[:axis], position, *site.index[axis + 1 :]), conditions)))
        position -= part.shape[axis]
    return parts
