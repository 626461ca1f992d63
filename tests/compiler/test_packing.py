"""Padded batches: by default no result changes, and with `skip_padding` the padded positions are 0."""

import numpy as np
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.demand.skip_padding import zero_padding
from graphkiln.compiler.pipeline import optimize
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from graphkiln.ir.verify import verify
from tests.encoders import HEADS, LEAST, MASKS, encoder, padded
from tests.support import HOST, assert_close, check, compile_for, every_backend, graph_of, random

POOLS = [name for name in HEADS if name != "every position"]


def packed(graph):
    verify(optimized := optimize(graph))
    assert not optimized.padding_is_read
    return optimized


def batches(**options):
    return [padded(0, **options), padded(1, **options), padded(2, batch=1, length=1, **options)]


def computed(model, feeds):
    return next(each.computed for each in model.profile(feeds, 0, 1).skipped if each.padding)


@pytest.mark.parametrize("head", POOLS)
@pytest.mark.parametrize("masking", MASKS)
def test_by_default_no_result_changes(masking, head):
    graph = encoder(masking, head, layers=3)
    optimized = packed(graph)
    for feeds in batches(empty_rows=masking != "filled with -inf"):
        assert_close(interpret(optimized, feeds)["y"], interpret(graph, feeds)["y"])


@pytest.mark.parametrize("masking", MASKS)
def test_with_the_option_padded_positions_are_zero(masking):
    graph = encoder(masking, "every position")
    assert optimize(graph).padding_is_read == "node 'layer1' is an output with every position"
    optimized = packed(zero_padding(graph))
    for feeds in batches():
        expected = np.where(feeds["mask"][..., None], interpret(graph, feeds)["y"], 0)
        assert_close(interpret(optimized, feeds)["y"], expected)


@pytest.mark.parametrize("value", [2, -1])
def test_a_mask_that_is_not_of_zeros_and_ones(value):
    graph, feeds = encoder("minus ten thousand"), padded(0)
    feeds["mask"][:, 1] = value
    assert_close(interpret(packed(graph), feeds)["y"], interpret(graph, feeds)["y"], 1e-4, 1e-4)


def test_a_mask_that_scores_could_outweigh_is_packed_only_with_the_option(monkeypatch):
    monkeypatch.setitem(MASKS, "weak", lambda scores, mask: scores * 100 + (mask.astype("float32") - 1) * 2000)
    graph = encoder("weak")
    assert "may not outweigh its scores" in optimize(graph).padding_is_read
    packed(zero_padding(graph))


@pytest.mark.parametrize("head", [lambda h, _: h.mean(1), lambda h, _: h.max(1), lambda h, _: h.cumsum(1)[:, -1:]])
def test_what_folds_every_position_is_never_packed(head):
    graph, feeds = encoder(head=head), padded(0)
    optimized = optimize(zero_padding(graph))
    assert optimized.padding_is_read == "node 'head' reads every position"
    assert_close(interpret(optimized, feeds)["y"], interpret(graph, feeds)["y"])


def test_with_the_option_a_conv_along_the_positions_sees_each_text_alone():
    def conv(h):
        return h + ops.conv(h.swapaxes(1, 2), random(16, 16, 3) / 9, padding=1).swapaxes(1, 2)

    graph, lengths = encoder(head="every position", mix=conv), [5, 2, 7]
    feeds = {"ids": padded(0, 3, 7)["ids"], "mask": (np.arange(7) < np.c_[lengths]).astype(np.int64)}
    assert optimize(encoder(mix=conv)).padding_is_read
    y = interpret(packed(zero_padding(graph)), feeds)["y"]
    for row, length in enumerate(lengths):
        alone = interpret(graph, {name: x[row : row + 1, :length] for name, x in feeds.items()})["y"]
        assert_close(y[row], np.pad(alone[0], [(0, 7 - length), (0, 0)]))


