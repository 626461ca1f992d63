"""Finds the mask in attention's scores, however an exporter has spelled it.

A value is *heavy* if a product, a loop or a branch leads to it or to one of its lengths. All others are *light*: cheap
enough to compute before a batch is packed. So no proof has to know a mask's values. Each run computes them, and sees
which keys they hide.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from graphkiln.compiler.demand.layouts import Factor, Layout, operand_layouts
from graphkiln.compiler.demand.picking import DEEPEST, folded, tabled
from graphkiln.compiler.demand.score_bounds import score_bound
from graphkiln.compiler.passes.magnitudes import magnitude
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import scalar
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT32, kind
from graphkiln.ir.graph import Graph, Node, post_order
from graphkiln.ir.ops import ANCHORS, CONTROL, Op

BATCH, QUERY, KEY = range(3)  # The factors of scores.
HIDDEN = -1e3  # A bias of this or less marks a key as padding.
_LEAST_DEEP = 4e30  # A mask of more than this needs no bound on the scores. They are taken to be below 1e30.
_ROUNDING = 2**-8  # Of a sum with the mask, even in bfloat16.
_UNDERFLOW = 128  # The exp of minus this is 0.


def heavy_nodes(graph: Graph) -> set[Node]:
    heavy: set[Node] = set()
    for node in graph.nodes:
        unusual = node.op in CONTROL or node in graph.conditions
        if node.op in ANCHORS or unusual or not heavy.isdisjoint(node.args) or has_late_lengths(graph, node, heavy):
            heavy.add(node)
    return heavy


def has_late_lengths(graph: Graph, node: Node, heavy: set[Node]) -> bool:
    """Whether a node uses a length that a heavy value or a loop decides, which is unknown when a batch is packed."""
    if not graph.computed_symbols:
        return False
    used = graph.computed_symbols & {symbol.name for dim in node.symbolic for symbol in dims.variables(dim)}
    return any(name not in graph.lengths or graph.lengths[name] in heavy for name in used)


def inputs_behind(*nodes: Node) -> frozenset[Node]:
    return frozenset(node for node in post_order(nodes, lambda each: each.args) if node.op is Op.INPUT)


@dataclass(frozen=True)
class _Terms:
    """Scores are `low` to `high`, which are tables, plus or minus the sum of the weighted `bounded` values."""

    low: Node
    high: Node
    bounded: Mapping[Node, float] = field(default_factory=dict)  # Each with its weight.


def _never_holds(condition: Node) -> bool:
    """Attention ops test their bias for -inf, which it may be unable to reach."""
    is_test = condition.op is Op.EQ and scalar(condition.args[1]) == -math.inf
    return is_test and magnitude(condition.args[0]) < math.inf


class Mask:
    """Of one attention, whose scores have the factors `batch`, their queries and their keys.

    `lengths` are the attention's own, if it has them. They hide keys too.
    """

    def __init__(self, scores: Node, batch: Dim, heavy: set[Node], lengths: Node | None = None) -> None:
        self._heavy, self._new, rank = heavy, Maker(scores), len(scores.shape)
        self._zero = self._new.constant(np.zeros((1, 1, 1)), FLOAT32)
        queries, keys = scores.shape[-2:]
        self.layout: Layout = (
            None if batch == 1 else Factor(0, batch, scores.shape[0] // batch),
            None if queries == 1 else Factor(rank - 2, queries),
            Factor(rank - 1, keys),
        )
        self._split: Callable[[Node, Layout, int], _Terms] = cache(self._make_terms)
        self._bias = self._split(scores, self.layout, 0)
        self._terms = self._within(lengths) if lengths else self._bias
        self.inputs = inputs_behind(self._terms.high) if self._terms.high.shape[KEY] != 1 else frozenset()

    def visible(self) -> Node:
        """[batch, key]: whether any query sees a key."""
        new, high = self._new, self._terms.high
        best = new.reshape(new(Op.REDUCE, high, combine=Op.MAX, axes=(QUERY,)), high.shape[BATCH], high.shape[KEY])
        return new(Op.NOT, new(Op.LE, best, new.constant(HIDDEN, FLOAT32)))

    def leaks(self, live: Node, of_queries: bool) -> Node:
        """[batch, 1]: whether a key that is not `live` may get a weight, as in a row that is all masked.

        With `of_queries`, only the queries that are `live` count.
        """
        new, (batch, length) = self._new, live.shape
        keys = new.reshape(live, batch, 1, length)
        dead = new(Op.WHERE, keys, new.constant(-math.inf, FLOAT32), self._terms.high)
        worst, best = (new(Op.REDUCE, x, combine=Op.MAX, axes=(KEY,)) for x in (dead, self._terms.low))
        leaks = new(Op.NOT, new(Op.LT, worst, new(Op.SUB, best, new.constant(self._margin, FLOAT32))))
        if of_queries:
            leaks = new(Op.AND, leaks, new.reshape(live, batch, length, 1))
        return new.reshape(new(Op.REDUCE, leaks, combine=Op.MAX, axes=(QUERY,)), batch, 1)

    @property
    def can_hide(self) -> bool:
        """Whether the mask can be low enough to outweigh any score."""
        return self._depth > self._margin

    @property
    def is_given(self) -> bool:
        """Whether the caller feeds the bias itself, so that only a run can tell how low it is."""
        return any(kind(x.dtype) in "fs" for x in self.inputs) and self._largest_constant < -HIDDEN

    @cached_property
    def _largest_constant(self) -> float:
        behind = post_order([self._bias.high], lambda x: x.args)
        if any(x.op is Op.LOG for x in behind):
            return math.inf
        floats = (x.attrs["value"] for x in behind if x.op is Op.CONSTANT and kind(x.dtype) in "fs")
        return max((float(np.abs(value).max(initial=0)) for value in floats), default=0)

    @property
    def _depth(self) -> float:
        has_only_lengths = not inputs_behind(self._bias.high)
        return math.inf if self.is_given or has_only_lengths else self._largest_constant

    @cached_property
    def _margin(self) -> float:
        """By how much one bias must be below another, for its key to get no weight whatever the two scores."""
        if self._depth > _LEAST_DEEP:
            return _LEAST_DEEP
        bound = sum(weight * score_bound(node) for node, weight in self._terms.bounded.items())
        return 2 * bound + _UNDERFLOW + self._depth * _ROUNDING

    def _within(self, lengths: Node) -> _Terms:
        new, keys = self._new, self.layout[KEY]
        assert keys
        table, hidden = tabled(lengths, self.layout[:KEY]), new.constant(-math.inf, FLOAT32)

        def cut(bias: Node, over_heads: Op) -> Node:
            length = new(Op.REDUCE, table, combine=over_heads, axes=(KEY,))
            return new(Op.WHERE, new(Op.LT, new(Op.IOTA, size=keys.extent), length), bias, hidden)

        return replace(self._bias, low=cut(self._bias.low, Op.MIN), high=cut(self._bias.high, Op.MAX))

    def _make_terms(self, node: Node, layout: Layout, depth: int) -> _Terms:
        is_heavy = node in self._heavy
        if not is_heavy and magnitude(node) < -HIDDEN:  # Such as a table of relative positions.
            return _Terms(self._zero, self._zero, {node: 1})
        layouts = operand_layouts(node, layout) if depth < DEEPEST else None
        if layouts and (terms := self._of_operands(node, layouts, depth + 1)):
            return terms
        if is_heavy:
            return _Terms(self._zero, self._zero, {node: 1})
        table = self._new.cast(tabled(node, layout), FLOAT32)
        return _Terms(folded(table, Op.MIN), folded(table, Op.MAX))

    def _of_operands(self, node: Node, layouts: list[Layout], depth: int) -> _Terms | None:
        new, is_heavy = self._new, node in self._heavy

        def terms(position: int) -> _Terms:
            return self._split(node.args[position], layouts[position], depth)

        match node.op:
            case Op.RESHAPE | Op.BROADCAST:
                return terms(0)
            case Op.CAST if is_heavy and kind(node.args[0].dtype) in "fs":
                x = terms(0)
                low, high = (new.cast(new.cast(end, node.dtype), FLOAT32) for end in (x.low, x.high))
                return _Terms(low, high, x.bounded)
            case Op.ADD | Op.MAX:
                return self._joined(node.op, terms(0), terms(1))
            case Op.SUB:
                return self._joined(Op.ADD, terms(0), self._scaled(terms(1), -1))
            case Op.MUL | Op.DIV if is_heavy and 0 < abs(number := scalar(node.args[1]) or 0) < math.inf:
                return self._scaled(terms(0), number if node.op is Op.MUL else 1 / number)
            case Op.WHERE if _never_holds(node.args[0]):
                return terms(2)
            case Op.WHERE if node.args[0] not in self._heavy:
                condition = tabled(node.args[0], layouts[0])
                if condition.shape[-1] == 1:
                    return self._joined(Op.WHERE, terms(1), terms(2), folded(condition, Op.MAX))
        return None

    def _joined(self, op: Op, a: _Terms, b: _Terms, *condition: Node) -> _Terms:
        def join(x: Node, y: Node) -> Node:
            if op is Op.ADD and self._zero in (x, y):
                return y if x is self._zero else x
            return self._new(op, *condition, x, y)

        bounded = {x: a.bounded.get(x, 0) + b.bounded.get(x, 0) for x in (*a.bounded, *b.bounded)}
        return _Terms(join(a.low, b.low), join(a.high, b.high), bounded)

    def _scaled(self, terms: _Terms, factor: float) -> _Terms:
        def scale(x: Node) -> Node:
            return x if x is self._zero else self._new(Op.MUL, x, self._new.constant(factor, FLOAT32))

        low, high = (terms.low, terms.high) if factor > 0 else (terms.high, terms.low)
        return _Terms(scale(low), scale(high), {x: weight * abs(factor) for x, weight in terms.bounded.items()})
