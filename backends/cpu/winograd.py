"""Winograd's (Toom-Cook) convolution: `m` outputs of `r` taps from `m + r - 1` products instead of `m * r`.

The inputs and the taps are each transformed to that many points, multiplied point by point, and transformed back.
The points are 0, pairs `p` and `-p`, and infinity, in that order. A pair shares its even and odd halves, which halves
the transforms' work.
"""

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from graphkiln.ir.dtypes import Array, DType, kind

# By the number of points: the `p` that gave the least rounding error in a search over sixteenths.
PAIRS = {4: (1.0,), 6: (0.625, 1.5625), 8: (0.5, 1.0, 2.0), 10: (0.4375, 0.8125, 1.25, 2.375)}
# Bytes are convolved exactly. Their points are whole, and their transformed taps are multiplied up to be so too.
# At infinity they are whole already. There the products are multiplied up instead, since the taps must fit int16.
WHOLE_PAIRS = {4: (1.0,), 6: (1.0, 2.0)}
DENOMINATORS = {4: 2, 6: 24}


def pairs_for(points: int, dtype: DType) -> tuple[float, ...]:
    return (PAIRS if kind(dtype) == "f" else WHOLE_PAIRS)[points]


def exact_division(points: int, axes: int) -> tuple[int, int]:
    """A factor, and then a shift to the right, that take the denominators out of an int32 sum.

    The factor is the inverse of their odd part modulo 2**32, so the sum may have wrapped. The shift needs free bits.
    """
    denominator = DENOMINATORS[points] ** axes
    shift = (denominator & -denominator).bit_length() - 1
    return (pow(denominator >> shift, -1, 2**32) + 2**31) % 2**32 - 2**31, shift


def even_polynomial(pairs: tuple[float, ...]) -> list[float]:
    """The product of `x**2 - p**2` over the pairs, as coefficients of 1, x**2, x**4 and so on."""
    return [float(c) for c in polyfromroots([p * p for p in pairs])]


def tap_transform(points: int, taps: int, dtype: DType) -> Array:
    """[points, taps], in float64. It holds the divisions that the other two transforms leave out."""
    finite = np.array([0, *(sign * p for p in pairs_for(points, dtype) for sign in (1, -1))])
    scales = np.prod(finite[:, None] - finite + np.eye(len(finite)), axis=1)
    matrix = np.vstack([finite[:, None] ** np.arange(taps) / scales[:, None], np.eye(taps)[-1]])
    if kind(dtype) != "f":
        matrix[:-1] = np.rint(matrix[:-1] * DENOMINATORS[points])
    return matrix
