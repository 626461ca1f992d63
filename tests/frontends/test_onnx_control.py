"""If, Loop, Scan, functions and sequences, and models whose ranks or axes depend on their inputs."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import parser

import graphkiln as gk
from graphkiln import onnx_backend
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import HOST, assert_close, check, every_backend, f32, random


def model_of(text, opset=18):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>\n{text}')


def agree(text, *cases, device=HOST, opset=18):
    """The kernels with the interpreter, on the graph as it reads back from text, and both with onnxruntime."""
    model = model_of(text, opset)
    graph, options = from_text(to_text(import_model(model))), ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(model.SerializeToString(), options)
    cases = [dict(zip([x.name for x in model.graph.input], map(np.asarray, case), strict=True)) for case in cases]
    for actual, expected in zip(check(graph, *cases, device=device), session.run(None, cases[-1]), strict=True):
        assert_close(actual, expected)
    for feeds in cases[:-1]:
        for actual, expected in zip(gk.compile(graph).run(feeds).values(), session.run(None, feeds), strict=True):
            assert_close(actual, expected)
    return graph


BRANCHES = """
g (bool c, float[n, 4] x, int64[k] at) => (float[?, ?] y) <float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}> {
  y = If (c) <
    then_branch = a () => (float[?, ?] t) { rows = Gather (x, at)  t = MatMul (rows, w) },
    else_branch = b () => (float[?, ?] e) <int64[2] shape = {-1, 8}> { r = Reshape (x, shape)  e = Softmax (r) }>
}"""


@every_backend
def test_a_branch_that_is_not_taken_has_no_faults_and_no_guards(device):
    bad_index, odd_rows = (False, random(2, 4), [9]), (True, random(3, 4), [2, 0])
    agree(BRANCHES, bad_index, odd_rows, bad_index, device=device)


def test_the_branch_that_is_taken_has_both():
    model = gk.compile(model_of(BRANCHES))
    with pytest.raises(gk.GraphkilnError, match="'rows': index 9 is out of range"):
        model(True, random(2, 4), [9])
    with pytest.raises(gk.GraphkilnError, match="node 'r' needs"):
        model(False, random(3, 4), [0])


def test_the_instruments_see_only_the_branch_that_is_taken():
    model, feeds = gk.compile(model_of(BRANCHES)), {"c": True, "x": random(3, 4), "at": [1]}
    steps = model.profile(feeds, 0, 1).steps
    assert "matmul" in {step.op for step in steps} and not any(step.kernel.startswith("reduce") for step in steps)
    assert list(divergences(capture(call_of(model.session, feeds)), 1e-5)) == []
    for mode in ("values", "kernels"):
        with model.scope(mode=mode):
            assert model.run(feeds)["y"].shape == (1, 2)


@every_backend
def test_nested_branches_with_lengths_from_data(device):
    text = """
    g (bool c, float[n] x) => (float[?] y) <float zero = {0}, int64[1] flat = {-1}> {
      y = If (c) <
        then_branch = a () => (float[?] t) {
          total = ReduceSum <keepdims = 0> (x)
          up = Greater (total, zero)
          t = If (up) <
            then_branch = aa () => (float[?] u) { at = NonZero (x)  f = Reshape (at, flat)  u = Gather (x, f) },
            else_branch = ab () => (float[?] v) { v = Concat <axis = 0> (x, x) }>
        },
        else_branch = b () => (float[?] e) { e = Identity (x) }>
    }"""
    agree(text, (True, f32(0, 2, 0, 3)), (False, f32(0, 2, 0)), (True, f32(-1, 0)), (True, f32(1, 0)), device=device)


def test_a_condition_on_lengths_costs_no_segment():
    text = """
    g (float[n] x) => (float[?] y) <int64 three = {3}, int64[1] crop = {3}, int64[2] pads = {-3, 0}> {
      size = Size (x)
      long = Greater (size, three)
      y = If (long) <then_branch = a () => (float[?] t) { p = Pad (x, pads)  t = Exp (p) },
                     else_branch = b () => (float[?] e) { e = Neg (x) }>
    }"""
    assert not agree(text, [random(1)], [random(7)], [random(3)]).lengths


WHILE = """
g (int64 most, bool go, float[n] x) => (float[n] y, float[?, n] rows) <float limit = {100}> {
  y, rows = Loop (most, go, x) <body = b (int64 i, bool c, float[n] v) => (bool again, float[n] w, float[n] row) {
    w = Add (v, v)
    peak = ReduceMax <keepdims = 0> (w)
    again = Less (peak, limit)
    row = Neg (v)
  }>
}"""


@every_backend
def test_a_loop_ends_on_its_condition_or_its_count(device):
    x = f32(1, 3)
    graph = agree(WHILE, (2**63 - 1, True, x), (2, True, x), (9, True, f32(500, 1, 2)), device=device)
    for most, go in ((0, True), (-1, True), (5, False)):
        y, rows = check(graph, {"most": np.array(most), "go": np.array(go), "x": x}, device=device)
        assert (y.tolist(), rows.shape) == ([1, 3], (0, 2))


@every_backend
def test_loops_and_branches_nest(device):
    """Each number's steps under the Collatz map."""
    text = """
    g (int64[n] x) => (int64[n] counts) <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3}> {
      counts = Scan <num_scan_inputs = 1, body = s (int64 start) => (int64 count) {
        go = Greater (start, one)
        last, count = Loop (, go, start, zero) <
            body = b (int64 i, bool c, int64 v, int64 k) => (bool again, int64 w, int64 more) {
          rest = Mod (v, two)
          even = Equal (rest, zero)
          w = If (even) <then_branch = h () => (int64 half) { half = Div (v, two) },
                         else_branch = t () => (int64 up) { thrice = Mul (v, three)  up = Add (thrice, one) }>
          again = Greater (w, one)
          more = Add (k, one)
        }>
      }> (x)
    }""".replace("Loop (,", 'Loop ("",')
    assert gk.compile(agree(text, [[6, 1, 7]], device=device))([27]).tolist() == [111]


