"""`gk.jit` traces again when something that the function reads from outside has changed."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import jitting
from tests.support import f32

X = f32(2, 4)
SCALE, CONFIG, factor = 1.0, {"shift": [0.0]}, 0


class Layer:
    bias = 0.0

    def __init__(self):
        self.factor = 1.0

    @property
    def doubled(self):
        return 2 * self.factor

    def __call__(self, x):
        return x * self.doubled + self.bias


class Stack:
    def __init__(self):
        self.t, self.layers, self.calls = 1.0, [Layer(), Layer()], 0

    @gk.jit
    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = layer(x)
        return helper(x) / self.t


def helper(x):
    return x * SCALE + CONFIG["shift"][0]


@pytest.mark.parametrize(
    "change",
    [
        lambda stack, patch: setattr(stack, "t", 2.0),
        lambda stack, patch: setattr(stack.layers[0], "factor", 3.0),
        lambda stack, patch: stack.layers.append(Layer()),
        lambda stack, patch: patch.setattr(Layer, "bias", 1.0),
        lambda stack, patch: patch.setitem(globals(), "SCALE", 5.0),
        lambda stack, patch: patch.setitem(CONFIG, "shift", [7.0]),
    ],
)
def test_a_change_is_seen(change, monkeypatch):
    before = (stack := Stack()).forward(X)
    change(stack, monkeypatch)
    assert stack.forward(X).tolist() == Stack.forward.__wrapped__(stack, X).tolist() != before.tolist()


def test_a_closure():
    function = gk.jit(lambda x: x + step)
    for step in 1.0, 2.0, 1.0:
        assert function(X).tolist() == (X + step).tolist()


def test_nothing_else_traces_again(monkeypatch):
    traces, trace, stack = [], jitting.trace, Stack()
    monkeypatch.setattr(jitting, "trace", lambda *args: traces.append(1) or trace(*args))
    for number, t in enumerate([1.0, 2.0, 1.0, 2.0]):
        stack.t, stack.unread = float(str(t)), number
        monkeypatch.setitem(globals(), "factor", number)  # Only an attribute of that name is read.
        stack.forward(X)
    assert len(traces) == 2


@pytest.mark.parametrize("number", [-1, 0, 2**63, -(2**63)])
@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint8"])
def test_an_integer_of_another_sign_compares(dtype, number):
    x, compare = np.array([0, 1, np.iinfo(dtype).max], dtype), lambda x: (x > number, x == number, number >= x)
    np.testing.assert_array_equal(gk.jit(compare)(x), compare(x))
