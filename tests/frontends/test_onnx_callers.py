"""What callers of onnxruntime count on: defaults to override, lists as inputs, and errors that they can read."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.dtypes import as_dtype, from_python
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.frontends.single_op import Single
from tests.support import assert_close, random, sources_of


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> m {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def assert_agrees(model, proto, feeds):
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    assert_close(model.run(feeds)["y"], expected)


X, W = random(3, 4), random(4, 2)


def with_defaults(x="float[n, 4]"):
    text = f"({x} x, float[4, m] w, float least) => (float[] y) {{ p = MatMul(x, w) q = Max(p, least) y = Add(q, c) }}"
    return parsed(text, w=W, least=np.float32(0.5), c=np.float32(1))


@pytest.mark.parametrize("x", ["float[n, 4]", "float[]"])
def test_a_call_may_override_defaults(x, tmp_path):
    onnx.save(proto := with_defaults(x), tmp_path / "m.onnx")
    model, least = gk.compile(tmp_path / "m.onnx"), np.array(-1, "float32")
    calls = [{"x": X}, {"x": X, "least": least}, {"w": random(4, 5), "x": X, "least": least}, {"x": X}]
    for feeds in calls:
        assert_agrees(model, proto, feeds)
    assert [spec.name for spec in model.inputs] == ["x"]
    assert_close(model(X, least=-1.0), np.maximum(X @ W, -1) + 1)
    copy = pickle.loads(pickle.dumps(model))
    for feeds in calls:
        assert_agrees(copy, proto, feeds)
    with pytest.raises(gk.GraphkilnError, match=r"unknown input 'w'.*only the defaults that a run had overridden"):
        copy.run({"x": X, "w": W})


def test_a_default_stays_a_constant_until_it_is_fed():
    model = gk.compile(with_defaults())
    model.run({"x": X, "least": 0.0})
    inputs = [[spec.name for spec in each.executable.inputs] for each in model.session.programs.compiled]
    assert inputs == [["x"], ["x", "least"]]


def test_only_an_input_has_a_default():
    model = gk.compile(with_defaults())
    with pytest.raises(gk.GraphkilnError, match=r"unknown input 'c': the model takes \['x'\]$"):
        model.run({"x": X, "c": 2.0})
    with pytest.raises(gk.GraphkilnError, match="did you mean 'least'"):
        model.run({"x": X, "leest": 2.0})
    with pytest.raises(gk.GraphkilnError, match="input 'x' is missing"):
        model.run({"w": W, "least": 2.0})


def test_an_overridden_default_may_be_an_axis_or_have_a_length_of_its_own():
    proto = parsed(
        "(float[n, 4] x, int64[1] axes, float[n, 1] more) => (float[] y) { s = Add(x, more) y = ReduceSum(s, axes) }",
        axes=[1],
        more=np.ones((1, 1), "float32"),
    )
    model = gk.compile(proto)
    for feeds in {"axes": np.array([0])}, {}, {"axes": np.array([1]), "more": X[:1, :1]}, {"axes": np.array([0])}:
        assert_agrees(model, proto, {"x": X, **feeds})


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "uint64", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("value", [[], [[], []], [[1, 0], (True, 1.0)], [np.array([0, 1])] * 2, [[[np.int8(1)]]]])
def test_lists_convert_as_in_numpy(value, dtype):
    array = from_python(value, as_dtype(dtype))
    np.testing.assert_array_equal(array, np.array(value, as_dtype(dtype)), strict=True)
    assert array.flags.writeable


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *(([[1, bad]], "int32") for bad in (1.5, 2**31, "1", None, [1], np.nan)),
        *(([0.5, bad], "float32") for bad in (1e39, 10**400, "1", 1j)),
        ([1, -1], "uint64"),
        ([1, 2], "bool"),
        ([7e4], "float16"),
        ([[1, 2], [3]], "int64"),
        ([[1, 2], b"ab"], "int64"),
    ],
)
def test_lists_that_do_not_fit(value, dtype):
    with pytest.raises(gk.GraphkilnError, match=f"does not fit {dtype}"):
        from_python(value, as_dtype(dtype))


def test_a_concat_of_many_lengths_is_a_few_small_kernels():
    feeds = {f"x{n}": random(n % 5, 8, seed=n) for n in range(200)}
    inputs = ", ".join(f"float[n{name}, 8] {name}" for name in feeds)
    proto = parsed(f"({inputs}) => (float[] y) {{ y = Concat <axis = 0> ({', '.join(feeds)}) }}")
    assert sum(len(source.text) for source in sources_of(import_model(proto))[1]) < 5000
    assert_agrees(gk.compile(proto), proto, feeds)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize(
    ("scales", "options", "apart"),
    [
        ([1, 1, 2, 4], {}, 0),
        ([1, 2, 2, 1], {"coordinate_transformation_mode": "asymmetric"}, 0),
        ([1, 1, 3, 0.7], {"coordinate_transformation_mode": "align_corners"}, 1),
        ([1, 1, 0.5, 0.4], {"antialias": 1}, 1),
    ],
)
def test_linear_resizing_of_integers(dtype, scales, options, apart):
    """Where the weights are not binary fractions, onnxruntime's rounding errors reach its results."""
    low = 0 if dtype == "uint8" or (dtype == "int8" and "antialias" in options) else -128  # It clips those at 0.
    x = np.random.default_rng(0).integers(low, 256 if dtype == "uint8" else 128, (1, 4, 6, 7)).astype(dtype)
    single = Single("Resize", x, None, list(np.float32(scales)), mode="linear", **options)
    (y,), (expected,) = single.interpreted((2, 3)), single.expected()
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    assert abs(y.astype(int) - expected).max() <= apart


