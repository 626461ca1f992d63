"""Qwen3, with or without experts, and the text part of its VL models."""

from dataclasses import replace

from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.families.qwen2 import Qwen
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Heads
from graphkiln.frontends.transformer.experts import Experts, mix_experts, read_experts
from graphkiln.frontends.transformer.layers import Layer


class Qwen3(Qwen):
    def project(self, layer: Layer, x: Tensor, heads: Heads) -> list[Tensor]:
        q, k, v = super().project(layer, x, heads)
        return [*self.norm_heads(layer, q, k), v]


class Qwen3Moe(Qwen3):
    def slides(self, layer: Layer) -> bool:
        return True

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        config = self.config
        if layer.number in config.numbers("mlp_only_layers") or not layer.ends(config.size("decoder_sparse_step", 1)):
            return super().feed_forward(layer, x)
        # The later models normalise whatever the key says.
        normalised = self.checkpoint.architecture != "qwen3_moe" or config.flag("norm_topk_prob")
        return mix_experts(self.weights, layer, x, replace(qwen_experts(config), normalised=normalised))


def qwen_experts(config: Config) -> Experts:
    hidden = config.count("moe_intermediate_size")
    return read_experts(config, hidden or config.size("intermediate_size") // config.size("num_experts_per_tok"))
