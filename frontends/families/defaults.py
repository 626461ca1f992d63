"""The values that transformers gives to the keys that a `config.json` leaves out, for each `model_type`."""

from typing import Any

_COLUMNS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "max_position_embeddings", "rms_norm_eps", "rope_theta", "sliding_window", "tie_word_embeddings"),
)
# fmt: off
_ROWS = {
    "gemma2":              (2304,  9216, 26,  8,    4,  256,   8192, 1e-6,   1e4, 4096,  True),
    "gemma3_text":         (2304,  9216, 26,  8,    4,  256, 131072, 1e-6,   1e6, 4096,  True),
    "gemma4_text":         (2304,  9216, 30,  8,    4,  256, 131072, 1e-6,  None,  512,  True),
    "gemma4_unified_text": (2304,  9216, 30,  8,    4,  256, 262144, 1e-6,  None, 1024,  True),
    "gpt_oss":             (2880,  2880, 36, 64,    8,   64, 131072, 1e-5, 1.5e5,  128, False),
    "granite":             (4096, 11008, 32, 32, None, None,   2048, 1e-6,   1e4, None, False),
    "granitemoehybrid":    (4096, 11008, 32, 32, None, None,   2048, 1e-6,   1e4, None, False),
    "lfm2":                (2560, 12288, 32, 32,    8, None, 128000, None,   1e6, None,  True),
    "llama":               (4096, 11008, 32, 32, None, None,   2048, 1e-6,   1e4, None, False),
    "ministral":           (4096, 14336, 32, 32,    8, None, 131072, 1e-6,   1e4, 4096, False),
    "ministral3":          (4096, 14336, 34, 32,    8,  128, 262144, 1e-5,   1e4, None, False),
    "mistral":             (4096, 14336, 32, 32,    8, None, 131072, 1e-6,   1e4, 4096, False),
    "mixtral":             (4096, 14336, 32, 32,    8, None, 131072, 1e-5,   1e6, None, False),
    "phi3":                (3072,  8192, 32, 32, None, None,   4096, 1e-5,   1e4, None, False),
    "qwen2":               (4096, 22016, 32, 32,   32, None,  32768, 1e-6,   1e4, 4096, False),
    "qwen2_5_vl_text":     (8192, 29568, 80, 64,    8, None,  32768, 1e-5,   1e6, 4096, False),
    "qwen2_vl_text":       (8192, 29568, 80, 64,    8, None,  32768, 1e-5,   1e6, 4096, False),
    "qwen3":               (4096, 22016, 32, 32,   32,  128,  32768, 1e-6,   1e4, 4096, False),
    "qwen3_5_moe_text":    (2048,  None, 40, 16,    2,  256,  32768, 1e-6,   1e4, None, False),
    "qwen3_5_text":        (4096, 12288, 32, 16,    4,  256,  32768, 1e-6,   1e4, None, False),
    "qwen3_moe":           (2048,  6144, 24, 32,    4, None,  32768, 1e-6,   1e4, 4096, False),
    "qwen3_vl_moe_text":   (2048,  5632, 24, 16,   16, None, 128000, 1e-6,   5e5, None,  True),
    "qwen3_vl_text":       (4096, 22016, 32, 32,   32,  128, 128000, 1e-6,   5e5, None, False),
    "smollm3":             (2048, 11008, 36, 16,    4, None,  32768, 1e-6,   2e6, None,  True),
}
# fmt: on
_QWEN35 = {
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GEMMA4 = {
    "global_head_dim": 512,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_OTHERS: dict[str, dict[str, Any]] = {
    "gemma2": {"query_pre_attn_scalar": 256, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    "gemma3_text": {"query_pre_attn_scalar": 256, "rope_local_base_freq": 1e4},
    "gemma4_text": {**_GEMMA4, "hidden_size_per_layer_input": 256},
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": {
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    "granite": {"attention_multiplier": 1.0},
    "granitemoehybrid": {"attention_multiplier": 1.0, "num_local_experts": 8, "shared_intermediate_size": 1024},
    "lfm2": {"norm_eps": 1e-5, "conv_L_cache": 3},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "mixtral": {"num_experts": 8, "num_experts_per_tok": 2},
    "phi3": {"original_max_position_embeddings": 4096},
    "qwen2": {"max_window_layers": 28},
    "qwen2_5_vl_text": {"max_window_layers": 80},
    "qwen2_vl_text": {"max_window_layers": 80},
    "qwen3": {"max_window_layers": 28},
    "qwen3_5_moe_text": {
        **_QWEN35,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen3_5_text": _QWEN35,
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3_vl_moe_text": {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
}


def defaults_of(model_type: str) -> dict[str, Any]:
    return dict(zip(_COLUMNS, _ROWS[model_type], strict=True)) | _OTHERS.get(model_type, {})
