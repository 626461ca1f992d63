"""Granite: Llama with factors on the embedding, the scores, each block's result and the logits."""

from typing import ClassVar

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.checkpoints.config import Config
from graphkiln.frontends.families.llama import Llama
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.feed_forward import dense_joined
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


class Granite4(Granite):
    """transformers has the plain models of Granite 4.0 in the class of the hybrid ones. GGUF calls them `granite`."""

    tensors: ClassVar = {
        **Granite.tensors,
        "blk.{}.ffn_up": "layers.{}.shared_mlp.input_linear",
        "blk.{}.ffn_down": "layers.{}.shared_mlp.output_linear",
    }
    fixed_keys: ClassVar = {
        **Granite.fixed_keys,
        "num_local_experts": ("a mixture of experts in Granite", (0,)),
    }

    @classmethod
    def check(cls, config: Config) -> None:
        kinds = config.get("layer_types")
        if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
            raise GraphkilnError("Granite's Mamba layers are not supported; layer_types must have only attention")
        super().check(config)

    def rope(self, layer: Layer) -> Rope | None:
        return self.main_rope if self.config.get("position_embedding_type") == "rope" else None

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return dense_joined(self.weights, layer, x, self.config.size("shared_intermediate_size"))
