"""Ministral 3, whose queries grow with the position."""

from functools import cached_property

from graphkiln.frontends import ops
from graphkiln.frontends.families.llama import Mistral
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.rope_keys import rope_section, trained_context


class Mistral3(Mistral):
    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return super().attend(layer, q if self.temperatures is None else q * self.temperatures, k, v)

    @cached_property
    def temperatures(self) -> Tensor | None:
        """A query's factor rises at each multiple of the trained context."""
        config = self.config
        if self.checkpoint.is_gguf:
            beta = config.amount("attention.temperature_scale")
            trained = config.count("rope.scaling.original_context_length") or config.size("context_length")
        else:
            beta = rope_section(config).amount("llama_4_scaling_beta")
            trained = trained_context(config, rope_section(config))
        if not beta:
            return None
        with self.builder.scope("temperatures") as name:
            passed = (self.batch.positions // trained).astype("float32")
            return self.builder.name(name, 1 + beta * ops.log(1 + passed))[:, None, None]
