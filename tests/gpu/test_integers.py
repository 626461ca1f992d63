"""Products of bytes, depthwise convs, and operands that are rounded to TF32, on a GPU."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.backends.gpu.arithmetic import MAX_BYTE_DEPTH
from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from tests.support import (
    SIMULATOR,
    assert_close,
    check,
    compile_for,
    every_gpu,
    f32,
    gpu_listings,
    graph_of,
    plan_of,
    random,
    sources_of,
)

every_arch = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
TENSOR_CORES = {"sm_80": r"mma\.sync", "sm_90": r"wgmma\.mma_async"}


def codes(*shape, dtype="uint8"):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def at_limits(*shape):
    """Weights with a column that is all -128, and one that is all 127."""
    weights = codes(*shape, dtype="int8")
    weights[..., 0], weights[..., -1] = -128, 127
    return weights


def product(a, weights):
    return a.builder.make(Op.MATMUL, a, a.builder.constant(weights), sums="int32")


@dataclass(frozen=True)
class Conv:
    lengths: tuple
    channels: int
    filters: int
    taps: tuple
    groups: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 1

    def __call__(self, x, *fill):
        shape, rank = (*self.taps, self.channels // self.groups, self.filters), len(self.taps)
        sums = {"sums": "int32"} if x.dtype == np.uint8 else {}
        weights = at_limits(*shape) if sums else random(*shape) / f32(np.sqrt(np.prod(shape[:-1])))
        spans = (n + 2 * self.pad - (k - 1) * self.dilation for n, k in zip(x.shape[1:-1], self.taps, strict=True))
        return x.builder.make(
            Op.CONV,
            x,
            x.builder.constant(weights),
            *fill,
            strides=(self.stride,) * rank,
            dilations=(self.dilation,) * rank,
            pads=(self.pad,) * rank,
            groups=self.groups,
            shape=(x.shape[0], *((span - 1) // self.stride + 1 for span in spans), self.filters),
            **sums,
        )

    def shape(self, batch):
        return [batch, *self.lengths, self.channels]


def depthwise(lengths, channels, taps, **options):
    return Conv(lengths, channels, channels, taps, channels, **options)


def kinds(graph, **options):
    """The first two words of each kernel's name, less a digest. No kernel may be the CPU's."""
    sources = sources_of(graph, SIMULATOR, cpu_fallback=False, **options)[1]
    return ["_".join(source.name.split("_")[:-1][:2]) for source in sources]


# Products of bytes


@every_gpu
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (77, 70), (1101, 5)])
def test_products_of_bytes_are_exact(device, depth, columns):
    graph = graph_of(lambda a: product(a, at_limits(depth, columns)), a=("uint8", ["rows", depth]))
    assert kinds(graph) == ["matmul", "matmul_small", *["matmul_join"] * (depth > 1000)]
    a = codes(130, depth)
    a[0], a[1] = 255, 0
    (y,) = check(graph, *({"a": a[:rows]} for rows in (0, 1, 19, 130)), device=device)
    assert y[0, -1] == 255 * 127 * depth


@every_gpu
def test_a_product_of_bytes_reads_a_transposed_batch_and_has_an_epilogue(device):
    def layer(a):
        sums = product(a.swapaxes(1, 2), at_limits(48, 20))
        return (sums.astype("float32") * (random(20) / 512) + 128).astype("uint8")

    graph = graph_of(layer, a=(a := codes(1, 48, 40)))
    assert len(kinds(graph)) == 1
    check(graph, {"a": a}, device=device)


def test_a_sum_that_could_saturate_is_left_to_the_cpu():
    def graph(depth):
        return graph_of(lambda a: product(a, at_limits(depth, 2)), a=("uint8", [64, depth]))

    assert kinds(graph(MAX_BYTE_DEPTH)) == ["matmul", "matmul_join"]
    with pytest.raises(GraphkilnError, match="could saturate"):
        plan_of(graph(MAX_BYTE_DEPTH + 1), SIMULATOR, cpu_fallback=False)


BYTE_CONVS = [
    Conv((7, 6), 3, 20, (3, 3), stride=2),
    Conv((40,), 134, 6, (5,), groups=2, dilation=2, pad=3),
    Conv((2, 3, 3), 32, 66, (2, 1, 3)),
    depthwise((7, 6), 40, (3, 3), stride=2),
    depthwise((3, 4, 3), 3, (2, 3, 2), dilation=2),
]


@every_gpu
@pytest.mark.parametrize("conv", BYTE_CONVS)
def test_convs_of_bytes_are_exact(device, conv):
    graph = graph_of(conv, x=("uint8", conv.shape("batch")), fill=("uint8", []))
    first, *others = kinds(graph)
    assert first == ("conv_depthwise" if conv.groups == conv.channels else "conv")
    assert set(others) <= {"conv_small", "conv_join"}
    x = codes(*conv.shape(3))
    x[0], x[1] = 255, 0
    cases = [(x[:0], 0), (x, 255), (x[2:], 3)]
    check(graph, *({"x": x, "fill": np.array(fill, np.uint8)} for x, fill in cases), device=device)


@every_gpu
@pytest.mark.parametrize("fill", [(), (200,)])
@pytest.mark.parametrize("conv", [BYTE_CONVS[0], BYTE_CONVS[3]])
def test_a_conv_of_bytes_has_a_constant_fill_or_none(device, conv, fill):
    x = codes(*conv.shape(1))
    graph = graph_of(lambda x: conv(x, *(x.builder.constant(np.uint8(code)) for code in fill)), x=x)
    check(graph, {"x": x}, device=device)


@every_gpu
@pytest.mark.parametrize("conv", [BYTE_CONVS[0], BYTE_CONVS[3]])
def test_a_conv_quantizes_its_input_once(device, conv):
    def layer(x, scale, zero):
        return conv(x.builder.make(Op.QUANTIZE, x, scale, zero), zero).astype("float32") * scale

    feeds = {"x": random(*conv.shape(2)), "scale": f32(0.01), "zero": np.array(131, np.uint8)}
    check(graph := graph_of(layer, **feeds), feeds, device=device, rtol=0, atol=0)
    assert kinds(graph)[0] == "conv_input"
    assert len([kind for kind in kinds(graph) if kind != "conv_join"]) == 2


@every_gpu
def test_a_conv_of_bytes_gathers_its_channels_once(device):
    graph = graph_of(lambda x: Conv((), 64, 16, (3,))(x.swapaxes(1, 2)), x=(x := codes(2, 64, 9)))
    assert kinds(graph) == ["conv_input", "conv"]
    check(graph, {"x": x}, device=device)


@every_arch
def test_bytes_use_tensor_cores_and_load_ahead(arch):
    def layers(a, x, fill):
        return product(a, at_limits(768, 256)), Conv((), 64, 64, (3, 3))(x, fill)

    graph = graph_of(layers, a=("uint8", ["m", 768]), x=("uint8", ["b", "h", "w", 64]), fill=("uint8", []))
    listings = {name: ptx for name, ptx in gpu_listings(graph, arch).items() if "_join_" not in name}
    assert len(listings) == 4
    for name, ptx in listings.items():
        assert re.search(TENSOR_CORES["sm_80" if "_small_" in name else arch] + r"\S*\.s32\.s8\.s8", ptx)
        assert "cp.async" in ptx


# Depthwise convs


@every_gpu
@pytest.mark.parametrize(
    "conv",
    [
        depthwise((40,), 70, (31,), pad=15),
        depthwise((9, 8), 2, (5, 5), stride=2, pad=2),
        depthwise((3, 4, 5), 17, (3, 3, 3), dilation=2, pad=2),
        depthwise((1, 1), 8, (3, 3)),
        depthwise((5,), 8, (1,), stride=2),
    ],
)
def test_depthwise_convs_fuse_what_is_around_them(device, conv):
    scale, x = random(conv.channels), random(*conv.shape(2))
    graph = graph_of(lambda x: ops.relu(conv(ops.relu(x * scale + 1)) + scale), x=conv.shape("batch"))
    assert kinds(graph) == ["conv_depthwise"]
    check(graph, {"x": x[:0]}, {"x": x}, device=device)


@every_gpu
@pytest.mark.parametrize("source", [ops.tanh, lambda x: x.swapaxes(1, 2)], ids=["costly", "strided"])
def test_a_depthwise_conv_stages_what_is_slow_to_read(device, source):
    graph = graph_of(lambda x: depthwise((), 12, (11,))(source(x)), x=(x := random(2, 12, 12)))
    assert kinds(graph) == ["conv_input", "conv_depthwise"]
    check(graph, {"x": x}, device=device)


@every_gpu
def test_the_longest_depthwise_sum_is_exact(device):
    conv = depthwise((512,), 2, (512,))
    x = np.full(conv.shape(1), 255, np.uint8)
    (y,) = check(graph_of(conv, x=x), {"x": x}, device=device)
    assert y[0, 1].tolist() == [512 * 255 * -128, 512 * 255 * 127]


@every_arch
@pytest.mark.parametrize(("dtype", "taps"), [("float32", (3, 3)), ("uint8", (3, 3)), ("float32", (8, 8, 8))])
def test_depthwise_convs_load_vectors_in_a_short_kernel(arch, dtype, taps):
    graph = graph_of(depthwise((), 96, taps), x=(dtype, ["b", *"dhw"[: len(taps)], 96]))
    (ptx,) = gpu_listings(graph, arch).values()
    assert re.search(r"ld\.global\.v[24]\.b32", ptx)
    assert not re.search(r"ld\.global\.b(8|16)", ptx)
    assert len(re.findall(r"ld\.global", ptx)) < 100


# Rounding


def to_float16(x):
    return x.astype(np.float16).astype(np.float32)


def fast(device, graph, precision="fast", **feeds):
    return list(compile_for(device, graph, precision=precision).runner().run(feeds).values())


@every_gpu
@pytest.mark.parametrize("precision", ["fast", "int8"])
def test_operands_are_rounded_to_nearest(device, precision):
    """In float16's range the two round alike, but for ties. A product with the identity shows an operand."""
    x, eye = random(16, 16), np.eye(16, dtype=np.float32)
    x = (np.copysign(abs(x) + 0.01, x).view(np.int32) | 1).view(np.float32)
    x[0, 0] = np.nextafter(f32(2), f32(0))
    graph = graph_of(lambda a, one: (a @ eye, one @ x, one @ a), a=x, one=eye)
    for y in fast(device, graph, precision, a=x, one=eye):
        np.testing.assert_array_equal(y, to_float16(x))


