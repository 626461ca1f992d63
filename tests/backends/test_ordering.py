"""Sorts of values, the order of flags, and searches for an extreme."""

from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.backends.cpu import targets
from graphkiln.engine.devices import Device
from graphkiln.frontends import ops
from graphkiln.frontends.ops import arrays
from tests.support import (
    CPUS,
    HOST,
    SIMULATOR,
    check,
    compile_for,
    every_cpu,
    every_target,
    graph_of,
    random,
    sources_of,
)

AVX512, AVX2, NEON = CPUS


def spiced(*shape, dtype="float32"):
    """With both zeros, both infinities, and NaNs that differ."""
    x = random(*shape, dtype=dtype)
    flat, bits = x.reshape(-1), f"u{x.itemsize}"
    flat[::7], flat[::11], flat[3::29], flat[5::31], flat[2::13] = 0.0, -0.0, np.inf, -np.inf, np.nan
    flat.view(bits)[2::13] += np.arange(len(flat[2::13]), dtype=bits) % 100
    flat[2::26] = -flat[2::26]
    return x


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("device", "dtype"), [(AVX512, "float32"), (AVX2, "float32"), (NEON, "float32"), (AVX2, "float64")]
)
def test_a_sort_of_floats_has_the_bits_of_a_stable_one(device, dtype):
    graph = graph_of(arrays.sort, x=(dtype, ["n"]))
    check(graph, *({"x": spiced(n, dtype=dtype)} for n in (0, 1, 95, 1025, 17_000)), device=device)
    model, rising = compile_for(device, graph, threads=5), np.arange(70_001, dtype=dtype)
    poor_pivots = np.where(rising % 50 == 0, rising, np.nan).astype(dtype)
    for x in (spiced(300, dtype=dtype), spiced(70_001, dtype=dtype), rising, rising[::-1], rising % 3, poor_pivots):
        assert_same_bits(model(x), np.sort(x, stable=True))


def test_a_run_whose_pivot_is_poor_is_sorted_whole():
    """The least values lie where the pivot is drawn from."""
    model = compile_for(HOST, graph_of(arrays.sort, x=["n"]))
    for length in (2049, 4096, 9000, 16_000):
        x, gap = np.abs(random(length)), length // 9
        for ninth in range(9):
            x[ninth * gap : ninth * gap + 8] = -1 - ninth
        assert_same_bits(model(x), np.sort(x))


@pytest.mark.parametrize(("device", "dtype"), [(AVX512, "uint64"), (AVX2, "int64"), (AVX2, "uint32"), (NEON, "int8")])
def test_a_sort_of_integers_over_their_whole_range(device, dtype):
    ends, rng = np.iinfo(dtype), np.random.default_rng(0)
    cases = [rng.integers(ends.min, ends.max, (2, n), dtype, endpoint=True) for n in (3, 700, 20_000)]
    for x in cases:
        x[0, :2] = ends.max, ends.min
    check(graph_of(arrays.sort, x=(dtype, [2, "n"])), *({"x": x} for x in cases), device=device)


@pytest.mark.parametrize("device", [HOST, SIMULATOR], ids=["cpu", "cuda-sim"])
def test_sorts_of_short_rows_of_columns_and_of_some_ranks(device):
    x = spiced(150, 5)
    graph = graph_of(lambda x: (arrays.sort(x), arrays.sort(x, 0)[40:70], arrays.sort(x > 0)), x=x)
    rows, columns, _ = check(graph, {"x": x}, device=device)
    assert_same_bits(rows, np.sort(x, stable=True))
    assert_same_bits(columns, np.sort(x, 0, stable=True)[40:70])


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (replace(targets.AVX512, triple="x86_64-linux-gnu", cpu="icelake-server"), [b"vcompressps", b"vminps"]),
        (replace(targets.NEON, triple="aarch64-unknown-linux-gnu", cpu="neoverse-n1"), [b"fminnm"]),
    ],
)
def test_other_cpus_sort_with_their_own_instructions(pytestconfig, target, instructions):
    if pytestconfig.option.arm:
        pytest.skip("kernels are compiled for the emulator")
    backend, (source,) = sources_of(graph_of(arrays.sort, x=["n"]), Device(target))
    ((_, listing),) = backend.disassemble([called for called in source.calls if "sort_floats" in called.name])
    assert all(instruction in listing for instruction in instructions)


@every_target
def test_flags_that_are_true_come_first(device):
    def orders(x):
        return *arrays.nonzero(x), arrays.argsort(x, descending=True), arrays.argsort(x, descending=True, ranks=(0, 2))

    cases = [random(3, n) > least for n in (2, 33, 200) for least in (-9, 0, 2, 9)]
    check(graph_of(orders, x=("bool", [3, "n"])), *({"x": x} for x in cases), device=device)


@pytest.mark.parametrize(("rank", "axis"), [(0, 1), (170, 1), (299, 1), (2, 0)])
def test_each_side_of_a_partition_keeps_its_order(rank, axis):
    x = spiced(5, 300).round()
    order = gk.jit(lambda x: np.argpartition(x, rank, axis))(x)
    before, at, after = np.split(np.argsort(x, axis, stable=True), [rank, rank + 1], axis)
    np.testing.assert_array_equal(order, np.concatenate([np.sort(before, axis), at, np.sort(after, axis)], axis))


@every_cpu
def test_the_first_extreme_of_a_long_vector(device):
    cases = [random(n).round() for n in (1, 4095, 4097, 100_003)]
    cases += [np.full(9000, -np.inf, np.float32), np.arange(9001, dtype=np.float32), spiced(9000)[::-1].copy()]
    model = compile_for(device, graph_of(lambda x: (ops.argmax(x, 0), ops.argmin(x, 0)), x=["n"]))
    for x in cases:
        assert model(x) == (x.argmax(), x.argmin())
    assert model(random(0)) == (0, 0)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_extremes_without_nan(dtype):
    x = spiced(4, 40, dtype=dtype)
    x[1], x[2], x[3] = np.nan, [np.nan, -np.inf] * 20, -np.abs(random(40))
    for actual, function in zip(
        gk.jit(lambda x: (np.nanmax(x, 1), np.nanmin(x, 1)))(x), (np.nanmax, np.nanmin), strict=True
    ):
        np.testing.assert_array_equal(actual, function(x, 1), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_parts_and_the_cube_roots_of_floats_of_any_size(dtype):
    size, cubes = np.dtype(dtype).itemsize, np.arange(-255, 256, dtype=dtype) ** 3
    bits = np.random.default_rng(0).integers(0, 256**size, 5000, f"u{size}")
    x = np.concatenate([cubes, bits.view(dtype), (bits >> 12).view(dtype), (bits % 9).view(dtype)])
    x = np.append(x[np.isfinite(x)], np.array([np.inf, -np.inf, np.nan, -0.0], dtype))
    fraction, exponent, root = gk.jit(lambda x: (*np.frexp(x), np.cbrt(x)))(x)
    assert_same_bits(fraction, np.frexp(x)[0])
    assert_same_bits(exponent, np.frexp(x)[1])
    np.testing.assert_array_equal(root[:511], np.arange(-255, 256))
    np.testing.assert_array_max_ulp(root[:-4], np.cbrt(x[:-4].astype(np.longdouble)).astype(dtype), 1)
    assert_same_bits(root[-4:], x[-4:])
