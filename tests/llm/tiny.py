"""Small seeded language models: each as transformers has it, and as a GGUF file."""

import json
from functools import cache

import gguf
import numpy as np
import tokenizers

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


def tokenizer_metadata():
    model = json.loads(byte_level().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "ggml.model": "gpt2",
        "ggml.pre": "gpt-2",
        "ggml.tokens": tokens,
        "ggml.token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "ggml.bos_token_id": 0,
        "ggml.eos_token_id": 2,
        "chat_template": TEMPLATE,
    }


def write(path, variant="llama3", layers=2, metadata=(), tensors=(), types=()):
    """`metadata` and `tensors` replace the model's own, or remove them with None. `types` are by part of a name."""
    network, architecture = reference(variant, layers), VARIANTS[variant][0]
    size, rope = network.model.layers[0].self_attn.head_dim, network.config.rope_parameters
    own = {
        "block_count": layers,
        "context_length": 2048,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": size if size * HEADS != WIDTH else None,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": BASE,
        **({"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]} if variant == "linear" else {}),
    }
    keys = {f"{architecture}.{key}": value for key, value in own.items()}
    keys |= {f"tokenizer.{key}": value for key, value in tokenizer_metadata().items()} | dict(metadata)

    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers), {}
    for name, weight in network.named_parameters():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        weights[names.get_name(name, (".weight", ".bias"))] = weight.numpy()
    if variant == "llama3":
        plain = BASE ** (-np.arange(0, size, 2) / size)
        weights["rope_freqs.weight"] = np.float32(plain / network.model.rotary_emb.inv_freq.numpy())

    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture))
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (weights | dict(tensors)).items():
        if weight is not None:
            chosen = (kind for part, kind in dict(types).items() if part in name and weight.ndim == 2)
            kind = gguf.GGMLQuantizationType[next(chosen, "F32")]
            writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
