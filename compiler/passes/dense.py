"""Finds the weights whose products may have an error that is relative to the operands' norms, and not to each term.

For the weights of a trained layer the two are the same. For a filter bank or a selection, an output may be far smaller
than the inputs that it ignores. A table of whole numbers gives exact sums, which should stay exact.
"""

import numpy as np

from graphkiln.compiler.passes.rounding import behind_decisions
from graphkiln.ir.dtypes import FLOAT32, Array
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op

_LEAST_SIZE = 1 << 15  # A smaller product has nothing to gain.
_SAFE = 1e10  # Within this factor of 1, a column's size leaves its scale and its products in range.
_SLIGHT, _MOST_SLIGHT = 1 / 32, 1 / 4  # A weight under the first, against its column's size, and the share of those.
_WEAKEST_INPUT = 1 / 4  # Of one input's weights, against all. If that input is huge, the error grows by the inverse.
_FRACTION_BITS = 8  # Multiples of so coarse a fraction count as whole.
_ROWS_AT_ONCE = 64  # They stay in the cache, and a count of them fits a byte.


def dense_weights(graph: Graph) -> frozenset[Node]:
    """None of their products leads to a length or an index."""
    products = [node for node in graph.nodes if node.op in (Op.MATMUL, Op.CONV) and node.args[1].op is Op.CONSTANT]
    exact = behind_decisions(graph)
    verdicts: dict[Node, bool] = {}
    for node in products:
        weights = node.args[1]
        verdicts[weights] = verdicts.get(weights, True) and node not in exact and _has_dense_weights(node)
    return frozenset(weights for weights, dense in verdicts.items() if dense)


def _has_dense_weights(product: Node) -> bool:
    """A conv sums over all its taps, but each matrix of a stack gives results of its own."""
    weights = product.args[1].attrs["value"]
    if weights.dtype != FLOAT32 or weights.size < _LEAST_SIZE or product.attrs.get("rounding"):
        return False
    if product.op is Op.CONV:
        return is_dense(weights)
    return all(is_dense(weights[index]) for index in np.ndindex(weights.shape[:-2]))


@np.errstate(all="ignore")
def is_dense(weights: Array) -> bool:
    """The last axis has the columns. A column of zeros does no harm, since its scale is 0."""
    matrix = weights.reshape(-1, weights.shape[-1])
    sizes = np.einsum("kn,kn->n", matrix, matrix) / len(matrix)
    used = sizes != 0
    if not used.any() or matrix[:, ~used].any() or not ((sizes > _SAFE**-2) & (sizes < _SAFE**2))[used].all():
        return False
    some = matrix[:: max(len(matrix) // 16, 1)] * 2**_FRACTION_BITS
    if (some == np.rint(some)).all(0)[used].any():
        return False
    shares, slight = np.where(used, 1 / sizes / int(used.sum()), 0), np.zeros(len(sizes), np.int64)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        squares = np.square(matrix[start : start + _ROWS_AT_ONCE])
        if (squares @ shares).min() < _WEAKEST_INPUT**2:
            return False
        slight += (squares < sizes * _SLIGHT**2).view(np.uint8).sum(0, np.uint8)
    return bool(slight.max() <= _MOST_SLIGHT * len(matrix))
