"""What Triton makes of our source. `gpu_listings` itself checks for spills and shared memory."""

import re

import pytest

from benchmarks.models import model_path
from graphkiln import ops
from graphkiln.engine.devices import open_device
from graphkiln.frontends.onnx.files import parse_model
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.plan.driver import Image
from graphkiln.ir.plan.target import SHARED_KB
from tests.support import SIMULATOR, gpu_listings, graph_of, random, sources_of

pytestmark = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
TENSOR_CORES = {"sm_80": "mma.sync", "sm_90": "wgmma"}
OPERANDS = {"float32": ".tf32.tf32", "tf32": ".tf32.tf32", "float16": ".f16.f16"}


def large(listings):
    return {name: ptx for name, ptx in listings.items() if not re.search("_(small|join)_", name)}


@pytest.mark.parametrize("precision", OPERANDS)
def test_large_products_use_tensor_cores_and_load_ahead(arch, precision):
    graph = graph_of(lambda x, y: (ops.gelu(x @ random(768, 256) + random(256)), x @ y), x=["m", 768], y=[768, 512])
    tall = large(gpu_listings(graph, arch, precision)).values()
    assert len(tall) == 2
    for ptx in tall:
        assert all(wanted in ptx for wanted in (TENSOR_CORES[arch], OPERANDS[precision], "cp.async"))


def test_float32_takes_three_products_for_each_of_tf32(arch):
    graph = graph_of(lambda x: x @ random(256, 64), x=[20_000, 256])
    (full,), (quick,) = (gpu_listings(graph, arch, precision).values() for precision in ("float32", "tf32"))
    assert full.count(OPERANDS["tf32"]) == 3 * quick.count(OPERANDS["tf32"])


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("depth", [32, 64, 128])
def test_attention_uses_tensor_cores(arch, depth, precision):
    graph = graph_of(ops.attention, **{name: ["b", 8, "n", depth] for name in "qkv"}, mask=["b", 1, 1, "n"])
    listings = gpu_listings(graph, arch, precision)
    (ptx,) = large(listings).values()
    assert TENSOR_CORES[arch] in ptx
    assert ["mma.sync" in ptx for name, ptx in listings.items() if "_small_" in name] == [True]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: ops.relu(x) * 2, ["n"]),
        (lambda x: ops.relu(x) * 2, [100_001]),
        (lambda x: ops.gelu(x + random(384)), ["b", "n", 384]),
        (lambda x: x + x, ("float16", ["b", "n"])),
        (ops.layer_norm, ["n", 1024]),
    ],
)
def test_contiguous_kernels_load_128_bits(arch, function, x):
    (ptx,) = gpu_listings(graph_of(function, x=x), arch).values()
    assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)
    assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", ptx)


def test_a_kernel_gives_up_its_pipeline_to_fit_shared_memory(arch):
    def masked(q, a, b, *masks):
        scores = q @ q.swapaxes(1, 2) + a + b
        return ops.softmax(ops.where(masks[0] + masks[1] + masks[2] > 0, scores, -1e9)) @ q

    square = [40, 256, 256]
    graph = graph_of(masked, q=[40, 256, 64], a=square, b=square, **dict.fromkeys("cde", ("int64", square)))
    backend, sources = sources_of(graph, open_device("cuda", arch={"sm_80": "sm_86"}.get(arch, arch)))
    ((_, image),) = backend.build(sources)
    assert 0 < Image.from_bytes(image).shared_bytes <= 1024 * SHARED_KB[backend.target.arch]


@pytest.mark.parametrize(("count", "columns"), [(5, 1024), (10, 1024), (31, 1024), (1, 1023), (3, 1023)])
@pytest.mark.parametrize("anchor", ["product", "conv"])
def test_an_epilogue_of_many_operands_does_not_spill(arch, anchor, count, columns):
    def function(x, *others):
        if anchor == "product":
            return sum(others, x @ random(96, columns))
        return sum(others, ops.conv(x[None].swapaxes(1, 2), random(columns, 96, 3), padding=1)[0].swapaxes(0, 1))

    others = {f"y{number}": ["m", columns] for number in range(count)}
    listings = gpu_listings(graph_of(function, x=["m", 96], **others), arch)
    assert any("mma" in ptx for ptx in listings.values())


def test_pointwise_ops_are_never_contracted(arch):
    (ptx,) = gpu_listings(graph_of(lambda x: (y := x * 1.7e10) - y.max(), x=[64]), arch).values()
    assert "fma" not in ptx
    assert "mul.rn.f32" in ptx


@pytest.mark.parametrize(("rows", "wide"), [(100, False), (70_000, True), ("n", False)])
def test_offsets_are_64_bit_where_they_always_must_be(arch, rows, wide):
    graph = graph_of(lambda table: table[-1] + 1, table=("uint8", [rows, 32768]))
    (source,) = sources_of(graph, SIMULATOR)[1]
    assert (".to(tl.int64)" in source.text) == wide
    (ptx,) = gpu_listings(graph, arch).values()
    assert (".param .u32" in ptx) == (rows == "n")


@pytest.mark.models
@pytest.mark.parametrize("name", ["minilm", "gpt2"])
def test_whole_models_compile(arch, name):
    listings = gpu_listings(import_model(parse_model(model_path(name).read_bytes())), arch)
    assert all(TENSOR_CORES[arch] in ptx for name, ptx in large(listings).items() if name.startswith("attention"))
    assert len(listings) > 10
