"""SmolLM2 as GGUF files. F16 is converted from the published weights, and llama.cpp quantizes that."""

import ctypes
import json
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.conversion import sizes_of, tensors_of
from benchmarks.models import cached

SMALL, LARGE = "135M", "1.7B"
_REPOSITORY = "HuggingFaceTB/SmolLM2-{}-Instruct"
SMOLLM = _REPOSITORY.format(SMALL)
QUANTIZED = ("Q8_0", "Q4_0", "Q4_K_M")  # The width, 576, is no multiple of 256, so most of the last is Q5_0.
OTHER_TYPES = ("Q4_1", "Q5_1", "Q5_K_M", "Q3_K_M", "Q2_K", "IQ4_NL", "IQ4_XS", "MXFP4")  # For `pure` files.
GRID_TYPES = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")  # Each takes llama.cpp minutes to make.
_FILE_TYPES = {"MXFP4": "MXFP4_MOE", "IQ2_S": "IQ2_M"}  # Where llama.cpp has another name.
_PADDED_WIDTH = 768
_UNQUANTIZED = ("ssm_conv1d", "shortconv.conv", "ffn_gate_inp", "bias")


def gguf_path(kind: str, pure: bool = False, size: str = SMALL) -> Path:
    """With `pure`, every matrix has the one type: zeros pad the model to whole blocks, and its function is the same."""
    write = partial(_convert, pure, size) if kind == "F16" else partial(_quantize, kind, pure, size)
    return cached(f"smollm2-{size.lower()}-{'pure-' * pure}{kind}.gguf", write)


def plain_q8_path() -> Path:
    """Every matrix is Q8_0, as the `gguf` package rounds it. That needs no llama.cpp."""
    return cached("smollm2-135m-plain-Q8_0.gguf", partial(_convert, False, SMALL, kind="Q8_0"))


def reference(size: str = SMALL):
    """The float32 model and its tokenizer. `AutoTokenizer` would drop the published rule that splits off digits."""
    import transformers

    name = _REPOSITORY.format(size)
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)
    return network, transformers.PreTrainedTokenizerFast.from_pretrained(name)


def dequantized(kind: str, size: str = SMALL):
    """The float32 model, with the weights that a file has."""
    import gguf
    import torch

    network, _ = reference(size)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(gguf_path(kind, size=size)).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, network.config.num_hidden_layers)
    for name, weight in network.named_parameters():
        tensor = tensors[names.get_name(name, (".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            half = network.model.layers[0].self_attn.head_dim // 2
            values = values.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        weight.copy_(values)
    return network


def greedy_ids(network, prompt: list[int], count: int) -> list[int]:
    import torch

    ids, options = torch.tensor([prompt]), {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    mask = torch.ones_like(ids)  # Without one, a token that also serves as padding would be hidden.
    return network.generate(ids, attention_mask=mask, **options)[0, len(prompt) :].tolist()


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


def write_gguf(path: Path, architecture: str, metadata: dict, tensors: dict, type_of, split: int = 0) -> Path:
    """`type_of` gives a matrix's type from its name. Keys and tensors that are None are left out.

    With `split`, each file has that many tensors, and the first one's path is returned.
    """
    import gguf

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in tensors.items():
        if weight is not None:
            plain = weight.ndim < 2 or any(part in name for part in _UNQUANTIZED)
            kind = gguf.GGMLQuantizationType["F32" if plain else type_of(name)]
            writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def padded(sizes: dict, tensors: dict, width: int) -> tuple[dict, dict]:
    """The sizes and tensors of a wider `llama` with the same function. What it gains, whole heads too, is all zeros."""
    narrow, head_size = sizes["embedding_length"], sizes["embedding_length"] // sizes["attention.head_count"]
    kv_heads = sizes["attention.head_count_kv"] * width // narrow
    share = narrow / width  # The zeros lower each mean square to this much of what it was.

    def pad(name, weight):
        if weight.ndim == 1:
            return np.pad(weight * share**0.5, (0, width - narrow))
        rows, columns = (width if length == narrow else length for length in weight.shape)
        rows = kv_heads * head_size if "attn_k" in name or "attn_v" in name else rows
        return np.pad(weight, [(0, rows - weight.shape[0]), (0, columns - weight.shape[1])])

    wider = {
        "embedding_length": width,
        "attention.head_count": width // head_size,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": sizes["attention.layer_norm_rms_epsilon"] * share,
    }
    return sizes | wider, {name: pad(name, weight) for name, weight in tensors.items()}


def _convert(pad: bool, size: str, path: Path, kind: str = "F16") -> None:
    network, tokenizer = reference(size)
    vocabulary = vocabulary_of(tokenizer.backend_tokenizer, "smollm") | {
        "ggml.bos_token_id": tokenizer.bos_token_id,
        "ggml.eos_token_id": tokenizer.eos_token_id,
        "ggml.add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
    sizes, tensors = sizes_of(network.config), tensors_of(network, "llama")
    if pad:
        sizes, tensors = padded(sizes, tensors, _PADDED_WIDTH)
    write_gguf(path, "llama", prefixed("llama", sizes) | prefixed("tokenizer", vocabulary), tensors, lambda name: kind)


def _quantize(kind: str, pure: bool, size: str, path: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{_FILE_TYPES.get(kind, kind)}"), pure
    source = gguf_path("F16", pure, size)
    if kind in GRID_TYPES:
        options.imatrix = _equal_importance(source)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), options) != 0:
        raise SystemExit(f"llama.cpp failed to make the {kind} file")


def _equal_importance(path: Path):
    """llama.cpp makes the smallest types only if it is told how much each input of each matrix matters."""
    import gguf
    from llama_cpp import llama_model_imatrix_data as entry

    depths = {tensor.name.encode(): int(tensor.shape[0]) for tensor in gguf.GGUFReader(path).tensors}
    entries = [entry(name, (ctypes.c_float * depth)(*[1] * depth), depth) for name, depth in depths.items()]
    return (entry * (len(entries) + 1))(*entries)  # An empty one ends them.
