"""Finds where in memory a kernel can read an operand, so that what lies between need not be computed."""

from collections.abc import Container
from dataclasses import replace

from graphkiln.compiler.fusion.groups import Operand, Pick, Views
from graphkiln.compiler.fusion.indexing import (
    Index,
    Site,
    index_of,
    new_axes,
    picks,
    reads,
    through_view,
    too_intricate,
)
from graphkiln.compiler.fusion.views import address
from graphkiln.compiler.passes.halves import widens
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import VIEWS, Op


def in_memory(
    node: Node,
    stored: Container[Node],
    views: Views,
    strided: slice,
    in_runs: bool = False,
    may_pick: bool = False,
    may_widen: bool = False,
) -> Operand:
    """Looks behind as many views as leave a fixed stride along the `strided` axes.

    With `in_runs`, they must also leave the last axis dense. With `may_pick`, it also looks behind one gather of whole
    matrices, and with `may_widen` behind a cast from a storage type.
    """
    axes = new_axes("o", node.shape)
    index, pick = index_of(axes), None
    best = Operand(node, axes, address(views, node, index))
    while node not in stored and not too_intricate(index):
        if node.op in VIEWS:
            index = through_view(node, index)
        elif may_pick and not pick and (found := _through_gather(node, index, axes[strided])):
            index, pick = found
        elif not (may_widen and widens(node)):
            break
        node = node.args[0]
        offset = address(views, node, index)
        dense = not in_runs or dims.stride(offset, axes[-1]) in (0, 1)
        if dense and all(dims.linear(offset, axis) for axis in axes[strided]):
            if pick is None:
                best = Operand(node, axes, offset)
            elif (parts := dims.linear(offset, pick.axis)) and set(axes).isdisjoint(dims.variables(parts[0])):
                best = Operand(node, axes, parts[1], replace(pick, stride=parts[0]))
    return best


def _through_gather(node: Node, index: Index, matrix: tuple[Axis, ...]) -> tuple[Index, Pick] | None:
    """The position in a gather's data, if one index serves a whole matrix and there is always one to pick."""
    if node.op is not Op.GATHER or len(node.args) != 2:
        return None
    picked, ((_, site),) = picks(node)[2], reads(node, Site(index))
    axis = Axis("pick", node.args[0].shape[picked.start])
    if not site.axes.isdisjoint(matrix) or not dims.at_most(1, axis.extent):
        return None
    return (*index[: picked.start], *index_of([axis]), *index[picked.stop :]), Pick(node, site.index, axis)
