"""Hugging Face folders as repositories really have them, and those that are refused."""

import copy
import json
from random import Random

import numpy as np
import pytest

import graphkiln as gk
from benchmarks.gguf_files import SMOLLM, reference
from benchmarks.workloads import relative_error
from graphkiln.frontends.checkpoints.folder import open_folder
from graphkiln.frontends.families.decoders import MODEL_TYPES, build_decoder, facts_of
from graphkiln.frontends.families.defaults import defaults_of
from tests.llm import tiny
from tests.llm.folders import change_config, error_of_folder, read_tensors, write_tensors

OLD_KEYS = "rope_parameters", "layer_types", "per_layer_config", "no_rope_layers"  # transformers 4 wrote none of these.
FACTORS = {key: tiny.options_of("longrope")["rope_parameters"][key] for key in ("short_factor", "long_factor")}
ONES = np.ones(tiny.WIDTH, np.float32)
LINEAR = {"rope_type": "linear", "factor": 8.0}
ODD_VALUES = [None, 0, 1, -1, 2**40, 10**400, 1e-320, 1e308, "x", [], [[]], {}, True]
TRAINED = {"original_max_position_embeddings": 32}


def loaded(folder, loader="AutoModelForCausalLM"):
    import transformers

    options = {"dtype": "float32", "attn_implementation": "eager"}
    return getattr(transformers, loader).from_pretrained(folder, **options).requires_grad_(False)


def built(folder):
    return build_decoder(open_folder(folder.joinpath), 80)


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("llama3", {"rope_scaling": tiny.VARIANTS["llama3"][1]["rope_parameters"]}),
        ("linear", {"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2.0}, "sliding_window": 8}),
        ("mistral", {"rope_scaling": None, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0, "attention_factor": 0.8, **TRAINED}}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3moe", {"norm_topk_prob": False, "sliding_window": 8, "use_sliding_window": True}),
        ("qwen35", {"full_attention_interval": 4}),
        ("mistral3", {}),
        ("longrope", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **FACTORS}}),
        ("gemma2", {"query_pre_attn_scalar": 7}),
        ("gemma3", {"rope_local_base_freq": 50.0, "sliding_window_pattern": 3, "rope_scaling": LINEAR}),
        ("gemma4moe", {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("gpt-oss", {"swiglu_limit": 2.0}),
        ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}),
        ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": tiny.HIDDEN, "intermediate_size": 1}),
    ],
)  # fmt: skip
def test_older_keys_and_those_that_are_left_out(tmp_path, variant, keys):
    tiny.reference(variant).save_pretrained(tmp_path)
    change_config(tmp_path, (*OLD_KEYS, "rms_norm_eps"), **keys)
    assert error_of_folder(tmp_path, loaded(tmp_path)) < 1e-4


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_defaults_are_those_of_transformers(model_type):
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    theirs, rope = config.to_dict(), config.rope_parameters
    theirs = {**rope.get("full_attention", rope), **theirs}
    if model_type == "ministral3":  # Its own `rope_parameters` hide the base that others would get.
        theirs["rope_theta"] = config.default_theta
    theirs.setdefault("num_experts", theirs.get("num_local_experts"))
    if not theirs.get("use_sliding_window", True):  # The config has dropped it.
        theirs["sliding_window"] = type(config).sliding_window
    for key, value in defaults_of(model_type).items():
        if key == "rope_parameters":
            assert value.items() <= rope.items()
        elif value is not None and key in theirs:
            assert value == theirs[key], key


QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN3_VISION = {**QWEN_VISION, "out_hidden_size": tiny.WIDTH, "num_position_embeddings": 4}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}


def multimodal(model_type, variant, text_type, vision):
    text = tiny.options_of(variant, model_type=text_type, pad_token_id=tiny.VOCABULARY - 1)
    options = {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}
    return tiny.seeded({"model_type": model_type, **copy.deepcopy(options)}, "AutoModelForImageTextToText")


