"""The ops that onnxruntime's optimiser, Olive and onnxruntime-genai write, against onnxruntime."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from tests.frontends.single_op import Single, case, compare, fixed
from tests.frontends.test_onnx_breadth import codes, scales
from tests.frontends.test_onnx_microsoft import TABLES, Q, grouped, ms
from tests.support import HOST, assert_close, random, sources_of

IMAGE, FILTERS, X = random(2, 4, 5, 6), fixed(6, 2, 3, 3), random(2, 3, 8)
SINKS = [*np.float32([2, -1, 0.5, 8])]


def fused_conv(activation, *rest, **options):
    options |= {"activation": activation, "group": 2, "pads": [1] * 4}
    return ms("FusedConv", IMAGE, FILTERS, fixed(6), *rest, **options)


def fused_gemm(activation, **parameters):
    options = {f"activation_{name}": value for name, value in parameters.items()}
    return ms("FusedGemm", X[0], fixed(5, 8), fixed(5), transB=1, alpha=0.5, activation=activation, **options)


def linear(rule, queries=2, keys=2, values=2, decays=2, rates=2, past=True):
    """The numbers are of heads, or the widths of the gates."""
    q, k, v = random(2, 3, queries * 4), random(2, 3, keys * 4, seed=1) / 2, random(2, 3, values * 6, seed=2)
    decay = -abs(random(2, 3, decays)) if "gated" in rule else None
    rate = abs(random(2, 3, rates, seed=3)) / 2 if "delta" in rule else None
    state, heads = random(2, values, 4, 6) if past else None, {"q_num_heads": queries, "kv_num_heads": values}
    return ms("LinearAttention", q, k, v, state, decay, rate, update_rule=rule, outputs=2, **heads)


def delta_net(tokens, *rest, decays=(), packed=False, size=1.0, **options):
    qkv = [random(*tokens, *shape, seed=seed) * size for seed, shape in enumerate([(2, 4), (2, 4), (4, 6)])]
    if packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], -1), None, None]
    gates = -abs(random(*tokens, 4, *decays)), abs(random(*tokens, 4, seed=4)) / 4
    return ms("GatedDeltaNet", *qkv, None, *gates, random(2, 4, 6, 4), *rest, outputs=2, **options)


def mixture(tokens, activation="relu", **options):
    rows = 24 if activation == "swiglu" else 12
    weights = fixed(4, rows, 8), fixed(4, rows), fixed(4, 8, 12, seed=1), fixed(4, 8)
    return ms("MoE", random(1, tokens, 8) / 2, random(tokens, 4), *weights, activation_type=activation, **options)


def quantized_mixture(tokens, bits, block=None, zeros=False, shares=None, width=64, **options):
    def layer(outputs, inputs):
        shape = (4, outputs, inputs // block) if block else (4, outputs)
        zero = list(codes(*shape[:-1], -(-shape[-1] * bits // 8))) if zeros else None
        return list(codes(4, outputs, inputs * bits // 8)), list(scales(*shape) / 2**bits * 8), fixed(4, outputs), zero

    (*first, first_zero), (*second, second_zero) = layer(128, width), layer(width, 64)
    options |= {"k": 2, "expert_weight_bits": bits, "activation_type": "swiglu", "swiglu_fusion": 1}
    options |= {"block_size": block} if block else {}
    rest = None, None, None, first_zero, second_zero, None, shares
    return ms("QMoE", random(tokens, width), random(tokens, 4, seed=1), *first, *second, *rest, **options)


COMPILED = [
    fused_conv("Relu", random(2, 6, 5, 6)),
    grouped(3, [7], 4, *TABLES, None, random(1, 4, 3, 7), SINKS, do_rotary=1, local_window_size=3, softcap=2.0),
    linear("gated_delta", queries=4),
    mixture(9, "swiglu", k=2, swiglu_fusion=1, swiglu_limit=1.0, activation_alpha=1.7, activation_beta=1.0),
    quantized_mixture(9, 4, 32, zeros=True),
    quantized_mixture(1, 4, 32, zeros=True),
]
CASES = [
    *COMPILED,
    *(fused_conv(name) for name in ("Tanh", "Sigmoid")),
    fused_conv("Clip", activation_params=[-1.0, 2.0]),
    fused_conv("LeakyRelu", activation_params=[0.3]),
    fused_conv("HardSigmoid", activation_params=[0.1, 0.6]),
    *(fused_gemm(name) for name in ("Relu", "Softplus", "Softsign")),
    *(fused_gemm(name, alpha=0.3) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
    *(fused_gemm(name, alpha=0.3, beta=0.6) for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
    fused_gemm("Selu", alpha=1.2, gamma=0.7),
    ms("TransposeMatMul", X, X, transB=1, alpha=2.0),
    ms("NhwcMaxPool", codes(2, 5, 6, 3), kernel_shape=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1]),
    grouped(1, [6, 2], 9, None, None, None, None, SINKS),
    grouped(4, [4], None, smooth_softmax=1),
    grouped(3, [3, 3], None, causal=0),
    *(ms("MRotaryEmbedding", Q, codes(3, 2, 3).astype(int) % 12, *TABLES, mrope_section=[4, 3, 1], mrope_layout=n,
         num_heads=4, interleaved=n) for n in (0, 1)),
    *(linear(rule, past=False) for rule in ("linear", "gated", "delta")),
    linear("gated_delta", values=4, decays=16, rates=1),
    linear("gated", queries=4, keys=1, decays=8),
    delta_net((6,), scale=0.3),
    delta_net((2, 3), fixed(4), fixed(4), gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1),
    delta_net((2, 3), qk_l2_norm=1, size=1e-3),
    delta_net((2, 3), fixed(4), fixed(16), decays=[4], packed=True, gate_activation="kda", gate_lower_bound=-2.0),
    ms("CausalConvWithState", X, fixed(3, 1, 4), fixed(3), random(2, 3, 3), activation="silu", outputs=2),
    ms("CausalConvWithState", IMAGE, fixed(30, 1, 4), channels_last=1, dilation=2, outputs=2),
    ms("LinearAttentionGate", X, fixed(8), fixed(8, seed=1), -X, outputs=2),
    *(ms("GatedRMSNorm", X, fixed(4), -X, activation=name, epsilon=0.1) for name in ("silu", "sigmoid")),
    ms("GatedAdd", X, X * 2, random(2, 3, 1)),
    *(mixture(tokens, name) for tokens, name in ((1, "relu"), (3, "gelu"), (40, "silu"), (2, "identity"))),
    mixture(5, k=3, normalize_routing_weights=1),
    quantized_mixture(3, 4),
    quantized_mixture(3, 8, zeros=True),
    quantized_mixture(3, 2, 16),
    *(quantized_mixture(3, 4, shares=scales(3, 4), normalize_routing_weights=n) for n in (0, 1)),
    ms("CDist", X[0], X[1], metric="euclidean"),
    ms("ExpandDims", X, np.int32(-1)),
    ms("GatherND", X, np.int32([[1, 2], [0, 0]])),
    ms("GridSample", IMAGE, random(2, 3, 3, 2), mode="bilinear", padding_mode="border"),
    ms("Range", [np.int32(2)], [np.int32(7)]),
    ms("Trilu", X, np.int64(1), upper=0),
    case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0], opset=8),
    case("Crop", IMAGE, border=[1, 2, 0, 1], opset=8),
    case("Crop", IMAGE, border=[1, 2, 0, 0], scale=[2, 3], opset=8),
    case("DynamicSlice", X, [1], [7], [2], opset=9),
    case("Scale", X, scale=3.0, opset=8),
    *(case(op, X, alpha=0.5, beta=2.0, opset=8) for op in ("Affine", "ScaledTanh", "ParametricSoftplus")),
]  # fmt: skip


@pytest.mark.parametrize("single", CASES)
def test_matches_onnxruntime(single):
    compare(single, symbolic=(0,))


@pytest.mark.parametrize("single", COMPILED)
def test_compiled(single):
    compare(single, HOST)


def test_attention_with_sinks_is_one_kernel():
    names = [source.name for source in sources_of(import_model(COMPILED[1].values[0].model((0, 1))))[1]]
    assert sum(name.startswith("attention") for name in names) == 1
    assert not any(name.startswith("matmul") for name in names)


def test_experts_that_may_round_multiply_their_codes():
    single = quantized_mixture(9, 4, 64, zeros=True, accuracy_level=4).values[0]
    (exact,) = quantized_mixture(9, 4, 64, zeros=True).values[0].expected()
    assert_close(single.interpreted()[0], exact)
    error = gk.compile(single.model())(**single.feeds) - exact
    assert 1e-4 < np.linalg.norm(error) / np.linalg.norm(exact) < 0.03


def test_experts_with_equal_scores_are_chosen_as_onnxruntime_does():
    for param in mixture(5, k=2), quantized_mixture(5, 4):
        param.values[0].feeds["x1"] = np.float32(random(5, 4) > 0)
        compare(param.values[0], symbolic=(0,))


def test_the_gated_layouts_of_experts_agree():
    x, scores, second, gate, up = X[0], random(3, 4), fixed(4, 8, 12), random(4, 12, 8), random(4, 12, 8, seed=1)

    def mixed(first, *third, **options):
        options = {"activation_type": "swiglu"} | options
        return Single("com.microsoft.MoE", x, scores, first, None, second, None, *third, k=2, **options)

    (expected,) = mixed(np.stack([gate, up], 2).reshape(4, 24, 8), swiglu_fusion=1).expected()
    joined = mixed(np.concatenate([gate, up], 1), swiglu_fusion=2)
    for single in joined, mixed(gate, up), mixed(gate, up, activation_type="silu"):
        assert_close(single.interpreted()[0], expected)


@pytest.mark.parametrize(("time", "ends", "capacity"), [(9, [9], 4), (1, [2, 7, 8], 5), (4, [11], 3), (2, [2, 2], 6)])
def test_a_sliding_cache(time, ends, capacity):
    bias, options = random(1, 4, time, max(ends)), {"sliding_window_cache": 1, "local_window_size": 3, "do_rotary": 1}
    (single,) = grouped(time, ends, capacity, *TABLES, None, bias, SINKS, **options).values
    (y, *caches), (wanted, *kept) = single.interpreted((0, 1)), single.expected()
    assert_close(y, wanted)
    for row, end in enumerate(ends):  # What lies past the resident positions is unspecified.
        resident = end if end <= capacity else 3 + (end - 3) % (capacity - 2)
        for cache, expected in zip(caches, kept, strict=True):
            assert cache.shape == expected.shape
            assert_close(cache[row, :, :resident], expected[row, :, :resident])


def test_padded_chunks_of_queries():
    counts = np.int32([2, 3])
    (single,) = grouped(3, [6, 4], 8, *TABLES, *[None] * 7, counts, do_rotary=1).values
    (y, k, _), (wanted, keys, _) = single.interpreted(), single.expected()
    for row, (count, end) in enumerate(zip(counts, [6, 4], strict=True)):
        assert_close(y[row, :count], wanted[row, :count])
        assert_close(k[row, :, :end], keys[row, :, :end])


def test_norms_of_queries_and_keys():
    gains = random(2, 16)
    (normed,) = grouped(3, [3], None, *[None] * 7, *gains, qk_norm_epsilon=0.5).values
    (plain,) = grouped(3, [3], None).values
    for name, gain in zip(("x0", "x1"), gains, strict=True):
        heads = plain.feeds[name].reshape(1, 3, -1, 16)
        plain.feeds[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.5) * gain).reshape(1, 3, -1)
    assert_close(normed.interpreted()[0], plain.expected()[0])


# onnxruntime has no CPU kernels for these, so they are held to the standard ops that they replace.
ONLY_FOR_GPUS = ("BiasAdd", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "NhwcConv", "NhwcFusedConv", "SkipGroupNorm")


def first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def result(op, *inputs, **options):
    return Single(f"com.microsoft.{op}", *inputs, **options).interpreted((0,))


def test_convs_with_channels_last():
    options, w, residual = {"group": 2, "pads": [1, 0, 1, 0], "strides": [1, 2]}, np.array(FILTERS), random(2, 5, 2, 6)
    (y,) = Single("Conv", IMAGE, FILTERS, fixed(6), **options).expected()
    assert_close(result("NhwcConv", last(IMAGE), list(last(w)), fixed(6), **options)[0], last(y))
    (fused,) = result("NhwcFusedConv", last(IMAGE), FILTERS, fixed(6), residual, activation="Relu", **options)
    assert_close(fused, np.maximum(last(y) + residual, 0))


@pytest.mark.parametrize("shape", [(2, 5, 6, 4), (2, 1, 1, 4), (2, 4)])
def test_group_norms(shape):
    gamma, beta, bias = random(3, 4)
    skip = random(*shape, seed=1)
    total = last(IMAGE) + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    (y,) = Single("GroupNormalization", first(total), gamma, beta, num_groups=2, opset=21).expected()
    assert_close(result("GroupNorm", first(total), gamma, beta, groups=2, activation=0, channels_last=0)[0], y)
    normed, summed = result("SkipGroupNorm", last(IMAGE), gamma, beta, skip, bias, groups=2, activation=1, outputs=2)
    assert_close(normed, last(y / (1 + np.exp(-y))))
    assert_close(summed, total)


def test_biases_and_gelus():
    bias, w = random(8), random(8, 8)
    value, gate = np.split(X + bias, 2, -1)
    assert_close(result("BiasSplitGelu", X, bias)[0], value * Single("Gelu", gate.copy()).expected()[0])
    assert_close(result("BiasAdd", X, bias, X * 2)[0], X * 3 + bias)
    assert_close(result("GemmFastGelu", X, w, bias)[0], Single("com.microsoft.FastGelu", X @ w, bias).expected()[0])


@pytest.mark.parametrize(
    ("param", "complaint"),
    [
        (fused_conv("Gelu"), "activation 'Gelu' is not supported"),
        (fused_conv("Clip"), "activation_params needs 2 entries"),
        (mixture(2, k=5), "k must be from 1"),
        (mixture(2, use_sparse_mixer=1), "use_sparse_mixer=1 is not supported"),
        (mixture(2, "swiglu"), "swiglu_fusion must be"),
        (quantized_mixture(2, 4, quant_type="fp4"), "quant_type='fp4' is not supported"),
        (quantized_mixture(2, 4, weights_prepacked=1), "weights_prepacked=1 is not supported"),
        (grouped(1, [5], 2, sliding_window_cache=1, local_window_size=3), "holds its window of 3 positions, not 2"),
        (delta_net((6,), state_update_capacity=2), "state_update_capacity=2 is not supported"),
        (ms("CausalConvWithState", X, fixed(3, 1, 4), None, random(2, 3, 5)), "its state to have the length 3, not 5"),
    ],
)
def test_refusals(param, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        param.values[0].interpreted()
