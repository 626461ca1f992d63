import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from tests.support import assert_close, dense_model, f32, graph_of, random

A, B = random(3, 4), random(3, 4, seed=1)


@pytest.fixture
def model():
    return gk.compile(graph_of(lambda a, b: (a - b, (a * b).sum(1)), a=["rows", 4], b=["rows", 4]))


def test_describes_itself(model):
    assert (
        repr(model) == "<Model (a: float32[rows, 4], b: float32[rows, 4]) -> (y0: float32[rows, 4], y1: float32[rows])>"
    )
    assert (model.inputs[0].name, model.inputs[0].dtype, model.inputs[0].shape[1]) == ("a", np.float32, 4)
    assert (model.stats.n_nodes, model.stats.n_leafs, model.stats.n_steps, model.stats.n_kernels) == (4, 2, 2, 2)


def test_ways_to_call(model):
    outputs = model.run({"b": B, "a": A})
    assert list(outputs) == ["y0", "y1"]
    assert all(y.flags.owndata and y.flags.writeable for y in outputs.values())
    for difference, _ in (outputs.values(), model(A, B), model(A, b=B), model(b=B, a=A.tolist())):
        assert_close(difference, A - B)


def unaligned(x):
    moved = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    moved[:] = x
    return moved


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        unaligned,
        lambda x: x.astype(">f4"),
        lambda x: x.view(np.recarray),
        memoryview,
    ],
    ids=["transposed", "strided", "reversed", "read-only", "unaligned", "big-endian", "subclass", "buffer"],
)
def test_any_array_layout_works_and_is_not_written(model, form):
    model(B, B)  # The same shapes as next time, so that the fast path sees the odd array.
    a = form(A.copy())
    assert_close(model(a, B)[0], A - B)
    np.testing.assert_array_equal(np.asarray(a), A)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"a": A}, r"input 'b' is missing; pass a float32\[rows, 4\]"),
        ({"a": A, "bb": B}, "unknown input 'bb'.*did you mean 'b'"),
        ({"a": A, "b": B, "c": B}, "unknown input 'c'"),
        ({"a": A, "b": B.astype("d")}, "input 'b' has dtype float64, but the model takes float32"),
        ({"a": A[0], "b": B}, "input 'a' .* rank must be 2, not 1"),
        ({"a": A[:, :3], "b": B}, r"input 'a' has shape \[3, 3\].* axis 1 must be 4"),
        ({"a": A, "b": B[:2]}, "input 'b' .* axis 0 must be 3, as input 'a' has rows = 3"),
        ({"a": [[1], [2, 3]], "b": B}, r"input 'a': \[1\] at \[0\] does not fit float32"),
        ({"a": [["1"] * 4] * 3, "b": B}, r"input 'a': '1' at \[0, 0\] does not fit"),
        ({"a": [[1e300] * 4] * 3, "b": B}, "does not fit float32"),
        ({"a": None, "b": B}, "input 'a' has dtype object"),
        ([A, B], "feeds must be a dict"),
    ],
)
def test_a_bad_input_is_named_and_the_model_carries_on(model, feeds, message):
    model(A, B)
    with pytest.raises(gk.GraphkilnError, match=message):
        model.run(feeds)
    assert_close(model(A, B)[0], A - B)


def test_large_integers_in_a_list_are_exact():
    values = [2**64 - 1, 2**63 + 1, 1]
    graph = from_text(to_text(graph_of(lambda x: (x, x ^ np.uint64(values)), x=("uint64", [3]))))
    assert [y.tolist() for y in gk.compile(graph)(values)] == [values, [0, 0, 0]]


def test_arguments_are_given_once_each(model):
    for args, kwargs in [((A, B, B), {}), ((A, B), {"a": A})]:
        with pytest.raises(gk.GraphkilnError, match="once each"):
            model(*args, **kwargs)


def test_a_run_too_large_for_memory_is_refused():
    model = gk.compile(graph_of(lambda x: (x[:, None, None] + x[:, None] + x, x[:1]), x=["n"]))
    with pytest.raises(gk.GraphkilnError, match=r"cannot allocate output 'y0', a float32\[12000, 12000, 12000\]"):
        model(np.zeros(12_000, "f"))
    assert model(f32([1]))[0] == 3


