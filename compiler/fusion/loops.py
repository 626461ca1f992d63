"""Gives loops their memory and their order.

Each carried value has a cell. Before the loop, a copy of the initial value fills it. An iteration starts by copying the
cells out and ends by copying the successors in, so values may trade places freely. `final` copies a cell out once more.
A cell holds its value's elements in order, whatever the shape is at the time. A value whose shape changes may be
large, so its readers take it straight from its cell where fusion allows that.
"""

from collections.abc import Iterator
from dataclasses import replace

from graphkiln.compiler.passes.rewrite import copied, rewrite
from graphkiln.ir.graph import Graph, Node, loop_number, make
from graphkiln.ir.ops import Op


def add_copies(graph: Graph) -> Graph:
    """Adds the copies that loops need. A scatter overwrites its data, so it too gets a copy that nothing else reads."""
    in_place = {
        (loop_number(carried), carried.attrs["slot"])
        for loop in graph.nodes
        if loop.op is Op.LOOP
        for carried, following in pairs(loop)
        if _only_scattered_into(graph, loop, carried, following)
    }

    appended = {
        (loop_number(carried), carried.attrs["slot"])
        for loop in graph.nodes
        if loop.op is Op.LOOP
        for carried, following in pairs(loop)
        if _only_appended_to(graph, loop, carried, following)
    }

    def successor(carried: Node, following: Node) -> Node:
        if (loop_number(carried), carried.attrs["slot"]) in appended:
            return _append(carried, following)
        if (loop_number(carried), carried.attrs["slot"]) in in_place:
            return replace(following, args=(carried.args[0], *following.args[1:]))
        return copied(following, carried.origin)

    def rule(node: Node) -> Node | None:
        match node.op:
            case Op.SCATTER | Op.CARRIED if not node.args[0].attrs.get("in_place"):
                return replace(node, args=(copied(node.args[0], node.origin), *node.args[1:]))
            case Op.LOOP:
                return replace(node, args=tuple(x for now, then in pairs(node) for x in (now, successor(now, then))))
            case Op.FINAL:
                return replace(node, args=(node.args[0], node.args[1].args[0]))
        return None

    return rewrite(graph, rule)


def pairs(loop: Node) -> Iterator[tuple[Node, Node]]:
    """Each carried value, and its successor."""
    return zip(loop.args[::2], loop.args[1::2], strict=True)


def _only_scattered_into(graph: Graph, loop: Node, carried: Node, following: Node) -> bool:
    readers = [user for user in graph.users[carried] if user.op is not Op.FINAL]
    private = set(readers) == {following, loop} and graph.users[following] == [loop] and following not in graph.results
    once = loop.args.count(carried) == loop.args.count(following) == following.args.count(carried) == 1
    return following.op is Op.SCATTER and following.args[0] is carried and private and once


def _only_appended_to(graph: Graph, loop: Node, carried: Node, following: Node) -> bool:
    """Whether the successor's elements start with the carried value's, so that those can stay where they are."""
    if following.op is not Op.CONCAT or following.args[:-1] != (carried,) or "lengths" not in carried.attrs:
        return False
    return graph.users[following] == [loop] and all(n == 1 for n in carried.shape[: following.attrs["axis"]])


def _append(carried: Node, concat: Node) -> Node:
    """A scatter into the cell, past what it holds."""
    added, axis = concat.args[1], concat.attrs["axis"]
    places = make(Op.ADD, make(Op.IOTA, size=added.shape[axis]), make(Op.DIM, size=carried.shape[axis]))
    return replace(concat, op=Op.SCATTER, args=(carried.args[0], added, places))


def resized_cells(graph: Graph) -> set[Node]:
    """After `add_copies`: the copies of the initial values whose shapes the loop changes."""
    return {node.args[0] for node in graph.nodes if node.op is Op.CARRIED and "lengths" in node.attrs}


def cells(graph: Graph) -> dict[Node, Node]:
    """After `add_copies`: for each successor, the copy of the initial value whose buffer it overwrites."""
    return {then: now.args[0] for loop in graph.nodes if loop.op is Op.LOOP for now, then in pairs(loop)}


def in_step_order(graph: Graph) -> Iterator[Node]:
    """The nodes, with the copies into cells right before a loop and at the end of its body, wherever they vary."""
    loops = {loop_number(node): node for node in graph.nodes if node.op is Op.LOOP}
    moved = {node for pair in cells(graph).items() for node in pair}
    for node in graph.nodes:
        if node.op is Op.CARRIED and (loop := loops.pop(loop_number(node), None)):
            yield from (carried.args[0] for carried, _ in pairs(loop))
        if node.op is Op.LOOP:
            yield from node.args[1::2]
        if node not in moved:
            yield node