@every_gpu
def test_rounding_keeps_nan_and_infinity_and_the_range(device):
    """Adding to the bits would make a zero of the first NaN, and truncating them an infinity of the second."""
    nans = np.uint32([0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF]).view(np.float32)
    special = np.concatenate([nans, f32(np.inf, -np.inf, 2.0**127, 2.0**-126, 0)])
    x, ones = np.stack([special, np.zeros_like(special)], 1), np.ones((2, 2), np.float32)
    graph = graph_of(lambda a, b: (a @ ones, b @ x.T), a=x, b=ones)
    by_rows, by_columns = fast(device, graph, a=x, b=ones)
    assert_close(by_rows[:, 0], special, rtol=0, atol=0)
    assert_close(by_columns[0], special, rtol=0, atol=0)


@every_gpu
@pytest.mark.parametrize(
    ("function", "shape"),
    [(Conv((), 24, 16, (3,)), (1, 40, 24)), (lambda x: ops.attention(x, x * 0.3, x + 1), (1, 1, 40, 32))],
    ids=["conv", "attention"],
)
def test_fast_is_as_accurate_as_float16(device, function, shape):
    graph = graph_of(function, x=(x := random(*shape)))
    (expected,) = interpret(graph, {"x": x}).values()
    half = replace(device, gpu=replace(device.gpu, precision="float16"))
    ours, theirs = (
        np.linalg.norm(y - expected) for (y,) in (fast(device, graph, x=x), fast(half, graph, "float16", x=x))
    )
    assert ours == pytest.approx(theirs, rel=0.05)


def test_what_leads_to_an_index_is_not_rounded():
    graph = graph_of(lambda x: (x @ random(64, 32), ops.argmax(x @ random(64, 48), 1)), x=[64, 64])
    texts = [source.text for source in sources_of(graph, SIMULATOR, precision="fast")[1] if "tl.dot" in source.text]
    assert sorted(("to_tf32" in text, "tf32x3" in text) for text in texts) == [(False, True), (True, False)]


@every_arch
def test_rounded_products_take_one_of_tf32(arch):
    def layers(x, q):
        return x @ random(256, 64), Conv((), 64, 64, (3, 3))(q), ops.attention(q, q + 1, q + 2)

    graph = graph_of(layers, x=[20_000, 256], q=[8, 8, 256, 64])
    rounded, full = (
        [len(re.findall(TENSOR_CORES[arch] + r"\S*\.tf32", ptx)) for ptx in gpu_listings(graph, arch, each).values()]
        for each in ("fast", "float32")
    )
    assert [3 * count for count in rounded] == full
    assert np.count_nonzero(rounded) == 3
