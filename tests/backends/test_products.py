"""The rows that need layouts of their own: paired products, tile registers and `smmla`.

Each runs as itself on a CPU that has it, and else as its twin. What is compiled for the real CPUs is read.
"""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.cpu import micro_kernels, targets
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.backends.cpu.native import checking, codegen
from graphkiln.backends.cpu.tile.amx import CONFIGURATION
from graphkiln.compiler.passes.dense import is_dense
from graphkiln.engine import host, verdicts
from graphkiln.engine.devices import Device
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.quantized import round_activations
from tests.backends.test_micro_kernels import byte_conv, byte_matmul, codes
from tests.backends.test_quantized import blocks_of, linear, values_of
from tests.guard_pages import guarded_runner
from tests.support import CPUS, HOST, assert_close, check, compile_for, graph_of, random, sources_of

ROWS = {row.name: row for row in TABLE}


@pytest.fixture
def using(monkeypatch):
    """Gives a device that takes this row, or else its twin, wherever it may."""

    def device_for(name):
        row = ROWS[name] if ROWS[name].runs_on(HOST.cpu) else ROWS[ROWS[name].twin]
        favoured = replace(row, rate=99)
        monkeypatch.setattr(micro_kernels, "TABLE", [*(each for each in TABLE if each.general), favoured])
        monkeypatch.setattr("graphkiln.backends.cpu.costs._gains", lambda row, product: True)
        return Device(replace(CPUS[2 if name == "SMMLA" else 0].cpu if not row.family else HOST.cpu, name=row.name))

    return device_for


def rows_in(graph, device, **options):
    texts = [called.text for source in sources_of(graph, device, **options)[1] for called in source.calls]
    return {found[1] if (found := re.search(r"micro=(\w+)", text)) else "FMA" for text in texts if "max_rows" in text}


def compiled(graph, device, **options):
    """A function of `x`, which runs against guard pages on the device's own row."""
    assert rows_in(graph, device, **options) == {device.cpu.name}
    runner = guarded_runner(compile_for(device, graph, **options), at_end=True)
    return lambda x: runner.run({"x": x})["y0"]


def errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


FLOAT_ROWS = [
    ("PAIRED_FMA", "float32", 6e-7),
    ("PAIRED_VPDPWSSD", "fast", 4e-4),
    ("TDPBF16PS_X1", "bfloat16", 4e-3),
    ("TDPBF16PS_X2", "fast", 1e-5),
    ("TDPBF16PS_X3", "float32", 6e-7),
    ("TDPBUSD", "int8", 2e-2),
    ("SMMLA", "int8", 2e-2),
]


@pytest.mark.parametrize(("name", "precision", "bound"), FLOAT_ROWS)
def test_products_of_floats(using, name, precision, bound):
    w, x = random(335, 150), random(113, 335)
    w[:, 7], w[:, 8] = 0, w[:, 8] * 1e-6
    x[0], x[1], x[2, 5], x[3], x[4] = 1, abs(x[1]), 1e4, x[3] * 1e20, x[4] * 1e-20
    run = compiled(graph_of(lambda x: x @ w, x=["m", 335]), using(name), precision=precision)
    y, expected = run(x), x.astype("d") @ w
    assert errors(y, expected)[5:].max() < bound and errors(y, expected)[:5].max() < 4 * bound
    assert errors(y[5:, 8], expected[5:, 8]) < bound and not y[:, 7].any()
    x[7] = 0
    assert not run(x)[7].any()
    for count in (0, 1, 2, 3, 4, 16, 17, 32):  # A row's result does not depend on which others come with it.
        np.testing.assert_array_equal(run(x[50 : 50 + count]), y[50 : 50 + count])


