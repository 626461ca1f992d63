"""Rounds floats to integers under a scale, so that no sum of their products can overflow.

A block's scale keeps its codes within their type. For int16 it also keeps their Euclidean norm at `MAX_NORM`, and then
by Cauchy-Schwarz a dot product is under 2**31. Sums that wrap on the way do no harm.
"""

import numpy as np

from graphkiln.ir.dtypes import FLOAT32, Array, DType

MAX_NORM = 46300  # Rounding adds up to sqrt(depth) / 2, and this leaves room for a depth of 4,096.
MAX_PAIRED_CODE = 2**14 - 1  # The sum of two fits int16.
# Both operands of a paired product of floats take these signs in turn along the depth, which changes no term. But the
# products within the pairs then alternate, so where neighbours are alike they cancel, and the sums stay small.
PAIRED_SIGNS = 1, 1, -1, -1


def round_columns(block: Array, dtype: DType, paired: bool = False) -> tuple[Array, Array]:
    """The codes of [..., depth, columns], and a scale for each column. A NaN or an infinity shows in the scale."""
    with np.errstate(all="ignore"):
        norm = np.sqrt(np.square(block, dtype=np.float64).sum(-2, keepdims=True))
        largest = MAX_PAIRED_CODE if paired else np.iinfo(dtype).max
        scale = np.maximum(abs(block).max(-2, keepdims=True) / largest, norm / MAX_NORM).astype(FLOAT32)
        usable = np.isfinite(scale) & (scale >= np.finfo(FLOAT32).tiny)
        return np.where(usable, np.rint(block / scale), 0).astype(dtype), scale


def balance_columns(block: Array) -> tuple[Array, Array]:
    """[..., depth, columns] over a power of two for each column, which brings its mean square near 1, and those.

    The first has the `PAIRED_SIGNS`.
    """
    with np.errstate(all="ignore"):
        block = np.multiply(block, np.resize(np.array(PAIRED_SIGNS, FLOAT32), (block.shape[-2], 1)), order="C")
        mean_square = np.einsum("...kn,...kn->...n", block, block)[..., None, :] / block.shape[-2]
        scale = np.exp2(np.rint(np.log2(mean_square) / 2))
        block *= np.where(scale >= np.finfo(FLOAT32).tiny, 1 / scale, 0)
        return block, scale


def own_terms(words: Array, dtype: DType) -> Array:
    """Of [..., word, column, value], for a paired product. Integers wrap, as its sums do."""
    paired = words.shape[-3] // 3 * 3
    wide = np.float64 if dtype == FLOAT32 else np.int64
    products = np.multiply(words[..., 0:paired:3, :, :], words[..., 1:paired:3, :, :], dtype=wide)
    terms: Array = (-products.sum((-3, -1))).astype(dtype)
    return terms


def in_pieces(values: Array, dtype: DType, count: int) -> list[Array]:
    """Each is what the ones before it have left over, rounded to `dtype`."""
    pieces, rest = [], values.astype(FLOAT32)
    with np.errstate(all="ignore"):
        for _ in range(count):
            pieces.append(rest.astype(dtype))
            rest = rest - pieces[-1].astype(FLOAT32)
    return pieces
