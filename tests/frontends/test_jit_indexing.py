"""Indexing and assignment in traced functions, against NumPy."""

import threading
from functools import partial

import numpy as np
import pytest
from numpy import zeros

import graphkiln as gk
from tests.frontends.against_numpy import Interpreted, agrees_or_refuses, assert_same, same_as_numpy
from tests.support import random

X = random(5, 4)


def random_key(rng, shape):
    """Often not a valid one. Its arrays are to be constants or arguments."""

    def bound():
        return [None, int(rng.integers(-6, 7))][rng.integers(2)]

    def item(axis):
        lengths = shape[axis : axis + rng.integers(1, 3)] or (2,)
        return [
            lambda: int(rng.integers(-3, 3)),
            lambda: slice(bound(), bound(), [None, 1, 2, -1, -2][rng.integers(5)]),
            lambda: slice(None),
            lambda: [None, None, ..., ..., True][rng.integers(5)],
            lambda: rng.integers(-2, 2, [(3,), (2, 1), (3,), ()][rng.integers(4)]),
            lambda: np.int32(rng.integers(-2, 2)),
            lambda: rng.random(lengths) < 0.6,
        ][rng.choice(7, p=[0.15, 0.2, 0.1, 0.17, 0.23, 0.05, 0.1])]()

    return [item(axis) for axis in range(rng.integers(1, 5))]


@pytest.mark.parametrize("seed", range(6))
def test_random_keys(seed):
    rng, valid = np.random.default_rng(seed), 0
    for _ in range(50):
        key = random_key(rng, (5, 3, 4, 2))
        traced = [place for place, item in enumerate(key) if hasattr(item, "dtype") and rng.random() < 0.6]

        def function(x, *indices, key=key, traced=traced):
            index = tuple((dict(enumerate(key)) | dict(zip(traced, indices, strict=True))).values())
            filled, numbered, through, summed = x + 0, x + 0, x + 0, x + 0
            filled[index] = 7
            numbered[index] = np.arange(x[index].size).reshape(x[index].shape)
            part = through[index]
            part += 1
            np.add.at(summed, index, 2)
            return x[index], filled, numbered, through, summed

        ours = Interpreted(function)
        for rows in (5, 3):
            args = random(rows, 3, 4, 2, dtype="int64"), *(key[place] for place in traced)
            try:
                valid += agrees_or_refuses(ours, function, *args)
            except Exception as error:
                error.add_note(f"{key}, traced {traced}, {rows} rows")
                raise
    assert valid > 40


def columns(x):
    out = np.zeros((len(x), 4))
    out[:, 0] = x.sum(1)
    out[:, 1:3] += x[:, ::2]
    out[-1] = 1
    return out


def views_and_bases(x):
    y = x * 2
    row, flat, transposed, (left, right) = y[1], y.reshape(-1), y.T, np.split(y, 2, axis=1)
    row += 1
    flat[::3] = 0
    transposed[2, 1:] *= -1
    y[:, 0] -= right[:, 1]
    np.flip(left)[0] = 9
    y[1:] = y[:-1]
    return y, row, flat, transposed, left, y.diagonal()


def copies_stay_apart(x):
    y = x * 2
    parts = y[[0, 1]], y.copy(), y.flatten(), y[:, 0].astype("f"), np.array(y), y[0, 0], np.roll(y, 0), y[y > 0]
    np.asarray(y)[...] = 0
    return y, parts


def outs(x):
    total, cell, counts = np.empty(4, "f"), np.zeros((len(x), 2), "f"), np.ones(x.shape, int)
    np.sum(x, axis=0, out=total)
    np.multiply(x[:, 0], 2, cell[:, 1])
    np.negative(counts, out=counts, where=x > 0)
    np.clip(cell, -1, 1, out=cell)
    np.copyto(total[:2], 5)
    return total, cell, counts, np.divide(1, x, out=np.zeros_like(x), where=x > 0)


def masks(x):
    y = x.copy()
    y[y < 0] = 0
    y[x[:, 0] > 0, 1:] = -1
    y[x > 1] *= 2
    y[:, np.array([True, False, True, False])] += 1
    np.putmask(y, x < -1, [1, 2, 3])
    return y


def scatters(x):
    labels = x.argmax(1)
    hot, sums, last = np.zeros(x.shape), zeros((4, 4), "f"), np.full(4, -1)
    hot[np.arange(len(x)), labels] = 1
    np.add.at(sums, labels, x)
    np.maximum.at(sums, (0, labels), x[:, 0])
    last[labels] = np.arange(len(x))
    np.put_along_axis(hot, x.argmin(1)[:, None], -1, 1)
    hot.put([0, 5], [8, 9])
    np.fill_diagonal(sums, x[0])
    return hot, sums, last


def methods(x):
    y, z = x + 1, np.empty_like(x)
    y[1:].sort(0)
    z.fill(3)
    z[0] = [x[0, 0], 1, 2, x.sum()]
    return y, z, x[abs(x[0, 0]).astype(int) :][:2]


def constant_first(x):
    table = np.zeros((3, 4))
    row, square = table[1], np.eye(4) + 1
    for i, j in np.ndindex(3, 4):
        table[i, j] = i * j
    scale = float(np.linalg.det(square)) + table.tolist()[2][3] + int(row.argmax())
    row[1:] = x[0, 1:]
    square.reshape(-1)[:4] = table[1]
    return table * scale, square