@pytest.mark.parametrize(
    ("name", "precision", "bound", "stride"),
    [*((*FLOAT_ROWS[n], 1) for n in (0, 1, 3)), *((*FLOAT_ROWS[n], 2) for n in (0, 2, 5))],
)
def test_convs_of_floats(using, name, precision, bound, stride):
    """With a stride of 1 they go through Winograd's transform, which magnifies the error."""
    w, x = random(72, 130, 3, 3), random(2, 130, 13, 13)
    graph = graph_of(lambda x: ops.conv(x, w, stride=stride, padding=1).reshape(2, -1), x=x)
    y = compiled(graph, using(name), precision=precision)(x)
    assert errors(y, interpret(graph, {"x": x})["y0"]).max() < bound * (10 if stride == 1 else 1)


@pytest.mark.parametrize("name", ["TDPBUSD", "SMMLA"])
def test_products_of_bytes_are_exact(using, name):
    device, w = using(name), codes(601, 45, dtype=np.int8)
    assert rows_in(byte_matmul(w), device) == {device.cpu.name}
    check(byte_matmul(w), *({"x": codes(rows, 601, dtype=np.uint8)} for rows in (0, 1, 16, 107)), device=device)
    w, x = codes(3, 3, 50, 42, dtype=np.int8), codes(2, 13, 13, 50, dtype=np.uint8)
    graph = graph_of(lambda x: byte_conv(x, w, x[0, 0, 0, 0], stride=2), x=x)
    assert rows_in(graph, device) == {device.cpu.name}
    check(graph, {"x": x}, device=device)


def test_a_paired_product_keeps_infinities_and_spreads_nothing(using):
    w, x = random(335, 150), random(113, 335)
    w[:, 7], w[1, 9] = 0, 0
    run = compiled(graph_of(lambda x: x @ w, x=["m", 335]), using("PAIRED_FMA"))
    before = run(x)
    x[0, 0], x[2, 1], x[3, 2], x[4, 334], x[5, 100], x[6, 4] = np.inf, -np.inf, np.inf, np.inf, np.nan, 3e37
    x[7, :2], x[8, 3], x[8, 200] = np.inf, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        y, expected = run(x), (x[:9, :, None].astype("d") * w).sum(1)
    np.testing.assert_array_equal(y[[0, 2, 3, 4, 5, 7, 8]], expected[[0, 2, 3, 4, 5, 7, 8]])
    assert errors(y[6], expected[6]) < 1e-6
    np.testing.assert_array_equal(y[[1, *range(9, 113)]], before[[1, *range(9, 113)]])


@pytest.mark.parametrize("name", ["PAIRED_FMA", "TDPBF16PS_X3"])
def test_an_offset_or_an_outlier_at_most_doubles_the_error_of_float32(using, name):
    w, x, device = random(335, 150), random(3, 40, 335), using(name)
    w[5] /= 3
    x[0] += 44
    x[1, :, 5] *= 1000
    x[2] = np.sin(np.arange(335) * x[2, :, :1] / 20)
    graph = graph_of(lambda x: x @ w, x=["m", 335])
    fast, plain = compiled(graph, device), compile_for(device, graph, winograd=False)
    for rows, most in zip(x, (1.2, 2, 1.2), strict=True):  # What neighbours share cancels, and costs nothing.
        expected = rows.astype("d") @ w
        assert np.linalg.norm(fast(rows) - expected) < most * np.linalg.norm(plain(rows) - expected)


def test_three_pieces_give_way_to_an_infinity(using):
    w, x, device = random(335, 150), random(9, 335), using("TDPBF16PS_X3")
    graph = graph_of(lambda x: x @ w, x=["m", 335])
    model, plain = compile_for(device, graph), compile_for(device, graph, winograd=False)
    assert rows_in(graph, device, winograd=False) == {"FMA"}
    model(x)
    assert not any(program.case.plain for program in model.session.programs.compiled)
    for value in (np.inf, np.nan, -1e37):
        x[3, 334] = value
        np.testing.assert_array_equal(model(x), plain(x))


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_paired_products_with_4_bits_are_exact(using, name):
    device, blocks, x = using("PAIRED_VPDPBUSD"), blocks_of(name, 40, 512), random(23, 512)
    x[0], x[1], x[2, :32], x[3] = 1, -1, 0, np.sign(x[3])  # Every code at a limit, and no scale.
    graph = linear(blocks, name)
    assert device.cpu.name in sources_of(graph, device)[1][0].text
    model = compile_for(device, graph)
    y = guarded_runner(model, at_end=True).run({"x": x})["y0"]
    expected = round_activations(x, 120).astype("d") @ values_of(blocks, name).T + random(40)
    assert_close(y, expected.astype("f"), atol=3e-5)
    np.testing.assert_array_equal(model(x[:4]), y[:4])  # So few rows read the packed weights, and are not paired.
    assert not list(divergences(capture(call_of(model.session, {"x": x})), 1e-4))


