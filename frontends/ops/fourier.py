"""The discrete Fourier transform, as matrix products. A complex number is a last axis of two parts, a real of one."""

import math

import numpy as np

from graphkiln.frontends.ops.arrays import full_like, narrow
from graphkiln.frontends.ops.basic import ceil, concat, cos, like, maximum, minimum, sin, sqrt, where
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import FLOAT64, INT64

_SHORT = 256  # Up to this length, a transform is one product.
_LOPSIDED = 3  # The greater factor of a length may be this many times the side of its chirps' transform.
_MAX_TABLE = 40_000_000  # Roots. More are computed in each run, since a small file can ask for any number.


def dft(z: Tensor) -> Tensor:
    """From [..., n, parts] to [..., n, 2]. A long one takes memory in proportion to n."""
    n = z.shape[-2]
    if not isinstance(n, int):
        return _of_any_length(z)
    if n <= _SHORT:
        return _by_matrix(z)
    factor = max(factor for factor in range(1, _SHORT + 1) if n % factor == 0 and factor * factor <= n)
    return _by_chirps(z, math.isqrt(2 * n) + 1) if factor == 1 else _by_factors(z, factor, n // factor, recurse=True)


def inverse_dft(z: Tensor) -> Tensor:
    return conjugate(dft(conjugate(z))) / z.shape[-2]


def conjugate(z: Tensor) -> Tensor:
    return z if z.shape[-1] == 1 else z * like(z, np.array([1, -1]))


def times_i(z: Tensor) -> Tensor:
    return concat([-z[..., 1:], z[..., :1]], -1)


def roots_of_unity(x: Tensor, rows: Dim, columns: Dim, period: Dim) -> Tensor:
    """exp(-2πi * row * column / period), as [rows, columns, 2] in the dtype of `x`."""
    match rows, columns, period:
        case int(m), int(n), int(count) if max(m * n, count) <= _MAX_TABLE:
            roots = np.exp(-2j * np.pi * np.arange(count) / count).view(np.float64).reshape(count, 2)
            roots[abs(roots) < 1e-15] = 0  # So that the first and last bins are exactly real.
            return x.builder.adopt(roots.astype(x.dtype)[np.outer(np.arange(m), np.arange(n)) % max(count, 1)])
    return _phasors(x, x.builder.arange(rows)[:, None] * x.builder.arange(columns), period)


def _phasors(x: Tensor, steps: Tensor, period: Dim) -> Tensor:
    """exp(-2πi * steps / period). Whole turns are taken off in integers, so that no angle is large."""
    phase = steps[..., None] % period
    angle = like(x, phase) / period * (-2 * math.pi)
    return concat([cos(angle), where(phase * 2 == period, 0, sin(angle))], -1)


def _times(z: Tensor, w: Tensor) -> Tensor:
    return z * w if z.shape[-1] == 1 else z[..., :1] * w + z[..., 1:] * times_i(w)


def _by_matrix(z: Tensor) -> Tensor:
    *batch, n, parts = z.shape
    roots = roots_of_unity(z, n, n, n)[:, None]
    matrix = roots if parts == 1 else concat([roots, times_i(roots)], 1)
    return (z.reshape(*batch, n * parts) @ matrix.reshape(n * parts, n * 2)).reshape(*batch, n, 2)


def _by_factors(z: Tensor, rows: Dim, columns: Dim, *, recurse: bool) -> Tensor:
    """Cooley and Tukey's step: with the signal as a matrix, transforms its columns, turns them, and then its rows."""
    *batch, n, parts = z.shape
    down = _by_matrix(z.reshape(*batch, rows, columns, parts).swapaxes(-2, -3))
    twiddled = _times(down, roots_of_unity(z, columns, rows, n)).swapaxes(-2, -3)
    return (dft(twiddled) if recurse else _by_matrix(twiddled)).swapaxes(-2, -3).reshape(*batch, n, 2)


def _of_any_length(z: Tensor) -> Tensor:
    """Each run looks for two factors of about one size, which take a fraction of the time of chirps."""
    n, builder = z.shape[-2], z.builder
    side = builder.measure(ceil(sqrt(builder.literal(2 * n + 1, FLOAT64))))
    tried = builder.arange(side) + 1
    quotients = builder.literal(n, INT64) // tried
    fits = (quotients * tried == n) & (tried <= quotients) & (quotients <= _LOPSIDED * side)
    rows = builder.measure(maximum(where(fits, tried, 0).max(), 0))

    def factored() -> list[Tensor]:
        return [_by_factors(builder.inside(z), rows, n // rows, recurse=False)]

    return builder.either(dims.minimum(rows, 1), factored, lambda: [_by_chirps(builder.inside(z), side)])[0]


def _by_chirps(z: Tensor, side: Dim) -> Tensor:
    """Bluestein's method, for any length: a convolution with a chirp, through transforms of the length `side**2`."""
    (*batch, n, _), builder = z.shape, z.builder
    size = side * side
    at = builder.arange(size)
    distance = minimum(at, -at + size)
    chirp = _phasors(z, distance * distance, dims.maximum(2 * n, 1))
    start = narrow(chirp, 0, 0, n)

    def transform(signal: Tensor) -> Tensor:
        return _by_factors(signal, side, side, recurse=isinstance(side, int))

    padded = concat([_times(z, start), full_like(z, 0, [*batch, size - n, 2])], -2)
    spectrum = _times(transform(padded), transform(conjugate(chirp)))
    return _times(conjugate(narrow(transform(conjugate(spectrum)), -2, 0, n)), start) / size
