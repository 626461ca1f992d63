"""Llama, and Mistral and Mixtral, which GGUF files call `llama` too."""

from collections.abc import Mapping

from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.decoder import Decoder
from graphkiln.frontends.transformer.experts import count_experts, mix_experts, read_experts
from graphkiln.frontends.transformer.layers import Layer, slides
from graphkiln.frontends.transformer.weights import Affine


class Llama(Decoder):
    def projections(self, layer: Layer, shapes: Mapping[str, tuple[int, int]]) -> dict[str, Affine]:
        """GGUF has the pairs of RoPE side by side. They go back to the two halves, as in transformers."""
        parts = super().projections(layer, shapes)
        if self.checkpoint.is_gguf and (rope := self.rope(layer)):
            parts |= {part: parts[part].rows(rope.in_halves(*shapes[part])) for part in "qk"}
        return parts


class Mistral(Llama):
    def window(self, layer: Layer) -> int | None:
        size = self.config.count("sliding_window")
        return size if size and slides(self.config, layer, period=0) else None

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        if not count_experts(self.config):
            return super().feed_forward(layer, x)
        return mix_experts(self.weights, layer, x, read_experts(self.config, self.config.size("intermediate_size")))