def helper(rows):
    return np.ones((rows, 2), "f")


def through_helpers(x):
    out = helper(len(x))
    out[:, 1] = np.float32(x[:, 0])
    return out


def recurrence(x):
    out = np.empty_like(x.T)
    out[0] = x[:, 0]
    for t in range(1, len(out)):
        out[t] = 0.9 * out[t - 1] + x[:, t]
    return out


WRITERS = [
    columns,
    views_and_bases,
    copies_stay_apart,
    outs,
    masks,
    scatters,
    methods,
    constant_first,
    through_helpers,
    recurrence,
]


@pytest.mark.parametrize("function", WRITERS)
def test_assignment(function):
    ours = Interpreted(function)
    for rows in (5, 2, 9):
        assert_same(ours(random(rows, 4)), function(random(rows, 4)))
    assert len(ours.traces) == 1
    for rows in (1, 0):
        agrees_or_refuses(ours, function, random(rows, 4))


@pytest.mark.parametrize("function", [columns, views_and_bases, masks, scatters, recurrence])
def test_compiled_assignment(function):
    ours = gk.jit(function)
    for rows in (5, 2, 70):
        assert_same(ours(random(rows, 4)), function(random(rows, 4)))


def test_a_reshape_is_a_view_only_of_c_order():
    def clear(x):
        y = x * 2
        y.reshape(-1)[0] = 0
        return y

    ours = gk.jit(clear)
    assert_same(ours(X), clear(X))
    with pytest.raises(gk.GraphkilnError, match="perhaps shares memory"):
        ours(np.asfortranarray(X))


class Layer:
    def __call__(self, x):
        return columns(x)

    def buffer(self):
        make = np.zeros  # No proxy reaches a local variable.
        return make(4)

    def element(self, x):
        self.buffer()[0] = x.sum()

    def part(self, x):
        self.buffer()[:] = x[0]

    def add(self, x):
        total = self.buffer()
        total += x[0]


def test_callables_of_other_kinds_get_proxies():
    for function in (Layer(), Layer().__call__, partial(columns), lambda x: gk.jit(columns)(x) + 1):
        same_as_numpy(function, X, engine=Interpreted)


def look_up(table, ids, *, then, bias=X):
    return then(table[ids] + bias[ids % 5])


class Embedding:
    table = random(7, 4)

    def __call__(self, ids):
        return self.widen(self.table[ids]).sum() + look_up(self.table, ids, then=columns)

    def widen(self, x):
        out = np.ones((len(x), 6))
        out[:, 1:5] = x
        return out


class Doubled(Embedding):
    def widen(self, x):
        return self.table.sum() * super().widen(np.zeros(4)[None]) + x.sum()


@pytest.mark.parametrize("model", [Embedding(), Doubled()])
def test_parameters_and_self_get_proxies(model):
    same_as_numpy(model, np.array([3, 0, 6]), engine=Interpreted)


def writes_argument(x):
    x[0, 1:][0] = 1


def writes_global(x):
    X[0] = x[0]


def writes_broadcast(x):
    np.broadcast_to(x + 1, (2, 5, 4))[0] = 1


@pytest.mark.parametrize(
    ("function", "line", "message"),
    [
        (writes_argument, 1, "only an array that was computed from the arguments can be written"),
        (writes_global, 1, "only an array that was computed from the arguments can be written"),
        (writes_broadcast, 1, "assignment destination is read-only"),
        (Layer().element, 1, ".*an array that the trace did not make"),
        (Layer().part, 1, ".*an array that the trace did not make"),
        (Layer().add, 2, "only an array that"),
    ],
)
def test_what_cannot_be_written_is_an_error_at_its_line(function, line, message):
    with pytest.raises(gk.GraphkilnError, match=f"indexing.py:{function.__code__.co_firstlineno + line}: {message}"):
        gk.jit(function)(X.copy())
    assert (random(5, 4) == X).all()


def test_an_index_out_of_range_fails_the_run_at_its_line():
    pick = gk.jit(function := lambda x, i: x[i])
    with pytest.raises(gk.GraphkilnError, match=f"indexing.py:{function.__code__.co_firstlineno}.*index 5"):
        pick(X, np.array([0, 5]))


calls = 0


def test_the_copy_that_is_traced_behaves_as_the_function():
    seen, local_calls = [], 0

    def function(x, act=helper, *, maker=np.zeros):
        global calls
        nonlocal local_calls
        calls, local_calls = calls + 1, local_calls + 1
        thread = threading.Thread(target=lambda: seen.append(type(np.ones(1))))
        thread.start()
        thread.join()
        seen.extend([act is helper, maker is np.zeros, isinstance(x, np.ndarray), np.isscalar(x.sum())])
        return x

    before = calls
    Interpreted(function)(X)
    assert (calls - before, local_calls, seen) == (1, 1, [np.ndarray, True, True, True, True])


def test_code_that_needs_real_arrays_still_runs():
    def function(x):
        order, raw = np.arange(len(x)), np.zeros(4, "uint8")
        memoryview(raw)[0] = 3
        np.random.default_rng(0).shuffle(order)
        return x[order] + raw

    same_as_numpy(function, X)
