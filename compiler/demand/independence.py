"""Proves that each row of a batch is computed from that row of the inputs alone."""

from itertools import permutations

from graphkiln.compiler.demand.layouts import Factor, Layout, operand_layouts, own_positions_read
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.rewrite import behind
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op


def mixer_of_rows(graph: Graph) -> Node | None:
    """A node that may let one row change another, if there is any. Inputs and outputs have the batch first."""
    graph = merge_duplicates(simplify(graph))
    fed: set[Node] = set()
    for node in graph.nodes:
        if (node.op is Op.INPUT and "default" not in node.attrs) or not fed.isdisjoint(node.args):
            fed.add(node)
    pending: list[tuple[Node, Layout]] = [(y, (Factor(0, y.shape[0]),)) for y in graph.outputs.values() if y in fed]
    seen = set(pending)
    while pending:
        node, layout = pending.pop()
        if node.op is Op.INPUT:
            if layout != (Factor(0, node.shape[0]),):
                return node
            continue
        layouts = _operand_layouts(node, layout)
        if layouts is None:
            return node
        for operand in zip(node.args, layouts, strict=True):
            arg, (factor,) = operand
            if arg in fed and factor is None:
                return node
            if arg in fed and operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return None


def _operand_layouts(node: Node, layout: Layout) -> list[Layout] | None:
    layouts = operand_layouts(node, layout)
    if layouts and node.op is Op.GATHER:
        layouts[0] = _in_flattened(node, layout) or own_positions_read(node, layout)
    return layouts


def _in_flattened(gather: Node, layout: Layout) -> Layout | None:
    """PyTorch exports `mask[rows, columns]` as `mask.flatten()[rows * length + columns]`."""
    (data, index, *others), (batch,) = gather.args, layout
    has_batch_first = bool(index.shape) and batch == Factor(0, index.shape[0])
    if others or gather.attrs["axis"] or index.op is not Op.ADD or not has_batch_first:
        return None
    for starts, columns in permutations(index.args):
        for rows, step in permutations(starts.args) if starts.op is Op.MUL else ():
            length = _source(columns).size
            counts_rows = len(rows.shape) == len(index.shape) and rows.shape[0] == rows.size == index.shape[0]
            is_length = _source(step).op is Op.DIM and _source(step).attrs["size"] == length
            are_ranges = _source(rows).op is Op.IOTA and _source(columns).op is Op.IOTA
            if counts_rows and is_length and are_ranges and data.shape[0] == rows.size * length:
                return (Factor(0, rows.size, length),)
    return None


def _source(node: Node) -> Node:
    return behind(node, lambda x: x.op is Op.RESHAPE)