def test_a_slice_may_move_with_the_loop():
    text = """
    g (int64 count, float[n] x) => (float[?, 2] rows) <int64[1] two = {2}, int64[1] axes = {0}, bool yes = {1}> {
      rows = Loop (count, yes) <body = b (int64 i, bool c) => (bool again, float[2] row) {
        again = Identity (c)
        u = Unsqueeze (i, axes)
        start = Mul (u, two)
        end = Add (start, two)
        row = Slice (x, start, end)
      }>
    }"""
    agree(text, (3, random(7)), (1, random(2)))


WINDOWS = """
g (float[n] x, float[m] width) => (float[?, ?] rows) <int64 count = {3}, int64[1] three = {3}, int64[1] axes = {0}> {
  rows = Loop (count, "") <body = b (int64 i, bool c) => (bool again, float[?] row) {
    again = Identity (c)
    start = Unsqueeze (i, axes)
    length = Shape (width)
    back = Sub (start, three)
    end = %s
    row = Slice (x, start, end)
  }>
}"""


def test_a_slice_that_moves_may_count_its_end_from_the_back():
    model, x = gk.compile(model_of(WINDOWS % "Identity (back)")), random(7)
    assert_close(model(x, x), np.stack([x[0:-3], x[1:-2], x[2:-1]]))


def test_a_slice_that_moves_is_refused_if_only_a_run_shows_that_it_counts_from_the_back():
    model, x = gk.compile(model_of(WINDOWS % "Add (back, length)")), random(7)
    assert_close(model(x, x[:5]), np.stack([x[0:2], x[1:3], x[2:4]]))
    with pytest.raises(gk.GraphkilnError, match="its length is -2; the inputs have m = 1"):
        model(x, x[:1])


GROWING = """
g (float[2] x, int64 count) => (float[?] y, float[?, ?] all) <int64 three = {3}, bool yes = {1}> {
  none = SequenceEmpty ()
  y, list = Loop (%s, yes, x, none) <
      body = b (int64 i, bool c, float[?] v, seq(float[?]) s) => (bool again, float[?] w, seq(float[?]) t) {
    again = Identity (c)
    w = Concat <axis = 0> (v, v)
    t = SequenceInsert (s, x)
  }>
  all = ConcatFromSequence <axis = 0, new_axis = 1> (list)
}"""


def test_a_loop_that_changes_shapes_is_unrolled_for_each_count():
    agree(GROWING % "three", (random(2), 0))
    model, x = gk.compile(model_of(GROWING % "count")), random(2)
    for count in 3, 1:
        doubled, listed = model(x, count)
        assert (doubled.tolist(), listed.tolist()) == (x.tolist() * 2**count, [x.tolist()] * count)


def test_scan_follows_its_axes_and_directions():
    text = """
    g (float[2] h, float[2, n] x, float[n, 2] z) => (float[2] last, float[2, n] ys) {
      last, ys = Scan <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
                       scan_output_axes = [-1], scan_output_directions = [1],
                       body = b (float[2] s, float[2] a, float[2] c) => (float[2] t, float[2] y) {
        m = Mul (s, a)  t = Add (m, c)  y = Tanh (t)
      }> (h, x, z)
    }"""
    agree(text, (random(2), random(2, 5), random(5, 2)))


def test_each_iteration_draws_its_own_random_numbers():
    text = """
    g (float[n, 1] x) => (float[n, 1] y) {
      y = Scan <num_scan_inputs = 1, body = b (float[1] a) => (float[1] r) { r = RandomUniformLike (a) }> (x)
    }"""
    assert len(np.unique(gk.compile(model_of(text))(random(50, 1)))) == 50


