"""Products whose weights all stay in the first-level cache, as in the first layers of a mobile convnet."""

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.interpreter import interpret
from tests.guard_pages import guarded_runner
from tests.support import CPUS, HOST, assert_close, check, compile_for, every_cpu, graph_of, plan_of, random


@every_cpu
@pytest.mark.parametrize(("depth", "columns"), [(5, 200), (24, 139)])
def test_a_task_takes_whole_rows(device, depth, columns):
    weights, bias = random(depth, columns), random(columns)
    graph = graph_of(lambda x, y: ops.maximum(x @ weights + bias, -1) + y, x=["n", depth], y=["n", columns])
    cases = [{"x": random(rows, depth), "y": random(rows, columns)} for rows in (0, 1, 48, 203)]
    check(graph, *cases, device=device)
    (step,) = plan_of(graph, device).steps
    assert Sizes({"n": 24})(step.tasks) == 1


@pytest.mark.parametrize(("rows", "columns", "tasks"), [(196, 64, 4), (49, 320, 10), (12, 320, 5), (49, 128, 2)])
def test_a_few_tasks_come_in_an_even_number(rows, columns, tasks):
    graph = graph_of(lambda x: x @ random(384, columns), x=["n", 384])
    (step,) = plan_of(graph, CPUS[0], winograd=False).steps
    assert Sizes({"n": rows})(step.tasks) == tasks


def gated(x, weights):
    """As in a squeeze-and-excitation block."""
    gate = ops.tanh(x.mean(1, keepdims=True) @ random(x.shape[-1], x.shape[-1]))
    return ops.maximum(x * gate + 1, 0) @ weights


@pytest.mark.parametrize(
    ("device", "depth", "precision"), [(CPUS[0], 37, "float32"), (CPUS[1], 600, "float32"), (HOST, 400, "fast")]
)
def test_cheap_ops_on_the_left_operand_have_no_step(device, depth, precision):
    weights = random(depth, 70) / np.float32(depth**0.5)
    graph = graph_of(lambda x: gated(x, weights), x=["n", 25, depth])
    assert [step.about.op for step in plan_of(graph, device).steps][1:] == ["matmul", "matmul"]
    model, tolerance = compile_for(device, graph, 2, precision=precision), 1e-4 if precision == "float32" else 3e-3
    for batch in (0, 1, 7):
        feeds = {"x": random(batch, 25, depth) / 9}
        for runner in (model, guarded_runner(model, True)):
            assert_close(runner.run(feeds)["y0"], interpret(graph, feeds)["y0"], atol=tolerance)


def test_a_norm_and_a_value_with_two_readers_are_no_prologues():
    def network(x):
        shared = x * 2
        return ops.layer_norm(x) @ random(8, 8), shared @ random(8, 9), shared @ random(8, 10)

    assert len(plan_of(graph_of(network, x=["n", 8])).steps) == 5
