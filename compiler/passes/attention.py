"""Recognises `softmax(scores) @ values`, by structure, so it works for every front end.

Only that pair becomes an attention node. The product and the masks behind the scores stay ordinary nodes, and fusion
puts them in the same kernel, whatever pointwise ops they are.
"""

from dataclasses import replace

from graphkiln.compiler.passes.halves import attention_half, unrounded
from graphkiln.compiler.passes.rewrite import reshaped, rewrite, rewrite_knowing, scalar
from graphkiln.ir.dtypes import kind
from graphkiln.ir.graph import Graph, Node, make, post_order
from graphkiln.ir.ops import POINTWISE, Op


def find_attention(graph: Graph, halves: bool = False, disabled: bool = False) -> Graph:
    """With `halves`, also where a float16 or bfloat16 model rounds the weights between the two."""
    if disabled:
        return graph
    graph = unmerge_heads(graph)
    found = {node: match for node in graph.nodes if (match := _match(graph, node, halves))}
    products = {product for scores, _ in found.values() for product in _products_behind(scores, graph.read_once)}

    new: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if original in found:
            scores, zero_rows = found[original]
            node = make(Op.ATTENTION, new[scores], node.args[1], zero_rows=zero_rows, origin=node.origin)
        elif original in products:
            node = _scale_afterwards(node)
        return new.setdefault(original, node)

    return rewrite_knowing(graph, rule)


def unmerge_heads(graph: Graph) -> Graph:
    """A model may reshape a softmax for a product of three axes. The values and the result are reshaped instead."""

    def rule(node: Node) -> Node | None:
        match node:
            case Node(Op.MATMUL, (Node(Op.RESHAPE, (weights,)) as merged, values)) if _softmax_operand(weights):
                if weights.shape[-2:] == merged.shape[-2:] and values.shape[:-2] == merged.shape[:-2]:
                    values = reshaped(values, (*weights.shape[:-2], *values.shape[-2:]), node.origin)
                    product = make(Op.MATMUL, weights, values, **node.attrs, origin=node.origin)
                    return reshaped(product, node.shape, node.origin)
        return None

    return rewrite(graph, rule) if any(map(rule, graph.nodes)) else graph


def attention_scores(graph: Graph) -> dict[Node, Node]:
    """The scores of each attention node, and of each product that `find_attention` would make one."""
    found = {}
    for node in graph.nodes:
        if node.op is Op.ATTENTION:
            found[node] = node.args[0]
        elif match := _match(graph, node, halves=True):
            found[node] = match[0]
    return found


def first_softmax(graph: Graph) -> Node | None:
    return next((node for node in graph.nodes if _softmax_operand(node)), None)


def _match(graph: Graph, node: Node, halves: bool) -> tuple[Node, str] | None:
    """The scores, and what becomes of rows of NaN."""
    if node.op is not Op.MATMUL or node.args[0] not in graph.read_once or node.shape[:-1] != node.args[0].shape[:-1]:
        return None
    rounds = halves and attention_half(graph, node, node.args) is not None

    def plain(x: Node) -> Node:
        return unrounded(x) if rounds else x

    match plain(node.args[0]):
        case Node(Op.WHERE, (Node(Op.NE, (a, b)), zero, x)) if plain(a) is plain(b) is plain(x) and scalar(zero) == 0:
            scores, zero_rows = _softmax_operand(plain(x)), "all"
        case weights:
            scores, zero_rows = _softmax_operand(weights), "none"
    return (scores, zero_rows) if scores and scores.shape == node.args[0].shape else None


def _softmax_operand(node: Node) -> Node | None:
    match node:
        case Node(Op.DIV, (Node(Op.EXP, (Node(Op.SUB, (x, peak)),)) as powers, total)):
            return x if _folds_last_axis(peak, Op.MAX, x) and _folds_last_axis(total, Op.ADD, powers) else None
    return None


def _folds_last_axis(node: Node, combine: Op, operand: Node) -> bool:
    wanted = {"combine": combine, "axes": (len(operand.shape) - 1,)}
    return node.op is Op.REDUCE and node.args == (operand,) and node.attrs == wanted


def _products_behind(scores: Node, private: frozenset[Node]) -> list[Node]:
    def operands(node: Node) -> list[Node]:
        return [arg for arg in node.args if arg in private] if node.op in POINTWISE or node.op is Op.RESHAPE else []

    return [node for node in post_order([scores], operands) if node.op is Op.MATMUL and kind(node.dtype) == "f"]


def _scale_afterwards(product: Node) -> Node:
    """`(q * c) @ k` becomes `(q @ k) * c`, so that the kernel reads `q` and `k` where they already are."""
    args, factors = zip(*map(_unscaled, product.args), strict=True)
    result = replace(product, args=args)
    for factor in filter(None, factors):
        result = make(factor.op, result, factor.args[1], origin=factor.origin)
    return result


def _unscaled(node: Node) -> tuple[Node, Node | None]:
    """An operand without its constant factor, and the node that applied the factor."""
    moderate = 1e-6, 1e6  # Any other factor may be what keeps the product in range.
    match node:
        case Node(Op.MUL | Op.DIV, (x, c)) if not c.shape and moderate[0] < abs(scalar(c) or 0) < moderate[1]:
            return x, node
    return node, None