def test_queries_of_the_same_length_need_not_be_the_keys_positions():
    def cross(x, memory, mask):
        k, v = (memory @ random(8, 8, seed=seed) for seed in (1, 2))
        return ops.attention(x @ random(8, 8), k, v, mask[:, None] != 0)

    graph = graph_of(cross, x=["b", 5, 8], memory=["b", 5, 8], mask=("int64", ["b", 5]))
    feeds = {"x": random(6, 5, 8), "memory": random(6, 5, 8, seed=1), "mask": padded(0, length=5)["mask"]}
    assert_close(interpret(packed(zero_padding(graph)), feeds)["y0"], interpret(graph, feeds)["y0"], 1e-4, 1e-4)


def test_two_towers_have_a_batch_each():
    def tower(x, mask):
        h = x @ random(8, 8) / 3
        return ops.attention(h, h, h, mask[:, None] != 0) @ random(8, 8)

    spec = {"x": ["b", "n", 8], "first": ("int64", ["b", "n"]), "other": ["b", "n", 8], "second": ("int64", ["b", "n"])}
    graph = graph_of(lambda x, first, other, second: (tower(x, first), tower(other, second)), **spec)
    masks = {"first": padded(0)["mask"], "second": padded(1)["mask"]}
    feeds, optimized = {"x": random(6, 11, 8), "other": random(6, 11, 8, seed=1), **masks}, packed(zero_padding(graph))
    assert len(optimized.skipped) == 2
    results = zip(interpret(optimized, feeds).values(), interpret(graph, feeds).values(), masks.values(), strict=True)
    for actual, expected, mask in results:
        assert_close(actual, np.where(mask[..., None], expected, 0))


SPEC = {"x": ["b", "n", 8], "mask": ("int64", ["b", "n"])}


def projections(x):
    return [x @ random(8, 8, seed=seed) / 3 for seed in range(3)]


def masked_scores(q, k, mask):
    return ops.where(mask[:, None] != 0, q @ k.swapaxes(1, 2), LEAST)


def layer(x, mask, **options):
    return ops.attention(*projections(x), mask[:, None] != 0, **options) @ random(8, 8) / 3


def pooled(h, mask):
    return (h * mask[..., None].astype("float32")).sum(1)


def scores_that_another_node_reads(x, mask):
    q, k, v = projections(x)
    scores = masked_scores(q, k, mask)
    return pooled(layer(layer(ops.softmax(scores) @ v, mask), mask), mask), ops.tanh(scores).sum(-1)


def values_that_the_batch_shares(x, mask):
    q, k, _ = projections(x)
    return pooled(ops.softmax(masked_scores(q, k, mask)) @ x[0], mask)


def length_from_the_range_of_the_inputs(x, mask):
    longest = x.builder.measure(ops.where(mask[..., None] != 0, abs(x), 1).max())
    return pooled(layer(x, mask), mask), x.builder.arange(longest)


def length_from_the_result(x, mask):
    y = pooled(layer(x, mask), mask)
    return y, x.builder.arange(x.builder.measure(x.builder.arange(x.builder.measure(y.sum() > 0) + 2).sum()))


def causal_lengths(x, mask):
    return pooled(layer(x, mask, lengths=x.builder.arange(x.shape[1]) + 1), mask)


def lengths_for_a_mask(x, mask):
    h = ops.attention(*projections(x), lengths=mask.sum(1)[:, None])
    return pooled(h, x.builder.arange(x.shape[1]) < mask.sum(1)[:, None])


def mask_with_many_paths(x, mask):
    for _ in range(40):
        mask = ops.minimum(mask * mask, mask + 1)
    return pooled(layer(x, mask), mask)


def slice_that_the_result_places(x, mask):
    h = layer(x, mask)
    start = x.builder.measure(pooled(h, mask).sum() > 0)
    return h[:, start : start + 1]


def positions_that_a_product_counts(x, mask):
    count = x.builder.measure((x @ random(8, 8)).sum() > 0) + 4
    return pooled(layer(x[:, :count], mask[:, :count]), mask[:, :count])


def assert_keeps_its_results(graph, optimized):
    verify(optimized)
    for seed in range(2):
        feeds = {"x": random(6, 11, 8, seed=seed), "mask": padded(seed)["mask"]}
        actual = interpret(optimized, feeds)
        for name, expected in interpret(graph, feeds).items():
            assert_close(actual[name], expected, 1e-4, 1e-4)


