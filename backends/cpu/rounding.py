"""Rounds floats to integers under a scale, so that no sum of their products can overflow.

A block's scale keeps its codes within their type. For int16 it also keeps their Euclidean norm at `MAX_NORM`, and then
by Cauchy-Schwarz a dot product is under 2**31. Sums that wrap on the way do no harm.
"""

import numpy as np

from graphkiln.ir.dtypes import FLOAT32, Array, DType

MAX_NORM = 46300  # Rounding adds up to sqrt(depth) / 2, and this leaves room for a depth of 4,096.


def round_columns(block: Array, dtype: DType) -> tuple[Array, Array]:
    """The codes of [..., depth, columns], and a scale for each column. A NaN or an infinity shows in the scale."""
    with np.errstate(all="ignore"):
        norm = np.sqrt(np.square(block, dtype=np.float64).sum(-2, keepdims=True))
        scale = np.maximum(abs(block).max(-2, keepdims=True) / np.iinfo(dtype).max, norm / MAX_NORM).astype(FLOAT32)
        usable = np.isfinite(scale) & (scale >= np.finfo(FLOAT32).tiny)
        return np.where(usable, np.rint(block / scale), 0).astype(dtype), scale