def _with(array, place, values):
    array[place] = values
    return array


_BINS = np.arange(256, dtype="f")[:, None]
NOT_DENSE = {
    "a filter bank": np.maximum(1 - abs(_BINS - np.linspace(0, 255, 256, dtype="f")) / 7.3, 0),
    "a selection": np.eye(256, dtype="f") * 0.3,
    "one column that selects": _with(random(256, 256), np.s_[1:, 9], 0),
    "whole numbers": np.rint(random(256, 256) * 100),
    "halves": np.rint(random(256, 256) * 100) / 2,
    "an input in other units": _with(random(256, 256), 5, random(256) * 1e-4),
    "an input that may be an outlier": _with(random(256, 256), 5, random(256) / 8),
    "an infinity": _with(random(256, 256), (5, 5), np.inf),
    "tiny values": random(256, 256) * 1e-25,
    "zeros": np.zeros((256, 256), "f"),
}


@pytest.mark.parametrize("kind", NOT_DENSE)
def test_only_dense_weights_are_paired(kind):
    assert not is_dense(NOT_DENSE[kind])
    assert rows_in(graph_of(lambda x: x @ NOT_DENSE[kind], x=["m", 256]), ZEN) <= {"FMA"}


def test_a_selection_is_not_paired_beside_dense_weights():
    stack = np.concatenate([random(7, 256, 256), np.eye(256, dtype="f")[None] * 15.3])
    assert rows_in(graph_of(lambda x: x @ stack, x=[8, "m", 256]), ZEN) == {"FMA"}
    graph = graph_of(lambda x, z: (x @ stack[0], z @ stack[7]), x=["m", 256], z=["m", 256])
    assert rows_in(graph, ZEN) == {"PAIRED_FMA", "FMA"}


_AVX512 = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni"
_X86 = replace(targets.AVX512, triple="x86_64-linux-gnu", features=_AVX512)
ZEN, ICE_LAKE = (Device(replace(_X86, cpu=cpu)) for cpu in ("znver5", "icelake-server"))
XEON = Device(replace(_X86, cpu="sapphirerapids", features=f"{_AVX512},+amx-tile,+amx-int8,+amx-bf16"))
_ARM = replace(targets.NEON, triple="aarch64-linux-gnu", features="+neon,+dotprod,+i8mm")
GRAVITON, MAC = (Device(replace(_ARM, cpu=cpu)) for cpu in ("neoverse-v2", "apple-m2"))


def product(rows, depth, columns):
    return graph_of(lambda x: x @ random(depth, columns), x=[rows, depth])


