"""Which inputs `state=` binds, and the shapes that they start with. The reference feeds them back by hand."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.compiler.stateful.pairs import pairs_by_names
from graphkiln.ir.plan.options import AUTO_OF_FORMAT_2
from tests.support import assert_close, by_hand, parsed, random


@pytest.mark.parametrize(
    ("inputs", "outputs", "bound"),
    [
        ("cache_in audio_in", "audio_out cache_out", "cache_in"),
        ("audio_in cache_in rate", "audio_out cache_out level", "cache_in"),
        ("h_in a_in", "h_out a_out", "h_in"),
        ("a_in h_in", "h_out a_out", "h_in"),
        ("a b", "y b_out", "b"),
        ("frame z", "next_frame z_next", "z"),
        ("src r1i r2i", "fgr r1o r2o", "r1i r2i"),
        ("chunk att_cache", "output r_att_cache", "att_cache"),
        (
            "x cache_last_time cache_last_channel_len",
            "y cache_last_time_next cache_last_channel_next_len",
            "cache_last_time cache_last_channel_len",
        ),
    ],
)  # fmt: skip
def test_names_tell_the_state_in_any_order(inputs, outputs, bound):
    for step in (1, -1):
        assert set(pairs_by_names(inputs.split()[::step], outputs.split(), "auto")) == set(bound.split())


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("a_in b_in", "a_out b_out"),
        ("x a_in b_in", "y a_out b_out"),
        ("x a_in cache_in", "y a_out cache_out"),
        ("audio_in a", "audio_out b"),
        ("hidden_in cache_in", "hidden_out cache_out"),
        ("x cache", "y cache_out new_cache"),
    ],
)
def test_names_that_cannot_tell_are_listed(inputs, outputs):
    with pytest.raises(gk.GraphkilnError, match=r"cannot tell by their names which of these are state: \{'\w+': '"):
        pairs_by_names(inputs.split(), outputs.split(), "auto")


def test_a_file_of_format_2_binds_what_it_did():
    assert list(pairs_by_names(["x", "a_in", "b_in"], ["y", "a_out", "b_out"], AUTO_OF_FORMAT_2)) == ["a_in", "b_in"]
    assert list(pairs_by_names(["a_in", "b_in"], ["a_out", "b_out"], AUTO_OF_FORMAT_2)) == ["b_in"]


def agree(proto, pairs, start, steps, tmp_path):
    model = gk.compile(proto, state=pairs)
    model.save(tmp_path / "m.kiln")
    for each in model, gk.load(tmp_path / "m.kiln"):
        for feeds, expected in zip(steps, by_hand(proto, pairs, start, steps), strict=True):
            assert_close(each.run(feeds)["y"], expected["y"], atol=1e-4)


def test_a_cache_that_an_input_trims_starts_empty(tmp_path):
    proto = parsed("""m (float[t, 3] x, int64[1] size, float[past, 3] cache) => (float[] y, float[] rest)
        <int64[1] zero = {0}, int64[1] end = {99999}> {
        all = Concat <axis = 0> (cache, x)
        y = ReduceMean(all, zero)
        length = Shape <end = 1> (all)
        excess = Sub(length, size)
        start = Max(excess, zero)
        rest = Slice(all, start, end, zero) }""")
    steps = [{"x": random(n, 3), "size": np.array([size])} for n, size in ((2, 5), (4, 5), (1, 2), (3, 9))]
    agree(proto, {"cache": "rest"}, {"cache": np.zeros((0, 3), "f")}, steps, tmp_path)


def test_states_that_start_as_ones_and_share_the_names_of_the_image(tmp_path):
    """As in video matting. Each state is expanded to a size of its own."""
    proto = parsed("""m (float[n, 2, h, w] x, float[n, c, h, w] a, float[n, c, h, w] b)
        => (float[] y, float[] a1, float[] b1) {
        half = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        size = Shape(half)
        wide = Expand(a, size)
        a1 = Add(wide, half)
        both = Concat <axis = 1> (a1, a1)
        small = AveragePool <kernel_shape = [2, 2]> (both)
        small_size = Shape(small)
        deep = Expand(b, small_size)
        b1 = Add(deep, small)
        y = Neg(b1) }""")  # fmt: skip
    start = dict.fromkeys("ab", np.zeros((1, 1, 1, 1), "f"))
    agree(proto, {"a": "a1", "b": "b1"}, start, [{"x": random(2, 2, 8, 6, seed=n)} for n in range(3)], tmp_path)


def test_states_with_one_name_for_lengths_that_grow_apart(tmp_path):
    proto = parsed("""m (float[n] x, float[m] a, float[m] b) => (float[] y, float[] a1, float[] b1) {
        a1 = Concat <axis = 0> (a, x)
        b1 = Concat <axis = 0> (x, b, x)
        y = Concat <axis = 0> (a1, b1) }""")
    start = dict.fromkeys("ab", np.zeros(0, "f"))
    agree(proto, {"a": "a1", "b": "b1"}, start, [{"x": random(n)} for n in (2, 3, 1)], tmp_path)


def test_a_length_that_nothing_decides_is_not_guessed():
    proto = parsed("""m (float[t] x, float[window] past) => (float[] y, float[] present) <int64[1] end = {99999}> {
        y = Concat <axis = 0> (past, x)
        start = Shape(x)
        size = Shape(past)
        stop = Add(start, size)
        present = Slice(y, start, stop) }""")
    with pytest.raises(gk.GraphkilnError, match="nothing in the model says how long axis 0 of 'past' is at first"):
        gk.compile(proto, state="auto")


def test_a_branch_may_empty_a_state(tmp_path):
    proto = parsed("""m (float[n] x, bool forget, float[m] a) => (float[] y, float[] a1) {
        y = Concat <axis = 0> (a, x)
        a1 = If (forget) <then_branch = t () => (float[] none) { none = Constant <value = float[0] {}> () },
                          else_branch = e () => (float[] all) { all = Identity(y) }> }""")
    steps = [{"x": random(2, seed=n), "forget": np.array(n == 2)} for n in range(5)]
    agree(proto, {"a": "a1"}, {"a": np.zeros(0, "f")}, steps, tmp_path)


def test_a_merged_decoder_appends_and_keeps_what_its_first_run_made(tmp_path):
    proto = parsed("""m (float[1, n, 4] x, float[1, e, 4] encoded, bool[1] use_cache_branch, float[1, p, 4] past_self,
            float[1, q, 4] past_cross) => (float[] y, float[] present_self, float[] present_cross)
            <int64[1] time = {1}> {
        y, present_self, present_cross = If (use_cache_branch) <
          then_branch = later () => (float[] y1, float[] s1, float[] c1) {
            s1 = Concat <axis = 1> (past_self, x)
            c1 = Constant <value = float[0, 1, 4] {}> ()
            a1 = ReduceSum(s1, time)
            b1 = ReduceSum(past_cross, time)
            y1 = Add(a1, b1) },
          else_branch = first () => (float[] y0, float[] s0, float[] c0) {
            s0 = Neg(x)
            c0 = Tanh(encoded)
            y0 = ReduceSum(s0, time) }> }""")  # fmt: skip
    runner, encoded, chunks = gk.compile(proto, state="auto").runner(), random(1, 5, 4), random(70, 1, 2, 4)
    expected = -chunks[0].sum(1, keepdims=True)
    assert_close(runner.run({"x": chunks[0], "encoded": encoded})["y"], expected)
    expected += np.tanh(encoded).sum(1, keepdims=True)
    for x in chunks[1:]:
        expected += x.sum(1, keepdims=True)
        assert_close(runner.run({"x": x, "encoded": encoded * 0})["y"], expected, atol=1e-4)
    assert [state.axis for state in runner.programs.latest().executable.plan.states if "self" in state.name] == [1]
