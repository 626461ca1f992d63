"""Gemma 2: norms after each block too, sliding windows in every other layer, and caps on scores and logits."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.frontends.transformer.feed_forward import GEGLU, dense
from graphkiln.frontends.transformer.layers import Layer, slides
from graphkiln.frontends.transformer.weights import Weights


class Gemma2(Decoder):
    tensors: ClassVar = {
        **Decoder.tensors,
        "blk.{}.ffn_norm": "layers.{}.pre_feedforward_layernorm",
        "blk.{}.post_ffw_norm": "layers.{}.post_feedforward_layernorm",
    }
    fixed_keys: ClassVar = {
        "is_causal": Decoder.fixed_keys["is_causal"],
        "per_layer_config": Decoder.fixed_keys["per_layer_config"],
        "use_bidirectional_attention": ("attention to later tokens", (False,)),
        "hidden_activation": ("this activation", ("gelu_pytorch_tanh", "gelu_new")),
    }
    largest_depth = 46  # GGUF has no key for the scale, and only the model with this many layers has an unusual one.

    @cached_property
    def weights(self) -> Weights:
        return replace(super().weights, norm_offset=0 if self.checkpoint.is_gguf else 1)

    def embed(self, rows: Tensor) -> Tensor:
        return rows * float(self.width**0.5)

    def layer(self, layer: Layer, x: Tensor) -> Tensor:
        x = self.after_attention(layer, x)
        change = self.feed_forward(layer, self.weights.norm(f"{layer}.ffn_norm", x))
        return self.residual(f"{layer}.out", x, self.weights.norm(f"{layer}.post_ffw_norm", change))

    def after_attention(self, layer: Layer, x: Tensor) -> Tensor:
        change = self.mix(layer, self.weights.norm(f"{layer}.attn_norm", x))
        return self.residual(f"{layer}.ffn_in", x, self.weights.norm(f"{layer}.post_attention_norm", change))

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return dense(self.weights, layer, x, self.config.size("intermediate_size"), GEGLU)

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cap = self.config.amount("attn_logit_softcapping")
        return self.batch.attend(str(layer), q, k, v, self.scale(layer), self.window(layer), cap=cap)

    def scale(self, layer: Layer) -> float:
        heads = self.heads(layer)
        implied = self.width / heads.count if self.depth == self.largest_depth else heads.size
        return float(self.config.real("query_pre_attn_scalar", implied) ** -0.5)

    def window(self, layer: Layer) -> int | None:
        size = self.config.count("sliding_window")
        return size if size and slides(self.config, layer, period=2) else None
