"""The options of the spatial and recurrent ops. They change only the graph, so the interpreter runs them."""

from itertools import product

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from tests.frontends.single_op import Single, case, compare, fixed, floats
from tests.support import assert_close, every_backend, random

WAVE, IMAGE, VOLUME = random(2, 4, 11), random(2, 4, 7, 6), random(1, 2, 5, 6, 4)
TIES = random(2, 2, 5, 6, dtype="int8") // 4
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
SAMPLERS = [
    *({"nearest_mode": mode} for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]
WINDOWS = [
    (WAVE, {"kernel_shape": [3], "strides": [2], "dilations": [2], "pads": [1, 2]}),
    (WAVE, {"kernel_shape": [2], "strides": [4], "pads": [1, 1], "ceil_mode": 1}),
    (WAVE, {"kernel_shape": [3], "strides": [4], "dilations": [2], "ceil_mode": 1}),
    (IMAGE, {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1}),
    (IMAGE, {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    (IMAGE, {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"}),
    (VOLUME, {"kernel_shape": [2, 3, 2], "auto_pad": "VALID"}),
]


def recurrent(op, ways=2, **attrs):
    """With every optional input, and every output."""
    gates, states = {"RNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}[op]
    weights = fixed(ways, gates * 3, 2), fixed(ways, gates * 3, 3), fixed(ways, gates * 6)
    rest = [random(ways, 3, 3, seed=n) for n in range(states)] + [fixed(ways, 9)] * (op == "LSTM")
    attrs = {"direction": "bidirectional", "hidden_size": 3, "outputs": 1 + states} | attrs
    return Single(op, random(4, 3, 2), *weights, np.int32([2, 4, 1]), *rest, **attrs)


def resize(x, *inputs, coordinates="half_pixel", **attrs):
    return case("Resize", x, *inputs, coordinate_transformation_mode=coordinates, **attrs)


CASES = [
    *(case("Pad", IMAGE, [0, 1, 2, 0, 0, 0, 3, 3], mode=m) for m in ("constant", "edge", "reflect", "wrap")),
    *(case("Pad", WAVE, [-2, 3], None, [-1], mode=m) for m in ("constant", "edge", "reflect", "wrap")),
    *(case("Pad", WAVE, np.array([0, -1, 2, 1, 0, -3]), mode=m) for m in ("constant", "edge")),
    case("Pad", TIES, [1, 0, 2, -1], np.array(7, "int8"), [3, 0]),
    case("Pad", WAVE, pads=[0, 0, 1, 0, 0, 2], value=1.5, opset=10),
    *(case(op, x, **attrs) for op in ("MaxPool", "AveragePool", "LpPool") for x, attrs in WINDOWS),
    *(case("AveragePool", x, count_include_pad=1, **attrs) for x, attrs in WINDOWS),
    *(case("MaxPool", TIES, kernel_shape=[2, 3], pads=[1, 1, 0, 1], storage_order=o, outputs=2) for o in (0, 1)),
    case("LpPool", IMAGE, kernel_shape=[2, 2], p=3),
    case("BatchNormalization", WAVE[..., 0], *abs(random(4, 4)), epsilon=0.1, opset=9),
    case("GroupNormalization", IMAGE, random(2), random(2, seed=1), num_groups=2, opset=18),
    case("DepthToSpace", random(1, 8, 2, 3), blocksize=2, mode="CRD"),
    *(
        resize(IMAGE, None, *target, coordinates=coordinates, **sampler)
        for target in ([floats(1, 1, 2, 0.75)], [floats(1, 1, 0.25, 2.5)], [None, [2, 4, 14, 3]])
        for coordinates, sampler in product(COORDINATES, SAMPLERS)
    ),
    *(
        resize(IMAGE, None, None, [5, 9], axes=[3, 2], keep_aspect_ratio_policy=p)
        for p in ("not_larger", "not_smaller")
    ),
    *(
        resize(IMAGE, floats(0, 0, 0.3, -0.2, 1, 1, 0.9, 1.1), None, [2, 4, rows, 5], mode=mode, **options)
        for options in [{"coordinates": "tf_crop_and_resize", "extrapolation_value": 9.0}]
        for rows, mode in ((1, "linear"), (4, "linear"), (4, "nearest"))
    ),
    *(
        resize(IMAGE, None, *target, antialias=1, **sampler)
        for target in ([floats(1, 1, 0.4, 1.5)], [np.float32([1, 1, 0.3, 0.7])], [None, np.array([2, 4, 9, 2])])
        for sampler in (*SAMPLERS[4:], {"mode": "linear", "exclude_outside": 1})
    ),
    *(
        resize(IMAGE, None, np.float32(scales), coordinates=coordinates, **sampler)
        for scales in ([1, 1, 1 / 3, 2.5], [1, 1, np.pi, 0.61])
        for coordinates, sampler in product(COORDINATES, (SAMPLERS[0], SAMPLERS[4]))
    ),
    resize(IMAGE, np.float32([0, 0, 0.3, -0.2, 1, 1, 0.9, 1.1]), None, [2, 4, 4, 5], coordinates="tf_crop_and_resize"),
    case("Resize", IMAGE, np.float32([1, 1, 0.6, 1.5]), opset=10),
    resize(IMAGE, None, None, [2, 4, 3, 4], coordinates="tf_half_pixel_for_nn", opset=13),
    resize(VOLUME, None, None, np.array([1, 2, 3, 9, 5]), mode="linear"),
    *(case("Resize", IMAGE, floats(1, 1, 0.6, 1.5), mode=mode, opset=10) for mode in ("nearest", "linear")),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    *(
        pytest.param(recurrent(op, ways, direction=direction), id=f"{op}-{direction}")
        for op, (ways, direction) in product(("RNN", "GRU", "LSTM"), ((1, "reverse"), (2, "bidirectional")))
    ),
    *(pytest.param(recurrent(op, clip=0.7), id=f"{op}-clip") for op in ("RNN", "GRU", "LSTM")),
    pytest.param(recurrent("GRU", linear_before_reset=1), id="GRU-linear"),
    pytest.param(recurrent("LSTM", input_forget=1), id="LSTM-coupled"),
    pytest.param(
        recurrent(
            "LSTM",
            activations=["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Affine"],
            activation_alpha=[0.3, 0.1, 0.9, 0.5],
            activation_beta=[0.4, 1.2, 0.1],
        ),
        id="LSTM-activations",
    ),
]


@pytest.mark.parametrize("single", CASES)
def test_matches_onnxruntime(single):
    compare(single)


@pytest.mark.parametrize(
    ("parts", "window", "size", "onesided"),
    [(1, None, np.int64(7), 1), (2, fixed(8), None, 0), (1, None, np.array(6), 0)],
)
@pytest.mark.parametrize("hop", [np.int64(3), np.array(2)])
def test_stft(parts, window, size, onesided, hop):
    single = Single("STFT", random(2, 20, parts), hop, window, size, onesided=onesided)
    assert_close(single.interpreted((0, 1))[0], single.expected()[0])


@pytest.mark.parametrize(("scale", "measured"), [(2, 0), (300, 0), (1 / 300, 0), (1.5, 0), (1 / 41, 1), (np.pi, 1)])
def test_a_scale_gives_onnxruntimes_length(scale, measured):
    graph = import_model(Single("Resize", WAVE, None, floats(1, 1, scale)).model([0, 1, 2]))
    assert len(graph.lengths) == measured
    for length in (41, 82, 123, 299, 300, 601, 900, 3000):
        single = Single("Resize", random(1, 1, length), None, floats(1, 1, scale))
        assert interpret(graph, single.feeds)["y0"].shape == single.expected()[0].shape


def test_scales_from_data_leave_alone_the_axes_that_they_do_not_stretch():
    x = IMAGE.copy()
    x[1, 1] = np.nan
    (y,) = Single("Resize", x, None, np.float32([1, 1, 2, 2]), mode="linear").interpreted()
    assert np.argwhere(np.isnan(y).any((2, 3))).tolist() == [[1, 1]]


@every_backend
def test_a_bidirectional_lstm_with_every_input(device):
    compare(recurrent("LSTM"), device)


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_batch_first_layout(op):
    """onnxruntime refuses it, so this goes by the other layout."""
    single, (y, *last) = recurrent(op, layout=1), recurrent(op).expected()
    single.feeds = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in single.feeds.items()}
    for actual, wanted in zip(
        single.interpreted(), [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in last)], strict=True
    ):
        assert_close(actual, wanted)


def test_a_recurrence_is_a_loop_for_each_direction_and_collects_only_what_is_asked():
    single = recurrent("LSTM")
    single.node.output[0] = ""
    model = single.model()
    del model.graph.output[0]
    graph = import_model(model)
    assert [node.op for node in graph.nodes if node.op in (Op.LOOP, Op.SCATTER)] == [Op.LOOP] * 2
    assert_close(interpret(graph, single.feeds)["y2"], recurrent("LSTM").expected()[2])


@pytest.mark.parametrize(
    ("single", "complaint"),
    [
        (Single("Resize", IMAGE, None, floats(1, 1, 2, 0)), "scale must be a positive"),
        (Single("Resize", IMAGE, None, np.float32([1, 1, 2, np.nan])), "gives the length -1"),
        (Single("BatchNormalization", WAVE, *random(4, 4), outputs=5, opset=9), "only with training_mode"),
        (Single("Resize", IMAGE, None, floats(2, 2)), "scales needs 4 entries"),
        (Single("Resize", IMAGE), "either scales or sizes"),
        (Single("Resize", TIES.astype("int64"), None, floats(1, 1, 2, 2), mode="linear"), "up to 32 bits"),
        (Single("Pad", WAVE, [1, 1]), "pads needs 6 entries"),
        (Single("Pad", WAVE, [1, 1, 1, 1], None, [2, -1]), "axes .* repeat"),
        (Single("Pad", WAVE, np.array([0, 0, -7] * 2)), "gives the length -3"),
        (Single("MaxPool", IMAGE, kernel_shape=[2]), "kernel_shape needs 2 entries"),
        (Single("STFT", random(1, 9, 2), np.int64(2), fixed(4)), "if two-sided"),
        (recurrent("GRU", ways=1), r"'x\d' must be \[2, "),
        (recurrent("GRU", direction="up"), "direction 'up'"),
        (recurrent("RNN", activations=["Tanh", "Swirl"]), "needs 2 activations"),
        (Single("RNN", WAVE, fixed(1, 2, 11), fixed(1, 2, 2), None, np.int32([1, 2, 3, 0])), "index 3 is out of range"),
    ],
)
def test_refusals(single, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        single.interpreted()
