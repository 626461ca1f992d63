"""The engine of the graph passes: one sweep, operands first. What no result needs falls away, so this is DCE too."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from graphkiln.ir.dims import Shape
from graphkiln.ir.dtypes import Array, DType, Scalar
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op

Rule = Callable[[Node], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offers each node, on its rewritten operands, to `rule`. A replacement must have the same dtype and shape."""
    return rewrite_knowing(graph, lambda node, _: rule(node))


def rewrite_knowing(graph: Graph, rule: Callable[[Node, Node], Node | None]) -> Graph:
    """The rule also gets the node as it is in `graph`, by which it can look up what was found there."""
    new: dict[Node, Node] = {}
    # A replacement is let go after its last reader, so that a chain of folded weights is never all in memory.
    last_reader: dict[Node, Node | None] = {arg: node for node in graph.nodes for arg in node.args}
    last_reader |= dict.fromkeys((*graph.results, *graph.updates))
    surviving: WeakValueDictionary[Node, Node] = WeakValueDictionary()
    named = set(graph.names.values())
    for node in graph.nodes:
        args = tuple([new[arg] for arg in node.args])
        current = node if args == node.args else node.with_args(args)
        new[node] = result = rule(current, node) or current
        assert (result.dtype, result.shape) == (node.dtype, node.shape), f"a rule turned {node} into {result}"
        if node in named:
            surviving[node] = result
        for arg in node.args:
            if last_reader[arg] is node:
                new.pop(arg, None)
    return replace(
        graph,
        outputs={name: new[node] for name, node in graph.outputs.items()},
        updates={new[old] if new[old].op is Op.STATE else old: new[value] for old, value in graph.updates.items()},
        names={name: found for name, node in graph.names.items() if (found := surviving.get(node))},
        assumed=graph.guards,
        lengths={name: new[node] for name, node in graph.lengths.items()},
    )


class Rules:
    """A table of rules by op. As a rule itself, it applies them to a node until none matches."""

    def __init__(self) -> None:
        self._by_op: dict[Op, list[Rule]] = defaultdict(list)

    def on(self, *ops: Op) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in ops:
                self._by_op[op].append(rule)
            return rule

        return register

    def __call__(self, node: Node) -> Node:
        while better := next(filter(None, (rule(node) for rule in self._by_op[node.op])), None):
            node = better
        return node


def scalar(node: Node) -> Scalar | None:
    """The value of a constant with one element."""
    return node.attrs["value"].item() if node.op is Op.CONSTANT and node.size == 1 else None


def behind(node: Node, skipped: Callable[[Node], bool]) -> Node:
    """Follows first operands, up to the first node that is not `skipped`."""
    while skipped(node):
        node = node.args[0]
    return node


def known(node: Node) -> Array | None:
    """The value of a constant, in a branch or not."""
    while node.op is Op.WHEN:
        (node,) = node.args
    return node.attrs["value"] if node.op is Op.CONSTANT else None


def zero(dtype: DType) -> Node:
    return make(Op.CONSTANT, value=np.zeros((), dtype))


def reshaped(x: Node, shape: Shape, origin: str) -> Node:
    if x.op is Op.RESHAPE:
        (x,) = x.args
    return x if x.shape == shape else make(Op.RESHAPE, x, shape=shape, origin=origin)


def stretched(x: Node, like: Node) -> Node:
    return x if x.shape == like.shape else make(Op.BROADCAST, x, shape=like.shape, origin=like.origin)


def copied(x: Node, origin: str) -> Node:
    """The same value, as a node that can have a buffer of its own."""
    return make(Op.BROADCAST, x, shape=x.shape, origin=origin)