@pytest.mark.parametrize(
    ("device", "shape", "options", "expected"),
    [
        (ZEN, ("m", 384, 384), {}, "PAIRED_FMA"),
        (ZEN, ("m", 384, 384), {"winograd": False}, "FMA"),
        (ZEN, ("m", 384, 384), {"precision": "fast"}, "PAIRED_VPDPWSSD"),
        (ZEN, ("m", 384, 384), {"precision": "bfloat16"}, "PAIRED_VPDPWSSD"),
        (ZEN, ("m", 384, 384), {"precision": "fast", "winograd": False}, "VPDPWSSD"),
        (ZEN, (3000, 96, 64), {}, "FMA"),
        (ZEN, (8, 384, 384), {}, "FMA"),
        (ICE_LAKE, ("m", 384, 384), {}, "FMA"),
        (XEON, ("m", 384, 384), {}, "FMA"),
        (XEON, (1500, 768, 768), {}, "TDPBF16PS_X3"),
        (XEON, (1500, 384, 384), {"precision": "fast"}, "TDPBF16PS_X2"),
        (XEON, ("m", 384, 384), {"precision": "bfloat16"}, "TDPBF16PS_X1"),
        (XEON, ("m", 384, 384), {"precision": "int8"}, "TDPBUSD"),
        (GRAVITON, ("m", 384, 384), {"precision": "int8"}, "SMMLA"),
        (MAC, ("m", 384, 384), {"precision": "int8"}, "SDOT"),
    ],
)
def test_the_row_follows_from_the_cpus_name_and_the_shape(device, shape, options, expected):
    assert rows_in(product(*shape), device, **options) == {expected}


def test_the_transformed_bytes_of_a_conv_are_not_paired(using):
    w, x = codes(3, 3, 256, 256, dtype=np.int8), codes(1, 21, 18, 256, dtype=np.uint8)
    device = using("PAIRED_VPDPWSSD")
    assert device.cpu.name not in rows_in(graph_of(lambda x: byte_conv(x, w, x[0, 0, 0, 0]), x=x), device)


def test_what_leads_to_an_index_is_not_paired():
    assert rows_in(graph_of(lambda x: ops.argmax(x @ random(384, 384), 1), x=["m", 384]), ZEN) == {"FMA"}


def listings(graph, device, **options):
    """Of the kernel, and of the micro-kernel that multiplies."""
    backend, (source,) = sources_of(graph, device, **options)
    found = dict(backend.disassemble([source, source.calls[-1]]))
    return found[source].decode(), found[source.calls[-1]].decode()


def busiest_loop(listing, instruction):
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?\t(?:j|b\.|cbn)\w+\t(?:\w+, )?\1)$", listing, re.M)
    return max((body for _, body in loops), key=lambda body: body.count(instruction))


@pytest.mark.parametrize(
    ("precision", "add", "multiply"), [("float32", "vaddps", "vfmadd"), ("fast", "vpaddw", "vpdp")]
)
def test_a_paired_loop_adds_twice_and_then_multiplies_without_spilling(precision, add, multiply):
    loop = busiest_loop(listings(product("m", 384, 384), ZEN, precision=precision)[1], multiply)
    assert re.findall(rf"\t({add}|{multiply})", loop) == [add, add, multiply] * 20 + [multiply] * 20
    assert "(%rsp)" not in loop and "{1to16}" not in loop and not re.search(r"vmov\w+\t%zmm\d+, %zmm", loop)


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_a_paired_loop_of_4_bits_saves_a_quarter_of_its_multiplies_without_spilling(name):
    backend, (source,) = sources_of(linear(blocks_of(name, 32, 512), name), ZEN)
    ((_, listing),) = backend.disassemble(source.calls[1:2])
    loop = busiest_loop(listing.decode(), "vpdpbusd")
    assert (loop.count("vpdpbusd"), loop.count("vpaddb")) == (12 * 6, 12 * 4)
    assert not [line for line in loop.splitlines() if "%zmm" in line and "(%rsp)" in line]


def test_tile_registers_are_configured_used_and_released():
    kernel, micro = listings(product("m", 384, 384), XEON, precision="bfloat16")
    assert "ldtilecfg" in kernel and "tilerelease" in kernel
    assert "ldtilecfg" not in micro and "tilerelease" not in micro
    assert (*(micro.count(f"\t{name}") for name in ("tdpbf16ps", "tileloadd", "tilestored")),) == (4 + 2, 4 + 3, 4 + 2)
    assert len(CONFIGURATION) == 64 and CONFIGURATION[:2] == b"\1\0"
    assert np.frombuffer(CONFIGURATION[16:48], "<u2").tolist() == [64] * 8 + [0] * 8
    assert list(CONFIGURATION[48:]) == [16] * 8 + [0] * 8


