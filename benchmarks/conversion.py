"""A model of transformers with the keys and tensors that llama.cpp's converter gives it."""

import math

import numpy as np

_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite")  # Their files have the pairs of RoPE side by side.
_OFFSET_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")  # In transformers, their norms add 1 to the weights.
# Tensors that the `gguf` package's table of names does not find as transformers calls them.
_RENAMED = {"dt_bias": "dt_proj.bias", "_proj_bias": "_proj.bias"}
_GEMMA4_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def tensors_of(network, architecture: str) -> dict:
    import gguf

    config, tensors = network.config, _rope_tensors(network)
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    scalars = [(name, weight) for name, weight in network.named_buffers() if "layer_scalar" in name]
    for name, weight in [*network.named_parameters(), *scalars]:
        for part, value in _converted(network, architecture, name, weight).items():
            for old, new in _RENAMED.items():
                part = part.replace(old, new)
            if scale := _GEMMA4_SCALES.get(part.split(".", 3)[-1]):
                own = f"blk.{part.split('.')[2]}.{scale}"
            else:
                is_bare = not part.endswith((".weight", ".bias", "A_log"))
                own = names.get_name(f"{part}.weight" if is_bare else part, (".weight", ".bias"))
            tensors[own] = value.contiguous().numpy()
    return tensors


def _converted(network, architecture: str, name: str, weight) -> dict:
    """What one tensor becomes, still under the names of transformers."""
    if architecture in _INTERLEAVED and ("q_proj" in name or "k_proj" in name):
        half = network.model.layers[0].self_attn.head_dim // 2
        return {name: weight.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)}
    if "linear_attn" in name:
        return {name: _of_linear_attention(network.config, name, weight)}
    if architecture in _OFFSET_NORMS and "norm" in name:
        return {name: weight + 1}
    if architecture == "gpt-oss" and ".experts." in name and weight.ndim == 3:
        weight = weight.transpose(1, 2)
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        gate, up = (weight[:, 0::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    return {name: weight.squeeze() if "shared_expert_gate" in name or "conv.conv" in name else weight}


def _of_linear_attention(config, name: str, weight):
    """transformers keeps the heads of values that share keys together, and GGUF has them take turns."""
    import torch

    if "norm" in name:
        return weight
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    keys = 2 * key_heads * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
    axis = 1 if "out_proj" in name else 0
    values = torch.arange(keys, weight.shape[axis]).reshape(key_heads, heads // key_heads, -1)
    weight = weight.index_select(axis, torch.cat([torch.arange(keys), values.transpose(0, 1).flatten()]))
    return -weight.exp() if "A_log" in name else weight.squeeze(1) if "conv1d" in name else weight


def _main_rope(config) -> dict:
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _rope_tensors(network) -> dict:
    """By how much each pair is slowed."""
    rope, rotary = _main_rope(network.config), network.model.rotary_emb
    match rope["rope_type"]:
        case "llama3":
            rates = rotary.inv_freq.numpy()
            plain = rope["rope_theta"] ** (-np.arange(len(rates)) / len(rates))
            return {"rope_freqs.weight": np.float32(plain / rates)}
        case "proportional":
            return {"rope_freqs.weight": np.float32(np.where(rotary.full_attention_inv_freq.numpy(), 1, 1e30))}
        case "longrope":
            return {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    return {}


def sizes_of(config) -> dict:
    """The metadata keys that start with the architecture's name, without that. Those that do not apply are None."""
    given, rope = config.to_dict().get, _main_rope(config)
    head_size, scaled = given("head_dim"), rope["rope_type"] in ("linear", "yarn")
    rotated_share = rope.get("partial_rotary_factor")
    sizes = {
        "block_count": given("num_hidden_layers"),
        "context_length": given("max_position_embeddings"),
        "embedding_length": given("hidden_size"),
        "feed_forward_length": given("intermediate_size"),
        "attention.head_count": given("num_attention_heads"),
        "attention.head_count_kv": given("num_key_value_heads"),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": given("norm_eps") or given("rms_norm_eps"),
        "attention.sliding_window": given("sliding_window"),
        "attention.rope_pattern": given("no_rope_layers") and list(map(bool, given("no_rope_layers"))),
        "attention.scale": given("attention_multiplier"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "attn_logit_softcapping": given("attn_logit_softcapping"),
        "final_logit_softcapping": given("final_logit_softcapping"),
        "embedding_scale": given("embedding_multiplier"),
        "residual_scale": given("residual_multiplier"),
        "logit_scale": given("logits_scaling"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        "rope.dimension_count": rotated_share
        and int(rotated_share * (head_size or config.hidden_size // config.num_attention_heads)),
        "rope.dimension_sections": [*rope["mrope_section"], 0] if "mrope_section" in rope else None,
        "rope.scaling.type": rope["rope_type"] if scaled else None,
        "rope.scaling.factor": rope["factor"] if scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings") if scaled else None,
        **{f"rope.scaling.yarn_{key}": rope.get(key) for key in ("beta_fast", "beta_slow", "truncate")},
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "expert_count": given("num_experts") or given("num_local_experts"),
        "expert_used_count": given("num_experts_per_tok") or given("top_k_experts"),
        "expert_feed_forward_length": given("moe_intermediate_size"),
        "expert_shared_feed_forward_length": given("shared_expert_intermediate_size"),
        "ssm.conv_kernel": given("linear_conv_kernel_dim"),
        "ssm.state_size": given("linear_key_head_dim"),
        "ssm.group_count": given("linear_num_key_heads"),
        "ssm.time_step_rank": (heads := given("linear_num_value_heads")),
        "ssm.inner_size": heads and heads * config.linear_value_head_dim,
    }
    return sizes | _own_sizes(config)


def _own_sizes(config) -> dict:
    """Those that one family alone has, or has in its own way."""
    match config.model_type:
        case "gpt_oss":
            return {"expert_feed_forward_length": config.intermediate_size}
        case "phi3":
            trained = config.original_max_position_embeddings
            gain = math.sqrt(1 + math.log(config.max_position_embeddings / trained, trained))
            return {
                "attention.sliding_window": config.sliding_window or 0,
                "rope.scaling.original_context_length": trained,
                "rope.scaling.attn_factor": gain if "long_factor" in config.rope_parameters else None,
            }
        case "lfm2":
            multiple = config.block_multiple_of
            return {
                "attention.head_count_kv": [
                    0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types
                ],
                "feed_forward_length": math.ceil(2 * config.intermediate_size // 3 / multiple) * multiple,
                "shortconv.l_cache": config.conv_L_cache,
            }
        case "gemma4_text":
            return _gemma4_sizes(config)
    return {}


def _gemma4_sizes(config) -> dict:
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    first_shared = len(layers) - config.num_kv_shared_layers
    doubled = [config.use_double_wide_mlp and number >= first_shared for number in range(len(layers))]
    head_keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
    return {
        **dict.fromkeys(head_keys, layers[-1].head_dim),
        **{f"{key}_swa": layers[0].head_dim for key in head_keys},
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": [config.intermediate_size * (2 if wide else 1) for wide in doubled],
    }
