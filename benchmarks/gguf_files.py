"""SmolLM2-135M as GGUF files. F16 is converted from the published weights, and llama.cpp quantizes that."""

import json
from functools import partial
from pathlib import Path

from benchmarks.models import cached

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZED = ("Q8_0", "Q4_0", "Q4_K_M")  # The width, 576, is no multiple of 256, so most of the last is Q5_0.


def gguf_path(kind: str) -> Path:
    return cached(f"smollm2-135m-{kind}.gguf", _convert if kind == "F16" else partial(_quantize, kind))


def reference():
    """The float32 model and its tokenizer. `AutoTokenizer` would drop the published rule that splits off digits."""
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32").requires_grad_(False)
    return network, transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM)


def greedy_ids(network, prompt: list[int], count: int) -> list[int]:
    import torch

    ids, options = torch.tensor([prompt]), {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    mask = torch.ones_like(ids)  # Without one, a token that also serves as padding would be hidden.
    return network.generate(ids, attention_mask=mask, **options)[0, len(prompt) :].tolist()


def tensors_of(network, architecture: str) -> dict:
    """A model's weights as GGUF has them: by its names and, for `llama`, with the pairs of RoPE side by side."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], network.config.num_hidden_layers)
    half, tensors = network.model.layers[0].self_attn.head_dim // 2, {}
    for name, weight in network.named_parameters():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            weight = weight.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, (".weight", ".bias"))] = weight.numpy()
    return tensors


def sizes_of(config) -> dict:
    """The metadata keys that start with the architecture's name, without that."""
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def vocabulary_of(tokenizer, pre: str) -> dict:
    """The metadata keys that start with `tokenizer.`, without that, for a byte-level `tokenizers.Tokenizer`."""
    described = json.loads(tokenizer.to_str())
    tokens = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    control = {token["content"] for token in described["added_tokens"] if token["special"]}
    return {
        "ggml.model": "gpt2",
        "ggml.pre": pre,
        "ggml.tokens": tokens,
        "ggml.token_type": [3 if token in control else 1 for token in tokens],
        "ggml.merges": [" ".join(pair) for pair in described["model"]["merges"]],
    }


def prefixed(prefix: str, keys: dict) -> dict:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def write_gguf(path: Path, architecture: str, metadata: dict, tensors: dict, type_of) -> Path:
    """`type_of` gives a matrix's type from its name. Keys and tensors that are None are left out."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in tensors.items():
        if weight is not None:
            kind = gguf.GGMLQuantizationType[type_of(name) if weight.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert(path: Path) -> None:
    network, tokenizer = reference()
    vocabulary = vocabulary_of(tokenizer.backend_tokenizer, "smollm") | {
        "ggml.bos_token_id": tokenizer.bos_token_id,
        "ggml.eos_token_id": tokenizer.eos_token_id,
        "ggml.add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
    metadata = prefixed("llama", sizes_of(network.config)) | prefixed("tokenizer", vocabulary)
    write_gguf(path, "llama", metadata, tensors_of(network, "llama"), lambda name: "F16")


def _quantize(kind: str, path: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(gguf_path("F16")), bytes(path), options) != 0:
        raise SystemExit(f"llama.cpp failed to make the {kind} file")
