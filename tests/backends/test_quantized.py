"""Block formats, against the `gguf` package's own dequantizer."""

from dataclasses import replace

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.cpu import targets
from graphkiln.backends.cpu.blocks import BlockLayout, largest_activation, pack_blocks
from graphkiln.backends.cpu.costs import for_block_format
from graphkiln.backends.cpu.micro_kernels import fastest
from graphkiln.compiler.passes.quantized import block_weights
from graphkiln.compiler.pipeline import optimize
from graphkiln.engine.devices import Device
from graphkiln.frontends.ops.experts import route
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.dtypes import as_dtype
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.plan.options import DEFAULTS, Options
from graphkiln.ir.quantized import FORMATS, GGUF_FORMATS, dequantize, quantize_q8_0, round_activations
from tests.guard_pages import guarded_runner
from tests.support import (
    CPUS,
    HOST,
    SIMULATOR,
    assert_close,
    check,
    compile_for,
    dense_model,
    every_backend,
    every_gpu,
    graph_of,
    plan_of,
    random,
    sources_of,
)

every_format = pytest.mark.parametrize("name", FORMATS)
WITH_GRIDS = [name for name, form in FORMATS.items() if form.grid]


def without(device, *features):
    kept = (("-" + feature[1:] if feature[1:] in features else feature) for feature in device.cpu.features.split(","))
    return Device(replace(device.cpu, cpu="generic", features=",".join(kept)))


NO_DOT = [without(device, "avx512vnni", "avxvnni", "dotprod") for device in CPUS]
OLDEST = Device(replace(targets.BASELINE, triple=HOST.cpu.triple, cpu="generic"))


