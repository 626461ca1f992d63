"""Lets a micro-kernel that adds products of bytes in 16 bits give exact sums, whatever the activations.

Trained weights are mostly small, so few neighbours among them could ever saturate. Those few are set to zero in their
word, and become *outliers*: one more word, which meets the same activations. That is stored as its word's number, an
int32, and then that word for each column of one vector.
"""

import numpy as np

from graphkiln.ir.dtypes import INT8, INT32, Array
from graphkiln.ir.quantized import overflows_16_bits


def take_outliers(words: Array, run: int) -> list[Array]:
    """Makes a block of [word, column, 4] safe, in place."""

    def unsafe(runs: Array) -> Array:
        halves = runs.reshape(*runs.shape[:-1], 2, 2).transpose(0, 2, 3, 1, 4)
        return np.flatnonzero(overflows_16_bits(halves.reshape(len(runs), -1, 2 * runs.shape[1])).any(1))

    def moved_out(numbers: Array, mask: list[int]) -> Array:
        taken = words[numbers] * np.array(mask, INT8)
        words[numbers] -= taken
        return np.hstack([numbers.astype(INT32)[:, None].view(INT8), taken.reshape(len(numbers), words[0].size)])

    outliers = [moved_out(unsafe(words[:, None]), [0, 1, 0, 1])]  # One product alone always fits.
    if run == 2:
        outliers.append(moved_out(2 * unsafe(words.reshape(-1, 2, *words.shape[1:])), [1, 1, 1, 1]))
    return outliers
