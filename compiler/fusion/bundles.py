"""Kernels with several results. The results lie end to end in one buffer, a *bundle*, and readers see views of it.

A bundle is an ordinary concat of flattened parts, so a group still has one root, and a step one output. Its parts have
one element for each row, but for the first, which may be the rows themselves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from graphkiln.compiler.fusion.epilogues import Epilogues
from graphkiln.compiler.passes.ranges import opposite_extreme
from graphkiln.compiler.passes.rewrite import reshaped, rewrite_knowing
from graphkiln.ir.dims import Dim
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import ANCHORS, CONTROL, POINTWISE, Op


def bundle_results(graph: Graph) -> tuple[Graph, set[Node]]:
    """Also returns the bundles."""
    plans = {part: parts for parts in (*_rows_and_their_ranges(graph), *_scales_and_zeros(graph)) for part in parts}
    if not plans:
        return graph, set()
    new: dict[Node, Node] = {}
    views: dict[Node, Node] = {}
    bundles: set[Node] = set()

    def rule(node: Node, original: Node) -> Node:
        if original in plans and original not in views:
            bundle = _bundle(_rewritten(plans[original], new))
            bundles.add(bundle)
            views.update(zip(plans[original], _views(bundle, plans[original]), strict=True))
        return new.setdefault(original, views.get(original, node))

    return rewrite_knowing(graph, rule), bundles


def _rows_and_their_ranges(graph: Graph) -> Iterator[tuple[Node, ...]]:
    """The least and the greatest of each row. With them the rows, if a kernel of loops would have to store those."""
    lows = [node for node in graph.nodes if node.op is Op.REDUCE and node.attrs["combine"] is Op.MIN and node.size != 1]
    pairs = [(low, high) for low in lows if (high := opposite_extreme(graph, low))]
    if not pairs:
        return
    results = set(graph.results)
    epilogues = Epilogues(graph, results)
    for node in graph.nodes:
        if node.op in ANCHORS and node not in epilogues.owner:
            epilogues.claim(node)
    for low, high in pairs:
        (x,) = low.args
        long_rows = low.attrs["axes"] == (len(x.shape) - 1,) and isinstance(x.shape[-1], int) and x.shape[-1] > 1
        computed = x.op in POINTWISE and x not in epilogues.owner and x not in results
        plain = not any(user.op in CONTROL or user.op is Op.SCATTER for user in graph.users[x])
        if all(user.op is Op.REDUCE and user.size == 1 for part in (low, high) for user in graph.users[part]):
            yield (x, low, high) if long_rows and computed and plain else (low, high)


def _scales_and_zeros(graph: Graph) -> Iterator[tuple[Node, ...]]:
    """Those of a dynamic quantize, which both follow from the range."""
    for node in graph.nodes:
        match node:
            case Node(Op.QUANTIZE, (Node(Op.NEG, (low,)), scale, Node(Op.CONSTANT))) if not node.shape:
                behind = post_order([scale], lambda each: each.args if each.op in POINTWISE else ())
                if low in behind[:-1]:
                    yield scale, node


def _rewritten(roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
    """Nodes that the sweep has yet to reach, on the operands that it has reached."""
    done: dict[Node, Node] = {}
    for node in post_order(roots, lambda node: () if node in new else node.args):
        args = tuple(done[arg] for arg in node.args if node not in new)
        done[node] = new.get(node) or (replace(node, args=args) if args else node)
    return [done[root] for root in roots]


def _bundle(parts: Sequence[Node]) -> Node:
    """It has the type of its first part, which holds the values of the others."""
    dtype, origin = parts[0].dtype, parts[0].origin
    alike = (x if x.dtype == dtype else make(Op.CAST, x, dtype=dtype, origin=x.origin) for x in parts)
    flat = (make(Op.RESHAPE, x, shape=(x.size,), origin=x.origin) for x in alike)
    return make(Op.CONCAT, *flat, axis=0, origin=origin)


def _views(bundle: Node, parts: Sequence[Node]) -> Iterator[Node]:
    start: Dim = 0
    for part in parts:
        flat = make(Op.SLICE, bundle, starts=(start,), steps=(1,), shape=(part.size,), origin=part.origin)
        view, start = reshaped(flat, part.shape, part.origin), start + part.size
        yield view if view.dtype == part.dtype else make(Op.CAST, view, dtype=part.dtype, origin=part.origin)
