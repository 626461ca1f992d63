"""Small seeded language models: each as transformers has it, and as a GGUF file."""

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

# name: the architecture, and its options in transformers
VARIANTS = {
    "llama3": ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", **_LLAMA3}}),
    "linear": ("llama", {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


@cache
def reference(variant, layers=2):
    import torch
    import transformers

    architecture, options = VARIANTS[variant]
    rope = {"rope_type": "default", "rope_theta": BASE, **options.get("rope_parameters", {})}
    config = transformers.AutoConfig.for_model(
        architecture,
        **{"tie_word_embeddings": False, **options, "rope_parameters": rope},
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        rms_norm_eps=1e-5,
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.normal_(1 if "norm" in name else 0, 0.2)
        weight.copy_(weight.half())  # So that an F16 file holds the same model.
    return network


def expected_logits(network, ids):
    """At every position."""
    import torch

    return network(torch.tensor([list(ids)])).logits[0].numpy()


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


def write(path, variant="llama3", layers=2, metadata=(), tensors=(), types=()):
    """`metadata` and `tensors` replace the model's own, or remove them with None. `types` are by part of a name."""
    network, (architecture, options) = reference(variant, layers), VARIANTS[variant]
    sizes = sizes_of(network.config) | {"attention.key_length": options.get("head_dim")}
    weights = tensors_of(network, architecture)
    if variant == "linear":
        sizes |= {"rope.scaling.type": "linear", "rope.scaling.factor": options["rope_parameters"]["factor"]}
    if variant == "llama3":
        scaled = network.model.rotary_emb.inv_freq.numpy()
        weights["rope_freqs.weight"] = np.float32(BASE ** (-np.arange(len(scaled)) / len(scaled)) / scaled)
    keys = prefixed(architecture, sizes) | prefixed("tokenizer", vocabulary()) | dict(metadata)

    def type_of(name):
        return next((kind for part, kind in dict(types).items() if part in name), "F32")

    return write_gguf(path, keys.pop("general.architecture", architecture), keys, weights | dict(tensors), type_of)
