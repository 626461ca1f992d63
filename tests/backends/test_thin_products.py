"""Products whose weights all stay in the first-level cache, as in the first layers of a mobile convnet."""

import pytest

from graphkiln import ops
from graphkiln.ir.dims.sizes import Sizes
from tests.support import CPUS, check, every_cpu, graph_of, plan_of, random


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
