"""The special forms of loop kernels: sliding pools, sums down columns, gathers and softmax."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.ops.basic import bitcast, positions
from graphkiln.frontends.ops.resampling import Sampler, Stretch
from tests.support import HOST, check, every_cpu, graph_of, plan_of, random, run, sources_of


def source_of(graph, device=HOST):
    return "".join(source.text for source in sources_of(graph, device)[1])


def with_specials(x):
    if x.dtype.kind == "f" and x.size:
        x.flat[::53] = np.resize([np.nan, np.inf, -np.inf], len(x.flat[::53]))
    return x


POOLS = {  # The dtype, the number of spatial axes, and the pool.
    "stride 1": ("float32", 2, lambda x: ops.max_pool(x, 3, stride=1, padding=1)),
    "dilated": ("float32", 2, lambda x: ops.max_pool(x, (2, 3), stride=2, dilation=3, padding=[(0, 1), (3, 1)])),
    "gaps": ("float32", 2, lambda x: ops.avg_pool(x, 2, stride=(1, 5), ceil_mode=True, count_include_pad=False)),
    "wide": ("float64", 1, lambda x: ops.avg_pool(x * x, 21, stride=3, padding=10)),
    "bytes": ("uint8", 3, lambda x: ops.max_pool(x, (2, 2, 3), stride=(1, 2, 2), padding=1)),
    "padded with zeros": ("float32", 2, lambda x: ops.max_pool(ops.pad(x[..., ::-1], [1, 2]), 3, stride=2) + 1),
}


@every_cpu
@pytest.mark.parametrize("name", POOLS)
def test_sliding_pools(device, name):
    dtype, rank, pool = POOLS[name]
    graph = graph_of(pool, x=(dtype, ["b", 3, *"dhw"[-rank:]]))
    assert "line = lines" in source_of(graph, device)
    sizes = (1, 1, 3, 3), (0, 2, 5, 9), (9, 3, 18, 37), (1, 1, 4, 5200)
    shapes = ((batch, 3, *sides[-rank:]) for batch, *sides in sizes)
    check(graph, *({"x": with_specials(random(*shape, dtype=dtype))} for shape in shapes), device=device)


@every_cpu
def test_wide_windows_that_do_not_overlap_visit_only_their_inside(device):
    def pools(x):
        return ops.max_pool(x, 11, padding=4, ceil_mode=True), ops.avg_pool(ops.exp(x), 40, padding=[(3, 20)])

    graph = graph_of(pools, x=[1, 2, "n"])
    assert "same_sign" not in source_of(graph, device)
    check(graph, *({"x": with_specials(random(1, 2, n))} for n in (17, 64, 333)), device=device)


def test_a_pool_over_channels_last_is_stored_before_it_is_transposed():
    graph = graph_of(
        lambda x: ops.max_pool(ops.conv(x, random(16, 8, 1, 1)), 3, stride=1, padding=1), x=[1, 8, "h", "w"]
    )
    pool = next(source.text for source in sources_of(graph)[1] if source.name.startswith("reduce_max"))
    assert "gather" not in pool and "scatter" not in pool and "load_spaced" not in pool
    check(graph, {"x": random(1, 8, 9, 11)}, rtol=1e-4)


@every_cpu
def test_reductions_down_wide_columns(device):
    graph = graph_of(lambda v, x: (v @ x, x.max(0)), v=["rows"], x=["rows", "columns"])
    assert "totals" in source_of(graph, device)
    shapes = (1, 5), (67, 2100), (130, 33)
    check(graph, *({"v": random(m), "x": random(m, n)} for m, n in shapes), device=device, atol=1e-4)


def test_wide_columns_that_are_all_alike():
    run(lambda v, x: v[:, :1].broadcast_to([100, 5000]).sum(0) + x, random(100, 8), random(5000), atol=1e-4)


def test_a_long_sum_of_equal_terms_does_not_drift():
    x = np.full((2, 3_000_001), 0.1, np.float32)
    (sums,) = gk.compile(graph_of(lambda x: x.sum(1), x=[2, "n"])).run({"x": x}).values()
    np.testing.assert_allclose(sums, x.sum(1, np.float64), rtol=3e-7)


@every_cpu
@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool"])
def test_every_length_of_a_last_tile_is_stored(device, dtype):
    graph = graph_of(lambda x: x[::-1], x=(dtype, [2, "n"]))
    check(graph, *({"x": random(2, n, dtype=dtype)} for n in range(34)), device=device)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("width", ["w", 70])
def test_a_pad_of_rows_and_columns_is_one_pass_that_copies_the_middle(mode, width):
    graph = graph_of(lambda x: ops.pad(x, [(2, 1), (3, 4)], mode=mode), x=[2, "h", width])
    assert sum("gather" in kernel for kernel in plan_of(graph).kernels) == 1
    assert "same_sign" in source_of(graph)
    widths = (1, 2, 9, 70) if width == "w" else (70,)
    check(graph, *({"x": random(2, height, n)} for height in (1, 5) for n in widths))


@every_cpu
def test_rows_that_are_picked_and_joined_are_read_as_runs(device):
    def joined(a, b, ids):
        return ops.concat([ops.take(a, ids), ops.take(b, ids)], -1)

    graph = graph_of(joined, a=[9, "m"], b=[9, 21], ids=("int64", ["n"]))
    assert " gather(" not in source_of(graph, device)
    check(graph, {"a": random(9, 37), "b": random(9, 21), "ids": np.array([8, 0, -1, 3])}, device=device)


ON_LEVEL_PARTS = {
    "exp": ops.exp,
    "softmax": ops.softmax,
    "sum": lambda x: ops.tanh(x).sum(1),
    "bits": lambda x: bitcast(x, np.dtype("int32")),
    "one column": lambda x: ops.concat([ops.exp(x[:, :1]), x * positions(x, 1).astype(x.dtype)], 1),
}


@pytest.mark.parametrize("name", ON_LEVEL_PARTS)
def test_parts_of_a_concat_that_are_the_same_in_all_lanes(name):
    def joined(a, b):
        return ON_LEVEL_PARTS[name](ops.concat([a.broadcast_to([3, 40]), b.broadcast_to([3, 30])], 1))

    run(joined, random(3, 1), random(3, 1, seed=1))


@every_cpu
def test_gathers_whose_indices_are_runs_in_places(device):
    graph = graph_of(lambda x, at: ops.take(x, at, axis=1), x=[2, "n"], at=("int64", ["m"]))
    lists = np.arange(40), np.arange(-40, 0), np.arange(37, 40), np.r_[0:19, 39:-5:-1]
    check(graph, *({"x": random(2, 40), "at": at} for at in lists), device=device)
    with pytest.raises(gk.GraphkilnError, match="40"):
        gk.compile(graph).run({"x": random(2, 40), "at": np.arange(9, 41)})


def test_an_index_that_divides_by_zero_is_no_run():
    graph = graph_of(
        lambda x, m: ops.take(x, x.builder.arange(x.shape[0]) * m.shape[0] // m.shape[0]), x=["n"], m=["m"]
    )
    check(graph, *({"x": random(20), "m": random(m)} for m in (0, 3)))


def test_a_value_may_exceed_the_greatest_of_an_empty_row():
    graph = graph_of(lambda v, x: ops.exp(v - v.broadcast_to([3, *x.shape]).max(1, keepdims=True)), v=[3, 1], x=["n"])
    check(graph, *({"v": random(3, 1), "x": random(n)} for n in (0, 4)))


def test_softmax_keeps_its_smallest_weights_and_its_nans():
    x = np.tile(np.linspace(-120, 0, 999, dtype=np.float32), (4, 1))
    x[1, 5], x[2, 500], x[3, 7] = -np.inf, np.nan, np.inf
    run(ops.softmax, x, rtol=1e-6, atol=3e-45)


def test_an_antialiased_resize_reads_runs():
    def shrunk(x):
        stretches = {axis: Stretch.to(x.shape[axis], 20) for axis in (2, 3)}
        return Sampler("linear", "floor", antialias=True).stretch_all(x, stretches, "half_pixel")

    graph = graph_of(shrunk, x=[1, 2, "h", "w"])
    assert " gather(" not in source_of(graph)
    check(graph, *({"x": random(1, 2, *sides)} for sides in ((7, 33), (90, 131))))