def test_sequences_are_resolved_at_import():
    text = """
    g (float[n, 5] x) => (float[?, ?] y, int64 count) <int64 two = {2}, int64 first = {0}> {
      parts = SplitToSequence <axis = 1> (x, two)
      head = SequenceAt (parts, first)
      rest = SequenceErase (parts, first)
      turned = SequenceInsert (rest, head)
      y = ConcatFromSequence <axis = 1> (turned)
      count = SequenceLength (turned)
      pair = SequenceConstruct (x, x)
    }"""
    agree(text, [random(3, 5)])


FUNCTIONS = """
g (float[n] x) => (float[n] y) { a = my.Twice <slope = 0.5> (x)  y = my.Twice (a) }
<domain: "my", opset_import: ["": 18, "my": 1]>
Twice <slope: float = %s> (v) => (w) { u = my.Leak <by: float = @slope> (v)  w = my.Leak <by: float = @slope> (u) }
<domain: "my", opset_import: ["": 18]>
Leak <by> (v) => (w) { w = LeakyRelu <alpha: float = @by> (v) }"""


def test_local_functions_take_attributes_and_are_part_of_the_cache_key():
    assert [gk.compile(model_of(FUNCTIONS % slope))([-16, 1]).tolist() for slope in (0.5, 2.0)] == [[-1, 1], [-16, 1]]


def test_axes_that_are_inputs_compile_once_for_each_value():
    text = "g (float[a, b] x, int64[k] axes) => (float[?] y) { y = ReduceSum <keepdims = 0> (x, axes) }"
    model = gk.compile(model_of(text))
    with pytest.raises(gk.GraphkilnError, match="run it first"):
        _ = model.outputs
    for shape, axes in [((2, 3), [0]), ((2, 3), [0, 1]), ((4, 5), [-1]), ((7, 1), [0])]:
        assert_close(model(x := random(*shape), axes), np.asarray(x.sum(tuple(axes))))
    assert (len(model.session.programs.compiled), str(model.outputs[0])) == (3, "y: float32[b]")
    with pytest.raises(gk.GraphkilnError, match="axis 5 is out of range"):
        model(x, [5])
    model.close()
    with pytest.raises(gk.GraphkilnError, match="closed"):
        model(x, [0])


def test_sizes_and_steps_that_are_inputs_do_not_specialise():
    text = 'g (float[n] x, int64[1] a, int64[1] b, int64[1] s) => (float[?] y) { y = Slice (x, a, b, "", s) }'
    bounds = [(0, 9, 2), (-1, -(2**63), -2), (-99, 2**63 - 1, 1), (99, 1, -1), (3, 3, 1), (1, 4, -1)]
    agree(text, *((random(5), [a], [b], [s]) for a, b, s in bounds))


def test_ranks_specialise():
    text = """
    g (float[n, m] x) => (float[] y) <int64[1] last = {1}> {
      width = Shape <start = 1> (x)
      single = Equal (width, last)
      y = If (single) <then_branch = a () => (float[] t) { t = Squeeze (x, last) },
                       else_branch = b () => (float[] e) { e = Identity (x) }>
    }"""
    model = gk.compile(model_of(text))
    assert [model(random(*shape)).shape for shape in [(3, 1), (3, 2), (4, 5), (2, 1)]] == [(3,), (3, 2), (4, 5), (2,)]
    assert len(model.session.programs.compiled) == 2
    unranked = gk.compile(model_of("g (float[] x) => (float[] y) { y = Neg (x) }"))
    assert [unranked(x).tolist() for x in (1.0, [1.0], [[1.0, 2.0]])] == [-1, [-1], [[-1, -2]]]


def test_an_axis_is_never_taken_from_data():
    text = "g (float[3] x) => (float[] y) { a = ArgMax (x)  y = Unsqueeze (x, a) }"
    with pytest.raises(gk.GraphkilnError, match="'a' must be constant, but it depends on data"):
        gk.compile(model_of(text))


def test_the_backend_interface():
    model, x = model_of("g (float[n] x) => (float[n] y) { y = Neg (x) }"), f32(1, 2)
    assert issubclass(onnx_backend.Backend, onnx.backend.base.Backend)
    prepared = onnx_backend.prepare(model, threads=1, rtol=0.1)
    assert [prepared.run(inputs)["y"].tolist() for inputs in (x, [x], {"x": x})] == [[-1, -2]] * 3
    assert onnx_backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["c"]), [x, x])[0].tolist() == [2, 4]
    assert [onnx_backend.supports_device(name) for name in ("CPU", "TPU")] == [True, False]
    odd = model_of("g (float[n] x) => (float[n] y) { y = my.Odd (x) }")
    assert [onnx_backend.is_compatible(each) for each in (model, odd)] == [True, False]
