"""Every row of the table of micro-kernels that this CPU can run, and the generic twins of the rest."""

import re
from dataclasses import replace

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.backends.cpu import micro_kernels, targets
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.rounding import round_columns
from graphkiln.compiler.passes.rounding import allow_rounding
from graphkiln.engine.building import build_program, plan_for
from graphkiln.engine.devices import Device
from graphkiln.ir.dtypes import INT16
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.kernel import key
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.storage.cache import Cache
from tests.guard_pages import guarded_runner
from tests.support import CPUS, HOST, check, compile_for, every_cpu, graph_of, random, sources_of

ROWS = {row.name: row for row in TABLE}
TWIN_SHAPES = {"GENERIC_U8": CPUS[0], "GENERIC_I16": CPUS[1], "GENERIC_I8": CPUS[2]}


@pytest.fixture(params=[row.name for row in TABLE[1:] if row.general and row.runs_on(HOST.cpu)])
def device(request, monkeypatch):
    """A device that takes this row wherever it may, and else the int16 twin."""
    first = replace(ROWS[request.param], rate=9)
    table = tuple(
        first if row.name == first.name else replace(row, rate=8 * (row.name == "GENERIC_I16")) for row in TABLE
    )
    monkeypatch.setattr(micro_kernels, "TABLE", table)
    monkeypatch.setattr("graphkiln.compiler.fusion.lower.short_sums", lambda weights: 2 + 2 * (weights.size % 2))
    return Device(replace(TWIN_SHAPES.get(first.name, HOST).cpu, name=first.name))


