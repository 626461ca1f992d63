"""Spares the gathers along a last axis, which take their elements one at a time, what work it can."""

import operator
from collections.abc import Callable

import numpy as np

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite, scalar
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import Op


def _no_quotient(a: Dim, b: Dim) -> Dim | None:
    """0, if it is proved that `0 <= a < b`. Any other division may be by 0, which formulas take no account of.

    Within an axis that has a position, its length is not 0. The prover does not know that unless it is shown.
    """
    lasts = [variable.extent - 1 for variable in dims.variables(a) if isinstance(variable, Axis)]
    not_negative = any(dims.at_most(0, a - least) for least in (0, *lasts))
    return 0 if not_negative and dims.at_most(a + 1, b) else None


_SHORTEST_RUN = 16
_MAX_NODES, _MAX_FORMULA = 24, 200  # Of an index that is read as a formula, and that formula's characters.
_ON_DIMS: dict[Op, Callable[..., Dim | None]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOOR_DIV: _no_quotient,
    Op.MIN: dims.minimum,
    Op.MAX: dims.maximum,
    Op.ABS: lambda x: dims.maximum(x, -x),
}


def lighten_gathers(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        return (_copy_the_middle(node) or _with_its_rows(node)) if _picks_along(node, -1) else None

    return rewrite(graph, rule)


def _picks_along(node: Node, axis: int) -> bool:
    """Whether it gathers along an axis, counted from the end, by one list of indices."""
    by_list = node.op is Op.GATHER and len(node.args) == 2 and len(node.args[1].shape) == 1
    return by_list and node.attrs["axis"] == len(node.shape) + axis


def _with_its_rows(node: Node) -> Node:
    """A gather reads memory, so one of rows and then one of columns would be two passes, as in a nearest resize.

    Both must be of one origin, so that a bad index is still reported there.
    """
    if node.op is not Op.GATHER or not _picks_along(inner := node.args[0], -2) or inner.origin != node.origin:
        return node
    (data, rows), columns, new = inner.args, node.args[1], Maker(node)
    return new(Op.GATHER, data, new.reshape(rows, rows.size, 1), columns, **inner.attrs)


def _copy_the_middle(node: Node) -> Node | None:
    """Only the margins of a reflected, wrapped or repeated pad need a gather."""
    (data, index), new, last = node.args, Maker(node), len(node.shape) - 1
    if dims.at_most(data.shape[last], _SHORTEST_RUN) or not (run := _run_in(index, data.shape[last])):
        return None
    start, length = run

    def margin(first: Dim, stop: Dim) -> list[Node]:
        part = new(Op.SLICE, index, starts=(first,), steps=(1,), shape=(stop - first,))
        return [] if first == stop else [_with_its_rows(new(Op.GATHER, data, part, axis=last))]

    middle = new(Op.SLICE, data, starts=(0,) * (last + 1), steps=(1,) * (last + 1), shape=(*data.shape[:last], length))
    return new(Op.CONCAT, *margin(0, start), middle, *margin(start + length, index.size), axis=last)


def _run_in(index: Node, length: Dim) -> tuple[Dim, Dim] | None:
    """Where an index counts from 0 through an axis of this length, or through all but its end, and how far."""
    if index.op is Op.CONSTANT and isinstance(length, int):
        values = index.attrs["value"]
        (starts,) = np.nonzero((values[: max(len(values) - length + 1, 0)] == 0) & (values[length - 1 :] == length - 1))
        found = len(starts) and np.array_equal(values[starts[0] : starts[0] + length], np.arange(length))
        return (int(starts[0]), length) if found else None
    nodes = post_order([index], lambda node: node.args if node.op in _ON_DIMS else ())
    shifts = (scalar(node.args[1]) for node in nodes if node.op is Op.SUB and node.args[0].op is Op.IOTA)
    start = next(shifts, 0)
    if len(nodes) > _MAX_NODES or not isinstance(start, int) or start < 0:
        return None
    for count in (length, length - 1):  # A reflection turns at the end, which the prover cannot see through.
        position = dims.of(Axis("position", count))
        if dims.at_most(start + length, index.size) and _formula(nodes, position + start) == position:
            return start, dims.maximum(count, 0)
    return None


def _formula(nodes: list[Node], position: Dim) -> Dim | None:
    """One element of the last of these nodes, if they only compute with positions and lengths."""
    formulas: dict[Node, Dim | None] = {}
    for node in nodes:
        if node.dtype != INT64 or node.shape not in ((), nodes[-1].shape):
            return None
        if node.op in _ON_DIMS:
            formulas[node] = _ON_DIMS[node.op](*(formulas[arg] for arg in node.args))
        elif node.op is Op.IOTA:
            formulas[node] = position
        elif node.op is Op.DIM:
            formulas[node] = node.attrs["size"]
        elif isinstance(value := scalar(node), int):
            formulas[node] = value
        else:
            return None
        if formulas[node] is None or len(str(formulas[node])) > _MAX_FORMULA:
            return None
    return formulas[nodes[-1]]
