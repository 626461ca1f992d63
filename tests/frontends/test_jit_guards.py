"""`gk.jit` reads what is outside the function as it is at each call, and takes floats as run-time values."""

import array
import collections
import copy
import dataclasses
import functools
import gc
import json
import math
import operator
import os
import random
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import jitting
from graphkiln.ir.interpreter import interpret
from tests import support
from tests.frontends.against_numpy import assert_same, by_numpy

X = support.random(2, 4)
SCALE, CONFIG, factor = 1.0, {"shift": [0.0]}, 0


@pytest.fixture
def made(monkeypatch):
    """The traces and the compiled graphs. The interpreter runs those, which is quicker than compiling them."""
    found, trace = SimpleNamespace(traces=0, graphs=[]), jitting.trace

    class Interpreted:
        def __init__(self, graph, *_, **__):
            found.graphs.append(graph)
            self.run = functools.partial(interpret, graph)

    def counted(*args):
        found.traces += 1
        return trace(*args)

    monkeypatch.setattr(jitting, "compile", Interpreted)
    monkeypatch.setattr(jitting, "trace", counted)
    return found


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


def test_nothing_else_traces_again(made, monkeypatch):
    stack = Stack()
    for number, t in enumerate([1.0, 2.0, 1.0, 2.0]):
        stack.t, stack.unread = float(str(t)), number
        monkeypatch.setitem(globals(), "factor", number)  # Only an attribute of that name is read.
        stack.forward(X)
    assert made.traces == 2


def weights():
    return support.random(4, 4).copy()


W = weights()
Pair = collections.namedtuple("Pair", ["w", "b"])


class Dense:
    def __init__(self, w):
        self.w = w

    @property
    def doubled(self):
        return self.w.T * 2

    def __call__(self, x):
        return x @ (self.w * 2)


class Child(Dense):
    def __call__(self, x):
        return super().__call__(x) + 1


class Counting(Dense):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x @ (self.w * 2)


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


def project(x, w):
    return x @ (w + 1)


def applied(function, x):
    return function(x)


def of_global(x):
    return x @ (W.T * 2)


def by_import(x):
    from tests.frontends.test_jit_guards import W

    return x @ (W * 2)


def holding(make, use):
    def build(w):
        held = make(w)
        return lambda x: use(x, held)

    return build


# Each makes a function of `x` that reads `w`.
READ_IN_PLACE = {
    "cell": lambda w: lambda x: x @ w,
    "global": lambda w: of_global,
    "default": lambda w: lambda x, w=w, *, v=w: x @ (w * v),
    "partial": lambda w: functools.partial(project, w=w),
    "helper": lambda w: lambda x: project(x, w),
    "callback": lambda w: lambda x: applied(lambda y: np.tanh(y @ (w * 2)), x),
    "view": holding(lambda w: w.T[::-1, 1:], lambda x, view: x @ view),
    "transposed": holding(lambda w: w.T, lambda x, view: x @ view),
    "read-only view": holding(lambda w: np.broadcast_to(w, (4, 4)), lambda x, view: x @ view),
    "element": lambda w: lambda x: x * w[1, 2] + w.sum(),
    "looked up": lambda w: lambda x: w[x.argmax(1) - 2],
    "returned": lambda w: lambda x: w,
    "items": holding(lambda w: {"layers": [Pair(w, 1)]}, lambda x, p: x @ (p["layers"][0].w * 2)),
    "values": holding(lambda w: {"w": w}, lambda x, p: sum(x @ (w * 2) for w in p.values())),
    "callable object": Dense,
    "super": Child,
    "property": holding(Dense, lambda x, dense: x @ dense.doubled),
    "list of objects": holding(lambda w: [Dense(w), Child(w)], lambda x, layers: [layer(x) for layer in layers]),
    "getattr": holding(Dense, lambda x, dense: x @ (getattr(dense, "W".lower()) * 2)),
}
GUARDED = {
    "inverse": lambda w: lambda x: x @ np.linalg.inv(w + 9 * np.eye(4)),
    "singular value": lambda w: lambda x: x * (w / np.linalg.norm(w, 2))[0],
    "function in a list": holding(lambda w: [of_global], lambda x, steps: steps[0](x)),
    "import": lambda w: by_import,
    "slot": holding(Slotted, lambda x, held: x @ (held.w * 2)),
    "deque": holding(lambda w: collections.deque([w]), lambda x, held: x @ (held[0] * 2)),
    "bound method": holding(lambda w: w.copy, lambda x, held: x @ held()),
    "cached": holding(lambda w: functools.cache(lambda: w), lambda x, held: x @ (held() * 2)),
    "identity": lambda w: lambda x: x @ (w * 2) if w is W else x,
    "changes itself": Counting,
}


