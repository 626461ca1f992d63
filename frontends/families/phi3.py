"""Phi-3 and Phi-4, whose projections are stored joined."""

from typing import ClassVar

from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.frontends.transformer.feed_forward import dense_joined
from graphkiln.frontends.transformer.layers import Layer


class Phi3(Decoder):
    tensors: ClassVar = {
        **Decoder.tensors,
        "blk.{}.attn_qkv": "layers.{}.self_attn.qkv_proj",
        "blk.{}.ffn_up": "layers.{}.mlp.gate_up_proj",
    }
    partial_rope = True

    def window(self, layer: Layer) -> int | None:
        return self.config.count("sliding_window") or None

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return dense_joined(self.weights, layer, x, self.config.size("intermediate_size"))
