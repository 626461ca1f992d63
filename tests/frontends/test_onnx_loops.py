"""Loops whose shapes change, sequences of any length, and ranks that data decides."""

import io
import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import graphkiln as gk
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.instruments.calls import call_of
from graphkiln.instruments.capture import capture
from graphkiln.instruments.checking import divergences
from graphkiln.ir.graph import carried_lengths
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from graphkiln.runtime.cpu.frame import Frame
from tests.frontends.test_onnx_control import agree, model_of
from tests.support import SIMULATOR, assert_close, compile_for, every_backend, f32, random

CONSTANTS = """<bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 minus = {-1},
  int64[1] first = {0}, int64[1] second = {1}, int64[1] flat = {-1}, float nought = {0}>"""


def text_of(signature, nodes):
    return f"g {signature} {CONSTANTS} {{ {nodes} }}"


def reference(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options)


def interpreted(text, *cases):
    """Like `agree`, but nothing is compiled."""
    model = model_of(text)
    graph, session = from_text(to_text(import_model(model))), reference(model)
    for case in cases:
        feeds = dict(zip([x.name for x in model.graph.input], map(np.asarray, case), strict=True))
        for actual, expected in zip(interpret(graph, feeds).values(), session.run(None, feeds), strict=True):
            assert_close(actual, expected)
    return graph


def loops_of(graph):
    return [node for node in graph.nodes if node.op is Op.LOOP]


GROWING = text_of(
    "(float[2, n] x, int64 count, float limit) => (float[2, ?] y, float[?] peaks)",
    """y, peaks = Loop (count, yes, x) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w, float peak) {
      sums = ReduceSum (v, second)
      roots = Sqrt (sums)
      w = Concat <axis = 1> (v, roots)
      peak = ReduceMax <keepdims = 0> (roots)
      again = Less (peak, limit)
    }>""",
)


@every_backend
def test_a_carried_value_grows_until_data_stops_it(device):
    x = abs(random(2, 3))
    cases = [
        (x, 3, np.float32(99)),
        (x[:, :1], 2**63 - 1, np.float32(40)),
        (x, 1, np.float32(0)),
        (x, 5, np.float32(9)),
    ]
    (loop,) = loops_of(agree(GROWING, *cases, device=device))
    assert len(carried_lengths(loop)) == 2


def test_one_program_serves_every_count_and_can_be_saved(tmp_path):
    model, x = gk.compile(model_of(GROWING)), abs(random(2, 3))
    model.save(tmp_path / "growing.kiln")
    for each in model, gk.compile(tmp_path / "growing.kiln"):
        for count in 0, 2000, 1, 0:
            y, peaks = each(x, count, np.inf)
            assert (y.shape, peaks.shape) == ((2, 3 + count), (count,))
            assert_close(y[:, :3], x)
    assert len(model.session.programs.compiled) == 1


@pytest.mark.parametrize("count", [0, 4])
def test_the_instruments_work_on_a_loop_that_changes_shapes(count):
    model = gk.compile(model_of(GROWING))
    feeds = {"x": abs(random(2, 3)), "count": count, "limit": 99.0}
    assert model.profile(feeds, 0, 1).steps
    assert list(divergences(capture(call_of(model.session, feeds)), 1e-5)) == []
    for mode in ("values", "kernels"):
        with model.scope(mode=mode):
            assert model.run(feeds)["y"].shape == (2, 3 + count)


def test_rows_of_unknown_number_leave_the_loop_in_native_code():
    text = text_of(
        "(float[n] x, int64 most, int64 stop) => (float[n] y, float[?, n] rows, int64[?] numbers)",
        """y, rows, numbers = Loop (most, yes, x) <
            body = b (int64 i, bool c, float[n] v) => (bool again, float[n] w, float[n] row, int64 number) {
          w = Add (v, x)  row = Neg (v)  number = Identity (i)  again = Less (i, stop)
        }>""",
    )
    counts = (2**63 - 1, 0), (999, 63), (999, 64), (64, 999), (65, 999), (192, 191), (999, 500)
    inner, outer = loops_of(agree(text, *((f32(1, 2), most, stop) for most, stop in counts)))
    assert not carried_lengths(inner) and carried_lengths(outer)


