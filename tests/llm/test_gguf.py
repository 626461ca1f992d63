"""GGUF files as graphs: each architecture against transformers, and the files that are refused."""

import re
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest

import graphkiln as gk
from benchmarks.workloads import relative_error
from graphkiln.compiler.pipeline import optimize
from graphkiln.engine.opening import open_source
from graphkiln.engine.sources import Wishes
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.backend import Capabilities
from tests.llm import tiny

IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 70)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def graph_of(path, context=80):
    return open_source(path, Wishes(context)).load(None).graph


@pytest.mark.parametrize(
    ("variant", "types"), [("llama3", {}), ("linear", {}), ("qwen2", {"attn_v": "F16"}), ("qwen3", {"": "F16"})]
)
def test_prefill_and_decode_match_transformers(path, variant, types):
    llm = gk.LanguageModel(tiny.write(path, variant, types=types), context=80)
    expected = tiny.expected_logits(tiny.reference(variant), IDS)
    for end in (37, 38, 39, 69, 70):
        assert relative_error(llm.eval(IDS[llm.position : end]), expected[end - 1]) < 1e-4


def test_a_quantized_model_gives_the_same_bits_however_its_tokens_come(path):
    llm, ids = gk.LanguageModel(tiny.write(path, "qwen3", types={"": "Q8_0"}), context=400), np.tile(IDS, 5)
    whole = llm.eval(ids)
    llm.reset()
    for end in (1, 127, 129, 145, 347, 349, 350):
        last = llm.eval(ids[llm.position : end])
    np.testing.assert_array_equal(last, whole)
    graph = optimize(graph_of(path), capabilities=Capabilities(rounds_activations=True))
    assert [node.attrs.get("rounding") for node in graph.nodes if node.op is Op.ATTENTION] == ["int16", "int16"]


def test_the_gpu_plan_matches_transformers(path):
    llm = gk.LanguageModel(tiny.write(path, layers=1), "cuda-sim", context=16)
    expected = tiny.expected_logits(tiny.reference("llama3", 1), IDS[:4])
    for end in (3, 4):
        assert relative_error(llm.eval(IDS[llm.position : end]), expected[end - 1]) < 1e-4


def test_quantized_rows_are_reordered_and_joined_whole(path, tmp_path):
    tiny.write(path, types={"attn_v": "Q8_0", "": "Q4_0"})
    plain = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    graphs = graph_of(path), graph_of(tiny.write(tmp_path / "plain.gguf", tensors=plain))
    assert {"blk.0.attn_qk", "blk.0.attn_v"} <= graphs[0].names.keys()
    assert "blk.0.attn_qkv" in graphs[1].names
    rows = [g.names[name].shape for g, name in zip(graphs, ("blk.0.attn_qk", "blk.0.attn_qkv"), strict=True)]
    assert [shape[1] for shape in rows] == [96, 128]
    values = [interpret(g.with_outputs(["blk.0.attn_k_rope"]), {"tokens": IDS, "start": 0}, {}) for g in graphs]
    assert relative_error(*(each["blk.0.attn_k_rope"] for each in values)) < 0.01  # Activations may be in 8 bits.


def test_weights_stay_in_the_file(path):
    graph = graph_of(tiny.write(path, types={"": "Q8_0"}))
    weight = graph.names["blk.0.ffn_up.weight"]
    assert (weight.op, weight.dtype, weight.shape) == (Op.CONSTANT, np.uint8, (tiny.HIDDEN, 68))
    assert not weight.attrs["value"].flags.writeable


def test_compile_takes_a_path_or_a_hub_address(path, tmp_path, monkeypatch):
    unnamed = shutil.copy(tiny.write(path), tmp_path / "blob")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args, **options: unnamed)
    expected = tiny.expected_logits(tiny.reference("llama3"), IDS)[-1]
    for source in (path, "hf://owner/repo/m.gguf"):
        model = gk.compile(source)
        assert repr(model) == "<Model (tokens: int64[n], start: int64) -> (logits: float32[320])>"
        assert relative_error(model(IDS, 0), expected) < 1e-4


def keys(variant, key, value):
    return {"variant": variant, "metadata": {f"{tiny.VARIANTS[variant][0]}.{key}": value}}


