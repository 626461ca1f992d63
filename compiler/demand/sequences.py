"""Finds a graph's padded batches: the attentions that share a mask, and every value that has their positions."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from graphkiln.compiler.demand.layouts import (
    Layout,
    has_all,
    operand_layouts,
    own_positions_read,
    result_layout,
    rowwise_layouts,
)
from graphkiln.compiler.demand.masks import BATCH, KEY, QUERY, Mask, has_late_lengths, heavy_nodes, inputs_behind
from graphkiln.compiler.passes.parts import Maker
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import ANCHORS, POINTWISE, Op


@dataclass(eq=False)
class Attention:
    node: Node
    scores: Node
    mask: Mask
    # The heavy values that the scores are computed from, such as the queries and the keys, and then the values.
    sources: list[tuple[Node, Layout]] = field(default_factory=list)


def tokens_of(layout: Layout) -> Layout | None:
    """The batch and the positions, of a part of attention that has either the queries or the keys."""
    batch, queries, keys = layout
    return None if bool(queries) == bool(keys) else (batch, queries or keys)


class Sequences:
    """`layouts` has the batch and the positions of each value in which they could be followed."""

    def __init__(self, graph: Graph, heavy: set[Node], batch: Dim, attentions: list[Attention]) -> None:
        self.graph, self.heavy, self.batch = graph, heavy, batch
        self.attentions = {each.node: each for each in attentions}
        self.length = attentions[0].scores.shape[-1]
        self.layouts: dict[Node, Layout] = {}
        self.in_scores: set[Node] = set()  # The scores, and what only they read, back to the products.
        self.in_side_terms: set[Node] = set()  # Those of them from a gather back, as for DeBERTa's relative positions.
        for each in attentions:
            self._follow_scores(each)
        for each in attentions:
            self._label(each)

    def visible(self) -> Node:
        """[batch, length]: the positions that some query sees."""
        masks = [each.mask for each in self.attentions.values()]
        return self.any_of([mask.visible() for mask in masks])

    def any_of(self, tables: list[Node]) -> Node:
        new = Maker(tables[0])
        return new(Op.BROADCAST, reduce(lambda a, b: new(Op.OR, a, b), tables), shape=(self.batch, self.length))

    def _follow_scores(self, attention: Attention) -> None:
        pending = [(attention.scores, attention.mask.layout, self.in_scores)]
        while pending:
            node, layout, found = pending.pop()
            is_private = self._is_private(node, attention)
            layouts = operand_layouts(node, layout) if node.op in POINTWISE or node.op in _TO_PRODUCT else None
            if is_private and node.op is Op.GATHER and self.heavy.isdisjoint(node.args[1:]):
                self.in_side_terms.add(node)
                pending.append((node.args[0], own_positions_read(node, layout), self.in_side_terms))
            elif is_private and layouts:
                found.add(node)
                operands = [(arg, own) for arg, own in zip(node.args, layouts, strict=True) if arg in self.heavy]
                if node.op is Op.MATMUL:
                    attention.sources += operands
                else:
                    pending += [(arg, own, found) for arg, own in dict.fromkeys(operands)]
            else:
                attention.sources.append((node, layout))
        attention.sources.append((attention.node.args[1], values_layout(attention)))

    def _is_private(self, node: Node, attention: Attention) -> bool:
        """Whether only this attention's softmax needs a value. Until that is one node, it reads the scores twice."""
        if node is attention.scores and attention.node.op is not Op.ATTENTION:
            return len(self.graph.users[node]) == 2 and node not in self.graph.results
        return node in self.graph.read_once and node is not attention.node.args[1]

    def _label(self, attention: Attention) -> None:
        """Queries have the keys' positions only if they come from the same values. Equal lengths do not show that."""
        queries = []
        for node, layout in attention.sources:
            tokens = tokens_of(layout)
            if tokens and self._is_complete(tokens) and layout[KEY]:
                self._flood(node, tokens)
            elif tokens and layout[QUERY]:
                queries.append((node, tokens))
        if queries and all(self.layouts.get(node) == tokens for node, tokens in queries):
            self._flood(attention.node, attention.mask.layout[:KEY])

    def _is_complete(self, tokens: Layout) -> bool:
        return [factor.extent if factor else 1 for factor in tokens] == [self.batch, self.length]

    def _flood(self, start: Node, layout: Layout) -> None:
        pending = [(start, layout)]
        while pending:
            node, layout = pending.pop()
            is_in_attention = node in self.in_scores or node in self.in_side_terms
            if node in self.layouts or is_in_attention or self.graph.loops[node] or node in self.graph.conditions:
                continue
            self.layouts[node] = layout
            operands = zip(node.args, rowwise_layouts(node, layout) or (), strict=False)
            pending += [(arg, own) for arg, own in operands if has_all(own, layout)]
            for user in self.graph.users[node]:
                # A mask is broadcast into scores, which have two axes of positions.
                if node in self.heavy or user not in self.heavy or user.op in ANCHORS:
                    found = result_layout(user, user.args.index(node), layout) or _past_conv(user, node, layout)
                    if found:
                        pending.append((user, found))


