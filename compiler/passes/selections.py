"""Selections: nodes whose every element is a copy of one of their operands'. A rising function commutes with them."""

from collections.abc import Callable, Sequence

from graphkiln.compiler.passes.parts import Maker
from graphkiln.ir.graph import Node, post_order
from graphkiln.ir.ops import VIEWS, Op


def _choices(node: Node) -> Sequence[Node]:
    if node.op in VIEWS or node.op in (Op.CONCAT, Op.EITHER, Op.MIN, Op.MAX):
        return node.args
    if node.op is Op.REDUCE and node.attrs["combine"] in (Op.MIN, Op.MAX):
        return node.args
    return node.args[:1] if node.op is Op.GATHER else node.args[1:] if node.op is Op.WHERE else ()


def sources(root: Node) -> list[Node]:
    """What `root` is selected from, or `root` itself."""
    return [node for node in post_order([root], _choices) if not _choices(node)]


def select_again(root: Node, replace: Callable[[Node], Node | None]) -> Node | None:
    """Makes the selections that lead to `root` from other sources, if `replace` has one for each."""
    done: dict[Node, Node] = {}
    for node in post_order([root], _choices):
        if choices := _choices(node):
            done[node] = Maker(node)(node.op, *(done[a] if a in choices else a for a in node.args), **node.attrs)
        elif replacement := replace(node):
            done[node] = replacement
        else:
            return None
    return done[root]