ONES = np.ones(tiny.WIDTH, np.float32)
TERNARY = {  # Its blocks hold 256 values.
    "layers": 1,
    "metadata": {"llama.feed_forward_length": 256},
    "tensors": {
        "blk.0.ffn_gate.weight": np.ones((256, tiny.WIDTH), np.float32),
        "blk.0.ffn_up.weight": np.ones((256, tiny.WIDTH), np.float32),
        "blk.0.ffn_down.weight": np.ones((tiny.WIDTH, 256), np.float32),
    },
    "types": {"ffn_down": "TQ2_0"},
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"metadata": {"general.architecture": "mamba"}},
            "architecture 'mamba' is not supported; graphkiln runs llama",
        ),
        (keys("llama3", "rope.scaling.type", "longrope"), "RoPE scaling is not supported, and .* is 'longrope'"),
        (keys("llama3", "rope.dimension_count", 7), "RoPE cannot turn 7 values in pairs"),
        (keys("llama3", "rope.dimension_count", 18), "RoPE cannot turn 18 values in pairs, in a head of 16"),
        (keys("llama3", "expert_count", 8), "'llama.expert_used_count' is missing"),
        (keys("qwen2", "attention.sliding_window", 79), "which layers its sliding window .* at most its 79 tokens"),
        (keys("yarn", "rope.scaling.yarn_ext_factor", 0.5), "variant of YaRN"),
        (keys("yarn", "rope.scaling.yarn_attn_factor", 0.9), "variant of YaRN"),
        (keys("yarn", "rope.scaling.yarn_log_multiplier", 0.1), "variant of YaRN"),
        (keys("yarn", "rope.freq_base", 1.0), "base above 1"),
        (keys("gemma3", "attn_logit_softcapping", 50.0), "cap on attention's scores"),
        (keys("gemma3", "attention.sliding_window_pattern", [True, False]), "a flag for each of 7 layers"),
        (keys("gemma3", "attention.key_length_swa", 16), "another size of head"),
        (keys("qwen3moe", "expert_used_count", 9), "cannot choose 9 of 8 experts"),
        (keys("qwen3moe", "expert_count", 4), r"'blk.0.ffn_gate_inp.weight' has shape \[8, 64\]"),
        (keys("qwen3moe", "expert_gating_func", 2), "router without a softmax"),
        (keys("qwen3moe", "expert_weights_norm", False), "do not add up to 1"),
        (keys("qwen35", "ssm.group_count", 4), "96 values in 6 heads over 4 of keys"),
        (keys("qwen35", "ssm.conv_kernel", 2**31), "'blk.0.ssm_conv1d.weight' has shape"),
        (keys("qwen35", "nextn_predict_layers", 4), "leaves none to run"),
        (keys("qwen35", "block_count", 3), "'blk.3.* has no place in the qwen35"),
        ({"metadata": {"prism.hadamard.version": 1}}, "Hadamard transform"),
        ({"metadata": {"llama.attention.causal": False}}, "attention to later tokens"),
        ({"metadata": {"llama.attention.value_length": 8}}, "head of values"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "4 heads of size 16 over 3"),
        ({"metadata": {"llama.block_count": None}}, "key 'llama.block_count' is missing"),
        ({"metadata": {"llama.block_count": [1, 2]}}, r"'llama.block_count' must be one positive int, not \[1, 2\]"),
        ({"metadata": {"llama.attention.head_count": 0}}, "must be one positive int, not 0"),
        ({"metadata": {"llama.block_count": 2**31}}, "tensor 'blk.2.attn_norm.weight' is missing"),
        (keys("qwen2", "attention.key_length", 2**31), "'blk.0.attn_q.weight' has shape"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "tensor 'blk.1.ffn_up.weight' is missing"),
        ({"tensors": {"blk.0.attn_k.bias": None}, "variant": "qwen2"}, "tensor 'blk.0.attn_k.bias' is missing"),
        ({"tensors": {"output_norm.weight": ONES[1:]}}, r"'output_norm.weight' has shape \[63\], but .* \[64\]"),
        ({"tensors": {"blk.0.post_norm.weight": ONES}}, "'blk.0.post_norm.weight' has no place in the llama"),
        (TERNARY, "'blk.0.ffn_down.weight' has type TQ2_0, which is not supported"),
    ],
)
def test_what_is_not_supported_is_named(path, changes, message):
    with pytest.raises(gk.GraphkilnError, match=f"^{re.escape(str(path))}: .*{message}"):
        gk.LanguageModel(tiny.write(path, **changes), context=80)


def test_a_window_that_spans_the_context_changes_nothing(path):
    assert "logits" in graph_of(tiny.write(path, **keys("qwen2", "attention.sliding_window", 80))).outputs


def test_a_truncated_file(path):
    data = tiny.write(path).read_bytes()
    for length in (4, 7, 20, 300, 3000, data.index(b"blk.1.attn_q"), len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(gk.GraphkilnError, match=f"is truncated or damaged: .* its {length} bytes"):
            gk.compile(path)


def test_a_damaged_file(path):
    data = tiny.write(path).read_bytes()

    def replaced(place, value):
        return data[:place] + value + data[place + len(value) :]

    def after(text):
        return data.index(text) + len(text)

    for damaged, message in [
        (b"", "not a GGUF file: it starts with b''"),
        (b"<html>", "not a GGUF file: it starts with b'<htm'"),
        (replaced(4, b"\x09"), "cannot be parsed by the gguf package: .*version 9"),
        (replaced(4, b"\0\0\0\3"), "big-endian"),
        (replaced(after(b"output_norm.weight") + 12, b"\xee"), "unknown tensor type: .*238"),
        (replaced(after(b"tokenizer.ggml.token_type") + 8, b"\xff" * 8), "truncated or damaged"),
        (replaced(after(b"general.architecture") + 12, b"\xff"), "'general.architecture' cannot be read"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(gk.GraphkilnError, match=message):
            gk.LanguageModel(path)
