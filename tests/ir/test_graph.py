from dataclasses import replace

import pytest

import graphkiln as gk
from graphkiln.compiler.planning.count import count
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.verify import verify
from tests.support import graph_of


def test_shared_nodes_count_once_over_all_outputs():
    assert count(graph_of(lambda a, b: ((s := a + b) * s, s - a, s), a=[2], b=[2])) == (3, 2)


def test_traversal_is_linear_and_iterative():
    def doubling(x):
        for _ in range(30_000):
            x = x + x
        return x

    assert count(graph_of(doubling, x=[1])) == (30_000, 1)


def test_the_verifier_catches_a_wrong_type():
    graph = graph_of(lambda x: -x, x=[2])
    verify(graph)
    with pytest.raises(gk.GraphkilnError, match=r"claims to be int64\[2\], but is float32\[2\]"):
        verify(replace(graph, outputs={"y": replace(graph.outputs["y0"], dtype=INT64)}))
