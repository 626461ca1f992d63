"""Denormals count as zero only inside products, and a NaN or a huge value reaches only the outputs that read it."""

import ctypes
import re

import numpy as np
import onnx
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from onnx import helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.interpreter import interpret
from tests.support import (
    CPUS,
    assert_close,
    check,
    compile_for,
    every_backend,
    every_cpu,
    every_gpu,
    every_target,
    f32,
    gpu_listings,
    graph_of,
    onnx_model,
    random,
    run,
)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@every_backend
@pytest.mark.parametrize(("dtype", "exponent"), [("float32", -95), ("float64", -720)])
def test_pointwise_ops_keep_denormals(device, dtype, exponent):
    def each(x, tiny):
        logs = ops.log(ops.exp(x)), ops.log(tiny), ops.log(ops.softmax(ops.concat([x, x * 0])))[:3]
        tests = tiny > 0, tiny.astype("bool"), tiny.astype("float64") != 0
        return *logs, *tests, ops.log(2 ** (x * 1.44)), tiny / (tiny + tiny), ops.log(tiny.sum()), ops.log(tiny.max())

    x = np.array([0, -1, -2], dtype) + exponent
    results = run(each, x, np.exp(x), device=device, rtol=1e-4)
    assert_close(results[0], x, rtol=1e-4)
    assert np.all(results[3:6])


def test_a_gpus_functions_are_compiled_to_keep_denormals():
    """The simulator cannot show that. Only libdevice's own approximations may flush, as it scales their arguments."""
    graph = graph_of(lambda x: ops.log(ops.exp(x)) + ops.sqrt(x) + ops.floor(x), x=["n"])
    (listing,) = gpu_listings(graph, "sm_90").values()
    assert all(".approx." in instruction for instruction in re.findall(r"\S+\.ftz\S*", listing))


@every_cpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_of_a_mask_is_zero(device, dtype):
    x = np.array([-inf, -1e30, -1e4, -1418.4, -1417, -800, -176.4, -175, -110], dtype)
    assert_array_equal(run(ops.exp, x, device=device) == 0, np.exp(x) == 0)


_PRODUCTS = {
    "matmul": lambda x: x @ (random(40, 40) / 9),
    "conv": lambda x: ops.conv(x, random(32, 32, 3) / 9, stride=2),
    "winograd": lambda x: ops.conv(x, random(32, 32, 3) / 9),
    "depthwise": lambda x: ops.conv(x, random(32, 1, 11) / 9, groups=32),
    "attention": lambda x: ops.attention(x, x, x),
}


@pytest.mark.parametrize("product", _PRODUCTS)
def test_ops_that_are_fused_with_a_product_keep_denormals(product):
    def fused(tiny):
        return ops.log(ops.exp(_PRODUCTS[product](ops.log(tiny) + 90) * 0.1 - 90))

    assert np.isfinite(run(fused, np.exp(random(2, 32, 40) - 90), rtol=1e-4)).all()


def test_a_bias_of_attention_keeps_denormals():
    q, prior = random(20, 8), np.exp(random(20, 20) - 92)
    run(lambda q, prior: ops.attention(q, q, q, ops.log(prior)), q, prior, atol=1e-4)


@pytest.mark.skipif(not CPUS[0].cpu.triple.startswith("x86_64"), reason="other CPUs keep denormals in products too")
@pytest.mark.parametrize("product", _PRODUCTS)
def test_denormals_count_as_zero_in_a_product(product):
    """That is what keeps them from slowing it."""
    x = np.full((2, 32, 40), 1e-39, "f")
    model = gk.compile(graph_of(lambda x: _PRODUCTS[product](x) * 1e30 + 1e-40, x=x))
    assert (model(x) == np.float32(1e-40)).all()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_neither_uses_nor_changes_the_callers_mode(threads):
    libm, toward_zero = ctypes.CDLL(None), 0xC00 if CPUS[0].cpu.triple.startswith("x86_64") else 0xC00000
    x = random(256, 256)
    model = gk.compile(graph_of(lambda x: x @ x / 3, x=x), threads=threads)
    expected, one, three = model(x), f32(1), f32(3)
    assert libm.fesetround(toward_zero) == 0
    try:
        actual, third = model(x), one / three
    finally:
        libm.fesetround(0)
    assert_array_equal(actual, expected)
    assert third < one / three
    assert np.float32(1e-40) * np.float32(1e30) > 0


def causal_conv(taps, dilation=1):
    w = random(64, 64, *taps) / 20
    padding = [((n - 1) * dilation, 0) for n in taps]
    return lambda x: ops.conv(x, w, padding=padding, dilation=dilation)


