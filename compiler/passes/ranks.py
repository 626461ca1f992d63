"""A sort of which only a slice is read finds only those ranks."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite_knowing
from graphkiln.ir import dims
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import SORTS, Op


def sort_only_what_is_read(graph: Graph) -> Graph:
    if not any(node.op in SORTS for node in graph.nodes):
        return graph
    private: set[Node] = set()  # Sorts, and the slices and gathers by them, that have one reader.

    def rule(node: Node, original: Node) -> Node:
        if node.op is Op.SLICE and node.args[0] in private:
            node = _narrowed(node, node.args[0], private) or node
            derived = True
        else:
            derived = node.op in SORTS or (node.op is Op.GATHER and not private.isdisjoint(node.args[1:]))
        if derived and original in graph.read_once:
            private.add(node)
        return node

    return rewrite_knowing(graph, rule)


def _narrowed(cut: Node, source: Node, private: set[Node]) -> Node | None:
    new, starts, steps = Maker(cut), list(cut.attrs["starts"]), cut.attrs["steps"]
    if source.op is Op.SLICE:
        pairs = list(zip(source.attrs["starts"], source.attrs["steps"], starts, steps, strict=True))
        attrs = {"starts": tuple(a + s * b for a, s, b, _ in pairs), "steps": tuple(s * t for _, s, _, t in pairs)}
        both = new(Op.SLICE, *source.args, **attrs, shape=cut.shape)
        return (_narrowed(both, both.args[0], private) if both.op is Op.SLICE else None) or both
    if source.op is Op.GATHER and len(source.args) - 1 == len(source.args[0].shape):
        indices = (_same_cut(cut, source, index, private) for index in source.args[1:])
        return new(Op.GATHER, source.args[0], *indices, **source.attrs)
    if source.op not in SORTS or abs(steps[source.attrs["axis"]]) != 1:
        return None
    axis = source.attrs["axis"]
    step, size = steps[axis], cut.shape[axis]
    low = (starts[axis] if step > 0 else starts[axis] - size + 1) * dims.minimum(size, 1)
    part = new(source.op, *source.args, **{**source.attrs, "start": source.attrs.get("start", 0) + low, "size": size})
    private.add(part)
    starts[axis] = 0 if step > 0 else size - 1
    return new(Op.SLICE, part, **{**cut.attrs, "starts": tuple(starts)})


def _same_cut(cut: Node, gather: Node, index: Node, private: set[Node]) -> Node:
    """The slice of a gather's result, of one of its indices."""
    new = Maker(cut)
    own = new(Op.SLICE, new(Op.BROADCAST, index, shape=gather.shape), **cut.attrs)
    direct = own.op is Op.SLICE and own.args == (index,)
    return (_narrowed(own, index, private) if direct and index in private else None) or own
