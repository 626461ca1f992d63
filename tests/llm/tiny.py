"""Small seeded language models: each as transformers has it, and as a GGUF file."""

import copy
from functools import cache

import numpy as np
import tokenizers

from benchmarks.conversion import sizes_of, tensors_of
from benchmarks.gguf_files import prefixed, vocabulary_of, write_gguf

WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY, BASE = 64, 96, 4, 2, 320, 500.0
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = "It's 2024: we'LL pay 1234567.89 for the café's crème brûlée,  naïvely.\n\n\t你好，世界 こんにちは 🦙👩‍🚀 ½  "  # noqa: RUF001
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_DEFAULTS = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
_QWEN35 = {
    "rms_norm_eps": 1e-6,  # As published. transformers has this in the norms of linear attention's q and k regardless.
    "head_dim": 32,
    "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
WINDOW, SWITCH = 24, 40
_SECTIONS = {"rope_parameters": {"mrope_section": [6, 5, 5]}}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": 5.0}
_GEMMA4 = {
    **_GEMMA,
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": BASE},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}

# name: the architecture, and its options in transformers
VARIANTS = {
    "llama3": ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", **_LLAMA3}}),
    "linear": ("llama", {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("llama", {"model_type": "mistral", "sliding_window": WINDOW}),
    "partial": ("llama", {"model_type": "glm", "head_dim": 16, "rope_parameters": {"partial_rotary_factor": 0.5}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "yarn": ("qwen3", {"head_dim": 32, "max_position_embeddings": 2048, "rope_parameters": _YARN}),
    "yarn_betas": (
        "qwen2",
        {
            "max_position_embeddings": 2048,
            "rope_parameters": {**_YARN, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        },
    ),
    "gemma3": (
        "gemma3",
        {
            "model_type": "gemma3_text",
            "num_hidden_layers": 7,
            "tie_word_embeddings": True,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": WINDOW,
            "final_logit_softcapping": 5.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": BASE},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "qwen3moe": ("qwen3moe", {"model_type": "qwen3_moe", "head_dim": 32, **_EXPERTS}),
    "qwen35": ("qwen35", {"model_type": "qwen3_5_text", "num_hidden_layers": 4, **_QWEN35}),
    "qwen35moe": (
        "qwen35moe",
        {
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 4,
            "shared_expert_intermediate_size": 64,
            **_QWEN35,
            **_EXPERTS,
        },
    ),
    "qwen2vl": ("qwen2vl", {"model_type": "qwen2", "rope_parameters": {"mrope_section": [2, 3, 3]}}),
    "qwen3vl": ("qwen3vl", {"model_type": "qwen3", "head_dim": 32, **_SECTIONS}),
    "qwen3vlmoe": ("qwen3vlmoe", {"model_type": "qwen3_moe", "head_dim": 32, **_SECTIONS, **_EXPERTS}),
    "mixtral": ("llama", {"model_type": "mixtral", "num_local_experts": 4}),
    "mistral3": (
        "mistral3",
        {
            "model_type": "ministral3",
            "head_dim": 32,
            "max_position_embeddings": 128,
            "rope_parameters": {
                **_YARN,
                "original_max_position_embeddings": 32,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "phi3": ("phi3", {"sliding_window": WINDOW}),
    "longrope": (
        "phi3",
        {
            "max_position_embeddings": 1280,
            "original_max_position_embeddings": SWITCH,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.0, 1.25, 1.5, 1.75, 2.0],
                "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
            },
        },
    ),
    "gemma2": ("gemma2", {**_GEMMA, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}),
    "gemma4": (
        "gemma4",
        {
            **_GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4moe": (
        "gemma4",
        {
            **_GEMMA4,
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
    ),
    "gpt-oss": (
        "gpt-oss",
        {
            "model_type": "gpt_oss",
            "head_dim": 32,
            "intermediate_size": WIDTH,
            "sliding_window": WINDOW,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "max_position_embeddings": 2048,
            "rope_parameters": _YARN,
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.125, "residual_multiplier": 0.5, "logits_scaling": 4.0},
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "block_multiple_of": 32,
            "tie_word_embeddings": True,
        },
    ),
}


def options_of(variant, **changes):
    """The arguments of its config in transformers."""
    architecture, options = VARIANTS[variant]
    options = copy.deepcopy({**_DEFAULTS, "model_type": architecture, **options, **changes})
    if "full_attention" not in (rope := options.get("rope_parameters", {})):
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": BASE, **rope}
    return options


def seeded(options, loader="AutoModelForCausalLM"):
    """Only eager attention has Gemma 2's cap on scores."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**options)
    network = getattr(transformers, loader).from_config(config, attn_implementation="eager")
    network.eval().requires_grad_(False)
    scalars = [(name, weight) for name, weight in network.named_buffers() if "layer_scalar" in name]
    for name, weight in [*network.named_parameters(), *scalars]:
        # Norms and scales stay about where they start. With a low `dt_bias`, linear attention has a long memory.
        stays = "norm" in name or "scal" in name
        weight.normal_(weight.mean().item() if stays else -3 if "dt_bias" in name else 0, 0.2)
        if config.model_type == "gpt_oss" and "gate_up" in name:
            weight *= 3  # So that its limit on activations is reached.
        weight.copy_(weight.half())  # So that an F16 file holds the same model.
    return network


@cache
def reference(variant, layers=None):
    return seeded(options_of(variant, **({"num_hidden_layers": layers} if layers else {})))


def expected_logits(network, ids):
    """At every position."""
    import torch

    return network(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


@cache
def byte_level():
    """A tokenizer with GPT-2's splitting, trained on `TEXT`."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = split, tokenizers.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": split.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY, **options))
    return tokenizer


def vocabulary(**changes):
    """The metadata under `tokenizer.`. `changes` are to the keys under `tokenizer.ggml.`."""
    own = {"bos_token_id": 0, "eos_token_id": 2}
    return vocabulary_of(byte_level(), "gpt-2") | prefixed("ggml", own | changes) | {"chat_template": TEMPLATE}


def write(path, variant="llama3", layers=None, metadata=(), tensors=(), types=(), split=0):
    """`metadata` and `tensors` replace the model's own, or remove them with None. `types` are by part of a name."""
    network, (architecture, _) = reference(variant, layers), VARIANTS[variant]
    sizes, weights = sizes_of(network.config), tensors_of(network, "qwen2" if variant == "partial" else architecture)
    if variant == "partial":  # GLM's pairs are side by side already, and its gate is the first half of `ffn_up`.
        for name in [name for name in weights if "ffn_up" in name]:
            weights[name.replace("up", "gate")], weights[name] = np.split(weights[name], 2)
    keys = prefixed(architecture, sizes) | prefixed("tokenizer", vocabulary()) | dict(metadata)

    def type_of(name):
        return next((kind for part, kind in dict(types).items() if part in name), "F32")

    architecture = keys.pop("general.architecture", architecture)
    return write_gguf(path, architecture, keys, weights | dict(tensors), type_of, split)