@pytest.mark.parametrize("precision", ["float32", "fast", "int8"])
@pytest.mark.parametrize(("shape", "taps", "dilation"), [((400,), (3,), 1), ((400,), (11,), 3), ((30, 30), (3, 3), 1)])
def test_what_lies_ahead_does_not_reach_a_causal_conv(shape, taps, dilation, precision):
    x = random(1, 64, *shape)
    graph = graph_of(causal_conv(taps, dilation), x=x)
    model, expected = gk.compile(graph, precision=precision), interpret(graph, {"x": x})["y0"][..., :17]
    for ahead in nan, inf, -inf, 3e38, 1e20, 1e6:
        x[..., 17:] = ahead
        y = model(x)
        assert relative_error(y[..., :17], expected) < {"float32": 1e-5, "fast": 3e-3, "int8": 2e-2}[precision]
        assert np.isfinite(ahead) or not np.isfinite(y[..., 17:]).any()


def test_winograd_gives_way_only_when_it_must():
    """The two methods round differently, so the bits tell which one ran."""
    graph, x = graph_of(causal_conv((3, 3)), x=[1, 64, "h", "w"]), random(1, 64, 21, 19)
    model, direct = gk.compile(graph), gk.compile(graph, winograd=False)
    after_silence = x * (np.arange(19) > 6)
    for ordinary in x, x * 1e9, x * 1e-20, after_silence * 30:
        assert not np.array_equal(model(ordinary), direct(ordinary))
    assert_array_equal(model(after_silence * 1e4), direct(after_silence * 1e4))


