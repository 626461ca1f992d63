"""Gives matrix products the shapes that their kernels are good at."""

from graphkiln.compiler.passes.quantized import has_integer_weights
from graphkiln.compiler.passes.rewrite import Rules, reshaped, rewrite
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op

rules = Rules()


def reshape_work(graph: Graph) -> Graph:
    return rewrite(graph, rules)


@rules.on(Op.MATMUL)
def widen_bytes_that_cannot_be_packed(node: Node) -> Node | None:
    """To float32, if no partial sum can be too large for that to be exact."""
    b, origin = node.args[1], node.origin
    if "sums" not in node.attrs or (b.op is Op.CONSTANT and len(b.shape) == 2 and b.size != 0):
        return None
    dtype = FLOAT32 if dims.at_most(b.shape[-2] * 255 * 128, 2**24) else node.dtype
    product = make(Op.MATMUL, *(make(Op.CAST, x, dtype=dtype, origin=origin) for x in node.args), origin=origin)
    return make(Op.CAST, rules(product), dtype=node.dtype, origin=origin)


@rules.on(Op.MATMUL)
def reduce_instead_of_matvec(node: Node) -> Node | None:
    """A product with one column, or with one row and no packed weights, reads each element once: tiles gain nothing."""
    (a, b), origin = node.args, node.origin
    if has_integer_weights(node):
        return None
    a = reshaped(a, (*a.shape[:-1], b.shape[-2]), origin)  # The two depths may have different names.
    if b.shape[-1] == 1:
        terms, axis = make(Op.MUL, a, reshaped(b, (*b.shape[:-2], 1, b.shape[-2]), origin), origin=origin), -1
    elif a.shape[-2] == 1 and b.op is not Op.CONSTANT:
        terms, axis = make(Op.MUL, reshaped(a, (*a.shape[:-2], a.shape[-1], 1), origin), b, origin=origin), -2
    else:
        return None
    return make(Op.REDUCE, terms, combine=Op.ADD, axes=(len(terms.shape) + axis,), origin=origin)


@rules.on(Op.MATMUL)
def merge_batch_into_rows(node: Node) -> Node | None:
    """A stack of matrices times one matrix is one tall product."""
    (a, b), origin = node.args, node.origin
    if len(a.shape) == 2 or len(b.shape) > 2:
        return None
    rows = reshaped(a, (dims.product(a.shape[:-1]), a.shape[-1]), origin)
    return reshaped(make(Op.MATMUL, rows, b, **node.attrs, origin=origin), node.shape, origin)
