"""Kinds of fault that graph compilers have shipped, each with a small input and its right value.

The data are run-time inputs: a constant would be folded and never reach a kernel. Two more kinds are tested
elsewhere: 64-bit offsets on a GPU in gpu/test_ptx.py, and a cache key's CPU features in runtime/test_cache.py.
"""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.ir.quantized import quantize_q8_0
from tests.support import (
    check,
    compile_for,
    every_backend,
    every_gpu,
    every_target,
    f32,
    graph_of,
    needs_gpu,
    onnx_model,
    random,
    run,
)


@every_backend
def test_a_later_run_keeps_earlier_outputs(device):
    model = compile_for(device, graph_of(lambda x: 2 * x, x=[1]))
    assert [y.item() for y in [model(f32([value])) for value in (1, 2, 3)]] == [2, 4, 6]


@every_backend
def test_an_output_that_is_a_view_has_its_own_memory(device):
    square, total = run(lambda x: ((t := x + 1).reshape(2, 2), (2 * t).sum()), np.arange(4), device=device)
    assert (square.tolist(), total) == ([[1, 2], [3, 4]], 20)


@every_backend
def test_fusion_keeps_a_value_that_is_also_an_output(device):
    total, normal = run(lambda a, b: (s := a + b, ops.layer_norm(s, eps=0)), f32(1, 2), f32(1, 4), device=device)
    assert (total.tolist(), normal.tolist()) == ([2, 6], [-1, 1])


@every_backend
def test_a_flipped_read_is_not_done_in_place(device):
    def mirrored(x):
        """The running sum keeps the result in the arena, where it could reuse memory."""
        return ((t := 2 * x) + t[::-1]).cumsum(0)

    assert run(mirrored, f32(1, 2, 3, 4), device=device).tolist() == [10, 20, 30, 40]
    assert_array_equal(run(mirrored, np.arange(999), device=device), 1996 * np.arange(1, 1000))


@every_backend
def test_state_that_shifts_is_a_true_shift(device):
    builder = gk.Builder()
    window = builder.state("window", f32(1, 2, 3))
    builder.update(window, shifted := ops.concat([window[1:], builder.input("new", "float32", [1])]))
    (y,) = check(builder.build({"y": shifted}), {"new": f32([4])}, {"new": f32([5])}, device=device)
    assert y.tolist() == [3, 4, 5]


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "float16"])
def test_the_tail_of_every_width_stays_in_bounds(device, dtype):
    graph = graph_of(lambda x: (x + 1, x > 0, x.max(0), x.min(1), x.transpose() * 2), x=(dtype, [3, "n"]))
    check(graph, *({"x": random(3, width, dtype=dtype)} for width in range(1, 68)), device=device)


@every_backend
def test_softmax_over_another_axis_is_not_attention(device):
    y = run(lambda s, v: ops.softmax(s, 0) @ v, np.zeros((2, 1, 1, 3), "f"), np.ones((2, 1, 3, 2), "f"), device=device)
    assert (y == 1.5).all()


@every_backend
def test_a_row_kernel_respects_a_broadcast(device):
    y = run(
        lambda x, g: x / ops.sqrt((x * x).mean(-1, keepdims=True)) * g,
        f32([1, -1], [2, 2]),
        f32([1], [10]),
        device=device,
    )
    assert y.tolist() == [[1, -1], [10, 10]]


@every_backend
def test_a_lossy_chain_of_casts_is_kept(device):
    assert run(lambda x: x.astype("int32").astype(bool), f32(0.5, 1.5), device=device).tolist() == [False, True]


@every_backend
def test_algebra_is_exact(device):
    assert_array_equal(run(lambda x: x * 0, f32(inf, 2), device=device), [nan, 0])
    assert_array_equal(run(lambda x: x - x, f32(inf, 2), device=device), [nan, 0])
    assert not np.signbit(run(lambda x: x + 0, f32([-0.0]), device=device))


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", pytest.param("cuda", marks=needs_gpu)])
def test_argmax_is_in_logical_order(device):
    assert gk.jit(lambda x: (x.T + 1).argmax(), device=device)(np.array([[0, 9, 1], [2, 3, 4]])) == 2


@every_backend
def test_nan_survives_in_a_short_vector(device):
    model = compile_for(device, graph_of(lambda x: x.max(), x=[3]))
    assert np.isnan([model(np.roll(f32(2, nan, 5), shift)) for shift in range(3)]).all()