def test_smmla_keeps_its_sums_in_registers():
    loop = busiest_loop(listings(byte_matmul(random(256, 256, dtype="int8")), GRAVITON)[1], "smmla")
    assert loop.count("smmla") >= 24 and "[sp" not in loop


def test_without_the_systems_permission_the_other_rows_serve(monkeypatch):
    monkeypatch.setattr(host, "may_use_tiles", lambda: False)
    assert rows_in(product("m", 384, 384), Device(host.permitted(XEON.cpu)), precision="bfloat16") == {"VPDPWSSD"}


@pytest.fixture
def native(pytestconfig):
    if pytestconfig.option.arm:
        pytest.skip("a check runs in a compile process, which is not emulated")


@pytest.mark.parametrize("name", [row.name for row in TABLE if row.twin])
def test_each_row_can_be_checked(native, monkeypatch, name):
    """Where the CPU lacks a row, its twin is held to itself, which shows that the check stays within its operands."""
    row = ROWS[name]
    if not row.runs_on(HOST.cpu):
        row = replace(ROWS[row.twin], twin=row.twin)
        monkeypatch.setattr(checking, "TABLE", [row])
        monkeypatch.setattr(checking, "may_use_tiles", lambda: True)
    assert checking.agrees_with_twin(row.name, HOST.cpu, codegen.object_code)


@pytest.mark.parametrize("name", [row.name for row in TABLE if row.twin and not row.general])
def test_each_check_compiles_for_its_real_cpu(monkeypatch, name):
    (target,) = (device.cpu for device in (ZEN, XEON, GRAVITON) if ROWS[name].runs_on(device.cpu))
    monkeypatch.setattr(checking, "may_use_tiles", lambda: True)

    def stop_with_listing(source, target):
        raise InterruptedError(codegen.assembly(source, target).decode())

    instruction = name.removeprefix("PAIRED_").partition("_")[0].lower().replace("fma", "vfmadd")
    with pytest.raises(InterruptedError, match=rf"\t{instruction}"):
        checking.agrees_with_twin(name, target, stop_with_listing)


def test_a_check_sees_wrong_sums(native, monkeypatch):
    monkeypatch.setattr(checking, "TABLE", [replace(ROWS["GENERIC_U8"], twin="GENERIC_I8"), ROWS["GENERIC_I8"]])
    assert not checking.agrees_with_twin("GENERIC_U8", HOST.cpu, codegen.object_code)


def test_a_row_that_fails_is_left_out_with_a_warning_and_the_verdict_is_kept(native, monkeypatch, caplog):
    device, graph = Device(replace(HOST.cpu, name="faulty")), byte_matmul(codes(64, 16, dtype=np.int8))
    asked = []

    def judge(module, product, sources, target, processes):
        asked.append(sources[0].name)
        return [(sources[0], b"failed")]

    monkeypatch.setattr(verdicts, "workers", type("Workers", (), {"build": judge}))
    monkeypatch.setattr(verdicts, "Cache", lambda kept={}: _Store(kept))
    with caplog.at_level(logging.WARNING):
        assert all("GENERIC" in name for name in rows_in(graph, device))
    assert asked and all(f"{name} gives wrong sums" in caplog.text for name in asked)
    verdicts.passes.cache_clear()
    rows_in(graph, device)
    assert len(asked) == len(set(asked))


class _Store:
    def __init__(self, kept):
        self.kept = kept

    def get(self, section, key):
        return self.kept.get(key)

    def put(self, section, key, value):
        self.kept[key] = value


def test_a_kiln_keeps_bfloat16_in_version_3(tmp_path):
    model, x = gk.compile(product("m", 256, 256), precision="bfloat16"), random(5, 256)
    model.save(tmp_path / "m.kiln")
    again = gk.compile(tmp_path / "m.kiln")
    assert again.session.programs.recipe.options.precision == "bfloat16"
    np.testing.assert_array_equal(again(x), model(x))
    assert (tmp_path / "m.kiln").read_bytes()[8] == 3
