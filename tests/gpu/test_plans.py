"""How many programs a plan's launches have, and how many of them fit on a multiprocessor."""

import pytest

from benchmarks import gpu_plans
from graphkiln.backends.gpu.footprint import Footprint
from graphkiln.frontends.ops import arrays
from graphkiln.ir.dims.sizes import Sizes
from tests.support import f32, graph_of


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "warps", "arch", "resident", "occupancy"),
    [
        (32, 0, 4, 90, 16, 1),
        (33, 0, 4, 90, 12, 0.75),
        (255, 0, 8, 80, 1, 0.125),
        (16, 0, 1, 90, 32, 0.5),
        (16, 0, 2, 86, 16, 2 / 3),
        (64, 113 << 10, 4, 90, 2, 0.125),
        (64, 114 << 10, 4, 90, 1, 0.0625),
    ],
)
def test_the_scarcest_resource_bounds_the_occupancy(registers, shared_bytes, warps, arch, resident, occupancy):
    footprint = Footprint.of(f"// {Footprint(registers, 0, shared_bytes, warps)}\n.target sm_{arch}".encode())
    assert (footprint.resident(arch), footprint.occupancy(arch)) == (resident, occupancy)


def test_the_benchmark_weighs_launches_by_their_work():
    graph = graph_of(lambda x, y, z: (x + 1, y + 1, z @ z), x=["n"], y=[9], z=("float64", [256, 256]))
    counted = list(gpu_plans.launches(gpu_plans.planned(graph), Sizes({"n": 3 << 16})))
    found = {each.nbytes: (each.on_gpu, each.large, each.wide) for each in counted}
    assert found == {3 << 19: (True, True, True), 72: (True, False, False), 1 << 20: (False, True, False)}
    assert gpu_plans.wide_shares([each for each in counted if each.large]) == "0% of the arithmetic, 60% of the bytes"


def test_the_benchmark_finds_lengths_that_come_from_data():
    graph = graph_of(lambda x: arrays.nonzero(x > 0), x=["n"])
    assert list(gpu_plans.sizes_at(graph, {"x": f32(1, 0, 2)}).symbols.values()) == [3, 2]
