"""Packs padded batches: whatever is read at live positions alone is computed at those alone. No result changes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from graphkiln.compiler.demand.batch import PackedBatch
from graphkiln.compiler.demand.layouts import Factor, Layout, operand_layouts, rowwise_layouts
from graphkiln.compiler.demand.masks import BATCH, KEY, QUERY
from graphkiln.compiler.demand.narrowing import narrow
from graphkiln.compiler.demand.picking import DEEPEST, rebuilt, spread, stretched_along
from graphkiln.compiler.demand.reads import Reads
from graphkiln.compiler.demand.sequences import Attention, Sequences, find_sequences, tokens_of, values_layout
from graphkiln.compiler.passes.attention import first_softmax
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import zero
from graphkiln.compiler.passes.rounding import work_of
from graphkiln.compiler.stateful.nodes import length_value
from graphkiln.ir.dims.sizes import typical
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import POINTWISE, VIEWS, Op
from graphkiln.ir.skipping import Skipped

_LEAST_SHARE = 0.5  # Of the work of a batch's products, that must be packed for packing to pay.


def compute_what_is_read(graph: Graph) -> Graph:
    """Narrowing goes first, unless that keeps a batch from being packed, which saves more."""
    narrowed = narrow(graph)
    packed = pack_batches(narrowed)
    if packed.padding_is_read and narrowed is not graph:
        other = pack_batches(graph)
        return packed if other.padding_is_read else other
    return packed


def pack_batches(graph: Graph) -> Graph:
    """A packed attention is not found again, so each round has one batch less."""
    refusal = _why_no_batch(graph)
    for sequences in find_sequences(graph, {node: node.args[0] for node in graph.nodes if node.op is Op.ATTENTION}):
        reads = Reads(sequences)
        refusal = _refusal(sequences, reads)
        if not refusal:
            return pack_batches(merge_duplicates(_Packing(sequences, reads).graph()))
    return graph if any(each.padding for each in graph.skipped) else replace(graph, padding_is_read=refusal)


def _why_no_batch(graph: Graph) -> str:
    if not any(node.op is Op.ATTENTION for node in graph.nodes) and (softmax := first_softmax(graph)):
        return f"the softmax of node {softmax.label!r} does not go straight and only into a product with values"
    return "no attention has a mask that an input decides"


def _refusal(sequences: Sequences, reads: Reads) -> str:
    """The masks are looked at last, since a bound on the scores may take products of the weights."""
    products = [node for node in sequences.layouts if node.op in (Op.MATMUL, Op.CONV)]
    if _work(reads.packed.intersection(products)) > _LEAST_SHARE * _work(products):
        weak = next((node for node, each in sequences.attentions.items() if not each.mask.can_hide), None)
        return f"the mask of node {weak.label!r} may not outweigh its scores" if weak else ""
    wholes = [node for node in products if node in reads.whole]
    if not wholes:
        return f"the keys of node {next(iter(sequences.attentions)).label!r} come from no product on their positions"
    reader = reads.whole[max(wholes, key=sequences.graph.nodes.index)]
    verb = "is an output with" if reader in sequences.graph.results else "reads"
    return f"node {reader.label!r} {verb} every position"


def _work(products: Iterable[Node]) -> int:
    return sum(typical(work_of(node)) for node in products)


class _Packing:
    """Each node has a padded form, and may have a packed one. Whichever no result needs falls away."""

    def __init__(self, sequences: Sequences, reads: Reads) -> None:
        self._sequences, self._reads, self._layouts = sequences, reads, sequences.layouts
        self._first = next(iter(sequences.attentions))
        self._live = reads.live()
        self._batch = PackedBatch(sequences.graph, self._live, Maker(self._first))
        self._padded: dict[Node, Node] = {}
        self._packed: dict[Node, Node] = {}
        self._ragged: Callable[[Node, Layout, int], Node] = cache(self._make_ragged)

    def graph(self) -> Graph:
        graph, batch = self._sequences.graph, self._batch
        for node in graph.nodes:
            self._add(node)
        skipped = Skipped(self._first.label, batch.total, batch.batch * batch.length, padding=True)
        early = {name: node for name, node in graph.lengths.items() if node not in self._sequences.heavy}
        lengths = {name: self._as_padded(node) for name, node in graph.lengths.items()}
        forms = self._padded | self._packed
        return replace(
            graph,
            outputs={name: self._as_padded(node) for name, node in graph.outputs.items()},
            updates={state: self._as_padded(node) for state, node in graph.updates.items()},
            names={name: forms[node] for name, node in graph.names.items() if node in forms},
            assumed=graph.guards,
            lengths=early | batch.lengths | lengths,
            skipped=(*graph.skipped, skipped),
        )

    def _add(self, node: Node) -> None:
        if attention := self._sequences.attentions.get(node):
            self._add_attention(attention)
        elif node in self._reads.ranges:
            self._padded[node] = self._range(node)
        elif node not in self._sequences.in_scores:
            if node in self._reads.packed:
                self._packed[node] = self._rows(node, self._layouts[node])
            if node not in self._reads.packed or node not in self._sequences.heavy:
                args = tuple(map(self._as_padded, node.args))
                self._padded[node] = node if args == node.args else node.with_args(args)

    def _as_padded(self, node: Node) -> Node:
        if node not in self._padded:
            self._padded[node] = self._batch.unpack(self._packed[node], node.shape, self._layouts[node])
        return self._padded[node]

    def _as_packed(self, x: Node, own: Layout, reader: Node, layout: Layout) -> Node:
        if x in self._packed and self._layouts[x] == own:
            return self._packed[x]
        if not any(own):
            return self._as_padded(x)
        return self._batch.pack(*stretched_along(self._as_padded(x), own, reader, layout, range(len(layout))))

    def _rows(self, node: Node, layout: Layout) -> Node:
        operands = zip(node.args, rowwise_layouts(node, layout) or (), strict=True)
        args = [self._as_packed(arg, own, node, layout) for arg, own in operands]
        return rebuilt(node, layout, self._batch.packed_extents, args)

    def _range(self, node: Node) -> Node:
        """The constant counts too, if any position is dead."""
        (x,), new, batch = node.args, Maker(node), self._batch
        of_live = new(Op.REDUCE, self._as_packed(x, self._layouts[x], x, self._layouts[x]), **node.attrs)
        has_dead = new(Op.LT, length_value(batch.total), length_value(batch.batch * batch.length))
        return new(Op.WHERE, has_dead, new(node.attrs["combine"], of_live, x.args[2]), of_live)

    def _add_attention(self, attention: Attention) -> None:
        node, (batch, queries, keys) = attention.node, attention.mask.layout
        is_packed = node in self._reads.packed
        layout = batch, queries if is_packed else None, keys
        scores = self._ragged(attention.scores, layout, 0)
        values = self._ragged_operand(node.args[1], values_layout(attention), node, (batch, None, None), 0)
        lengths = self._batch.keys_seen(scores.shape[:-1], layout[:KEY])
        for own in node.args[2:]:
            counts = self._live_keys_within(own, batch)
            counts = self._batch.ragged_from_padded(counts, (*layout[:KEY], None)) if is_packed else counts
            lengths = Maker(node)(Op.MIN, lengths, counts)
        result = Maker(node)(Op.ATTENTION, scores, values, lengths, **node.attrs)
        if is_packed:
            self._packed[node] = self._batch.packed_from_ragged(result, layout[:KEY])
        else:
            self._padded[node] = result

    def _live_keys_within(self, lengths: Node, batch: Factor | None) -> Node:
        """An attention's own lengths count dead keys too, which the ragged form does not have."""
        new, (count, length) = Maker(lengths), self._live.shape
        ones = new.cast(self._live, INT64)
        none = new(Op.BROADCAST, zero(INT64), shape=(count, 1))
        before = new(Op.CONCAT, none, new(Op.SCAN, ones, combine=Op.ADD, axis=1), axis=1)
        ends = new(Op.MIN, new(Op.MAX, lengths, zero(INT64)), length_value(length))
        return new(Op.GATHER, before, spread(new(Op.IOTA, size=count), lengths.shape, (batch,)), ends, axis=0)

    def _make_ragged(self, node: Node, layout: Layout, depth: int) -> Node:
        """It looks behind views, so that attention reads in place, and into masks, whose leaves are smaller."""
        batch, tokens = self._batch, tokens_of(layout)
        is_light = node not in self._sequences.heavy
        is_packed = not is_light and node in self._packed and self._layouts[node] == tokens
        is_in_mask = is_light and bool(layout[QUERY] and layout[KEY]) and (node.op in POINTWISE or node.op in VIEWS)
        looks_behind = depth < DEEPEST and (is_in_mask or (is_packed and node.op in VIEWS))
        layouts = operand_layouts(node, layout) if looks_behind or node in self._sequences.in_scores else None
        if layouts:
            operands = zip(node.args, layouts, strict=True)
            args = [self._ragged_operand(arg, own, node, layout, depth + 1) for arg, own in operands]
            return rebuilt(node, layout, (batch.batch, batch.longest, batch.longest), args)
        if not (layout[QUERY] or layout[KEY]):
            return self._as_padded(node)
        if tokens and is_packed:
            return batch.ragged_from_packed(self._packed[node], node.shape, tokens)
        return batch.ragged_from_padded(self._as_padded(node), layout)

    def _ragged_operand(self, x: Node, own: Layout, reader: Node, layout: Layout, depth: int) -> Node:
        """Each sequence has live positions of its own, so what has positions needs the batch too."""
        if layout[BATCH] and not own[BATCH] and any(own):
            return self._batch.ragged_from_padded(*stretched_along(self._as_padded(x), own, reader, layout, [BATCH]))
        return self._ragged(x, own, depth)
