"""Each traced function against NumPy, at several leading lengths."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import graphkiln as gk
from graphkiln.frontends.numpy.ufuncs import UFUNCS
from graphkiln.ir.dims.sizes import Sizes
from tests.frontends.against_numpy import Interpreted, agrees_or_refuses, assert_same, by_numpy, same_as_numpy
from tests.support import f32, plan_of, random

W, TABLE, EDGES = random(4, 6), random(7, 3), np.array([-1.0, 0, 0, 0.5, 2])
FLOATS = np.concatenate([random(20) * 3, f32(0, -0.0, 1, -1, 0.5, 2.5, 8, 1e-9, 88.9, -200, np.inf, -np.inf, np.nan)])
ELEMENTWISE = [ufunc for ufunc in UFUNCS if not ufunc.signature]


def every_ufunc(x):
    results = {}
    for ufunc in ELEMENTWISE:
        first, second = x[:, None], x
        if ufunc is np.ldexp:
            second = np.arange(-40, 41, 10, dtype="int32")
        elif ufunc is np.power and x.dtype.kind == "i":
            second = abs(x) % 32
        elif ufunc is np.reciprocal and x.dtype.kind != "f":
            first = x | True
        try:
            ufunc.resolve_dtypes((first.dtype, second.dtype)[: ufunc.nin] + (None,) * ufunc.nout)
        except TypeError:
            continue
        results[ufunc.__name__] = ufunc(*(first, second)[: ufunc.nin])
    return results


@pytest.mark.parametrize(
    ("x", "engine", "rtol"),
    [
        (FLOATS, gk.jit, 2e-6),
        (FLOATS.astype("float64"), Interpreted, 1e-13),
        (FLOATS.astype("float16"), Interpreted, 2e-3),
        (np.arange(-9, 10, dtype="int32") * 4, gk.jit, 2e-6),
        (np.uint8([0, 1, 2, 7, 144, 233, 255]), Interpreted, 2e-3),
        (np.array([False, True]), Interpreted, 2e-3),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_ufuncs(x, engine, rtol):
    actual = engine(every_ufunc)(x)
    for name, expected in by_numpy(every_ufunc, x).items():
        try:
            assert_same(actual[name], expected, rtol=rtol, atol=1e-30 if engine is gk.jit else 0)
        except AssertionError as error:
            raise AssertionError(name) from error


def with_nans(x):
    return np.where(x > 0.5, np.nan, x)


def ids(x):
    return abs(x[:, 0] * 3).astype(int) % 4


# Each takes an [n, 4]. One trace must serve all lengths from 3 up.
CASES = {
    "ufunc options": lambda x: (
        np.add(x, 1, dtype="f8"),
        np.sqrt([x[0], x[1]]),
        divmod(x, 3),
        np.subtract.outer(x[:, 0], x),
    ),
    "folds": lambda x: (x.sum(), x.prod(1), x.mean((0, 1), keepdims=True), x.max(-1), x.sum(0, "f8"), np.all(x, 0)),
    "fold options": lambda x: (
        x.sum(0, where=x > 0),
        x.max(0, initial=1),
        x.min(where=x > 0, initial=9),
        x.mean(1, where=x < 1),
    ),
    "by position": lambda x: (
        x.sum(0, None, None, True),
        np.max(x, 1, np.zeros(len(x), x.dtype)),
        W.T.dot(x.T),
        W.dot(np.tile(x, 3)[:, :6].T),
    ),
    "odd dtypes": lambda x: (
        (x > 0) ** 2,
        [f(ids(x).astype("u8")[:, None], x.astype("i8")) for f in (np.less, np.equal, np.greater_equal)],
    ),
    "extremes": lambda x: (x.min(0), x.argmax(), np.argmin(x, 0, keepdims=True), np.ptp(x, 0)),
    "spread": lambda x: (x.var(0, ddof=1), np.std(x), x.var(1, where=x < 2), np.count_nonzero(x > 0, 0)),
    "reduce": lambda x: (
        np.add.reduce(x),
        np.logaddexp.reduce(x, 1),
        np.logical_xor.reduce(x > 0),
        np.fmax.reduce(x, 1),
    ),
    "accumulate": lambda x: (
        np.maximum.accumulate(x),
        np.logical_or.accumulate(x > 1, 1),
        np.logical_xor.accumulate(x > 0),
    ),
    "running": lambda x: (
        x.cumsum(),
        np.cumsum(x, 0),
        x.cumprod(1),
        np.cumulative_sum(x, axis=0, include_initial=True),
    ),
    "nan sums": lambda x: (np.nansum(y := with_nans(x), 0), np.nanprod(y, 1), np.nancumsum(y, 1), np.nancumprod(y, 1)),
    "nan statistics": lambda x: (
        np.nanmean(y := with_nans(x), 0),
        np.nanvar(y, 1, ddof=1),
        np.nanstd(y),
        np.nan_to_num(y),
    ),
    "nan extremes": lambda x: (np.nanmin(y := with_nans(x), 1), np.nanmax(y, 0), np.nanargmax(y), np.nanargmin(y)),
    "average": lambda x: (
        np.average(x, 1, [1, 2, 3, 4]),
        np.average(x, weights=abs(x) + 1, returned=True),
        np.average(x, 0),
    ),
    "cov": lambda x: (np.cov(x), np.cov(x, rowvar=False), np.corrcoef(x[:, 0], x[:, 1])),
    "trapezoid": lambda x: (np.trapezoid(x, axis=0), np.trapezoid(x, x[:, 0], axis=0), np.trapezoid(x, dx=0.5)),
    "gradient": lambda x: (np.gradient(x), np.gradient(x, 0.5, axis=0)),
    "median": lambda x: (np.median(x, 1), np.median(with_nans(x), 0, keepdims=True), np.median(x)),
    "quantile": lambda x: (
        np.quantile(x, 0.3, 0),
        np.percentile(x, [0, 45, 100], 1, keepdims=True),
        np.percentile(x, 80),
    ),
    "sort": lambda x: (
        np.sort(x, 0),
        np.argsort(x, stable=True),
        x.argsort(0, "stable"),
        np.sort(x, None),
        np.lexsort(x.T),
    ),
    "partition": lambda x: (np.partition(x, 2)[:, 2], np.take_along_axis(x, x.argpartition(-1)[:, -1:], 1)),
    "search": lambda x: (
        np.searchsorted(EDGES, with_nans(x)),
        np.sort(x[:, 0]).searchsorted(x, "right"),
        np.isin(x, x[:, 1]),
    ),
    "bins": lambda x: (
        np.digitize(x, EDGES),
        np.digitize(x, EDGES[::-1], True),
        np.interp(x, [-1, 0, 2], [5, 3, 4], right=0),
    ),
    "unique": lambda x: (np.unique(ids(x), True, True, True), np.unique(with_nans(x))),
    "bincount": lambda x: (np.bincount(ids(x), minlength=2), np.bincount(ids(x), x[:, 1], minlength=6)),
    "reshape": lambda x: (
        x.reshape(-1, 2),
        x.reshape(2, x.shape[0], 2).T,
        x.ravel(),
        x.T.flatten(),
        x.reshape(-1, 2, order="F"),
    ),
    "reshape rest": lambda x: x.reshape(x.shape[0], -1, 2),
    "axes": lambda x: (
        np.moveaxis(y := x[:, None], 0, -1),
        np.rollaxis(y, 2),
        y.mT,
        y.squeeze(1),
        np.expand_dims(x, (0, 2)),
    ),
    "squeeze": lambda x: (
        x[None].squeeze(),
        np.atleast_3d(x, x[:, 0], x.sum()),
        np.atleast_2d(x[:, 0]),
        np.atleast_1d(x.sum()),
    ),
    "flips": lambda x: (np.flip(x), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(x, -1), np.rot90(x, 2)),
    "broadcast": lambda x: (np.broadcast_to(x, (2, *x.shape)), np.broadcast_arrays(x[:, :1], W[:, 0], 1)),
    "split": lambda x: (
        np.split(x, 2, 1),
        np.split(x, [1, -1]),
        np.array_split(x, 3),
        np.hsplit(x, [3]),
        np.unstack(x, axis=1),
    ),
    "split evenly": lambda x: (np.vsplit(np.tile(x, (2, 1)), 2), np.dsplit(x[None], 4)),
    "join": lambda x: (
        np.concatenate([x, W.T.astype("d")]),
        np.concatenate([x, x], None),
        np.stack([x, -x], -1),
        np.append(x, 1),
    ),
    "stacks": lambda x: (np.hstack([x, x]), np.vstack([x, W[:, 0]]), np.dstack([x, x]), np.column_stack([x, x[:, 0]])),
    "block": lambda x: (np.block([[x, x], [np.ones(8)]]), np.array([x[:, 0], x[:, 1]]), np.array([x.sum(), 1, len(x)])),
    "insert": lambda x: (np.insert(x, 0, 1, axis=1), np.insert(x, -1, [1, 2, 3, 4], 0), np.delete(x, [0, 2], 1)),
    "delete": lambda x: (np.delete(x, -1, 0), np.delete(x, slice(None, None, 2), 0)),
    "copies": lambda x: (
        np.tile(x, (2, 1, 3)),
        np.tile(W, len(x)),
        x.repeat(2),
        np.repeat(x, [0, 1, 2, 1], 1),
        x.repeat(ids(x), 0),
    ),
    "roll": lambda x: (
        np.roll(x, 3),
        np.roll(x, (-1, 5), (0, 1)),
        np.roll(x, len(x) // 2, 0),
        np.roll(x, ids(x).sum(), 1),
    ),
    "pad": lambda x: (np.pad(x, 1), np.pad(x, ((0, 8 - len(x) % 8), (2, 1)), constant_values=((1, 2), (3, 4)))),
    "pad modes": lambda x: [np.pad(x, (2, 7), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
    "triangles": lambda x: (
        np.tril(x),
        np.triu(x @ x.T, 1),
        np.tril(x[:, 0], -1),
        np.tri(len(x), 3),
        np.eye(len(x), k=1),
    ),
    "diagonals": lambda x: (x.diagonal(1), np.trace(x, -1), np.diag(x[:, 0], -2), np.diag(x), np.diagflat(x[:, :1], 1)),
    "diff": lambda x: (np.diff(x, 2), np.diff(x, axis=0, prepend=0), np.diff(x > 0), np.ediff1d(x)),
    "windows": lambda x: (sliding_window_view(x, (2, 3)), sliding_window_view(x, 2, 0).mean(-1)),
    "take": lambda x: (
        x.take([0, -1], 1),
        np.take(TABLE, ids(x), 0),
        x.take(ids(x) * 9, 1, mode="wrap"),
        TABLE[ids(x)],
    ),
    "take along": lambda x: (np.take_along_axis(x, ids(x)[:, None], 1), np.take(x, [99], mode="clip")),
    "one hot": lambda x: (np.eye(4)[ids(x)], x[np.arange(len(x)), ids(x)], np.identity(len(x), "f")),
    "nonzero": lambda x: (
        np.nonzero(x > 0),
        np.argwhere(x > 0),
        np.flatnonzero(x),
        np.where(x[:, 0] > 0),
        x[x > 0].mean(),
    ),
    "compress": lambda x: (x.compress(x[:, 0] > 0, 0), np.extract(x > 0, x), len(x[x > 0]), x[x[:, 0] > 0, 1:] * 2),
    "choices": lambda x: (np.select([x > 1, x < 0], [x, 2], -1), np.choose(ids(x), x.T), np.where(x, 1, 2.5)),
    "r_ and c_": lambda x: (np.r_[0, x[:, 0], 1:3], np.r_[x, x], np.c_[np.ones(len(x)), x], np.c_[: len(x), x[:, 0]]),
    "index makers": lambda x: (
        x[np.ix_(x[:, 0] > 0, ids(x))],
        (x @ x.T)[np.diag_indices_from(x @ x.T)],
        np.triu_indices_from(x.T @ x, 1),
        np.tril_indices_from(x.T @ x),
    ),
    "sizes from data": lambda x: (
        np.eye(ids(x).max() + 1)[ids(x)],
        np.zeros((len(x), ids(x).max() + 1)),
        np.arange(ids(x).max()),
        np.arange(ids(x).max().astype("uint8"), 1, -2),
        np.arange(ids(x).max().astype("int8"), -4, -2),
        np.linspace(0, 1, ids(x).max()),
        np.tile(x, ids(x).max()),
    ),
    "det": lambda x: np.linalg.det(np.asfortranarray(x.reshape(-1, 2, 2) // 8)),
    "unravel": lambda x: np.unravel_index(x.argmax(), x.shape),
    "likes": lambda x: (
        np.full_like(x, 2.5),
        np.empty_like(x, bool).shape,
        np.ones_like(x, shape=(len(x),)),
        np.full(x.shape, x[:, :1]),
    ),
    "ranges": lambda x: (
        np.arange(len(x)),
        np.arange(len(x), 1, -2, "f"),
        np.linspace(0, 1, len(x)),
        np.linspace(x, 9, 3, False),
    ),
    "grids": lambda x: (
        np.meshgrid(x[:, 0], W[0]),
        np.meshgrid(x[:, 0], W[0], indexing="ij", sparse=True),
        np.vander(x[:, 0], 3),
    ),
    "round": lambda x: (
        x.round(),
        np.round(x * 100, -1),
        np.around(x, 1),
        np.fix(x),
        x.clip(-1, 1),
        x.clip(max=x[:, :1]),
    ),
    "tests": lambda x: (
        np.isclose(x, x.round(), atol=0.2),
        np.bool(np.allclose(x, 1)),
        np.isposinf(x / 0),
        np.isneginf(x / 0),
    ),
    "real": lambda x: (x.real, x.imag, x.conj(), np.sinc(x), np.polyval([2, 0, 1], x), bool(np.iscomplexobj(x))),
    "dot": lambda x: (
        x.dot(W),
        np.dot(x, np.stack([W, W])),
        np.dot(x, 2),
        np.vdot(x, x),
        np.inner(x, x),
        np.outer(x, W[0]),
    ),
    "tensordot": lambda x: (
        np.tensordot(x, x),
        np.tensordot(x, W, 1),
        np.tensordot(x, x, (0, 0)),
        np.tensordot(x, W, 0),
    ),
    "vectors": lambda x: (
        np.vecdot(x, x),
        np.matvec(W.T, x),
        np.vecmat(x, W),
        np.cross(x[:, 1:], x[:, :3]),
        np.kron(x, W),
    ),
    "einsum": lambda x: (
        np.einsum("ij,jk->ki", x, W),
        np.einsum("...j,...j", x, x),
        np.einsum("ii->i", x @ x.T),
        np.einsum("ij->", x),
    ),
    "einsum lists": lambda x: (np.einsum(x, [0, 1], W, [1, 2]), np.einsum(x > 0, [0, 1], [1]), np.einsum("ji", x)),
    "matrices": lambda x: (
        np.linalg.matrix_power(x.T @ x // 8, 3),
        np.linalg.multi_dot([x, W, W.T]),
        np.linalg.trace(x),
    ),
    "norm": lambda x: [np.linalg.norm(x, order, 1) for order in (None, 0, 1, 3, np.inf, -np.inf)],
    "matrix norm": lambda x: (
        np.linalg.norm(x),
        np.linalg.norm(x, 1),
        np.linalg.matrix_norm(x, ord=np.inf),
        np.linalg.vector_norm(x),
    ),
    "convolve": lambda x: [
        f(x[:, 0], W[0, :2], m) for f in (np.convolve, np.correlate) for m in ("full", "same", "valid")
    ],
    "convolve longer": lambda x: [
        f(x[:, 0], random(12), m) for f in (np.convolve, np.correlate) for m in ("full", "same", "valid")
    ],
}


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("name", CASES)
def test_functions(name, dtype):
    ours = Interpreted(function := CASES[name])
    for rows in (5, 8, 3):
        assert agrees_or_refuses(ours, function, random(rows, 4, dtype=dtype), rtol=2e-5, atol=2e-5)
    assert len(ours.traces) == 1
    for rows in (2, 1, 0):
        agrees_or_refuses(ours, function, random(rows, 4, dtype=dtype), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    "name",
    ["median", "search", "unique", "split", "roll", "pad", "pad modes", "nonzero", "ranges", "einsum", "convolve"],
)
def test_compiled_functions(name):
    ours = gk.jit(function := CASES[name])
    for rows in (5, 37, 1, 0):
        agrees_or_refuses(ours, function, random(rows, 4), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(70_001,), (70, 1024), (30_001, 3)])
def test_a_long_sum_is_split_for_the_threads(shape):
    total = Interpreted(lambda x: (x.sum(), x.max()))
    for rows in (shape[0], 63, 1):
        same_as_numpy(total.function, random(rows, *shape[1:], dtype="int32"), engine=lambda _: total)
    (trace,) = total.traces
    plan = plan_of(trace.graph)
    sizes = Sizes(dict.fromkeys((str(spec.shape[0]) for spec in trace.graph.input_specs), shape[0]))
    assert sizes(plan.steps[0].tasks) > 1
    same_as_numpy(total.function, random(*shape, dtype="int32"), engine=gk.jit)
