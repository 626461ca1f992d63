"""The kernels that keep small networks, data movement and selection fast, against the interpreter on guard pages."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.ops.basic import bitcast
from tests.support import assert_close, check, every_backend, every_cpu, graph_of, plan_of, random, run


def repeated(x, axis, times):
    return ops.take(x, x.builder.arange(x.shape[axis] * times) // times, axis=axis)


def shuffled(x):
    batch, channels, height, width = x.shape
    parts = x.reshape(batch, channels // 4, 2, 2, height, width).transpose(0, 1, 4, 2, 5, 3)
    return parts.reshape(batch, channels // 4, height * 2, width * 2)


MOVES = {
    "transpose": lambda x: x.transpose(0, 3, 2, 1) + 1,
    "channels last": lambda x: x[:, :3].transpose(0, 2, 3, 1) * 2,
    "concat along lanes": lambda x: ops.concat([x[..., :3], ops.exp(x), -x[..., 1:]], -1),
    "concat of channels": lambda x: ops.concat([x, x[:, :5] * 2], 1).transpose(0, 2, 3, 1),
    "nearest": lambda x: repeated(repeated(x, 2, 2), 3, 2),
    "pixel shuffle": shuffled,
    "steps": lambda x: x[..., ::2] + x[..., ::-1][..., ::2],
    "flat": lambda x: x[..., 1:].reshape(-1) + 1,
    "pad": lambda x: ops.pad(x, [1, (2, 3)], value=7),
    "pool": lambda x: ops.max_pool(x, 3, stride=2, padding=1) + ops.avg_pool(x, 3, stride=2, padding=1),
    "wide pool": lambda x: ops.max_pool(x, 9, stride=1, padding=4),
}


@every_cpu
@pytest.mark.parametrize("name", MOVES)
def test_movement(device, name):
    graph = graph_of(MOVES[name], x=["b", 12, "h", "w"])
    check(graph, *({"x": random(*shape)} for shape in ((1, 12, 3, 4), (2, 12, 19, 37))), device=device)


CONVS = {  # Channels, filters and options.
    "stem": (3, 24, {"stride": 2, "padding": 1}),
    "grey stem": (1, 8, {"padding": 1}),
    "groups of 4": (16, 16, {"groups": 4, "padding": 1}),
    "multiplier": (8, 16, {"groups": 8, "stride": 2}),
    "dilated depthwise": (32, 32, {"groups": 32, "dilation": 2, "padding": 2}),
}


@every_cpu
@pytest.mark.parametrize("name", CONVS)
def test_thin_convs(device, name):
    channels, filters, options = CONVS[name]
    w = random(filters, channels // options.get("groups", 1), 3, 3)

    def network(x):
        return ops.conv(ops.relu(ops.conv(ops.pad(x, [(0, 1), (0, 1)]), w, **options)), random(16, filters, 1, 1))

    cases = ({"x": random(1, channels, *sides)} for sides in ((5, 6), (23, 41)))
    check(graph_of(network, x=[1, channels, "h", "w"]), *cases, device=device, rtol=1e-4, atol=1e-4)


@every_cpu
def test_a_mask_that_a_scalar_turns_off_reads_nothing_past_a_short_row(device):
    def stem(table, ids):
        return ops.conv(ops.take(table, ids) * ops.tanh(table), random(1, 1, 3), padding=2)

    run(stem, random(1, 6), np.zeros((2, 1), np.int64), device=device)


def test_a_conv_does_not_take_in_resizes_that_would_scatter_its_loads():
    def head(a, b):
        return ops.conv(ops.concat([a, repeated(repeated(ops.exp(b), 2, 4), 3, 4)], 1), random(8, 32, 3, 3), padding=1)

    graph = graph_of(head, a=[1, 16, 32, 32], b=[1, 16, 8, 8])
    assert not any("conv" in kernel and "exp" in kernel for kernel in plan_of(graph).kernels)
    check(graph, {"a": random(1, 16, 32, 32), "b": random(1, 16, 8, 8)}, rtol=1e-4, atol=1e-3)


def awkward(length, dtype):
    x = random(2, length, dtype=dtype)
    if x.dtype.kind == "f":
        x[0] = x[0].round(1)
        x[1, :: max(length // 5, 1)] = np.resize([np.nan, np.inf, -np.inf, -0.0], len(x[1, :: max(length // 5, 1)]))
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
def test_sorting_and_selecting(dtype):
    def ranks(x):
        order = np.argsort(x, kind="stable")
        return order, order[:, :5], order[:, -3:], np.sort(x), np.median(x, 1), np.partition(x, 2)[:, 2]

    compiled = gk.jit(ranks)
    for length in 7, 300, 70_000:
        mixed = awkward(length, dtype)
        for x in mixed, np.sort(mixed), np.sort(mixed)[:, ::-1].copy():
            for actual, expected in zip(compiled(x), ranks(x), strict=True):
                assert_close(actual, expected)


@every_backend
def test_bitcast(device):
    (x := random(37))[:3] = np.nan, -0.0, np.inf
    assert_close(run(lambda x: bitcast(x, "int32") >> 3, x, device=device), x.view("int32") >> 3)


def test_float64_functions_are_within_a_few_units():
    x = np.concatenate([random(999, dtype="float64") * scale for scale in (1e-9, 1, 200)])
    for function in np.exp, np.tanh, lambda x: np.log(abs(x)):
        np.testing.assert_array_max_ulp(gk.jit(function)(x), function(x), 4)