def test_a_run_that_fails_or_is_interrupted_in_a_loop_commits_no_state(monkeypatch):
    text = text_of(
        "(float[n] past, int64[k] at) => (float[?] y, float[?] present)",
        """size = Size (at)
        unit = Constant <value = float[1] {1}> ()
        present = Concat <axis = 0> (past, unit)
        y = Loop (size, yes, present) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w) {
          list = Unsqueeze (i, first)  place = Gather (at, list)  item = Gather (v, place)
          w = Concat <axis = 0> (v, item)  again = Identity (c)
        }>""",
    )
    model, run = gk.compile(model_of(text), state={"past": "present"}), Frame.run
    assert len(model([0, 1])) == 3
    with pytest.raises(gk.GraphkilnError, match="index 4 is out of range"):
        model([0, 1, 4])
    calls = iter(range(4))

    def interrupted(frame, start, stop):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        run(frame, start, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Frame, "run", interrupted)
        model([0] * 9)
    assert model([0, 1, 3]).tolist() == [1] * 5


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (r"(final\(.*lengths=\[2, )\w+", r"\g<1>n", "not float32"),
        (r"(loop\(.*finals=\[)\w+", r"\1n", "final lengths|given twice"),
        (r"(loop\(.*lengths=\[)\w+", r"\1n", "must keep the type"),
    ],
)
def test_a_file_cannot_lie_about_carried_lengths(old, new, complaint):
    text, changes = re.subn(old, new, to_text(import_model(model_of(GROWING))))
    assert changes == 1
    with pytest.raises(gk.GraphkilnError, match=complaint):
        from_text(text)


def test_a_value_grows_across_the_gpu_and_its_fallback():
    """The GPU has no product of float64."""
    text = text_of(
        "(double[n, 2] x, double[2, 2] w, int64 count) => (double[?, 2] y)",
        """y = Loop (count, yes, x) <body = b (int64 i, bool c, double[] v) => (bool again, double[] u) {
          p = MatMul (v, w)  u = Concat <axis = 0> (v, p)  again = Identity (c)
        }>""",
    )
    model, x, w = compile_for(SIMULATOR, import_model(model_of(text))), np.eye(2), np.arange(4.0).reshape(2, 2)
    assert model.session.executable.plan.launches(on_gpu=False)
    for count in 1, 0, 5:
        feeds = {"x": x, "w": w, "count": np.array(count)}
        assert_close(model.run(feeds)["y"], reference(model_of(text)).run(None, feeds)[0])


SIEVE = text_of(
    "(int64[n] x) => (int64[?] primes)",
    """size = Size (x)
    go = Greater (size, zero)
    none = Slice (x, first, first)
    rest, primes = Loop ("", go, x, none) <
        body = b (int64 i, bool c, int64[] v, int64[] found) => (bool again, int64[] w, int64[] more) {
      prime = Slice (v, first, second)
      remainders = Mod (v, prime)
      keep = Greater (remainders, zero)
      w = Compress (v, keep)
      more = Concat <axis = 0> (found, prime)
      left = Size (w)
      again = Greater (left, zero)
    }>""",
)


def test_a_carried_value_shrinks_by_data():
    agree(SIEVE, [np.arange(2, 30)], [np.arange(0)], [np.arange(2, 12)])


def test_an_inner_loop_has_a_count_and_scan_outputs_of_its_own():
    text = text_of(
        "(int64[n] counts, float[2] x) => (float[?, 2] y)",
        """size = Size (counts)
        start = Unsqueeze (x, first)
        y = Loop (size, yes, start) <body = outer (int64 i, bool c, float[] v) => (bool again, float[] w) {
          count = Gather (counts, i)
          last = Gather (v, minus)
          end, rows = Loop (count, yes, last) <
              body = inner (int64 j, bool d, float[2] h) => (bool on, float[2] k, float[2] row) {
            k = Add (h, x)  row = Neg (k)  on = Identity (d)
          }>
          w = Concat <axis = 0> (v, rows)
          again = Identity (c)
        }>""",
    )
    agree(text, ([2, 0, 3], random(2)), ([0], random(2)), ([0, 1, 0, 4], random(2)))


def test_a_branch_in_a_loop_runs_only_when_it_is_taken():
    text = text_of(
        "(int64[n] at, float[m] x) => (float[?] y)",
        """size = Size (at)
        y = Loop (size, yes, x) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w) {
          place = Gather (at, i)
          have = Size (v)
          inside = Less (place, have)
          w = If (inside) <
            then_branch = t () => (float[] longer) {
              list = Unsqueeze (place, first)  item = Gather (v, list)  longer = Concat <axis = 0> (item, v)
            },
            else_branch = e () => (float[] same) { same = Neg (v) }>
          again = Identity (c)
        }>""",
    )
    agree(text, ([1, 9, 2, 3, 7], random(2)), ([5], random(1)))


