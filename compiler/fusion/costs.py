"""Fusion's cost model: what it costs to compute a node where it is read, against storing it first.

Costs are in cheap vector operations for one vector of elements. They count recomputation, costly ops, loads that are
no longer runs of memory, and the divisions in their addresses.
"""

from collections.abc import Callable, Sequence

from graphkiln.compiler.fusion.indexing import Site, flatten, index_of, new_axes, reads, too_intricate
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import POINTWISE

_COSTLY = 12
_FAR_LOAD, _NEAR = 6, 4  # A load whose lanes are more than a few elements apart is transposed or gathered.
_TRIP = 8  # To memory and back.
_HIDDEN = 3  # A reader does this much more in the time that it waits for memory anyway.
_MAX_NODES = 16  # That are looked at behind a node.


def reason_to_store(
    node: Node, site: Site, evaluations: Dim, lanes: Sequence[Axis], would_join: Callable[[Node], bool]
) -> str | None:
    """The reader takes whichever of `lanes` suits it. `would_join` says which operands are computed with the node."""
    repeats = typical(evaluations) * _share_inside(site) / max(typical(node.size), 1)
    read = min((_load(node, site, axis) for axis in lanes), default=0)
    if repeats <= 1 and read <= 1:
        return None
    fused = min((_compute(node, site, axis, would_join) for axis in lanes), default=0)
    axes = new_axes("own", node.shape)
    alone = _compute(node, Site(index_of(axes)), next((a for a in reversed(axes) if a.extent != 1), None), would_join)
    if fused <= read + _HIDDEN or repeats * (fused - read) <= alone + _TRIP:
        return None
    return "it is costly, and would be computed repeatedly" if repeats > 1 else "its loads would be scattered"


def is_read_across(reduction: Node, site: Site, loops: Sequence[Axis]) -> bool:
    """Whether a reduction that keeps its last axis, such as a pool over channels-last, is read in another order."""
    source, long = reduction.args[0].shape, [axis for axis in loops if axis.extent != 1]
    last = next((axis for axis in reversed(range(len(source))) if source[axis] != 1), None)
    if last is None or last in reduction.attrs["axes"] or not long or dims.at_most(source[last], _NEAR):
        return False
    return long[-1] in site.axes and long[-1] not in dims.variables(site.index[last])


def _share_inside(site: Site) -> float:
    """Of the reader's points. A part of a concat is computed only along its own stretch of an axis."""
    share = 1.0
    for axis in site.axes:
        extent = max(typical(axis.extent), 1)
        low, high = 0, extent
        for slope, rest in filter(None, (dims.linear(condition, axis) for condition in site.conditions)):
            if slope in (1, -1) and Axis not in map(type, dims.variables(rest)):
                low, high = (max(low, -typical(rest)), high) if slope == 1 else (low, min(high, typical(rest) + 1))
        share *= max(high - low, 0) / extent
    return share


def _compute(root: Node, site: Site, lanes: Axis | None, would_join: Callable[[Node], bool]) -> int:
    cost, pending = 0, [(root, site)]
    for number, (node, at) in enumerate(pending):
        if node is not root and (number >= _MAX_NODES or not would_join(node) or too_intricate(at.index)):
            cost += _load(node, at, lanes)
            continue
        if node.op in POINTWISE:
            cost += _COSTLY if POINTWISE[node.op].costly else 1
        pending += (operand for operand in dict.fromkeys(reads(node, at)) if operand[0].size != 1)
    return cost


def _load(node: Node, site: Site, lanes: Axis | None) -> int:
    cost = 0
    for atoms, stride in dims.by_axes(flatten(site.index, node.shape))[1]:
        term = dims.product(map(dims.of, atoms))
        if lanes in dims.variables(term):
            near = all(abs(end) <= _NEAR for end in dims.bounds(stride))
            cost += (1 if near else _FAR_LOAD) + dims.count_calls(term, over=Axis)
    return cost
