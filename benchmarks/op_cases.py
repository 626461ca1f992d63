"""A small model for each family of ONNX ops, at a realistic size. All axes but the channels are symbolic."""

import numpy as np
import onnx
from onnx import numpy_helper

_rng = np.random.default_rng(0)
_TYPES = {"float32": "float", "int64": "int64", "uint8": "uint8", "bool": "bool"}
_NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


def noise(*shape):
    return _rng.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def case(body, inputs, fixed=None, **constants):
    """`body` computes `y`. `fixed` is the axis that is not symbolic: by default an image's second, or else the last."""
    inputs = inputs if isinstance(inputs, dict) else {"x": inputs}

    def declare(name, x):
        kept = (1 if x.ndim > 3 else x.ndim - 1) if fixed is None else fixed
        axes = (str(n) if axis == kept else f"d{axis}_{n}" for axis, n in enumerate(x.shape))
        return f"{_TYPES[x.dtype.name]}[{', '.join(axes)}] {name}"

    signature = ", ".join(declare(name, x) for name, x in inputs.items())
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> m ({signature}) => (y) {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model, inputs


def _image(channels=64, side=56):
    return noise(1, channels, side, side)


def _tokens(width=768):
    return noise(4, 256, width)


def _unary(op):
    return lambda: case(f"y = {op}(x)", _tokens())


def _on_image(op, channels=64, side=56):
    return lambda: case(f"y = {op}(x)", _image(channels, side))


def _conv(attributes, x, *weights, op="Conv"):
    return lambda: case(f"y = {op} <{attributes}> (x, w)", noise(*x), fixed=1, w=noise(*weights))


def _resize(attributes, x, *size):
    return lambda: case(f'y = Resize <{attributes}> (x, "", "", to)', noise(*x), to=ints(*x[:2], *size))


def _reduce(op, x, *axes):
    return lambda: case(f"y = {op}(x, axes)", noise(*x), axes=ints(*axes))


def _top(k, *x):
    return lambda: case("y, i = TopK(x, k)", noise(*x), k=ints(k))


def _suppression(classes, most, power):
    corner = _rng.random((1, 8400, 2), np.float32) * 600
    boxes, scores = np.concatenate([corner, corner + 40], -1), _rng.random((1, classes, 8400), np.float32) ** power
    limits = {"most": ints(most), "overlap": floats(0.5), "least": floats(0.25)}
    return case("y = NonMaxSuppression(b, s, most, overlap, least)", {"b": boxes, "s": scores}, fixed=0, **limits)


def _recurrent(op, gates):
    weights = {"w": noise(1, gates * 256, 128) / 16, "r": noise(1, gates * 256, 256) / 16}
    return case(f"y = {op} <hidden_size = 256> (x, w, r)", noise(100, 1, 128), **weights)


def _regions():
    corner = _rng.random((200, 2), np.float32) * 30
    inputs = {"x": _image(256, 50), "r": np.concatenate([corner, corner + 15], -1)}
    pool = "RoiAlign <output_height = 7, output_width = 7, sampling_ratio = 2>"
    return case(f"y = {pool} (x, r, images)", inputs, images=np.zeros(200, np.int64))


def _pyramid():
    lines = ["x1 = Conv(x, mix)", *(f"x{2 * k} = Conv <strides = [2, 2]> (x{k}, mix)" for k in (1, 2, 4))]
    for k in 8, 4, 2, 1:
        lines += [f"g{k} = GlobalAveragePool(x{k}) e{k} = Conv(g{k}, mix) h{k} = HardSigmoid(e{k})"]
        lines += [f"m{k} = Mul(x{k}, h{k}) a{k} = Add(x{k}, m{k})"]
    lines += [f'u{k} = Resize <{_NEAREST}> (a{k}, "", s{k})' for k in (8, 4, 2)]
    lines += ["c = Concat <axis = 1> (u8, u4, u2, a1) z = Conv <pads = [1, 1, 1, 1]> (c, w) y = Relu(z)"]
    scales = {f"s{k}": floats(1, 1, k, k) for k in (8, 4, 2)}
    return case(" ".join(lines), noise(1, 24, 80, 120), w=noise(24, 96, 3, 3), mix=noise(24, 24, 1, 1), **scales)


_SAME = "pads = [1, 1, 1, 1]"
CASES = {
    **{op: _unary(op) for op in ("Relu", "Sigmoid", "Gelu", "Softplus", "Sin", "Atan", "Softmax", "LogSoftmax")},
    "Pow": lambda: case("a = Abs(x) y = Pow(a, p)", _tokens(), p=floats(0.3)),
    "Mod": lambda: case("y = Mod(x, m)", _rng.integers(0, 10**6, (4, 256, 256)), m=ints(77)),
    "Add, broadcast": lambda: case("y = Add(x, z)", {"x": _image(), "z": noise(1, 64, 1, 1)}),
    "Where": lambda: case("y = Where(m, x, z)", {"m": _tokens() > 0, "x": _tokens()}, z=floats(0)),
    "Cast": lambda: case("y = Cast <to = 1> (x)", _rng.integers(0, 255, (1, 3, 480, 640), np.uint8)),
    "QuantizeLinear": lambda: case("y = QuantizeLinear(x, s)", _tokens(), s=np.float32(0.01)),
    "ReduceSum, all": _reduce("ReduceSum", (4, 256, 768), 0, 1, 2),
    "ReduceMean, rows": _reduce("ReduceMean", (4, 256, 768), 2),
    "ReduceMax, columns": _reduce("ReduceMax", (1024, 4096), 0),
    "ReduceMean, channels": _reduce("ReduceMean", (1, 256, 56, 56), 1),
    "ArgMax, rows": lambda: case("y = ArgMax <axis = 1> (x)", noise(32, 32000)),
    "ArgMax, channels": _on_image("ArgMax <axis = 1>", 21, 256),
    "Softmax, channels": _on_image("Softmax <axis = 1>", 21, 256),
    "CumSum": lambda: case("y = CumSum(x, axis)", _tokens(), axis=np.int64(2)),
    "LayerNormalization": lambda: case("y = LayerNormalization(x, s, b)", _tokens(), s=noise(768), b=noise(768)),
    "InstanceNormalization": lambda: case("y = InstanceNormalization(x, s, s)", _image(64, 128), s=noise(64)),
    "BatchNormalization": lambda: case("y = BatchNormalization(x, s, s, s, s)", _image(), s=abs(noise(64))),
    "LRN": _on_image("LRN <size = 5>"),
    "LpNormalization": _unary("LpNormalization"),
    "MatMul": lambda: case("y = MatMul(x, w)", noise(1, 128, 768), w=noise(768, 768)),
    "MatMul, depth 16": lambda: case("y = MatMul(x, w)", noise(12544, 16), w=noise(16, 96)),
    "MatMul, batched": lambda: case("t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(x, t)", noise(12, 197, 64)),
    "MatMul, vector": lambda: case("y = MatMul(x, z)", {"x": noise(1, 2048), "z": noise(2048, 2048)}, fixed=0),
    "Einsum": lambda: case('y = Einsum <equation = "bid,bjd->bij"> (x, x)', noise(8, 256, 64)),
    "Conv 3x3": _conv(_SAME, (1, 64, 56, 56), 64, 64, 3, 3),
    "Conv 1x1": _conv("group = 1", (1, 64, 56, 56), 256, 64, 1, 1),
    "Conv, stem 3x3": _conv(f"{_SAME}, strides = [2, 2]", (1, 3, 224, 224), 32, 3, 3, 3),
    "Conv, patches": _conv("strides = [16, 16]", (1, 3, 224, 224), 384, 3, 16, 16),
    "Conv, audio stem": _conv("strides = [5]", (1, 1, 32000), 512, 1, 10),
    "Conv, depthwise": _conv(f"{_SAME}, group = 144", (1, 144, 56, 56), 144, 1, 3, 3),
    "Conv, depthwise 7x7": _conv("pads = [3, 3, 3, 3], group = 192", (1, 192, 28, 28), 192, 1, 7, 7),
    "Conv, depthwise 1-D": _conv("pads = [15, 15], group = 256", (1, 256, 500), 256, 1, 31),
    "Conv, groups of 4": _conv(f"{_SAME}, group = 32", (1, 128, 56, 56), 128, 4, 3, 3),
    "Conv, groups of 8": _conv(f"{_SAME}, group = 32", (1, 256, 28, 28), 256, 8, 3, 3),
    "Conv, groups of 16": _conv(f"{_SAME}, group = 32", (1, 512, 14, 14), 512, 16, 3, 3),
    "Conv 3-D": _conv("pads = [1, 1, 1, 1, 1, 1]", (1, 32, 16, 28, 28), 32, 32, 3, 3, 3),
    "ConvTranspose": _conv(f"{_SAME}, strides = [2, 2]", (1, 64, 32, 32), 64, 32, 4, 4, op="ConvTranspose"),
    "ConvTranspose, depthwise": _conv(
        f"{_SAME}, strides = [2, 2], group = 64", (1, 64, 64, 64), 64, 1, 4, 4, op="ConvTranspose"
    ),
    "MaxPool 3x3": _on_image(f"MaxPool <kernel_shape = [3, 3], strides = [2, 2], {_SAME}>", 64, 112),
    "MaxPool 2x2": _on_image("MaxPool <kernel_shape = [2, 2], strides = [2, 2]>", 64, 112),
    "MaxPool 13x13": _on_image("MaxPool <kernel_shape = [13, 13], pads = [6, 6, 6, 6]>", 512, 20),
    "AveragePool 3x3": _on_image(f"AveragePool <kernel_shape = [3, 3], {_SAME}>", 256),
    "AveragePool, wider than its input": _on_image(
        "AveragePool <kernel_shape = [1280, 1280], strides = [1280, 1280], ceil_mode = 1>", 1280, 7
    ),
    "GlobalAveragePool": _on_image("GlobalAveragePool", 512, 28),
    "Resize, nearest": lambda: case(f'y = Resize <{_NEAREST}> (x, "", s)', _image(64, 128), s=floats(1, 1, 2, 2)),
    "Resize, nearest to a size": _resize('mode = "nearest"', (1, 64, 50, 50), 128, 128),
    "Resize, linear": _resize('mode = "linear"', (1, 21, 64, 64), 256, 256),
    "Resize, cubic": _resize('mode = "cubic"', (1, 3, 480, 640), 224, 224),
    "Resize, antialiased": _resize('mode = "linear", antialias = 1', (1, 3, 1080, 1920), 224, 224),
    "GridSample": lambda: case("y = GridSample(x, g)", _image(32, 64), g=np.tanh(noise(1, 64, 64, 2))),
    "RoiAlign": _regions,
    "a feature pyramid": _pyramid,
    "Transpose": lambda: case("y = Transpose(x)", noise(2048, 2048)),
    "Transpose, heads": lambda: case("y = Transpose <perm = [0, 2, 1, 3]> (x)", noise(4, 256, 12, 64), fixed=3),
    "Transpose, channels last": _on_image("Transpose <perm = [0, 2, 3, 1]>", 3, 512),
    "Transpose, channels first": lambda: case("y = Transpose <perm = [0, 3, 1, 2]> (x)", noise(1, 512, 512, 3), 3),
    "DepthToSpace": _on_image('DepthToSpace <blocksize = 2, mode = "CRD">', 64, 128),
    "SpaceToDepth": _on_image("SpaceToDepth <blocksize = 2>", 16, 256),
    "Concat": lambda: case("y = Concat <axis = 1> (x, z)", {"x": _image(128), "z": _image(64)}),
    "Concat, last axis": lambda: case(
        "y = Concat <axis = 2> (x, z)", {"x": noise(1, 8400, 4), "z": noise(1, 8400, 81)}
    ),
    "Slice": lambda: case("y = Slice(x, a, b, axes, by)", _image(), a=ints(1), b=ints(99), axes=ints(3), by=ints(2)),
    "Pad": lambda: case("y = Pad(x, p)", _image(), p=ints(0, 0, 1, 1, 0, 0, 1, 1)),
    "Pad, reflect": lambda: case('y = Pad <mode = "reflect"> (x, p)', _image(), p=ints(0, 0, 3, 3, 0, 0, 3, 3)),
    "Tile": lambda: case("y = Tile(x, n)", noise(1, 256, 96), n=ints(4, 1, 8)),
    "Trilu": lambda: case("y = Trilu(x)", noise(4, 512, 512)),
    "Gather": lambda: case("y = Gather(w, x)", _rng.integers(0, 30000, (4, 256)), w=noise(30000, 384)),
    "GatherElements": lambda: case(
        "y = GatherElements <axis = 2> (x, i)", {"x": _tokens(), "i": _rng.integers(0, 768, (4, 256, 768))}
    ),
    "ScatterND": lambda: case("y = ScatterND(x, i, u)", noise(4096, 256), i=np.arange(512)[:, None], u=noise(512, 256)),
    "OneHot": lambda: case("y = OneHot(x, n, v)", _rng.integers(0, 500, (8, 256)), n=ints(500), v=floats(0, 1)),
    "NonZero": lambda: case("y = NonZero(x)", noise(512, 512) > 1),
    "Unique": lambda: case("y = Unique(x)", _rng.integers(0, 5000, 100_000)),
    "TopK, 50 of a vocabulary": _top(50, 1, 151936),
    "TopK, 1 of 64 rows": _top(1, 64, 32000),
    "TopK, 2 of 8 experts": _top(2, 4096, 8),
    "TopK, 300 queries": _top(300, 1, 8400),
    "NonMaxSuppression, 80 classes": lambda: _suppression(80, 300, 200),
    "NonMaxSuppression, no limit": lambda: _suppression(1, 2**31, 1),
    "LSTM": lambda: _recurrent("LSTM", 4),
    "GRU": lambda: _recurrent("GRU", 3),
    "STFT": lambda: case("y = STFT(x, hop, w)", noise(1, 48000, 1), hop=np.int64(160), w=noise(512)),
    "DFT": lambda: case("y = DFT(x)", noise(100, 1024, 1), fixed=2),
}
