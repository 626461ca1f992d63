"""Small seeded language models: each as transformers has it, and as a GGUF file."""

import copy
from functools import cache

import numpy as np
import tokenizers

from benchmarks.gguf_files import prefixed, sizes_of, tensors_of, vocabulary_of, write_gguf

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
WINDOW = 24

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
}


@cache
def reference(variant, layers=None):
    import torch
    import transformers

    architecture, options = VARIANTS[variant]
    options = {**_DEFAULTS, "model_type": architecture, **copy.deepcopy(options)}
    if "full_attention" not in (rope := options.get("rope_parameters", {})):
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": BASE, **rope}
    config = transformers.AutoConfig.for_model(**options | ({"num_hidden_layers": layers} if layers else {}))
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        # Norms stay about where they start. With a low `dt_bias`, linear attention has a long memory.
        weight.normal_(weight.mean().item() if "norm" in name else -3 if "dt_bias" in name else 0, 0.2)
        weight.copy_(weight.half())  # So that an F16 file holds the same model.
    return network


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
    if variant == "llama3":
        scaled = network.model.rotary_emb.inv_freq.numpy()
        weights["rope_freqs.weight"] = np.float32(BASE ** (-np.arange(len(scaled)) / len(scaled)) / scaled)
    keys = prefixed(architecture, sizes) | prefixed("tokenizer", vocabulary()) | dict(metadata)

    def type_of(name):
        return next((kind for part, kind in dict(types).items() if part in name), "F32")

    architecture = keys.pop("general.architecture", architecture)
    return write_gguf(path, architecture, keys, weights | dict(tensors), type_of, split)