@pytest.mark.parametrize("name", READ_IN_PLACE | GUARDED)
def test_a_write_to_an_array_is_seen(name, made, monkeypatch):
    monkeypatch.setitem(globals(), "W", w := weights())
    function = (READ_IN_PLACE | GUARDED)[name](w)
    ours = gk.jit(function)
    for _ in range(3):
        assert_same(ours(X), function(X))
        w[1, 2] += 1
    assert len(made.graphs) == 1 or name in ("inverse", "singular value")
    assert made.traces == 1 or name in GUARDED


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_compiled_code_reads_an_array_as_it_is(device):
    w = weights()
    ours = gk.jit(function := lambda x, s: x @ (w.T * 2) * s, device=device)
    for s in 0.5, 3.0:
        assert_same(ours(X, s), function(X, s))
        w[1, 2] += 1


def test_a_jitted_helper_reads_its_arrays_in_place(made, monkeypatch):
    monkeypatch.setitem(globals(), "W", w := weights())
    helper = gk.jit(of_global)
    ours = gk.jit(lambda x: -helper(x))
    for _ in range(2):
        w[1, 2] += 1
        assert_same(ours(X), -of_global(X))
    assert made.traces == 1


def test_an_array_that_python_branches_on(made):
    w = np.ones(4, "float32")
    ours = gk.jit(function := lambda x: x * float(w[0]) if w.sum() > 0 else -x)
    for w[:] in 1, 2, -1:
        assert_same(ours(X), function(X))


def test_a_replaced_array_compiles_nothing_and_is_freed(made):
    ours, old = gk.jit(dense := Dense(weights())), []
    for _ in range(3):
        old.append(weakref.ref(dense.w))
        dense.w = dense.w + 1
        assert_same(ours(X), dense(X))
    gc.collect()
    assert len(made.graphs) == 1 and not any(array() is not None for array in old)


def test_a_replaced_array_is_freed_by_the_traces_for_other_shapes(made):
    held, old = SimpleNamespace(w=weights()), []
    ours = gk.jit(lambda x: x.sum() * held.w)
    for shape in (1, 1), (2, 1), (2, 2), (2, 3):
        old.append(weakref.ref(held.w))
        held.w = held.w + 1
        ours(np.ones(shape))
    gc.collect()
    assert not any(array() is not None for array in old)


def test_an_array_that_the_function_makes_on_its_first_call(made):
    cache = {}
    ours = gk.jit(lambda x: x * cache.setdefault("w", np.ones(4, "float32")))
    for times in 1, 2, 3:
        assert_same(ours(X), X * times)
        cache["w"] += 1


def test_a_later_global_hides_a_builtin(made, monkeypatch):
    ours = gk.jit(lambda x: x * pow(2, 1))
    ours(X)
    monkeypatch.setitem(globals(), "pow", lambda *_: 3)
    assert_same(ours(X), X * 3)


def test_only_a_read_only_array_is_a_constant(made):
    w = weights()
    w.flags.writeable = False
    ours = gk.jit(lambda x: x @ w)
    assert_same(ours(X), X @ w)
    w.flags.writeable = True
    w[0] += 1
    assert_same(ours(X), X @ w)
    assert [len(graph.inputs) for graph in made.graphs] == [1, 2]


@dataclasses.dataclass
class Settings:
    scale: float = 1.0

    def __getitem__(self, _):
        return self.scale