def blocks_of(name, rows, depth):
    """Every code and sub-scale is random, and the floats are moderate."""
    form = FORMATS[name]
    if form.fields is None:
        return (random(rows, depth) / (1 if form.dtype == "int8" else 8)).astype(as_dtype(form.dtype)).view(np.uint8)
    if form.grid:
        pytest.importorskip("gguf")
    blocks = np.random.default_rng(0).integers(0, 256, (rows, depth // form.values, form.nbytes), np.uint8)
    for seed, byte in enumerate(byte for byte in (form.d, form.dmin) if byte is not None):
        size = 2.0 ** -(form.level_bits + 2 + 5 * (form.values > 32))
        floats = random(*blocks.shape[:2], 1, seed=seed) * size
        factors = 118 + blocks[..., :1] % 5 if form.factor == np.uint8 else floats.astype(form.factor)
        if isinstance(byte, tuple):
            blocks[..., byte] = blocks[..., byte] % 16 + (factors.view(np.uint16) >> np.arange(0, 16, 4)) % 16 * 16
        else:
            blocks[..., byte : byte + factors.itemsize] = factors.view(np.uint8)
    return blocks.reshape(rows, -1)


def by_gguf(blocks, name):
    gguf = pytest.importorskip("gguf")  # A machine that only checks its GPU may lack it.
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


def values_of(blocks, name):
    """The tests of MatMulNBits hold the other formats to their definition."""
    return by_gguf(blocks, name) if name in GGUF_FORMATS else dequantize(blocks, FORMATS[name])


def as_rounded(x, name, device=HOST):
    """The activations, as a device multiplies them by weights of a format."""
    if device.gpu or not FORMATS[name].fields:
        return x
    return round_activations(x, largest_activation(for_block_format(FORMATS[name], 32, device.cpu, DEFAULTS).micro))


def repacked_bytes(blocks, name):
    """A grid is looked up beforehand, so its values take whole codes."""
    form = FORMATS[name]
    return blocks.nbytes // form.nbytes * (32 * form.bits + 14) if form.grid else blocks.nbytes


def linear(blocks, name):
    def layer(x):
        return x @ ops.dequantize(x.builder.constant(blocks), name).transpose() + random(len(blocks))

    return graph_of(layer, x=["rows", blocks.shape[1] // FORMATS[name].nbytes * FORMATS[name].values])


@every_backend
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_any_bytes_dequantize_as_gguf_does(device, name):
    blocks = np.random.default_rng(0).integers(
        0, 256, (5, 3 * FORMATS[name].nbytes * (1 + 9 * (FORMATS[name].values == 1))), np.uint8
    )
    graph = graph_of(lambda x: ops.dequantize(x, name), x=("uint8", ["rows", blocks.shape[1]]))
    np.testing.assert_array_equal(interpret(graph, {"x": blocks})["y0"], by_gguf(blocks, name))
    assert_close(check(graph, {"x": blocks}, device=device, rtol=0, atol=2e-38)[0], by_gguf(blocks, name), 0, 2e-38)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, device) for name in FORMATS if name not in WITH_GRIDS for device in (HOST, NO_DOT[1], OLDEST)),
        *((name, NO_DOT[1]) for name in WITH_GRIDS),
        ("iq2_xs", OLDEST),
        ("iq3_s", HOST),
        *((name, device) for name in ("q8_0", "q6_k", "iq4_nl") for device in (*CPUS[1:], NO_DOT[0], NO_DOT[2])),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.cpu.name}-{fastest(value.cpu, 1, 1, True).name}",
)
def test_products_on_the_cpu(name, device):
    blocks = blocks_of(name, 75, 512)
    model = compile_for(device, linear(blocks, name), threads=2)
    assert model.stats.n_steps == 1
    assert sum(array.nbytes for array in model.session.executable.code.data.values()) < 1.8 * repacked_bytes(
        blocks, name
    )
    for rows in (1, 0, 2, 7, 150):
        x = random(rows, 512)
        x[:1, :32], x[:1, 32:96] = 0, np.sign(x[:1, 32:96])  # No scale, and every code at its limit.
        seen = as_rounded(x, name, device)
        expected = (seen.astype("d") @ values_of(blocks, name).T + random(75)).astype("f")
        for runner in (model, guarded_runner(model, at_end=True)):
            assert_close(runner.run({"x": x})["y0"], expected, atol=3e-5)


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q5_1", "mxfp4", "q2_k", "q4_k", "q5_k", "q6_k", "iq3_xxs"])
def test_sums_in_16_bits_hold_the_extremes(name):
    """Each of the 256 columns is one byte over and over, and the depth is no whole turn of the streams."""
    form = FORMATS[name]
    blocks = blocks_of(name, 256, 3 * form.values).reshape(256, 3, -1)
    factors = [byte + n for byte in (form.d, form.dmin) if byte is not None for n in range(form.factor.itemsize)]
    blocks[..., np.setdiff1d(range(form.nbytes), factors)] = np.arange(256)[:, None, None]
    blocks[::7, 1, form.d : form.d + form.factor.itemsize] = 0  # Only the minima are left.
    blocks, x = blocks.reshape(256, -1), np.ones((6, 3 * form.values), "f")
    x[1], x[2, ::2], x[3:] = -1, -1, np.sign(random(3, x.shape[1]))
    model, weights = compile_for(NO_DOT[1], linear(blocks, name)), values_of(blocks, name).astype("d")
    for rows in (x, x[:2]):
        assert (abs(model(rows) - random(256) - rows @ weights.T) <= 1e-6 * (abs(weights).sum(1) + 1)).all()


@pytest.mark.parametrize("name", [name for name, form in GGUF_FORMATS.items() if form.fields and not form.grid])
def test_packed_weights_are_no_larger_than_the_file(name):
    blocks, layout = blocks_of(name, 32, 512), BlockLayout(FORMATS[name], fastest(HOST.cpu, 1, 1, True))
    wider_factors = {"iq4_xs": 138 / 136, "mxfp4": 18 / 17}
    assert pack_blocks(blocks, layout, 16).nbytes == pytest.approx(blocks.nbytes * wider_factors.get(name, 1))


