"""Applies the option `skip_padding`: padded positions become 0 wherever the model would read them.

That is all that the option changes. Nothing then needs those positions, which `pack_batches` finds by itself.
"""

import math
from dataclasses import replace

from graphkiln.compiler.demand.layouts import Layout, result_layout
from graphkiln.compiler.demand.picking import spread
from graphkiln.compiler.demand.reads import takes_few
from graphkiln.compiler.demand.sequences import Sequences, find_sequences
from graphkiln.compiler.demand.stretching import stretch_inputs
from graphkiln.compiler.passes.attention import attention_scores, unmerge_heads
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.ranges import opposite_extreme
from graphkiln.compiler.passes.rewrite import rewrite_knowing, zero
from graphkiln.compiler.passes.simplify import simplify
from graphkiln.ir.dtypes import kind
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import ANCHORS, VIEWS, Op

_MOVES = VIEWS | {Op.CONCAT, Op.GATHER}


def zero_padding(graph: Graph) -> Graph:
    graph = _prepared(graph)
    batches = _batches(graph)
    if not batches:
        stretched = _prepared(stretch_inputs(graph, attention_scores(graph).values()))
        batches = _batches(stretched)
    done = 0
    while done < len(batches):  # Each rewrite makes new nodes, in which the batches are found again.
        graph = _Zeroing(batches[done]).graph()
        batches, done = _batches(graph), done + 1
    return graph


def _prepared(graph: Graph) -> Graph:
    return unmerge_heads(merge_duplicates(simplify(graph)))


def _batches(graph: Graph) -> list[Sequences]:
    return find_sequences(graph, attention_scores(graph))


class _Zeroing:
    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._graph, self._layouts = sequences, sequences.graph, sequences.layouts
        self._visible = sequences.visible()
        masks = {each.scores: each.mask for each in sequences.attentions.values()}
        self._weak = {scores: mask.layout for scores, mask in masks.items() if mask.is_given or not mask.can_hide}
        self._take_zeros = self._find_readers_that_take_zeros()

    def graph(self) -> Graph:
        graph = rewrite_knowing(self._graph, self._rule)
        outputs = dict(graph.outputs)
        for name, original in self._graph.outputs.items():
            if original in self._layouts:
                outputs[name] = self._zeroed(outputs[name], self._layouts[original])
        return replace(graph, outputs=outputs)

    def _rule(self, node: Node, original: Node) -> Node:
        if original in self._take_zeros:
            args = list(node.args)
            for position, arg in enumerate(original.args):
                if self._mixes_positions(original, position):
                    args[position] = self._zeroed(args[position], self._layouts[arg])
            node = node.with_args(tuple(args))
        if layout := self._weak.get(original):
            return self._with_padding_hidden(node, layout)
        return self._zeroed(node, self._layouts[original]) if self._has_its_range_taken(original) else node

    def _find_readers_that_take_zeros(self) -> set[Node]:
        """Convs, products and outputs, and what moves values to those alone. To them, zeros are like a text's edge.

        A sum or a max over the positions is not among them. With zeros, it would be neither the model's result nor
        that of each text alone.
        """
        found: set[Node] = set()
        sequences = self._sequences
        for node in reversed(self._graph.nodes):
            is_known = node in sequences.attentions or node in sequences.in_scores or node in sequences.in_side_terms
            moves_to_one = node.op in _MOVES and found.issuperset(self._graph.users[node])
            if node in sequences.heavy and not is_known and (node.op in ANCHORS or moves_to_one):
                found.add(node)
        return found

    def _mixes_positions(self, reader: Node, position: int) -> bool:
        """A pick of a few positions, such as the first, keeps its result."""
        x = reader.args[position]
        if x not in self._layouts or (reader.op in (Op.SLICE, Op.GATHER) and takes_few(reader, self._layouts[x])):
            return False
        return result_layout(reader, position, self._layouts[x]) is None

    def _has_its_range_taken(self, x: Node) -> bool:
        """As a dynamic quantizer does. Its range always includes 0."""
        readers = self._graph.users[x] if x in self._layouts and kind(x.dtype) == "f" else ()
        return any(reader.size == 1 and opposite_extreme(self._graph, reader) for reader in readers)

    def _zeroed(self, x: Node, layout: Layout) -> Node:
        return Maker(x)(Op.WHERE, spread(self._visible, x.shape, layout), x, zero(x.dtype))

    def _with_padding_hidden(self, scores: Node, layout: Layout) -> Node:
        """Only -inf outweighs any score in float16. A row with no tokens stays as it is, and so does not become NaN."""
        new, (batch, _, keys) = Maker(scores), layout
        is_empty = new(Op.NOT, new(Op.REDUCE, self._visible, combine=Op.MAX, axes=(1,)))
        kept = spread(new(Op.OR, self._visible, is_empty), scores.shape, (batch, keys))
        return new(Op.WHERE, kept, scores, new.constant(-math.inf, scores.dtype))
