"""Weights of float32 that 16 bits hold exactly are packed so, and no result changes."""

from dataclasses import replace

import numpy as np
import pytest

from graphkiln.frontends import ops
from graphkiln.ir.dtypes import as_dtype
from graphkiln.ir.plan import Place
from tests.support import HOST, check, compile_for, graph_of, plan_of, random

DEPTH, WIDTH = 600, 70  # Several blocks, and a ragged panel.


def exact_in(name):
    weights = random(DEPTH, WIDTH)
    weights[0, :3] = 2.0**-24, -0.0, 256  # The first is denormal in float16.
    return weights.astype(as_dtype(name)).astype(np.float32)


def layer(weights, rows="n", has_past=True):
    def model(x, past):
        y = x @ x.builder.constant(weights)
        return y, ops.concat([past, y.reshape(1, -1, WIDTH)], 1) if has_past else past + 1

    return graph_of(model, x=[rows, DEPTH], past=[1, "p", WIDTH])


def bytes_each(graph):
    return max(buffer.nbytes for buffer in plan_of(graph).placed(Place.WEIGHT).values()) // (DEPTH * WIDTH)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("cpu", ["znver3", "haswell"])
def test_the_bits_are_those_of_float32(name, cpu):
    device = replace(HOST, cpu=replace(HOST.cpu, cpu=cpu)) if HOST.cpu.triple.startswith("x86") else HOST
    cases = [{"x": random(rows, DEPTH), "past": random(1, 3, WIDTH)} for rows in (1, 7, 50, 130)]
    graph = layer(exact_in(name))
    check(graph, *cases, device=device, atol=1e-3)
    narrow, wide = (compile_for(device, each) for each in (graph, layer(exact_in(name), has_past=False)))
    for feeds in cases:
        np.testing.assert_array_equal(narrow.run(feeds)["y0"], wide.run(feeds)["y0"])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_only_exact_weights_that_few_rows_read_are_narrow(name):
    weights = exact_in(name)
    assert bytes_each(layer(weights)) == bytes_each(layer(weights, 4, has_past=False)) == 2
    assert bytes_each(layer(weights, 100)) == bytes_each(layer(weights, has_past=False)) == 4
    weights[-1, -1] = 1 + 2.0**-11
    assert bytes_each(layer(weights)) == 4