@pytest.mark.parametrize(("scales", "antialias"), [([1, 1.5, 1.5, 1], 0), ([1, 1, 2, 1.5], 1)])
def test_cubic_resizing_of_bytes_clips_the_width_first(scales, antialias):
    x = np.random.default_rng(0).integers(0, 256, (1, 6, 7, 3)).astype(np.uint8)
    single = Single("Resize", x, None, list(np.float32(scales)), mode="cubic", antialias=antialias)
    assert abs(single.interpreted()[0].astype(int) - single.expected()[0]).max() <= 1


def test_resizing_leaves_a_flat_picture_flat():
    x = np.arange(256, dtype="uint8").reshape(1, 256, 1, 1).repeat(3, 2).repeat(3, 3)
    (y,) = Single("Resize", x, None, None, [1, 256, 7, 11], mode="linear").interpreted()
    assert (y == x[..., :1, :1]).all()


def complaint(proto, **feeds):
    with pytest.raises(gk.GraphkilnError) as caught:
        interpret(from_text(to_text(import_model(proto))), feeds)
    return str(caught.value)


def test_errors_have_no_internal_names():
    proto = parsed("(float[n] x) => (float[] y) { at = NonZero(x) y = Reshape(at, to) }", to=[2, 2])
    assert complaint(proto, x=np.ones(3, "float32")) == "node 'y' needs a new shape that holds its 3 elements, not 4"
    proto = parsed("(float[n] x) => (float[] y) { at = NonZero(x) y = Add(at, x) }")
    assert "add of int64[1, ?] and float32[n] needs" in complaint(proto)
    proto = parsed("(float[n, 4] x) => (float[] y) { y = RMSNormalization(x, gain) }", gain=random(3))
    assert complaint(proto).count("node") == 1


def test_errors_have_no_long_formulas():
    names = [f"x{n}" for n in range(40)]
    inputs, feeds = ", ".join(f"float[n{x}, 4] {x}" for x in names), dict.fromkeys(names, X)
    joined = f"({inputs}) => (float[] y) {{ all = Concat <axis = 0> ({', '.join(names)})"
    message = complaint(parsed(f"{joined} y = MatMul(w, all) }}", w=W), **feeds)
    assert "not 2 and 120; the inputs have nx0 = 3" in message
    assert len(message) < 250
    assert "of float32[?, 4] and float32[2, 4]" in complaint(parsed(f"{joined} y = MatMul(all, w) }}", w=W.T))
