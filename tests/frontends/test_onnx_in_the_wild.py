"""Patterns of published files, against onnxruntime or their right values."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import graphkiln as gk
from graphkiln.ir.plan import Repeat
from tests.support import assert_close, every_cpu, f32, random, run


def model_of(text, opset=18, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def agrees(source, *cases, **tolerance):
    model, session = gk.compile(source), onnxruntime.InferenceSession(source.SerializeToString())
    for feeds in cases:
        for actual, expected in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            assert_close(actual, expected, **tolerance)
    return model


def is_native(model):
    plan = model.session.executable.plan
    return any(isinstance(plan.steps[number], Repeat) for segment in plan.segments for number in segment.steps)


def test_a_branch_that_does_not_fit_fails_only_if_it_is_taken():
    text = """m (float[2, 3] x, bool wide) => (float[?, ?] y) {
        y = If(wide) <then_branch = a () => (float[] p) { p = MatMul(x, w4) },
                      else_branch = b () => (float[] q) { q = MatMul(x, w3) }> }"""
    model, x = gk.compile(model_of(text, w3=random(3, 2), w4=random(4, 2))), random(2, 3)
    assert_close(model(x, False), x @ random(3, 2))
    with pytest.raises(gk.GraphkilnError, match=r"branch that cannot run \(node 'p' \(MatMul\)"):
        model(x, True)


JOIN = "m (float[b, n] x, float[b, n] past) => (float[?, ?] y) { y = Concat <axis = 1> (past, x) }"


def test_one_name_for_two_lengths():
    cases = [{"x": random(2, n), "past": random(2, m)} for n, m in ((1, 5), (3, 3), (2, 0))]
    model = agrees(model_of(JOIN), *cases)
    assert model.runner().run(cases[0])["y"].shape == (2, 6)
    assert model.profile(cases[0]).steps
    with pytest.raises(gk.GraphkilnError, match=r"axis 0 must be 2.*, and node 'y' needs"):
        model(random(2, 1), random(3, 1))


def test_float32_is_kept_between_float16_ops_but_a_cast_rounds():
    text = """m (float16[n, 2] x) => (float16[?, ?] kept, float16[?, ?] cast) {
        square = Mul(x, x)
        transposed = Transpose(square)
        kept = Sqrt(transposed)
        wide = Cast <to = 1> (x)
        wide_square = Mul(wide, wide)
        narrow = Cast <to = 10> (wide_square)
        cast = Sqrt(narrow) }"""
    kept, cast = gk.compile(model_of(text))(np.float16([[600, 3]]))
    assert (kept.tolist(), cast.tolist()) == ([[600], [3]], [[np.inf, 3]])


@pytest.mark.parametrize("op", ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, pads = [1, 0], "])
def test_a_pool_on_a_short_input(op):
    source = model_of(
        f"m (float[1, 2, n] x) => (float[?, ?, ?] y) {{ y = {op} kernel_shape = [7], strides = [4]> (x) }}", 21
    )
    agrees(source, *({"x": random(1, 2, n)} for n in (4, 5, 6, 7, 10, 11)))


@every_cpu
@pytest.mark.parametrize(("dtype", "small", "least"), [("float32", 1e-38, 1e-45), ("float64", 1e-310, 5e-324)])
def test_a_denormal_scalar_is_honoured(device, dtype, small, least):
    p = np.resize(np.array([0, 1], dtype), 1 << 18)  # Enough for both threads.
    logs, ratios = run(lambda p: (gk.ops.log(p + small), p / (p + least)), p, device=device)
    assert_close(logs[-2:], np.log(np.array([small, 1], dtype)))
    assert ratios[-2:].tolist() == [0, 1]


DECODE = """m (int64[1] start) => (int64[?] tokens, int64[?] sums) {{
    tokens, last, sums = Loop(most, yes, start, start) <
        body = b (int64 i, bool c, int64[?] so_far, int64[1] old)
            => (bool more, int64[?] longer, int64[1] next, int64 sum) {{
        next = Gather(follows, old)
        longer = Concat <axis = 0> (so_far, next)
        sum = ReduceSum <keepdims = 0> ({summed})
        scalar = Squeeze(next)
        more = Greater(scalar, zero) }}> }}"""


def decode(summed, most):
    return model_of(DECODE.format(summed=summed), most=most, yes=True, follows=[0, 3, 0, 4, 2, 5], zero=0)


@pytest.mark.parametrize("summed", ["next", "longer"])
def test_a_loop_that_grows_a_tensor(summed):
    model = agrees(decode(summed, 6), *({"start": np.array([n])} for n in (1, 2, 5)))
    assert is_native(model) == (summed == "next")


def test_a_loop_that_reads_what_grows_has_no_limit():
    agrees(decode("longer", 300), {"start": np.array([1])}, {"start": np.array([5])})


LISTED = """m (float[t, 3] x) => (float[] y) {{
    shape = Shape(x)
    steps = Gather(shape, zero)
    first = SequenceConstruct(h0)
    final, items = Loop(steps, yes, h0, first) <
        body = b (int64 i, bool c, float[3] h, seq(float[3]) old) => (bool more, float[3] h1, seq(float[3]) new) {{
        row = Gather(x, i)
        h1 = Add(h, row)
        new = SequenceInsert(old, h1)
        more = Identity(c) }}>
    {reader} }}"""


@pytest.mark.parametrize(
    "reader",
    [
        "y = ConcatFromSequence <axis = 1, new_axis = 1> (items)",
        "y = ConcatFromSequence <axis = 0> (items)",
        "y = SequenceAt(items, minus)",
        "fewer = SequenceErase(items) y = ConcatFromSequence <axis = 0> (fewer)",
    ],
)
def test_a_loop_that_appends_to_a_list(reader):
    source = model_of(LISTED.format(reader=reader), zero=0, minus=-1, yes=True, h0=f32(1, 2, 3))
    source.graph.output[0].type.tensor_type.ClearField("shape")
    model = agrees(source, {"x": random(5, 3)}, {"x": random(1, 3)})
    assert is_native(model)


def test_a_length_from_data_in_a_loop():
    text = """m (float[b, 4] x) => (float[?, ?] y) {
        shape = Shape(x)
        rows = Gather(shape, zero)
        y = Loop(rows, yes) <body = b (int64 i, bool c) => (bool more, float[?] padded) {
            row = Gather(x, i)
            fired = Greater(row, limit)
            picked = Compress(row, fired)
            n = Shape(picked)
            room = Sub(four, n)
            fill = ConstantOfShape(room)
            padded = Concat <axis = 0> (picked, fill)
            more = Identity(c) }> }"""
    agrees(model_of(text, zero=0, yes=True, limit=f32(0), four=[4]), {"x": random(2, 4)}, {"x": random(3, 4)})


def test_a_model_that_specialises_is_saved_with_its_cases(tmp_path):
    source = model_of("m (float[a, b] x, int64[1] axes) => (float[?] y) { y = ReduceSum <keepdims = 0> (x, axes) }")
    model, x = gk.compile(source), random(2, 3)
    with pytest.raises(gk.GraphkilnError, match="run it on each case"):
        model.save(tmp_path / "m.kiln")
    model(x, [0]), model(x, [1])
    model.save(tmp_path / "m.kiln")
    for loaded in gk.load(tmp_path / "m.kiln"), pickle.loads(pickle.dumps(model)):
        for axis in 0, 1:
            assert_close(loaded(x, [axis]), x.sum(axis))
            assert loaded.stats.kernels_compiled == 0
        with pytest.raises(gk.GraphkilnError, match=r"saved for the cases \[0\], \[1\] of .* not for \[-1\]"):
            loaded(x, [-1])
