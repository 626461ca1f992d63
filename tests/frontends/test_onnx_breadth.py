"""What ONNX's own cases leave out: old opsets, symbolic lengths, batches, empty tensors and bad input."""

from itertools import product

import numpy as np
import pytest
from onnx import TensorProto

import graphkiln as gk
from graphkiln.frontends.ops.fourier import dft
from graphkiln.ir.interpreter import interpret
from tests.frontends.single_op import Single, case, compare, fixed
from tests.support import HOST, assert_close, f32, graph_of, random

X, IMAGE, VOLUME = random(2, 3, 4), random(2, 4, 5, 6), random(2, 2, 3, 4, 5)
TIES = random(3, 7, 2, dtype="int64") // 7
CORNERS = abs(random(2, 30, 4))
SCORES = random(2, 3, 30).round(1)
REGIONS = f32([0, 0, 5, 4], [1.5, -3, 9, 2.25], [2, 2, 2, 2], [-8, -9, 20, 30])


def codes(*shape, dtype="uint8", seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def scales(*shape):
    return np.asarray(abs(random(*shape)) * 0.02 + 0.01, np.float32)


CASES = [
    *(case(f"Reduce{op}", abs(X), axes=[0, 2], opset=11) for op in ("L1", "LogSum", "LogSumExp", "SumSquare")),
    *(case(op, X, opset=9) for op in ("Selu", "Shrink")),
    *(case("Hardmax", TIES.astype("float32"), axis=1, opset=opset) for opset in (11, 13)),
    case("MeanVarianceNormalization", IMAGE, opset=9),
    case("Mean", X, X[0] * 3, X[0, 0], opset=8),
    case("Det", random(3, 2, 6, 6) / 2),
    case("Det", f32([[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]])),
    case("Einsum", X, random(4, 5), random(2, 5), equation="b...i,ij,bj->...b"),
    case("BatchNormalization", X, *abs(random(4, 3, 4)), spatial=0, opset=7),
    case("LRN", IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0),
    case("LpNormalization", X * (X > 0), axis=0, p=1),
    case("GlobalLpPool", IMAGE, p=3, opset=18),
    case("Trilu", X, np.array(-1), upper=0),
    case("EyeLike", X[0], k=1, dtype=TensorProto.INT32),
    case("TopK", X, k=2, axis=1, outputs=2, opset=9),
    *(case("TopK", TIES, np.array([k]), axis=1, largest=largest, outputs=2) for k in (0, 4) for largest in (0, 1)),
    case("OneHot", TIES, np.array(2), f32(-1, 3), axis=1),
    case("Compress", X, np.array([False, True]), axis=-1),
    case("Compress", X, [True, False, True]),
    *(case("Unique", TIES, sorted=order, outputs=4, **axis) for order in (0, 1) for axis in ({}, {"axis": 1})),
    case("Unique", TIES[:0, 0, 0], outputs=4),
    case("ReverseSequence", X, np.array([3, 1]), batch_axis=0, time_axis=1),
    case("Scatter", X, np.array([[[2]], [[0]]]), X[:, :1, :1] * 2, axis=1, opset=9),
    case("TensorScatter", IMAGE, IMAGE[:, :, :3] * 2, np.array([4, 1]), mode="circular", opset=24),
    case("Col2Im", random(2, 12, 6), np.array([5, 4]), [2, 3], strides=[2, 1], dilations=[2, 1], pads=[1, 0, 1, 0]),
    case("MaxUnpool", X, np.arange(24).reshape(X.shape) * 2, kernel_shape=[2], strides=[2]),
    *(
        case("GridSample", IMAGE, random(2, 3, 7, 2) * 1.5, mode=mode, padding_mode=padding, align_corners=align)
        for mode, padding, align in product(("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1))
    ),
    case("GridSample", IMAGE, random(2, 3, 7, 2), mode="bicubic", opset=16),
    case("GridSample", VOLUME, random(2, 2, 3, 2, 3)),
    *(
        case("RoiAlign", IMAGE, REGIONS, np.array([1, 0, 0, 1]), output_height=2, output_width=3, mode=mode, **options)
        for mode in ("avg", "max")
        for options in ({}, {"sampling_ratio": 2, "spatial_scale": 0.5}, {"opset": 10})
    ),
    case("RoiAlign", IMAGE, REGIONS[:0], np.zeros(0, int)),
    case(
        "DeformConv",
        *(IMAGE, fixed(6, 2, 2, 3), random(2, 24, 3, 3), fixed(6), random(2, 12, 3, 3)),
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
    ),
    *(
        case("NonMaxSuppression", CORNERS, SCORES, np.array([limit]), f32([0.2]), *least, center_point_box=centred)
        for limit, least, centred in ((4, [], 0), (2**63 - 1, [f32([0.3])], 1), (9, [f32([99])], 0), (0, [], 0))
    ),
    case("NonMaxSuppression", CORNERS, SCORES),
    *(case("DFT", random(2, 6, 3, 2), np.array(n), np.int64(1), inverse=i) for n in (4, 9) for i in (0, 1)),
    case("DFT", random(2, 7, 1), onesided=1, opset=17),
    case("MelWeightMatrix", np.array(20), np.array(256), np.array(16000), f32(20), f32(7600)),
    case("QuantizeLinear", X * 3, scales(3), codes(3, dtype="int8")),
    case("QuantizeLinear", X, scales(2, 2, 4), codes(2, 2, 4), block_size=2, opset=21),
    case("DequantizeLinear", codes(2, 3, 5), scales(2, 3, 3), codes(2, 3, 3), axis=-1, block_size=2, opset=21),
    case("DequantizeLinear", TIES.astype("int32") * 10**6, scales(), opset=10),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("MatMulInteger", codes(2, 3, 40), list(codes(40, 5)), codes(), list(codes(5))),
    case("QLinearMatMul", codes(2, 3, 9), scales(), codes(), codes(9, 5), scales(5), codes(5), f32(0.2), codes()),
    case("ConvInteger", codes(2, 4, 5, 6), codes(6, 2, 3, 2), codes(), codes(seed=1), group=2, pads=[1, 0, 1, 1]),
    case(
        "QLinearConv",
        *(codes(2, 3, 7), scales(), codes(), codes(4, 3, 2), scales(4), codes(), f32(0.2), codes(seed=2)),
        np.int32([900, -700, 0, 50]),
        auto_pad="SAME_UPPER",
    ),
]


@pytest.mark.parametrize("single", CASES)
def test_matches_onnxruntime(single):
    compare(single, symbolic=range(min(single.feeds["x0"].ndim - 1, 3)))


@pytest.mark.parametrize("depth", [258, 259, 515, 4099])
@pytest.mark.parametrize("constant", [list, np.asarray])
def test_integer_products_are_exact_past_the_reach_of_floats(depth, constant):
    x, w = np.full((2, depth), 255, "uint8"), np.full((depth, 3), 255, "uint8")
    single = Single("MatMulInteger", x, constant(w))
    assert gk.compile(single.model()).run(single.feeds)["y0"].tolist() == [[255 * 255 * depth] * 3] * 2


def test_a_transform_of_any_length_takes_factors_or_chirps():
    model = gk.compile(graph_of(dft, z=[2, "n", 1]))
    for n in 1024, 1021, 1, 2, 7, 2 * 263, 600, 0:
        z = random(2, n, 1)
        exact = np.fft.fft(z[..., 0].astype(np.float64)) if n else np.zeros((2, 0), complex)
        assert_close(model.run({"z": z})["y0"], np.stack([exact.real, exact.imag], -1).astype(np.float32), atol=1e-4)


@pytest.mark.parametrize("length", [1, 600, 1021, 2 * 263, "n"])
def test_a_long_transform_needs_no_square_matrix(length):
    graph, n = graph_of(dft, z=[2, length, 2]), 777 if length == "n" else length
    z = random(2, n, 2)
    exact = np.fft.fft(z.astype(np.float64).view(complex)[..., 0])[..., None].view(np.float64)
    assert_close(interpret(graph, {"z": z})["y0"], exact.astype(np.float32), atol=1e-4)
    assert max(node.size for node in graph.nodes if isinstance(node.size, int)) <= max(n * n * 4 // 3, 4)


def test_a_transform_of_a_run_time_length_compiles():
    compare(Single("DFT", random(2, 6, 2), np.array(5)), HOST)


def test_an_inverse_real_transform_of_odd_length():
    half = np.fft.rfft(x := random(2, 7))[..., None].view(np.float32)
    assert_close(Single("DFT", half, np.array(7), inverse=1, onesided=1).interpreted()[0], x[..., None])


def test_unique_takes_all_nans_as_one():
    values, _, groups, counts = Single("Unique", f32(np.nan, 1, np.nan), outputs=4).interpreted()
    assert_close(values, f32(1, np.nan))
    assert (groups.tolist(), counts.tolist()) == ([1, 0, 1], [1, 2])


def test_dropout_in_training_keeps_the_mean_and_is_off_when_told():
    ones = np.ones(20_000, "float32")
    y, mask = Single("Dropout", ones, f32(0.25), np.array(True), outputs=2).interpreted()
    assert_close(y, mask * f32(4 / 3))
    assert mask.mean() == pytest.approx(0.75, abs=0.015)
    assert_close(Single("Dropout", ones, f32(0.25), np.array(False)).interpreted()[0], ones)


def test_multinomial_draws_in_proportion():
    chances = f32([0.1, 0.6, 0, 0.3], [0, 0, 1, 0])
    with np.errstate(divide="ignore"):
        (draws,) = Single("Multinomial", np.log(chances) + 5, sample_size=20_000).interpreted()
    assert draws.dtype == np.int32
    np.testing.assert_allclose([np.bincount(row, minlength=4) / 20_000 for row in draws], chances, atol=0.015)


@pytest.mark.parametrize(
    ("single", "complaint"),
    [
        (Single("BitCast", TIES, to=TensorProto.INT32, opset=26), "differ in width"),
        (Single("BitShift", TIES, TIES, direction="UP"), "direction 'UP'"),
        (Single("Det", X), "needs square matrices, not ones of 3 by 4"),
        (Single("TopK", X, np.array([5]), outputs=2), "needs"),
        (Single("Compress", X, np.array([False, False, True]), axis=0), "index 2 is out of range"),
        (Single("ReverseSequence", X, np.array([1, 3, 0])), "index 3 is out of range"),
        (Single("TensorScatter", IMAGE, IMAGE[:, :, :3], np.array([0, 3]), opset=24), "index 5 is out of range"),
        (Single("TensorScatter", IMAGE, IMAGE[:, :, :3], np.array([0, -1]), opset=24), "out of range"),
        (Single("RoiAlign", IMAGE, REGIONS, np.array([0, 0, -1, 0])), "out of range"),
        (Single("GridSample", IMAGE, random(2, 3, 3, 3)), "no grid"),
        (Single("STFT", random(1, 9, 1), np.array(0), fixed(4)), "needs a positive step between its frames, not 0"),
        (Single("MatMulInteger", TIES[0], TIES[0].T), "8-bit"),
    ],
)
def test_refusals(single, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        single.interpreted()
