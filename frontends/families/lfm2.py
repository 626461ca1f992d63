"""LFM2: a short gated convolution in most layers, and attention in the others."""

from functools import cached_property
from typing import ClassVar

from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.convolution import convolve
from graphkiln.frontends.transformer.decoder import Decoder, Heads
from graphkiln.frontends.transformer.feed_forward import dense
from graphkiln.frontends.transformer.layers import Layer, has_type
from graphkiln.frontends.transformer.weights import Weights


class Lfm2(Decoder):
    tensors: ClassVar = {
        **Decoder.tensors,
        "token_embd_norm": "embedding_norm",
        "blk.{}.attn_norm": "layers.{}.operator_norm",
        "blk.{}.attn_q_norm": "layers.{}.self_attn.q_layernorm",
        "blk.{}.attn_k_norm": "layers.{}.self_attn.k_layernorm",
        "blk.{}.attn_output": "layers.{}.self_attn.out_proj",
        "blk.{}.shortconv.in_proj": "layers.{}.conv.in_proj",
        "blk.{}.shortconv.conv": "layers.{}.conv.conv",
        "blk.{}.shortconv.out_proj": "layers.{}.conv.out_proj",
        "blk.{}.ffn_norm": "layers.{}.ffn_norm",
        "blk.{}.ffn_gate": "layers.{}.feed_forward.w1",
        "blk.{}.ffn_up": "layers.{}.feed_forward.w3",
        "blk.{}.ffn_down": "layers.{}.feed_forward.w2",
    }
    output_norm = "token_embd_norm"

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.checkpoint, self.builder, self.config.real("norm_eps"))

    def mix(self, layer: Layer, x: Tensor) -> Tensor:
        if not self.convolves(layer):
            return super().mix(layer, x)
        weights, width = self.weights, self.width
        with self.builder.scope(f"{layer}.shortconv") as name:
            joined = weights.linear(f"{name}.in_proj", x, 3 * width)
            before, after, values = (joined[:, part * width : (part + 1) * width] for part in range(3))
            taps = self.config.size("conv_L_cache")
            y = convolve(weights, self.batch, f"{name}.conv", f"{name}_past", before * values, taps)
            y = self.builder.name(name, after * y.reshape(self.batch.rows, width))
        return weights.linear(f"{name}.out_proj", y, width)

    def convolves(self, layer: Layer) -> bool:
        config = self.config
        if self.checkpoint.is_gguf:
            return bool(config.in_layer("num_key_value_heads", layer.number) == 0)
        if (listed := has_type(config, layer, "conv")) is not None:
            return listed
        return config.get("full_attn_idxs") is not None and layer.number not in config.numbers("full_attn_idxs")

    def project(self, layer: Layer, x: Tensor, heads: Heads) -> list[Tensor]:
        q, k, v = super().project(layer, x, heads)
        return [*self.norm_heads(layer, q, k), v]

    def window(self, layer: Layer) -> int | None:
        """Only GGUF files have one."""
        return self.config.count("attention.sliding_window") or None

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        """Its size is the weights' own: a config gives one that four further keys adjust."""
        return dense(self.weights, layer, x, self.checkpoint.rows(f"{layer}.ffn_gate.weight"))
