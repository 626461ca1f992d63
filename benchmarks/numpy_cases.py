"""The functions that `gk.jit` takes, on a million elements or so. A case is a function and its arguments."""

from functools import partial

import numpy as np

from graphkiln.frontends.numpy.ufuncs import UFUNCS

_rng = np.random.default_rng(0)
N = 1 << 20


def reals(*shape, dtype=np.float32):
    return _rng.uniform(0.1, 0.9, shape or N).astype(dtype)


def ints(high, *shape):
    return _rng.integers(1, high, shape or N)


def _ufunc(ufunc):
    """In float32, or else on the integers that it takes."""
    if ufunc is np.ldexp:
        return ufunc, reals(), ints(9)
    takes_floats = any(loop.startswith("f" * ufunc.nin) for loop in ufunc.types)
    return ufunc, *(reals() + (ufunc is np.arccosh) if takes_floats else ints(50) for _ in range(ufunc.nin))


def _on(function, *makers):
    return lambda: (function, *(make() for make in makers))


square, doubles, table = partial(reals, 1024, 1024), partial(reals, dtype=np.float64), lambda: np.sort(reals(1000))
CASES = {ufunc.__name__: partial(_ufunc, ufunc) for ufunc in UFUNCS if ufunc is not np.matmul}
CASES |= {f"{ufunc.__name__}, float64": _on(ufunc, doubles) for ufunc in (np.exp, np.log, np.tanh, np.sin, np.sqrt)}
CASES |= {
    function.__name__: _on(function, reals)
    for function in (
        np.sum, np.max, np.argmax, np.mean, np.var, np.cumsum, np.diff, np.sort, np.median,
        np.nansum, np.nanmax, np.count_nonzero, np.round, np.nan_to_num, np.gradient, np.linalg.norm,
    )
}  # fmt: skip
CASES |= {
    f"{function.__name__}, axis {axis}": _on(partial(function, axis=axis), square)
    for function in (np.sum, np.argmax, np.std, np.cumsum, np.sort, np.median)
    for axis in (0, 1)
}
CASES |= {
    "power, integers": _on(np.power, partial(ints, 9), partial(ints, 9)),
    "floor_divide, integers": _on(lambda x: x // 7, partial(ints, 10**6)),
    "count_nonzero, bools": _on(np.count_nonzero, lambda: reals() > 0.5),
    "any": _on(lambda x: np.any(x > 1), reals),
    "where": _on(lambda x, y: np.where(x > y, x, 0), reals, reals),
    "clip": _on(lambda x: np.clip(x, 0.2, 0.8), reals),
    "flip": _on(lambda x: np.flip(x).copy(), reals),
    "argsort": _on(np.argsort, lambda: _rng.permutation(N).astype(np.float32)),
    "partition": _on(lambda x: np.partition(x, 1000)[1000], reals),
    "the 50 greatest": _on(lambda x: np.sort(x)[-50:], reals),
    "percentile": _on(lambda x: np.percentile(x, 90), reals),
    "sort, float64": _on(np.sort, doubles),
    "unique": _on(np.unique, partial(ints, 10**5)),
    "unique, with counts": _on(lambda x: np.unique(x, return_counts=True), reals),
    "isin": _on(np.isin, partial(ints, 10**5), partial(ints, 10**5, 1000)),
    "searchsorted": _on(np.searchsorted, table, reals),
    "interp": _on(np.interp, reals, table, table),
    "interp, sorted": _on(np.interp, lambda: np.sort(reals()), table, table),
    "bincount": _on(np.bincount, partial(ints, 1000)),
    "nonzero": _on(lambda x: np.nonzero(x > 0.8), reals),
    "a mask": _on(lambda x: x[x > 0.5], reals),
    "take": _on(np.take, reals, partial(ints, N)),
    "transpose": _on(lambda x: x.T.copy(), square),
    "concatenate": _on(lambda x, y: np.concatenate([x, y], 1), square, square),
    "stack": _on(lambda x, y: np.stack([x, y], -1), reals, reals),
    "roll": _on(lambda x: np.roll(x, 5, 1), square),
    "repeat": _on(lambda x: np.repeat(x, 3), reals),
    "tile": _on(lambda x: np.tile(x, 3), reals),
    "pad": _on(lambda x: np.pad(x, 2, "reflect"), square),
    "tril": _on(np.tril, square),
    "outer": _on(np.outer, table, table),
    "dot": _on(np.dot, reals, reals),
    "matmul": _on(np.matmul, partial(reals, 512, 512), partial(reals, 512, 512)),
    "matmul, float64": _on(np.matmul, partial(doubles, 512, 512), partial(doubles, 512, 512)),
    "matrix @ vector": _on(np.matmul, partial(reals, 2048, 2048), partial(reals, 2048)),
    "vector @ matrix": _on(np.matmul, partial(reals, 2048), partial(reals, 2048, 2048)),
    "convolve": _on(np.convolve, reals, partial(reals, 31)),
}
