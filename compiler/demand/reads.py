"""The analysis of what is read: backward from the outputs, which values of a padded batch are needed where."""

from graphkiln.compiler.demand.layouts import Factor, Layout, operand_layouts, result_layout, rowwise_layouts
from graphkiln.compiler.demand.masks import QUERY, has_late_lengths, inputs_behind
from graphkiln.compiler.demand.picking import folded, tabled
from graphkiln.compiler.demand.sequences import Attention, Sequences, tokens_of
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import scalar
from graphkiln.compiler.stateful.nodes import length_value
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.graph import Node
from graphkiln.ir.infer import infer
from graphkiln.ir.ops import Op


class Reads:
    """A position is *live* if it is visible as a key, or if one of the `marks` has it.

    `packed` nodes are needed at live positions alone. A reader that is not packed gets zeros at their others.
    """

    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._layouts, self._heavy = sequences, sequences.layouts, sequences.heavy
        self.packed: set[Node] = set()
        self.ranges: set[Node] = set()  # Reductions to which the dead positions add one constant.
        self.marks: list[Node] = []  # [batch, length], or 1 along either.
        # For each value that is needed at every position: the node that needs it so, or itself if it is an output.
        self.whole: dict[Node, Node] = {node: node for node in sequences.graph.results}
        for node in reversed(sequences.graph.nodes):
            self._visit(node)

    def live(self) -> Node:
        """A sequence is computed whole if its mask fails to hide a dead key from a query that is read."""
        sequences = self._sequences
        read = sequences.any_of([sequences.visible(), *self.marks])
        leaks = (each.mask.leaks(read, node in self.packed) for node, each in sequences.attentions.items())
        return sequences.any_of([read, *leaks])

    def _visit(self, node: Node) -> None:
        layout = self._layouts.get(node)
        is_free = layout is not None and (node not in self.whole or node not in self._heavy)
        if attention := self._sequences.attentions.get(node):
            self._attend(attention, with_packed_queries=is_free and layout == attention.mask.layout[: QUERY + 1])
        elif layout and is_free and (layouts := rowwise_layouts(node, layout)):
            self.packed.add(node)
            for arg, own in zip(node.args, layouts, strict=True):
                if self._layouts.get(arg) != own:
                    self._need_whole(arg, node)
        elif node in self._heavy and self._is_masked_range(node):
            self.ranges.add(node)
        elif node not in self._sequences.in_scores and node not in self._sequences.in_side_terms:
            for position, arg in enumerate(node.args):
                if arg in self._heavy and arg in self._layouts and (mark := self._mark(node, position)):
                    self.marks.append(mark)
                else:
                    self._need_whole(arg, node)

    def _need_whole(self, x: Node, reader: Node) -> None:
        passes_it_on = reader in self._layouts and reader in self.whole
        self.whole.setdefault(x, self.whole[reader] if passes_it_on else reader)

    def _attend(self, attention: Attention, with_packed_queries: bool) -> None:
        if with_packed_queries:
            self.packed.add(attention.node)
        for node, layout in attention.sources:
            has_whole_queries = layout[QUERY] and not with_packed_queries
            if has_whole_queries or self._layouts.get(node) != tokens_of(layout):
                self._need_whole(node, attention.node)

    def _is_masked_range(self, node: Node) -> bool:
        """A min or a max over all positions of `where(mask, x, constant)`. The mask's are then live."""
        if node.op is not Op.REDUCE or node.attrs["combine"] not in (Op.MIN, Op.MAX):
            return False
        (x,), layout = node.args, self._layouts.get(node.args[0])
        if not layout or any(factor.axis not in node.attrs["axes"] for factor in layout if factor):
            return False
        is_masked = x.op is Op.WHERE and scalar(x.args[2]) is not None
        mark = self._passed_by(x, 0, layout, wanted=True) if is_masked else None
        self.marks += [mark] if mark else []
        return mark is not None

    def _mark(self, reader: Node, position: int) -> Node | None:
        """The positions of an operand that its reader needs, if that is not all of them."""
        layout = self._layouts[reader.args[position]]
        if reader.op in (Op.GATHER, Op.SLICE):
            return self._taken_by(reader, layout) if position == 0 else None
        if reader.op is Op.MATMUL:
            return self._summed_by(reader, position, layout)
        own = result_layout(reader, position, layout)
        if own and reader.op is Op.MUL:
            return self._passed_by(reader, 1 - position, own, wanted=True)
        if own and reader.op is Op.WHERE and position > 0:
            return self._passed_by(reader, 0, own, wanted=position == 1)
        return None

    def _passed_by(self, reader: Node, position: int, layout: Layout, wanted: bool) -> Node | None:
        """Where an operand that is a mask is not 0, or where it is if that is not `wanted`."""
        layouts = operand_layouts(reader, layout)
        return self._set_in(reader.args[position], layouts[position], wanted) if layouts else None

    def _summed_by(self, product: Node, position: int, layout: Layout) -> Node | None:
        """Where a mask is not 0, in a sum over the positions such as `mask @ x`."""
        x, mask = product.args[position], product.args[1 - position]
        rank, shift = len(x.shape), len(mask.shape) - len(x.shape)
        summed, summed_in_mask = (rank - 1, -2) if position == 0 else (rank - 2, -1)

        def in_mask(factor: Factor) -> Factor | None:
            if factor.axis == summed:
                return factor._replace(axis=len(mask.shape) + summed_in_mask)
            is_shared = -shift <= factor.axis < rank - 2 and mask.shape[factor.axis + shift] == x.shape[factor.axis]
            return factor._replace(axis=factor.axis + shift) if is_shared else None

        if mask.shape[summed_in_mask] != x.shape[summed]:
            return None
        return self._set_in(mask, tuple(factor and in_mask(factor) for factor in layout), wanted=True)

    def _set_in(self, mask: Node, layout: Layout, wanted: bool) -> Node | None:
        if mask in self._heavy or not layout[-1] or not inputs_behind(mask):
            return None
        new = Maker(mask)
        table = new.cast(tabled(mask, layout), BOOL)
        return folded(table if wanted else new(Op.NOT, table), Op.MAX)

    def _taken_by(self, reader: Node, layout: Layout) -> Node | None:
        new, (x, *indices), positions = Maker(reader), reader.args, layout[-1]
        assert positions
        if has_late_lengths(self._sequences.graph, reader, self._heavy):
            return None
        if reader.op is Op.SLICE:
            axes = range(positions.axis, positions.axis + 1)
            start, step = (reader.attrs[name][positions.axis] for name in ("starts", "steps"))
            steps = new(Op.MUL, new(Op.IOTA, size=reader.shape[positions.axis]), length_value(step))
            indices = [new(Op.ADD, steps, length_value(start))]
        else:
            axes = range(reader.attrs["axis"], reader.attrs["axis"] + len(indices))
        if positions.axis not in axes or not self._heavy.isdisjoint(indices) or not takes_few(reader, layout):
            return None
        shape = tuple(length if axis in axes else 1 for axis, length in enumerate(x.shape))
        none = new(Op.BROADCAST, new.constant(False), shape=shape)
        picked = infer(Op.GATHER, [none, *indices], {"axis": axes.start}).shape
        marks = new(Op.SCATTER, none, new(Op.BROADCAST, new.constant(True), shape=picked), *indices, axis=axes.start)
        return folded(tabled(marks, tuple(f if f and f.axis in axes else None for f in layout)), Op.MAX)


def takes_few(reader: Node, layout: Layout) -> bool:
    """Whether a slice or a gather takes at most half of its operand's positions. `x[:, 1:]` does not."""
    x, positions = reader.args[0], layout[-1]
    assert positions
    if reader.op is Op.SLICE:
        return 2 * typical(reader.shape[positions.axis]) <= typical(x.shape[positions.axis])
    return 2 * typical(reader.size) <= typical(x.size)