@pytest.mark.parametrize(
    "model",
    [
        scores_that_another_node_reads,
        values_that_the_batch_shares,
        length_from_the_range_of_the_inputs,
        length_from_the_result,
        causal_lengths,
        lengths_for_a_mask,
        mask_with_many_paths,
    ],
)
def test_unusual_models_are_packed(model):
    graph = graph_of(model, **SPEC)
    assert_keeps_its_results(graph, packed(graph))


@pytest.mark.parametrize("model", [slice_that_the_result_places, positions_that_a_product_counts])
def test_live_positions_never_wait_for_a_length_that_a_product_decides(model):
    graph = graph_of(model, **SPEC)
    assert_keeps_its_results(graph, optimize(graph))


def test_causal_lengths_on_kernels():
    check(graph_of(causal_lengths, **SPEC), {"x": random(6, 40, 8), "mask": padded(0, length=40)["mask"]})


@pytest.mark.parametrize("rows", [6, 1])
def test_with_the_option_the_masks_axes_may_have_names_of_their_own(rows):
    graph = graph_of(layer, x=["b", "n", 8], mask=("int64", ["rows", "columns"]))
    feeds = {"x": random(6, 11, 8), "mask": padded(3, batch=rows, empty_rows=False)["mask"]}
    expected = np.where(feeds["mask"][..., None], interpret(graph, feeds)["y0"], 0)
    assert_close(interpret(packed(zero_padding(graph)), feeds)["y0"], expected)


def test_the_option_hides_padding_in_a_bias_that_is_fed_and_leaves_an_empty_row_alone():
    graph = graph_of(
        lambda x, bias: ops.attention(*projections(x), bias[:, None])[:, 0], x=["b", "n", 8], bias=["b", "n"]
    )
    feeds = {"x": random(3, 6, 8), "bias": np.float32(np.arange(6) >= np.c_[[2, 0, 6]]) * -2000}
    assert_close(interpret(packed(zero_padding(graph)), feeds)["y0"], interpret(graph, feeds)["y0"], 1e-3, 1e-3)


def test_a_softmax_that_is_no_attention_is_named():
    def rounded(x, mask):
        q, k, v = projections(x)
        with x.builder.scope("weights"):
            return ops.floor(ops.softmax(masked_scores(q, k, mask)) * 255) @ v

    assert "the softmax of node 'weights' does not go" in optimize(graph_of(rounded, **SPEC)).padding_is_read


def test_a_fixed_batch_of_one():
    graph, feeds = encoder(batch=1), padded(3, batch=1, empty_rows=False)
    assert_close(interpret(packed(graph), feeds)["y"], interpret(graph, feeds)["y"])


@every_backend
def test_on_kernels(device):
    sizes = [(6, 11), (2, 0), (0, 5), (1, 3), *([] if device.gpu else [(7, 210)])]
    cases = [
        padded(seed, *size) if all(size) else dict.fromkeys(["ids", "mask"], np.zeros(size, np.int64))
        for seed, size in enumerate(sizes)
    ]
    nothing = {"ids": np.ones((2, 3), np.int64), "mask": np.zeros((2, 3), np.int64)}
    check(zero_padding(encoder("with relative positions", "every position")), *cases, nothing, device=device)


def test_a_classifier_on_kernels_computes_its_live_positions_and_compiles_nothing_more():
    graph, feeds = encoder(head="first", layers=3), padded(0, length=40)
    check(graph, feeds)
    model, mask = gk.compile(graph), (np.arange(40) < np.c_[[3, 40, 0, 9, 1, 2]]).astype(np.int64)
    assert (
        computed(model, feeds | {"mask": mask}) == 3 + 40 + 40 + 9 + 1 + 2
    )  # A row that is all masked reads all keys.
    assert computed(model, feeds | {"mask": np.ones_like(mask)}) == mask.size
    assert len(model.session.programs.compiled) == 1
    assert "95 of 240 positions are computed" in str(model.profile(feeds | {"mask": mask}, 0, 1))


def test_attention_reads_packed_rows_in_place():
    steps = gk.compile(encoder(layers=3)).session.executable.plan.steps
    assert (
        len(steps) - len(gk.compile(encoder()).session.executable.plan.steps) == 7
    )  # One is the gather of its result.


