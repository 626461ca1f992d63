"""The common ONNX ops against onnxruntime, with its data as run-time inputs."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.frontends.single_op import case, compare, fixed, floats
from tests.support import every_backend, f32, random

X, ROW, MASK, INTS = random(2, 3, 4), random(4), random(2, 3, 4, dtype=bool), random(2, 3, 4, dtype="int32")
DIVISORS = np.int32([2, -3, 4, -1])
SPECIAL = f32(0, np.nan, np.inf, -np.inf, 1.5)
TIES = f32([1, 3, 3, 1], [2, 2, 0, 0])
IMAGE, WAVE, CHANNELS = random(2, 4, 4, 6), random(2, 3, 7), random(3, 3)

CASES = [
    *(case(op, X * 3) for op in ["Abs", "Ceil", "Floor", "Identity", "Neg", "Reciprocal", "Relu", "Round", "Sign"]),
    *(case(op, X * 3) for op in ["Cos", "Erf", "Exp", "Gelu", "Sigmoid", "Sin", "Tanh"]),
    *(case(op, abs(X)) for op in ["Log", "Sqrt"]),
    *(case(op, X, ROW) for op in ["Add", "Sub", "Mul", "Div"]),
    *(case(op, X, ROW) for op in ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]),
    *(case(op, MASK, MASK[0, 0]) for op in ["And", "Or", "Xor"]),
    *(case(op, X, ROW, X[0] * 2) for op in ["Max", "Min", "Sum"]),
    *(case(f"Reduce{op}", X, [0, -1], keepdims=0) for op in ["L2", "Max", "Mean", "Min", "Prod", "Sum"]),
    *(case(op, TIES, axis=1, select_last_index=last) for op in ["ArgMax", "ArgMin"] for last in (0, 1)),
    *(case(op, X, axis=1, opset=opset) for op in ["Softmax", "LogSoftmax"] for opset in (11, 13)),
    *(case("CumSum", X, np.int64(1), exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)),
    *(case("Pow", abs(X), np.float32(exponent)) for exponent in (2, 3, 0.5, -1, 1.7)),
    case("Pow", INTS, np.int32(3)),
    case("Pow", X, DIVISORS),
    case("ReduceMean", X, axes=[1], opset=11),
    case("ReduceSum", X),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("Div", INTS, DIVISORS),
    case("Mod", INTS, DIVISORS),
    case("Mod", X, ROW, fmod=1),
    case("Not", MASK),
    case("Where", MASK, X, ROW),
    case("Gelu", X, approximate="tanh"),
    case("LeakyRelu", X, alpha=0.2),
    case("IsNaN", SPECIAL),
    case("IsInf", SPECIAL, detect_negative=0),
    case("Clip", X, None, np.float32(0.5)),
    case("Clip", X, min=-0.5, max=0.25, opset=10),
    case("Cast", X * 5, to=TensorProto.INT8),
    case("Cast", X, to=TensorProto.FLOAT16),
    case("CastLike", INTS, X),
    case("MatMul", X, random(4, 5)),
    case("MatMul", ROW, random(2, 4, 5)),
    case("MatMul", X, ROW),
    case("Gemm", random(4, 3), random(5, 4), random(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", random(3, 4), random(4, 5)),
    case("LayerNormalization", X, random(3, 4), random(3, 4, seed=1), axis=1, outputs=3),
    case("LayerNormalization", X, ROW, epsilon=0.1),
    case("Concat", X, X[:, :1], X * 2, axis=-2),
    case("Constant", value=numpy_helper.from_array(X)),
    case("Constant", value_ints=[1, 2]),
    case("ConstantOfShape", [2, 3], value=numpy_helper.from_array(np.int32([7]))),
    case("Dropout", X),
    case("Expand", X[:, :1], [5, 1, 3, 1]),
    case("Flatten", X, axis=-1),
    case("Gather", X, np.int32([[2, -1], [0, 0]]), axis=1),
    case("Gather", X, np.int64(-1), axis=2),
    case("GatherElements", X, INTS[:, :2] % 3, axis=1),
    case("GatherND", X, np.array([[0, 2], [1, -1]])),
    case("GatherND", X, np.array([[[2]], [[0]]]), batch_dims=1),
    case("Range", np.int32(10), np.int32(1), np.int32(-4)),
    case("Range", np.float32(1), np.float32(2), np.float32(0.3)),
    case("Reshape", X, [0, -1, 2]),
    case("ScatterElements", X, INTS[:, :2] % 3, X[:, 1:] * 2, axis=1, reduction="add"),
    case("ScatterND", X, np.array([[0, 2], [1, -1]]), X[0, :2] * 2),
    case("Shape", X, start=1),
    case("Size", X),
    case("Slice", X, [1, -1], [2**31 - 1, -9], [1, 2], [1, -2]),
    case("Slice", X, [-9], [-9], [2], [-1]),
    case("Slice", X, starts=[1], ends=[-1], axes=[2], opset=9),
    case("Split", X, [1, 3], axis=2, outputs=2),
    case("Split", random(7), num_outputs=3, outputs=3),
    case("Squeeze", X[:, :1], [1]),
    case("Transpose", X),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Unsqueeze", X, [-1, 0]),
    case("Unsqueeze", X, axes=[1], opset=11),
    *(case(op, X * 3) for op in ["Atan", "Elu", "HardSigmoid", "HardSwish", "Mish", "Softplus", "Softsign"]),
    *(case(op, WAVE) for op in ["GlobalAveragePool", "GlobalMaxPool"]),
    *(case(op, IMAGE, blocksize=2) for op in ["DepthToSpace", "SpaceToDepth"]),
    *(case(op, WAVE, kernel_shape=[3], strides=[2], pads=[1, 0], ceil_mode=1) for op in ["AveragePool", "LpPool"]),
    *(
        case(op, WAVE, fixed(1, gates * 2, 7), fixed(1, gates * 2, 2), hidden_size=2)
        for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    ),
    case("BatchNormalization", WAVE, *CHANNELS, abs(CHANNELS[0])),
    case("Conv", IMAGE, fixed(6, 2, 3, 2), fixed(6), group=2, strides=[1, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", WAVE, fixed(3, 2, 4), fixed(2), strides=[2], pads=[1, 2], output_padding=[1]),
    case("GroupNormalization", IMAGE, ROW, -ROW, num_groups=2, opset=21),
    case("InstanceNormalization", WAVE, *CHANNELS[:2]),
    case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], outputs=2),
    case("NonZero", MASK),
    case("Pad", WAVE, [0, 0, 2, 0, -1, 3], mode="reflect"),
    case("PRelu", X, ROW),
    case("Resize", WAVE, None, None, [2, 3, 10], mode="linear"),
    case("STFT", random(2, 12, 1), np.int64(3), ROW),
    case("ThresholdedRelu", X, alpha=0.5),
    case("Tile", X, [2, 1, 3]),
    case("Upsample", IMAGE, floats(1, 1, 2, 3), opset=9),
]


@every_backend
@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(device, case):
    compare(case, device)
