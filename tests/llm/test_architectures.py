"""Sliding windows, experts, linear attention and the variants of RoPE, each against transformers."""

import gguf
import numpy as np
import pytest

import graphkiln as gk
from benchmarks.conversion import sizes_of, tensors_of
from benchmarks.gguf_files import padded, prefixed, write_gguf
from benchmarks.workloads import relative_error
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.families.decoders import build_decoder
from graphkiln.frontends.families.gemma3 import Gemma3
from graphkiln.frontends.gguf.checkpoint import open_gguf
from graphkiln.frontends.transformer.batch import Batch
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.ir.interpreter import interpret
from tests.llm import tiny

IDS, OTHERS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (2, 70))
FAMILIES = ["gemma3", "qwen3moe", "qwen35", "qwen35moe"]
ONE_SEQUENCE = {"start": 0, "slots": [0], "offsets": [0]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def expected_logits(variant, ids=IDS, layers=None):
    return tiny.expected_logits(tiny.reference(variant, layers), ids)


def interpreted(path, ids=IDS, output="logits"):
    graph = build_decoder(open_gguf(path), len(ids))
    feeds = {"tokens": ids, "wanted": np.arange(len(ids)), **ONE_SEQUENCE}
    result = interpret(graph if output == "logits" else graph.with_outputs([output]), feeds, {})[output]
    return result.reshape(len(ids), -1)


def gemma_of(path):
    return Gemma3(open_gguf(path), Batch(Builder(), 80, 1, "float32"))


def weights_of(path):
    return {t.name: np.array(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}


def step(model, tokens, slots, offsets):
    """The logits after every token, as [sequences, tokens, vocabulary]."""
    tokens = np.array(tokens)
    feeds = {"tokens": tokens.ravel(), "start": 0, "slots": slots, "offsets": offsets, "wanted": range(tokens.size)}
    return model.run({name: np.array(value) for name, value in feeds.items()})["logits"].reshape(*tokens.shape, -1)


@pytest.mark.parametrize("variant", ["mistral", "partial", "yarn", "yarn_betas"])
def test_windows_and_rope_match_transformers(path, variant):
    assert relative_error(interpreted(tiny.write(path, variant)), expected_logits(variant)) < 1e-4


@pytest.mark.parametrize("variant", FAMILIES)
def test_any_split_of_a_prompt_matches_transformers(path, variant):
    model = gk.LanguageModel(tiny.write(path, variant), context=80, sequences=3).model
    expected = expected_logits(variant)
    for ends in ([70], [1, 2, 4, 37, 38, 69, 70]):  # The second time, the slot holds what the first left there.
        for start, end in zip([0, *ends], ends, strict=False):
            assert relative_error(step(model, [IDS[start:end]], [1], [start])[0], expected[start:end]) < 1e-4


@pytest.mark.parametrize(("variant", "kind"), [*((variant, "F32") for variant in FAMILIES), ("qwen35moe", "Q4_0")])
def test_sequences_in_one_step_are_as_each_alone(path, variant, kind):
    model = gk.LanguageModel(tiny.write(path, variant, types={"": kind}), context=80, sequences=3).model
    runs = [(0, 30), (30, 31), (31, 32)]
    step(model, [IDS[:5]], [1], [0])
    alone = [[step(model, [IDS[5 + a : 5 + b]], [1], [5 + a])[0] for a, b in runs]]
    alone.append([step(model, [OTHERS[a:b]], [1], [a])[0] for a, b in runs])
    step(model, [IDS[:5]], [2], [0])
    for (a, b), *expected in zip(runs, *alone, strict=True):
        np.testing.assert_array_equal(step(model, [IDS[5 + a : 5 + b], OTHERS[a:b]], [2, 0], [5 + a, a]), expected)
    resumed = step(model, [OTHERS[32:33]], [1], [32])  # The slot that took no part is as it was.
    np.testing.assert_array_equal(resumed, step(model, [OTHERS[32:33]], [0], [32]))


@pytest.mark.parametrize("variant", ["gemma3", "qwen35moe"])
def test_quantized_weights(path, tmp_path, variant):
    """Activations are rounded to 8 bits. That may change one expert of a few tokens, whose errors are then larger."""
    tiny.write(path, variant, layers=1, types={"down": "Q8_0", "": "Q4_0"})
    plain = tiny.write(tmp_path / "plain.gguf", variant, layers=1, tensors=weights_of(path))
    actual = step(gk.LanguageModel(path, context=80, sequences=3).model, [IDS], [0], [0])[0]
    errors, bounds = np.array(list(map(relative_error, actual, interpreted(plain)))), np.full(len(IDS), 0.05)
    if variant == "qwen35moe":
        chosen = gk.compile(path, outputs=["blk.0.ffn_experts"])(tokens=IDS, start=0)
        rerouted = (np.sort(chosen) != np.sort(interpreted(plain, output="blk.0.ffn_experts"))).any(1)
        assert rerouted.sum() <= 4
        bounds[rerouted] = 0.3
    np.testing.assert_array_less(errors, bounds)


@pytest.mark.parametrize("variant", ["gemma3", "qwen35moe"])
def test_the_gpu_plan_matches_transformers(path, variant):
    llm = gk.LanguageModel(tiny.write(path, variant, layers=1), "cuda-sim", context=32)
    expected = expected_logits(variant, IDS[:27], layers=1)
    for end in (26, 27) if variant == "gemma3" else (2, 3):
        assert relative_error(llm.eval(IDS[llm.position : end]), expected[end - 1]) < 1e-4


def test_a_recurrent_model_starts_again_when_its_prompt_changes(path):
    llm = gk.LanguageModel(tiny.write(path, "qwen35"), context=80, sequences=3)
    first = "".join(llm.generate(IDS[:20].tolist(), max_tokens=5))
    list(llm.generate([*IDS[:10].tolist(), *OTHERS[:10].tolist()], max_tokens=5))
    assert "".join(llm.generate(IDS[:20].tolist(), max_tokens=5)) == first


def test_experts_that_are_not_chosen_do_not_count(path, tmp_path):
    ids = IDS[:2]
    chosen = interpreted(tiny.write(path, "qwen3moe", layers=1), ids, "blk.0.ffn_experts")
    stacks = {name: weight for name, weight in weights_of(path).items() if "_exps" in name}
    for stack in stacks.values():
        stack[np.setdiff1d(range(8), chosen)] = np.nan
    tiny.write(spoiled := tmp_path / "spoiled.gguf", "qwen3moe", layers=1, tensors=stacks)
    assert np.isfinite(interpreted(spoiled, ids, "blk.0.ffn_down_exps")).all()
    assert relative_error(interpreted(spoiled, ids), expected_logits("qwen3moe", ids, layers=1)) < 1e-4


@pytest.mark.parametrize("score", [0, np.nan])
def test_experts_with_equal_scores_are_taken_in_order(path, score):
    router = {"blk.0.ffn_gate_inp.weight": np.full((8, tiny.WIDTH), score, np.float32)}
    tiny.write(path, "qwen3moe", layers=1, tensors=router)
    assert interpreted(path, output="blk.0.ffn_experts").tolist() == [[0, 1, 2]] * len(IDS)
    assert np.isnan(interpreted(path)).all() == np.isnan(score)  # Even when all tokens go to the same experts.


def test_weights_that_a_file_has_joined(path, tmp_path):
    weights, changes = weights_of(tiny.write(path, "qwen35moe")), {}
    for joint, parts, axis in [
        ("0.attn_qkv_gate", ["0.attn_qkv", "0.attn_gate"], 0),
        ("0.ssm_beta_alpha", ["0.ssm_beta", "0.ssm_alpha"], 0),
        ("3.attn_qkv", ["3.attn_q", "3.attn_k", "3.attn_v"], 0),
        ("3.ffn_gate_up_exps", ["3.ffn_gate_exps", "3.ffn_up_exps"], 1),
    ]:
        names = [f"blk.{part}.weight" for part in parts]
        changes |= dict.fromkeys(names) | {f"blk.{joint}.weight": np.concatenate([weights[n] for n in names], axis)}
    joined = tiny.write(tmp_path / "joined.gguf", "qwen35moe", tensors=changes)
    assert relative_error(interpreted(joined), expected_logits("qwen35moe")) < 1e-4


def test_layers_that_predict_further_tokens_are_skipped(path):
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": [True] * 3 + [False] * 2}
    spare = {"blk.4.nextn.enorm.weight": np.ones(tiny.WIDTH, np.float32)}
    tiny.write(path, "qwen35", metadata=prefixed("qwen35", keys | {"full_attention_interval": 2}), tensors=spare)
    assert relative_error(interpreted(path), expected_logits("qwen35")) < 1e-4


@pytest.mark.parametrize(
    ("pattern", "sliding"),
    [(None, [0, 1, 2, 3, 4, 6]), (3, [0, 1, 3, 4, 6]), (1, []), (0, [*range(7)]), ([False, True] + [False] * 5, [1])],
)
def test_which_layers_slide(path, pattern, sliding):
    tiny.write(path, "gemma3", metadata={"gemma3.attention.sliding_window_pattern": pattern})
    assert [number for number in range(7) if gemma_of(path).window(Layer(number))] == sliding


def test_layers_that_slide_keep_their_rope_in_a_short_context(path):
    ids = IDS[: tiny.WINDOW]
    assert relative_error(interpreted(tiny.write(path, "gemma3"), ids), expected_logits("gemma3", ids)) < 1e-4


def test_the_largest_gemma_scales_scores_by_its_width(path):
    scales = [
        gemma_of(tiny.write(path, "gemma3", metadata={"gemma3.block_count": layers})).scale(Layer(0))
        for layers in (48, 62)
    ]
    assert scales == [32**-0.5, (tiny.WIDTH / tiny.HEADS) ** -0.5]


def test_the_gain_of_rope_multiplies_that_of_yarn(path):
    tiny.write(path, "yarn", metadata={"qwen3.rope.scaling.attn_factor": 0.5})
    np.testing.assert_allclose(interpreted(path, IDS[:1], "rope.cos"), 0.5 * (1 + 0.1 * np.log(4)), rtol=1e-6)


def test_a_model_that_is_padded_with_zeros_has_the_same_function(path):
    network = tiny.reference("qwen2")
    weights = {name: weight for name, weight in tensors_of(network, "llama").items() if "bias" not in name}
    logits = []
    for sizes, tensors in (plain := (sizes_of(network.config), weights), padded(*plain, 128)):
        logits.append(interpreted(write_gguf(path, "llama", prefixed("llama", sizes), tensors, lambda name: "F32")))
    assert relative_error(*logits) < 1e-4
