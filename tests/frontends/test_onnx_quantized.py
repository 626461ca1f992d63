"""The ops of quantized models: against onnxruntime on the interpreter, and then compiled against that."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import int2, int4, uint2, uint4
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from tests.backends.test_quantized import as_rounded
from tests.frontends.single_op import Single, case, fixed
from tests.frontends.test_onnx_breadth import codes, scales
from tests.frontends.test_onnx_microsoft import IDS, MASK, PAST, ms
from tests.quantized_models import optimized, weight_bytes
from tests.support import assert_close, check, every_backend, onnx_model, random

IMAGE, ROWS = codes(2, 4, 5, 6), codes(2, 3, 8)
IN, OTHER, OUT = ((np.float32(s), np.uint8(z)) for s, z in ((0.0213, 120), (0.0171, 77), (0.0307, 101)))
SIGNED = np.float32(0.0213), np.int8(-9)


def weights(*shape, seed=0):
    """Of 7 bits, at which onnxruntime's AVX2 kernels do not saturate."""
    return list(codes(*shape, dtype="int8", seed=seed) // 2)


def small(*shape):
    return list(scales(*shape) / 4) if shape else np.float32(0.003)


def bias(length):
    return list(random(length, dtype="int32") * 300)


def lstm(ways, *per_channel, zero=0, **options):
    """With one row: onnxruntime quantizes the hidden states of each thread's rows apart."""
    parameters = small(ways, *per_channel), list(np.full((ways, *per_channel), zero, "int8"))
    w, r, states = weights(ways, 6, 16), weights(ways, 4, 16, seed=1), random(2, ways, 1, 4)
    inputs = random(5, 1, 6), w, r, fixed(ways, 32), None, *states, None, *parameters, *parameters
    return ms("DynamicQuantizeLSTM", *inputs, hidden_size=4, outputs=3, **options)


def bnb4(depth, columns, kind, **options):
    x, count = random(3, depth if options.get("transB", 1) else columns), depth * columns
    inputs = x, list(codes(-(-count // 2))), list(scales(-(-count // 16)))
    return ms("MatMulBnb4", *inputs, K=depth, N=columns, block_size=16, quant_type=kind, **options)


def table(data, scale, zero=None, **options):
    inputs = list(data), IDS.astype(int) - 1, list(scale), None if zero is None else list(zero)
    return ms("GatherBlockQuantized", *inputs, block_size=16, opset=21, **options)


def narrow(*shape, dtype=int4, seed=0):
    return codes(*shape, seed=seed).astype(dtype)


def attention(*rest, **options):
    inputs = codes(2, 3, 64), weights(64, 192), fixed(192), IN[0], np.float32(0.002)
    return ms("QAttention", *inputs, *rest, num_heads=4, **options)


def embedding():
    tables = [list(codes(*shape, seed=1)) for shape in ((5, 8), (4, 8), (2, 8), (8,), (8,))]
    parameters = [np.float32(0.01 * n) for n in range(1, 6)] + [np.uint8(100 + n) for n in range(5)]
    return ms("QEmbedLayerNormalization", IDS, MASK, *tables, MASK, *parameters, outputs=2)


CASES = [
    ms("QuantizeLinear", random(2, 3, 4), list(scales(3)), list(codes(3)), axis=1),
    ms("DequantizeLinear", ROWS.astype("int16"), np.float32(0.5), np.int16(-300)),
    ms("QLinearAdd", IMAGE, *IN, codes(6, seed=1), *OTHER, *OUT),
    ms("QLinearAdd", IMAGE.view("int8"), *SIGNED, codes(6, dtype="int8"), OTHER[0], np.int8(0), OUT[0], np.int8(5)),
    ms("QLinearMul", IMAGE, *IN, codes(4, 1, 1), *OTHER, *OUT),
    ms("QLinearLeakyRelu", IMAGE, *IN, *OUT, alpha=0.2),
    ms("QLinearSigmoid", IMAGE, *IN, np.float32(1 / 256), np.uint8(0)),
    *(ms("QLinearSoftmax", IMAGE, *IN, np.float32(1 / 256), np.uint8(0), axis=1, attr_opset=n) for n in (11, 13)),
    ms("QLinearWhere", IMAGE > 99, IMAGE, *IN, codes(6), *OTHER, *OUT),
    ms("QLinearConcat", *OUT, IMAGE, *OUT, codes(2, 3, 5, 6), *OTHER, axis=1),
    ms("QLinearAveragePool", IMAGE, *IN, *OUT, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1]),
    ms("QLinearAveragePool", IMAGE, *IN, *OUT, kernel_shape=[2, 2], channels_last=1),
    ms("QLinearAveragePool", IMAGE, *IN, *OUT, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    ms("QLinearAveragePool", IMAGE, *IN, *OUT, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1),
    lstm(1, clip=0.3),
    lstm(1, input_forget=1),
    lstm(1, activations=["HardSigmoid", "Tanh", "Tanh"], activation_alpha=[0.3], activation_beta=[0.4]),
    bnb4(32, 5, 1, training_mode=1),
    *(ms("QLinearGlobalAveragePool", IMAGE, *IN, *OTHER, channels_last=last) for last in (0, 1)),
    ms("QLinearConv", IMAGE, *IN, weights(3, 6, 2, 2), small(), np.int8(0), *OUT, bias(3), channels_last=1),
    ms("QGemm", ROWS[0], *IN, weights(5, 8), small(5), [np.int8(0)] * 5, bias(5), *OUT, transB=1, alpha=0.5),
    ms("QGemm", ROWS[0], *IN, list(codes(3, 5)), small(), np.uint8(99), bias(5), transA=1),
    attention(MASK, IN[1], np.int8(0)),
    attention(None, IN[1], np.int8(3), PAST, unidirectional=1, outputs=2),
    embedding(),
    lstm(1, zero=5),
    lstm(2, 16, direction="bidirectional"),
    bnb4(32, 5, 0),
    bnb4(32, 6, 1),
    bnb4(7, 5, 1),
    table(codes(5, 16), scales(5, 2)),
    table(codes(5, 24), scales(5, 3), codes(5, 2)),
    table(codes(5, 32), scales(5, 2), codes(5, 2), bits=8),
    table(narrow(5, 39), scales(5, 3), narrow(5, 3, seed=1)),
    table(narrow(32, 5, dtype=uint4), scales(2, 5), gather_axis=1, quantize_axis=0),
    table(narrow(32, 5), scales(2, 5), gather_axis=0, quantize_axis=0),
    case("DequantizeLinear", list(narrow(5, 7)), scales(7), list(narrow(7)), opset=21),
]


def assert_codes_close(actual, expected):
    """A value that is all but halfway between two codes may round to either."""
    if actual.dtype.itemsize > 1:
        assert_close(actual, expected)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert abs(actual.astype(int) - expected).max() <= 1
    assert (actual != expected).mean() < 0.02


@pytest.mark.parametrize("single", CASES)
def test_matches_onnxruntime(single):
    model = single.model()
    compiled = gk.compile(model).run(single.feeds).values()
    for results in (single.interpreted(), compiled):
        for actual, expected in zip(results, single.expected(), strict=True):
            assert_codes_close(actual, expected)


def standard(nodes, x, **constants):
    """Runs nodes of the standard domain, here and on ONNX's reference evaluator."""
    model = onnx_model(nodes, {"x": x}, ["y"], constants, opset=25)
    (actual,) = check(import_model(model), {"x": x})
    return actual, ReferenceEvaluator(model).run(None, {"x": x})[0]


def test_the_ops_that_onnxruntime_does_not_run():
    """They are held to the float ops that define them."""
    w, filters, node = weights(4, 3, 3, 2), {"w_scale": small(3), "b": bias(3)}, helper.make_node
    options = {"strides": [2, 1], "pads": [1, 0, 0, 1]}
    single = Single("com.microsoft.QLinearConvTranspose", IMAGE, *IN, w, small(3), np.int8(0), *OUT, bias(3), **options)
    x = (IMAGE.astype("f") - IN[1]) * IN[0]
    floats = np.float32(w) * np.float32(filters["w_scale"])[:, None, None], np.float32(bias(3)) * IN[0] * small(3)
    nodes = [node("ConvTranspose", ["x", "w", "b"], ["c"], **options), node("QuantizeLinear", ["c", "s", "z"], ["y"])]
    expected = standard(nodes, x, w=floats[0], b=floats[1], s=OUT[0], z=OUT[1])[1]
    assert_codes_close(*gk.compile(single.model()).run(single.feeds).values(), expected)

    mean = Single("com.microsoft.QLinearReduceMean", IMAGE, *IN, *OTHER, axes=[1, -1], keepdims=0)
    assert_codes_close(*mean.interpreted(), (np.rint(x.mean((1, 3)) / OTHER[0]) + OTHER[1]).astype("uint8"))


def test_bnb4_weights_that_are_not_transposed():
    """onnxruntime's CPU kernel transposes them all the same."""
    forward, backward = (bnb4(32, 6, 1, transB=flag).values[0] for flag in (1, 0))
    forward.feeds["x0"] = np.eye(32, dtype="f")
    assert_close(*backward.interpreted(), backward.feeds["x0"] @ forward.expected()[0].T)


@pytest.mark.parametrize("dtype", [int4, uint4, int2, uint2])
def test_narrow_types_saturate_and_wrap(dtype):
    node, x, code = helper.make_node, random(3, 5) * 9, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    zeros = {"z": narrow(5, 1, dtype=dtype), "s": np.ones(5, "f"), "shape": np.array([5])}
    moved = [node("Reshape", ["z", "shape"], ["flat"]), node("QuantizeLinear", ["x", "s", "flat"], ["q"])]
    assert_close(*standard([*moved, node("DequantizeLinear", ["q", "s", "flat"], ["y"])], x, **zeros))
    floats = node("Cast", ["q"], ["y"], to=TensorProto.FLOAT)
    assert_close(*standard([node("QuantizeLinear", ["x", "s"], ["q"], output_dtype=code), floats], x, s=zeros["s"]))
    assert_close(*standard([node("Cast", ["x"], ["q"], to=code), floats], x.astype("int32")))
    literal = node("Constant", [], ["q"], value=helper.make_tensor("q", code, [3], narrow(3, dtype=dtype)))
    assert_close(*standard([literal, floats], x))


def test_narrow_types_are_refused_as_inputs_and_outputs():
    model = Single("DequantizeLinear", narrow(4), np.float32(1), opset=21).model()
    with pytest.raises(gk.GraphkilnError, match="type INT4 is not supported"):
        import_model(model)
    model = Single("QuantizeLinear", random(4), np.float32(1), output_dtype=TensorProto.UINT4, opset=21).model()
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.UINT4
    with pytest.raises(gk.GraphkilnError, match="type UINT4 is not supported for an output"):
        import_model(model)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("depth", [256, 250])
def test_weights_of_four_bits_stay_packed(depth, external, tmp_path):
    node, x = helper.make_node, random(3, depth)
    nodes = [node("DequantizeLinear", ["w", "s", "z"], ["d"], block_size=32), node("Gemm", ["x", "d"], ["y"], transB=1)]
    constants = {"w": narrow(512, depth), "s": scales(512, 8), "z": narrow(512, 8, seed=1)}
    model = onnx_model(nodes, {"x": ("float32", ["rows", depth])}, ["y"], constants, opset=21)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    (compiled := gk.compile(tmp_path / "m.onnx")).save(tmp_path / "m.kiln")
    assert_close(compiled.run({"x": x})["y"], expected, atol=3e-5)
    assert weight_bytes(compiled) < 0.7 * 512 * 256
    assert (tmp_path / "m.kiln").stat().st_size < 1.6 * 512 * 256  # It holds the graph, and the program.


def n_bits(bits, depth, size, zero, level, rows="rows"):
    """A model, and the weights that it stands for."""
    blocks, values = -(-depth // size), codes(70, -(-depth // size), size) >> 8 - bits
    scale, points = scales(70, blocks) / 2**bits, codes(70, 8, seed=1) >> 8 - bits

    def packed(x):
        return sum(x[..., n :: 8 // bits] << n * bits for n in range(8 // bits))

    stored = {"none": {}, "packed": {"z": packed(points)[:, : -(-blocks * bits // 8)]}}
    stored["float"] = {"z": points[:, :blocks].astype("f")}
    options = {"K": depth, "N": 70, "bits": bits, "block_size": size, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s", *stored[zero]], ["y"], domain="com.microsoft", **options)
    model = onnx_model(
        [node], {"x": ("float32", [rows, depth])}, ["y"], {"w": packed(values), "s": scale} | stored[zero]
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    centred = values.astype("d") - (2 ** (bits - 1) if zero == "none" else points[:, :blocks, None])
    return model, (centred * scale[..., None]).reshape(70, -1)[:, :depth].T


@pytest.mark.parametrize("zero", ["none", "packed", "float"])
@pytest.mark.parametrize(("bits", "depth", "size"), [(4, 256, 32), (4, 150, 64), (8, 128, 128), (8, 77, 32)])
def test_n_bits_at_level_4_rounds_the_activations(bits, depth, size, zero):
    (model, w), x = n_bits(bits, depth, size, zero, level=4), random(7, depth)
    compiled, rounded = gk.compile(model), as_rounded(np.pad(x, [(0, 0), (0, -depth % 32)]), f"q{bits}_0")[:, :depth]
    assert compiled.stats.n_steps == 1 + bool(depth % 32)
    assert_close(compiled.run({"x": x})["y"], (rounded @ w).astype("f"))
    assert_close(interpret(import_model(model), {"x": x})["y"], (x @ w).astype("f"))


@every_backend
@pytest.mark.parametrize(("bits", "size", "level"), [(2, 32, 4), (4, 16, 4), (4, 32, 0), (8, 32, 1)])
def test_other_n_bits_are_decoded_at_run_time(device, bits, size, level):
    model, w = n_bits(bits, 128, size, "packed", level)
    graph, x = import_model(model), random(3, 128)
    assert_close(*check(graph, {"x": x}, device=device), (x @ w).astype("f"))
    assert max(node.attrs["value"].nbytes for node in optimized(graph).nodes if node.op is Op.CONSTANT) <= (
        w.size * max(bits, 4) // 8
    )


def test_one_row_decodes_its_weights_in_the_reduction():
    (model, w), x = n_bits(4, 128, 32, "none", level=0, rows=1), random(1, 128)
    compiled = gk.compile(model)
    assert compiled.stats.n_steps == 1
    assert_close(compiled.run({"x": x})["y"], (x @ w).astype("f"))


@pytest.mark.parametrize("dtype", [uint4, "int8"])
def test_an_embedding_decodes_only_its_rows(dtype):
    data, node = narrow(100, 64, dtype=dtype), helper.make_node
    nodes = [node("DequantizeLinear", ["w", "s"], ["d"], block_size=16), node("Gather", ["d", "x"], ["y"])]
    model = onnx_model(nodes, {"x": ("int64", ["n"])}, ["y"], {"w": data, "s": scales(100, 4)}, opset=21)
    compiled, feeds = gk.compile(model), {"x": np.array([3, -1, 0])}
    assert compiled.stats.n_steps == 1
    assert weight_bytes(compiled) < 6400 * (0.5 if dtype is uint4 else 1) + 2000
    assert_close(compiled.run(feeds)["y"], *onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds))


@pytest.mark.parametrize(
    ("param", "complaint"),
    [
        (bnb4(32, 5, 2), "quant_type must be 0 for FP4 or 1 for NF4"),
        (attention(do_rotary=1), "do_rotary=1 is not supported"),
        (ms("QLinearConcat", *OUT, IMAGE, OUT[0], axis=1), "needs 5 entries, not 4"),
        (table(codes(5, 16), scales(5, 2), bits=3), "2, 4 or 8 bits"),
    ],
)
def test_refusals(param, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        param.values[0].interpreted()
