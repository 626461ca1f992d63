"""The passes go by what a back end declares, whatever its target is."""

from dataclasses import replace

import pytest

from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.compiler.pipeline import make_plan
from graphkiln.ir.plan.options import DEFAULTS
from graphkiln.ir.plan.tuning import Tuning
from tests.support import HOST, graph_of


def plan_with(graph, **declared):
    class Declaring(CpuBackend):
        capabilities = replace(CpuBackend(HOST.cpu).capabilities, **declared)

    return make_plan(graph, Declaring(HOST.cpu), None, DEFAULTS, Tuning()).plan


@pytest.mark.parametrize(("splits", "steps"), [(False, 2), (True, 1)])
def test_a_long_sum_is_split_by_the_passes_unless_the_back_end_does_that(splits, steps):
    assert len(plan_with(graph_of(lambda x: x.sum(), x=[1 << 20]), splits_reductions=splits).steps) == steps


@pytest.mark.parametrize(("shares", "kernels"), [(False, 2), (True, 1)])
def test_kernels_that_differ_in_a_scalar_are_one_if_the_back_end_shares_them(shares, kernels):
    plan = plan_with(graph_of(lambda x: (x * 2, x * 3), x=[100]), shares_kernels=shares)
    assert len({step.kernel for step in plan.steps}) == kernels


@pytest.mark.parametrize("has_memory", [False, True])
def test_buffers_lie_in_the_memory_that_the_back_end_declares(has_memory):
    plan = plan_with(graph_of(lambda x: x + x, x=[100]), has_device_memory=has_memory)
    assert {buffer.on_gpu for buffer in plan.buffers} == {has_memory}