def test_a_nan_stays_in_its_sequence():
    def model(x, mask):
        h = x @ random(8, 8) / 3
        return ops.softmax(h @ h.swapaxes(1, 2) + (mask[:, None] - 1).astype("float32") * 3e38) @ h

    graph = graph_of(model, **SPEC)
    x, mask = random(3, 6, 8), (np.arange(6) < np.c_[[2, 3, 6]]).astype(np.int64)
    x[1, 0] = np.nan
    assert np.isnan(gk.compile(graph, skip_padding=True)(x, mask)).any((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize(("precision", "bound"), [("fast", 1e-3), ("int8", 5e-2)])
def test_with_lower_precision(precision, bound):
    graph, feeds = encoder(head="every position", layers=1, width=128), padded(0, length=150)
    y = compile_for(HOST, graph, precision=precision, skip_padding=True)(**feeds)
    expected = np.where(feeds["mask"][..., None], interpret(graph, feeds)["y"], 0)
    assert 0 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < bound
    assert not y[feeds["mask"] == 0].any()


def test_the_option_warns_if_it_can_do_nothing_also_from_the_cache(caplog):
    graph = graph_of(lambda x: x + 1, x=["n"])
    for _ in range(2):
        caplog.clear()
        gk.compile(graph, skip_padding=True)
        assert "no attention has a mask that an input decides" in caplog.text


def test_the_option_is_saved_and_holds_under_a_scope(tmp_path):
    graph, feeds = encoder(head="every position", layers=1), padded(0)
    gk.compile(graph, skip_padding=True).save(path := tmp_path / "m.kiln")
    model = gk.load(path)
    expected = np.where(feeds["mask"][..., None], interpret(graph, feeds)["y"], 0)
    assert (path.read_bytes()[8], computed(model, feeds)) == (3, feeds["mask"].sum())
    with model.scope(filter="^y$"):
        assert_close(model(**feeds), expected)


# Slices and gathers


def rows_multiplied(graph, feeds):
    optimized = optimize(graph)
    verify(optimized)
    for actual, expected in zip(interpret(optimized, feeds).values(), interpret(graph, feeds).values(), strict=True):
        assert_close(actual, expected, 1e-4, 1e-4)
    return [Sizes({"b": 3, "n": 6}).shape(node.shape) for node in optimized.nodes if node.op is Op.MATMUL]


def mlp(x):
    return ops.layer_norm(ops.relu(x @ random(8, 12)) @ random(12, 8) + x) @ random(8, 20)


@pytest.mark.parametrize(
    ("pick", "rows", "columns"),
    [
        (lambda y, at: y[:, -1:], 3, 20),
        (lambda y, at: y[:, ::4], 6, 20),
        (lambda y, at: ops.take(y, y.builder.arange(y.shape[0]), at), 3, 20),
        (lambda y, at: ops.take(y.reshape(-1, 20), at), 3, 20),
        (lambda y, at: ops.take(y[:, -1:], np.array([3, 17]), axis=2), 3, 2),
        (lambda y, at: y[:, 1:], 18, 20),
        (lambda y, at: (y[:, -1:], y.sum(1)), 18, 20),
    ],
)
def test_what_a_slice_or_a_gather_drops_is_not_computed(pick, rows, columns):
    graph = graph_of(lambda x, at: pick(mlp(x), at), x=["b", "n", 8], at=("int64", ["b"]))
    shapes = rows_multiplied(graph, {"x": random(3, 6, 8), "at": np.array([5, -2, 0])})
    assert (shapes[0][0], shapes[-1][1]) == (rows, columns)


def test_a_moved_gather_still_checks_its_indices():
    graph = graph_of(lambda x, at: ops.take(mlp(x), at, axis=1), x=["b", "n", 8], at=("int64", []))
    model = gk.compile(graph)
    assert_close(model(random(2, 5, 8), -5), interpret(graph, {"x": random(2, 5, 8), "at": -5})["y0"], 1e-4, 1e-4)
    with pytest.raises(gk.GraphkilnError, match="index 5 is out of range for an axis of length 5"):
        model(random(2, 5, 8), 5)
