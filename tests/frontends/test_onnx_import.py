import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.ops import LEAVES, Op
from tests.support import assert_close, check, dense_model, onnx_model, random

X = {"x": ("float32", ["batch", "seq", 6])}


def test_a_shape_chain_folds_into_dims():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "one"], ["seq"]),
        make_node("Mul", ["seq", "two"], ["twice"]),
        make_node("Unsqueeze", ["twice", "zeros"], ["listed"]),
        make_node("Concat", ["rest", "listed", "threes"], ["target"], axis=0),
        make_node("Equal", ["target", "two"], ["unused"]),
        make_node("Reshape", ["x", "target"], ["y"]),
    ]
    constants = {"one": 1, "two": 2, "zeros": [0], "rest": [-1], "threes": [3]}
    graph = import_model(model := onnx_model(nodes, X, ["y"], constants))
    assert [node.op for node in graph.nodes if node.op not in LEAVES] == [Op.RESHAPE]
    assert str(graph.outputs["y"].shape) == "(batch, seq * 2, 3)"
    assert gk.compile(model, outputs=["target"])(random(2, 5, 6)).tolist() == [-1, 10, 3]


def test_the_expand_idiom_of_torch_exports():
    nodes = [
        make_node("Shape", ["x"], ["shape"], end=2),
        make_node("Concat", ["shape", "keep"], ["wanted"], axis=0),
        make_node("Equal", ["wanted", "keep"], ["kept"]),
        make_node("Where", ["kept", "one", "wanted"], ["target"]),
        make_node("Expand", ["row", "target"], ["y"]),
    ]
    graph = import_model(onnx_model(nodes, X, ["y"], {"keep": [-1], "one": [1], "row": random(4)}))
    assert check(graph, {"x": random(2, 3, 6)})[0].shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("node", "lengths"),
    [
        (make_node("Div", ["less", "two"], ["end"]), [0, 0, 2]),
        (make_node("Mod", ["less", "two"], ["end"], fmod=1), [0, 0, 1]),
        (make_node("ReduceMin", ["shape"], ["end"]), [0, 1, 2]),
    ],
)
def test_arithmetic_on_lengths(node, lengths):
    nodes = [make_node("Shape", ["x"], ["shape"]), make_node("Shape", ["x"], ["n"], start=1, end=2)]
    nodes += [make_node("Sub", ["n", "one"], ["less"]), node, make_node("Slice", ["x", "zero", "end", "one"], ["y"])]
    model = gk.compile(onnx_model(nodes, X, ["y"], {"zero": [0], "one": [1], "two": [2]}))
    assert [model(random(2, seq, 6)).shape[1] for seq in (0, 1, 6)] == lengths


def test_one_error_lists_every_unsupported_op():
    nodes = [
        make_node("ImageDecoder", ["x"], ["a"]),
        make_node("Odd", ["a"], ["b"], domain="my"),
        make_node("ImageDecoder", ["b"], ["y"]),
    ]
    with pytest.raises(gk.GraphkilnError, match=r"not supported: ImageDecoder \(2 nodes\), my.Odd \(1 node\)"):
        gk.compile(onnx_model(nodes, X, ["y"]))


def test_nodes_that_no_output_needs_are_skipped():
    nodes = [make_node("ImageDecoder", ["a"], ["y"]), make_node("Neg", ["x"], ["a"])]
    assert_close(gk.compile(onnx_model(nodes, X, ["y"]), outputs=["a"])(x := random(1, 2, 6)), -x)


def test_declared_output_dims_are_not_trusted():
    model = onnx_model([make_node("Neg", ["x"], ["y"])], X, [])
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 1, 1]))
    assert gk.compile(model)(random(2, 3, 6)).shape == (2, 3, 6)


def test_names_never_reach_generated_source():
    name = "x\n'\"; raise SystemExit #"
    inputs = {name: ("float32", [name, "a b", "a+b", "for", None, None])}
    model = gk.compile(onnx_model([make_node("Neg", [name], [name * 2], name)], inputs, [name * 2]))
    assert len(set(model.inputs[0].shape)) == 6
    assert_close(model.run({name: (x := random(1, 2, 3, 4, 5, 6))})[name * 2], -x)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("Add", ["x", "nowhere"], ["y"], "sum")], "node 'sum' .*'nowhere' is never defined"),
        ([make_node("Neg", ["a"], ["y"]), make_node("Neg", ["y"], ["a"])], "depends on itself"),
        ([make_node("Add", ["x"], ["y"], "sum")], r"node 'sum' \(Add\): input 1 is missing"),
        ([make_node("Concat", ["x"], ["y"])], "attribute 'axis' is missing"),
        ([make_node("Softmax", ["x"], ["y"], axis="last")], r"node 'y' \(Softmax\)"),
        ([make_node("MatMul", ["x", "w"], ["y"], "dense")], "node 'dense' .* as rows on the right, not 6 and 5"),
        ([make_node("Cast", ["x"], ["y"], to=TensorProto.STRING)], "type STRING is not supported"),
        (
            [make_node("ArgMax", ["x"], ["s"]), make_node("Reshape", ["x", "s"], ["y"])],
            "'s' sets a shape.* of a fixed length",
        ),
        ([make_node("Neg", ["x"], ["yy"])], "no value named 'y'; did you mean 'yy'"),
    ],
)
def test_a_broken_model_is_refused_by_name(nodes, message):
    with pytest.raises(gk.GraphkilnError, match=message):
        gk.compile(onnx_model(nodes, X, ["y"], {"w": random(5, 5)}))


class TestExternalData:
    @pytest.fixture
    def path(self, tmp_path):
        onnx.save(dense_model(random(32, 32)), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
        return tmp_path / "m.onnx"

    def test_is_read_and_is_part_of_the_cache_key(self, path):
        x = random(3, 32)
        assert_close(gk.compile(path)(x), np.maximum(x @ random(32, 32), 0))
        np.eye(32, dtype="f").tofile(path.with_name("w.bin"))
        assert_close(gk.compile(path)(x), np.maximum(x, 0))

    def test_missing_or_truncated(self, path):
        gk.compile(path)
        path.with_name("w.bin").write_bytes(bytes(100))
        with pytest.raises(gk.GraphkilnError, match=r"tensor 'w': w\.bin is truncated"):
            gk.compile(path)
        path.with_name("w.bin").unlink()
        with pytest.raises(gk.GraphkilnError, match=r"'w\.bin', which is not beside the model"):
            gk.compile(path)

    def test_must_be_in_the_models_folder(self, path):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../w.bin"
        (inner := path.parent / "inner").mkdir()
        (inner / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(gk.GraphkilnError, match="outside the model's folder"):
            gk.compile(inner / "m.onnx")

    def test_a_proto_must_have_it_loaded(self, path):
        with pytest.raises(gk.GraphkilnError, match="pass the model's path"):
            gk.compile(onnx.load(path, load_external_data=False))