class TestState:
    @pytest.fixture
    def counter(self):
        builder = gk.Builder()
        total = builder.state("total", f32(10))
        builder.update(total, total + ops.take(f32(1, 2), builder.input("pick", "int64", [])))
        return gk.compile(builder.build({"before": total}))

    def test_lasts_between_runs_and_benchmarks_leave_it_alone(self, counter):
        assert [counter(0), counter(1)] == [10, 11]
        timing = counter.benchmark({"pick": 0}, warmup=1, iterations=5)
        assert 0 < timing.min_ms <= min(timing.median_ms, timing.average_ms)
        assert counter(0) == 13

    def test_runners_are_independent_and_reset(self, counter):
        first, second = counter.runner(), counter.runner()
        assert [runner.run({"pick": 1})["before"] for runner in (first, first, second, first)] == [10, 12, 10, 14]
        first.reset()
        assert [runner.run({"pick": 1})["before"] for runner in (first, second)] == [10, 12]

    def test_a_failed_run_commits_nothing(self, counter):
        counter(0)
        with pytest.raises(gk.GraphkilnError, match="index 2"):
            counter(2)
        assert counter(0) == 11

    def test_two_states_can_trade_values(self):
        builder = gk.Builder()
        left, right = builder.state("left", 1), builder.state("right", 2)
        builder.update(left, right)
        builder.update(right, left)
        model = gk.compile(builder.build({"y": left * 10 + right}))
        assert [model() for _ in range(3)] == [12, 21, 12]


def test_close(model):
    runner, (kept, _) = model.runner(), model(A, B)
    model.close()
    model.close()
    for use in (lambda: model(A, B), lambda: runner.run({"a": A, "b": B}), runner.reset, model.runner):
        with pytest.raises(gk.GraphkilnError, match="closed"):
            use()
    assert_close(kept, A - B)


class TestSources:
    def test_a_gkir_file_as_people_save_it(self, tmp_path):
        text = to_text(graph_of(lambda x: x * A, x=[3, 4]))
        for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
            (path := tmp_path / "my modèl.GKIR").write_text(text, encoding, newline=newline)
            assert_close(gk.compile(str(path))(B), A * B)

    def test_any_named_value_of_a_graph_can_be_an_output(self):
        builder = gk.Builder()
        graph = builder.build({"y": builder.name("half way", builder.input("x", "int8", []) + 1) * 2})
        assert gk.compile(graph, outputs=["y", "half way", "x"])(4) == (10, 5, 4)
        assert (gk.compile(graph, outputs=iter(["half way"]))(4), gk.compile(graph)(4)) == (5, 10)
        with pytest.raises(gk.GraphkilnError, match="no value named 'halfway'; did you mean 'half way'"):
            gk.compile(graph, outputs=["halfway"])

    def test_a_truncated_or_foreign_file_is_named(self, tmp_path):
        whole = dense_model(A).SerializeToString()
        for data in [
            *(whole[:end] for end in range(len(whole))),
            b"\x89PNG\r\n" * 9,
            onnx.numpy_helper.from_array(A).SerializeToString(),
        ]:
            (tmp_path / "bad.onnx").write_bytes(data)
            with pytest.raises(gk.GraphkilnError, match=r"bad\.onnx: this is not an ONNX model, or it is truncated"):
                gk.compile(tmp_path / "bad.onnx")

    @pytest.mark.parametrize(
        ("source", "options", "message"),
        [
            ("absent.onnx", {}, "cannot read absent.onnx: No such file"),
            (".", {}, "has no config.json"),
            (A, {}, "cannot compile a ndarray"),
            (dense_model(A), {"device": "tpu"}, "device 'tpu'"),
            (dense_model(A), {"outputs": "h"}, "outputs must be a list"),
        ],
        ids=["absent", "folder", "array", "device", "outputs"],
    )
    def test_a_bad_argument_is_named(self, source, options, message):
        with pytest.raises(gk.GraphkilnError, match=message):
            gk.compile(source, **options)
