"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import ClassVar

from graphkiln.frontends import ops
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.frontends.transformer.experts import mix_experts, read_experts
from graphkiln.frontends.transformer.feed_forward import Activation
from graphkiln.frontends.transformer.layers import Layer, slides


class GptOss(Decoder):
    tensors: ClassVar = {
        **Decoder.tensors,
        "blk.{}.attn_sinks": "layers.{}.self_attn.sinks",
        "blk.{}.ffn_gate_inp": "layers.{}.mlp.router",
    }
    ffn_norm = "post_attention_norm"

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sinks = self.weights.values(f"{layer}.attn_sinks.weight", self.heads(layer).count)
        return self.batch.attend(str(layer), q, k, v, self.scale(layer), self.window(layer), sinks=sinks)

    def window(self, layer: Layer) -> int | None:
        return self.config.size("sliding_window") if slides(self.config, layer, period=2) else None

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        is_gguf = self.checkpoint.is_gguf
        experts = read_experts(
            self.config, self.config.size("moe_intermediate_size" if is_gguf else "intermediate_size")
        )
        experts = replace(experts, activation=Activation("swiglu", self.swiglu), interleaved=not is_gguf)
        return mix_experts(self.weights, layer, x, experts)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        alpha, limit = self.config.real("swiglu_alpha", 1.702), self.config.real("swiglu_limit", 7)
        gate, up = ops.minimum(gate, limit), ops.maximum(ops.minimum(up, limit), -limit)
        return gate * ops.sigmoid(gate * alpha) * (up + 1)
