"""Rows that take several programs: reductions and scans that are split, and sorts."""

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.frontends.ops import arrays
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import as_dtype, extremes, kind
from graphkiln.ir.ops import Op
from tests.support import (
    SIMULATOR,
    check,
    compile_for,
    every_gpu,
    gpu_listings,
    graph_of,
    plan_of,
    random,
    run,
    with_multiprocessors,
)

H100 = with_multiprocessors(SIMULATOR, 132)


def programs(graph, device=SIMULATOR, **lengths):
    """Of each launch that has any. None may be the CPU's."""
    tasks = (Sizes(lengths)(step.tasks) for step in plan_of(graph, device, cpu_fallback=False).steps)
    return [count for count in tasks if count]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "launches"),
    [
        (lambda x: x.sum(0), (16384, 1024), 2),
        (lambda x: x.sum(), (16384, 1024), 2),
        (lambda x: x.max(0), (1 << 20, 3), 2),
        (ops.softmax, (4, 1 << 18), 3),
        (lambda x: arrays.cumulative(x, Op.ADD, 1), (1, 1 << 20), 2),
        (ops.softmax, (4096, 4096), 1),
        (lambda x: x + 1, (128, 576), 1),
    ],
)
def test_large_work_has_a_program_for_each_multiprocessor(function, shape, launches, symbolic):
    counts = programs(graph_of(function, x=["m", "n"] if symbolic else list(shape)), H100, m=shape[0], n=shape[1])
    assert (len(counts), counts[0] >= 132) == (launches, True)


def test_square_scores_need_no_kernels_for_split_rows():
    assert len(plan_of(graph_of(ops.softmax, x=["b", "n", "n"]), SIMULATOR).steps) == 1


@every_gpu
class TestSplitRows:
    def test_at_lengths_on_both_sides_of_the_split(self, device):
        graph = graph_of(lambda x: ops.softmax(x), x=["m", "n"])
        assert [len(programs(graph, m=3, n=n)) for n in (3840, 3841)] == [1, 3]
        shapes = (3, 3840), (3, 3841), (0, 5000), (3, 0), (1, 5377)
        check(graph, *({"x": random(*shape)} for shape in shapes), device=device, atol=1e-9)

    def test_columns_with_an_epilogue_and_results_of_several_types(self, device):
        def statistics(x, y):
            return ops.where((x > 3).max(0), x.sum(0) + y, (x > 0).astype("int64").sum(0).astype("float32"))

        x, y = random(701, 40), random(40)
        assert programs(graph_of(statistics, x=x, y=y)) == [10, 2]
        run(statistics, x, y, device=device, atol=1e-4)

    def test_more_parts_than_a_block_has_columns(self, device):
        x = random(4500, 32, dtype="int8")
        device = with_multiprocessors(device, 132)
        assert programs(graph_of(lambda x: x.min(0), x=x), device) == [35, 1]
        x[-1, 0] = x[0, 1] = -100
        run(lambda x: x.min(0), x, device=device)

    def test_the_first_of_equal_peaks_is_found_and_a_nan_is_kept(self, device):
        x = random(2, 17000)
        x[0, [6000, 16999]], x[1, 9000] = 9, np.nan
        run(lambda x: (ops.argmax(x, 1), x.max(1)), x, device=device)

    def test_scans(self, device):
        graph = graph_of(lambda x: arrays.cumulative(x, Op.ADD, 0), x=("int32", ["n"]))
        assert len(programs(graph, n=21000)) == 2
        check(graph, *({"x": random(n, dtype="int32")} for n in (21000, 1500)), device=device)
        run(lambda x: arrays.cumulative(x, Op.MAX, 0), random(600, 33), device=device)


@every_gpu
def test_a_long_sum_is_compensated_and_needs_no_float64(device):
    """Each lane starts at 2**24, to which a plain float32 sum could not add 1."""
    graph = graph_of(lambda x: x.sum(0), x=["n", 32])
    x = np.ones((480, 32), np.float32)
    x[:32], x[-32:], x[99, 1], x[99, 2] = 2**24, -(2**24), np.inf, np.nan
    expected = [416, np.inf, np.nan, *[416] * 29]
    np.testing.assert_array_equal(compile_for(device, graph)(x), expected)
    assert not any(".f64" in ptx for ptx in gpu_listings(graph, "sm_90").values())


def awkward(*shape, dtype):
    """Many ties, and each type's extremes."""
    x, dtype = random(*shape, dtype="int8").astype(dtype), as_dtype(dtype)
    ends = (np.nan, -np.nan, np.inf, -np.inf, -0.0) if kind(dtype) in "fs" else extremes(dtype)
    for number, end in enumerate(ends):
        x.flat[number::11] = end
    return x


@every_gpu
class TestSort:
    @pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int64", "uint64", "uint32", "uint8"])
    def test_orders_each_type(self, device, dtype):
        x = awkward(2, 70, dtype=dtype)
        run(lambda x: arrays.argsort(x, descending=as_dtype(dtype).itemsize != 2), x, device=device)

    def test_any_length_with_two_kernels(self, device):
        graph = graph_of(arrays.argsort, x=["m", "n"])
        assert len(plan_of(graph, device, cpu_fallback=False).kernels) == 2
        assert [len(programs(graph, m=1, n=n)) for n in (64, 65, 512, 513, 1 << 33)] == [1, 2, 2, 3, 10]
        shapes = (3, 64), (3, 65), (1, 512), (2, 513), (2, 0)
        check(graph, *({"x": awkward(*shape, dtype="float32")} for shape in shapes), device=device)

    @pytest.mark.parametrize(("length", "start", "count"), [(4200, 0, 5), (600, 299, 2), (600, 599, 1), (5, 1, 3)])
    def test_finds_a_range_of_ranks(self, device, length, start, count):
        x = np.stack([awkward(length, dtype="float32"), random(length)], 1)
        run(lambda x: arrays.argsort(x * 2, 0, True, (start, count)), x, device=device)

    def test_ranks_may_depend_on_lengths(self, device):
        graph = graph_of(lambda x, y: arrays.top_k(x, y.shape[0]), x=["n"], y=["k"])
        cases = ({"x": random(n), "y": random(k)} for n, k in [(700, 70), (700, 0), (9, 9)])
        check(graph, *cases, device=device)


def test_a_top_k_merges_only_what_it_keeps():
    assert programs(graph_of(lambda x: arrays.top_k(x, 8)[1], x=[1 << 15])) == [512, 32, 4, 1]


def test_the_parts_follow_the_size_of_the_gpu():
    small = with_multiprocessors(SIMULATOR, 16)
    assert [step.tasks for step in plan_of(graph_of(lambda x: x.sum(), x=[1 << 24]), small).steps] == [64, 1]
