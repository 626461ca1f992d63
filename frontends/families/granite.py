"""Granite: Llama with factors on the embedding, the scores, each block's result and the logits."""

from graphkiln.frontends.families.llama import Llama
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.layers import Layer
from graphkiln.frontends.transformer.rope import Rope


class Granite(Llama):
    def embed(self, rows: Tensor) -> Tensor:
        return rows * self.factor("embedding_multiplier")

    def scale(self, layer: Layer) -> float:
        return self.config.amount("attention_multiplier") or super().scale(layer)

    def rope(self, layer: Layer) -> Rope | None:
        """GGUF marks the models that have no RoPE with a key that was meant for something else."""
        return self.main_rope if self.config.flag("rope.scaling.finetuned", True) else None

    def residual(self, name: str, x: Tensor, change: Tensor) -> Tensor:
        with self.builder.scope(name):
            return super().residual(name, x, change * self.factor("residual_multiplier"))

    def finish(self, logits: Tensor) -> Tensor:
        return logits / self.factor("logits_scaling")

    def factor(self, key: str) -> float:
        return self.config.amount(key) or 1
