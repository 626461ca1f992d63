"""Attention on AMX, and GGUF's block formats on `smmla`. A row runs as itself where it can, and else as its twin."""

import re
from dataclasses import replace

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.backends.cpu import micro_kernels
from graphkiln.backends.cpu.micro_kernels import TABLE
from graphkiln.engine.devices import Device
from graphkiln.ir.dtypes import as_dtype
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.quantized import round_activations
from tests.backends.test_products import GRAVITON, ICE_LAKE, MAC, ROWS, XEON, busiest_loop, errors
from tests.backends.test_quantized import blocks_of, linear, values_of
from tests.encoders import encoder, padded
from tests.guard_pages import guarded_runner
from tests.support import CPUS, HOST, assert_close, compile_for, graph_of, random, sources_of

AMX = "TDPBF16PS_X1"


def device_with(monkeypatch, name, shape, others):
    """It is named for the row that it takes."""
    real = ROWS[name].runs_on(HOST.cpu)
    row = ROWS[name] if real else replace(ROWS[ROWS[name].twin], rate=ROWS[name].rate)
    monkeypatch.setattr(micro_kernels, "TABLE", [*others, row])
    return Device(replace((HOST if real else shape).cpu, name=row.name))


@pytest.fixture
def amx(monkeypatch):
    return device_with(monkeypatch, AMX, CPUS[0], [row for row in TABLE if row.general])


def texts_of(graph, device, **options):
    """Of each kernel, with the micro-kernels that it calls."""
    sources = sources_of(graph, device, **options)[1]
    return [source.text + "".join(called.text for called in source.calls) for source in sources]


def rows_of_attention(graph, device, precision="bfloat16"):
    texts = [text for text in texts_of(graph, device, precision=precision) if "running_max" in text]
    assert texts
    return {name for text in texts for name in re.findall(r"micro=(\w+)", text)} or {"FMA"}


def on_tiles(graph, device):
    assert rows_of_attention(graph, device) == {device.cpu.name}
    return guarded_runner(compile_for(device, graph, precision="bfloat16"), at_end=True)


def attention(queries="m", keys="n", depth=64, channels=64):
    return graph_of(ops.attention, query=[2, queries, depth], key=[2, keys, depth], value=[2, keys, channels])


def test_attention_on_tiles(amx):
    """The queries and keys are bfloat16 already, so only the rounding of the weights and the values shows."""
    graph = attention(depth=41, channels=50)
    runner = on_tiles(graph, amx)
    for queries, keys in (1, 1), (16, 33), (49, 301), (113, 128), (5, 2):
        q, k = (
            random(2, count, 41, seed=n).astype(as_dtype("bfloat16")).astype("f")
            for n, count in enumerate((queries, keys))
        )
        feeds = {"query": q, "key": k, "value": random(2, keys, 50, seed=2)}
        y = runner.run(feeds)["y0"]
        assert errors(y, interpret(graph, feeds)["y0"]).max() < 4e-3
    q[1, 3, 40] = np.nan
    y[1, 3] = np.nan
    np.testing.assert_array_equal(runner.run(feeds)["y0"], y)


def test_masked_keys_reach_no_query_on_tiles(amx):
    shapes = {key: [150, 32] for key in "qkv"} | {"seen": ("bool", [150, 150])}
    graph = graph_of(lambda q, k, v, seen: ops.attention(q, k, v, seen), **shapes)
    runner = on_tiles(graph, amx)
    feeds = {name: random(150, 32, seed=seed) for seed, name in enumerate("qkv")} | {"seen": np.tri(150, dtype=bool)}
    expected, y = interpret(graph, feeds)["y0"], runner.run(feeds)["y0"]
    assert errors(y, expected).max() < 1e-2
    feeds["v"][141] = 1e30
    np.testing.assert_array_equal(runner.run(feeds)["y0"][:141], y[:141])
    feeds["v"][41, 0], feeds["v"][70, 1], feeds["k"][140], feeds["v"][140] = np.nan, np.inf, np.nan, np.nan
    expected[41:, 0], expected[70:, 1], expected[140:] = np.nan, np.inf, np.nan
    assert_close(runner.run(feeds)["y0"], expected, atol=2e-2)


def test_a_packed_batch_on_tiles(amx):
    graph, feeds = encoder(layers=1, width=64), padded(0, length=70, empty_rows=False)
    assert any("running_max" in text and "limits" in text for text in texts_of(graph, amx, precision="bfloat16"))
    assert errors(on_tiles(graph, amx).run(feeds)["y"], interpret(graph, feeds)["y"]).max() < 1e-2


@pytest.mark.parametrize(
    ("device", "shape", "precision", "expected"),
    [
        (XEON, {}, "bfloat16", AMX),
        (XEON, {"depth": 512, "channels": 512}, "bfloat16", AMX),
        (XEON, {"queries": 8}, "bfloat16", "FMA"),
        (XEON, {"depth": 16}, "bfloat16", "FMA"),
        (XEON, {}, "fast", "VPDPWSSD"),
        (XEON, {}, "float32", "FMA"),
        (ICE_LAKE, {}, "bfloat16", "VPDPWSSD"),
    ],
)
def test_attention_takes_tiles_only_if_asked_and_large(device, shape, precision, expected):
    assert rows_of_attention(attention(**shape), device, precision) == {expected}


def test_attention_configures_its_tile_registers_and_releases_them():
    backend, (source,) = sources_of(attention(64, 64), XEON, precision="bfloat16")
    products = [called for called in source.calls if "max_rows" in called.text]
    found = dict(backend.disassemble([source, *products]))
    assert found[source].count(b"ldtilecfg") == 1 and b"tilerelease" in found[source]
    assert products and all(found[called].count(b"\ttdpbf16ps") == 4 + 2 for called in products)


@pytest.mark.parametrize("name", ["q8_0", "q4_k", "q3_k"])
def test_block_formats_on_smmla_have_the_sums_of_sdot(monkeypatch, name):
    others = [row for row in TABLE if row.general and row.left != np.uint8]
    device, blocks, x = device_with(monkeypatch, "SMMLA", CPUS[2], others), blocks_of(name, 21, 512), random(141, 512)
    x[0], x[1], x[2, :32] = 1, -1, 0
    graph = linear(blocks, name)
    assert device.cpu.name in texts_of(graph, device)[0]
    runner = guarded_runner(compile_for(device, graph), at_end=True)
    y = runner.run({"x": x})["y0"]
    assert_close(
        y, (round_activations(x, 127).astype("d") @ values_of(blocks, name).T + random(21)).astype("f"), atol=1e-4
    )
    for count in (1, 6, 7, 11):  # Up to six rows take `sdot`.
        np.testing.assert_array_equal(runner.run({"x": x[:count]})["y0"], y[:count])


@pytest.mark.parametrize("name", ["q8_0", "q4_k"])
def test_a_prompt_takes_smmla_and_a_token_sdot(name):
    graph = linear(blocks_of(name, 32, 512), name)
    assert "SMMLA" not in texts_of(graph, MAC)[0]
    backend, (source,) = sources_of(graph, GRAVITON)
    _, shared, packed = source.calls
    assert "SDOT" in packed.text
    ((_, listing),) = backend.disassemble([shared])
    loop = busiest_loop(listing.decode(), "smmla")
    assert loop.count("smmla") == 48 and not re.search(r"\[sp|\t(zip|uzp|dup|mov\tv)", loop)
