import random

from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.ir.ops import Op
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.random_graphs import RandomGraph
from tests.support import check, every_cpu, every_gpu

graphs = st.builds(RandomGraph, st.integers(0, 2**32).map(random.Random), steps=st.integers(1, 16))


@every_cpu
@settings(max_examples=settings().max_examples // 2)
@given(graphs)
def test_kernels_match_the_interpreter_on_guard_pages(device, case):
    check(case.graph, *(case.feeds() for _ in range(4)), device=device, rtol=1e-4, atol=1e-4)


@every_gpu
@settings(max_examples=settings().max_examples // 3)  # Each is also compiled to PTX.
@given(graphs)
def test_gpu_kernels_match_the_interpreter(device, case):
    check(case.graph, *(case.feeds() for _ in range(3)), device=device, rtol=1e-4, atol=1e-4)


@given(graphs)
def test_text_parses_back(case):
    text = to_text(case.graph)
    assert to_text(from_text(text)) == text


def test_convs_loops_and_state_are_common():
    sample = [RandomGraph(random.Random(seed), steps=8).graph for seed in range(50)]
    for op in (Op.CONV, Op.LOOP, Op.STATE):
        assert sum(any(node.op is op for node in graph.nodes) for graph in sample) >= 5, op
