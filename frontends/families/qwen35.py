"""Qwen 3.5: linear attention in most layers, gated heads in the others, and experts beside a shared one."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from graphkiln.frontends import ops
from graphkiln.frontends.families.qwen2 import Qwen
from graphkiln.frontends.families.qwen3 import qwen_experts
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Heads
from graphkiln.frontends.transformer.experts import mix_experts
from graphkiln.frontends.transformer.feed_forward import dense
from graphkiln.frontends.transformer.layers import Layer, has_type
from graphkiln.frontends.transformer.linear_attention import linear_attention, read_recurrence
from graphkiln.frontends.transformer.weights import Weights


class Qwen35(Qwen):
    tensors: ClassVar = {
        **Qwen.tensors,
        "blk.{}.attn_qkv": "layers.{}.linear_attn.in_proj_qkv",
        "blk.{}.attn_gate": "layers.{}.linear_attn.in_proj_z",
        "blk.{}.ssm_beta": "layers.{}.linear_attn.in_proj_b",
        "blk.{}.ssm_alpha": "layers.{}.linear_attn.in_proj_a",
        "blk.{}.ssm_conv1d": "layers.{}.linear_attn.conv1d",
        "blk.{}.ssm_dt": "layers.{}.linear_attn.dt",
        "blk.{}.ssm_a": "layers.{}.linear_attn.A_log",
        "blk.{}.ssm_norm": "layers.{}.linear_attn.norm",
        "blk.{}.ssm_out": "layers.{}.linear_attn.out_proj",
        "blk.{}.ffn_gate_inp_shexp": "layers.{}.mlp.shared_expert_gate",
        "blk.{}.ffn_gate_shexp": "layers.{}.mlp.shared_expert.gate_proj",
        "blk.{}.ffn_up_shexp": "layers.{}.mlp.shared_expert.up_proj",
        "blk.{}.ffn_down_shexp": "layers.{}.mlp.shared_expert.down_proj",
    }
    ffn_norm = "post_attention_norm"
    partial_rope = True

    @cached_property
    def weights(self) -> Weights:
        return replace(super().weights, norm_offset=0 if self.checkpoint.is_gguf else 1)

    def mix(self, layer: Layer, x: Tensor) -> Tensor:
        if self.is_recurrent(layer):
            return linear_attention(self.weights, self.batch, layer, x, read_recurrence(self.checkpoint))
        return super().mix(layer, x)

    def is_recurrent(self, layer: Layer) -> bool:
        if (listed := has_type(self.config, layer, "linear_attention")) is not None:
            return listed
        if self.config.get("attention.recurrent_layers") is not None:
            return bool(self.config.for_each_layer("attention.recurrent_layers", False, True)[layer.number])
        return not layer.ends(self.config.size("full_attention_interval", 4))

    def attention(self, layer: Layer, x: Tensor, heads: Heads) -> Tensor:
        """Each head of q is followed by a gate for that head's result."""
        keys = heads.kv_count, heads.size
        q, k, v = self.project_heads(layer, x, {"q": (heads.count, 2 * heads.size), "k": keys, "v": keys})
        q, gate = q[..., : heads.size], q[..., heads.size :]
        q, k = self.norm_heads(layer, q, k)
        return self.attend(layer, self.rotate(layer, "q", q), self.rotate(layer, "k", k), v) * ops.sigmoid(gate)


class Qwen35Moe(Qwen35):
    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        weights, config = self.weights, self.config
        mixed = mix_experts(weights, layer, x, qwen_experts(config))
        hidden = config.count("shared_expert_intermediate_size") or config.size("intermediate_size")
        with self.builder.scope(f"{layer}.ffn_gate_inp_shexp") as name:
            score = (x * weights.values(f"{name}.weight", self.width)).sum(-1, keepdims=True)
            shared = dense(weights, layer, x, hidden, suffix="_shexp")
            return mixed + shared * ops.sigmoid(self.builder.name(name, score))