@pytest.mark.parametrize(
    ("model_type", "variant", "text_type", "vision"),
    [
        ("qwen2_vl", "qwen2vl", "qwen2_vl_text", {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 16}),
        ("qwen2_5_vl", "qwen2vl", "qwen2_5_vl_text", {**QWEN_VISION, "out_hidden_size": tiny.WIDTH}),
        ("qwen3_vl", "qwen3vl", "qwen3_vl_text", QWEN3_VISION),
        ("qwen3_vl_moe", "qwen3vlmoe", "qwen3_vl_moe_text", QWEN3_VISION),
        ("qwen3_5", "qwen35", "qwen3_5_text", QWEN3_VISION),
        ("qwen3_5_moe", "qwen35moe", "qwen3_5_moe_text", QWEN3_VISION),
        ("mistral3", "mistral", "mistral", VISION),
        ("mistral3", "mistral3", "ministral3", VISION),
        ("gemma4", "gemma4", "gemma4_text", {**VISION, "num_key_value_heads": 2, "position_embedding_size": 4}),
    ],
)
def test_the_text_part_of_a_multimodal_model(tmp_path, model_type, variant, text_type, vision):
    (network := multimodal(model_type, variant, text_type, vision)).save_pretrained(tmp_path)
    assert any("visual" in name or "vision" in name for name in read_tensors(tmp_path))
    assert error_of_folder(tmp_path, network) < 1e-4


def test_gemma_without_a_vision_tower(tmp_path):
    text = tiny.options_of("gemma4", model_type="gemma4_unified_text", hidden_size_per_layer_input=0, pad_token_id=0)
    network = tiny.seeded({"model_type": "gemma4_unified", "text_config": text}, "AutoModelForImageTextToText")
    network.save_pretrained(tmp_path)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"model.vision_embedder.patch_ln1.weight": ONES})
    assert error_of_folder(tmp_path, network) < 1e-4


def test_qwen_vl_with_no_text_config(tmp_path):
    (network := tiny.reference("qwen2vl")).save_pretrained(tmp_path)
    scaling = {"type": "mrope", "mrope_section": [2, 3, 3]}
    change_config(tmp_path, OLD_KEYS, model_type="qwen2_5_vl", rope_theta=tiny.BASE, rope_scaling=scaling)
    assert error_of_folder(tmp_path, network) < 1e-4


def test_gemma_with_its_older_names_and_a_short_config(tmp_path):
    tiny.reference("gemma3").save_pretrained(tmp_path)
    change_config(tmp_path, (*OLD_KEYS, "query_pre_attn_scalar", "final_logit_softcapping", "tie_word_embeddings"))
    network, text = loaded(tmp_path), json.loads((tmp_path / "config.json").read_text())
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, tensors | {"vision_tower.vision_model.post_layernorm.weight": np.ones(3, np.float64)})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert error_of_folder(tmp_path, network) < 1e-4
    assert facts_of(open_folder(tmp_path.joinpath))["context"] == 131072


@pytest.mark.parametrize(("variant", "transposed"), [("mixtral", False), ("qwen3moe", False), ("qwen3moe", True)])
def test_experts_in_two_stacks(tmp_path, variant, transposed):
    """Qwen's stack of gates is square here, so only the other shows which way they lie."""
    (network := tiny.reference(variant)).save_pretrained(tmp_path)
    assert any(".experts.1." in name for name in read_tensors(tmp_path))
    tensors = {name: weight.numpy() for name, weight in network.named_parameters()}
    stacks = {name: x.swapaxes(1, 2) for name, x in tensors.items() if transposed and x.ndim == 3}
    write_tensors(tmp_path, tensors | stacks)
    assert error_of_folder(tmp_path, network) < 1e-4


def test_a_tied_embedding_under_the_name_of_the_output(tmp_path):
    (network := tiny.reference("llama3")).save_pretrained(tmp_path)
    tensors, name = read_tensors(tmp_path), "model.embed_tokens.weight"
    write_tensors(tmp_path, tensors | {name: None, "lm_head.weight": tensors[name]})
    assert error_of_folder(tmp_path, network) < 1e-4


