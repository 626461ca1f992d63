"""Moves a slice or a gather ahead of the products whose results it would mostly drop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphkiln.compiler.demand.layouts import Factor, Layout, has_all, rowwise_layouts
from graphkiln.compiler.demand.picking import gathered, rebuilt, split, stretched_along
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.compiler.stateful.nodes import narrowed, with_length
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.infer import broadcast_shapes
from graphkiln.ir.ops import ANCHORS, Op
from graphkiln.ir.skipping import Skipped

_MOST_KEPT = 0.5  # Of the positions, for the move to pay.


@dataclass(frozen=True)
class _Selection:
    """The positions that a node takes from `source`: a run along one axis, or those that some indices give."""

    reader: Node
    source: Node
    layout: Layout
    count: Dim
    indices: tuple[Node, ...] = ()

    @property
    def total(self) -> Dim:
        return dims.product(factor.extent for factor in self.layout if factor)

    @property
    def extents(self) -> Shape:
        return (*[1] * (len(self.layout) - 1), self.count)

    @property
    def pays(self) -> bool:
        """A count that has lengths of its own may be larger than the total."""
        is_bounded = set(dims.variables(self.count)) <= set(dims.variables(self.total))
        return is_bounded and 0 < typical(self.count) <= _MOST_KEPT * typical(self.total)


def narrow(graph: Graph) -> Graph:
    """Each sweep moves one axis of each slice."""
    while plans := _plans(graph):
        graph = _narrowed(graph, plans)
    return graph


def _plans(graph: Graph) -> dict[Node, tuple[_Selection, dict[Node, Layout]]]:
    """For some readers: a selection, and the nodes that are to be computed at its positions alone."""
    plans, taken, results = {}, set[Node](), set(graph.results)
    order = {node: place for place, node in enumerate(graph.nodes)}
    for reader in reversed(graph.nodes):
        if reader.op in (Op.SLICE, Op.GATHER) and reader not in taken and _always_runs(graph, reader):
            for selection in _selections(graph, reader):
                region = _region(graph, selection, results, order) if selection.pays else {}
                if any(node.op in ANCHORS for node in region):
                    plans[reader] = selection, region
                    taken.update(region)
                    break
    return plans


def _always_runs(graph: Graph, node: Node) -> bool:
    return not graph.loops[node] and node not in graph.conditions


def _selections(graph: Graph, reader: Node) -> Iterator[_Selection]:
    x, *indices = reader.args
    if reader.op is Op.SLICE:
        for axis, (length, count) in enumerate(zip(x.shape, reader.shape, strict=True)):
            yield _Selection(reader, x, (Factor(axis, length),), count)
        return
    first, count = reader.attrs["axis"], dims.product(broadcast_shapes(index.shape for index in indices)[0])
    layout = tuple(Factor(axis, x.shape[axis]) for axis in range(first, first + len(indices)))
    if all(factor.extent != 1 for factor in layout):
        yield _Selection(reader, x, layout, count, tuple(indices))
    if x.op is Op.RESHAPE and len(indices) == 1 and x in graph.read_once:
        before = x.args[0].shape  # An exporter may spell a pick along two axes as one along their product.
        if len(before) > first + 1 and (*before[:first], before[first] * before[first + 1]) == x.shape[: first + 1]:
            layout = (
                Factor(first, x.shape[first] // before[first + 1], before[first + 1]),
                Factor(first, before[first + 1]),
            )
            yield _Selection(reader, x, layout, count, tuple(indices))


def _region(graph: Graph, selection: _Selection, results: set[Node], order: dict[Node, int]) -> dict[Node, Layout]:
    """The nodes that nothing reads but at the selected positions, and that can be computed so."""
    region: dict[Node, Layout] = {}
    asked: dict[Node, dict[Node, set[Layout]]] = {selection.source: {selection.reader: {selection.layout}}}
    while asked:
        node = max(asked, key=order.__getitem__)  # All its readers have had their turn.
        readers = asked.pop(node)
        layout, *others = set[Layout]().union(*readers.values())
        if others or node in results or len(readers) < len(graph.users[node]) or not has_all(layout, selection.layout):
            continue
        layouts = rowwise_layouts(node, layout)
        if layouts and _always_runs(graph, node) and _keeps_weights_packed(selection, node, layouts):
            region[node] = layout
            for arg, own in zip(node.args, layouts, strict=True):
                asked.setdefault(arg, {}).setdefault(node, set()).add(own)
    return region


def _keeps_weights_packed(selection: _Selection, node: Node, layouts: list[Layout]) -> bool:
    """Only a constant selection from a plain constant leaves a product its weights at compile time."""
    if node.op is not Op.MATMUL or not any(layouts[1]):
        return True
    behind = post_order(node.args[1:], lambda each: each.args)
    if any(each.op in (Op.INPUT, Op.STATE) for each in behind):
        return True
    is_fixed = not selection.reader.attrs.get("starts") or isinstance(selection.count, int)
    return is_fixed and all(each.op is Op.CONSTANT for each in (*behind, *selection.indices))


def _narrowed(graph: Graph, plans: dict[Node, tuple[_Selection, dict[Node, Layout]]]) -> Graph:
    new: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if original in plans:
            node = _Narrowing(*plans[original], new).result()
        return new.setdefault(original, node)

    skipped = (Skipped(reader.label, plan.count, plan.total, padding=False) for reader, (plan, _) in plans.items())
    return replace(rewrite_knowing(graph, rule), skipped=(*graph.skipped, *skipped))


class _Narrowing:
    def __init__(self, selection: _Selection, region: dict[Node, Layout], whole: dict[Node, Node]) -> None:
        self._selection, self._region, self._whole = selection, region, whole
        self._new = Maker(selection.reader)
        self._tables = self._index_tables() if selection.indices else []

    def result(self) -> Node:
        selection, reader, narrow = self._selection, self._selection.reader, dict[Node, Node]()
        for node, layout in reversed(self._region.items()):
            operands = zip(node.args, rowwise_layouts(node, layout) or (), strict=True)
            args = [narrow.get(arg) or self._operand(arg, own, node, layout) for arg, own in operands]
            narrow[node] = rebuilt(node, layout, selection.extents, args)
        if reader.op is Op.GATHER:
            return self._new.reshape(narrow[selection.source], *reader.shape)
        axis, attrs = self._axis, reader.attrs
        rest = {"starts": with_length(attrs["starts"], axis, 0), "steps": with_length(attrs["steps"], axis, 1)}
        return self._new(Op.SLICE, narrow[selection.source], **rest, shape=reader.shape)

    @property
    def _axis(self) -> int:
        return next(factor.axis for factor in self._selection.layout if factor)

    def _index_tables(self) -> list[Node]:
        new, selection = self._new, self._selection
        indices = [self._whole[index] for index in selection.indices]
        shape, _ = broadcast_shapes(index.shape for index in indices)
        tables = [new.reshape(new(Op.BROADCAST, index, shape=shape), *selection.extents) for index in indices]
        if len(tables) == len(selection.layout):
            return tables
        inner = new(Op.DIM, size=next(factor.inner for factor in selection.layout if factor))
        outer = new(Op.FLOOR_DIV, tables[0], inner)
        return [outer, new(Op.SUB, tables[0], new(Op.MUL, outer, inner))]

    def _operand(self, arg: Node, own: Layout, reader: Node, layout: Layout) -> Node:
        if not any(own):
            return self._whole[arg]
        x, own = stretched_along(self._whole[arg], own, reader, layout, range(len(layout)))
        if self._tables:
            return gathered(x, own, self._tables)
        attrs, (factor,) = self._selection.reader.attrs, filter(None, own)
        shape, axes = split(x.shape, own)
        start, step = attrs["starts"][self._axis], attrs["steps"][self._axis]
        run = narrowed(self._new.reshape(x, *shape), axes[0], start, self._selection.count, step)
        length = x.shape[factor.axis] // factor.extent * self._selection.count
        return self._new.reshape(run, *with_length(x.shape, factor.axis, length))