@every_target
def test_nan_survives_at_every_position(device):
    x = np.where(np.eye(70, dtype=bool), nan, random(70, 70))
    *folded, rectified = run(lambda x: (x.max(0), x.max(1), x.min(0), x.min(1), ops.relu(x)), x, device=device)
    assert np.isnan(folded).all()
    assert np.isnan(rectified.diagonal()).all()


@every_backend
def test_a_fully_masked_row(device):
    q, v, mask = random(2, 4), random(3, 4), f32([0, 0, 0], [-inf] * 3)
    zeros, nans = run(
        lambda q, v, m: (ops.attention(q, v, v, m), ops.softmax(q @ v.transpose() + m) @ v), q, v, mask, device=device
    )
    assert (zeros[1] == 0).all()
    assert np.isnan(nans[1]).all()
    assert np.isfinite([zeros[0], nans[0]]).all()


@every_target
def test_online_softmax_may_start_on_a_masked_block(device):
    mask = np.where(np.arange(700) < 600, f32(-inf), f32(0))
    y = run(lambda q, k, m: ops.softmax(q @ k.transpose() + m) @ k, random(5, 8), random(700, 8), mask, device=device)
    assert np.isfinite(y).all()


@every_backend
def test_nan_beyond_the_valid_length_is_not_read(device):
    graph = graph_of(lambda s, v: ops.softmax(s) @ v[: s.shape[1]], s=[2, "n"], v=[2, 2])
    assert (check(graph, {"s": np.zeros((2, 1), "f"), "v": f32([5, 5], [nan, nan])}, device=device)[0] == 5).all()


@every_backend
def test_nan_in_an_unused_slot_of_attention_is_not_read(device):
    q, kv, lengths = f32([[1]]), f32([5], [nan]), np.array([1])
    assert run(lambda q, kv, n: ops.attention(q, kv, kv, lengths=n), q, kv, lengths, device=device) == 5


@every_backend
def test_a_recomputed_product_has_the_same_bits(device):
    assert run(lambda x: ops.softmax(x * 1.7e10), f32(1.1, 3.3), device=device).tolist() == [0, 1]


@every_backend
def test_variance_does_not_cancel(device):
    assert_allclose(run(ops.layer_norm, f32(30000, 30001, 30002), device=device), [-1.2247, 0, 1.2247], atol=1e-4)


@every_backend
def test_approximations_keep_their_range(device):
    assert run(lambda x: ops.gelu(x, approximate=True), f32(-20, 12), device=device).tolist() == [0, 12]
    assert run(ops.gelu, f32(-20, 12), device=device).tolist() == [0, 12]
    assert_allclose(run(ops.sin, f32([14000]), device=device), np.sin(14000), rtol=2e-7)


@pytest.mark.parametrize("shape", [[2**25], ["n"], ["n", 2]], ids=str)
def test_a_long_sum_does_not_stall(shape):
    model = gk.compile(graph_of(lambda x: x.sum(0), x=shape))
    assert (model(np.ones((2**25, *shape[1:]), "f")) == 33554432).all()


@every_backend
def test_a_quantized_block_sums_past_float16(device):
    blocks = quantize_q8_0(np.ones((1, 32), "f"))
    graph = graph_of(lambda x: x @ ops.dequantize(x.builder.constant(blocks), "q8_0").transpose(), x=[1, 32])
    assert_allclose(compile_for(device, graph)(np.full((1, 32), 3000, "f")), 96000, rtol=1e-3)