@pytest.mark.parametrize("positions", ["rope", "nope"])
def test_the_plain_models_of_granite_4(tmp_path, positions):
    own = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32}
    options = tiny.options_of("granite", model_type="granitemoehybrid", layer_types=["full_attention"] * 2, **own)
    tiny.seeded(options).save_pretrained(tmp_path)
    change_config(tmp_path, layer_types=["attention"] * 2, position_embedding_type=positions)
    assert error_of_folder(tmp_path, loaded(tmp_path)) < 1e-4
    for keys, message in [({"num_local_experts": 4}, "experts"), ({"layer_types": ["mamba", "attention"]}, "Mamba")]:
        change_config(tmp_path, **keys)
        with pytest.raises(gk.GraphkilnError, match=message):
            facts_of(open_folder(tmp_path.joinpath))


@pytest.mark.parametrize("keys", [{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}])
def test_layers_without_experts(tmp_path, keys):
    (network := tiny.seeded(tiny.options_of("qwen3moe", **keys))).save_pretrained(tmp_path)
    assert error_of_folder(tmp_path, network) < 1e-4


def test_experts_in_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (network := copy.deepcopy(tiny.reference("gpt-oss"))).save_pretrained(tmp_path)
    tensors, rng = read_tensors(tmp_path), np.random.default_rng(0)
    for name, weight in network.named_parameters():
        if weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = rng.integers(0, 256, (*shape, 16), np.uint8), rng.integers(121, 125, shape, np.uint8)
            weight.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32))
            tensors |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    write_tensors(tmp_path, tensors)
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    checkpoint = open_folder(tmp_path.joinpath)
    assert checkpoint.quantized
    assert build_decoder(checkpoint, 80).names["blk.0.ffn_down_exps.weight"].shape == (8, tiny.WIDTH, 2 * 17)
    assert error_of_folder(tmp_path, network) < 0.05  # Activations are rounded to 8 bits.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shards_of_halves_stay_in_their_files(tmp_path, dtype):
    import torch

    network = copy.deepcopy(tiny.reference("qwen2")).to(getattr(torch, dtype))
    network.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert error_of_folder(tmp_path, loaded(tmp_path)) < 1e-4
    weight = built(tmp_path).names["blk.0.ffn_up.weight"].attrs["value"]
    assert (weight.nbytes, weight.flags.writeable) == (2 * tiny.HIDDEN * tiny.WIDTH, False)
    sorted(tmp_path.glob("*.safetensors"))[1].unlink()
    with pytest.raises(gk.GraphkilnError, match=r"model-00002-of-.* is missing, though .*index.json lists it"):
        built(tmp_path)


