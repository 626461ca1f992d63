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
_WEAKEST_INPUT = 1 / 16  # Of the size of one input's weights, against that of all.
_FRACTION_BITS = 8  # Multiples of so coarse a fraction count as whole.


def dense_weights(graph: Graph) -> frozenset[Node]:
    """None of their products leads to a length or an index."""
    products = [node for node in graph.nodes if node.op in (Op.MATMUL, Op.CONV) and node.args[1].op is Op.CONSTANT]
    exact = behind_decisions(graph)
    weights = {node.args[1] for node in products} - {node.args[1] for node in products if node in exact}
    large = (node for node in weights if node.dtype == FLOAT32 and node.attrs["value"].size >= _LEAST_SIZE)
    return frozenset(node for node in large if is_dense(node.attrs["value"]))


@np.errstate(all="ignore")
def is_dense(weights: Array) -> bool:
    """The last axis has the columns. A column of zeros does no harm, since its scale is 0."""
    matrix = weights.reshape(-1, weights.shape[-1])
    some = matrix[:: max(len(matrix) // 16, 1)] * 2**_FRACTION_BITS
    used = matrix.any(0)
    if not used.any() or (some == np.rint(some)).all(0)[used].any():
        return False
    squares = np.square(matrix if used.all() else matrix[:, used])
    sizes = squares.mean(0)
    if not ((sizes > _SAFE**-2) & (sizes < _SAFE**2)).all():
        return False
    squares /= sizes
    sparse = (squares < _SLIGHT**2).sum(0, np.int32).max() > _MOST_SLIGHT * len(matrix)
    return bool(not sparse and squares.mean(1).min() >= _WEAKEST_INPUT**2)
