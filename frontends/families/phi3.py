"""Phi-3 and Phi-4, whose projections are stored joined."""

from typing import ClassVar

from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.frontends.transformer.feed_forward import SWIGLU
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
        weights, hidden = self.weights, self.config.size("intermediate_size")
        both = weights.read(f"{layer}.ffn_up", 2 * hidden, self.width)
        gate = weights.apply(f"{layer}.ffn_gate", x, both.rows(slice(hidden)))
        up = weights.apply(f"{layer}.ffn_up", x, both.rows(slice(hidden, None)))
        return weights.linear(f"{layer}.ffn_down", SWIGLU(layer, gate, up), self.width)