def test_a_loop_in_a_branch_that_is_not_taken_does_not_run():
    text = text_of(
        "(bool go, int64 count, float[n] x) => (float[?] y)",
        """y = If (go) <
          then_branch = t () => (float[] long) {
            long = Loop (count, yes, x) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w) {
              w = Concat <axis = 0> (v, v)  again = Identity (c)
            }>
          },
          else_branch = e () => (float[] same) { same = Neg (x) }>""",
    )
    agree(text, (True, 3, random(2)), (False, 99, random(2)), (True, 0, random(3)))


CHUNKS = text_of(
    "(int64 count, float[2, n] x) => (float[2, ?] y)",
    """none = Slice (x, first, first, second)
    y = Loop (count, yes, none) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w) {
      place = Unsqueeze (i, first)
      start = Mul (place, two)
      end = Add (start, two)
      chunk = Slice (x, start, end, second)
      soft = Softmax (chunk)
      w = Concat <axis = 1> (v, soft)
      again = Identity (c)
    }>""",
)


def test_a_slice_that_moves_is_clamped():
    agree(CHUNKS, (0, random(2, 3)), (3, random(2, 5)))


def test_a_slice_that_is_sure_to_stay_inside_measures_nothing():
    text = text_of(
        "(float[n] x) => (float[n, 1] y)",
        """size = Size (x)
        y = Loop (size, yes) <body = b (int64 i, bool c) => (bool again, float[1] row) {
          start = Unsqueeze (i, first)  end = Add (start, one)  row = Slice (x, start, end)  again = Identity (c)
        }>""",
    )
    assert not interpreted(text, [random(4)]).lengths


def test_a_carried_value_that_never_changes_is_a_constant():
    text = text_of(
        "(float[1, 2] x, int64 count) => (float[1, 2] y, float[2, 2] same)",
        """weights = Constant <value = float[2, 2] {0.5, -1, 2, 0.25}> ()
        y, same, axes = Loop (count, yes, x, weights, first) <
            body = b (int64 i, bool c, float[] h, float[] u, int64[] a) => (bool d, float[] k, float[] v, int64[] z) {
          p = MatMul (h, u)  k = Tanh (p)
          wide = Unsqueeze (u, a)  assigned = Add (wide, nought)  v = Squeeze (assigned, a)
          z = Identity (a)  d = Identity (c)
        }>""",
    )
    graph = interpreted(text, (random(1, 2), 3), (random(1, 2), 0))
    assert [node.shape for node in graph.nodes if node.op is Op.CARRIED] == [(), (1, 2)]
    assert [node.args[1].op for node in graph.nodes if node.op is Op.MATMUL] == [Op.CONSTANT]


def test_a_value_that_changes_only_once_another_has_is_carried():
    text = text_of(
        "(float[n] x, int64 count) => (float[?] y, int64 total)",
        """k, total, a, y = Loop (count, yes, zero, zero, x, x) <
            body = b (int64 i, bool c, int64 k0, int64 t0, float[] a0, float[] b0)
                  => (bool d, int64 k1, int64 t1, float[] a1, float[] b1) {
          k1 = Add (k0, one)  t1 = Add (t0, k0)  a1 = Concat <axis = 0> (b0, a0)  b1 = Identity (a0)  d = Identity (c)
        }>""",
    )
    agree(text, (random(2), 0), (random(2), 1), (random(1), 6))


RANKS = text_of(
    "(int64 count) => (int64[] y, int64[] rows)",
    """k, rows = Loop (count, yes, two) <body = b (int64 i, bool c, int64[] v) => (bool d, int64[] w, int64 row) {
      w = Add (v, second)  row = Mul (i, i)  d = Identity (c)
    }>
    y = Reshape (k, flat)""",
)


def test_the_first_iteration_may_change_a_rank():
    graph = interpreted(RANKS, [1], [2], [70])
    assert [x.tolist() for x in interpret(graph, {"count": 0}).values()] == [[2], []]
    with pytest.raises(gk.GraphkilnError, match="still changes its rank"):
        import_model(model_of(RANKS.replace("Add (v, second)", "Unsqueeze (v, first)")))


STACK = text_of(
    "(float[2, n] x, int64[k] sizes, int64 count) => (float[2, ?] y, int64 length)",
    """parts = SplitToSequence <axis = 1> (x, sizes)
    list = Loop (count, yes, parts) <body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) t) {
      item = SequenceAt (s, i)
      last = SequenceAt (s, minus)
      both = Concat <axis = 1> (item, last)
      fewer = SequenceErase (s, i)
      more = SequenceInsert (fewer, both, zero)
      t = SequenceInsert (more, item)
      again = Identity (c)
    }>
    y = ConcatFromSequence <axis = 1> (list)
    length = SequenceLength (list)""",
)


