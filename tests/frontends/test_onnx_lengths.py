"""ONNX shapes that depend on data: their values, and how few lengths they take."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.interpreter import interpret
from tests.frontends.single_op import Single, case
from tests.support import assert_close, check, every_backend, f32, onnx_model, random

X = random(2, 3, 4)
ENDS = (-(2**63), -5, -4, -1, 0, 2, 4, 2**63 - 2)


def data(*values, dtype="int64"):
    return [np.array(value, dtype) for value in values]


@pytest.mark.parametrize(
    "single",
    [
        *(case("Range", *data(*ends, dtype="int32")) for ends in ((2, 9, 3), (9, 2, -3), (9, 2, 1), (-3, 3, 2))),
        *(case("Range", *data(*ends, dtype="f")) for ends in ((0, 0.3, 0.1), (1, -1, -0.3), (1, 0, 1))),
        case("Range", np.float32(0.5), *data(3.7, dtype="f"), np.float32(1)),
        *(case("NonZero", x) for x in (X.round(), X * 0, X[:0], f32(np.nan, -0.0, 2), [[0, 3], [1, 0]])),
        *(case("Reshape", X, *data(shape)) for shape in ([4, 6], [0, -1], [-1, 0, 2])),
        case("Reshape", X[:0], *data([3, 0]), allowzero=1),
        case("ConstantOfShape", *data([2, 0, 3])),
        case("Expand", X[:, :1], *data([2, 1, 5, 1])),
        case("Split", X, *data([1, 3]), axis=2, outputs=2),
        case("Tile", X, *data([2, 0, 3])),
    ],
)
def test_matches_onnxruntime(single):
    for actual, wanted in zip(
        single.interpreted(() if "Shape" in single.node.op_type else [0]), single.expected(), strict=True
    ):
        assert_close(actual, wanted)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_each_bound_of_a_slice_takes_one_length(step):
    model = Single("Slice", X[0, 0], *data([0], [0]), [0], [step]).model()
    graph, session = import_model(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert len(graph.lengths) == 2
    for feeds in ({"x0": X[0, 0], "x1": np.array([a]), "x2": np.array([b])} for a in ENDS for b in ENDS):
        assert_close(interpret(graph, feeds)["y0"], session.run(None, feeds)[0])


def test_a_pad_may_crop_what_it_added():
    assert Single("Pad", f32(1, 2), *data([-3, 4]), np.float32(7)).interpreted()[0].tolist() == [7, 7, 7]


def partly_known():
    """Makes [rows, n, 4] in two ways, and reshapes it to [rows, n * 2, 2]."""
    nodes = [
        make_node("Shape", ["x"], ["rows"], end=1),
        make_node("Concat", ["rows", "n", "four"], ["shape"], axis=0),
        make_node("ConstantOfShape", ["shape"], ["zeros"]),
        make_node("Equal", ["shape", "rest"], ["kept"]),
        make_node("Where", ["kept", "two", "shape"], ["target"]),
        make_node("Expand", ["x", "target"], ["wide"]),
        make_node("Add", ["zeros", "wide"], ["sum"]),
        make_node("Mul", ["n", "two"], ["twice"]),
        make_node("Concat", ["rows", "twice", "two"], ["flat"], axis=0),
        make_node("Reshape", ["sum", "flat"], ["y"]),
    ]
    inputs = {"x": ("float32", ["rows", 1, 4]), "n": ("int64", [1])}
    return import_model(onnx_model(nodes, inputs, ["y"], {"four": [4], "rest": [-1], "two": [2]}))


def test_only_the_unknown_element_of_a_shape_is_measured_and_only_once():
    graph = partly_known()
    assert str(graph.outputs["y"].shape) == "(rows, length0 * 2, 2)"
    (y,) = check(graph, *({"x": X[:, :1], "n": [n]} for n in (0, 3)))
    assert_close(y, X[:, :1].repeat(3, 1).reshape(2, 6, 2))
    assert len(graph.lengths) == 1


@every_backend
def test_equal_and_opposite_masks_share_a_length(device):
    nodes = [make_node("Less", ["x", "zero"], [name]) for name in ("a", "b")] + [make_node("Not", ["a"], ["c"])]
    nodes += [make_node("NonZero", [name], [name * 2]) for name in "abc"]
    graph = import_model(onnx_model(nodes, {"x": ("float32", ["n"])}, ["aa", "bb", "cc"], {"zero": f32(0)}))
    assert len(graph.lengths) == 1
    found = check(graph, {"x": []}, {"x": [-1]}, {"x": [1, -1, 2, -3, 0]}, device=device)
    assert [x.tolist() for x in found] == [[[1, 3]], [[1, 3]], [[0, 2, 4]]]


def test_a_range_up_to_a_length_cast_to_float_measures_nothing():
    nodes = [make_node("Size", ["x"], ["n"]), make_node("Cast", ["n"], ["end"], to=TensorProto.FLOAT)]
    nodes.append(make_node("Range", ["zero", "end", "two"], ["y"]))
    graph = import_model(onnx_model(nodes, {"x": ("float32", ["n"])}, ["y"], {"zero": f32(0), "two": f32(2)}))
    assert not graph.lengths
    assert_close(interpret(graph, {"x": random(5)})["y"], f32(0, 2, 4))


@pytest.mark.parametrize(
    ("single", "complaint"),
    [
        (Single("Range", *map(np.int64, (0, 5, 0))), "step cannot be 0"),
        (Single("Range", *data(0, 5, 0)), "gives the length -1"),
        (Single("ConstantOfShape", *data([2, -3])), "gives the length -3"),
        (Single("Reshape", X, *data([5, -1])), "holds its 24 elements, not 20"),
        (Single("Unsqueeze", X, *data([0])), "depend on the values of input 'x1'"),
    ],
)
def test_refusals(single, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        single.interpreted(())