_TO_PRODUCT = (Op.RESHAPE, Op.PERMUTE, Op.MATMUL)


def _past_conv(user: Node, x: Node, layout: Layout) -> Layout | None:
    """A conv along the positions mixes them, and still has them."""
    return layout if user.op is Op.CONV and user.args[0] is x and user.shape[:-1] == x.shape[:-1] else None


def values_layout(attention: Attention) -> Layout:
    values, (batch, _, keys) = attention.node.args[1], attention.mask.layout
    assert keys
    layouts = operand_layouts(attention.node, (batch,))
    own = layouts[1][BATCH] if layouts else None
    return own, None, keys._replace(axis=len(values.shape) - 2, extent=values.shape[-2])


def find_sequences(graph: Graph, scores_of: Mapping[Node, Node]) -> list[Sequences]:
    """An encoder and a decoder have a batch each, and so do two towers with masks of their own."""
    groups: dict[tuple[Dim, Dim, frozenset[Node]], list[Attention]] = defaultdict(list)
    heavy = heavy_nodes(graph) if scores_of else set()
    for node, scores in scores_of.items():
        if _could_be_packed(graph, node, scores, heavy):
            batch = _batch_of(scores, heavy)
            mask = Mask(scores, batch, heavy, *node.args[2:])
            if mask.inputs and operand_layouts(node, mask.layout[:QUERY]):
                groups[batch, scores.shape[-1], mask.inputs].append(Attention(node, scores, mask))
    return [Sequences(graph, heavy, batch, attentions) for (batch, _, _), attentions in groups.items()]


def _could_be_packed(graph: Graph, node: Node, scores: Node, heavy: set[Node]) -> bool:
    keys = scores.shape[-1]
    if graph.loops[node] or node in graph.conditions or has_late_lengths(graph, scores, heavy):
        return False
    if len(node.args) > 2:
        is_packed_already = str(keys) in graph.lengths
        if is_packed_already or node.args[2] in heavy or node.attrs.get("window") or node.args[3:]:
            return False
    return scores in heavy and keys not in (0, 1) and 0 not in node.shape


def _batch_of(scores: Node, heavy: set[Node]) -> Dim:
    """The first axis, or the part of it that the mask has too, if the heads are merged with it."""
    if len(scores.shape) != 3:
        return scores.shape[0] if len(scores.shape) > 3 else 1
    behind = post_order([scores], lambda node: node.args if node in heavy and node.op not in ANCHORS else ())
    masks = sorted(inputs_behind(*(node for node in behind if node not in heavy)), key=lambda node: node.attrs["name"])
    lengths = (mask.shape[0] for mask in masks if mask.shape and scores.shape[0] % mask.shape[0] == 0)
    return next(lengths, scores.shape[0])
