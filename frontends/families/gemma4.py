"""Gemma 4, whose layers with full attention have larger heads.

Its small models have an embedding for each layer, and late layers that reuse keys and values. One has experts.
"""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.families.gemma3 import Gemma3
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Heads
from graphkiln.frontends.transformer.experts import mix_experts, read_experts
from graphkiln.frontends.transformer.feed_forward import GEGLU, dense
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.weights import Weights, width_of


class Gemma4(Gemma3):
    tensors: ClassVar = {
        **Gemma3.tensors,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "blk.{}.inp_gate": "layers.{}.per_layer_input_gate",
        "blk.{}.proj": "layers.{}.per_layer_projection",
        "blk.{}.post_norm": "layers.{}.post_per_layer_input_norm",
        "blk.{}.layer_output_scale": "layers.{}.layer_scalar",
        "blk.{}.post_ffw_norm_1": "layers.{}.post_feedforward_layernorm_1",
        "blk.{}.post_ffw_norm_2": "layers.{}.post_feedforward_layernorm_2",
        "blk.{}.pre_ffw_norm_2": "layers.{}.pre_feedforward_layernorm_2",
        "blk.{}.ffn_gate_inp": "layers.{}.router.proj",
        "blk.{}.ffn_gate_inp.scale": "layers.{}.router.scale",
        "blk.{}.ffn_gate_up_exps": "layers.{}.experts.gate_up_proj",
        "blk.{}.ffn_gate_exps": "layers.{}.experts.{}.gate_proj",
        "blk.{}.ffn_up_exps": "layers.{}.experts.{}.up_proj",
        "blk.{}.ffn_down_exps": ("layers.{}.experts.down_proj", "layers.{}.experts.{}.down_proj"),
        "blk.{}.ffn_down_exps.scale": "layers.{}.router.per_expert_scale",
    }
    fixed_keys: ClassVar = {
        **{key: rule for key, rule in Gemma3.fixed_keys.items() if key != "per_layer_config"},
        "use_bidirectional_attention": ("attention to later tokens of text", (False, "vision")),
    }
    layer_inputs: Tensor | None = None  # [rows, layers, size]

    @cached_property
    def weights(self) -> Weights:
        return replace(super().weights, norm_offset=0)

    def embed(self, rows: Tensor) -> Tensor:
        weights, x = self.weights, super().embed(rows)
        if size := self.config.count("hidden_size_per_layer_input"):
            shape = self.batch.rows, self.depth, size
            projected = weights.linear("per_layer_model_proj", x, self.depth * size) * float(self.width**-0.5)
            projected = weights.norm("per_layer_proj_norm", projected.reshape(shape))
            with self.builder.scope("per_layer_token_embd") as name:
                table = weights.matrix(name, self.checkpoint.rows(f"{name}.weight"), self.depth * size)
                own = ops.take(table, self.batch.tokens).reshape(shape) * float(size**0.5)
                self.layer_inputs = self.builder.name(name, (projected + own) * 2**-0.5)
        return x

    def layer(self, layer: Layer, x: Tensor) -> Tensor:
        weights, x = self.weights, self.after_attention(layer, x)
        hidden = self.checkpoint.rows(f"{layer}.ffn_gate.weight")  # The layers that reuse keys may have twice as many.
        change = dense(weights, layer, weights.norm(f"{layer}.ffn_norm", x), hidden, GEGLU)
        if self.config.flag("enable_moe_block", weights.has(f"{layer}.ffn_gate_inp.weight")):
            change = self.residual(
                f"{layer}.ffn_both", weights.norm(f"{layer}.post_ffw_norm_1", change), self.experts(layer, x)
            )
        x = self.residual(f"{layer}.ffn_out", x, weights.norm(f"{layer}.post_ffw_norm", change))
        with self.builder.scope(f"{layer}.out") as name:
            if self.layer_inputs is not None:
                own = self.layer_inputs[:, layer.number]
                gated = GEGLU.function(weights.linear(f"{layer}.inp_gate", x, width_of(own)), own)
                x = x + weights.norm(f"{layer}.post_norm", weights.linear(f"{layer}.proj", gated, self.width))
            if weights.has(scale := f"{layer}.layer_output_scale.weight"):
                x = x * weights.values(scale, 1)
            return self.builder.name(name, x)

    def experts(self, layer: Layer, x: Tensor) -> Tensor:
        weights, config = self.weights, self.config
        experts = replace(read_experts(config, config.size("moe_intermediate_size"), "top_k_experts"), activation=GEGLU)
        with self.builder.scope(f"{layer}.ffn_gate_inp") as name:
            routed = rms_norm(x, weights.values(f"{name}.scale", self.width), eps=weights.eps) * float(self.width**-0.5)
        mixed = mix_experts(weights, layer, weights.norm(f"{layer}.pre_ffw_norm_2", x), experts, routed)
        return weights.norm(f"{layer}.post_ffw_norm_2", mixed)

    def attention(self, layer: Layer, x: Tensor, heads: Heads) -> Tensor:
        """A late layer has only queries. It takes the keys and values of the last layer of its type that has some."""
        window, keys = self.window(layer), (heads.kv_count, heads.size)
        shapes = {"q": (heads.count, heads.size), "k": keys, "v": keys}
        if layer.number >= self.depth - self.config.count("num_kv_shared_layers"):
            for part in ("k", "v", "k_norm"):
                self.checkpoint.skip(f"{layer}.attn_{part}.weight")
            (q,) = self.project_heads(layer, x, {"q": shapes["q"]})
        else:
            if not window and self.keys_are_values(layer):
                del shapes["v"]
            q, k, *v = self.project_heads(layer, x, shapes)
            values = rms_norm(v[0] if v else k, eps=self.weights.eps)
            self.sources[window] = layer, self.rotate(layer, "k", self.weights.norm(f"{layer}.attn_k_norm", k)), values
        if window not in self.sources or self.sources[window][1].shape[1:] != keys:
            raise GraphkilnError(
                f"layer {layer.number} reuses keys and values, but no earlier one has any that suit it"
            )
        source, k, values = self.sources[window]
        q = self.rotate(layer, "q", self.weights.norm(f"{layer}.attn_q_norm", q))
        return self.batch.attend(str(source), q, k, values, 1.0, window)

    @cached_property
    def sources(self) -> dict[int | None, tuple[Layer, Tensor, Tensor]]:
        """For each window, the last layer so far that has keys and values, and those."""
        return {}

    def keys_are_values(self, layer: Layer) -> bool:
        has_values = any(self.weights.has(f"{layer}.attn_{part}.weight") for part in ("v", "qkv"))
        return self.config.flag("attention_k_eq_v", not has_values)

    def window(self, layer: Layer) -> int | None:
        """transformers gives the last layer full attention, whatever its config says."""
        return super().window(layer) if self.checkpoint.is_gguf or layer.number < self.depth - 1 else None

    def heads(self, layer: Layer) -> Heads:
        config, sliding = self.config, self.window(layer) is not None
        count = config.size("num_attention_heads")
        kv_count = config.size_in_layer("num_key_value_heads", layer.number, count)
        if self.checkpoint.is_gguf:
            suffix = "_swa" if sliding else ""
            size = config.size(f"attention.key_length{suffix}")
            config.require(f"attention.value_length{suffix}", "a head of values unlike that of keys", size)
            return Heads(count, kv_count, size)
        if config.get("per_layer_config") is not None:
            own = self.own_config(layer)
            return Heads(
                count, own.size("num_key_value_heads", kv_count), own.size("head_dim", config.size("head_dim"))
            )
        if sliding:
            return Heads(count, kv_count, config.size("head_dim"))
        if config.flag("attention_k_eq_v"):
            kv_count = config.size("num_global_key_value_heads", kv_count)
        return Heads(count, kv_count, config.size("global_head_dim"))

    def own_config(self, layer: Layer) -> Config:
        """What `per_layer_config` changes for a layer. The numbers that are its keys may start with zeros."""
        layers = self.config.section("per_layer_config")
        found = (key for key in layers.values if key.zfill(20) == f"{layer.number:020}")
        own = layers.section(next(found, str(layer.number)))
        for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            own.require(key, "this key for one layer", None)
        return own

    def full_head_size(self) -> int:
        return self.heads(Layer(self.depth - 1)).size
