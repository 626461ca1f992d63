"""The composites that the front ends share, against NumPy."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.frontends.ops import arrays, elementary, norms, rotary
from graphkiln.frontends.ops.einsum import einsum
from graphkiln.ir.interpreter import interpret
from tests.support import assert_close, check, every_backend, f32, graph_of, random, run

EDGES = [0, -0.0, 1, -1, 1e-30, -1e-6, 0.3, -0.999, 1.001, 7, -80, 1e10, -1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-6), ("float64", 1e-14)])
def test_elementary_functions_keep_their_relative_accuracy(dtype, rtol):
    names = ["log1p", "expm1", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "signbit"]
    pairs = ["atan2", "logaddexp"]
    x = np.array(EDGES, dtype)

    def everything(x):
        grid = x[:, None].broadcast_to([len(EDGES)] * 2)
        return [getattr(elementary, n)(x) for n in names] + [getattr(elementary, n)(grid, x) for n in pairs]

    with np.errstate(all="ignore"):
        expected = [getattr(np, n)(x) for n in names] + [getattr(np, n)(x[:, None], x) for n in pairs]
    for actual, wanted in zip(gk.compile(graph_of(everything, x=x))(x), expected, strict=True):
        assert_close(actual, wanted, rtol=rtol, atol=np.finfo(dtype).smallest_subnormal * 4)


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_sorting_is_stable_and_puts_nan_last(device, dtype):
    graph = graph_of(lambda x: [arrays.argsort(x, 0), arrays.argsort(x, descending=True)], x=(dtype, ["m", "n"]))
    for shape in [(0, 3), (1, 1), (2, 7), (67, 130)]:
        x = random(*shape, dtype="int8").astype(dtype)
        if dtype == "float32":
            x[x == 3], x[x == 4], x[x == 5] = np.nan, np.inf, -0.0
        rising, falling = check(graph, {"x": x}, device=device)
        np.testing.assert_array_equal(rising, np.argsort(x, 0, stable=True))
        ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
        np.testing.assert_array_equal(falling, np.argsort(-ranks, stable=True))


def interpreted(function, **feeds):
    return list(interpret(graph_of(function, **feeds), feeds).values())


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -1, np.inf, -np.inf])
def test_vector_norms(order):
    x = random(3, 5)
    (actual,) = interpreted(lambda x: norms.vector_norm(x, order, norms.over(1)), x=x)
    assert_close(actual, np.linalg.vector_norm(x, axis=1, ord=order))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [4, 3])
def test_rope_multiplies_each_pair_by_a_complex_phase(interleaved, pairs):
    x, angles = random(2, 5, 8), random(5, pairs, seed=1)
    real, imaginary = np.arange(2 * pairs).reshape(pairs, 2).T if interleaved else np.arange(2 * pairs).reshape(2, -1)
    expected, rotated = x.copy(), (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag

    def function(x, cos, sin):
        return rotary.rope(x, *rotary.rope_tables(cos, sin, interleaved), interleaved)

    assert_close(*interpreted(function, x=x, cos=np.cos(angles), sin=np.sin(angles)), expected)


def test_top_k():
    values, places = run(lambda x: arrays.top_k(x * 2, 3), f32(1, 5, 2, 5, 4))
    assert (values.tolist(), places.tolist()) == ([10, 10, 8], [1, 3, 4])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bhqd,bhkd->bqhk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
        ("ii", [(3, 3)]),
        ("iji->j", [(2, 3, 2)]),
        ("i,j", [(2,), (3,)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("Ba", [(2, 3)]),
        ("ab,bc,cd,e->da", [(9, 2), (2, 9), (9, 2), (3,)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    feeds = {f"x{n}": random(*shape, seed=n) for n, shape in enumerate(shapes)}
    (actual,) = interpret(graph_of(lambda *xs: einsum(equation, *xs), **feeds), feeds).values()
    assert_close(actual, np.asarray(np.einsum(equation, *feeds.values())))


@pytest.mark.parametrize("equation", ["i,j", "i", "ij->k", "ij->ii", "i1", "...i...", "ii"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(gk.GraphkilnError):
        graph_of(lambda x: einsum(equation, x), x=[2, 3])