class Forwarding:
    def __init__(self):
        self.__dict__["values"] = {"scale": 1.0}

    def __getattr__(self, name):
        return self.values[name]

    def __setattr__(self, name, value):
        self.values[name] = value


def stores_the_same_name(x, settings, log=Settings()):  # noqa: B008
    log.scale = 0
    return x * settings.scale


def set_scale(held):
    held.scale = 3.0


def set_last(held):
    held[-1] = 3


class Scales(list):
    def add(self, x):
        return x + self[-1]


class Tripled(Settings):
    def __getitem__(self, _):
        return 3.0


def local():
    held = threading.local()
    held.scale = 1.0
    return held


VALUES = {
    "name that is also stored": (Settings, stores_the_same_name, set_scale),
    "special method": (Settings, lambda x, held: x * held[0], set_scale),
    "asdict": (Settings, lambda x, held: x * dataclasses.asdict(held)["scale"], set_scale),
    "vars": (Settings, lambda x, held: x * sum(vars(held).values()), set_scale),
    "attrgetter": (Settings, lambda x, held: x * operator.attrgetter("scale")(held), set_scale),
    "copy": (Settings, lambda x, held: x * copy.copy(held).scale, set_scale),
    "new attribute": (SimpleNamespace, lambda x, held: x * getattr(held, "scale", 1), set_scale),
    "__getattr__": (Forwarding, lambda x, held: x * held.scale, set_scale),
    "thread's own": (local, lambda x, held: x * held.scale, set_scale),
    "long list": (lambda: [1] * 999, lambda x, held: x * held[-1], set_last),
    "bytearray": (lambda: bytearray(2), lambda x, held: x * held[-1], set_last),
    "array": (lambda: array.array("i", [1]), lambda x, held: x * held[-1], set_last),
    "ChainMap": (collections.ChainMap, lambda x, held: x * held.get(-1, 1), set_last),
    "set": (set, lambda x, held: x * len(held), lambda held: held.add(1)),
    "list's own add": (lambda: Scales([1]), lambda x, held: held.add(x), set_last),
    "record": (lambda: np.ones(1, "f,f")[0], lambda x, held: x * held[-1], set_last),
    "polynomial": (lambda: np.polynomial.Polynomial([1.0]), lambda x, held: x * held(2), lambda p: set_last(p.coef)),
    "mask": (lambda: np.ma.array([2.0], mask=[0]), lambda x, held: x * held.filled(0), lambda m: set_last(m.mask)),
    "class": (Settings, lambda x, held: x * held[0], lambda held: setattr(held, "__class__", Tripled)),
    "code": (lambda: lambda x: x, lambda x, held: held(x), lambda f: setattr(f, "__code__", (lambda x: -x).__code__)),
    "method": (Layer, lambda x, held: held(x), lambda held: setattr(held, "factor", 3.0)),
}


@pytest.mark.parametrize(("make", "use", "change"), VALUES.values(), ids=VALUES)
def test_a_change_to_a_python_value_is_seen(make, use, change, made):
    held = make()
    ours = gk.jit(function := lambda x: use(x, held))
    ours(X)
    before, traces = ours(X), made.traces
    assert ours(X).tolist() == before.tolist() and made.traces == traces
    change(held)
    assert ours(X).tolist() == function(X).tolist() != before.tolist()


def test_the_environment_is_seen(made, monkeypatch):
    for function in lambda x: x * int(os.environ["TIMES"]), lambda x: x * int(os.getenv("TIMES")):
        ours = gk.jit(function)
        for times in "23":
            monkeypatch.setenv("TIMES", times)
            assert_same(ours(X), function(X))


def test_a_value_that_the_function_both_changes_and_reads(made):
    settings = Settings()

    def function(x):
        settings.scale += 1
        return x * settings.scale

    ours = gk.jit(function)
    assert_same([ours(X) for _ in range(3)], [X * 2, X * 3, X * 4])


