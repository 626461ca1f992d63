"""Gemma 3: norms on each head, and sliding windows with a RoPE of their own in five layers of six."""

from functools import cached_property
from typing import ClassVar

from graphkiln.frontends.checkpoints.config import JsonConfig
from graphkiln.frontends.families.gemma2 import Gemma2
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Decoder, Heads
from graphkiln.frontends.transformer.layers import Layer, slides
from graphkiln.frontends.transformer.rope import Rope
from graphkiln.frontends.transformer.rope_keys import rope_of


class Gemma3(Gemma2):
    fixed_keys: ClassVar = {**Gemma2.fixed_keys, "attn_logit_softcapping": Decoder.fixed_keys["attn_logit_softcapping"]}
    largest_depth = 62

    def project(self, layer: Layer, x: Tensor, heads: Heads) -> list[Tensor]:
        q, k, v = super().project(layer, x, heads)
        return [*self.norm_heads(layer, q, k), v]

    def heads(self, layer: Layer) -> Heads:
        heads = super().heads(layer)
        for key in ("attention.key_length_swa", "attention.value_length_swa"):
            self.config.require(key, "another size of head in the layers that slide", heads.size)
        return heads

    def window(self, layer: Layer) -> int | None:
        size = self.config.count("sliding_window")
        return size if size and slides(self.config, layer, period=6) else None

    def rope(self, layer: Layer) -> Rope:
        config, size = self.config, self.heads(layer).size
        if not self.window(layer):
            return self.main_rope
        if not self.checkpoint.is_gguf:
            section = config.section("rope_parameters").section("sliding_attention")
            return rope_of(config, section, size, "rope_local_base_freq")
        turned = config.size("rope.dimension_count_swa", min(self.main_rope.size, size))
        if turned > size:
            raise config.invalid("rope.dimension_count_swa", f"be at most {size}")
        return Rope(turned, config.real("rope.freq_base_swa", 10_000), gain=config.real("rope.scaling.attn_factor", 1))

    @cached_property
    def main_rope(self) -> Rope:
        if self.checkpoint.is_gguf:
            return super().main_rope
        section = self.config.section("rope_parameters").section("full_attention")
        if (scaling := self.config.section("rope_scaling")).values:
            section = JsonConfig(section.values | scaling.values, scaling.prefix)
        return rope_of(self.config, section, self.full_head_size())

    def full_head_size(self) -> int:
        return self.config.size("head_dim")
