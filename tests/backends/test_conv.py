"""Convolutions, against the interpreter and PyTorch."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import graphkiln as gk
from graphkiln import ops
from graphkiln.engine.building import build_program, plan_for
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences, first_non_finite
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.kernel import Conv, key
from graphkiln.ir.plan.tuning import Knobs, Tuning
from graphkiln.runtime.storage.cache import Cache
from tests.support import (
    CPUS,
    HOST,
    check,
    compile_for,
    every_backend,
    every_gpu,
    graph_of,
    plan_of,
    random,
    sources_of,
)


@dataclass(frozen=True)
class Case:
    lengths: tuple
    channels: int
    filters: int
    taps: tuple
    stride: tuple | int = 1
    dilation: tuple | int = 1
    padding: tuple | int = 0
    groups: int = 1
    transposed: bool = False
    batch: int = 1

    @classmethod
    def drawn(cls, seed, widest=40, longest=70):
        rng = np.random.default_rng(seed)
        rank = int(rng.choice([1, 1, 2, 2, 3]))

        def each(*options):
            return tuple(map(int, rng.choice(options, rank)))

        taps = each(*{1: range(1, 13), 2: (1, 2, 3, 3, 5), 3: (1, 2, 3)}[rank])
        taps, dilation = (taps[:1] * rank if rng.random() < 0.5 else taps), each(1, 1, 1, 2, 3)
        groups = int(rng.choice([1, 1, 1, 2, 5]))
        channels, filters = (groups * int(rng.choice([1, *rng.integers(2, widest, 3)])) for _ in "cf")
        lengths = tuple(
            (k - 1) * d + int(rng.integers(3, longest // rank**2 + 4)) for k, d in zip(taps, dilation, strict=True)
        )
        stride = each(1, 2, 3, 4) if rng.random() < 0.4 else 1
        padding = tuple(zip(each(0, 1, 2), each(0, 1), strict=True))
        return cls(
            lengths, channels, filters, taps, stride, dilation, padding, groups, rng.random() < 0.3, 1 + seed % 3
        )

    @property
    def weight(self):
        first, second = (self.channels, self.filters)[:: 1 if self.transposed else -1]
        return random(first, second // self.groups, *self.taps) / np.float32(
            np.sqrt(self.channels * np.prod(self.taps))
        )

    @property
    def x(self):
        return random(self.batch, self.channels, *self.lengths)

    def __call__(self, x, weight=None):
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        function = ops.conv_transpose if self.transposed else ops.conv
        return function(x, self.weight if weight is None else weight, random(self.filters), **options)

    def graph(self, around=lambda conv, x: conv(x)):
        return graph_of(lambda x: around(self, x), x=["batch", self.channels, *"abc"[: len(self.lengths)]])

    def by_torch(self):
        x, w, bias = map(torch.from_numpy, (self.x, self.weight, random(self.filters)))
        pads, options = (
            np.ravel(self.padding[::-1]),
            {"stride": self.stride, "dilation": self.dilation, "groups": self.groups},
        )
        if not self.transposed:
            return getattr(torch, f"conv{len(self.taps)}d")(
                torch.nn.functional.pad(x, list(pads)), w, bias, **options
            ).numpy()
        y = getattr(torch, f"conv_transpose{len(self.taps)}d")(x, w, bias, **options).numpy()
        return y[
            (
                ...,
                *(
                    slice(before, max(n - after, 0))
                    for (before, after), n in zip(self.padding, y.shape[2:], strict=True)
                ),
            )
        ]


def fused(conv, x):
    """With something to compute before the conv and after it."""
    return ops.tanh(conv(ops.sin(x * random(conv.channels, *[1] * len(conv.taps)))))


def test_the_interpreter_agrees_with_torch():
    for case in map(Case.drawn, range(150)):
        if (expected := case.by_torch()).size:
            (y,) = interpret(case.graph(), {"x": case.x}).values()
            np.testing.assert_allclose(y, expected, atol=1e-5, err_msg=str(case))


@pytest.mark.parametrize("seed", range(36))
def test_random_convs_on_the_cpu(seed):
    case = Case.drawn(seed)
    graph = case.graph(fused) if seed % 4 else graph_of(case, x=case.x)
    shorter = [replace(case, lengths=tuple(n - less for n in case.lengths), batch=b) for less, b in ((1, 2), (0, 0))]
    others = shorter if seed % 4 and not case.transposed else []
    check(graph, *({"x": each.x} for each in (*others, case)), device=CPUS[seed // 4 % len(CPUS)], atol=1e-4)


@every_gpu
@pytest.mark.parametrize("seed", range(8))
def test_random_convs_on_the_gpu(device, seed):
    case = Case.drawn(seed, widest=20, longest=20)
    check(case.graph(fused) if seed % 2 else graph_of(case, x=case.x), {"x": case.x}, device=device)


@every_backend
@pytest.mark.parametrize(
    "case",
    [
        Case((9,), 4, 6, (3,), 2, groups=2, padding=1),
        Case((3, 4), 3, 2, (2, 3), 2, transposed=True),
        Case((3, 4), 5, 70, (3, 3), padding=1),  # The patches take the order of the weights.
        Case((7, 6), 70, 70, (5, 5), padding=1, groups=70),
        Case((20,), 8, 16, (11,), groups=8),
        Case((20,), 16, 16, (3,), groups=8),
    ],
)
def test_weights_may_be_an_input(device, case):
    feeds = {"x": case.x, "w": case.weight}
    check(graph_of(case, **feeds), feeds, device=device)


@pytest.mark.parametrize("dtype", ["float64", "int32", "float16"])
def test_other_dtypes(dtype):
    x, w = random(2, 5, 20, dtype=dtype), random(7, 5, 3, dtype=dtype)
    check(graph_of(lambda x: ops.conv(x, w, padding=1), x=x), {"x": x}, rtol=1e-3 if dtype == "float16" else 1e-12)


def conv_kernel(graph, device=HOST):
    (placed,) = (placed for placed in plan_for(graph, device).steps.values() if isinstance(placed.call.kernel, Conv))
    return placed


def error_under(case, device=HOST, **choices):
    graph = case.graph()
    tuning = Tuning({key(conv_kernel(graph, device).call.kernel): choices})
    executor = device.load(build_program(plan_for(graph, device, tuning=tuning), Cache())[0], 2).executor()
    actual, expected = executor.run({"x": case.x})["y0"], interpret(graph, {"x": case.x})["y0"]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "case",
    [
        *(Case((300,), 50, 70, (taps,), dilation=d, padding=taps) for taps, d in ((3, 1), (4, 20), (7, 3), (11, 5))),
        Case((19, 30), 33, 20, (3, 3), padding=1, batch=2),
    ],
    ids=lambda case: "x".join(map(str, case.taps)),
)
def test_every_size_of_transform_is_accurate(case):
    placed, knobs = conv_kernel(case.graph()), Knobs()
    assert placed.backend.schedule(placed.call.kernel, knobs).points > 0
    for points in knobs.options["points"]:
        assert error_under(case, points=points, panels=1 + points % 4 // 2, block=16 + points) < 1e-5


def test_winograd_can_be_turned_off():
    case = Case((64,), 32, 32, (7,), padding=3)
    x = case.x
    x[0, 3, 30] = np.inf
    for on in True, False:
        y = gk.compile(case.graph(), winograd=on)(x)
        assert np.flatnonzero(~np.isfinite(y[0, 0])).tolist() == list(range(27, 34))
        assert on == any("to_points" in source.text for source in sources_of(case.graph(), winograd=on)[1])


def test_check_blames_the_node_before_a_winograd_conv_and_not_its_kernel():
    def network(x):
        with x.builder.scope("root"):
            x = x.builder.name("rooted", ops.sqrt(x))
        return case(case(x))

    case = Case((64,), 32, 32, (7,), padding=3)
    x = abs(case.x)
    x[0, 3, 30] = -1
    captured = capture(call_of(gk.compile(graph_of(network, x=x)).session, {"x": x}))
    assert not list(divergences(captured, 1e-4))
    found = first_non_finite(captured.graph, captured.leaves)
    assert (found.node, found.n_nan) == ("root", 1)


@every_backend
def test_a_transposed_conv_multiplies_no_inserted_zero(device):
    x = np.zeros((1, 2, 4), "f")
    x[0, 0, 1] = np.inf
    graph = graph_of(lambda x: ops.conv_transpose(x, np.ones((2, 2, 3), "f"), stride=2), x=x)
    assert compile_for(device, graph, winograd=False)(x)[0, 0].tolist() == [0, 0, *[np.inf] * 3, 0, 0, 0, 0]


def test_a_residual_unit_is_two_kernels():
    def unit(x):
        def snake(y):
            return y + ops.sin(y * random(32, 1)) ** 2

        x = Case((1,), 8, 32, (4,), 2, padding=1, transposed=True)(x)
        return (x + Case((1,), 32, 32, (1,))(snake(Case((1,), 32, 32, (7,), padding=3)(snake(x))))).swapaxes(1, 2)

    graph = graph_of(lambda x: unit(x.swapaxes(1, 2)), x=["batch", "n", 8])
    assert [step.about.op for step in plan_of(graph).steps][:2] == ["conv", "conv"]
    assert not re.search("gather|scatter|strided", "".join(source.text for source in sources_of(graph)[1]))
    check(graph, {"x": random(2, 50, 8)}, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"stride": 0}, "stride must be fixed and positive"),
        ({"dilation": (1, 1)}, "one entry for each of 1 spatial axes"),
        ({"padding": [(1, 2, 3)]}, "a pair"),
        ({"groups": 4}, "in 4 groups"),
        ({"groups": 2}, "needs the 8 channels that its weights take, not 4"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        graph_of(lambda x: ops.conv(x, random(6, 4, 3), **options), x=[1, 4, 9])


def test_an_input_shorter_than_the_taps_is_refused():
    model = gk.compile(Case((1,), 2, 2, (5,)).graph())
    assert model(random(1, 2, 4)).shape == (1, 2, 0)
    with pytest.raises(gk.GraphkilnError, match=r"one of its lengths would be -1; the inputs have a = 3"):
        model(random(1, 2, 3))


def test_clamps_that_cannot_bite_are_dropped():
    graph = graph_of(lambda x: Case((1,), 2, 2, (5,))(x)[..., :].reshape(1, -1)[:, 0:], x=[1, 2, "n"])
    assert (
        str(graph_of(lambda x: Case((1,), 2, 2, (5,))(x)[..., ::-1], x=[1, 2, "n"]).outputs["y0"].shape[2]) == "n - 4"
    )
    check(graph, {"x": random(1, 2, 9)})


@every_backend
@pytest.mark.parametrize(
    "case",
    [
        Case((40,), 32, 1, (7,), dilation=2, padding=[(5, 3)], batch=2),
        Case((5, 6), 48, 3, (3, 2), padding=[(1, 1), (-1, 2)]),
    ],
    ids=["audio", "rgb"],
)
def test_a_conv_with_few_filters_fills_its_lanes_with_taps(device, case):
    assert "conv" not in [step.about.op for step in plan_of(case.graph()).steps]
    check(case.graph(), {"x": case.x}, device=device)


def test_a_huge_stride_takes_little_scratch():
    case = Case((20,), 4, 4, (3,), stride=10**8, groups=np.int64(2))
    check(case.graph(), {"x": case.x})
