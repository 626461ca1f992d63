"""Convs of few channels that stay channels-first."""

import numpy as np
import pytest

from graphkiln import ops
from tests.support import CPUS, HOST, check, graph_of, plan_of, random, sources_of

CASES = {  # The weights' shape, the input's channels, the conv's options, and a device.
    "depthwise": ((5, 1, 3, 3), 5, {"groups": 5, "padding": 1}, HOST),
    "strided and dilated": ((3, 1, 5, 4), 3, {"groups": 3, "stride": (2, 3), "dilation": (2, 2), "padding": 4}, HOST),
    "small groups": ((12, 3, 3, 2), 9, {"groups": 3, "stride": 2, "padding": 1}, CPUS[0]),
    "an audio stem": ((70, 1, 10), 1, {"stride": 5}, HOST),
    "a long filter": ((4, 1, 31), 4, {"groups": 4, "padding": 15}, CPUS[2]),
}


def has_planes(graph, device=HOST):
    return any("slide_down" in source.text for source in sources_of(graph, device)[1])


@pytest.mark.parametrize("name", CASES)
def test_it_is_one_kernel_with_its_producer_and_its_epilogue(name):
    shape, channels, options, device = CASES[name]
    w, bias = random(*shape), random(shape[0])
    axes, sizes = (["h", "w"], [(9, 11), (75, 301)]) if len(shape) == 4 else (["t"], [(10,), (6003,)])
    graph = graph_of(lambda x: ops.relu(ops.conv(x * 0.5 + 1, w, bias, **options)), x=["n", channels, *axes])
    assert has_planes(graph, device) and len(plan_of(graph, device).steps) == 1
    check(graph, *({"x": random(2, channels, *size)} for size in sizes), device=device, atol=3e-5)


def test_weights_may_be_an_input_and_a_nan_reaches_only_its_windows():
    feeds = {"x": random(1, 6, 14, 14), "w": random(6, 1, 7, 7)}
    feeds["x"][0, 2, 13, 13] = np.nan
    graph = graph_of(lambda x, w: ops.conv(x, w, groups=6, padding=3) + x, **feeds)
    assert has_planes(graph)
    assert np.isnan(check(graph, feeds, atol=3e-5)[0]).sum() == 16


def test_a_conv_that_another_follows_stays_channels_last():
    first, second = random(8, 1, 3, 3), random(16, 8, 3, 3)
    assert not has_planes(graph_of(lambda x: ops.conv(ops.conv(x, first, groups=8), second), x=[1, 8, 20, 20]))
