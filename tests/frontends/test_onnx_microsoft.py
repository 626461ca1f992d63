"""onnxruntime's own fused ops, against onnxruntime."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from tests.frontends.single_op import Single, case, compare, fixed
from tests.frontends.test_onnx_breadth import codes, scales
from tests.support import HOST, SIMULATOR, assert_close, random, sources_of

X, ROW = random(2, 3, 8), random(8)
Q, K, V = random(2, 3, 64), random(2, 5, 64, seed=1), random(2, 5, 32)
PAST, BIAS = random(2, 2, 4, 4, 16), random(1, 4, 3, 7)
WEIGHTS = list(random(64, 192) / 8), fixed(192)
IDS, MASK = np.int32([[4, 0, 2], [1, 1, 3]]), np.int32([[1, 1, 1], [1, 1, 0]])
TABLES = list(np.cos(random(12, 8))), list(np.sin(random(12, 8)))


def ms(op, *inputs, **options):
    return case(f"com.microsoft.{op}", *inputs, **options)


def grouped(time, ends, past, *rest, packed=False, **options):
    """Four heads of queries share two of keys. `ends` counts each row's keys, and `past` is the cache's length."""
    qkv = [random(len(ends), time, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    qkv = [np.concatenate(qkv, -1), None, None] if packed else qkv
    cache = [None, None] if past is None else random(2, len(ends), 2, past, 16)
    lengths = np.int32(ends) - 1, np.array(max(ends), "int32")
    return ms("GroupQueryAttention", *qkv, *cache, *lengths, *rest, num_heads=4, kv_num_heads=2, outputs=3, **options)


def n_bits(bits, depth, zero=None, bias=None):
    blocks = -(-depth // 16)
    inputs = list(codes(5, blocks, 2 * bits)), list(scales(5, blocks)), zero, None, bias
    return ms("MatMulNBits", random(2, 3, depth), *inputs, K=depth, N=5, bits=bits, block_size=16)


ATTENTIONS = [
    ms("Attention", Q, *WEIGHTS, np.int32([3, 1]), num_heads=4),
    ms("MultiHeadAttention", Q, K, V, fixed(160), np.int32([[1, 1, 0, 1, 0]] * 2), num_heads=4, scale=0.1),
    grouped(1, [5, 3], 4, *TABLES, do_rotary=1, softcap=2.0, local_window_size=2),
    case("Attention", Q, K[..., :32], V, random(3, 5) > -1, q_num_heads=4, kv_num_heads=2, is_causal=1, opset=23),
]
CASES = [
    *ATTENTIONS,
    *(ms("Attention", Q, *WEIGHTS, mask, num_heads=4) for mask in (None, MASK, (random(2, 3, 3) > 0).astype("int32"))),
    ms("Attention", Q, *WEIGHTS, MASK, num_heads=2, mask_filter_value=-2.0, scale=0.2),
    ms("Attention", Q, *WEIGHTS, None, PAST, num_heads=4, unidirectional=1, outputs=2),
    ms("Attention", Q, *WEIGHTS, MASK, None, random(2, 4, 3, 3), num_heads=4),
    ms("Attention", Q, *WEIGHTS, num_heads=4, qkv_hidden_sizes=[48, 48, 96]),
    ms("MultiHeadAttention", Q, K, V, None, np.int32([2, 5]), num_heads=4),
    ms("MultiHeadAttention", Q, *PAST, fixed(192), num_heads=4),
    ms("MultiHeadAttention", Q, -Q, Q * 2, fixed(192), None, BIAS, *PAST, num_heads=4, unidirectional=1, outputs=3),
    grouped(3, [3, 3], None),
    grouped(3, [3, 3], 0, *TABLES, packed=True, do_rotary=1, rotary_interleaved=1, scale=0.3),
    grouped(1, [6, 2], 9),
    grouped(3, [7], 4, *TABLES, np.array([[9, 2, 5]]), BIAS, do_rotary=1),
    grouped(4, [4], 0, local_window_size=2),
    ms("RotaryEmbedding", Q, IDS.astype(int), *TABLES),
    ms("RotaryEmbedding", Q, np.array([6]), *TABLES, interleaved=1, num_heads=2, rotary_embedding_dim=16),
    ms("RotaryEmbedding", PAST[0], np.array([2]), *TABLES),
    ms("EmbedLayerNormalization", IDS, MASK, fixed(5, 8), fixed(4, 8), fixed(2, 8), ROW, -ROW, MASK, outputs=3),
    ms(
        "EmbedLayerNormalization",
        IDS,
        None,
        fixed(5, 8),
        fixed(4, 8),
        None,
        ROW,
        -ROW,
        MASK,
        mask_index_type=1,
        outputs=2,
    ),
    ms("EmbedLayerNormalization", IDS, None, fixed(5, 8), fixed(6, 8), None, ROW, -ROW, None, IDS[1:], outputs=2),
    ms("SkipLayerNormalization", X, X[:1] * 2, ROW, -ROW, ROW * 3, epsilon=0.1, outputs=4),
    ms("SkipLayerNormalization", X, X[1], ROW),
    ms("SkipSimplifiedLayerNormalization", X, X[::-1].copy(), ROW, -ROW, epsilon=0.1, outputs=4),
    case("SimplifiedLayerNormalization", X, random(3, 8), axis=1, epsilon=0.1, outputs=2),
    *(ms(op, X * 3) for op in ("Gelu", "FastGelu", "QuickGelu")),
    *(ms(op, X, ROW) for op in ("BiasGelu", "FastGelu")),
    ms("QuickGelu", X, alpha=1.0),
    ms("FusedMatMul", X, random(2, 5, 3), transA=1, transB=1, alpha=0.5),
    ms("FusedMatMul", X, random(5, 3, 8), transBatchA=1, transBatchB=1, transB=1),
    ms("DynamicQuantizeMatMul", X, list(codes(8, 5)), scales(5), codes(5), fixed(5)),
    ms("MatMulIntegerToFloat", codes(2, 3, 8), codes(8, 5), scales(), scales(5), codes(), codes(5), fixed(5)),
    *(n_bits(bits, 40) for bits in (2, 4, 8)),
    n_bits(4, 48, list(codes(5, 2)), fixed(5)),
    n_bits(4, 32, list(scales(5, 2) * 200)),
]


@pytest.mark.parametrize("single", CASES)
def test_matches_onnxruntime(single):
    compare(single, symbolic=(0, 1))


@pytest.mark.parametrize("single", ATTENTIONS)
def test_attention_is_one_fused_kernel(single):
    names = [source.name for source in sources_of(import_model(single.model((0, 1))))[1]]
    assert sum(name.startswith("attention") for name in names) == 1
    assert sum(name.startswith("matmul") for name in names) <= 1  # The op may project its input.
    compare(single, HOST)


@pytest.mark.parametrize("single", ATTENTIONS[2:3])
def test_grouped_attention_on_the_gpu_plan(single):
    compare(single, SIMULATOR)


def test_the_standard_op_broadcasts_a_narrow_mask_until_opset_24_and_then_pads_it():
    def attended(keys, mask, opset):
        return Single("Attention", PAST[0], *PAST[:, :, :, :keys], mask, opset=opset).interpreted()[0]

    assert_close(attended(4, np.ones((4, 1), bool), 23), attended(4, None, 23))
    assert_close(attended(4, np.ones((4, 1), bool), 24), attended(1, None, 24))


def test_a_mask_of_ends_and_starts():
    compare(Single("com.microsoft.Attention", Q, *WEIGHTS, np.int32([3, 2, 1, 0]), num_heads=4), symbolic=(1,))


@pytest.mark.parametrize(
    ("param", "complaint"),
    [
        (ms("Attention", Q, *WEIGHTS, num_heads=4, do_rotary=1), "do_rotary=1 is not supported"),
        (ms("Attention", Q, *WEIGHTS, num_heads=5), "in 5 heads"),
        (ms("Attention", Q, *WEIGHTS, MASK[None, None], num_heads=4), "mask of rank 4"),
        (ms("MultiHeadAttention", Q, K, V, num_heads=4, outputs=4), r"output 3 \('y3'\) is not supported"),
        (ms("MultiHeadAttention", Q, K, V, num_heads=4, unidirectional=1), "a new key for each query.*3 in all, not 5"),
        (grouped(1, [5], 4, *[None] * 5, ROW[:1]), r"input 12 \('x12'\) is not supported"),
        (grouped(1, [5], 4, qk_output=1), "qk_output=1"),
        (grouped(2, [5, 1], 4), "out of range"),
        (ms("Gelu", X, next_year=1), "next_year=1"),
        (ms("RotaryEmbedding", Q, np.array([10]), *TABLES), "index 12 is out of range"),
        (n_bits(3, 16), "2, 4 or 8 bits"),
    ],
)
def test_refusals(param, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        param.values[0].interpreted()