@every_gpu
@pytest.mark.parametrize("name", [*(name for name in FORMATS if name not in WITH_GRIDS), "iq1_m", "iq2_xs", "iq3_s"])
def test_products_on_the_gpu(device, name):
    graph = linear(blocks_of(name, 20, 256), name)
    check(graph, {"x": random(1, 256)}, {"x": random(35, 256)}, device=device)
    assert {step.about.op for step in plan_of(graph, device).steps} == {"matmul"}


@pytest.mark.parametrize("device", [HOST, NO_DOT[1], OLDEST], ids=["host", "no dot", "oldest"])
def test_sums_neither_saturate_nor_lose_a_nan(device):
    blocks = quantize_q8_0(np.ones((3, 64), "f"))
    blocks[1, 2:34] = blocks[1, 36:] = 0x80  # -128, which no quantizer makes but the format allows.
    x = np.full((4, 64), 3000, "f")
    x[1], x[2, 5], x[3, 40] = -3000, np.nan, np.inf
    model = compile_for(device, linear(blocks, "q8_0"))
    for y in (model(x), np.concatenate([model(row[None]) for row in x])):
        np.testing.assert_allclose(y[:2], np.outer([1, -1], [1, -128 / 127, 1]) * 192000, rtol=1e-3)
        assert np.isnan(y[2:]).all()


@pytest.mark.parametrize(
    ("triple", "shape", "features", "instruction"),
    [
        ("x86_64-linux-gnu", targets.AVX512, "+avx512f,+avx512bw,+avx512vnni", "vpdpbusd"),
        ("x86_64-linux-gnu", targets.AVX2, "+avx2,+fma,+f16c,+avxvnni", "vpdpbusd"),
        ("x86_64-linux-gnu", targets.AVX2, "+avx2,+fma,+f16c", "vpmaddubsw"),
        ("aarch64-linux-gnu", targets.NEON, "+neon,+dotprod", "sdot"),
    ],
)
@pytest.mark.parametrize("name", ["q4_0", "iq4_nl"])
def test_each_family_gets_its_instruction(name, triple, shape, features, instruction):
    device = Device(replace(shape, triple=triple, cpu="generic", features=features))
    backend, sources = sources_of(linear(blocks_of(name, 8, 64), name), device)
    if (name, instruction) == ("iq4_nl", "vpmaddubsw"):  # Its levels are whole bytes, which could saturate that.
        instruction = "vpmaddwd"
    products = [called for called in sources[0].calls if "max_rows" in called.text]
    assert {instruction in text.decode() for _, text in backend.disassemble(products)} == {True}


@every_backend
@pytest.mark.parametrize("name", ["q4_k", "iq2_xxs"])
def test_an_embedding_reads_only_its_rows(device, name):
    blocks = blocks_of(name, 50, 256)
    graph = graph_of(
        lambda ids: ops.take(ops.dequantize(ids.builder.constant(blocks), name), ids), ids=("int64", ["n"])
    )
    assert_close(check(graph, {"ids": [49, 3]}, device=device)[0], by_gguf(blocks, name)[[49, 3]])
    assert all("n" in str(step.about.shape) for step in plan_of(graph, device).steps)


def test_quantize_takes_large_matrices_only_when_asked():
    x = random(9, 256)
    for weight, quantized in ((random(256, 200), True), (random(256, 8), False), (random(256, 200) * 1e-9, False)):
        exact, model = gk.compile(dense_model(weight)), gk.compile(dense_model(weight), quantize="q8_0")
        assert (
            "q8_0" in model.session.executable.plan.kernels[0],
            "q8_0" in exact.session.executable.plan.kernels[0],
        ) == (
            quantized,
            False,
        )
        assert np.linalg.norm(model(x) - exact(x)) <= 0.012 * quantized * np.linalg.norm(exact(x))
        assert not list(divergences(capture(call_of(model.session, {"x": x})), 1e-5))
    with pytest.raises(gk.GraphkilnError, match="quantize must be 'q8_0' or None, not 'int4'"):
        gk.compile(dense_model(weight), quantize="int4")