def codes(*shape, dtype):
    """Half of them are at a limit."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    return rng.integers(2 * limits.min - 128, 2 * limits.max + 128, shape).clip(limits.min, limits.max).astype(dtype)


def byte_matmul(w):
    return graph_of(
        lambda x: x.builder.make(Op.MATMUL, x, x.builder.constant(w), sums="int32"), x=("uint8", ["m", len(w)])
    )


def byte_conv(x, w, fill, stride=1, groups=1):
    rank, make = x.ndim - 2, x.builder.make
    lengths = [(n - 1) // stride + 1 for n in x.shape[1:-1]]
    windows = {"strides": (stride,) * rank, "dilations": (1,) * rank, "pads": tuple(n // 2 for n in w.shape[:-2])}
    shape = (x.shape[0], *lengths, w.shape[-1])
    return make(Op.CONV, x, x.builder.constant(w), fill, **windows, groups=groups, shape=shape, sums="int32")


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (37, 19), (2100, 32)])
def test_products_of_bytes_are_exact(device, depth, width):
    w = codes(depth, width, dtype=np.int8)
    w[:, 0], w[:, -1] = 127, -128
    cases = [{"x": codes(rows, depth, dtype=np.uint8)} for rows in (0, 1, 107)]
    check(byte_matmul(w), *cases, {"x": np.full((7, depth), 255, np.uint8)}, device=device)


@pytest.mark.parametrize(
    ("taps", "channels", "stride", "groups"), [((3, 3), 3, 2, 1), ((5,), 22, 1, 2), ((3, 3), 40, 1, 1)]
)
def test_convs_of_bytes_are_exact(device, taps, channels, stride, groups):
    w, x = codes(*taps, channels // groups, 42, dtype=np.int8), codes(2, *[13] * len(taps), channels, dtype=np.uint8)
    graph = graph_of(lambda x, fill: byte_conv(x, w, fill, stride, groups), x=x, fill=("uint8", []))
    check(graph, {"x": x, "fill": 131}, {"x": np.full_like(x, 255), "fill": 255}, device=device)


def test_a_task_of_bytes_takes_several_panels_and_the_last_task_fewer():
    w, x = codes(44, 333, dtype=np.int8), codes(600, 44, dtype=np.uint8)
    graph = graph_of(lambda x: x.builder.make(Op.MATMUL, x, x.builder.constant(w), sums="int32"), x=x)
    assert "for j in range(panels)" in sources_of(graph)[1][-1].text
    check(graph, {"x": x})


def test_the_widest_tile_that_the_tuner_tries_keeps_each_vectors_outliers():
    """Small weights are summed four at a time, which leaves AVX2 no registers for such a tile."""
    w, x = codes(128, 100, dtype=np.int8) // 8, codes(9, 128, dtype=np.uint8)
    w[:8, ::13], x[0] = -128, 255
    graph = byte_matmul(w)
    (placed,) = plan_for(graph, HOST).steps.values()
    planned = plan_for(graph, HOST, tuning=Tuning({key(placed.call.kernel): {"vectors": 4}}))
    executor = HOST.load(build_program(planned, Cache())[0], 2).executor()
    np.testing.assert_array_equal(executor.run({"x": x})["y0"], x.astype(int) @ w)


def test_winograd_on_bytes_is_exact(monkeypatch):
    monkeypatch.setattr(micro_kernels, "TABLE", [row for row in TABLE if row.left.itemsize > 1])
    w, x = codes(3, 3, 96, 80, dtype=np.int8), codes(1, 21, 18, 96, dtype=np.uint8)
    graph, device = graph_of(lambda x: byte_conv(x, w, x[0, 0, 0, 0]), x=x), Device(replace(HOST.cpu, name="words"))
    assert "to_points" in sources_of(graph, device)[1][-1].text
    check(graph, {"x": x}, {"x": np.full_like(x, 255)}, device=device)


@pytest.mark.parametrize(("weight", "points"), [(114, 6), (115, 4)])
def test_the_largest_transform_of_bytes_needs_weights_whose_sums_are_small(monkeypatch, weight, points):
    monkeypatch.setattr(micro_kernels, "TABLE", [row for row in TABLE if row.left.itemsize > 1])
    w, x = codes(3, 3, 128, 128, dtype=np.int8), codes(1, 40, 40, 128, dtype=np.uint8)
    w[..., 0], w[..., 1], w[:, :, 0, 2] = weight, -weight, -128
    graph, device = graph_of(lambda x: byte_conv(x, w, x[0, 0, 0, 0]), x=x), Device(replace(HOST.cpu, name="words"))
    assert re.search(rf"to_points.*, {points}, \d+\)", sources_of(graph, device)[1][-1].text)
    check(graph, {"x": x}, {"x": np.full_like(x, 255)}, {"x": x // 128 * 255}, device=device)


@pytest.mark.parametrize(
    ("taps", "channels", "points"), [(3, 200, 6), (7, 131, 6), (11, 747, 6), (11, 748, None), (5, 1700, 4)]
)
def test_winograd_on_a_signal_of_bytes_is_exact_up_to_the_largest_sums(monkeypatch, taps, channels, points):
    monkeypatch.setattr(micro_kernels, "TABLE", [row for row in TABLE if row.left.itemsize > 1])
    w, x = codes(taps, channels, 96, dtype=np.int8), codes(1, 241, channels, dtype=np.uint8)
    w[..., 0], w[..., -1] = 127, -128
    graph, device = graph_of(lambda x: byte_conv(x, w, x[0, 0, 0]), x=x), Device(replace(HOST.cpu, name="words"))
    found = re.search(r"to_points.*, (\d+), \d+\)", sources_of(graph, device)[1][-1].text)
    assert (found and int(found[1])) == points
    check(graph, {"x": x}, {"x": np.full_like(x, 255)}, device=device)


@pytest.mark.parametrize(("taps", "channels", "stride"), [((3, 3), 24, 1), ((5, 5), 67, 2), ((31,), 230, 1)])
def test_depthwise_convs_of_bytes_are_exact(device, taps, channels, stride):
    w, x = codes(*taps, 1, channels, dtype=np.int8), codes(2, *[35] * len(taps), channels, dtype=np.uint8)
    graph = graph_of(lambda x: byte_conv(x, w, x[0].reshape(-1)[0], stride, channels), x=x)
    assert sources_of(graph, device)[1][-1].calls[0].name.startswith("micro_slide")
    check(graph, {"x": x}, device=device)


@every_cpu
@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "dilation": (1, 2)}, {"dilation": 3, "padding": 4}])
def test_depthwise_convs_of_floats(device, options):
    w, bias = random(44, 1, 3, 4), random(44)

    def channels_last(x):
        return ops.relu(ops.conv(ops.tanh(x), w, bias, groups=44, **options)).transpose(0, 2, 3, 1)

    graph = graph_of(channels_last, x=["n", 44, "h", "w"])
    check(graph, {"x": random(2, 44, 9, 11)}, {"x": random(1, 44, 37, 50)}, device=device)


def rounded(graph, device, precision):
    """A function of `x`, which runs against guard pages. Its products must all be on integers."""
    callees = [called.name for source in sources_of(graph, device, precision=precision)[1] for called in source.calls]
    assert callees and not any("fma" in name for name in callees)
    runner = guarded_runner(compile_for(device, graph, precision=precision), at_end=True)
    return lambda x: runner.run({"x": x})["y0"]


def error_of(actual, graph, x):
    expected = interpret(graph, {"x": x})["y0"].astype(np.float64)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


BOUNDS = {"fast": 4e-4, "int8": 2e-2}  # Of a row's relative error. That of float16 operands is 4e-4 on average.


@pytest.mark.parametrize("precision", BOUNDS)
def test_rounded_products_at_the_extremes(device, precision):
    w, x = random(333, 150), random(103, 333)
    w[:, 0], x[0], x[1], x[2, 5] = 1, 1, -1, 1e4  # Two sums at their greatest, and an outlier.
    x[3], x[4] = x[3] * 1e30, x[4] * 1e-25  # Squares that overflow, and that vanish.
    graph = graph_of(lambda x: x @ w, x=["m", 333])
    run = rounded(graph, device, precision)
    y = run(x)
    assert error_of(y, graph, x)[[*range(3), *range(5, 103)]].max() < BOUNDS[precision]
    assert error_of(y, graph, x)[3:5].max() < 4 * BOUNDS[precision]
    x[7], x[8, 300], x[9, 0] = 0, np.nan, np.inf
    z = run(x)
    assert not z[7].any() and not np.isfinite(z[8:10]).any()
    np.testing.assert_array_equal(z[10:], y[10:])
    np.testing.assert_array_equal(run(x[50:51]), y[50:51])
    assert run(x[:0]).shape == (0, 150)


def test_bytes_are_spent_on_the_side_of_zero_where_the_values_are(device):
    w = np.clip(np.rint(random(128, 64) * 40), -127, 127)
    w[0] = 127  # So the weights are rounded exactly.
    x = np.random.default_rng(0).integers(0, 255, (7, 128)).astype(np.float32)
    x[:, :2] = 0, 254
    x -= np.float32([0, 254, 1, 100, 127, 200, 253])[:, None]
    y = rounded(graph_of(lambda x: x @ w, x=["m", 128]), device, "int8")(x)
    if micro_kernels.fastest(device.cpu).left != INT16:
        np.testing.assert_allclose(y, x @ w, rtol=1e-6)
    assert error_of(y, graph_of(lambda x: x @ w, x=["m", 128]), x).max() < BOUNDS["fast"]


def test_rounding_is_what_numpy_makes_of_it():
    w, x = random(192, 64), random(9, 192)
    (a, a_scale), (b, b_scale) = round_columns(x.T, INT16), round_columns(w, INT16)
    expected = (a.T.astype(np.int64) @ b) * a_scale.T * b_scale
    device = Device(replace(HOST.cpu, name="any")) if micro_kernels.fastest(HOST.cpu, 2).rate > 1 else None
    if device is None:
        pytest.skip("int16 is no faster than float32 here")
    actual = rounded(graph_of(lambda x: x @ w, x=["m", 192]), device, "fast")(x)
    assert np.linalg.norm(actual - expected) < np.linalg.norm(x @ w - expected) / 5


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    ("taps", "options"), [((3, 3), {"padding": 1}), ((3, 3), {"stride": 2}), ((7,), {"dilation": 3})]
)
def test_rounded_convs(device, precision, taps, options):
    w, x = random(72, 200, *taps), random(2, 200, *[90 // len(taps) ** 2] * len(taps))
    graph = graph_of(lambda x: ops.conv(x, w, **options).reshape(2, -1), x=x)
    run = rounded(graph, device, precision)
    y = run(x)
    assert error_of(y, graph, x).max() < max(BOUNDS[precision], 1e-3)
    direct = compile_for(device, graph, precision=precision, winograd=False)(x)  # A NaN makes Winograd's give way.
    x[0, 3, ..., 4] = np.nan
    z = run(x)
    np.testing.assert_array_equal(np.isnan(z), np.isnan(interpret(graph, {"x": x})["y0"]))
    np.testing.assert_array_equal(z[1], direct[1])


def test_a_strided_operand_is_rounded_too(device):
    w, x = random(70, 96), random(70, 41)
    graph = graph_of(lambda x: x.transpose() @ w, x=[70, "m"])
    assert error_of(rounded(graph, device, "fast")(x), graph, x).max() < BOUNDS["fast"]


@pytest.mark.parametrize("transposed", [False, True])
def test_rounded_attention(device, transposed):
    def attend(x):
        q, k, v = (
            (x.swapaxes(2, 3) if transposed else x)[0],
            *((x.swapaxes(2, 3) if transposed else x)[n] for n in (1, 2)),
        )
        return ops.attention(q, k, v)

    graph = graph_of(attend, x=[3, 2, 50, "n"] if transposed else [3, 2, "n", 50])
    run = rounded(graph, device, "fast")
    for length in (1, 45, 301):
        x = random(3, 2, 50, length) if transposed else random(3, 2, length, 50)
        assert error_of(run(x), graph, x).max() < 1e-3
    x[0, 0, 7, 7] = np.nan
    assert np.isnan(run(x)[0, 7]).all()


def test_what_leads_to_an_index_stays_float32():
    first, second, table = random(256, 128), random(256, 128, seed=1), random(128, 4)
    graph = graph_of(
        lambda x: (ops.take(x.builder.constant(table), ops.argmax(x @ first, 1)), x @ second), x=["m", 256]
    )
    device = Device(replace(targets.AVX2, triple="x86_64-linux-gnu", features="+avx2"))
    callees = [called.name for source in sources_of(graph, device, precision="fast")[1] for called in source.calls]
    assert [name.split("_")[1] for name in callees] == ["fma", "round", "vpmaddwd"]


def test_a_sliver_of_the_work_stays_float32_beside_what_must():
    """The products behind the index are smaller still, and must not use up the sliver."""

    def function(x):
        scores = sum(x @ random(256, 12, seed=seed) for seed in range(4))
        return ops.argmax(scores, 1), x @ random(256, 16), x @ random(256, 1024)

    graph = allow_rounding(graph_of(function, x=["m", 256]), "int16", {})
    assert [node.shape[1] for node in graph.nodes if "rounding" in node.attrs] == [1024]


_X86, _ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
_SKYLAKE = "+avx2,+fma,+avx512f,+avx512bw,+avx512vl"


@pytest.mark.parametrize(
    ("shape", "triple", "features", "bytes_by", "words_by"),
    [
        (targets.AVX512, _X86, f"{_SKYLAKE},+avx512vnni", "vpdpbusd", "vpdpwssd"),
        (targets.AVX512, _X86, _SKYLAKE, "vpmaddubsw", "vpmaddwd"),
        (targets.AVX2, _X86, "+avx2,+fma,+avxvnni", "vpdpbusd", "vpdpwssd"),
        (targets.AVX2, _X86, "+avx2,+fma", "vpmaddubsw", "vpmaddwd"),
        (targets.NEON, _ARM, "+neon,+dotprod", "sdot", "fmla"),
    ],
)
def test_each_family_gets_its_instructions_and_keeps_its_sums_in_registers(shape, triple, features, bytes_by, words_by):
    device = Device(replace(shape, triple=triple, cpu="generic", features=features))
    floats = graph_of(lambda x: x @ random(256, 256), x=["m", 256])
    for graph, instruction in (byte_matmul(random(256, 256, dtype="int8")), bytes_by), (floats, words_by):
        backend, (source,) = sources_of(graph, device, precision="fast")
        ((_, listing),) = backend.disassemble(source.calls[-1:])
        loop = max(listing.decode().split(".LBB"), key=lambda block: block.count(instruction))
        assert loop.count(instruction) >= 12 and not ("vpdp" in loop and "vpmadd" in loop)
        assert not any(
            ("mm" in line and "(%rsp)" in line) or ("q" in line and "[sp" in line) for line in loop.splitlines()
        )
