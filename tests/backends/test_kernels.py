"""Each kind of kernel, at sizes on both sides of every tile and block, in each family's tile shapes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.cpu import targets
from graphkiln.backends.cpu.backend import CpuBackend
from graphkiln.engine.devices import Device
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.source import Source
from tests.support import (
    HOST,
    check,
    compile_for,
    every_backend,
    every_cpu,
    every_target,
    graph_of,
    random,
    run,
    sources_of,
)

SUMS = {"rtol": 1e-4, "atol": 1e-4}


@every_target
@pytest.mark.parametrize(("depth", "width"), [(1, 2), (7, 16), (33, 49), (64, 96), (7000, 20), (40, 1001)])
def test_packed_matmul(device, depth, width):
    weight, bias = random(depth, width) / depth**0.5, random(width)
    graph = graph_of(lambda x: ops.relu(x @ weight + bias), x=["m", depth])
    check(graph, *({"x": random(m, depth)} for m in (*range(10), 17, 128, 131, 300)), device=device, **SUMS)


@every_target
@pytest.mark.parametrize(
    "layout",
    [lambda a, b: a @ b, lambda a, b: b.swapaxes(1, 2) @ a.swapaxes(1, 2), lambda a, b: a[:, ::-1] @ b[..., ::2]],
    ids=["plain", "transposed", "strided"],
)
def test_matmul_of_two_inputs(device, layout):
    graph = graph_of(layout, a=["batch", "m", "k"], b=["batch", "k", "n"])
    sizes = [(2, 1, 1, 1), (1, 9, 17, 50), (3, 260, 5, 3), (2, 5, 257, 97), (1, 3, 600, 16), (2, 3, 0, 4), (0, 1, 1, 1)]
    check(graph, *({"a": random(b, m, k), "b": random(b, k, n)} for b, m, k, n in sizes), device=device, **SUMS)


@every_cpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "width", "dtype"), [(301, 131, "float32"), (64, 128, "float64")])
def test_matmul_with_weights_that_are_not_packed(device, transposed, depth, width, dtype):
    w = random(*((width, depth) if transposed else (depth, width)), dtype=dtype)
    builder = gk.Builder()
    x, weight = builder.input("x", dtype, ["m", depth]), builder.input("w", dtype, w.shape)
    graph = builder.build({"y": ops.relu(x @ (weight.transpose() if transposed else weight) + 1)})
    cases = [{"x": random(m, depth, dtype=dtype), "w": w} for m in (*range(10), 13, 24, 25, 200)]
    check(graph, *cases, device=device, **SUMS)
    one, many = (compile_for(device, graph, threads=threads) for threads in (1, 7))
    assert all((one.run(feeds)["y"] == many.run(feeds)["y"]).all() for feeds in cases)


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8", "float16"])
def test_matmul_and_matvec_of_every_type(device, dtype):
    a, b, v = random(2, 1, 9, 19, dtype=dtype), random(3, 19, 21, dtype=dtype), random(19, dtype=dtype)
    tolerance = {"rtol": 1e-3, "atol": 1e-3} if dtype == "float16" else SUMS
    run(
        lambda a, b_, v: (a @ b_, a @ b[0], a @ v, v @ b_, v @ b[0], a @ a.swapaxes(2, 3)),
        a,
        b,
        v,
        device=device,
        **tolerance,
    )


@every_target
@pytest.mark.parametrize(("depth", "channels"), [(32, 32), (5, 70), ("d", "c")])
def test_attention(device, depth, channels):
    shapes = {"q": [2, "m", depth], "k": [2, "n", depth], "v": [2, "n", channels], "mask": ("bool", ["m", "n"])}
    d, c = (19 if isinstance(length, str) else length for length in (depth, channels))
    cases = (
        {"q": random(2, m, d) * 3, "k": random(2, n, d, seed=1), "v": random(2, n, c), "mask": random(m, n, dtype=bool)}
        for m, n in [(1, 1), (1, 300), (7, 15), (9, 33), (129, 256), (20, 600), (3, 0), (0, 3)]
    )
    check(graph_of(ops.attention, **shapes), *cases, device=device, **SUMS)


def test_a_deep_product_does_not_drift():
    a = np.full((2, 1 << 16), 0.1, "f")
    run(lambda a, b: (a @ b, a @ np.ones((1 << 16, 2), "f")), a, np.ones((1 << 16, 2), "f"), rtol=5e-5)


def test_attention_in_float64_with_grouped_keys():
    def grouped(q, kv):
        kv = kv[:, None].broadcast_to([2, 3, 40, 8]).reshape(6, 40, 8)
        return ops.attention(q, kv, kv)

    run(grouped, random(6, 9, 8, dtype="float64"), random(2, 40, 8, dtype="float64"), rtol=1e-12, atol=1e-12)


def test_attention_rows_of_nan():
    def both(s, v):
        return ops.where(ops.isnan(p := ops.softmax(s)), 0, p) @ v, ops.softmax(s * 2) @ v

    zeroed, kept = run(both, np.float32([[0, np.nan], [np.inf, 0], [-np.inf, -np.inf], [0, 0]]), np.ones((2, 2), "f"))
    np.testing.assert_array_equal([zeroed[:, 0], kept[:, 0]], [[0, 0, 0, 1], [np.nan, np.nan, np.nan, 1]])


@every_target
@pytest.mark.parametrize(
    "axes", [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)], ids=str
)
def test_reductions_over_any_axes(device, axes):
    def function(x, n):
        return x.sum(axes), x.max(axes), ops.softmax(x, axes), n.prod(axes), n.min(axes), (n > -9).all(axes)

    graph = graph_of(function, x=["a", "b", "c"], n=("int32", ["a", "b", "c"]))
    shapes = [(1, 1, 1), (2, 3, 70), (67, 5, 3), (3, 0, 2), (2, 2, 5000)]
    check(graph, *({"x": random(*s), "n": random(*s, dtype="int32")} for s in shapes), device=device, **SUMS)


@every_target
def test_scans_and_gathers(device):
    def function(x, i):
        return x.cumsum(0), x.cumsum(1), i.cumsum(0), ops.take(x, i), ops.take(x, i, axis=1), ops.take(x, i, i[::-1])

    run(function, random(37, 41), random(45, dtype="int64"), device=device)


@every_target
@pytest.mark.parametrize("dtype", ["float32", "int64", "int8", "float16"])
@pytest.mark.parametrize("combine", [None, "add", "mul", "min", "max"])
def test_scatter(device, dtype, combine):
    def function(x, updates, i):
        rows = ops.scatter(x + 1, updates, i, combine=combine)
        return (
            rows,
            ops.scatter(rows, updates[:, 0], i, axis=1, combine=combine) * 2,
            ops.scatter(x, 7, i, -1 - i, combine=combine),
        )

    graph = graph_of(function, x=(dtype, ["n", "n"]), updates=(dtype, ["k", "n"]), i=("int32", ["k"]))
    picks = [(37, [3, -1, 0, 3, 36] if combine else [3, -1, 0]), (2, []), (1, [0])]
    cases = (
        {"x": random(n, n, dtype=dtype), "updates": random(len(i), n, dtype=dtype), "i": np.int32(i)} for n, i in picks
    )
    check(graph, *cases, device=device, rtol=1e-3 if dtype == "float16" else 1e-5)


@every_backend
def test_scalars_meet_blocks(device):
    def function(x, s, i):
        return ops.take(x, i), ops.scatter(x, s, i), ops.maximum(0.0, x), ops.minimum(s, x), (x > 0) & (s > 0)

    run(function, random(4, 3), np.float32([0.5]), np.array(-1), device=device)


@every_backend
def test_a_scatter_into_nothing_is_a_fault(device):
    model = compile_for(device, graph_of(lambda x, i: ops.scatter(x, 1.0, i), x=["n"], i=("int64", [2])))
    with pytest.raises(gk.GraphkilnError, match="out of range for an axis of length 0"):
        model(np.zeros(0, "f"), [0, 0])


def test_lanes_that_are_masked_off_never_fault():
    def function(table, i):
        return ops.concat([ops.take(table, i - 100), table])

    assert run(function, np.arange(3), np.array([100, 102])).tolist() == [0, 2, 0, 1, 2]


def test_an_index_into_nothing_is_a_fault():
    model = gk.compile(graph_of(ops.take, x=["n", 4], i=("int64", ["m"])))
    with pytest.raises(gk.GraphkilnError, match="index 0 is out of range for an axis of length 0"):
        model(np.zeros((0, 4), "f"), [0])


def test_results_do_not_depend_on_the_thread_count():
    graph = graph_of(
        lambda x: (ops.attention(y := ops.layer_norm(x @ random(200, 96)), y, y), x.sum(), x.sum(0)), x=[500, 200]
    )
    first, *others = (gk.compile(graph, threads=threads)(random(500, 200)) for threads in (1, 2, 3, 7))
    for other in others:
        assert [y.tobytes() for y in other] == [y.tobytes() for y in first]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (replace(targets.AVX512, triple="x86_64-unknown-linux-gnu", cpu="skylake-avx512"), "zmm"),
        (replace(targets.AVX2, triple="x86_64-unknown-linux-gnu", cpu="haswell"), "ymm"),
        (replace(targets.NEON, triple="aarch64-unknown-linux-gnu", cpu="neoverse-n1"), "fmla"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_micro_kernel_fits_each_familys_registers(target, instruction):
    backend, (source,) = sources_of(graph_of(lambda x: ops.gelu(x @ random(64, 96)), x=["m", 64]), Device(target))
    (source,) = source.calls
    listings = {s.name: text.decode() for s, text in backend.disassemble([source, Source(abi.DISPATCHER, "", ())])}
    loop = max(listings[source.name].split(".LBB"), key=lambda block: block.count("vfmadd231") + block.count("fmla"))
    assert instruction in loop
    assert not any(stack in loop for stack in ("(%rsp)", "[sp"))
    assert ("fpcr" if target.name == "neon" else "mxcsr") in listings[abi.DISPATCHER].lower()


def test_a_kernel_that_fails_to_compile_is_reported():
    broken = Source("broken", "def broken(task, scratch, status):\n    store(missing)\n", ())
    with pytest.raises(gk.GraphkilnError, match=r"(?s)kernel broken did not compile.*missing"):
        list(CpuBackend(HOST.cpu).build([broken]))