@pytest.mark.parametrize("in_a_file", [True, False])
@pytest.mark.parametrize("warm", [True, False])
def test_winograd_gives_way_when_the_source_is_gone(in_a_file, warm, tmp_path):
    x, w = random(1, 64, 21, 19), random(64, 64, 3, 3) / 20
    w[0] = np.random.default_rng().random()  # The cache must not have its plain program.
    proto = onnx_model([helper.make_node("Conv", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w})
    source = tmp_path / "model.onnx" if in_a_file else proto
    if in_a_file:
        onnx.save(proto, source, save_as_external_data=True, location="weights")
    if warm:
        gk.compile(source)
    model = gk.compile(source)
    proto.Clear()
    for path in tmp_path.iterdir():
        path.unlink()
    x[..., 9] = nan
    assert_close(model(x), interpret(graph_of(lambda x: ops.conv(x, w), x=x), {"x": x})["y0"], atol=1e-4)
    assert any(program.case.plain for program in model.session.programs.compiled)


def test_the_spare_taps_of_an_antialiased_resize_read_nothing():
    x = random(1, 1, 13)
    x[..., 0] = x[..., 12] = nan
    resize = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear", antialias=1)
    y = gk.compile(onnx_model([resize], {"x": x}, ["y"], {"sizes": [1, 1, 5]}))(x)
    assert np.isnan(y).ravel().tolist() == [True, False, False, False, True]


_KEYS = 150
_CAUSAL = np.tri(_KEYS, dtype=bool)
_MASKS = {
    "bool": lambda q, k, v, seen: ops.attention(q, k, v, seen),
    "added": lambda q, k, v, seen: ops.attention(q, k, v, ops.where(seen, 0.0, -inf)),
    "lengths": lambda q, k, v, seen: ops.attention(q, k, v, lengths=seen.astype("int64").sum(-1)),
    "spelled out": lambda q, k, v, seen: ops.softmax(ops.where(seen, q @ k.swapaxes(-1, -2) * 0.125, -inf)) @ v,
}


def masked_attention(mask, channels=64, dtype="float32"):
    shapes = {"q": ["n", 64], "k": [_KEYS, 64], "v": [_KEYS, channels]}
    floats = {name: (dtype, shape) for name, shape in shapes.items()}
    return graph_of(_MASKS[mask], **floats, seen=("bool", ["n", _KEYS]))


@every_backend
@pytest.mark.parametrize("mask", _MASKS)
def test_a_masked_nan_reaches_no_query(device, mask):
    q, k, v = (random(_KEYS, width, seed=seed) for seed, width in enumerate((64, 64, 20)))
    clean = interpret(masked_attention("bool", 20), {"q": q, "k": k, "v": v, "seen": _CAUSAL})["y0"]
    v[40, 0], v[50, 1], v[60, 2], v[135, 1], k[140], v[140] = nan, inf, -inf, -inf, nan, nan
    clean[40:, 0], clean[50:, 1], clean[60:, 2], clean[135:, 1], clean[140:] = nan, inf, -inf, nan, nan
    model = compile_for(device, masked_attention(mask, 20))
    for rows in np.s_[:: 3 if device.gpu is None else 10], [39, 55, 139]:
        assert_close(model(q[rows], k, v, _CAUSAL[rows]), clean[rows])


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_what_has_left_the_window_reaches_no_query(device, dtype):
    def attend(q, cache, lengths):
        return ops.attention(q, cache.astype("float32"), cache.astype("float32"), lengths=lengths, window=30)

    cache = random(600, 32, dtype=dtype)
    cache[[3, 269, 301, 599]] = np.array([[nan], [inf], [nan], [-inf]])
    feeds = {"q": random(5, 32), "cache": cache, "lengths": np.array([0, 3, 34, 300, 599])}
    graph = graph_of(attend, q=["n", 32], cache=cache, lengths=("int64", ["n"]))
    assert np.isfinite(check(graph, feeds, device=device)[0]).all()


@pytest.mark.parametrize("mask", [lambda seen: seen, lambda seen: ops.where(seen, 0.0, -inf)], ids=["bool", "added"])
def test_a_nan_does_not_reach_back_in_a_stream(mask):
    def attend(x):
        at = x.builder.arange(x.shape[1])
        return ops.attention(x, x, x, mask(at[None] <= at[:, None]))

    x, graph = random(1, 12, 8), graph_of(attend, x=[1, "t", 8])
    x[0, 10] = nan
    runner = gk.compile(graph, stream={"x": 1}).runner()
    pieces = [runner.run({"x": piece})["y0"] for piece in np.split(x, 3, 1)]
    assert_close(np.concatenate(pieces, 1), interpret(graph, {"x": x})["y0"])
    assert np.isfinite(pieces[-1][0, :2]).all()


def test_a_nan_that_is_seen_is_kept_however_small_its_weight():
    graph = graph_of(lambda s, v: ops.basic.attend(s, v), s=[2, 2], v=[2, 1])
    (y,) = check(graph, {"s": f32([0, -1e4], [0, -inf]), "v": f32([1], [nan])})
    assert_array_equal(y, [[nan], [1]])


@every_backend
def test_a_float_mask_of_onnx_hides_keys_and_values(device):
    q, k, v = (random(1, 2, 6, 8, seed=seed) for seed in range(3))
    k[:, :, 4:], v[:, :, 4:] = nan, inf
    feeds = {"q": q, "k": k, "v": v, "mask": np.tile(f32(0, 1, 0, 0, -inf, -inf), (6, 1))}
    model = compile_for(device, onnx_model([helper.make_node("Attention", list(feeds), ["y"])], feeds, ["y"], opset=23))
    weights = np.exp(q @ k[:, :, :4].swapaxes(2, 3) * f32(8**-0.5) + feeds["mask"][:, :4])
    assert_close(model(**feeds), weights / weights.sum(3, keepdims=True) @ v[:, :, :4])


@every_gpu
@pytest.mark.parametrize(("dtype", "precision"), [("float16", None), ("bfloat16", None), ("float32", "float16")])
def test_a_masked_value_that_is_infinite_in_16_bits_reaches_no_query(device, dtype, precision):
    q, k, v = (random(_KEYS, 64, seed=seed, dtype=dtype) for seed in range(3))
    model = compile_for(device, masked_attention("bool", dtype=dtype), precision=precision)
    expected = model(q[:20], k, v, _CAUSAL[:20])
    v[20:] = 1e6 if precision else inf
    assert_close(model(q[:20], k, v, _CAUSAL[:20]), expected, atol=1e-2)


@every_cpu
@pytest.mark.parametrize("mask", ["bool", "added", "spelled out"])
def test_masked_keys_and_values_do_not_coarsen_the_rounding_of_others(device, mask):
    graph = masked_attention(mask)
    model = compile_for(device, graph, precision="fast")
    q, k, v = (random(_KEYS, 64, seed=seed) for seed in range(3))
    expected = interpret(graph, {"q": q, "k": k, "v": v, "seen": _CAUSAL})["y0"][:100]
    usual = relative_error(model(q, k, v, _CAUSAL)[:100], expected)
    assert usual < 3e-4
    for factor in 0, 30, 1e4, 1e30, 5e37, inf, nan:
        scales = np.where(np.arange(_KEYS) < 100, 1, factor).astype("f")[:, None]
        assert relative_error(model(q, k * scales, v * scales, _CAUSAL)[:100], expected) < 1.5 * usual + 1e-6


@every_cpu
def test_activations_with_constants_have_the_bits_of_those_with_inputs(device):
    def both(x, one, limit):
        return [y for a, b in ((1, -6), (one, limit)) for y in (a + ops.exp(x), ops.maximum(x, b), ops.minimum(b, x))]

    x = np.concatenate([np.linspace(-200, 200, 4001), np.linspace(87, 90, 1001), [nan, inf, -inf, -6, -0.0]], dtype="f")
    feeds = {"x": x, "one": f32(1), "limit": f32(-6)}
    results = list(compile_for(device, graph_of(both, **feeds)).run(feeds).values())
    apart = [compile_for(device, graph_of(lambda x: 1 + ops.exp(x), x=x))(x), *results[1:3]]
    assert_array_equal(apart, results[3:])
    assert_array_equal(results[1:3], [np.maximum(x, -6), np.minimum(x, -6)])
