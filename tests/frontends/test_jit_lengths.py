"""A new leading length is traced anew only if the code depends on its value, and always gives NumPy's result."""

import itertools
import json
import math

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.function_engines import FUNCTIONS, arguments
from graphkiln.frontends.numpy.trace import trace
from tests.frontends.against_numpy import Interpreted, agrees_or_refuses, assert_same
from tests.support import plan_of, random

POSITIONS = random(16, 4)


@pytest.mark.parametrize(
    ("function", "traces"),
    [
        (lambda x: (x.shape, x.size, len(x), x.nbytes, np.size(x, 0), -len(x), divmod(len(x), 2), len(x) ** 2), 1),
        (lambda x: (x / len(x), x * (1 / len(x)), x * len(x) ** -0.5, x / np.sqrt(len(x)), len(x) / 2), 1),
        (lambda x: (x / np.float32(len(x)), POSITIONS[0] * len(x), x.astype("int8") + len(x), x > len(x)), 1),
        (lambda x: (x[: len(x) // 2], x[len(x) - 1], x[-len(x) // 3 :], x + POSITIONS[: len(x)]), 1),
        (lambda x: x.reshape(math.prod(x.shape)) if isinstance(x.shape[0], int) and x.shape[0] else None, 1),
        (lambda x: x if len(x) > 4 else -x, 2),
        (lambda x: x[: min(len(x), 4)], 2),
        (lambda x: x if x.shape[0] % 2 else -x, 2),
        (lambda x: x if x.shape == (3, 4) else -x, 2),
        (lambda x: x * int(x.shape[0]), 5),
        (lambda x: x * math.sqrt(len(x)), 5),
        (lambda x: x * round(len(x) / 2), 5),
        (lambda x: x if len(x) / 2 > 2 else -x, 5),
        (lambda x: [x[row] for row in range(len(x))], 5),
        (lambda x: sum(x), 5),
        (lambda x: (x, f"{len(x):03}", str(x.shape)), 5),
        (lambda x: x * {3: 1, 5: 2}.get(len(x), 0), 5),
        (lambda x: (x, [1] * len(x), len(x).bit_length(), len(x) << 2, 2 ** len(x), len(x) * 10**30 % 7), 5),
        (lambda x: x * sum(np.arange(len(x)).tolist()), 5),
        (lambda x: np.linalg.inv(np.eye(len(x)) * 2) @ x, 5),
        (lambda x: x * np.hanning(len(x))[:, None], 5),
    ],
)
def test_how_often_it_is_traced(function, traces):
    ours = Interpreted(function)
    for rows in (3, 8, 1, 5, 2, 3, 8):
        assert_same(ours(x := random(rows, 4)), function(x))
    assert len(ours.traces) == traces


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b[::-1],
    lambda a, b: a[1:] - b[:-1],
    lambda a, b: a[::2] + b,
    lambda a, b: a[:3] + b,
    lambda a, b: a - b.mean(0, keepdims=True),
    lambda a, b: a + POSITIONS[:3],
    lambda a, b: a @ b,
    lambda a, b: a.T @ b,
    lambda a, b: (a @ b.T)[:, :1] + a,
    lambda a, b: np.concatenate([a, b]),
    lambda a, b: np.stack([a, b]).sum(0),
    lambda a, b: np.where(a > 0, b, a[:1]),
    lambda a, b: a.reshape(2, -1, 4).sum(0),
    lambda a, b: a.reshape(len(b), -1)[:, :1] + b,
    lambda a, b: a[len(b) - 2 : len(b) + 1],
    lambda a, b: a + a[len(b)],
    lambda a, b: a - b.max(0),
    lambda a, b: a if len(a) <= len(b) else b,
    lambda a, b: a + 1 if len(a) == len(b) + 1 else b,
    lambda a, b: a * (len(b) // len(a)),
    lambda a, b: np.broadcast_to(a, b.shape),
    lambda a, b: np.einsum("ij,ik->ik", a, b),
    lambda a, b: np.roll(a, len(b), 0) + np.arange(len(a))[:, None],
    lambda a, b: np.add(a, b, out=np.zeros_like(a)),
    lambda a, b: a[None].squeeze().reshape(-1, 4).sum(a.squeeze().ndim - 1, keepdims=True) + np.zeros(4),
]


def random_program(rng):
    steps = [(STEPS[rng.integers(len(STEPS))], *rng.integers(3 + n, size=2)) for n in range(rng.integers(1, 5))]

    def program(*values):
        for step, first, second in steps:
            values += (step(values[first], values[second]),)
        return values[-1]

    return program


@pytest.mark.parametrize(("engine", "seeds"), [(Interpreted, range(150)), (gk.jit, range(150, 156))])
def test_random_programs_at_random_lengths(engine, seeds):
    results = 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        ours = engine(program := random_program(rng))
        for _ in range(12):
            rows = rng.choice(rng.choice(7, rng.integers(1, 4)), 3)  # They are often equal.
            arrays = [random(n, 4, seed=seed + place) for place, n in enumerate(rows)]
            try:
                results += agrees_or_refuses(ours, program, *arrays, rtol=1e-4, atol=1e-4)
            except BaseException as error:
                error.add_note(f"seed {seed}, rows {rows}")
                raise
    assert results > 4 * len(seeds)


def test_lengths_that_only_happen_to_be_equal_stay_apart():
    distances = Interpreted(lambda x, y: ((x[:, None] - y) ** 2).sum(-1))
    for rows in itertools.product((4, 1, 0, 3), repeat=2):
        assert agrees_or_refuses(distances, distances.function, *(random(n, 4) for n in rows))
    assert len(distances.traces) == 1


def test_weights_get_fixed_lengths_and_paired_rows_one_symbol():
    graph = trace(lambda x, w, b, y: x @ w + b - y, (random(6, 4), random(4, 6), random(6), random(6, 6)), {}).graph
    assert [str(spec.shape) for spec in graph.input_specs] == ["(rows0, 4)", "(4, 6)", "(6,)", "(rows0, 6)"]
    assert not graph.guards


def test_a_new_length_compiles_nothing(monkeypatch):
    layer = gk.jit(function := lambda x, w, b: np.tanh(x @ w + b).mean(0))
    layer(random(1, 4), w := random(4, 6), b := random(6))
    monkeypatch.setattr("graphkiln.jitting.compile", None)
    monkeypatch.setattr("graphkiln.jitting._RECENT", 2)
    for rows in (7, 100, 1, 4, 7):
        assert_same(layer(x := random(rows, 4), w, b), function(x, w, b))
    with pytest.raises(gk.GraphkilnError, match=r"lengths.py:\d+: matmul of float32\[7, 4\] and float32\[5, 6\]"):
        layer(x, random(5, 6), b)
    with pytest.raises(ValueError, match=r"add of float32\[7, 6\] and float32\[3\]"):
        layer(x, w, b[:3])


def test_code_that_needs_a_real_int_still_runs():
    ours = gk.jit(function := lambda x: (x, json.dumps(x.shape)))
    for rows in (2, 3):
        assert_same(ours(x := random(rows, 4)), function(x))


def test_a_length_from_data_cannot_decide_a_branch():
    with pytest.raises(gk.GraphkilnError, match=r"lengths.py:\d+: .*depends on an array's values"):
        gk.jit(lambda x: x if len(x[x > 0]) > 1 else -x)(POSITIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_benchmarked_functions_are_one_kernel(name):
    assert len(plan_of(trace(FUNCTIONS[name], arguments(name, rows=8), {}).graph).steps) == 1