@every_backend
def test_floor_and_truncating_division_differ(device):
    feeds = {"a": np.array([-9]), "b": np.array([2])}
    assert run(lambda a, b: a // b, *feeds.values(), device=device) == -5
    assert compile_for(device, onnx_model([helper.make_node("Div", ["a", "b"], ["y"])], feeds, ["y"]))(**feeds) == -4


@every_backend
def test_integer_division_never_traps(device):
    assert run(lambda a, b: a // b, np.int32([-(2**31), 5]), np.int32([-1, 0]), device=device).tolist() == [-(2**31), 0]


@every_gpu
def test_a_long_sum_does_not_stall_on_a_gpu(device):
    """Beside 2**24, float32 cannot count further. The terms are few, because the simulator is slow."""
    x = np.ones((1 << 15, 64), "f")
    x[0] = 2**24
    assert (compile_for(device, graph_of(lambda x: x.sum(0), x=["n", 64]))(x) == f32(2**24 + len(x) - 1)).all()


def test_offsets_are_64_bit():
    table = np.zeros((70000, 32768), np.uint8)  # Only the last row is ever touched.
    table[-1] = np.arange(32768) % 251
    model = gk.compile(graph_of(lambda t, i: (ops.take(t, i), t[-1] + 0), t=("uint8", ["n", 32768]), i=("int32", [])))
    for row in model(table, np.int32(69999)):
        assert_array_equal(row, table[-1])


@every_backend
def test_indices_are_checked(device):
    inputs = {"x": f32(10, 20, 30), "i": np.array(-1)}
    model = compile_for(device, onnx_model([helper.make_node("Gather", ["x", "i"], ["y"], "pick")], inputs, ["y"]))
    with pytest.raises(gk.GraphkilnError, match="'pick': index 3 is out of range for an axis of length 3"):
        model(inputs["x"], 3)
    assert model(**inputs) == 30


@every_backend
@pytest.mark.parametrize("length", [5, "n"])
def test_slice_with_a_negative_step(device, length):
    bounds = {"start": [-1], "end": [-(2**63)], "axis": [0], "step": [-2]}
    model = onnx_model([helper.make_node("Slice", ["x", *bounds], ["y"])], {"x": ("int64", [length])}, ["y"], bounds)
    assert compile_for(device, model)(np.arange(5)).tolist() == [4, 2, 0]


@every_backend
@pytest.mark.parametrize("depth", [0, "k"])
def test_a_product_over_nothing_is_zero(device, depth):
    graph = graph_of(lambda a, b: a @ b, a=[2, depth], b=[depth, 3])
    assert (
        check(graph, {"a": np.ones((2, 0), "f"), "b": np.ones((0, 3), "f")}, device=device)[0].tolist() == [[0] * 3] * 2
    )


@every_backend
@pytest.mark.parametrize(("opset", "expected"), [(11, 1 / 6), (13, 1 / 2)])
def test_softmax_follows_its_opset(device, opset, expected):
    x = np.zeros((1, 2, 3), "f")
    model = onnx_model([helper.make_node("Softmax", ["x"], ["y"], axis=1)], {"x": x}, ["y"], opset=opset)
    assert_allclose(compile_for(device, model)(x), expected, rtol=1e-6)


def on_a_signal(device, values, *nodes, **constants):
    """Runs ONNX nodes from "x" to "y" on one channel of any length."""
    model = onnx_model(nodes, {"x": ("float32", [1, 1, "n"])}, ["y"], constants)
    return compile_for(device, model)(f32([[values]]))[0, 0].tolist()


@every_backend
def test_a_zero_pad_is_not_the_padding_of_a_max_pool(device):
    nodes = helper.make_node("Pad", ["x", "pads"], ["p"]), helper.make_node("MaxPool", ["p"], ["y"], kernel_shape=[2])
    assert on_a_signal(device, [-3, -1, -2], *nodes, pads=[0, 0, 1] * 2) == [0, -1, -1, 0]


@every_backend
def test_a_transposed_conv_cuts_its_padding_from_the_right_end(device):
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2], auto_pad="SAME_UPPER")
    assert on_a_signal(device, [1, 2], node, w=f32([[[1, 10, 100]]])) == [1, 10, 102, 20]


@every_backend
def test_a_tie_in_resize_is_not_broken_by_a_float_scale(device):
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], nearest_mode="round_prefer_ceil")
    assert on_a_signal(device, range(20), node, sizes=[1, 1, 6]) == [1, 5, 8, 11, 15, 18]


@every_backend
def test_an_average_counts_the_padding_but_not_what_hangs_over_it(device):
    options = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "count_include_pad": 1}
    assert on_a_signal(device, [1, 2, 3, 4], helper.make_node("AveragePool", ["x"], ["y"], **options)) == [1, 3, 2]


@every_backend
def test_the_cache_tells_apart_one_weight_and_a_transposed_input(device):
    weight, x = np.zeros((128, 128), "f"), np.arange(128 * 128, dtype="f").reshape(128, 128)
    for middle in (1, 2):
        weight[64, 65] = middle
        model = compile_for(
            device, onnx_model([helper.make_node("Mul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": weight})
        )
        assert [model(x).sum(), model(x.T).sum()] == [middle * x[64, 65], middle * x[65, 64]]


@every_backend
def test_tuning_leaves_the_state_alone(device, tmp_path):
    builder = gk.Builder()
    count = builder.state("count", f32(0))
    builder.update(count, stepped := count + builder.input("step", "float32", []))
    model = compile_for(device, builder.build({"y": stepped}))
    assert gk.tune(model, {"step": f32(1)}, 0.2, path=tmp_path / "tuning.json").kernels
    assert model(f32(1)) == 1
