"""Products, convs and attention take the tiles, and cut their sums in the parts, that occupy the GPU at each size."""

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.engine import tuning_file
from graphkiln.engine.devices import open_device
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan.tuning import Tuning
from tests.gpu.test_integers import Conv, at_limits, codes, product
from tests.support import (
    SIMULATOR,
    assert_close,
    check,
    compile_for,
    every_gpu,
    f32,
    graph_of,
    plan_of,
    random,
    with_multiprocessors,
)

H100 = open_device("cuda", arch="sm_90")


def running(plan, **lengths):
    """The launches that have programs: each one's size class, and how many it has."""
    sizes, names = Sizes(lengths), ("small", "matvec", "join", "input")
    steps = [(step.kernel.split("_")[1], sizes(step.tasks)) for step in plan.steps]
    return [(name if name in names else "large", programs) for name, programs in steps if programs]


def classes(graph, device, **lengths):
    return [name for name, _ in running(plan_of(graph, device), **lengths)]


def dense(depth, columns, rows="n"):
    weights, bias = random(depth, columns) / f32(depth**0.5), random(columns)
    return graph_of(lambda x: ops.relu(x @ weights + bias), x=[rows, depth])


@pytest.mark.parametrize("multiprocessors", [48, 132, 170])
@pytest.mark.parametrize(
    "graph",
    [
        dense(512, 384),
        dense(2048, 100),
        graph_of(Conv((), 256, 256, (3, 3)), x=[1, "n", 7, 256]),
        graph_of(ops.attention, q=[3, "n", 64], k=[3, 2048, 64], v=[3, 2048, 64]),
    ],
    ids=["square", "deep", "conv", "attention"],
)
def test_three_kernels_occupy_the_gpu_at_every_size(graph, multiprocessors):
    plan = plan_of(graph, with_multiprocessors(H100, multiprocessors))
    assert len(plan.kernels) == 3
    for n in (1, 16, 33, 64, 65, 128, 500, 1500, 4000):
        (_, programs), *join = running(plan, n=n)
        assert programs >= multiprocessors
        assert [name for name, _ in join] in ([], ["join"])
        assert programs < 2 * multiprocessors or not join
    assert [name for name, _ in running(plan, n=20_000)] == ["large"]
    assert running(plan, n=0) == []


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [((4096, 256, 512), 1), ((128, 768, 2304), 2), ((128, 384, 384), 2), ((3, 64, 64), 1)],
)
def test_a_fixed_size_compiles_only_what_runs(shape, kernels):
    rows, depth, columns = shape
    plan = plan_of(dense(depth, columns, rows), H100)
    assert len(plan.kernels) == len(running(plan)) == kernels


def test_a_batch_of_large_matrices_compiles_one_kernel():
    assert len(plan_of(graph_of(lambda x: x @ random(256, 768), x=["b", 1500, 256]), H100).kernels) == 1


@every_gpu
def test_a_product_in_each_class_whole_and_in_parts(device):
    device, graph = with_multiprocessors(device, 6), dense(270, 70)
    sizes = {5: ["small", "join"], 40: ["small"], 130: ["large", "join"], 1030: ["large"]}
    assert {n: classes(graph, device, n=n) for n in sizes} == sizes
    check(graph, *({"x": random(n, 270)} for n in (0, *sizes)), device=device)


@every_gpu
def test_a_batch_cuts_a_depth_of_any_length(device):
    device, graph = with_multiprocessors(device, 8), graph_of(lambda a, b: a @ b + 1, a=[2, 9, "k"], b=[2, "k", 20])
    assert [classes(graph, device, k=k) for k in (96, 97)] == [["large"], ["large", "join"]]
    check(graph, *({"a": random(2, 9, k), "b": random(2, k, 20)} for k in (0, 96, 97, 150)), device=device)


@every_gpu
def test_sums_of_bytes_are_corrected_once(device):
    device = with_multiprocessors(device, 4)
    graph = graph_of(lambda a: product(a, at_limits(1024, 20)), a=("uint8", ["n", 1024]))
    assert classes(graph, device, n=100) == ["large", "join"]
    check(graph, {"a": codes(100, 1024)}, {"a": codes(2, 1024)}, device=device)


@every_gpu
def test_a_conv_keeps_its_parts_apart_from_its_staged_input(device):
    conv = Conv((), 70, 12, (3,), groups=2)
    device, graph = with_multiprocessors(device, 6), graph_of(lambda x: conv(ops.tanh(x)) + 1, x=[1, "n", 70])
    sizes = {7: ["input", "small", "join"], 50: ["input", "large", "join"], 131: ["input", "large"]}
    assert {n: classes(graph, device, n=n) for n in sizes} == sizes
    check(graph, *({"x": random(1, n, 70)} for n in sizes), device=device)


@every_gpu
def test_attention_joins_parts_that_see_no_key_or_a_nan(device):
    device, keys = with_multiprocessors(device, 8), 200
    inputs = {"q": ["n", 16], "k": [keys, 16], "v": [keys, 80], "bias": ["n", keys], "lengths": ("int64", ["n"])}
    graph = graph_of(lambda q, k, v, bias, lengths: ops.attention(q, k, v, bias, lengths=lengths), **inputs)
    sizes = {6: ["small", "join"], 70: ["large", "join"]}
    assert {n: classes(graph, device, n=n) for n in sizes} == sizes

    def case(n, longest):
        bias, lengths = np.zeros((n, keys), np.float32), np.full(n, longest)
        bias[0], bias[1, :150], bias[2, 170], bias[3, 40], lengths[4:6] = -np.inf, -np.inf, np.nan, 200, (0, 1)
        return {"q": random(n, 16), "k": random(keys, 16), "v": random(keys, 80), "bias": bias, "lengths": lengths}

    (y,) = check(graph, case(6, 33), case(6, keys), case(70, keys), device=device)
    assert not y[[0, 4]].any()
    assert np.isnan(y).all(1).tolist() == [n == 2 for n in range(70)]


@pytest.mark.parametrize(
    ("knobs", "expected"),
    [
        ({"splits": 1}, [("small", 3)]),
        ({"splits": 2, "small_columns": 16, "depth": 16}, [("small", 10), ("join", 6)]),
        ({"rows": 256, "columns": 128, "stages": 2, "warps": 4, "thin_rows": 7}, [("small", 9), ("join", 6)]),
    ],
)
def test_knobs_bound_the_parts_and_unknown_ones_are_ignored(knobs, expected, tmp_path):
    graph, x = dense(270, 70), random(5, 270)
    key = plan_of(graph, SIMULATOR).steps[0].about.key
    (path := tmp_path / "t.json").write_bytes(tuning_file.updated(path, SIMULATOR, "", Tuning({key: knobs})))
    model = compile_for(SIMULATOR, graph, tuning=path)
    assert running(model.session.executable.plan, n=5) == expected
    assert_close(model(x), compile_for(SIMULATOR, graph)(x))
