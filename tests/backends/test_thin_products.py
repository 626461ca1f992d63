"""Products whose weights all stay in the first-level cache, as in the first layers of a mobile convnet."""

import pytest

from graphkiln import ops
from graphkiln.ir.dims.sizes import Sizes
from tests.support import check, every_cpu, graph_of, plan_of, random


@every_cpu
@pytest.mark.parametrize(("depth", "columns"), [(5, 200), (24, 139)])
def test_a_task_takes_whole_rows(device, depth, columns):
    weights, bias = random(depth, columns), random(columns)
    graph = graph_of(lambda x, y: ops.maximum(x @ weights + bias, -1) + y, x=["n", depth], y=["n", columns])
    cases = [{"x": random(rows, depth), "y": random(rows, columns)} for rows in (0, 1, 48, 203)]
    check(graph, *cases, device=device)
    (step,) = plan_of(graph, device).steps
    assert Sizes({"n": 24})(step.tasks) == 1