@pytest.mark.parametrize(
    ("variant", "keys", "tensors", "message"),
    [
        ("qwen2", {"model_type": "mamba"}, {}, "architecture 'mamba' is not supported; graphkiln runs llama"),
        ("qwen2", {"model_type": None}, {}, "'model_type' must name the model's architecture"),
        ("qwen2", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, {}, "'mistral4' is not"),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, {}, "quantized by 'awq'"),
        ("qwen2", {"quantization": {"bits": 4}}, {}, "MLX's quantization"),
        ("qwen2", {"hidden_act": "relu"}, {}, "activation is not supported, and hidden_act is 'relu'"),
        ("qwen2", {"is_causal": False}, {}, "attention to later tokens"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope_scaling.type is 'dynamic'"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, {}, "a RoPE for each type of layer"),
        ("qwen2", {"rope_parameters": {"rope_theta": 1e-300}}, {}, "give a rate that is not finite"),
        ("qwen2", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor is not supported in qwen2"),
        ("qwen2", {"per_layer_config": {"1": {"head_dim": 8}}}, {}, "a config for each layer"),
        ("qwen2", {"hidden_size": "64"}, {}, "key 'hidden_size' must be one positive int, not '64'"),
        ("qwen2", {"intermediate_size": 32}, {}, r"gate_proj.weight' has shape \[96, 64\], but .* \[32, 64\]"),
        ("qwen2", {"num_hidden_layers": 1}, {}, "'model.layers.1.* has no place in the qwen2"),
        ("qwen2", {}, {"lm_head.weight": None}, "tensor 'lm_head.weight' is missing"),
        ("qwen2", {}, {"score.weight": ONES}, "'score.weight' has no place"),
        ("qwen2", {}, {"model.norm.weight": ONES.astype(np.int8)}, "'model.norm.weight' has type I8"),
        ("mistral", {"layer_types": ["full_attention", "chunked_attention"]}, {}, "'layer_types' must have"),
        ("mixtral", {}, {"model.layers.0.block_sparse_moe.experts.3.w2.weight": None}, "3.w2.weight' is missing"),
        ("gemma2", {"use_bidirectional_attention": True}, {}, "attention to later tokens"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 4}}}, {}, "per_layer_config.2.sliding_window is 4"),
        ("gemma4", {"num_kv_shared_layers": 3}, {}, "layer 2 reuses keys and values, but no earlier one"),
        ("longrope", {"rope_scaling": {"type": "longrope", **FACTORS}}, {}, "short_factor' must be a list of 8"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, variant, keys, tensors, message):
    tiny.reference(variant).save_pretrained(tmp_path)
    change_config(tmp_path, **keys)
    write_tensors(tmp_path, read_tensors(tmp_path) | tensors)
    with pytest.raises(gk.GraphkilnError, match=message):
        built(tmp_path)


def test_damaged_weights(tmp_path):
    tiny.reference("qwen2").save_pretrained(tmp_path)
    data = (path := tmp_path / "model.safetensors").read_bytes()
    for damaged, message in [
        (b"", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (data[:100], "truncated or damaged: it has 100 bytes"),
        (data[:-1], "truncated or damaged: tensor .* ends past it"),
        (data.replace(b'"shape":[64]', b'"shape":[-4]', 1), "damaged: it describes tensor"),
        (data[:8] + data[8:].replace(b"\n", b"\r\n"), r"damaged: \d+ of its bytes belong to no tensor"),
        (data.replace(b"[0,81920]", b"[4,81924]"), "damaged: 4 of its bytes belong to no tensor"),
        (data.replace(b"[81920,163840]", b"[81916,163836]"), "damaged: its tensors overlap"),
        (data.replace(b":", b";", 1), "JSON cannot be parsed"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(gk.GraphkilnError, match=f"model.safetensors: .*{message}"):
            built(tmp_path)
    path.unlink()
    with pytest.raises(gk.GraphkilnError, match=r"there is neither model\.safetensors nor"):
        built(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model.safetensors"}}')
    with pytest.raises(gk.GraphkilnError, match="is not the name of a safetensors file in the model's folder"):
        built(tmp_path)


@pytest.mark.parametrize("variant", ["llama3", "mistral3", "longrope", "gemma4", "gpt-oss", "qwen35moe", "lfm2"])
def test_a_config_with_an_odd_value_is_built_or_refused(tmp_path, variant):
    tiny.reference(variant).save_pretrained(tmp_path)
    text, rng, refused = (tmp_path / "config.json").read_text(), Random(0), 0
    for _ in range(rounds := 12):
        config = json.loads(text)
        section = rng.choice([config, config, config["rope_parameters"]])
        section[rng.choice(list(section))] = rng.choice(ODD_VALUES)
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            built(tmp_path)
        except gk.GraphkilnError:
            refused += 1
    assert 0 < refused < rounds


@pytest.mark.models
def test_smollm_from_its_published_checkpoint():
    network, tokenizer = reference()
    ids = tokenizer("The kiln was fired at dawn, and by noon the potters had 1,200 cups to glaze.").input_ids
    logits = gk.compile(f"hf://{SMOLLM}").run({"tokens": ids, "start": 0, "wanted": np.arange(len(ids))})["logits"]
    errors = map(relative_error, logits.reshape(len(ids), -1), tiny.expected_logits(network, ids))
    np.testing.assert_array_less(list(errors), 1e-4)
