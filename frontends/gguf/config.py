"""A GGUF file's metadata as a config."""

from collections.abc import Mapping
from typing import Any

from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.gguf.file import GgufFile

# GGUF's names for the keys of transformers.
_KEYS = {
    "attention_multiplier": "attention.scale",
    "conv_L_cache": "shortconv.l_cache",
    "embedding_multiplier": "embedding_scale",
    "head_dim": "attention.key_length",
    "hidden_size": "embedding_length",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "intermediate_size": "feed_forward_length",
    "is_causal": "attention.causal",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "logits_scaling": "logit_scale",
    "max_position_embeddings": "context_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "no_rope_layers": "attention.rope_pattern",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_hidden_layers": "block_count",
    "num_key_value_heads": "attention.head_count_kv",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "residual_multiplier": "residual_scale",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "top_k_experts": "expert_used_count",
}


class GgufConfig(Config):
    """The keys that start with `prefix`, which is the name of the architecture."""

    noun = "metadata key"

    def __init__(self, file: GgufFile, prefix: str, defaults: Mapping[str, Any] | None = None) -> None:
        self.file, self.prefix, self.defaults = file, prefix, defaults or {}

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.get(self.spelled(key), self.defaults.get(key, default))

    def spelled(self, key: str) -> str:
        return f"{self.prefix}.{_KEYS.get(key, key)}"