@pytest.mark.parametrize("name", ["bf16", "f16", "f32"])
def test_quantize_takes_a_tied_embedding_and_experts_but_not_their_router(name):
    table, router = blocks_of(name, 130, 256), blocks_of(name, 128, 256)[::-1]
    stack = blocks_of(name, 128 * 8, 256).reshape(128, 8, -1)

    def network(ids):
        tied, scoring, experts = (ops.dequantize(ids.builder.constant(each), name) for each in (table, router, stack))
        x = ops.take(tied, ids)
        chosen, _ = route(x @ scoring.transpose(), 1)
        return x @ tied.transpose(), x[:, None] @ ops.take(experts, chosen[:, 0]).swapaxes(-1, -2)

    def in_8_bits(blocks):
        return values_of(quantize_q8_0(values_of(blocks, name)), "q8_0")

    graph = optimize(graph_of(network, ids=("int64", ["n"])), Options(quantize="q8_0").settled())
    formats = [rows.attrs["format"] for node in graph.nodes if (rows := block_weights(node))]
    assert sorted(formats) == sorted([name, "q8_0", "q8_0"])
    x = values_of(table, name)[[129, 4]]
    chosen = (x @ values_of(router, name).T).argmax(1)
    logits, mixed = interpret(graph, {"ids": np.array([129, 4])}).values()
    assert_close(logits, x @ in_8_bits(table).T)
    assert_close(mixed, x[:, None] @ in_8_bits(stack)[chosen].swapaxes(1, 2))


def test_bad_blocks_are_refused():
    for spec, name, complaint in (
        (("uint8", [2, 35]), "q8_0", "whole q8_0 blocks"),
        ([34], "q8_0", "uint8"),
        (("uint8", [4]), "q2", "no format 'q2'"),
    ):
        with pytest.raises(gk.GraphkilnError, match=complaint):
            graph_of(lambda x, name=name: ops.dequantize(x, name), x=spec)


def test_blocks_may_be_a_broadcast_array():
    blocks = np.broadcast_to(np.uint8(60), (4, 128))
    check(linear(blocks, "f16"), {"x": random(2, 64)})


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (HOST, "q4_k"),
        (NO_DOT[1], "iq2_s"),
        (CPUS[0], "q8_0"),
        (CPUS[2], "f16"),
        (SIMULATOR, "q4_0"),
        (SIMULATOR, "f32"),
    ],
)
def test_a_product_with_picked_experts_reads_their_packed_weights(device, name):
    stack = blocks_of(name, 5 * 37, 256).reshape(5, 37, -1)

    def mixture(x, experts):
        return x @ ops.take(ops.dequantize(x.builder.constant(stack), name), experts).swapaxes(-1, -2)

    graph = graph_of(mixture, x=["groups", "rows", 256], experts=("int64", ["groups"]))
    model, weights = compile_for(device, graph), values_of(stack, name)
    assert {step.about.op for step in plan_of(graph, device).steps} == {"matmul"}
    for rows, experts in (1, [4, 0, -2]), (7, [2, 2]):
        x = random(len(experts), rows, 256)
        rounded = as_rounded(x, name, device)
        assert_close(model(x, experts), rounded @ weights[experts].swapaxes(1, 2), atol=1e-4)
    with pytest.raises(gk.GraphkilnError, match="index 5 is out of range"):
        model(x, [0, 5])


@every_backend
def test_a_product_reads_picked_matrices_in_place(device):
    graph = graph_of(lambda x, w, i: x @ ops.take(w, i), x=[3, "rows", 40], w=[4, 40, 21], i=("int64", [3]))
    check(graph, {"x": random(3, 9, 40), "w": random(4, 40, 21), "i": np.array([3, -4, 1])}, device=device)
    assert {step.about.op for step in plan_of(graph, device).steps} == {"matmul"}


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_k", "iq4_nl", "f16"])
def test_a_row_gets_the_same_bits_whichever_others_come_with_it(name):
    model, x = gk.compile(linear(blocks_of(name, 37, 256), name)), random(150, 256)
    whole = model(x)
    for rows in (1, 3, 5, 9):
        np.testing.assert_array_equal(model(x[7 : 7 + rows]), whole[7 : 7 + rows])