def test_a_carried_sequence_is_read_and_changed_anywhere():
    agree(STACK, (random(2, 6), [1, 3, 2], 0), (random(2, 2), [2], 4), (random(2, 6), [1, 0, 3, 2], 3))
    with pytest.raises(gk.GraphkilnError, match="needs parts that add up to its input"):
        interpret(import_model(model_of(STACK)), {"x": random(2, 6), "sizes": [1, 3], "count": 0})


def test_a_sequence_that_starts_empty_may_be_read_while_it_grows():
    text = text_of(
        "(float[n] x, int64 count) => (float[?, n] y)",
        """none = SequenceEmpty ()
        list = Loop (count, yes, none) <body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) t) {
          u = SequenceInsert (s, x)
          all = ConcatFromSequence <axis = 0, new_axis = 1> (u)
          total = ReduceSum <keepdims = 0> (all, first)
          t = SequenceInsert (s, total)
          again = Identity (c)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (list)""",
    )
    interpreted(text, (random(3), 1), (random(2), 5))


@pytest.mark.parametrize("split", ["", ", one", ", two"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_split_into_any_number_of_parts_has_one_graph(split, keepdims):
    text = text_of(
        "(float[2, n, 3] x, int64 at) => (float[] y, float[] z)",
        f"""parts = SplitToSequence <axis = 1, keepdims = {int(keepdims or bool(split))}> (x{split})
        y = SequenceAt (parts, at)
        rest = SequenceErase (parts, at)
        z = ConcatFromSequence <axis = 1> (rest)""",
    )
    interpreted(text, (random(2, 5, 3), -1), (random(2, 4, 3), 0), (random(2, 7, 3), 1))


def test_each_token_is_repeated_by_its_duration():
    text = text_of(
        "(float[t, 1] x, int64[t] durations) => (float[?, 1] y)",
        """shape = Shape (durations)
        size = Size (durations)
        ones = ConstantOfShape <value = int64[1] {1}> (shape)
        rows = SplitToSequence (x, ones)
        counts = SplitToSequence (durations, ones)
        none = SequenceEmpty ()
        list = Loop (size, yes, none) <body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) u) {
          row = SequenceAt (rows, i)
          times = SequenceAt (counts, i)
          target = Concat <axis = 0> (times, second)
          copies = Expand (row, target)
          u = SequenceInsert (s, copies)
          again = Identity (c)
        }>
        y = ConcatFromSequence <axis = 0> (list)""",
    )
    interpreted(text, (random(80, 1), np.arange(80) % 4 + 1))


PICKED = text_of(
    "(float[n] x) => (float[] y)",
    "good = Greater (x, nought)  kept = Compress (x, good)  s = Squeeze (kept)  %s",
)


@pytest.mark.parametrize(
    "rest",
    [
        "e = Exp (s)  y = Reshape (e, flat)",
        "t = Shape (s)  k = Size (t)  f = Cast <to = 1> (k)  y = Mul (x, f)",
    ],
)
def test_a_squeeze_meets_a_1_that_comes_from_data(rest):
    agree(PICKED % rest, [f32(1, -1, 2)], [f32(-1, 3)], [f32(-1, -2)])


def test_data_cannot_decide_the_rank_of_an_output():
    graph = interpreted(PICKED % "y = Neg (s)", [f32(1, -1, 2)])
    with pytest.raises(gk.GraphkilnError, match="one rank to an output"):
        interpret(graph, {"x": f32(1, -1)})


def test_the_shape_of_a_value_whose_rank_data_decides_may_be_an_output():
    interpreted(PICKED % "t = Shape (s)  y = Cast <to = 1> (t)", [f32(1, -1, 2)], [f32(1, -1)])
    text = (PICKED % "y = Shape (s)").replace("(float[] y)", "(int64[] y)")
    interpreted(text, [f32(1, -1, 2)], [f32(1, -1)], [f32(-1, -2)])


def test_an_error_names_the_nodes_that_computed_its_lengths_and_no_others():
    nodes = """up = Greater (x, nought)  ups = Compress (x, up)  down = Less (x, nought)  downs = Compress (x, down)
        level = Equal (x, nought)  levels = Compress (x, level)
        total = ReduceSum (levels)  scaled = Mul (downs, total)  y = MatMul (ups, scaled)"""
    model = gk.compile(model_of(text_of("(float[n] x) => (float[] y)", nodes)))
    with pytest.raises(gk.GraphkilnError) as raised:
        model(f32(1, 2, -1, -2, -3, 0))
    assert sorted(re.findall(r"'(\w+)' has computed a length of (\d)", str(raised.value))) == [
        ("downs", "3"),
        ("ups", "2"),
    ]


@pytest.mark.parametrize(
    ("lengths", "need"),
    [((1, 2, 2), "states to keep their lengths, but 1 becomes 2"), ((2, 2, 3), "inputs of one length, not 2 and 3")],
)
def test_a_scan_says_what_it_needs(lengths, need):
    text = text_of(
        "(float[n] x, float[t, 2] a, float[u] b) => (float[] y)",
        """y = Scan <num_scan_inputs = 2, body = b (float[] v, float[] p, float q) => (float[] w) {
          r = Mul (p, q)  w = Add (v, r)
        }> (x, a, b)""",
    )
    n, t, u = lengths
    with pytest.raises(gk.GraphkilnError, match=need):
        interpret(import_model(model_of(text)), {"x": random(n), "a": random(t, 2), "b": random(u)})


def test_a_carried_value_keeps_its_rank_through_the_if_that_pytorch_writes_for_a_squeeze():
    text = text_of(
        "(float[2, n] x, float[2] start, int64 count) => (float[2] y)",
        """all, y = Loop (count, yes, x, start) <
            body = b (int64 i, bool c, float[] v, float[] h) => (bool again, float[] w, float[] k) {
          far = Constant <value = int64[1] {9999}> ()
          last = Slice (v, flat, far, second)
          width = Shape <start = 1> (last)
          single = Equal (width, second)
          s = If (single) <then_branch = t () => (float[] less) { less = Squeeze (last, second) },
                           else_branch = e () => (float[] same) { same = Identity (last) }>
          k = Add (s, h)
          more = Cos (last)
          w = Concat <axis = 1> (v, more)
          again = Identity (c)
        }>""",
    )
    interpreted(text, (random(2, 1), random(2), 4), (random(2, 3), random(2), 0))


def test_a_squeeze_meets_a_1_in_an_input(tmp_path):
    model = gk.compile(model_of("g (float[a, 1, b] x) => (float[] y) { y = Squeeze (x) }"))
    model.save(tmp_path / "usual.kiln")
    assert str(model.outputs[0]) == str(gk.compile(tmp_path / "usual.kiln").outputs[0]) == "y: float32[a, b]"
    for shape in (2, 1, 3), (1, 1, 3), (1, 1, 1), (4, 1, 5):
        assert_close(model(x := random(*shape)), x.squeeze())
    assert len(model.session.programs.compiled) == 3


class Decoder(torch.nn.Module):
    """A beam search over one layer of attention, whose keys and values grow and are reordered."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 24), torch.nn.Linear(8, 11)

    def forward(self, tokens, steps: int):
        beams = tokens.size(0)
        keys, values, scores = torch.zeros(beams, 0, 8), torch.zeros(beams, 0, 8), torch.zeros(beams)
        while tokens.size(1) < steps and bool(scores.max() > -200.0):
            q, k, v = self.qkv(self.embed(tokens[:, -1:])).split(8, -1)
            keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
            mixed = torch.softmax(q @ keys.transpose(1, 2), -1) @ values
            totals = scores.unsqueeze(1) + torch.log_softmax(self.head(mixed + q).squeeze(1), -1)
            scores, best = totals.reshape(-1).topk(beams)
            parent = torch.div(best, 11, rounding_mode="floor")
            keys, values = keys[parent], values[parent]
            tokens = torch.cat([tokens[parent], (best % 11).unsqueeze(1)], 1)
        return tokens, scores


@pytest.mark.filterwarnings("ignore")
def test_a_beam_search_that_pytorch_scripted():
    torch.manual_seed(0)
    file, start = io.BytesIO(), torch.tensor([[1], [4], [7]])
    torch.onnx.export(torch.jit.script(Decoder()), (start, 5), file, input_names=["tokens", "steps"], dynamo=False)
    proto = onnx.load_from_string(file.getvalue())
    model, session = gk.compile(proto), reference(proto)
    for steps in 1, 6, 90:
        feeds = {"tokens": start.numpy(), "steps": np.array(steps)}
        for actual, expected in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            assert_close(actual, expected)
