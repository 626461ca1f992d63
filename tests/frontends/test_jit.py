"""`gk.jit` against NumPy running the same function."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import graphkiln as gk
from tests.frontends.against_numpy import same_as_numpy
from tests.support import assert_close, random

X, W, INTS = random(3, 4, 5), random(5, 6), random(3, 4, 5, dtype="int16")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tanh(x @ W).sum(axis=-1),
        lambda x: (x.sum(), x.prod(0), x.mean((0, 2), keepdims=True), x.max(-1), np.min(x, axis=1)),
        lambda x: (x.var(1, ddof=1), np.std(x), (x > 1).any(0), np.all(x < 2), (x > 0).sum(), (x > 0).mean()),
        lambda x: (x.argmax(), np.argmin(x, 1, keepdims=True), x.cumsum(), np.cumsum(x, axis=1)),
        lambda x: (np.add.reduce(x), np.maximum.reduce(x, axis=None)),
        lambda x: (x.reshape(-1, 10), x.reshape((5, 12)).T, x.transpose(1, 0, 2), x.mT, x.flatten(), x.swapaxes(0, 2)),
        lambda x: (
            np.moveaxis(x, 0, -1),
            np.expand_dims(x, (0, 2)).squeeze(0),
            np.flip(x, 1),
            np.broadcast_to(x, (2, 3, 4, 5)),
        ),
        lambda x: (x[1], x[..., ::-2], x[:, None, 1:3, -1], x[0, 0, 0], sum(x), x[5:]),
        lambda x: (
            np.where(x > 0, x, 0),
            x.clip(-1, 1),
            np.clip(x, None, 0.5),
            np.zeros_like(x),
            np.ones_like(x, bool),
        ),
        lambda x: (np.concatenate([x, X.astype("d"), x], axis=1), np.stack([x, -x], axis=-1)),
        lambda x: (x.dot(W), W.T @ x[0, 0], x[0, 0] @ x[0, 1], x @ x.mT),
        lambda x: (x + 1, x * np.float64(2), x + INTS, 2 ** x.astype("f"), x / 3, x**2, x.astype("float16") * 0.5),
    ],
)
@pytest.mark.parametrize("x", [X, INTS], ids=["float32", "int16"])
def test_functions_and_promotion(function, x):
    same_as_numpy(function, x, rtol=2e-5, atol=2e-5)


def test_nested_and_static_arguments():
    Pair = namedtuple("Pair", ["low", "high"])

    @gk.jit(threads=1)
    def spread(params, *, axis, scale=1.0):
        x = params["x"][0] * scale
        return {"range": Pair(x.min(axis), x.max(axis)), "axis": axis}

    for axis, scale in [(0, 1.0), (1, 1.0), (1, -2.0)]:
        result = spread({"x": [X]}, axis=axis, scale=scale)
        assert result["axis"] == axis
        assert_close(result["range"].high, (X * scale).max(axis))


def test_dicts_keep_their_kind():
    total = gk.jit(lambda terms: OrderedDict(total=terms["x"] + terms["absent"]))
    for factory in (int, lambda: 2):
        result = total(defaultdict(factory, x=X))
        assert type(result) is OrderedDict
        assert (result["total"] == X + factory()).all()
    same = gk.jit(lambda terms: terms)
    assert [type(same(kind(x=X))) for kind in (dict, OrderedDict)] == [dict, OrderedDict]


def test_a_slice_is_a_static_argument():
    part = gk.jit(lambda x, where: x[:, where] * 2)
    for where in (slice(1, 3), slice(None, None, -2)):
        assert_close(part(X, where), X[:, where] * 2)


def test_a_function_is_traced_once_for_each_signature():
    traces = []
    double = gk.jit(lambda x: traces.append(x.shape) or x * 2)
    for x in (X, -X, X.T, X.astype("d"), X):
        assert_close(double(x), x * 2)
    assert traces == [(3, 4, 5), (5, 4, 3), (3, 4, 5)]


def test_jitted_functions_compose():
    inner = gk.jit(np.exp)
    same_as_numpy(lambda x: inner(x) + 1, X)


def test_a_local_array_can_be_changed_in_place():
    def accumulate(x):
        total = alias = x * 2
        total += 1
        np.exp(total, out=total)
        return alias

    same_as_numpy(accumulate, X)


def test_scalars_and_arrays_without_axes_differ_as_in_numpy():
    def function(x):
        first, count, cell = x[0, 0, 0], (x > 0).sum(), np.zeros_like(x[0, 0, 0, ...])
        first += x
        count /= 2
        np.add(count, 1, out=cell)
        same = (total := x + 1).astype(x.dtype, copy=False)
        same += 1
        return first, count, cell + 0, total

    same_as_numpy(function, X)


def test_python_integers_beyond_a_type():
    same_as_numpy(lambda x: (x < 256, x == -1, x.clip(-1, 300), (x > 9).dot(x > 9)), np.uint8([0, 255]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_powers_have_exact_logarithms(dtype):
    exponents = np.arange(-30, 31, dtype=dtype)
    for log, base in [(np.log2, 2.0), (np.log10, 10.0)]:
        assert (gk.jit(log)((base ** exponents.astype(float)).astype(dtype)) == exponents).all()


@dataclass(frozen=True)
class Scale:
    by: float


def test_equal_arguments_of_other_types_are_traced_apart():
    scaled = gk.jit(lambda x, scale: x * scale.by)
    assert [scaled(np.uint8([200]), Scale(by)) for by in (2, 2.0)] == [144, 400]
    for x, scale in [(np.ma.array([1.0]), Scale(1)), (X, Scale(X))]:
        with pytest.raises(gk.GraphkilnError, match=r"plain array|hashable"):
            scaled(x, scale)


def branches(x):
    return x if x.sum() > 0 else -x


def writes_argument(x):
    x += 1


def reads_what_may_be_a_view(x):
    y = x * 2
    flat = y.T.reshape(-1)
    y += 1
    return flat + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, f"test_jit.py:{branches.__code__.co_firstlineno + 1}: .*use np.where"),
        (lambda x: float(x.sum()), "keep it a NumPy scalar"),
        (lambda x: [1, 2][x.argmax()], "not a list's"),
        (lambda x: np.vectorize(abs)(x), "vectorize is not supported"),
        (lambda x: np.frompyfunc(abs, 1, 1)(x), "the ufunc abs .*is not supported"),
        (lambda x: setattr(x + 1, "shape", -1), "use reshape"),
        (writes_argument, "only an array that was computed from the arguments can be written"),
        (reads_what_may_be_a_view, "shares memory with one that was changed in place"),
        (lambda x: x @ x, r"test_jit.py:\d+: matmul of"),
        (lambda x: x.reshape(7, 9), "np.reshape: cannot reshape"),
        (lambda x: (x, Scale(x)), "a Scale cannot be returned"),
        (np.linalg.inv, "np.linalg.inv is not supported"),
        (lambda x: np.subtract.accumulate(x), r"test_jit.py:\d+: np.subtract.accumulate is not supported"),
        (lambda x: np.pad(x, 1, end_values=0), "np.pad is not supported with these arguments.*end_values"),
        (lambda x: x.reshape(-1, order="A"), "only C order"),
        (lambda x: x.tolist(), "ndarray.tolist is not supported"),
        (lambda x: x[:0].max(), "empty axis"),
        (lambda x: x + 1j, "complex"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.jit(function)(X)
