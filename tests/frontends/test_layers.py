"""The composites of convolutional models in `gk.ops`, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal, assert_array_max_ulp

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.pipeline import optimize
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import LEAVES, Op
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.tuning import Tuning
from tests.support import assert_close, check, every_backend, f32, graph_of, plan_of, random, run

X, (A, B, C) = random(2, 4, 10), random(3, 4, 1)


def interpreted(function, x):
    """With symbolic lengths."""
    return interpret(graph_of(function, x=(x.dtype, [f"n{a}" for a in range(x.ndim)])), {"x": x})["y0"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_atan_is_within_3_ulp(dtype):
    x = np.concatenate([np.linspace(-4, 4, 100_000), np.geomspace(1e-30, 1e30, 10_000)]).astype(dtype)
    assert_array_max_ulp(run(ops.atan, x), np.arctan(x.astype(np.longdouble)).astype(dtype), 3)


@every_backend
def test_atan_and_softplus_at_the_extremes(device):
    x = f32(-0.0, 0, np.inf, -np.inf, np.nan, -80, -20, 100, 1e-30)
    angle, soft = run(lambda x: (ops.atan(x), ops.softplus(x)), x, device=device)
    assert_close(angle, np.arctan(x), rtol=2e-7, atol=0)
    assert np.signbit(angle[:2]).tolist() == [True, False]
    with np.errstate(invalid="ignore"):
        assert_close(soft, np.logaddexp(x, 0), atol=0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_pad_by_any_amount(mode, length):
    x = X[..., :length]
    padded = interpreted(lambda x: ops.pad(x, [1, (7, x.shape[2] * 2)], mode=mode), x)
    assert_array_equal(padded, np.pad(x, [(0, 0), (1, 1), (7, length * 2)], mode))


def test_pad_or_crop_to_a_length():
    graph = graph_of(lambda x: ops.pad(x, [(3 - x.shape[0], 0)], value=9), x=["n"])
    assert [interpret(graph, {"x": x})["y0"].tolist() for x in ([], [1], [1, 2, 3, 4])] == [
        [9] * 3,
        [9, 9, 1],
        [2, 3, 4],
    ]


@every_backend
def test_windows_and_resizing_at_any_length(device):
    def layers(x):
        pooled = ops.max_pool(x, 2), ops.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
        return *pooled, ops.resize(x, scale=1.5, mode="cubic"), ops.stft(x, 4, 2, np.hanning(4))

    cases = ({"x": X[:batch, :, :length]} for batch, length in ((1, 0), (0, 3), (1, 1), (2, 10)))
    largest, _, resized, spectrum = check(graph_of(layers, x=["batch", 4, "n"]), *cases, device=device)
    assert_array_equal(largest, X.reshape(2, 4, 5, 2).max(-1))
    assert resized.shape == (2, 4, 15)
    wanted = np.fft.rfft(sliding_window_view(X, 4, -1)[..., ::2, :] * np.hanning(4))
    assert_close(spectrum, np.stack([wanted.real, wanted.imag], -1).astype("f"))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.snake(x, A), X + np.sin(A * X) ** 2 / A),
        (lambda x: ops.snake(x, A[:, 0], 2), X + np.sin(A * X) ** 2 / 2),
        (lambda x: ops.batch_norm(x, A, abs(B)), (X - A) / np.sqrt(abs(B) + 1e-5)),
        (lambda x: ops.group_norm(x, 2, A, B), standardised(X.reshape(2, 2, -1), 2).reshape(X.shape) * A + B),
        (lambda x: ops.group_norm(x, x.shape[1]), standardised(X, 2)),
        (lambda x: ops.avg_pool(x, 5), X.reshape(2, 4, 2, 5).mean(-1)),
        (lambda x: ops.resize(x, x.shape[2] * 3), X.repeat(3, 2)),
        (lambda x: ops.resize(x, 5), X[..., 1::2]),
    ],
)
def test_values(function, expected):
    assert_close(interpreted(function, X), expected)
    assert interpreted(function, X.astype("float16")).dtype == "float16"


def test_batch_norm_folds_to_a_product_and_a_sum():
    graph = graph_of(lambda x: ops.batch_norm(x, A, abs(B), C, A), x=["batch", 4, "n"])
    graph = optimize(graph, Options(), Tuning())
    assert [node.op for node in graph.nodes if node.op not in LEAVES] == [Op.MUL, Op.ADD]


@pytest.mark.parametrize(
    "function", [lambda x: ops.max_pool(x, 3, stride=2, padding=1), lambda x: ops.resize(x, scale=2)]
)
def test_is_one_kernel(function):
    assert len(plan_of(graph_of(function, x=["batch", 4, "height", "width"])).steps) == 1


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: ops.pad(x, [1], mode="mirror"), "mode 'mirror'"),
        (lambda x: ops.pad(x, 1), "padding must be a list"),
        (lambda x: ops.pad(x, [(-6, -6)]), "one of its lengths would be -2"),
        (lambda x: ops.max_pool(x, 0), "size must be fixed and positive"),
        (lambda x: ops.avg_pool(x[0], 2), r"needs \[batch, channels"),
        (lambda x: ops.group_norm(x, 3), "cannot split 4 channels in 3 groups"),
        (lambda x: ops.resize(x, 4, scale=2), "either a size or a scale"),
        (lambda x: ops.resize(x, 4, mode="area"), "mode 'area'"),
        (lambda x: ops.stft(x, 0, 1), "a positive size"),
        (lambda x: ops.atan(x.astype("int32")), "not defined for int32"),
    ],
)
def test_refusals(function, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        graph_of(function, x=X)
