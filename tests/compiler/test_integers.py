"""Quantized graphs run on integers: exactly where they are integers, and in few steps."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.passes.quantized import block_weights
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.frontends.onnx.quantize import dequantize, dynamic_quantize, quantize
from graphkiln.ir.ops import ANCHORS, Op
from tests.frontends.single_op import Single
from tests.frontends.test_onnx_breadth import codes, scales
from tests.quantized_models import (
    by_onnxruntime,
    classifier,
    groups_of,
    optimized,
    quantized,
    recurrent,
    segmenter,
    transformer,
)
from tests.support import assert_close, check, every_backend, graph_of, random

BYTES = pytest.mark.parametrize(("a", "b"), [(a, b) for a in ("uint8", "int8") for b in ("uint8", "int8")])


def integer_products(graph):
    return [node for node in optimized(graph).nodes if "sums" in node.attrs]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def extreme(*shape, dtype, seed=0):
    """Every code is at one of its limits."""
    return np.where(codes(*shape, seed=seed) < 128, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@BYTES
def test_matmuls_are_exact_with_any_zero_points(a, b):
    x, w = extreme(2, 3, 1001, dtype=a), extreme(1001, 19, dtype=b)
    for x_zero, w_zero in ((codes(dtype=a), codes(19, dtype=b)), (codes(3, dtype=a), extreme(1, dtype=b))):
        single = Single("MatMulInteger", x, list(w), x_zero, list(w_zero))
        graph = import_model(single.model())
        assert len(integer_products(graph)) == 1
        expected = (x.astype("int32") - x_zero[..., None]) @ (w.astype("int32") - w_zero)
        assert_close(*check(graph, single.feeds), expected)


@pytest.mark.parametrize(("a", "b"), [("uint8", "uint8"), ("int8", "int8")])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 6, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((5, 6, 1, 1), {"pads": [1, 0, 0, 1]}),
        ((4, 3, 3, 3), {"pads": [1] * 4, "group": 2}),
        ((6, 1, 3, 3), {"pads": [1] * 4, "group": 6}),
        ((12, 1, 2, 2), {"pads": [1] * 4, "group": 6}),
    ],
    ids=["strided", "pointwise", "grouped", "depthwise", "multiplier"],
)
def test_convs_are_exact_with_any_zero_points(a, b, shape, options):
    x, w, zero = extreme(2, 6, 7, 5, dtype=a), list(extreme(*shape, dtype=b)), codes(dtype=a, seed=3)
    for w_zero in (list(codes(shape[0], dtype=b)), np.array(128 * (b == "uint8"), b)[()]):
        single = Single("ConvInteger", x, w, zero, w_zero, **options)
        check(import_model(single.model((0, 2))), single.feeds)


def test_weights_that_are_not_constant_are_exact():
    x, w = extreme(2, 4, 5, 5, dtype="uint8"), extreme(3, 4, 2, 2, dtype="uint8")
    conv = Single("ConvInteger", x, w, codes(), codes(3), pads=[1] * 4)
    for single in (conv, Single("MatMulInteger", x, codes(4, 5, 3, dtype="int8"), codes(), codes(dtype="int8"))):
        check(import_model(single.model()), single.feeds)


def test_symmetric_weights_need_no_row_sums():
    single = Single("MatMulInteger", codes(3, 40), list(codes(40, 8)), codes(), np.uint8(128))
    assert len(groups_of(import_model(single.model()))) == 1


FORMS = {
    "QDQ": ("QDQ", "QUInt8", "QInt8", {"per_channel": True}),
    "QDQ int8": ("QDQ", "QInt8", "QInt8", {}),
    "QDQ symmetric": ("QDQ", "QInt8", "QInt8", {"extra_options": {"ActivationSymmetric": True}}),
    "QDQ uint8": ("QDQ", "QUInt8", "QUInt8", {"per_channel": True}),
    "QDQ int4": ("QDQ", "QUInt8", "QInt4", {"per_channel": True}),
    "QDQ int16": ("QDQ", "QInt16", "QInt8", {}),
    "QOperator": ("QOperator", "QUInt8", "QInt8", {"per_channel": True, "reduce_range": True}),
    "QOperator int8": ("QOperator", "QInt8", "QInt8", {"reduce_range": True}),
    "QOperator uint8": ("QOperator", "QUInt8", "QUInt8", {}),
    "dynamic": ("dynamic", "", "QInt8", {"per_channel": True, "reduce_range": True}),
    "dynamic uint8": ("dynamic", "", "QUInt8", {}),
}


def made(make, form, folder):
    *arguments, options = FORMS[form]
    return quantized(make, folder, *arguments, **options)


@pytest.mark.parametrize(
    ("make", "form"),
    [
        *((make, form) for make in (classifier, segmenter, transformer) for form in FORMS),
        *((recurrent, form) for form in FORMS if form.startswith("dynamic")),
    ],
)
def test_what_onnxruntimes_quantizer_makes(make, form, tmp_path):
    """A code that rounds the other way changes those after it, so the bound is a share of the quantization error."""
    model, x, floats = made(make, form, tmp_path)
    expected, (actual,) = by_onnxruntime(model, x), gk.compile(model).run({"x": x}).values()
    assert distance(actual, expected) <= 0.5 * distance(expected, floats)
    products = [node for node in optimized(import_model(model)).nodes if node.op in ANCHORS]
    assert any("sums" in node.attrs for node in products) == (form != "QDQ int16")


@pytest.mark.parametrize("form", ["QDQ", "QDQ int8", "QOperator", "QOperator int8"])
def test_each_conv_is_one_step_that_reads_and_writes_bytes(form, tmp_path):
    stem, pool, *convs, mean, head = groups = groups_of(import_model(made(classifier, form, tmp_path)[0]))
    assert [group.root.dtype for group in groups[:-1]] == [np.uint8] * 9
    assert all("sums" in (group.conv or group.matmul).attrs for group in (stem, *convs, head))
    assert {node.dtype for node in pool.nodes} == {np.dtype("uint8")}
    assert not mean.matmul
    for node in (node for group in convs for node in group.nodes):
        assert node.op not in (Op.MAX, Op.MIN, Op.XOR)
        assert node.op is not Op.QUANTIZE or node.args[1].attrs["value"] == 1
    plain = [node.op for node in convs[0].nodes if node.op is not Op.RESHAPE]
    assert plain == [Op.MATMUL, Op.ADD, Op.CAST, Op.MUL, Op.QUANTIZE]


@pytest.mark.parametrize("form", ["QDQ", "QDQ uint8"])
def test_a_transposed_conv_is_of_integers_too(form, tmp_path):
    groups = [g for g in groups_of(import_model(made(segmenter, form, tmp_path)[0])) if g.conv or g.matmul]
    assert len(groups) == 6  # It has four phases.
    assert all("sums" in (group.conv or group.matmul).attrs and group.root.dtype == np.uint8 for group in groups)


def test_dynamic_quantization_takes_few_steps(tmp_path):
    groups = groups_of(import_model(made(transformer, "dynamic", tmp_path)[0]))
    kinds = "".join(
        "A" if g.attention else "M" if g.matmul else "q" if not g.parts else "s" if g.root.size == 2 else "r"
        for g in groups
    )
    assert kinds == "rsqMMMA" + "rsqM" * 3  # The ranges of the rows, the scale, and the codes. A norm gives its own.
    assert [len(group.parts) for group in groups if group.parts and group.root.size != 2] == [3, 2, 3, 2]


@every_backend
@pytest.mark.parametrize("shape", [["n", 40], [130, 40], ["n", 5, 8], [40, "n"], [5200], [2, 40]], ids=str)
@pytest.mark.parametrize("producer", [lambda x: x, lambda x: abs(x) * 2, lambda x: x - x.max(-1, keepdims=True)])
def test_kernels_with_several_results(device, shape, producer):
    def function(x):
        return (y := producer(x)) * 2, *dynamic_quantize(y)

    lengths = (130, 1, 0) if "n" in shape else (0,)
    cases = [{"x": random(*(n if each == "n" else each for each in shape))} for n in lengths]
    check(graph_of(function, x=shape), *cases, device=device, rtol=0, atol=0)


def test_a_clip_that_saturation_does_not_imply_stays():
    def function(x):
        zero = x.builder.constant(10, "uint8")
        return (
            quantize(ops.relu(x), 0.1, zero),
            quantize(ops.minimum(x, 1), 0.1, zero),
            quantize(ops.relu(x), -1, zero * 0),
        )

    graph = graph_of(function, x=[50])
    assert sum(node.op in (Op.MIN, Op.MAX) for node in optimized(graph).nodes) == 2
    check(graph, {"x": random(50) * 3})


def test_only_equal_parameters_cancel():
    def function(x):
        zero = x.builder.constant(7, "uint8")
        y = dequantize(x, 0.3, zero).transpose()
        return (
            quantize(y, 0.3, zero),
            quantize(y, 0.3, zero + 1),
            quantize(y, 0.31, zero),
            quantize(y, 0.3, zero.astype("int8")),
        )

    graph = graph_of(function, x=(x := codes(16, 16)))
    assert [node.op is Op.QUANTIZE for node in optimized(graph).outputs.values()] == [False, True, True, True]
    check(graph, {"x": x})


def test_scales_along_the_depth_are_not_moved_past_the_sum():
    def function(x):
        w = x.builder.constant(codes(8, 5, dtype="int8"))
        return dequantize(x, scales(8), None) @ dequantize(w, 0.1, None), dequantize(x, 0.1, None) @ dequantize(
            w, scales(8, 1), None
        )

    graph = graph_of(function, x=(x := codes(3, 8)))
    assert not integer_products(graph)
    check(graph, {"x": x}, atol=1e-3)


def test_a_bias_between_two_steps_is_not_rounded():
    def function(x):
        return dequantize(x, 1, None) @ dequantize(x.builder.constant(codes(8, 5, dtype="int8")), 2, None) + 0.5

    check(graph_of(function, x=(x := codes(3, 8))), {"x": x}, rtol=0, atol=0)


@every_backend
@pytest.mark.parametrize("zero", [None, codes(70)], ids=["symmetric", "asymmetric"])
def test_floats_times_bytes(device, zero):
    def function(x):
        w = x.builder.constant(codes(300, 70, dtype="int8" if zero is None else "uint8"))
        return x @ dequantize(w, scales(70) / 256, None if zero is None else x.builder.constant(zero))

    graph = graph_of(function, x=["n", 300])
    assert len(groups_of(graph)) == 1 + (zero is not None)
    check(graph, {"x": random(1, 300)}, {"x": random(19, 300)}, device=device)


def test_a_conv_of_floats_gets_its_weights_ahead():
    def function(x):
        return ops.conv(x, dequantize(x.builder.constant(codes(8, 4, 3, 3, dtype="int8")), scales(8, 1, 1, 1), None))

    graph = graph_of(function, x=[1, 4, 6, 6])
    assert groups_of(graph)[0].conv
    check(graph, {"x": random(1, 4, 6, 6)}, atol=1e-4)


BRANCHES = """<ir_version: 10, opset_import: ["" : 21]> m (float[n, 64] x, bool c) => (float[n, 128] y) {{
    y = If(c) <then_branch = a () => (float[n, 128] r) {{ {0} }},
               else_branch = b () => (float[n, 128] r) {{ {1} }}> }}"""
DYNAMIC = """t = Transpose(w)  point = Reshape(z, none)  q, s, p = DynamicQuantizeLinear(x)
    i = MatMulInteger(q, t, p, point)  f = Cast <to = 1> (i)  r = Mul(f, s)"""
CENTRED = "f = Cast <to = 1> (v)  g = Cast <to = 1> (z)  h = Neg(g)  d = Add(f, h)  t = Transpose(d)  r = MatMul(x, t)"
WEIGHT_ONLY = "t = Transpose(w)  d = DequantizeLinear <axis = 1> (t, scale)  r = MatMul(x, d)"
DECODED = "d = DequantizeLinear <block_size = 32> (w, blocks)  t = Transpose(d)  r = MatMul(x, t)"


def branching(first, second):
    model = onnx.parser.parse_model(BRANCHES.format(first, second))
    constants = {
        "w": codes(128, 64, dtype="int8"),
        "v": codes(128, 64, seed=1),
        "z": np.int8([0]),
        "scale": scales(128),
    }
    constants |= {"none": np.zeros(0, int), "blocks": scales(128, 2)}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return import_model(model)


def test_work_on_constants_in_a_branch_is_done_once():
    graph = branching(DYNAMIC, CENTRED)
    assert [n.args[1].op for n in optimized(graph).nodes if n.op is Op.MATMUL] == [Op.CONSTANT] * 2
    check(graph, *({"x": random(3, 64), "c": np.array(c)} for c in (True, False)), atol=2e-3)


def test_weights_in_a_branch_are_read_as_bytes():
    graph = branching(WEIGHT_ONLY, WEIGHT_ONLY.replace("(w)", "(v)"))
    assert [bool(block_weights(n)) for n in optimized(graph).nodes if n.op is Op.MATMUL] == [True] * 2
    check(graph, *({"x": random(3, 64), "c": np.array(c)} for c in (True, False)), atol=1e-4)


def test_weights_are_decoded_only_in_the_branch_that_is_taken():
    graph = branching(DECODED, DYNAMIC)
    after = optimized(graph)
    (decode,) = (node for node in after.nodes if node.op is Op.DEQUANTIZE_LINEAR)
    assert (decode.shape, len(after.needed_under[decode])) == ((2, 32, 128), 1)
    check(graph, *({"x": random(3, 64), "c": np.array(c)} for c in (True, False)), atol=2e-3)