def test_what_cannot_be_followed_is_refused(made):
    rng, numbers, state = np.random.default_rng(0), iter(range(9)), SimpleNamespace(total=0)

    def accumulate(x):
        state.total = state.total + x
        return state.total

    gk.jit(accumulate)(X)
    for function, message in [
        (lambda x: x + rng.normal(), "draws random numbers"),
        (lambda x: x + np.random.rand(), "draws random numbers"),
        (lambda x: x + np.random.default_rng().normal(), "draws random numbers"),
        (lambda x: x + random.random(), "draws random numbers"),
        (lambda x: x + next(numbers), "range_iterator"),
        (lambda x: x * globals()["SCALE"], "calls globals, eval or exec"),
        (accumulate, "an earlier call stored"),
    ]:
        with pytest.raises(gk.GraphkilnError, match=message):
            gk.jit(function)(X)


@pytest.mark.parametrize(
    ("function", "traces"),
    [
        (lambda x, s: (x * s, s - x, x / s, abs(x) ** s, x > s, s, -s, abs(s), x * (1 - s) ** 2 / len(x) * s), 1),
        (lambda x, s: (np.where(x > 0, x, s), x.clip(-s, s), np.maximum(x, s), np.full_like(x, s), s * W[0]), 1),
        (lambda x, s: (x * np.float32(s), x * np.exp(s), np.array([s, 1]), np.pad(x, 1, constant_values=s)), 1),
        (lambda x, s: (np.isclose(x, s, atol=abs(s)), np.linspace(0, s, 3), np.nan_to_num(x, nan=s), s * len(x)), 1),
        (lambda x, s: (np.quantile(W, abs(s) / 4), np.percentile(W, abs(s)), np.append(x, s), np.isin(x, [s])), 1),
        (lambda x, s: x * s if s > 0 and isinstance(s, float) else -x, 2),
        (lambda x, s: x * max(s, 1.0) if s else x, 2),
        (lambda x, s: x * math.exp(s), 4),
        (lambda x, s: (x, f"{s:.2f}", int(s), round(s), s.is_integer()), 4),
        (lambda x, s: (x, json.dumps(s)), 4),
        (lambda x, s: x * s if type(s) is float else x, 4),
        (lambda x, s: x if np.exp(s) > 2 else -x, 4),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_float_is_a_run_time_value(function, traces, dtype, made):
    ours, x = gk.jit(function), (X * 3).astype(dtype)
    for s in 0.1, 2.5, -0.3, 3.0, 0.1:
        assert_same(ours(x, s), by_numpy(function, x, s), **({"rtol": 2e-3} if dtype == "float16" else {}))
    assert made.traces == traces


def test_a_float_that_the_function_stores_or_whose_error_it_catches(made):
    settings = Settings()

    def accumulate(x, step):
        settings.scale += step
        return x * settings.scale

    def divide(x, s):
        try:
            return x * (1 / s)
        except ZeroDivisionError:
            return x

    ours = gk.jit(accumulate)
    assert_same([ours(X, step) for step in (1.0, 1.0, 2.0)], [X * 2, X * 3, X * 5])
    ours = gk.jit(divide)
    assert_same([ours(X, s) for s in (0.0, 2.0, 0.0)], [X, X / 2, X])


def test_a_float_keeps_pythons_and_numpys_exact_values(made):
    ours = gk.jit(function := lambda x, s: (x + s, 1 / s, s**0.5 if s > 0 else s))
    x = np.zeros(1, "float16")
    for s in 1 + 2**-11 + 2**-30, 1e300, math.inf, -math.inf, math.nan:  # The first rounds down by way of float32.
        assert repr(ours(x, s)) == repr(by_numpy(function, x, s))
    with pytest.raises(ZeroDivisionError):
        ours(x, 0.0)


@pytest.mark.parametrize("number", [-1, 0, 2**63, -(2**63)])
@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint8"])
def test_an_integer_of_another_sign_compares(dtype, number):
    x, compare = np.array([0, 1, np.iinfo(dtype).max], dtype), lambda x: (x > number, x == number, number >= x)
    np.testing.assert_array_equal(gk.jit(compare)(x), compare(x))
